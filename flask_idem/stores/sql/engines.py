"""An engine from a URL as hosts hand them out. No error quotes the URL, which may hold a password."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from .table import DIALECTS, MYSQL

_INVALID = "The database URL is not valid: check its host, port and options, and %-encode its password."
# For a URL that names no driver, in the order that they are tried after SQLAlchemy's own choice.
_MYSQL_DRIVERS = ("pymysql", "mysqldb", "mysqlconnector", "mariadbconnector")
_DRIVERS = {
    "postgresql": ("psycopg", "psycopg2", "pg8000"),
    "mysql": _MYSQL_DRIVERS,
    "mariadb": _MYSQL_DRIVERS,
    "mssql": ("pyodbc", "pymssql"),
    "sqlite": ("pysqlite",),
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_PACKAGES = {
    "psycopg": "psycopg[binary]",
    "psycopg2": "psycopg2-binary",
    "mysqldb": "mysqlclient",
    "mysqlconnector": "mysql-connector-python",
    "mariadbconnector": "mariadb",
}


def engine_from_url(source: str | sa.URL, schema: str | None = None) -> sa.Engine:
    url = _parsed(source)
    backend, _, named = url.drivername.lower().partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    _require_known(backend)
    if backend in MYSQL and not (url.database or url.query or schema):
        raise ValueError("The database URL names no database. Add one after the host, as in mysql://user@host/shop.")
    names = [f"{backend}+{named}"] if named else [backend, *(f"{backend}+{each}" for each in _DRIVERS[backend])]
    for name in names:
        with suppress(ImportError, sa.exc.NoSuchModuleError):
            url = url.set(drivername=name)
            _require_blocking(url.get_dialect())
            engine = _created(url)
            _require_known_options(engine)
            return supported(engine)
    driver = named or _DRIVERS[backend][0]
    if driver not in _DRIVERS[backend]:
        raise ValueError(f"The URL's driver can't be loaded. Begin the URL with {_usual_scheme(backend)}")
    package = _PACKAGES.get(driver, driver)
    raise ModuleNotFoundError(f"The database's driver is not installed. Run: pip install '{package}'", name=driver)


def supported(engine: sa.Engine) -> sa.Engine:
    _require_known(engine.name)
    _require_blocking(type(engine.dialect))
    if engine.name == "sqlite" and engine.url.database in (None, "", ":memory:"):
        raise ValueError("SQLAlchemyStore needs its own connections, so an in-memory SQLite won't do. Use a file.")
    return engine


def engine_of(session: scoped_session[Session]) -> sa.Engine:
    """Under Flask-SQLAlchemy, that of the current app."""
    return session.session_factory().get_bind().engine


def _parsed(source: str | sa.URL) -> sa.URL:
    # A password that is not encoded spills into the port, host or database, which errors quote.
    with suppress(ValueError, sa.exc.ArgumentError):
        if isinstance(source, sa.URL) or not re.search(r"://[^:/]*:[^@]*@[^=]*@", source):
            return sa.make_url(source)
    raise ValueError(_INVALID)


def _created(url: sa.URL) -> sa.Engine:
    with suppress(ValueError, TypeError, sa.exc.ArgumentError):  # They quote the part that they could not read.
        return sa.create_engine(url)
    raise ValueError(_INVALID)


def _require_known(backend: str) -> None:
    if backend not in DIALECTS:
        raise ValueError(f"SQLAlchemyStore works with {', '.join(DIALECTS)}, not {backend}.")


def _require_blocking(dialect: type[sa.Dialect]) -> None:
    if dialect.is_async:
        raise ValueError(f"SQLAlchemyStore can't use an async driver. Begin the URL with {_usual_scheme(dialect.name)}")


def _require_known_options(engine: sa.Engine) -> None:
    """The drivers would refuse an option only on connecting, with each request."""
    driver = engine.driver
    module = engine.dialect.loaded_dbapi
    options = engine.dialect.create_connect_args(engine.url)[1]
    if driver == "pymysql":
        known = inspect.signature(module.connections.Connection).parameters
        fits = options.keys() <= known.keys() and not isinstance(options.get("ssl"), str)
        advice = "Remove those for other clients. In place of ssl or ssl-mode, write ssl_ca=/path/to/ca.pem."
    elif driver in ("psycopg", "psycopg2"):
        fits = _fits_libpq(module, options) and options.get("sslmode", "prefer") in _SSL_MODES
        advice = "Keep libpq's own, such as sslmode=require, and remove others, such as pgbouncer or schema."
    else:
        return
    if not fits:
        raise ValueError(f"The database URL has an option that {driver} does not take. {advice}")


def _fits_libpq(module: Any, options: Mapping[str, Any]) -> bool:
    make_dsn = module.extensions.make_dsn if module.__name__ == "psycopg2" else module.conninfo.make_conninfo
    try:  # What SQLAlchemy adds by itself is no text.
        make_dsn(**{name: value for name, value in options.items() if isinstance(value, str) and name != "autocommit"})
    except module.ProgrammingError:
        return False
    return True


def _usual_scheme(backend: str) -> str:
    return f"{backend}+{_DRIVERS[backend][0]}://"
