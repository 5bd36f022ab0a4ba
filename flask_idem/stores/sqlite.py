from __future__ import annotations

import os
import random
import shutil
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .base import HORIZON, Appointment, Entry, Finding, Found, Store, StoreFullError, Write, appointments_in
from .pool import Connection, Pool
from .summary import TOKEN_BYTES

T = TypeVar("T")

_MAX_LOG_BYTES = 8 * 2**20
# A response of 1 MiB is written to the log, and then to the file.
_MIN_FREE_BYTES = 2 * 2**20

_SCHEMA = """
CREATE TABLE IF NOT EXISTS idem_records (name TEXT NOT NULL UNIQUE, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS idem_records_expires ON idem_records (expires);
"""
_READ = "SELECT value, expires FROM idem_records WHERE name = ? AND expires > ?"
_UPSERT = """
INSERT INTO idem_records (name, expires, value) VALUES {}
ON CONFLICT (name) DO UPDATE SET expires = excluded.expires, value = excluded.value WHERE expires <= ?
"""
_INSERT = _UPSERT.format("(?, ?, ?)")
_INSERT_PAIR = _UPSERT.format("(?, ?, ?), (?, ?, ?)")
_OWNED = f"name = ? AND expires > ? AND substr(value, 1, {TOKEN_BYTES}) = ?"
_REPLACE = f"UPDATE idem_records SET expires = ?, value = ? WHERE {_OWNED}"
_DELETE = f"DELETE FROM idem_records WHERE {_OWNED}"
_PURGE = "DELETE FROM idem_records WHERE rowid IN (SELECT rowid FROM idem_records WHERE expires <= ? LIMIT ?)"
_PAGE = """
SELECT name, value, expires FROM idem_records WHERE name > ? AND name < ? AND +expires > ? ORDER BY name LIMIT 200
"""
_EXPIRING = """
SELECT name, value, expires FROM idem_records WHERE expires BETWEEN ? AND ? AND +name > ? AND +name < ?
ORDER BY expires LIMIT ?
"""

_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_forking = threading.Lock()
_calls: list[None] = []


