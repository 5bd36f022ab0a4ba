"""How many keys are unknown. A count goes through the whole store, so all workers share the last one, in the store.

Its entry also says whose turn it is. The time that it has left beyond ``_KEPT_SECONDS`` is the time until the next
count is due, so only the store's clock counts, and the turn of a worker that dies runs out by itself.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
from flask import Flask

from ..core.outages import summarise
from ..core.record import data_of, side_value
from ..operations.operations import Operations
from ..stores.base import can_list
from ..stores.summary import TOKEN_BYTES
from ..web.declaring.startup import WebRuntime, runtime_of

logger = logging.getLogger("flask_idem")

#: After a count, none is made for this many times as long as it took.
REST = 50
#: How long a scrape waits for the count that it has started.
PATIENCE_SECONDS = 1.0

_TURN_SECONDS = 60.0
_KEPT_SECONDS = 3600.0


class Count(NamedTuple):
    keys: int
    #: When the first attempt of the oldest began.
    since: float | None
    #: The seconds that it took to count them.
    took: float
    #: How many of them are workflows that wait for a person.
    stuck: int

    @property
    def oldest_age(self) -> float:
        return 0.0 if self.since is None else max(time.time() - self.since, 0.0)


_decode = msgspec.json.Decoder(Count | None).decode


def counts_of(apps: Mapping[str, Flask]) -> list[tuple[str, Count]]:
    return [(name, count) for name, app in list(apps.items()) if (count := count_unknown(app))]


def count_unknown(app: Flask) -> Count | None:
    """The latest count. ``None`` before the first, and where the store is down or can't list its keys."""
    with _logging_failure():
        runtime = runtime_of(app)
        store = runtime.keyspace.store
        if not can_list(store):
            return None
        name = runtime.keyspace.side_name("count")
        # Where there is no entry yet, this one says that a count is due.
        store.insert(name, side_value(b"null"), _TURN_SECONDS)
        entry = store.read(name)
        if entry and entry.time_left <= _KEPT_SECONDS:
            last = _decode(data_of(entry.value))
            turn = max(_TURN_SECONDS, REST * last.took if last else 0)
            if store.replace(name, entry.value[:TOKEN_BYTES], side_value(data_of(entry.value)), _KEPT_SECONDS + turn):
                thread = threading.Thread(target=_recount, args=(runtime, name), name="flask-idem-census", daemon=True)
                thread.start()
                thread.join(PATIENCE_SECONDS)
                entry = store.read(name)
        return entry and _decode(data_of(entry.value))
    return None


def _recount(runtime: WebRuntime, name: str) -> None:
    with _logging_failure():
        began = time.monotonic()
        times = []
        stuck = 0
        for key in Operations(runtime).in_doubt():
            stuck += key.is_stuck and key.is_workflow
            if key.state == "unknown" and key.created:
                times.append(key.created.timestamp())
        count = Count(len(times), min(times, default=None), time.monotonic() - began, stuck)
        # This also writes over another worker's turn, or a first count that outlasts its own would always be lost.
        store = runtime.keyspace.store
        if entry := store.read(name):
            value = side_value(msgspec.json.encode(count))
            store.replace(name, entry.value[:TOKEN_BYTES], value, _KEPT_SECONDS + REST * count.took)


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The unknown keys could not be counted: %s", summarise(error))
