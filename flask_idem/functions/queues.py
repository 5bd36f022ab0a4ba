"""What a queue's integration may tell the functions that run once."""

from __future__ import annotations

from contextvars import ContextVar

#: The exceptions with which a task says that it is done. One is stored as a result is, and raised for each duplicate.
DONE_EXCEPTIONS: set[type[Exception]] = set()

#: Set where each kill brings another call: after this many kills in a row, the key waits for a person.
max_kills: ContextVar[int | None] = ContextVar("flask_idem.max_kills", default=None)


def means_done(value: object) -> bool:
    return bool(DONE_EXCEPTIONS) and isinstance(value, tuple(DONE_EXCEPTIONS))
