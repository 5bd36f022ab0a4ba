"""Statements that never change, compiled once and run straight on the driver."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import sqlalchemy as sa


class Direct:
    """Stands in for the SQLAlchemy connection that it is made from."""

    paramstyle = "format"

    def __init__(self, connection: sa.Connection) -> None:
        self.info = connection.info
        self._raw: Any = connection.connection.dbapi_connection
        self._dialect: Any = connection.dialect
        self._schemas = tuple((connection.get_execution_options().get("schema_translate_map") or {}).items())

    def execute(self, statement: Any, parameters: dict[str, Any], **options: Any) -> Any:
        """A result with ``rowcount`` and ``fetchall()``. Errors are SQLAlchemy's."""
        kind: Any = type(self._dialect)
        text, names = _compiled(statement, kind, self.paramstyle, self._schemas)
        base = self._dialect.loaded_dbapi.Error
        try:
            return self._execute(text, [parameters[name] for name in names], **options)
        except base as error:
            is_cut = self._dialect.is_disconnect(error, self._raw, None)
            raise sa.exc.DBAPIError.instance(None, None, error, base, connection_invalidated=is_cut) from error

    def _execute(self, text: str, values: list[Any]) -> Any:
        cursor = self._raw.cursor()
        cursor.execute(text, values)
        return cursor


Link = sa.Connection | Direct


def link_to(connection: sa.Connection) -> Link:
    """The cheapest way to run our statements on a connection."""
    return Direct(connection) if connection.dialect.driver in ("psycopg", "psycopg2", "pymysql") else connection


def is_in_autocommit(connection: sa.Connection) -> bool:
    """Ask the driver, since an engine has many ways to turn autocommit on."""
    raw: Any = connection.connection.dbapi_connection
    if hasattr(raw, "get_autocommit"):  # PyMySQL and mysqlclient, whose autocommit is a method, as pymssql's is.
        return bool(raw.get_autocommit())
    if getattr(raw, "autocommit_state", None) or getattr(raw, "autocommit", None) is True:
        return True
    # With no isolation level sqlite3 begins nothing itself, but a "begin" listener may have.
    return connection.dialect.driver == "pysqlite" and raw.isolation_level is None and not raw.in_transaction


@lru_cache(256)
def _compiled(statement: Any, dialect: Any, paramstyle: str, schemas: Any) -> tuple[str, list[str]]:
    mapped = {"schema_translate_map": dict(schemas), "render_schema_translate": True} if schemas else {}
    compiled = statement.compile(dialect=dialect(paramstyle=paramstyle), **mapped)
    return compiled.string, compiled.positiontup
