"""A JSON body in one spelling, and what to do with one that would take too much memory to parse."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Iterable
from decimal import Decimal

import msgspec
from msgspec import Raw

# Past this, writing an exponent out would let a small body take a lot of memory.
_MAX_EXPONENT = 30
# About how many bytes of memory a parser needs for each of these. They are part of the stored format.
_WEIGHTS = {b",": 28, b'"': 24, b".": 84, b"[": 104, b"{": 208, b"0e": 208}
_EXPONENTS_ALIKE = bytes.maketrans(b"123456789E", b"000000000e")
_WEIGHTLESS = bytes(range(256)).translate(None, b',".[{0123456789eE')
_NEVER_DENSE_BYTES = 2**18
_NULL = Raw(b"null")

sorted_json = msgspec.json.Encoder(order="sorted").encode


def is_dense(data: bytes) -> bool:
    """Whether it is large and has so many tiny values, as ``[[],[],...]`` has, that it must not be parsed."""
    if len(data) <= _NEVER_DENSE_BYTES:
        return False
    # Without the bytes that weigh nothing it is quicker to count, and can only come out heavier.
    shapes = (data.translate(_EXPONENTS_ALIKE, dropped) for dropped in (_WEIGHTLESS, b""))
    limit = 15 * max(len(data), 2**20)
    return all(sum(shape.count(mark) * weight for mark, weight in _WEIGHTS.items()) > limit for shape in shapes)


def canonical(data: bytes) -> bytes:
    return sorted_json(_parse(data.removeprefix(BOM_UTF8)))


def _fraction(text: str) -> Raw:
    """One spelling for each value, and no digit rounded away. The point stays, since 1.0 is not 1 to every app."""
    if "e" in text or "E" in text:
        number = Decimal(text)
        if abs(number.adjusted()) > _MAX_EXPONENT:
            return Raw(text)
        text = "{}.{}".format(*f"{number:f}".partition(".")[::2])
    return Raw(text.rstrip("0"))


_parse = msgspec.json.Decoder(float_hook=_fraction).decode


def excerpt(data: bytes, path: Iterable[str]) -> bytes:
    """The value at this path, or ``null``, with no other value built. An array or an object comes back empty."""
    data = data.removeprefix(BOM_UTF8).lstrip()
    for step in path:
        if data.startswith(b"{"):
            shape = msgspec.defstruct("Member", [("value", Raw, _NULL)], rename={"value": step})
        elif data.startswith(b"[") and step.isdecimal():
            items = [(f"item{index}", Raw, _NULL) for index in range(int(step) + 1)]
            shape = msgspec.defstruct("Items", items, array_like=True)
        else:
            return b"null"
        data = bytes(msgspec.structs.astuple(msgspec.json.decode(data, type=shape))[-1])
    return {b"[": b"[]", b"{": b"{}"}.get(data[:1], data)
