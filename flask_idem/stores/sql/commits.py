"""Notices when a run commits a write through SQLAlchemy. After that, its key can't be given back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.orm import Session

from ..database_writes import Commit, DatabaseWrites
from .direct import is_in_autocommit
from .marks import SQLCommit

# How a read begins, after any comments. A comment that nests, or that MySQL runs (/*! ... */), is not skipped.
_READS = re.compile(
    r"(?:[\s(]|--[^\r\n]*[\r\n]|/\*(?!M?!)(?:(?!/\*|\*/).)*\*/)*"
    r"(?:\Z|(?:select|with|values|show|explain|describe|begin|savepoint|save|release|rollback"
    r"|pragma(?!.*=)|set(?!\s+(?:statement|global|persist|password|default)))\b)",
    re.IGNORECASE | re.DOTALL,
)
# These make a write of what began as a read: SELECT ... INTO, EXPLAIN ANALYZE DELETE, or a batch on SQL Server, which
# needs no semicolons.
_WRITES = re.compile(
    r"\b(insert|(?<!\bfor )(?<!\bkey )update|delete|merge|into|exec|execute|create|alter|drop|truncate|setval)\b",
    re.IGNORECASE,
)
# SQLAlchemy has no event for a COMMIT that is sent as text.
_COMMITS = re.compile(r"(^|;)\s*commit\b", re.IGNORECASE)

# There are several watches where a view calls a function that has a claim of its own. The function's writes count for
# the view too.
_watches: ContextVar[tuple[Watch, ...]] = ContextVar("flask_idem.commits", default=())
_is_own_statement = ContextVar("flask_idem.own_statement", default=False)
# The open watches whose runs may be handed to another thread, and how such a thread finds its run's ``DatabaseWrites``.
_shared: dict[Watch, Callable[[], DatabaseWrites | None]] = {}
# The open watches whose runs must hear of a commit before it is made.
_guards: dict[Watch, Callable[[Commit], bool]] = {}


class Watch(DatabaseWrites):
    is_watched = True
    #: True from the claim on. What hooks committed before the claim does not count among the run's writes.
    counting = False
    #: True until the view returns. Later writes, such as an error handler's audit row, do not count, unless they
    #: come from a session that the view left with changes to flush.
    in_view = True
    #: How many writes the run has really committed.
    seen = 0

    def __init__(self, find: Callable[[], DatabaseWrites | None] | None) -> None:
        #: The connections that have uncommitted writes.
        self.written: set[Any] = set()
        self.sessions: set[Any] = set()
        _watches.set((*_watches.get(), self))
        if find is not None:
            _shared[self] = find

    def inner(self) -> tuple[Watch, ...]:
        """The watches of the runs that this run has called, and that have not ended."""
        watches = _watches.get()
        return tuple(watch for watch in watches[watches.index(self) + 1 :] if watch.counting) if self in watches else ()

    def guard_commits(self, guard: Callable[[Commit], bool]) -> None:
        _guards[self] = guard

    def leave(self) -> None:
        self.in_view = False
        if self.sessions:
            self.sessions = {session for session in self.sessions if session.new or session.dirty or session.deleted}

    def close(self) -> None:
        _shared.pop(self, None)
        _guards.pop(self, None)
        self.written.clear()
        self.sessions.clear()
        _watches.set(tuple(watch for watch in _watches.get() if watch is not self))


@contextmanager
def unwatched() -> Iterator[None]:
    """For the store's own statements on the app's connection."""
    token = _is_own_statement.set(True)
    try:
        yield
    finally:
        _is_own_statement.reset(token)


def _watching() -> tuple[Watch, ...]:
    if _is_own_statement.get():
        return ()
    watches = _watches.get()
    for find in set(_shared.values()):
        if isinstance(carried := find(), Watch) and carried not in watches:
            watches = carried, *watches
    return watches


def _ask_guard(watch: Watch, connection: Any, commit: Commit) -> None:
    try:
        with unwatched():
            if (guard := _guards.get(watch)) and guard(commit):
                _guards.pop(watch, None)
    except BaseException:
        # SQLAlchemy takes a commit that raised for the transaction's end. It would return the connection to the pool
        # with the writes still on it, for the next request to commit.
        _on_rollback(connection)
        try:
            connection.dialect.do_rollback(connection.connection)
        except Exception:
            connection.invalidate()
        raise


@event.listens_for(Engine, "before_cursor_execute")
def _before_statement(connection: Any, cursor: Any, statement: str, *details: Any) -> None:
    for watch in _watching() if _guards else ():
        is_guarded = watch in _guards and (watch.in_view or watch.sessions)
        if is_guarded and _is_write(statement) and (is_in_autocommit(connection) or _COMMITS.search(statement)):
            _ask_guard(watch, connection, SQLCommit(connection))


@event.listens_for(Engine, "after_cursor_execute")
def _on_statement(connection: Any, cursor: Any, statement: str, *details: Any) -> None:
    for watch in _watching():
        if (watch.in_view or watch.sessions) and _is_write(statement):
            if _needs_no_commit(connection) or _COMMITS.search(statement):
                watch.seen += watch.counting
            else:
                watch.written.add(connection)
        if connection in watch.written and _has_sqlite_committed(connection, statement):
            watch.seen += watch.counting


def _needs_no_commit(connection: Any) -> bool:
    """Whether autocommit has already committed the write that has just run."""
    if connection._is_autocommit_isolation():  # The app may use a driver that only SQLAlchemy knows how to ask.
        return True
    # MySQL Connector sends a query to read its autocommit setting, and the write's results may still be unread.
    if connection.dialect.driver == "mysqlconnector":
        return not connection.connection.dbapi_connection.in_transaction
    return is_in_autocommit(connection)


def _has_sqlite_committed(connection: Any, statement: str) -> bool:
    """sqlite3 sends no BEGIN before a WITH or a SAVEPOINT. Outside a transaction, a write that begins with WITH
    therefore commits at once, and so does the RELEASE of the outermost savepoint.
    """
    return (
        connection.dialect.driver == "pysqlite"
        and not connection.connection.dbapi_connection.in_transaction
        and statement.lstrip().lower().startswith(("with", "release"))
    )


def _is_write(statement: str) -> bool:
    """In doubt, a statement is a write.

    Databases quote in different ways, so a word or a semicolon counts inside quotes too.
    """
    return bool(_WRITES.search(statement)) or not all(map(_READS.match, statement.split(";")))


@event.listens_for(Engine, "prepare_twophase")
def _before_commit(connection: Any, *two_phase: Any) -> None:
    for watch in _watching():
        if watch in _guards and connection in watch.written:
            # A prepared transaction may stay open for long, and must not keep the claim's row locked.
            _ask_guard(watch, connection, Commit() if two_phase else SQLCommit(connection))


@event.listens_for(Engine, "commit")
@event.listens_for(Engine, "commit_twophase")
def _on_commit(connection: Any, *two_phase: Any) -> None:
    if _guards:
        _before_commit(connection, *two_phase)
    # SQLAlchemy fires this before the commit. That suits us: a commit that raises may still have gone through.
    for watch in _watching():
        if connection in watch.written:
            watch.seen += watch.counting
            watch.written.discard(connection)


@event.listens_for(Engine, "rollback")
@event.listens_for(Engine, "rollback_twophase")
def _on_rollback(connection: Any, *details: Any) -> None:
    for watch in _watching():
        watch.written.discard(connection)


@event.listens_for(Session, "after_transaction_create")
def _on_session_begin(session: Any, transaction: Any) -> None:
    for watch in _watches.get():
        if watch.in_view:
            watch.sessions.add(session)


@event.listens_for(Session, "after_transaction_end")
def _on_session_end(session: Any, transaction: Any) -> None:
    if transaction.parent is None:
        for watch in _watches.get():
            watch.sessions.discard(session)
