"""Which statements count as a run's work."""

from contextlib import closing

import pytest
import sqlalchemy as sa

from flask_idem.stores.sql.commits import _is_write
from flask_idem.stores.watching import watch_writes


@pytest.mark.parametrize(
    ("statement", "ending", "commits"),
    [
        ("SET LOCAL lock_timeout = '1s'; UPDATE t SET n = 1", "commit", 1),
        ("SELECT * INTO copy FROM t", "commit", 1),
        ("EXPLAIN ANALYZE DELETE FROM t", "commit", 1),
        ("WITH gone AS (DELETE/**/FROM t RETURNING n) SELECT * FROM gone", "commit", 1),
        ("SELECT 1; DO 'BEGIN END'", "commit", 1),
        ("/* /* */ SELECT */ DO 'BEGIN END'", "commit", 1),
        ("UPDATE t SET n = 1; COMMIT", "rollback", 1),
        ("SET LOCAL lock_timeout = '1s'; UPDATE t SET n = 1", "rollback", 0),
        ("SET LOCAL lock_timeout = '1s'; SELECT n AS updated_at FROM t FOR UPDATE;\n", "commit", 0),
        ("/* a\n*/ (SELECT n FROM t FOR NO KEY UPDATE); -- b\n", "commit", 0),
    ],
)
def test_what_counts_on_postgresql(new_store_url, statement, ending, commits):
    with sa.create_engine(new_store_url("postgresql"), poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n int)")
        with closing(watch_writes()) as work:
            work.begin()
            connection.exec_driver_sql(statement)
            getattr(connection, ending)()
            assert work.commits == commits


@pytest.mark.parametrize(
    "statement",
    [
        "SET STATEMENT max_statement_time=1 FOR UPDATE t SET n = 1",
        "/*!50000 REPLACE t */ SELECT 1",
        "SET NOCOUNT ON EXEC charge",
        "PRAGMA user_version = 3",
    ],
)
def test_writes_of_other_databases(statement):
    assert _is_write(statement)


@pytest.mark.parametrize("piece", [" ", "(", "/*", "/**/", "--", "--\n", "; ", "pragma ", "set ", "*"])
def test_a_long_statement_does_not_hang(piece):
    assert _is_write(piece * 500_000 + "; CALL charge()")
