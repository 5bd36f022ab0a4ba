"""What needs a person. A count goes through the whole store, so all workers share the last one, in the store.

Its entry also says whose turn it is. The time that it has left beyond ``_KEPT_SECONDS`` is the time until the next
count is due, so only the store's clock counts, and the turn of a worker that dies runs out by itself.
"""

from __future__ import annotations

import logging
import threading
import time
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from ..core.outages import summarise
from ..core.record import data_of, side_value
from ..stores.base import can_list
from ..stores.summary import TOKEN_BYTES
from ..web.declaring.startup import WebRuntime
from .describing import cause_of, is_unknown
from .filters import Filter
from .finding import Finder

logger = logging.getLogger("flask_idem")

#: After a count, none is made for this many times as long as it took.
REST = 50

_TURN_SECONDS = 60.0
_KEPT_SECONDS = 3600.0


#: The limits of the ages by which items are counted, in seconds. One more count is of those that are older.
AGES = (900, 3600, 6 * 3600, 24 * 3600, 7 * 24 * 3600)
_IDS_FOR_EACH_CAUSE = 200


class Overview(NamedTuple):
    """The items that were unknown or needed a person, when the store was last counted."""

    #: When that was, in Unix time, and the seconds that it took.
    counted_at: float
    took: float
    #: How many are unknown, and when the first attempt of the oldest began.
    keys: int
    since: float | None
    #: How many are workflows that are stuck.
    stuck: int
    #: How many need a person for each cause, the cause with the oldest first.
    causes: dict[str, int]
    #: The ids of the oldest 200 for each cause, the oldest first.
    oldest: dict[str, list[str]]
    #: How many of those that need a person are younger than each of :data:`AGES` in turn, and how many are older.
    by_age: list[int]

    @property
    def oldest_age(self) -> float:
        return 0.0 if self.since is None else max(time.time() - self.since, 0.0)


_decode = msgspec.json.Decoder(Overview | None).decode


def latest_count(runtime: WebRuntime, patience: float) -> Overview | None:
    """Start a count if one is due, and wait this long for it. ``None`` until the first one is over."""
    store = runtime.keyspace.store
    if not can_list(store):
        raise NotImplementedError("This store can't list its keys.")
    name = runtime.keyspace.side_name("census")
    # Where there is no entry yet, this one says that a count is due.
    store.insert(name, side_value(b"null"), _TURN_SECONDS)
    entry = store.read(name)
    if entry and entry.time_left <= _KEPT_SECONDS:
        last = _decode(data_of(entry.value))
        turn = max(_TURN_SECONDS, REST * last.took if last else 0)
        if store.replace(name, entry.value[:TOKEN_BYTES], side_value(data_of(entry.value)), _KEPT_SECONDS + turn):
            thread = threading.Thread(target=_recount, args=(runtime, name), name="flask-idem-census", daemon=True)
            thread.start()
            thread.join(patience)
            entry = store.read(name)
    return entry and _decode(data_of(entry.value))


def _recount(runtime: WebRuntime, name: str) -> None:
    with logging_failure():
        count = _count(Finder(runtime))
        # This also writes over another worker's turn, or a first count that outlasts its own would always be lost.
        store = runtime.keyspace.store
        if entry := store.read(name):
            value = side_value(msgspec.json.encode(count))
            store.replace(name, entry.value[:TOKEN_BYTES], value, _KEPT_SECONDS + REST * count.took)


def _count(finder: Finder) -> Overview:
    began = time.monotonic()
    now = time.time()
    unknown = []
    stuck = 0
    needy = []
    for found in finder.scan(Filter(unfinished=True)):
        is_in_doubt = is_unknown(found)
        # A request that waits for its workflow is counted as that workflow.
        if (is_in_doubt or found.why_stuck) and finder.open_workflow_in(found) is None:
            stuck += found.record.is_workflow and found.why_stuck is not None
            unknown += [found.record.created] * is_in_doubt
            if cause := cause_of(found):
                needy.append((found.record.created, cause, found.name))

    causes: Counter[str] = Counter()
    oldest: dict[str, list[str]] = {}
    by_age = [0] * (len(AGES) + 1)
    for created, cause, id in sorted(needy):
        causes[cause] += 1
        by_age[bisect(AGES, now - created)] += 1
        if causes[cause] <= _IDS_FOR_EACH_CAUSE:
            oldest.setdefault(cause, []).append(id)
    took = time.monotonic() - began
    return Overview(now, took, len(unknown), min(unknown, default=None), stuck, dict(causes), oldest, by_age)


@contextmanager
def logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The unknown keys could not be counted: %s", summarise(error))
