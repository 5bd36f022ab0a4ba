"""What a database's error means, by its SQLSTATE or by its number on MySQL and SQL Server."""

from __future__ import annotations

import sqlalchemy as sa

#: A deadlock, or a conflict under repeatable read. The statement did nothing, and can be sent again.
LOST_A_RACE = ("40001", "40P01", 1213, 1205, 1020)
FULL = ("53100", 1114, "database or disk is full")
READ_ONLY = ("25006", 1290, 1792, 1836, 3906)
#: A prepared statement that is missing, or there already.
OTHER_SESSION = ("26000", "42P05")
NOT_GRANTED = ("42501", 1142, 1143, 229)

LATE = "The database did not answer in time."
POOLER = (
    "The database is behind a pooler. The store's own connections need no setting, but with PgBouncer before 1.21 in"
    ' transaction mode the app\'s engine needs connect_args={"prepare_threshold": None}.'
)


def means(error: BaseException, codes: tuple[object, ...]) -> bool:
    if not isinstance(error, sa.exc.DBAPIError) or error.orig is None:
        return False
    first = error.orig.args[0] if error.orig.args else None
    given = (
        getattr(error.orig, "sqlstate", None),  # psycopg
        getattr(error.orig, "pgcode", None),  # psycopg2
        first.get("C") if isinstance(first, dict) else first,  # pg8000, and the rest
    )
    return any(code in codes for code in given)


def wants_new_connection(error: BaseException) -> bool:
    """After a failover behind one address, the old connections lead to a replica. A forgotten one times out."""
    return isinstance(error, OSError) or getattr(error, "connection_invalidated", False) or means(error, READ_ONLY)
