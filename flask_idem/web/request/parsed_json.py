"""A JSON body as the fingerprint parses it, which then spares ``request.get_json()`` most of its work."""

from __future__ import annotations

from codecs import BOM_UTF8
from decimal import Decimal
from typing import Any

import msgspec
from flask import Request
from flask.json.provider import DefaultJSONProvider
from msgspec import Raw

# Past this, writing an exponent out would let a small body take a lot of memory.
_MAX_EXPONENT = 30
# Python's own conversion, since msgspec's misreads a very long exponent.
_parse_with_floats = msgspec.json.Decoder(float_hook=float).decode


class ParsedJSON:
    """Becomes the request's ``json_module``, unless the app has parsed the body, or does so in a way of its own."""

    _data = b""
    _provider: Any = None
    _has_fractions = False
    #: The parsed body, until the app takes it. Empty if it has fractions, which the app wants as floats.
    _spare: tuple[Any, ...] = ()

    def parse_for(self, request: Request, data: bytes) -> Any:
        """The value, with each fraction as its canonical text."""
        value = msgspec.json.Decoder(float_hook=self._fraction).decode(data.removeprefix(BOM_UTF8))
        provider: Any = request.json_module
        is_parsed_already = "_cached_json" in vars(request)
        if not is_parsed_already and getattr(provider.loads, "__func__", None) is DefaultJSONProvider.loads:
            self._data = data
            self._provider = provider
            self._spare = () if self._has_fractions else (value,)
            vars(request)["json_module"] = self
        return value

    def _fraction(self, text: str) -> Raw:
        """One spelling for each value, and no digit rounded away. The point stays, since 1.0 is not 1 to every app."""
        self._has_fractions = True
        if "e" in text or "E" in text:
            number = Decimal(text)
            if abs(number.adjusted()) > _MAX_EXPONENT:
                return Raw(text)
            text = f"{number:f}"
            if "." not in text:
                text += "."
        return Raw(text.rstrip("0"))

    def loads(self, data: str | bytes, **options: Any) -> Any:
        if not options and isinstance(data, bytes) and data == self._data:
            spare, self._spare = self._spare, ()
            try:
                return spare[0] if spare else _parse_with_floats(data)
            except msgspec.MsgspecError:
                pass  # Python's parser also takes a byte order mark.
        return self._provider.loads(data, **options)

    def dumps(self, value: object, **options: Any) -> Any:
        return self._provider.dumps(value, **options)
