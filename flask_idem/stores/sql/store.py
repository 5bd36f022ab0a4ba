from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import scoped_session

from ..base import HORIZON, Appointment, Entry, Finding, Found, Store, Then, Write, appointments_in
from .calls import Calls
from .connecting import connect
from .connection import SQLConnection
from .engines import engine_from_url, engine_of, supported
from .statements import Statements
from .table import define_table

_COMMITS_LAZILY = sa.text("SELECT current_setting('synchronous_commit') = 'off'")


class SQLAlchemyStore(Store):
    """Keys in a table on PostgreSQL, MySQL, MariaDB, SQL Server or SQLite: ``SQLAlchemyStore(db)``.

    It opens up to eight connections per process, as the engine would but outside its pool.

    :param source: A URL, an ``Engine``, a ``scoped_session`` or a Flask-SQLAlchemy ``db``.
    :param session: The ``scoped_session`` that views use, for ``transaction=True`` with a URL or an engine.
    :param table_name: The table's name.
    :param metadata: The ``MetaData`` that the table joins, for migrations. By default that of ``db``.
    :param create_table: Create the table on first use.
    :param timeout: Seconds that a call may take, connecting included.
    :raises TypeError: ``source`` is none of those.
    """

    expires_records = False

    def __init__(
        self,
        source: Any,
        *,
        session: scoped_session[Any] | None = None,
        table_name: str = "idem_keys",
        metadata: sa.MetaData | None = None,
        create_table: bool = True,
        timeout: float = 2.0,
    ) -> None:
        #: ``None`` if the session decides: under an app factory, it has an engine for each app.
        self._engine = None
        if isinstance(source, (str, sa.URL)):
            self._engine = engine_from_url(source, getattr(metadata, "schema", None))
        elif isinstance(source, sa.Engine):
            self._engine = supported(source)
        elif isinstance(source, scoped_session):
            session = source
        elif isinstance(getattr(source, "session", None), scoped_session):
            session = source.session
            metadata = source.metadata if metadata is None else metadata
        else:
            raise TypeError("SQLAlchemyStore takes a URL, an Engine, a scoped_session or a Flask-SQLAlchemy db.")
        self.session = session
        self.table = define_table(table_name, sa.MetaData() if metadata is None else metadata)
        self._create_table = create_table
        self._timeout = timeout
        self._by_process: dict[int, Calls] = {}
        self.defers = self._engine is not None and self._engine.driver == "psycopg"

    @cached_property
    def engine(self) -> sa.Engine:
        return self._find_engine()

    @cached_property
    def statements(self) -> Statements:
        return Statements(self.table, self.engine.name)

    def for_app(self, app: Any) -> Store:
        session = self.session
        with app.app_context():
            engine = self._find_engine()
        if session is None and "sqlalchemy" in app.extensions:
            session = app.extensions["sqlalchemy"].session
        return SQLAlchemyStore(
            engine,
            session=session,
            table_name=self.table.name,
            metadata=self.table.metadata,
            create_table=self._create_table,
            timeout=self._timeout,
        )

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        return self._calls().run(lambda connection: self.statements.insert(connection.link, Write(name, value, ttl)))[0]

    def insert_pair(self, first: Write, second: Write) -> Found:
        return self._calls().run(lambda connection: self.statements.insert(connection.link, first, second))

    def read(self, name: str) -> Entry | None:
        return self._calls().run(lambda connection: self.statements.read(connection.link, name))

    def read_pair(self, name: str, other: str) -> Found:
        """The values under two names, in one round trip.

        :meta private:
        """
        return self._calls().run(lambda connection: self.statements.read_pair(connection.link, name, other))

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        return self._calls().run(lambda connection: self.statements.replace(connection.link, name, token, value, ttl))

    def replace_soon(self, name: str, token: bytes, value: bytes, ttl: float, then: Then) -> bool:
        sql = self.statements
        return self.defers and self._calls().run(
            lambda connection: connection.defer(sql.update, sql.row(name, value, ttl, token), then)
        )

    def collect(self) -> None:
        if calls := self._by_process.get(os.getpid()):
            calls.collect()

    def delete(self, name: str, token: bytes) -> bool:
        return self._calls().run(lambda connection: self.statements.delete(connection.link, name, token))

    def scan(self, prefix: str, *, unfinished: bool = False) -> Iterator[tuple[str, Entry]]:
        def read_page(connection: SQLConnection) -> Any:
            return self.statements.read_page(connection.sa_connection, prefix, after, unfinished)

        after = prefix
        while after is not None:
            page, after = self._calls().run(read_page, in_thread=True)
            yield from (item for item in page if item[0].startswith(prefix))

    def scan_unfinished(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        return self.scan(prefix, unfinished=True)

    def appointments(self, agenda: str, start: float, end: float, limit: int | None = None) -> list[Appointment]:
        def read(connection: SQLConnection) -> list[tuple[str, Entry]]:
            return self.statements.read_expiring(
                connection.sa_connection, agenda, HORIZON + start, HORIZON + end, limit
            )

        return list(appointments_in(agenda, self._calls().run(read, in_thread=True)))

    def purge(self, limit: int) -> int:
        return self._calls().run(
            lambda connection: self.statements.purge(connection.sa_connection, limit), in_thread=True
        )

    def check(self) -> list[Finding]:
        super().check()
        return self._calls().run(self._findings)

    def close(self) -> None:
        if calls := self._by_process.get(os.getpid()):
            calls.pool.close()

    def transaction_obstacle(self) -> str | None:
        if self.session is None:
            return "its store knows no session, as SQLAlchemyStore(db) or SQLAlchemyStore(engine, session=...) would"
        try:
            engine = engine_of(self.session)
        except sa.exc.UnboundExecutionError:
            return "the session has no default database"
        return None if _database_of(engine) == _database_of(self.engine) else "its store is in another database"

    def end_session(self, *, commit: bool) -> None:
        if self.session is not None:
            self.session.commit() if commit else self.session.rollback()

    def _findings(self, connection: SQLConnection) -> list[Finding]:
        findings = []
        if obstacle := self.statements.obstacle(connection.link):
            findings.append(Finding(obstacle))
        if self.statements.max_value_bytes < 2**20 + 2**16:
            findings.append(Finding("max_allowed_packet is too low for a response of 1 MiB. Set it to 16M.", False))
        if self.engine.name == "postgresql" and connection.link.execute(_COMMITS_LAZILY, {}).fetchall()[0][0]:
            message = "PostgreSQL has synchronous_commit=off, so a crash forgets recent keys. Set it to on."
            findings.append(Finding(message, at_startup=False))
        if self.session is not None and connection.note:
            findings.append(Finding(connection.note, at_startup=False, is_problem=False))
        return findings

    def _find_engine(self) -> sa.Engine:
        if self._engine is not None:
            return self._engine
        assert self.session is not None
        return supported(engine_of(self.session))

    def _calls(self) -> Calls:
        """A child of ``fork`` has none of its parent's threads, which may have been holding turns."""
        if calls := self._by_process.get(os.getpid()):
            return calls
        missing = self.table if self._create_table else None
        connecting = partial(connect, self.engine, self.statements, missing, self._timeout)
        return self._by_process.setdefault(os.getpid(), Calls(connecting, self._timeout))


def _database_of(engine: sa.Engine) -> tuple[object, ...]:
    url = engine.url
    return url.get_backend_name(), url.host, url.port, url.database, url.query.get("host")
