"""The app's session, held inside one real transaction: its commits only release savepoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..base import StoreError
from .commits import Watch, unwatched
from .direct import Link, is_in_autocommit, link_to

_JOINED = "flask_idem.joined"


def connection_of(session: Session) -> sa.Connection:
    """The session's own connection: a second one could wait for ever on a pool that requests have drained."""
    if problem := nesting_of(session):
        raise StoreError(f"transaction=True can't begin, since {problem}.")
    connection = session.connection()
    if is_in_autocommit(connection):
        raise StoreError("transaction=True needs a session that is not in autocommit.")
    return connection


def nesting_of(session: Session) -> str | None:
    if _JOINED in session.info:
        return "it is called inside another transaction=True"
    return "it is called inside a savepoint of the session" if session.in_nested_transaction() else None


class Joined:
    """The session's first transaction shares the savepoint from before the run, so its commit sends nothing."""

    #: The session has committed, and how often that included a write of the run's.
    has_commits = False
    saved = 0
    #: The run's writes are to be rolled back, so that only the claim is committed.
    failed = False
    is_open = True
    _committing = False

    def __init__(
        self, session: Session, connection: sa.Connection, was_idle: bool, watch: Watch, on_foreign: Callable[[], None]
    ) -> None:
        """``on_foreign`` is called before the session commits a write to another database."""
        self.connection = connection
        self._session = session
        self._watch = watch
        self._on_foreign = on_foreign
        self._other_engines: set[sa.Engine] = set()
        self._before_run = connection.begin_nested()
        self._hand_to_session(self._before_run, owns=False)
        if was_idle:  # As the view would have found it, so that it can call session.begin().
            session.get_transaction().close()  # type: ignore[union-attr]
        find_bind = session.get_bind

        def get_bind(*args: Any, **kwargs: Any) -> sa.Engine | sa.Connection:
            bind = find_bind(*args, **kwargs)
            if bind is connection.engine:
                return connection
            self._other_engines.add(bind.engine)
            return bind

        self._join_mode = session.join_transaction_mode
        session.join_transaction_mode = "rollback_only"
        vars(session)["get_bind"] = get_bind
        session.info[_JOINED] = self

    def end(self, write: Callable[[Link], bool] | None, unlock: Callable[[sa.Connection], None] | None = None) -> bool:
        """Commit with ``write``, if it is given and succeeds, or else roll back."""
        self.is_open = False
        connection = self.connection
        session = self._session
        del vars(session)["get_bind"], session.info[_JOINED]
        session.join_transaction_mode = self._join_mode
        try:
            if session.in_transaction() and not self._committing:
                session.rollback()  # What the run never committed stays uncommitted.
            if write is not None and self.failed:
                self._before_run.close()
            with unwatched():
                written = write is not None and write(link_to(connection))
            connection.commit() if written else connection.rollback()
            if unlock:
                unlock(connection)
        except BaseException:
            connection.invalidate()
            connection.close()
            raise
        if self._committing:  # The session is in its own commit. It gets a real transaction to finish.
            self._hand_to_session(connection.get_transaction() or connection.begin(), owns=True)
        else:
            connection.close()
        return written

    def _hand_to_session(self, transaction: sa.Transaction, *, owns: bool) -> None:
        # No public call swaps what a session's open transaction will commit. Starting a new one instead would lose the
        # locks, SET LOCALs and pending changes from before the gate.
        connection = self.connection
        joined = self._session.get_transaction()._connections  # type: ignore[union-attr]
        joined[connection] = joined[connection.engine] = (connection, transaction, owns, owns)  # Commit it, close it.

    def before_commit(self) -> None:
        self._session.flush()
        written = self._watch.written
        if any(self.connection in inner.written for inner in self._watch.inner()):
            # The inner function's key would stay done, even if a rollback here took that function's writes back.
            raise StoreError(
                "A function that runs once can't commit inside transaction=True. Make it a plain function."
            )
        self.has_commits = True
        self.saved += self.connection in written
        if any(connection.engine in self._other_engines for connection in tuple(written)):
            self._committing = True
            try:
                self._on_foreign()
            finally:
                self._committing = False

    def after_end(self) -> None:
        self._watch.written.discard(self.connection)
        # The session's first transaction ended without a commit.
        if self._session.join_transaction_mode == "rollback_only":
            self._session.join_transaction_mode = "create_savepoint"
            if not self.connection.invalidated:
                self._before_run.close()  # Session.close() has not rolled it back.
                self._before_run = self.connection.begin_nested()


@sa.event.listens_for(Session, "before_commit")
def _before_commit(session: Session) -> None:
    if (joined := session.info.get(_JOINED)) and not session.in_nested_transaction():
        joined.before_commit()


@sa.event.listens_for(Session, "after_commit", insert=True)  # Runs first, since an app's listener may raise.
def _after_commit(session: Session) -> None:
    if _JOINED in session.info and not session.in_nested_transaction():
        session.join_transaction_mode = "create_savepoint"


@sa.event.listens_for(Session, "after_transaction_end")
def _after_end(session: Session, transaction: Any) -> None:
    if transaction.parent is None and (joined := session.info.get(_JOINED)):
        joined.after_end()
