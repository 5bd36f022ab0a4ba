"""What a run does through SQLAlchemy: its commits, and the transaction that its claim or one of its steps joins."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from ..base import Store, StoreError
from .commits import Watch
from .joining import Joined, connection_of, nesting_of
from .store import SQLAlchemyStore
from .transaction import Transaction


class SQLWrites(Watch):
    _transaction: Transaction | None = None

    @property
    def _joined(self) -> Joined | None:
        return self._transaction.joined if self._transaction else None

    @property
    def commits(self) -> int:  # type: ignore[override]
        joined = self._joined
        return self.seen + (joined.saved if joined and not joined.failed else 0)

    def join(self, store: Store, on_obstacle: Callable[[str], None]) -> None:
        assert isinstance(store, SQLAlchemyStore) and store.session is not None
        session = store.session()
        if problem := nesting_of(session):
            return on_obstacle(problem)
        self._on_obstacle = on_obstacle
        self._transaction = Transaction(store, session, self, self._leave_for_other_database)

    def store_for(self, store: Store) -> Store:
        return self._transaction if self._transaction and self._transaction.store is store else store

    def begin(self) -> None:
        self.counting = True
        if self._transaction:
            self._transaction.begin()

    def meet_obstacle(self, problem: str) -> None:
        if self._joined:
            self._on_obstacle(problem)

    def _leave_for_other_database(self) -> None:
        self.meet_obstacle("it writes to another database")
        self.commit()

    def mark_for_rollback(self) -> bool:
        if joined := self._joined:
            joined.failed = True
        return joined is not None

    def commit(self) -> None:
        if self._transaction:
            self.seen = self.commits
            self._transaction.over = self.counting
            self._transaction.commit()

    def roll_back(self) -> None:
        if self._transaction:
            self._transaction.end(None)

    @contextmanager
    def transaction(self, store: Store) -> Iterator[tuple[Callable[[], None], Callable[..., bool]]]:
        assert isinstance(store, SQLAlchemyStore) and store.session is not None
        session = store.session()
        if session.in_transaction() and _has_frozen_snapshot(session.connection()):
            session.commit()  # The claim was written after that snapshot, and could not be changed within it.
        was_idle = not session.in_transaction()
        connection = connection_of(session)
        if connection.dialect.name == "sqlite" and not connection.connection.dbapi_connection.in_transaction:  # type: ignore[union-attr]
            # A step that reads first could not wait for the write lock later.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        joined = Joined(session, connection, was_idle, self, _refuse_other_database)

        def commit(*writes: tuple[str, bytes, bytes, float]) -> bool:
            return joined.end(lambda link: all(store.statements.replace(link, *write) for write in writes))

        try:
            yield session.commit, commit
        finally:
            if joined.is_open:
                joined.end(None)

    def close(self) -> None:
        try:
            if self._transaction:
                self._transaction.over = True
                self.roll_back()
        finally:
            super().close()


def _has_frozen_snapshot(link: sa.Connection) -> bool:
    return link.dialect.name == "postgresql" and link.get_isolation_level() != "READ COMMITTED"


def _refuse_other_database() -> None:
    raise StoreError("A step with transaction=True can't write to a second database. Give that a step of its own.")
