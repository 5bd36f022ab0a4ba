"""A record's history: each later attempt, each failure, and what operators have done."""

from __future__ import annotations

import time
from contextlib import suppress

from .halts import Halt
from .record import Happening, Kind, Record

MAX_HAPPENINGS = 12
MAX_DETAIL = 200
# The first failure is often the cause of all the later ones, so it is never dropped.
_KEPT_FIRST = 1


def history_with(record: Record, kind: Kind, detail: str | None = None, by: str | None = None) -> tuple[Happening, ...]:
    history = (*record.history, Happening(time.time(), kind, record.attempt, _short(detail), _short(by)))
    if len(history) > MAX_HAPPENINGS:
        return history[:_KEPT_FIRST] + history[_KEPT_FIRST - MAX_HAPPENINGS :]
    return history


def kills_in_a_row(record: Record) -> int:
    """How many attempts were killed just before the present one. The history always has room to show five."""
    kills = 0
    for happening in reversed(record.history):
        if happening.kind == "attempt":
            kills += 1
        elif happening.kind != "failed" or (happening.detail or "").partition(":")[0] != "SystemExit":
            return max(kills - 1, 0)  # The attempt after this happening did not follow a kill.
    return kills


def message_of(error: BaseException) -> str:
    """The first line alone, since a database driver's later lines quote the statement's values."""
    if isinstance(error, Halt):
        return error.detail or error.reason
    with suppress(Exception):  # An exception's own __str__ may fail.
        if first_line := str(error).partition("\n")[0]:
            return f"{type(error).__name__}: {first_line}"
    return type(error).__name__


def _short(text: str | None) -> str | None:
    """MessagePack takes no lone surrogate."""
    return text and text[:MAX_DETAIL].encode(errors="replace").decode()
