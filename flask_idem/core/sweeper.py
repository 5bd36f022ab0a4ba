"""Removes expired records, in the background, from stores that have no expiry of their own."""

from __future__ import annotations

import logging
import time

from ..stores.base import Store
from .keeper import PendingWrite, current_keeper

logger = logging.getLogger("flask_idem")

BATCH = 500
_INTERVAL = 1.0
_BURST = 0.2


class Sweeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._due = 0.0

    def nudge(self) -> None:
        """Called for each new record, so an idle app does no work."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            current_keeper().tidying.add(PendingWrite(self._sweep, deadline=now + 60))

    def _sweep(self) -> float | None:
        stop = time.monotonic() + _BURST
        try:
            while self._store.purge(BATCH) == BATCH:
                if time.monotonic() > stop:
                    self._due = time.monotonic() + _INTERVAL
                    return 0.0
                time.sleep(0.002)  # Let requests at the write lock.
        except Exception as error:
            logger.warning("Expired records were not removed this time: %r", error)
        return None
