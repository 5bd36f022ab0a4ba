"""A function's result as bytes and back, typed by its return annotation. No pickle.

A value is stored as plain MessagePack if the annotation reads that back as it was, and otherwise as a tagged tree.
Either form is read back before it is stored, so a value comes back equal or is refused. There are two exceptions: plain
data is converted to the annotated type, and an instance whose class the annotation leaves open becomes a dict.
"""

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
from .classes import Classes, classes_in
from .comparing import check_no_field_is_lost, is_kept
from .instances import hook_of, undo_hooks, validated
from .shapes import annotations_of, fields_of, is_plain
from .tagging import tag, untag

#: What encoding or decoding raises on a value that it can't take.
UNFIT = (TypeError, ValueError, NameError, KeyError, OverflowError, RecursionError, msgspec.MsgspecError)

# MessagePack never uses this byte, so no plain result begins with it.
_TAGGED = b"\xc1"
# Comes before plain MessagePack whose every member was a field when it was stored. Earlier releases stored a dict with
# further members as it was, so only with this mark does an unknown member show that a class has lost a field.
_EXACT = _TAGGED + _TAGGED

_UNREADABLE = object()


class Codec:
    def __init__(self, function: Callable[..., Any], what: str, parameter: str = "return") -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ResultError(f"{what} is a generator, whose work would be done after it had returned. Return a list.")
        self._function = inspect.unwrap(function)
        self._what = what
        self._parameter = parameter

    @cached_property
    def classes(self) -> Classes:
        """The classes that the annotation mentions.

        Read this before the function runs: it raises where the annotation is no type that can be stored.
        """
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
            return msgspec.msgpack.Decoder(self._annotation(with_constraints=True), dec_hook=validated).decode
        return None

    @cached_property
    def _classes_with_fields(self) -> list[Any]:
        return [kind for kind in self.classes if isinstance(kind, type) and fields_of(kind) is not None]

    @cached_property
    def _has_hooks(self) -> bool:
        return any(map(hook_of, self._classes_with_fields))

    def decode(self, data: bytes) -> Any:
        """Raises one of ``UNFIT``."""
        try:
            return self._decode(data)
        except UNFIT:
            raise
        except Exception as error:  # The app's hooks and validators may raise anything.
            raise ValueError(f"loading it raised {error!r}") from error

    def _decode(self, data: bytes) -> Any:
        if data.startswith(_EXACT):
            packed = data.removeprefix(_EXACT)
            value = self._unpack(packed)
            if (repacked := frame(value)) != packed:
                check_no_field_is_lost(msgspec.msgpack.decode(packed), msgspec.msgpack.decode(repacked))
            return value
        if data.startswith(_TAGGED):
            return untag(msgspec.msgpack.decode(data.removeprefix(_TAGGED)), self.classes)
        return self._unpack(data)

    def _unpack(self, packed: bytes) -> Any:
        if self._plain_decoder is None:
            raise TypeError("it was stored under another annotation")
        value = self._plain_decoder(packed)
        if self._has_hooks:
            undo_hooks(value, msgspec.msgpack.decode(packed))
        return value

    def round_trip(self, value: object, room: int) -> tuple[bytes, Any]:
        """The bytes, and the value as every later attempt will see it."""
        self.classes  # noqa: B018 (an annotation with a secret field is refused for a plain dict too)
        try:
            data, as_stored = self._store(value)
            if len(data) > room:
                raise ValueError(f"it takes {len(data)} bytes, and max_response_bytes leaves room for {room}")
        except Exception as error:  # The app's hooks and validators may raise anything.
            which = "result" if self._parameter == "return" else f"argument {self._parameter}"
            raise ResultError(f"The {which} of {self._what} can't be stored: {error}") from error
        return data, as_stored

    def _store(self, value: object) -> tuple[bytes, Any]:
        if self._plain_decoder is not None and is_plain(value):
            packed = frame(value)
            as_annotated = self._plain_decoder(packed)
            if as_annotated == value:
                return packed, as_annotated
        return self._store_rich(value, may_convert=True)

    def _store_rich(self, value: object, *, may_convert: bool) -> tuple[bytes, Any]:
        tree = tag(value, self.classes)  # This comes first, since a cycle could overflow the C stack in frame().
        as_annotated = self._as_annotated(value)
        if as_annotated is not _UNREADABLE:
            if is_kept(value, as_annotated, may_convert=False):
                data = (_EXACT if self._classes_with_fields else b"") + frame(value)
                return data, self._decode(data)
            if may_convert and is_kept(value, as_annotated, may_convert=True):
                # The converted value is stored, so that its hooks and validators have their effect exactly once.
                return self._store_rich(as_annotated, may_convert=False)
        data = _TAGGED + frame(tree)
        as_stored = self._decode(data)
        if _TAGGED + frame(tag(as_stored, self.classes)) != data:
            raise ValueError("it would come back as another value")
        return data, as_stored

    def _as_annotated(self, value: object) -> object:
        """What the annotation makes of the value's plain MessagePack."""
        if self._plain_decoder is not None:
            with suppress(Exception):
                return self._plain_decoder(frame(value))
        return _UNREADABLE

    def has_not_begun(self, result: object) -> bool:
        """Whether a plain decorator has passed on the coroutine of an ``async def``, whose body has then not run."""
        if inspect.iscoroutine(result) and inspect.iscoroutinefunction(self._function):
            result.close()
            return True
        return False
