"""The store's operations as SQL, for a connection in autocommit or inside a view's transaction."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from ..base import Entry, Found, StoreError, ValueTooLargeError, Write
from ..summary import TOKEN_BYTES, summarise_value
from .direct import Link
from .failures import NOT_GRANTED, READ_ONLY, means
from .table import DIALECTS, MYSQL

Row = dict[str, Any]

_COPIED = ("token", "record", "key", "method", "path", "state", "status", "attempt")
_UPSERTS: dict[str, Any] = {"postgresql": postgresql.insert, "sqlite": sqlite.insert}
_EMPTY = sa.literal_column("''", sa.LargeBinary)
_PAGE_ROWS = 200
# A filter that few rows pass must not read the whole table within one timeout.
_WINDOW_ROWS = 5000


class Statements:
    max_value_bytes = 2**30

    def __init__(self, table: sa.Table, dialect_name: str) -> None:
        self.dialect = DIALECTS[dialect_name]
        self._table = table
        column = table.c
        now = self._now = sa.literal_column(self.dialect.now, column.expires_at.type)
        named = column.id == sa.bindparam("name")
        later_name = column.id > sa.bindparam("name")
        live = self._live = column.expires_at > now
        expired = column.expires_at <= now
        owned = named & live & (column.token == sa.bindparam("owner"))
        row = self._new_row("")
        changes = {name: value for name, value in row.items() if name not in ("id", "created_at")}
        # Without the hint, SQL Server's readers wait for an uncommitted claim.
        names = sa.select(column.id).with_hint(table, "WITH (READCOMMITTEDLOCK, READPAST)", "mssql")
        entries = names.add_columns(column.record, column.expires_at, now.label("now")).where(live)

        # Elsewhere a taken name is an IntegrityError, which would abort a transaction on PostgreSQL.
        upsert = _UPSERTS.get(dialect_name)
        add = upsert(table).on_conflict_do_nothing() if upsert else table.insert()
        self.add = add.values(row).inline().execution_options(preserve_rowcount=True)
        self._lock = sa.text(self.dialect.try_lock) if self.dialect.try_lock else None
        self._add_if_locked = None
        if dialect_name == "postgresql":
            locked = sa.select(*row.values()).where(sa.text(f"({self.dialect.try_lock})"))
            added = postgresql.insert(table).from_select(list(row), locked).on_conflict_do_nothing()
            self._add_if_locked = added.execution_options(preserve_rowcount=True)
        self.reuse = table.update().where(named & expired).values(created_at=now, **changes)
        self.update = table.update().where(owned).values(changes)
        self.remove = table.delete().where(owned)
        self.select = entries.where(named)
        # PostgreSQL answers two lookups by key sooner than one with OR.
        self.select_pair = sa.union_all(self.select, entries.where(column.id == sa.bindparam("other")))
        self.page = entries.where(later_name).order_by(column.id).limit(_PAGE_ROWS)
        window = names.where(later_name).order_by(column.id).limit(_WINDOW_ROWS).subquery("w")
        self.window_end = sa.select(sa.func.max(window.c.id))
        is_between = column.expires_at.between(self._later("_start"), self._later("_end"))
        self._expiring = entries.where(is_between).order_by(column.expires_at)
        self.expired = names.where(expired).order_by(column.expires_at).with_for_update(skip_locked=True)
        self.remove_expired = table.delete().where(column.id.in_(sa.bindparam("names", expanding=True)) & expired)
        #: For one row and for two, where one statement can add a row or return the one that is there. For each row
        #: they give NULL if it was added, or else the record in its way, which is empty if it can't be had.
        self._claims: list[Any] = []

    def learn(self, connection: sa.Connection) -> None:
        """Fit the statements to the server."""
        dialect = connection.dialect
        if dialect.name in MYSQL:
            # Escaping can double a value, and a statement over the limit costs the connection.
            packet = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
            self.max_value_bytes = packet // 2 - 2**15
        if not self._claims and dialect.insert_returning and dialect.name in ("postgresql", *MYSQL):
            build = self._postgresql_claim if dialect.name == "postgresql" else self._mariadb_claim
            self._claims = [build([""]), build(["", "_2"])]

    def _new_row(self, suffix: str) -> Row:
        column = self._table.c
        return {
            "id": sa.bindparam(f"name{suffix}"),
            **{name: sa.bindparam(f"new_{name}{suffix}", type_=column[name].type) for name in _COPIED},
            "created_at": self._now,
            "updated_at": self._now,
            "expires_at": self._later(suffix),
        }

    def _later(self, suffix: str) -> sa.TextClause:
        later = sa.text(self.dialect.later.replace(":ttl", f":ttl{suffix}"))
        return later.bindparams(sa.bindparam(f"ttl{suffix}", type_=sa.Double))

    def _postgresql_claim(self, suffixes: list[str]) -> Any:
        column = self._table.c
        selected: list[Any] = []
        for row in map(self._new_row, suffixes):
            added = postgresql.insert(self._table).values(row).on_conflict_do_nothing().returning(column.id).cte()
            existing = sa.select(column.record).where((column.id == row["id"]) & self._live)
            selected.append(sa.case((~sa.exists(added.select()), sa.func.coalesce(existing.scalar_subquery(), _EMPTY))))
        return sa.select(*selected)

    def _mariadb_claim(self, suffixes: list[str]) -> Any:
        column = self._table.c
        rows = [self._new_row(suffix) for suffix in suffixes]
        # The row count is 1 even where the name was taken. The clock stands still within a statement.
        added = (column.created_at == self._now) & column.token.in_([row["token"] for row in rows])
        reply = sa.case((added, sa.null()), (self._live, column.record), else_=_EMPTY)
        return mysql.insert(self._table).values(rows).on_duplicate_key_update(id=column.id).returning(reply)

    def insert(self, link: Link, *writes: Write) -> Found:
        """Insert one value or two. If the first name is taken, the second may be skipped."""
        if "flask_idem.can_finish" not in link.info:
            if obstacle := self.obstacle(link):
                raise StoreError(obstacle)
            link.info["flask_idem.can_finish"] = True
        rows = [self.row(*write) for write in writes]
        for row, reply in zip(rows, self._try_claims(link, rows), strict=True):
            if reply is not None and (existing := bytes(reply) or self._read_or_reuse(link, row)) is not None:
                return (existing, None) if row is rows[0] else (None, existing)
        return None, None

    def _try_claims(self, link: Link, rows: list[Row]) -> Iterable[bytes | None]:
        if not self._claims:
            return (None if self.try_add(link, row) else b"" for row in rows)
        both = rows[0] if len(rows) == 1 else rows[0] | {f"{name}_2": value for name, value in rows[1].items()}
        replies = [cell for reply in link.execute(self._claims[len(rows) - 1], both).fetchall() for cell in reply]
        if len(replies) != len(rows):
            raise StoreError("The database did not say whether it took the key.")
        return replies

    def _read_or_reuse(self, link: Link, row: Row) -> bytes | None:
        for _ in range(20):
            if entry := self.read(link, row["name"]):
                return entry.value
            if self.try_reuse(link, row) or self.try_add(link, row):
                return None
        raise StoreError("The database neither takes the key nor has it.")

    def obstacle(self, link: Link) -> str | None:
        """Why this connection could not end a claim, or ``None``. The trial writes match no row."""
        try:
            if self.dialect is not DIALECTS["sqlite"]:  # It has no grants, and would wait for its one writer.
                self.replace(link, "", b"", b"", 1)
                self.delete(link, "", b"")
        except sa.exc.DBAPIError as error:
            if means(error, READ_ONLY):
                return "The database is read-only, as a replica is. Point the store at the primary."
            if means(error, NOT_GRANTED):
                return (
                    f"The database user can't end a claim. Grant it SELECT, INSERT, UPDATE and DELETE on {self._table}."
                )
            raise
        return None

    def try_add(self, link: Link, row: Row) -> bool:
        try:
            return link.execute(self.add, row).rowcount == 1
        except sa.exc.IntegrityError:
            return False

    def try_reuse(self, link: Link, row: Row) -> bool:
        return link.execute(self.reuse, row).rowcount == 1

    def try_lock(self, link: Link, lock: Row) -> bool:
        """A duplicate's write would wait for the first request's transaction. The lock answers at once."""
        return self._lock is None or bool(link.execute(self._lock, lock).fetchall()[0][0])

    def lock_and_add(self, link: Link, lock: Row, row: Row) -> bool:
        if self._add_if_locked is not None and link.execute(self._add_if_locked, row | lock).rowcount == 1:
            return True
        return self.try_lock(link, lock) and (self.try_add(link, row) or self.try_reuse(link, row))

    def read_pair(self, link: Link, name: str, other: str) -> Found:
        rows = link.execute(self.select_pair, {"name": name, "other": other}).fetchall()
        values = {row[0]: bytes(row[1]) for row in rows}
        return values.get(name), values.get(other)

    def read(self, link: Link, name: str) -> Entry | None:
        rows = link.execute(self.select, {"name": name}).fetchall()
        return _entry(*rows[0][1:]) if rows else None

    def replace(self, link: Link, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        return link.execute(self.update, self.row(name, value, ttl, token)).rowcount == 1

    def delete(self, link: Link, name: str, token: bytes) -> bool:
        return link.execute(self.remove, {"name": name, "owner": token.hex()}).rowcount == 1

    def read_page(
        self, connection: sa.Connection, prefix: str, after: str, unfinished: bool
    ) -> tuple[list[tuple[str, Entry]], str | None]:
        """Some entries, and the name to go on after, unless they are the last."""
        column = self._table.c
        # No upper bound is right in every collation, so the database passes over other apps' rows by their prefix.
        page = self.page.where(column.id.startswith(prefix, autoescape=True))
        end = None
        if unfinished:
            page = page.where(column.state != "done")  # NULL, for a value that is no record, passes no comparison.
            if end := connection.scalar(self.window_end, {"name": after}):
                page = page.where(column.id <= end)
        entries = [(row[0], _entry(*row[1:])) for row in connection.execute(page, {"name": after})]
        return entries, entries[-1][0] if len(entries) == _PAGE_ROWS else end

    def read_expiring(
        self, connection: sa.Connection, prefix: str, start: float, end: float, limit: int | None
    ) -> list[tuple[str, Entry]]:
        """The entries that have between ``start`` and ``end`` seconds left, by the index on expiry."""
        statement = self._expiring.where(self._table.c.id.startswith(prefix, autoescape=True)).limit(limit)
        rows = connection.execute(statement, {"ttl_start": float(start), "ttl_end": float(end)})
        return [(row[0], _entry(*row[1:])) for row in rows]

    def purge(self, connection: sa.Connection, limit: int) -> int:
        # By name: a DELETE over a range would wait for other transactions' claims on MariaDB.
        names = connection.scalars(self.expired.limit(limit)).all()
        return connection.execute(self.remove_expired, {"names": names}).rowcount if names else 0

    def row(self, name: str, value: bytes, ttl: float, owner: bytes = b"") -> Row:
        if len(value) > self.max_value_bytes:
            raise ValueTooLargeError(f"The database takes values of up to {self.max_value_bytes} bytes.")
        record = summarise_value(value)
        return {
            "name": name,
            "owner": owner.hex(),
            "ttl": float(ttl),
            "new_token": value[:TOKEN_BYTES].hex(),
            "new_record": value,
            "new_key": record and _readable(record.key),
            "new_method": record and _readable(record.method),
            "new_path": record and _readable(record.path),
            "new_state": record and record.state,
            "new_status": record and record.status,
            "new_attempt": record and record.attempt,
        }


def _readable(text: str) -> str:
    # PostgreSQL's text takes no NUL, and MySQL's holds 64 KiB. The record keeps the original.
    return text[:2000].replace("\0", "\ufffd")


def _entry(value: bytes, expires: datetime, now: datetime) -> Entry:
    if now.tzinfo:  # Within one zone Python subtracts wall clocks, which is an hour out across daylight saving.
        now = now.astimezone(timezone.utc)
    return Entry(bytes(value), (expires - now).total_seconds())  # psycopg2 gives a memoryview.
