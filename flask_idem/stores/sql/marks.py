"""Adds a write of the claim's record to a commit of the app's, where the store is in that database."""

from __future__ import annotations

import sqlalchemy as sa

from ..base import Store, Write
from ..database_writes import Commit
from ..summary import TOKEN_BYTES
from .direct import is_in_autocommit, link_to
from .store import SQLAlchemyStore
from .table import DIALECTS


class SQLCommit(Commit):
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self.is_only_writer = connection.dialect.name == "sqlite"

    def add(self, store: Store, prefix: bytes, write: Write) -> bool:
        # One database has many spellings. If this connection finds the claim's token, it is in the store's database.
        connection = self._connection
        if self.is_only_writer:
            try:
                if hasattr(store, "replace_through"):  # Importing SQLiteStore would need a Python that has sqlite3.
                    return bool(store.replace_through(connection.exec_driver_sql, prefix, write))
                return self._may_reach(store) and self._replace(store, prefix, write)
            except sa.exc.OperationalError as error:
                if "no such table" not in str(error.orig):
                    raise
                return False
        if not self._may_reach(store) or is_in_autocommit(connection):
            return False
        # The view may have changed its role or its search path, and on PostgreSQL an error would abort its writes.
        with connection.begin_nested() as savepoint:
            try:
                return self._replace(store, prefix, write)
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated:
                    raise
                savepoint.rollback()  # This raises if the database has rolled the whole transaction back.
                return False

    def _may_reach(self, store: Store) -> bool:
        engine = self._connection.engine
        return (
            isinstance(store, SQLAlchemyStore)
            and DIALECTS.get(engine.name) is store.statements.dialect
            and (self.is_only_writer or engine.url.database == store.engine.url.database)
        )

    def _replace(self, store: Store, prefix: bytes, write: Write) -> bool:
        assert isinstance(store, SQLAlchemyStore)
        link = link_to(self._connection)
        # Read first: under repeatable read, updating a row that is newer than the snapshot can end the transaction.
        entry = store.statements.read(link, write.name)
        if entry is None or not entry.value.startswith(prefix):
            return False
        return store.statements.replace(link, write.name, entry.value[:TOKEN_BYTES], write.value, write.ttl)
