"""JSON that would take too much memory to parse: how to tell it, and how to find a key in it."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Iterable

import msgspec
from msgspec import Raw

NEVER_DENSE_BYTES = 2**18

# About how many bytes of memory a parser needs for each of these. They are part of the stored format.
_WEIGHTS = {b",": 28, b'"': 24, b".": 84, b"[": 104, b"{": 208}
_EXPONENT_WEIGHT = 208
_WEIGHTLESS = bytes(range(256)).translate(None, b"".join(_WEIGHTS) + b"eE")
_EXPONENTS_ALIKE = bytes.maketrans(b"123456789E", b"000000000e")
_NULL = Raw(b"null")


def is_dense(data: bytes) -> bool:
    """Whether it is large and has so many tiny values, as ``[[],[],...]`` has, that it must not be parsed."""
    if len(data) <= NEVER_DENSE_BYTES:
        return False
    marks = data.translate(_EXPONENTS_ALIKE, _WEIGHTLESS)
    room = 15 * max(len(data), 2**20) - sum(marks.count(mark) * each for mark, each in _WEIGHTS.items())
    # Counting exponents is slow, so it is spared where there would be room if every "e" began one.
    return (
        marks.count(b"e") * _EXPONENT_WEIGHT > room
        and data.translate(_EXPONENTS_ALIKE).count(b"0e") * _EXPONENT_WEIGHT > room
    )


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