class SQLiteStore(Store):
    """Keys in one file, shared by the processes of one host: ``SQLiteStore("/var/lib/shop/idem.sqlite3")``.

    :param path: The file. It is created, readable by its owner alone, on first use.
    :param timeout: Seconds to wait for another writer.
    :param fsync: Flush every write to disk, so that keys outlive a power cut as well as a crash.
    """

    expires_records = False

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 2.0, fsync: bool = False) -> None:
        self.path = Path(path).absolute()
        self._timeout = timeout
        self._pool = Pool(partial(_patiently, timeout, _connect, self.path, timeout, fsync), lambda error: False)
        _stores.add(self)

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        return self._run(_insert, name, value, ttl)

    def insert_pair(self, first: Write, second: Write) -> Found:
        return self._run(_insert_pair, first, second)

    def read(self, name: str) -> Entry | None:
        now = time.time()
        try:
            rows = self._run(_rows, _READ, name, now)
        except StoreFullError:
            rows = _between_forks(_patiently, self._timeout, _read_alone, self.path, name, now)
        return Entry(rows[0][0], rows[0][1] - now) if rows else None

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        now = time.time()
        return self._run(_change, _REPLACE, now + ttl, value, name, now, token) == 1

    def replace_through(self, execute: Callable[..., Any], prefix: bytes, write: Write) -> bool:
        """:meth:`replace` on a connection of the app's to this file, if the present value begins with ``prefix``.

        :meta private:
        """
        now = time.time()
        statement = _REPLACE.replace(f"1, {TOKEN_BYTES})", f"1, {len(prefix)})")
        return bool(execute(statement, (now + write.ttl, write.value, write.name, now, prefix)).rowcount)

    def delete(self, name: str, token: bytes) -> bool:
        return self._run(_change, _DELETE, name, time.time(), token) == 1

    def scan(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        after = prefix
        while rows := self._run(_rows, _PAGE, after, f"{prefix}\uffff", now := time.time()):
            after = rows[-1][0]
            for name, value, expires in rows:
                yield name, Entry(value, expires - now)

    def appointments(self, agenda: str, start: float, end: float, limit: int | None = None) -> list[Appointment]:
        now = time.time()
        horizon = now + HORIZON
        rows = self._run(_rows, _EXPIRING, horizon + start, horizon + end, agenda, f"{agenda}\uffff", limit or -1)
        return list(appointments_in(agenda, ((name, Entry(value, expires - now)) for name, value, expires in rows)))

    def purge(self, limit: int) -> int:
        removed = self._run(_change, _PURGE, time.time(), limit)
        if os.path.getsize(f"{self.path.resolve()}-wal") > _MAX_LOG_BYTES:
            self._run(_empty_log, self._timeout)
        return removed

    def check(self) -> list[Finding]:
        findings = super().check()
        if (free := shutil.disk_usage(self.path.parent).free) < _MIN_FREE_BYTES:
            advice = "New keys get 503 on a full disk. Free some space."
            findings.append(Finding(f"The disk that holds {self.path} has {free // 1024} KiB left. {advice}"))
        return findings

    def close(self) -> None:
        self._pool.close()

    def _run(self, operation: Callable[..., T], *args: object) -> T:
        try:
            result: T = _between_forks(self._pool.run, operation, *args)
            return result
        except sqlite3.OperationalError as error:
            # A quota, or no room for the log's index, comes as an I/O error. Python 3.10 gives no codes.
            if str(error) in ("database or disk is full", "disk I/O error"):
                raise StoreFullError(f"SQLite can't write to {self.path}: {error}.") from error
            raise


class _SQLiteConnection(sqlite3.Connection, Connection):
    owed = deque()  # noqa: RUF012  # Always empty: no write is deferred.


def _insert(connection: _SQLiteConnection, name: str, value: bytes, ttl: float) -> bytes | None:
    while True:
        now = time.time()
        # Reading first keeps replays clear of the write lock, and working on a full disk.
        if rows := _rows(connection, _READ, name, now):
            existing: bytes = rows[0][0]
            return existing
        if _change(connection, _INSERT, name, now + ttl, value, now):
            return None


def _insert_pair(connection: _SQLiteConnection, first: Write, second: Write) -> Found:
    """In one commit, which is most of what a write costs."""
    now = time.time()
    if rows := _rows(connection, _READ, first.name, now):
        return rows[0][0], None
    both = first.name, now + first.ttl, first.value, second.name, now + second.ttl, second.value
    if _change(connection, _INSERT_PAIR, *both, now) == 2:
        return None, None
    one = _insert(connection, *first)
    other = _insert(connection, *second)
    # The statement may have added one of the two.
    return None if one == first.value else one, None if other == second.value else other


def _rows(connection: _SQLiteConnection, statement: str, *parameters: object) -> list[Any]:
    return connection.execute(statement, parameters).fetchall()


def _change(connection: _SQLiteConnection, statement: str, *parameters: object) -> int:
    return connection.execute(statement, parameters).rowcount


def _empty_log(connection: _SQLiteConnection, timeout: float) -> None:
    """SQLite reuses its log only after a checkpoint that no write overtook, and steady writers leave it none."""
    # Writers wait while this does, so it must not wait long for a reader.
    connection.executescript(
        f"PRAGMA busy_timeout = 50; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = {timeout * 1000:.0f}"
    )


def _connect(path: Path, timeout: float, fsync: bool) -> _SQLiteConnection:
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(
        path, timeout=timeout, isolation_level=None, check_same_thread=False, factory=_SQLiteConnection
    )
    try:
        # Not by opening the file ourselves: closing any descriptor drops all of this process's locks on it.
        if path.stat().st_size == 0:
            path.chmod(0o600)
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
        connection.executescript(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}; {_SCHEMA}")
    except BaseException:
        connection.close()
        raise
    return connection


def _read_alone(path: Path, name: str, now: float) -> list[Any]:
    """A connection that shuts all others out keeps the log's index in memory, so it needs no room on the disk."""
    with closing(sqlite3.connect(path, timeout=0, factory=_SQLiteConnection)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
        return _rows(connection, _READ, name, now)


def _patiently(timeout: float, attempt: Callable[..., T], *args: object) -> T:
    """For what needs the file to itself, like the switch to WAL: SQLite does not wait where two could deadlock."""
    stop = time.monotonic() + timeout
    while True:
        try:
            return attempt(*args)
        except sqlite3.OperationalError as error:
            if "lock" not in str(error) or time.monotonic() > stop:
                raise
        time.sleep(random.uniform(0, 0.01))


def _between_forks(function: Callable[..., T], *args: object) -> T:
    with _forking:
        _calls.append(None)
    try:
        return function(*args)
    finally:
        _calls.pop()


def _close_before_fork() -> None:
    # SQLite tracks its file locks per process. A child that inherited that state would trust locks that it lacks.
    _forking.acquire()
    while _calls:
        time.sleep(0.001)
    for store in list(_stores):
        store.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release)
