"""A request that is made of steps: beside a DBOS workflow, and by their number and size."""

from __future__ import annotations

import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from flask import request

from flask_idem import idempotent, step
from flask_idem.stores import SQLiteStore
from tests.support.servers import PostgresServer, RedisServer

from . import apps
from .bodies import order_json
from .logins import TOKEN
from .peers import scoped_key
from .tables import Table, beside
from .timing import Call, added

T = TypeVar("T")

CALL = Call(order_json(300))
RESULTS = {"small": "pay_8f3kd92jf", "100 KiB": "x" * 100 * 1024}
CASES = ((1, "small"), (10, "small"), (1000, "small"), (1, "100 KiB"), (10, "100 KiB"))


def workflows(seconds: float) -> Iterator[Table]:
    rows = []

    def compare(database: str, flush: bool, our_store: Any, their_url: str) -> None:
        with launched_dbos(their_url, _theirs) as theirs:
            contenders = {"bare": apps.bare(_view(3)), "DBOS": theirs, "Flask-Idem": _ours(our_store, 3)}
            rows.extend(beside(added(contenders, CALL, seconds), ["DBOS"], database, "yes" if flush else "no"))

    for flush in False, True:
        with tempfile.TemporaryDirectory() as folder, sqlite_like_ours(flush):
            compare("SQLite", flush, SQLiteStore(f"{folder}/keys", fsync=flush), f"sqlite:///{folder}/dbos")
    for flush in False, True:
        with PostgresServer("-c", f"fsync={flush}") as postgres:
            compare("PostgreSQL", flush, postgres.create_database(), postgres.create_database())
    yield Table("workflows", ["database", "flushes to disk", "", "bare", "DBOS", "Flask-Idem"], rows)


def steps(seconds: float) -> Iterator[Table]:
    rows = []
    with ExitStack() as stack:
        redis, postgres = stack.enter_context(RedisServer()), stack.enter_context(PostgresServer())
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {"Redis": redis.url, "SQLite": f"sqlite:///{folder}/keys", "PostgreSQL": postgres.url}
        for count, size in CASES:
            contenders = {"bare": apps.bare(_view(count, size))}
            contenders |= {name: _ours(url, count, size, max_response_bytes=2**21) for name, url in urls.items()}
            times = added(contenders, CALL, seconds / 2, batch=10 if count == 1 else 2)
            rows.append([f"{count:,}", size, *(each.first for each in times.values())])
            redis.flush()
    yield Table("steps", ["steps", "each result", *contenders], rows)


def _view(count: int, size: str = "small", as_step: Callable[[Any], Any] = lambda function: function) -> apps.View:
    @as_step
    def act(customer: str) -> str:
        return RESULTS[size]

    def view() -> Any:
        customer = request.get_json()["customer"]
        for _ in range(count):
            act(customer)
        return apps.ANSWER

    return view


def _ours(store: Any, count: int, size: str = "small", **options: Any) -> apps.Shop:
    return apps.ours(store, _view(count, size, step), declare=idempotent(resumable=True), **options)


def _theirs() -> apps.Shop:
    from dbos import DBOS, SetWorkflowID

    def protect(view: apps.View) -> apps.View:
        workflow = DBOS.workflow()(view)

        def protected() -> Any:
            with SetWorkflowID(scoped_key(TOKEN)):
                return tuple(workflow())

        return protected

    return apps.bare(_view(3, as_step=DBOS.step()), protect=protect)


@contextmanager
def launched_dbos(url: str, declare: Callable[[], T], **config: Any) -> Iterator[T]:
    """DBOS must know its workflows before it is launched."""
    from dbos import DBOS

    DBOS(config={"name": "shop", "system_database_url": url, "run_admin_server": False, **config})
    try:
        declared = declare()
        DBOS.launch()
        yield declared
    finally:
        DBOS.destroy(destroy_registry=True)


@contextmanager
def sqlite_like_ours(flush: bool) -> Iterator[None]:
    """DBOS leaves SQLite on its slower rollback journal, and always flushes."""

    def set_up(connection: sqlite3.Connection, record: object) -> None:
        connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")

    sa.event.listen(sa.Engine, "connect", set_up)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "connect", set_up)
