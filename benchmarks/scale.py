"""A million live keys against a thousand, and a resumer that looks for work among them."""

from __future__ import annotations

import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime, timedelta, timezone

import redis

from flask_idem.stores import MemcachedStore, MemoryStore, RedisStore, SQLAlchemyStore, SQLiteStore, Store
from tests.support.servers import MariaDBServer, MemcachedServer, PostgresServer, RedisServer

from . import apps
from .resuming import Ours
from .tables import Table
from .timing import Call, medians, order_json, seconds_of

SIZES = (1000, 1_000_000)
DAY = 86_400


def scale(seconds: float) -> Iterator[Table]:
    header = ["store", "first, 1,000", "first, 1,000,000", "replay, 1,000", "replay, 1,000,000", "`idem list` s"]
    yield Table("scale", header, list(_rows(seconds)))


def looking(seconds: float) -> Iterator[Table]:
    """The median of five looks that find nothing, after one that must find the only unfinished workflow."""
    rows = []
    for kind in ("SQLite", "PostgreSQL", "Redis"):
        with ExitStack() as stack:
            url = _start(kind, stack)
            _fill(url, sample_record(), SIZES[-1])
            checkout = Ours(url)
            checkout.die()
            checkout.resume()
            if checkout.finished != 1:
                raise RuntimeError(f"The resumer missed the workflow on {kind}.")
            look = statistics.median(seconds_of(checkout.resume) for _ in range(5))
            rows.append([kind, f"{look * 1000:,.1f}", *(_blocks(url, checkout) if kind == "Redis" else "--")])
    yield Table("looking", ["store", "one look, ms", "median block, ms", "longest block, ms"], rows)


def _blocks(url: str, checkout: Ours) -> list[str]:
    """How long Redis spent on each command of one look, by its own log."""
    with redis.from_url(url) as client:
        client.config_set("slowlog-max-len", 100_000)
        client.slowlog_reset()
        client.config_set("slowlog-log-slower-than", 0)
        checkout.resume()
        blocks = [entry["duration"] / 1000 for entry in client.slowlog_get(100_000)]
    return [f"{statistics.median(blocks):.1f}", f"{max(blocks):.1f}"]


def _rows(seconds: float) -> Iterator[list[object]]:
    call = Call(order_json(300))
    for kind in ("Redis", "memcached", "SQLite", "PostgreSQL", "MariaDB"):
        with ExitStack() as stack:
            urls = {str(size): _start(kind, stack) for size in SIZES}
            contenders = {size: apps.ours(url) for size, url in urls.items()}
            for size, url in urls.items():
                _fill(url, sample_record(), int(size))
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


def _start(kind: str, stack: ExitStack) -> str:
    if kind == "SQLite":
        return f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/keys.sqlite3"
    server = {
        "Redis": RedisServer,
        "memcached": lambda: MemcachedServer("-M", "-m", "1000"),
        "PostgreSQL": lambda: PostgresServer("-c", "shared_buffers=1GB"),
        "MariaDB": lambda: MariaDBServer("--innodb-buffer-pool-size=1G", "--innodb-log-file-size=1G"),
    }[kind]
    return stack.enter_context(server()).url


def _fill(url: str, value: bytes, count: int) -> None:
    store = _store_at(url)
    names = [f"idem:{os.urandom(32).hex()}" for _ in range(count)]
    store.insert(names.pop(), value, DAY)  # This makes the table.
    batches = (names[start : start + 5000] for start in range(0, len(names), 5000))
    if isinstance(store, SQLAlchemyStore):
        now = datetime.now(timezone.utc)
        row = {"token": value[:16].hex(), "record": value, "state": "done", "created_at": now, "updated_at": now}
        row["expires_at"] = now + timedelta(seconds=DAY)
        for batch in batches:
            with store.engine.begin() as connection:
                connection.execute(store.table.insert(), [{**row, "id": name} for name in batch])
    elif isinstance(store, SQLiteStore):
        with closing(sqlite3.connect(store.path)) as file, file:
            file.execute("PRAGMA cache_size = -500000")
            rows = ((name, time.time() + DAY, value) for name in names)
            file.executemany("INSERT INTO idem_records (name, expires, value) VALUES (?, ?, ?)", rows)
    elif isinstance(store, RedisStore):
        with redis.from_url(url) as client:
            for batch in batches:
                pipeline = client.pipeline(transaction=False)
                for name in batch:
                    pipeline.set(name, value, ex=DAY)
                pipeline.execute()
    else:
        for name in names:
            store.insert(name, value, DAY)


def _time_list(url: str) -> float:
    command = [sys.executable, "-m", "flask", "--app", f"benchmarks.apps:ours({url!r})", "idem", "list", "--json"]
    return seconds_of(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
