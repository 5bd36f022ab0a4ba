"""Listing what one server holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from ..summary import FORMATS, TOKEN_BYTES, Summary, summarise_value

#: Ends the name under which a large value waits for an instant, before it takes its record's place.
STAGED = ":staged"

_BATCH = 100
# In MessagePack: the header of an array that ends with the state, that of one with over 15 items, and "done".
_UP_TO_STATE = bytes([0x90 + Summary.__struct_fields__.index("state") + 1])
_LONG_ARRAY = b"\xdc"
_DONE = re.compile(b"\xa4done")


def batches(call: Callable[..., Any], prefix: str) -> Iterator[list[str]]:
    pattern = re.sub(r"([*?[\]\\])", r"\\\1", prefix) + "*"
    cursor = None
    while cursor != b"0":
        [(cursor, found)] = call(("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000))
        names = [name for name in map(bytes.decode, found) if not name.endswith(STAGED)]
        for start in range(0, len(names), _BATCH):
            yield names[start : start + _BATCH]


def may_be_unfinished(head: bytes | Exception) -> bool:
    """Judge a value by its first bytes, if the server gave them."""
    if isinstance(head, Exception):
        return True
    if not head.startswith(FORMATS, TOKEN_BYTES):
        return False
    # Cut after a "done", the head decodes as a whole record only if that one is the state.
    array = TOKEN_BYTES + 1
    fields = head[array + (3 if head.startswith(_LONG_ARRAY, array) else 1) :]
    return not any(summarise_value(head[:array] + _UP_TO_STATE + fields[: at.end()]) for at in _DONE.finditer(fields))
