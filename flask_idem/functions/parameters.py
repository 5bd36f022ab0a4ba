"""A workflow's arguments as bytes, and back as a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ..core.halts import KEEP_TYPES, RESTORE_KEY, Misfit
from ..core.outages import summarise
from ..core.steps.results import UNFIT, Codec
from ..errors import ConfigurationError


class Parameters:
    def __init__(self, function: Callable[..., Any], name: str, signature: inspect.Signature) -> None:
        self._signature = signature
        self._codecs: dict[str, Codec] = {}
        for parameter in self._signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ConfigurationError(f"The workflow {name!r} can't store {parameter}. Take a list or a dict.")
            self._codecs[parameter.name] = Codec(function, f"the workflow {name!r}", parameter.name)

    def pack(self, call: partial[Any], room: int) -> bytes:
        """Raises ``ResultError`` for one that can't be stored."""
        bound = self._signature.bind(*call.args, **call.keywords)
        bound.apply_defaults()  # A deploy may change a default before the workflow is resumed.
        packed = {}
        for name, value in bound.arguments.items():
            packed[name], _ = self._codecs[name].round_trip(value, room)
            room -= len(packed[name])
        return msgspec.msgpack.encode(packed)

    def unpack(self, data: bytes) -> dict[str, Any]:
        """Raises one of ``UNFIT`` where they no longer fit."""
        packed = msgspec.msgpack.decode(data)
        if lost := [name for name in packed if name not in self._codecs]:
            raise TypeError(f"it no longer takes {lost[0]!r}")
        return {name: self._codecs[name].decode(each) for name, each in packed.items()}

    def call_of(self, function: Callable[..., Any], data: bytes | None) -> partial[Any]:
        """Raises ``Misfit``. ``data`` is ``None`` where it could not be decrypted."""
        if data is None:
            raise Misfit("No encryption key opens its arguments.", RESTORE_KEY)
        try:
            arguments = self.unpack(data)
        except UNFIT as error:
            raise Misfit(f"Its arguments no longer fit: {summarise(error)}.", KEEP_TYPES) from error
        for name, parameter in self._signature.parameters.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise Misfit(f"Its new parameter {name!r} has no default.", KEEP_TYPES)
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return partial(function, *bound.args, **bound.kwargs)
