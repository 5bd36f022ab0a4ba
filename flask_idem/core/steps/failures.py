"""An exception as bytes and back: its class, its ``args``, and those of its attributes that are plain data.

The class is looked for among those that this process has loaded. Nothing is pickled or imported.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import msgspec

from ..digests import frame
from .classes import family_of
from .names import other_names, qualified_name
from .results import Codec

_MAX_BYTES = 32 * 1024
_MAX_TEXT = 4096

_PLAIN = Codec(lambda: None, "an exception")
_decode = msgspec.msgpack.Decoder(tuple[list[str], list[bytes], dict[str, bytes]]).decode


def pack_failure(error: BaseException, **instead: object) -> tuple[bytes, list[str]]:
    """The bytes, and the names of what was dropped. ``instead`` gives attributes in a form that can be kept."""
    if isinstance(error, asyncio.CancelledError):
        # Code that goes on from a cancelled step has timed it out, and has caught TimeoutError, not the cancellation.
        error = asyncio.TimeoutError()
    dropped = []
    room = _MAX_BYTES
    args = []
    for place, value in enumerate(error.args):
        if (data := _packed(value, room)) is None:
            dropped.append(f"args[{place}]")
            data = frame(_text_of(value))  # With its text in its place, str() of the exception stays the same.
        args.append(data)
        room -= len(data)
    attributes = {}
    for name, value in {**_members_of(error), **vars(error), **instead}.items():
        if (data := _packed(value, room)) is None:
            dropped.append(name)
        else:
            attributes[name] = data
            room -= len(data)
    try:
        type(error).__new__(type(error))
    except TypeError:  # _blank() can't make this class either, and will make one of its bases.
        dropped.append("__class__")
    classes = [qualified_name(kind) for kind in type(error).__mro__]
    return frame((classes, args, attributes)), dropped


def unpack_failure(data: bytes) -> BaseException:
    """Raises one of ``UNFIT``."""
    classes, args, attributes = _decode(data)
    error = _blank(classes)
    error.args = tuple(map(_PLAIN.decode, args))
    for name, value in attributes.items():
        with suppress(AttributeError):  # The class may have made it read-only.
            object.__setattr__(error, name, _PLAIN.decode(value))
    return error


def _packed(value: object, room: int) -> bytes | None:
    """The value as bytes, or ``None`` unless it decodes to an equal value."""
    with suppress(Exception):
        data, again = _PLAIN.round_trip(value, room)
        if again == value:
            return data
    return None


def _text_of(value: object) -> str:
    with suppress(Exception):
        return str(value)[:_MAX_TEXT].encode(errors="replace").decode()
    return type(value).__name__


def _members_of(error: BaseException) -> dict[str, Any]:
    """The attributes that ``vars()`` lacks: slots, and those of built-in classes, such as ``errno``."""
    names = [
        name
        for kind in type(error).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    ]
    return {name: value for name in names if (value := getattr(error, name, None)) is not None}


def _blank(classes: list[str]) -> BaseException:
    """An exception of the first of these classes that is loaded, and can be made without its constructor."""
    kinds = list(family_of(BaseException))
    loaded: dict[str, type[BaseException]] = {name: kind for kind in kinds for name in other_names(kind)}
    loaded.update({qualified_name(kind): kind for kind in kinds})
    for name in classes:
        with suppress(KeyError, TypeError):
            return loaded[name].__new__(loaded[name])
    raise TypeError("it is no exception")
