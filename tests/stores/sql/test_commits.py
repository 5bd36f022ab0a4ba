"""A write that needs no ``commit()`` counts as work, so a 4xx after it is replayed."""

import pytest
import sqlalchemy as sa
from flask import Flask

from flask_idem import Idempotency, idempotent
from tests.web.helpers import twice

from .test_engines import DRIVERS, url_for  # noqa: F401

INSERT = "INSERT INTO attempts VALUES (1)"
INSERT_AFTER_WITH = "WITH one AS (SELECT 1) INSERT INTO attempts SELECT * FROM one"
TURN_ON_AUTOCOMMIT = {
    "psycopg": lambda raw, record: setattr(raw, "autocommit", True),
    "psycopg2": lambda raw, record: setattr(raw, "autocommit", True),
    "pymysql": lambda raw, record: raw.autocommit(True),
    "pysqlite": lambda raw, record: setattr(raw, "isolation_level", None),
}


@pytest.fixture
def engine(url_for, driver):  # noqa: F811
    return sa.create_engine(url_for(driver), poolclass=sa.NullPool)


def decline_twice(engine, *statements):
    """The two answers of a view that sends the statements and never commits, and how many rows it left."""
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE attempts (id INTEGER)")
    Idempotency(app := Flask(__name__), store="memory://")

    @app.post("/")
    @idempotent
    def decline():
        with engine.connect() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)
        return "declined", 402

    answers = twice(app.test_client())
    with engine.connect() as connection:
        return answers, connection.exec_driver_sql("SELECT count(*) FROM attempts").scalar()


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_write_counts_when_the_driver_is_in_autocommit(engine, driver):
    sa.event.listen(engine, "connect", TURN_ON_AUTOCOMMIT[driver])
    assert decline_twice(engine, INSERT) == ([402, "replayed"], 1)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_write_counts_when_sqlalchemy_is_in_autocommit(engine):
    assert decline_twice(engine.execution_options(isolation_level="AUTOCOMMIT"), INSERT) == ([402, "replayed"], 1)


@pytest.mark.parametrize("driver", ["pysqlite"])
@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=["default", "autocommit"])
@pytest.mark.parametrize("statements", [[INSERT_AFTER_WITH], ["SAVEPOINT a", INSERT, "RELEASE a"]], ids=str)
def test_a_write_counts_when_sqlite3_begins_no_transaction_for_it(engine, options, statements):
    assert decline_twice(engine.execution_options(**options), *statements) == ([402, "replayed"], 1)


@pytest.mark.parametrize("driver", ["pysqlite"])
@pytest.mark.parametrize(
    "statements",
    [
        ["SELECT 'delete' FROM attempts"],
        ["PRAGMA foreign_keys=ON"],
        ["SAVEPOINT a", "SELECT * FROM attempts", "RELEASE a"],
        ["SAVEPOINT a", INSERT, "ROLLBACK TO a"],
        [INSERT, "SAVEPOINT a", INSERT_AFTER_WITH, "RELEASE a"],
    ],
    ids=str,
)
def test_what_sqlite3_has_not_committed_does_not_count(engine, statements):
    assert decline_twice(engine, *statements) == ([402, 402], 0)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_write_that_is_rolled_back_does_not_count(engine):
    assert decline_twice(engine, INSERT) == ([402, 402], 0)
