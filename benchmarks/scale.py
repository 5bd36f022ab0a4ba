"""A million live keys against a thousand."""

from __future__ import annotations

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime, timedelta, timezone
from itertools import islice

import redis
import sqlalchemy as sa

from flask_idem.stores import MemcachedStore, MemoryStore, RedisStore, SQLAlchemyStore, SQLiteStore, Store
from tests.support.servers import MariaDBServer, MemcachedServer, PostgresServer, RedisServer

from . import apps
from .bodies import order_json
from .tables import Table
from .timing import Call, medians, seconds_of

SIZES = (1000, 1_000_000)
DAY = 86_400
BATCH = 5000
LISTING_STORES = ("SQLite", "Redis", "PostgreSQL")

_COPY_IN_POSTGRES = """
INSERT INTO {table} (id, token, state, created_at, updated_at, expires_at, record)
SELECT 'idem:' || encode(sha256(int4send(number)), 'hex'), token, state, created_at, updated_at, expires_at, record
FROM {table}, generate_series(1, :count) AS number
"""
_COPY_IN_REDIS = """
for number = tonumber(ARGV[1]), tonumber(ARGV[2]) do
    local digits = redis.sha1hex(number) .. redis.sha1hex(-number)
    redis.call('SET', 'idem:' .. digits:sub(1, 64), ARGV[3], 'EX', ARGV[4])
end
"""


def scale(seconds: float) -> Iterator[Table]:
    header = ["store", "first, 1,000", "first, 1,000,000", "replay, 1,000", "replay, 1,000,000", "`idem list` s"]
    yield Table("scale", header, list(_rows(seconds)))


def _rows(seconds: float) -> Iterator[list[object]]:
    call = Call(order_json(300))
    for kind in ("Redis", "memcached", "SQLite", "PostgreSQL", "MariaDB"):
        with ExitStack() as stack:
            urls = {str(size): start(kind, stack) for size in SIZES}
            contenders = {size: apps.ours(url) for size, url in urls.items()}
            for size, url in urls.items():
                fill(url, sample_record(), int(size))
            # Short, or the measuring itself would add many thousands to the thousand.
            few, many = medians(contenders, call, min(seconds, 1)).values()
            cells = [cell for a, b in zip(few, many, strict=True) for cell in (a, f"{b:,.0f} ({b / a:.2f})")]
            yield [kind, *cells, "-" if kind == "memcached" else f"{_time_list(urls[str(SIZES[-1])]):.0f}"]


def sample_record() -> bytes:
    store = MemoryStore()
    Call(order_json(300))(apps.ours(store), "5d6f2c1e-8a34-4b7f-9c0d-1e2f3a4b5c6d")
    return max((entry.value for _, entry in store.scan("")), key=len)


def _store_at(url: str) -> Store:
    kind, _, place = url.partition("://")
    if kind == "sqlite":
        return SQLiteStore(place[1:])
    return MemcachedStore(place) if kind == "memcached" else (RedisStore if kind == "redis" else SQLAlchemyStore)(url)


def start(kind: str, stack: ExitStack) -> str:
    if kind == "SQLite":
        return f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/keys.sqlite3"
    server = {
        "Redis": RedisServer,
        "memcached": lambda: MemcachedServer("-M", "-m", "1000"),
        "PostgreSQL": lambda: PostgresServer("-c", "shared_buffers=1GB"),
        "MariaDB": lambda: MariaDBServer("--innodb-buffer-pool-size=1G", "--innodb-log-file-size=1G"),
    }[kind]
    return stack.enter_context(server()).url


def fill(url: str, value: bytes, count: int) -> None:
    """Copies of one record under random names, by each store's quickest way."""
    store = _store_at(url)
    store.insert(_random_name(), value, DAY)  # This makes the table.
    count -= 1
    names = (_random_name() for _ in range(count))
    if isinstance(store, SQLAlchemyStore) and store.engine.name == "postgresql":
        with store.engine.begin() as connection:
            connection.execute(sa.text(_COPY_IN_POSTGRES.format(table=store.table.name)), {"count": count})
            connection.execute(sa.text(f"ANALYZE {store.table.name}"))  # As autovacuum soon would.
    elif isinstance(store, SQLAlchemyStore):
        now = datetime.now(timezone.utc)
        row = {"token": value[:16].hex(), "record": value, "state": "done", "created_at": now, "updated_at": now}
        row["expires_at"] = now + timedelta(seconds=DAY)
        while batch := list(islice(names, BATCH)):
            with store.engine.begin() as connection:
                connection.execute(store.table.insert(), [{**row, "id": name} for name in batch])
    elif isinstance(store, SQLiteStore):
        with closing(sqlite3.connect(store.path)) as file, file:
            file.execute("PRAGMA cache_size = -500000")
            rows = ((name, time.time() + DAY, value) for name in names)
            file.executemany("INSERT INTO idem_records (name, expires, value) VALUES (?, ?, ?)", rows)
    elif isinstance(store, RedisStore):
        with redis.from_url(url) as client:
            for first in range(1, count + 1, BATCH):
                client.eval(_COPY_IN_REDIS, 0, first, min(first + BATCH - 1, count), value, DAY)
    else:
        for name in names:
            store.insert(name, value, DAY)


def _random_name() -> str:
    return f"idem:{os.urandom(32).hex()}"


def _time_list(url: str) -> float:
    command = [sys.executable, "-m", "flask", "--app", f"benchmarks.apps:ours({url!r})", "idem", "list", "--json"]
    return seconds_of(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
