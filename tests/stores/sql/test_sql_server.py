"""The text sent to SQL Server, as checked against the Transact-SQL reference. IDEM_TEST_MSSQL_URL runs it for real."""

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.mssql import pymssql, pyodbc

from flask_idem.stores.sql.statements import Statements
from flask_idem.stores.sql.table import define_table

TABLE = define_table("t", sa.MetaData())
SQL = Statements(TABLE, "mssql")

NOW = "SYSUTCDATETIME()"
# DATEADD's number is an int, and % takes no float.
LATER = (
    "DATEADD(millisecond, CAST(CAST(CEILING(? * 1000) AS bigint) % 1000 AS int),"
    f" DATEADD(second, CAST(CEILING(? * 1000) / 1000 AS int), {NOW}))"
)
# Under READ_COMMITTED_SNAPSHOT, READPAST is allowed only with READCOMMITTEDLOCK.
FROM = "FROM t WITH (READCOMMITTEDLOCK, READPAST)"
LIVE = f"t.id, t.record, t.expires_at, {NOW} AS now {FROM} WHERE t.expires_at > {NOW}"
SET = "UPDATE t SET token=?, [key]=?, method=?, path=?, state=?, status=?, attempt=?"
OWNED = f"WHERE t.id = ? AND t.expires_at > {NOW} AND t.token = ?"

STATEMENTS = {
    "create": (
        sa.schema.CreateTable(TABLE),
        "CREATE TABLE t ( id VARCHAR(130) COLLATE Latin1_General_BIN2 NOT NULL, token VARCHAR(32) NOT NULL,"
        " [key] NVARCHAR(max) NULL, method NVARCHAR(max) NULL, path NVARCHAR(max) NULL, state VARCHAR(8) NULL,"
        " status INTEGER NULL, attempt INTEGER NULL, created_at DATETIME2 NOT NULL, updated_at DATETIME2 NOT NULL,"
        " expires_at DATETIME2 NOT NULL, record VARBINARY(max) NOT NULL, PRIMARY KEY (id) )",
    ),
    "add": (
        SQL.add,
        "INSERT INTO t (id, token, [key], method, path, state, status, attempt, created_at, updated_at, expires_at,"
        f" record) VALUES (?, ?, ?, ?, ?, ?, ?, ?, {NOW}, {NOW}, {LATER}, ?)",
    ),
    "reuse": (
        SQL.reuse,
        f"{SET}, created_at={NOW}, updated_at={NOW}, expires_at={LATER}, record=?"
        f" WHERE t.id = ? AND t.expires_at <= {NOW}",
    ),
    "update": (SQL.update, f"{SET}, updated_at={NOW}, expires_at={LATER}, record=? {OWNED}"),
    "remove": (SQL.remove, f"DELETE FROM t {OWNED}"),
    "select": (SQL.select, f"SELECT {LIVE} AND t.id = ?"),
    "page": (SQL.page, f"SELECT TOP __[POSTCOMPILE_param_1] {LIVE} AND t.id > ? ORDER BY t.id"),
    "window_end": (
        SQL.window_end,
        f"SELECT max(w.id) AS max_1 FROM (SELECT TOP __[POSTCOMPILE_param_1] t.id AS id {FROM}"
        " WHERE t.id > ? ORDER BY t.id) AS w",
    ),
    "expired": (
        SQL.expired.limit(500),
        f"SELECT TOP __[POSTCOMPILE_param_1] t.id {FROM} WHERE t.expires_at <= {NOW} ORDER BY t.expires_at",
    ),
    "remove_expired": (
        SQL.remove_expired,
        f"DELETE FROM t WHERE t.id IN (__[POSTCOMPILE_names]) AND t.expires_at <= {NOW}",
    ),
}


@pytest.mark.parametrize("driver", [pyodbc, pymssql], ids=["pyodbc", "pymssql"])
@pytest.mark.parametrize("name", STATEMENTS)
def test_the_compiled_text(driver, name):
    statement, expected = STATEMENTS[name]
    assert " ".join(str(statement.compile(dialect=driver.dialect(paramstyle="qmark"))).split()) == expected
