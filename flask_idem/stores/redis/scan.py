"""Listing what one server holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from ..summary import FORMATS, TOKEN_BYTES

#: Ends the name under which a large value waits for an instant, before it takes its record's place. An
#: agenda's name ends so too.
STAGED = ":staged"

_BATCH = 100
# In MessagePack: the state "done", an attempt's number, and a lease that is infinite. No text has these bytes.
_DONE = re.compile(rb"\xa4done.\xcb\x7f\xf0\0{6}", re.DOTALL)


def batches(call: Callable[..., Any], prefix: str) -> Iterator[list[str]]:
    pattern = re.sub(r"([*?[\]\\])", r"\\\1", prefix) + "*"
    cursor = None
    while cursor != b"0":
        [(cursor, found)] = call([("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)])
        names = [name for name in map(bytes.decode, found) if not name.endswith(STAGED)]
        for start in range(0, len(names), _BATCH):
            yield names[start : start + _BATCH]


def may_be_unfinished(head: bytes | Exception) -> bool:
    """Judge a value by its first bytes, if the server gave them."""
    return isinstance(head, Exception) or (head.startswith(FORMATS, TOKEN_BYTES) and not _DONE.search(head))
