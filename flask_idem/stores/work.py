"""The way to the app's own databases, for the layers above. An app that has not imported SQLAlchemy pays nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TypeGuard

from .. import stores
from .base import Store, Work

NO_WORK = Work()


def watch_work(find: Callable[[], Work | None] | None = None) -> Work:
    """Start watching this thread or task, until the result is closed.

    :param find: Gives the work that the calling thread was handed, as by ``flask.copy_current_request_context``, which
        copies no context variable. It is asked at each SQL statement, so every run should pass the same function.
    """
    work: Work = _sql().SQLWork(find) if "sqlalchemy" in sys.modules else NO_WORK
    return work


def transaction_obstacle(store: Store) -> str | None:
    """Why claims in this store can't join the app's transactions, if they can't. Needs the app's context."""
    if not _is_sql(store):
        return "its store is not an SQLAlchemyStore"
    problem: str | None = _sql().obstacle(store)
    return problem


def try_joining(store: Store) -> None:
    """Raises if a request could not put its claim in the session's transaction. Needs the app's context."""
    assert _is_sql(store) and store.session is not None
    with store.session.session_factory() as session:
        _sql().connection_of(session)


def end_session(store: Store, *, commit: bool) -> None:
    """Commit or roll back the app's session, if this store knows one. Needs the app's context."""
    if _is_sql(store) and store.session is not None:
        store.session.commit() if commit else store.session.rollback()


def _is_sql(store: Store) -> TypeGuard[stores.SQLAlchemyStore]:
    return "sqlalchemy" in sys.modules and isinstance(store, _sql().SQLAlchemyStore)


@cache
def _sql() -> ModuleType:
    from .sql import work

    return work
