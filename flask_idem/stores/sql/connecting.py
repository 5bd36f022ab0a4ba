"""Opening a connection of the store's own: set up as the app's are, but committing every statement."""

from __future__ import annotations

import select
from typing import Any

import sqlalchemy as sa

from .connection import PyMySQLConnection, SQLConnection, disconnect
from .statements import Statements


def connect(model: sa.Engine, statements: Statements, missing: sa.Table | None, timeout: float) -> SQLConnection:
    # A new pool for each connection, since some kinds of pool hand one connection to every caller.
    connection = sa.create_engine(model.url, pool=model.pool.recreate(), hide_parameters=True).connect()
    try:
        raw: Any = connection.connection.dbapi_connection
        commit = statements.dialect.commit
        raw.commit()  # End what the app's "connect" listeners began. psycopg changes no setting in a transaction.
        connection.execution_options(**{**model.get_execution_options(), "isolation_level": "AUTOCOMMIT"})
        if commit is None and hasattr(raw, "autocommit"):
            raw.autocommit = True  # Since Python 3.12 this overrules what SQLAlchemy sets on sqlite3.
        # SQLAlchemy's own transaction stays open for good, so a "begin" listener runs once, and we end what it began.
        connection.begin()
        if commit or raw.in_transaction:
            connection.exec_driver_sql(commit or "COMMIT")
        connection.detach()
        if missing is not None:
            _create(connection, missing)
        statements.learn(connection)
        if model.driver == "psycopg" and hasattr(select, "poll"):
            from .libpq import PsycopgConnection

            return PsycopgConnection(connection, timeout)
        if model.driver == "pymysql" and hasattr(raw, "_read_timeout"):
            return PyMySQLConnection(connection, timeout)
        return SQLConnection(connection, timeout)
    except BaseException:
        disconnect(connection)
        raise


def _create(connection: sa.Connection, table: sa.Table) -> None:
    try:
        table.create(connection, checkfirst=True)
    except sa.exc.DBAPIError:
        # Another worker may have got there first.
        if not sa.inspect(connection).has_table(table.name, connection.schema_for_object(table)):
            raise
