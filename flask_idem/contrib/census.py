"""How many keys are unknown. A count goes through the whole store, so all workers share the last one, in the store.

Its entry also says whose turn it is. The time that it has left beyond ``_KEPT_SECONDS`` is the time until the next
count is due, so only the store's clock counts, and the turn of a worker that dies runs out by itself.
"""

from __future__ import annotations

import logging
import threading
import time
from concurrent.futures import Future, wait
from typing import NamedTuple

import msgspec
from flask import Flask

from ..core.keyspace import Keyspace
from ..core.outages import summarise
from ..core.slot import annex, data_of
from ..functions.operations import Operations, can_list
from ..runtime import Runtime, runtime_of
from ..stores.summary import TOKEN_BYTES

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

    @property
    def oldest_age(self) -> float:
        return 0.0 if self.since is None else max(time.time() - self.since, 0.0)


_decode = msgspec.json.Decoder(Count | None).decode


def count_unknown(app: Flask) -> Count | None:
    """The latest count. ``None`` before the first, and where the store is down or can't list its keys."""
    try:
        runtime = runtime_of(app)
        return _latest(runtime, runtime.keyspace) if can_list(runtime.keyspace.store) else None
    except Exception as error:
        _report(error)
        return None


def _latest(runtime: Runtime, keyspace: Keyspace) -> Count | None:
    store, name = keyspace.store, keyspace.annex_name("census")
    entry = store.read(name)
    last: Count | None = entry and _decode(data_of(entry.value))
    if entry and entry.time_left > _KEPT_SECONDS:
        return last
    turn, life = _packed(last), _KEPT_SECONDS + max(_TURN_SECONDS, REST * last.took if last else 0)
    if not (
        store.replace(name, entry.value[:TOKEN_BYTES], turn, life) if entry else not store.insert(name, turn, life)
    ):
        return last
    fresh: Future[Count | None] = Future()

    def recount() -> None:
        try:
            count = _count(runtime)
            # Also over a later turn: a first count may take longer than its own, and must not be lost each time.
            if now := store.read(name):
                store.replace(name, now.value[:TOKEN_BYTES], _packed(count), _KEPT_SECONDS + REST * count.took)
            fresh.set_result(count)
        except Exception as error:
            _report(error)
            fresh.set_result(None)

    threading.Thread(target=recount, name="flask-idem-census", daemon=True).start()
    return fresh.result() if wait([fresh], PATIENCE_SECONDS).done else last


def _count(runtime: Runtime) -> Count:
    operations, began = Operations(runtime), time.monotonic()
    # By a derived key, which is the same under each of the names that a key may have.
    times = {key.derive_key(""): key.created.timestamp() for key in operations.keys("unknown") if key.created}
    return Count(len(times), min(times.values(), default=None), time.monotonic() - began)


def _packed(count: Count | None) -> bytes:
    return annex(msgspec.json.encode(count))


def _report(error: Exception) -> None:
    logger.warning("The unknown keys could not be counted: %s", summarise(error))
