"""A claim inside the run's own database transaction."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import md5, sha256

import msgspec
import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..base import Entry, Found, KeyBusyError, Store, StoreError, Write
from ..summary import TOKEN_BYTES
from .commits import Watch, unwatched
from .direct import Link, link_to
from .failures import LOST_A_RACE, OTHER_SESSION, POOLER, means
from .joining import Joined, connection_of
from .statements import Row
from .store import SQLAlchemyStore


class Transaction(Store):
    """One run's view of the store.

    A write that wins a name is made on the session's connection and left uncommitted. Later writes to that name wait
    here for :meth:`commit`. After that, calls go to the ordinary store.
    """

    #: The session's connection, from the first name that is won until the end.
    connection: sa.Connection | None = None
    #: Set when the run begins. Its savepoint comes after the claim's rows, so the view can't roll those back.
    joined: Joined | None = None
    _was_idle = True
    #: No transaction begins any more.
    over = False
    #: The error that rolled back the session's writes from before the gate. No run may go on without those writes.
    _spoiled_by: BaseException | None = None

    def __init__(self, store: SQLAlchemyStore, session: Session, watch: Watch, on_foreign: Callable[[], None]) -> None:
        self.store = store
        self._session = session
        self._sql = store.statements
        self._watch = watch
        self._on_foreign = on_foreign
        self._renewing = threading.RLock()
        self._forget_names()

    def _forget_names(self) -> None:
        #: The token in each row that was won, and what is to take its place: ``None`` to delete it.
        self._tokens: dict[str, bytes] = {}
        self._waiting: dict[str, Write | None] = {}
        self._labels: list[str] = []

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        if self.over:
            return self.store.insert(name, value, ttl)
        # Read outside the session, whose snapshot may be older than the first request's commit.
        entry = self.read(name)
        return entry.value if entry else self._insert_unseen(name, value, ttl)

    def insert_pair(self, first: Write, second: Write) -> Found:
        # Both names are read first, since on SQLite the write shuts other connections out.
        existing, rival = self.store.read_pair(first.name, second.name)
        existing = existing or self._insert_unseen(*first)
        return existing, rival or (None if existing else self._insert_unseen(*second))

    def _insert_unseen(self, name: str, value: bytes, ttl: float) -> bytes | None:
        row = self._sql.row(name, value, ttl)
        if self._win(name, value, lambda link, lock: self._sql.lock_and_add(link, lock, row)):
            return None
        if entry := self.read(name):
            return entry.value
        raise KeyBusyError

    def read(self, name: str) -> Entry | None:
        return self.store.read(name)

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        with self._renewing:
            if name in self._tokens:
                self._sql.row(name, value, ttl)  # Refuses a value that is too large.
                self._waiting[name] = Write(name, value, ttl)
                return True
        if self.over:
            return self.store.replace(name, token, value, ttl)
        return self._win(
            name,
            value,
            lambda link, lock: self._sql.try_lock(link, lock) and self._sql.replace(link, name, token, value, ttl),
        )

    def delete(self, name: str, token: bytes) -> bool:
        if name not in self._tokens:
            return self.store.delete(name, token)
        self._waiting[name] = None
        return True

    def begin(self) -> None:
        if self.connection is not None and self.joined is None:
            try:
                self.joined = Joined(self._session, self.connection, self._was_idle, self._watch, self._on_foreign)
            except BaseException as error:
                self.connection = None
                self._forget_names()
                self._session.invalidate()
                raise StoreError("The claim's connection was lost.") from error

    def commit(self) -> None:
        joined = self.joined
        saves = joined is not None and joined.has_commits and not joined.failed
        # When every name is given back and the run has saved nothing, a rollback removes the rows by itself.
        gives_back = self._waiting and not any(self._waiting.values())
        self.end(None if gives_back and not saves else self._write_waiting)

    def end(self, write: Callable[[Link], bool] | None) -> None:
        with self._renewing:
            self.begin()
            joined = self.joined
            self.joined = self.connection = None
            if joined is None:
                return
            if not self._was_idle:  # Giving a name back before the run also rolls back the hooks' writes.
                self._spoiled_by = KeyBusyError()
            try:
                with _naming_the_pooler():
                    committed = joined.end(write, self._unlock)
            finally:
                self._forget_names()
        if write and not committed:
            raise StoreError("The claim is gone: the database rolled the run's transaction back.")

    def _write_waiting(self, link: Link) -> bool:
        sql = self._sql
        tokens = self._tokens
        return all(
            sql.replace(link, name, tokens[name], *write[1:]) if write else sql.delete(link, name, tokens[name])
            for name, write in self._waiting.items()
        )

    def _win(self, name: str, value: bytes, write: Callable[[Link, Row], bool]) -> bool:
        if self._spoiled_by is not None:
            raise self._spoiled_by
        session = self._session
        is_first = self.connection is None
        if is_first:
            self._was_idle = not session.in_transaction()
        connection = self.connection or connection_of(session)
        lock = _lock_on(name, self.store.table, connection)
        self._labels.append(lock["label"])
        try:
            with unwatched(), _naming_the_pooler():
                if write(link_to(connection), lock):
                    self._tokens[name] = value[:TOKEN_BYTES]
                    self.connection = connection
                    return True
        except BaseException as error:
            if not is_first:
                raise
            if not means(error, LOST_A_RACE):
                session.invalidate()
                raise
            # Under repeatable read, a duplicate committed after our snapshot. Its record can now be read.
            self._spoiled_by = None if self._was_idle else error
        if is_first:
            self._unlock(connection)
            if self._was_idle or self._spoiled_by is not None:
                session.rollback()
        return False

    def _unlock(self, connection: sa.Connection) -> None:
        labels = {f"label_{index}": label for index, label in enumerate(self._labels)}
        self._labels = []
        if self._sql.dialect.must_unlock and not connection.invalidated:
            try:
                with unwatched():
                    link_to(connection).execute(_release(*labels), labels)
            except sa.exc.DBAPIError:
                connection.invalidate()  # That frees the locks too.


@cache
def _release(*parameters: str) -> sa.TextClause:
    """Not RELEASE_ALL_LOCKS(), which would free the app's own locks too."""
    return sa.text("DO " + ", ".join(f"RELEASE_LOCK(:{name})" for name in parameters))


def _lock_on(name: str, table: sa.Table, connection: sa.Connection) -> Row:
    """The lock's number and label, on which workers of every release must agree.

    MySQL's locks span its databases, so the label includes a hash of the database's name.
    """
    number = int.from_bytes(sha256(msgspec.msgpack.encode((str(table.name), name))).digest()[:8], "big", signed=True)
    database = md5((connection.dialect.default_schema_name or "").encode(), usedforsecurity=False).hexdigest()
    return {"number": number, "label": f"idem{database}{number}"}


@contextmanager
def _naming_the_pooler() -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        if means(error, OTHER_SESSION):
            raise StoreError(POOLER) from error
        raise
