"""An agenda as one sorted set, since a scan goes through every name on the server.

A name's score is the microsecond at which it is due, by the server's clock. That score is also its token.
"""

from __future__ import annotations

from typing import Any

from ..base import Appointment
from .scan import STAGED

_NOW = "local t=redis.call('TIME') local function at(delay) return string.format('%.0f',t[1]*1e6+t[2]+delay*1e6) end "
_SCHEDULE = f"#!lua flags=allow-oom\n{_NOW}local s=at(ARGV[2]) redis.call('ZADD',KEYS[1],s,ARGV[1]) return s"
_UNSCHEDULE = (
    "#!lua flags=allow-oom\nif ARGV[2]=='' or tonumber(redis.call('ZSCORE',KEYS[1],ARGV[1]) or 0)==tonumber(ARGV[2])"
    " then redis.call('ZREM',KEYS[1],ARGV[1]) end"
)
_RANGE = (
    f"{_NOW}return {{at(0),"
    "redis.call('ZRANGE',KEYS[1],at(ARGV[1]),at(ARGV[2]),'BYSCORE','LIMIT',0,ARGV[3],'WITHSCORES')}"
)


def scheduling(agenda: str, name: str, delay: float) -> tuple[Any, ...]:
    return "EVAL", _SCHEDULE, 1, _set_of(agenda), name, delay


def unscheduling(agenda: str, name: str, token: bytes | None) -> tuple[Any, ...]:
    return "EVAL", _UNSCHEDULE, 1, _set_of(agenda), name, token or b""


def listing(agenda: str, start: float, end: float, limit: int | None) -> tuple[Any, ...]:
    return "EVAL", _RANGE, 1, _set_of(agenda), start, end, -1 if limit is None else limit


def appointments_of(reply: list[Any]) -> list[Appointment]:
    now, found = reply
    pairs = zip(found[::2], found[1::2], strict=True)
    return [Appointment(name.decode(), score, (float(score) - float(now)) / 1e6) for name, score in pairs]


def _set_of(agenda: str) -> str:
    """The sorted set's name. It ends in ``STAGED`` so that every release's scan skips it: GET fails on a set."""
    return f"{agenda}set{STAGED}"
