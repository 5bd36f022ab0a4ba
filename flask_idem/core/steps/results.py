"""A function's result as bytes and back, typed by its return annotation. No pickle."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from ..digests import frame
from ..errors import ResultError
from .shapes import annotations_of
from .tagging import Classes, Tagger, classes_in, is_plain, untag

#: What encoding or decoding raises on a value that it can't take.
UNFIT = (TypeError, ValueError, NameError, KeyError, OverflowError, RecursionError, msgspec.MsgspecError)

# MessagePack never uses this byte, so no plain result begins with it.
_TAGGED = b"\xc1"


class Codec:
    def __init__(self, function: Callable[..., Any], what: str, parameter: str = "return") -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ResultError(f"{what} is a generator, whose work would be done after it had returned. Return a list.")
        self._function = inspect.unwrap(function)
        self._what = what
        self._parameter = parameter

    @cached_property
    def classes(self) -> Classes:
        """Ask for them before the function runs: this raises where the annotation is no type that can be stored."""
        try:
            return classes_in(self._annotation(with_constraints=False))
        except (NameError, TypeError, RuntimeError) as error:
            raise ResultError(f"The {self._parameter} annotation of {self._what} can't be used: {error}") from error

    def _annotation(self, *, with_constraints: bool) -> Any:
        function = self._function
        holder = SimpleNamespace(__annotations__={"return": annotations_of(function).get(self._parameter, Any)})
        # An annotation in quotes may name a local class, which the function's body then uses too.
        local_names: Mapping[str, Any] = {}
        with suppress(TypeError, ValueError):
            local_names = inspect.getclosurevars(function).nonlocals
        return get_type_hints(holder, getattr(function, "__globals__", {}), local_names, with_constraints)["return"]

    @cached_property
    def _plain_decoder(self) -> Callable[[bytes], Any] | None:
        with suppress(TypeError):  # msgspec takes no union of two dataclasses, for one.
            return msgspec.msgpack.Decoder(self._annotation(with_constraints=True), dec_hook=_validated).decode
        return None

    def decode(self, data: bytes) -> Any:
        """Raises one of ``UNFIT``."""
        if data.startswith(_TAGGED):
            return untag(msgspec.msgpack.decode(data[1:]), self.classes)
        if self._plain_decoder is None:
            raise TypeError("it was stored under another annotation")
        return self._plain_decoder(data)

    def _encode(self, value: object) -> bytes:
        # Reading the classes raises if the annotation has a secret field. That must happen for a plain dict too.
        classes = self.classes
        if self._plain_decoder is not None and is_plain(value):
            return frame(value)
        tagger = Tagger()
        tree = tagger.tag(value, classes)
        if self._plain_decoder is not None and not tagger.is_needed:
            return frame(value)
        if tagger.misfit is not None:
            raise TypeError(f"its annotation allows no {tagger.misfit.__name__}")
        return _TAGGED + frame(tree)

    def round_trip(self, value: object, room: int) -> tuple[bytes, Any]:
        """The bytes, and the value as every later attempt will see it."""
        try:
            data = self._encode(value)
            if len(data) > room:
                raise ValueError(f"it takes {len(data)} bytes, and max_response_bytes leaves room for {room}")
            return data, self.decode(data)
        except UNFIT as error:
            value = "result" if self._parameter == "return" else f"argument {self._parameter}"
            raise ResultError(f"The {value} of {self._what} can't be stored: {error}") from error

    def has_not_begun(self, result: object) -> bool:
        """Whether a plain decorator has passed on the coroutine of an ``async def``, whose body has then not run."""
        if inspect.iscoroutine(result) and inspect.iscoroutinefunction(self._function):
            result.close()
            return True
        return False


def _validated(kind: Any, value: object) -> object:
    """An operator settles a key with JSON, which may stand for a Pydantic model."""
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value
