"""Starts the watch on a run's database writes. An app that has not imported SQLAlchemy pays nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache

from .database_writes import DatabaseWrites

UNWATCHED = DatabaseWrites()


def watch_writes(find: Callable[[], DatabaseWrites | None] | None = None) -> DatabaseWrites:
    """Start watching this thread or task, until the result is closed.

    :param find: Gives the ``DatabaseWrites`` of the run that the calling thread was handed, as by
        ``flask.copy_current_request_context``, which copies no context variable. ``find`` is called at each SQL
        statement, so every run should pass the same function.
    """
    return _watcher()(find) if "sqlalchemy" in sys.modules else UNWATCHED


@cache
def _watcher() -> Callable[..., DatabaseWrites]:
    from .sql.writes import SQLWrites

    return SQLWrites
