"""The table, and what differs between databases."""

from __future__ import annotations

from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mssql, mysql

from ..summary import TOKEN_BYTES

MYSQL = ("mysql", "mariadb")


class Dialect(NamedTuple):
    #: The database's time, which must move within a transaction, and that time plus ``:ttl`` seconds.
    now: str
    later: str
    #: Ends the transaction that is open, if there is one. SQLite has no such statement.
    commit: str | None
    #: Takes a lock on ``:number`` or ``:label`` for the transaction without waiting, and selects whether it did.
    try_lock: str | None
    #: That lock outlives the transaction, and takes a ``RELEASE_LOCK``.
    must_unlock: bool = False


DIALECTS = {
    "postgresql": Dialect(
        "statement_timestamp()",
        "statement_timestamp() + make_interval(secs => :ttl)",
        "COMMIT",
        "SELECT pg_try_advisory_xact_lock(:number)",
    ),
    **dict.fromkeys(
        MYSQL,
        Dialect(
            "UTC_TIMESTAMP(6)",
            "UTC_TIMESTAMP(6) + INTERVAL CEIL(:ttl * 1000000) MICROSECOND",
            "COMMIT AND NO CHAIN NO RELEASE",
            "SELECT GET_LOCK(:label, 0)",
            must_unlock=True,
        ),
    ),
    "mssql": Dialect(
        "SYSUTCDATETIME()",
        # DATEADD takes an int, which holds only 24 days of milliseconds.
        "DATEADD(millisecond, CAST(CAST(CEILING(:ttl * 1000) AS bigint) % 1000 AS int),"
        " DATEADD(second, CAST(CEILING(:ttl * 1000) / 1000 AS int), SYSUTCDATETIME()))",
        "WHILE @@TRANCOUNT > 0 COMMIT",
        # The SELECT from a table opens the driver's implicit transaction, which EXEC alone would not.
        "DECLARE @result int, @resource nvarchar(255) = CONCAT('idem', :number); SET NOCOUNT ON;"
        " SELECT TOP 1 @result = 0 FROM sys.objects;"
        " EXEC @result = sp_getapplock @resource, 'Exclusive', 'Transaction', 0;"
        " SET NOCOUNT OFF; SELECT CASE WHEN @result >= 0 THEN 1 ELSE 0 END",
    ),
    # SQLite has one writer at a time, so the claim's INSERT is the lock.
    "sqlite": Dialect(
        "strftime('%Y-%m-%d %H:%M:%f000', 'now')",
        "strftime('%Y-%m-%d %H:%M:%f000', 'now', printf('%.3f seconds', :ttl + 0.001))",
        None,
        None,
    ),
}


def define_table(name: str, metadata: sa.MetaData) -> sa.Table:
    known = metadata.tables.get(f"{metadata.schema}.{name}" if metadata.schema else name)
    if known is not None:
        return known
    identifier = sa.String(130).with_variant(mysql.VARCHAR(130, charset="ascii", collation="ascii_bin"), *MYSQL)
    identifier = identifier.with_variant(sa.String(130, collation="Latin1_General_BIN2"), "mssql")
    text = sa.Text().with_variant(sa.NVARCHAR(), "mssql")
    blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *MYSQL).with_variant(sa.VARBINARY(), "mssql")
    moment = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
    moment = moment.with_variant(mssql.DATETIME2, "mssql")
    return sa.Table(
        name,
        metadata,
        sa.Column("id", identifier, primary_key=True),
        sa.Column("token", sa.String(TOKEN_BYTES * 2), nullable=False),
        sa.Column("key", text),
        sa.Column("method", text),
        sa.Column("path", text),
        sa.Column("state", sa.String(8)),
        sa.Column("status", sa.Integer),
        sa.Column("attempt", sa.Integer),
        sa.Column("created_at", moment, nullable=False),
        sa.Column("updated_at", moment, nullable=False),
        sa.Column("expires_at", moment, nullable=False, index=True),
        sa.Column("record", blob, nullable=False),
        mysql_charset="utf8mb4",
        mariadb_charset="utf8mb4",
    )
