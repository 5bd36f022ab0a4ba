"""A failing store in the log: its first failure, a summary now and then, and its recovery."""

from __future__ import annotations

import logging
import math
import time

logger = logging.getLogger("flask_idem")

SUMMARY_SECONDS = 30.0


class Outages:
    #: A call has failed, and no recovery has been logged since.
    open = False
    _is_announced = False
    _unlogged = 0
    _logged_at = -math.inf

    def failed(self, who: str, operation: str, error: Exception) -> None:
        # By the clock alone, so that a store with one server down, which fails and recovers by turns, is as quiet.
        now = time.monotonic()
        self.open = True
        if now < self._logged_at + SUMMARY_SECONDS:
            self._unlogged += 1
            return
        self._is_announced = True
        self._logged_at = now
        logger.warning("%s met a failed %s in the store: %s%s", who, operation, summarise(error), self._others())

    def recovered(self) -> None:
        if self._is_announced or time.monotonic() >= self._logged_at + SUMMARY_SECONDS:
            self.open = self._is_announced = False
            logger.warning("The store takes writes again.%s", self._others())

    def _others(self) -> str:
        count = self._unlogged
        self._unlogged = 0
        return f" {count} more calls failed since the last report." if count else ""


def summarise(error: BaseException) -> str:
    """The first line alone: a driver's later lines quote the statement's values."""
    first_line = str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}({first_line!r})"
