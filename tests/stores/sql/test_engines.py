"""The URLs, drivers and engine settings that apps really have."""

import subprocess
import sys
import traceback
from contextlib import closing

import pytest
import sqlalchemy as sa

from flask_idem.stores import SQLAlchemyStore
from flask_idem.testing.contract import StoreContract
from tests.stores.records import OTHER, TOKEN
from tests.support.gunicorn import ROOT

DRIVERS = {"psycopg": "postgresql", "psycopg2": "postgresql", "pymysql": "mariadb", "pysqlite": "sqlalchemy-sqlite"}


@pytest.fixture
def url_for(new_store_url):
    return lambda driver: new_store_url(DRIVERS[driver]).replace("+psycopg:", f"+{driver}:")


def assert_commits(url, engine):
    """Each write is seen at once through another connection. An engine's first call takes another way than the rest."""
    store, witness = (SQLAlchemyStore(database, timeout=30) for database in (engine, url))
    with closing(store), closing(witness):
        for name in "ab":
            assert store.insert(name, TOKEN, 60) is None
            assert witness.insert(name, OTHER, 60) == TOKEN
            assert store.replace(name, TOKEN, OTHER, 60)
            assert witness.read(name).value == OTHER
            assert witness.replace(name, OTHER, TOKEN, 60)
            assert store.read(name).value == TOKEN
            assert store.delete(name, TOKEN)
            assert witness.read(name) is None


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(
    "options",
    [
        {"isolation_level": "SERIALIZABLE"},
        {"execution_options": {"isolation_level": "SERIALIZABLE"}},
        {"poolclass": sa.StaticPool},
        {"poolclass": sa.NullPool, "pool_pre_ping": True},
    ],
    ids=["isolation", "isolation as an option", "one connection", "no pool"],
)
def test_writes_commit_whatever_the_engines_options(url_for, driver, options):
    url = url_for(driver)
    assert_commits(url, sa.create_engine(url, **options))


@pytest.mark.parametrize("driver", ["psycopg", "pymysql", "pysqlite"])
@pytest.mark.parametrize("autocommit", [False, True])
def test_writes_commit_whatever_the_drivers_autocommit(url_for, driver, autocommit):
    if driver == "pysqlite" and sys.version_info < (3, 12):
        pytest.skip("sqlite3 has had autocommit since Python 3.12")
    url = url_for(driver)
    assert_commits(url, sa.create_engine(url, connect_args={"autocommit": autocommit}))


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("on_every_engine", [False, True], ids=["one engine", "every engine"])
def test_writes_commit_when_a_listener_sends_begin(url_for, driver, on_every_engine):
    url = url_for(driver)
    engine = sa.create_engine(url)
    listener = sa.Engine if on_every_engine else engine, "begin", lambda link: link.exec_driver_sql("BEGIN")
    if driver == "pysqlite":  # The other half of SQLAlchemy's recipe.
        sa.event.listen(engine, "connect", lambda raw, record: setattr(raw, "isolation_level", None))
    sa.event.listen(*listener)
    try:
        assert_commits(url, engine)
    finally:
        sa.event.remove(*listener)


@pytest.mark.parametrize(
    ("driver", "statement"),
    [
        ("psycopg", "SET search_path = public"),
        ("psycopg2", "SET search_path = public"),
        ("pymysql", "SET autocommit = 0, completion_type = CHAIN"),
        ("pymysql", "SET autocommit = 1, completion_type = CHAIN"),
        *((driver, "BEGIN") for driver in DRIVERS),
    ],
)
def test_writes_commit_when_a_connect_listener_leaves_a_transaction_open(url_for, driver, statement):
    url = url_for(driver)
    engine = sa.create_engine(url)
    sa.event.listen(engine, "connect", lambda raw, record: raw.cursor().execute(statement))
    assert_commits(url, engine)


class TestPsycopg2(StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def store(cls, postgres_server):
        with postgres_server.database() as url, closing(SQLAlchemyStore(url.replace("psycopg", "psycopg2"))) as store:
            yield store


@pytest.mark.parametrize(
    ("driver", "scheme"),
    [("psycopg", "postgres"), ("psycopg", "postgresql"), ("pymysql", "mysql"), ("pymysql", "mariadb")],
)
def test_a_url_needs_no_driver(url_for, driver, scheme):
    with closing(SQLAlchemyStore(f"{scheme}:{url_for(driver).partition(':')[2]}")) as store:
        assert store.insert("a", TOKEN, 60) is None


WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from flask_idem.stores import SQLAlchemyStore
for scheme in sys.argv[2:]:
    try:
        print(SQLAlchemyStore(f"{scheme}://user:hunter2@127.0.0.1:1/shop").engine.driver)
    except ModuleNotFoundError as error:
        print(str(error).partition("Run: ")[2])
"""


@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        ("psycopg", {"postgres": "psycopg2", "postgresql+psycopg": "pip install 'psycopg[binary]'"}),
        ("psycopg2", {"postgres": "psycopg", "postgres+psycopg2": "pip install 'psycopg2-binary'"}),
        (
            "psycopg psycopg2 pg8000 pymysql MySQLdb mysql mariadb",
            {"postgres": "pip install 'psycopg[binary]'", "mysql": "pip install 'pymysql'"},
        ),
    ],
)
@pytest.mark.slow
def test_another_driver_stands_in_or_the_error_says_what_to_install(missing, expected):
    command = [sys.executable, "-c", WITHOUT, missing, *expected]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (result.stdout.splitlines(), result.stderr) == (list(expected.values()), "")


def test_a_mysql_url_without_a_database_is_refused():
    with pytest.raises(ValueError, match="names no database"):
        SQLAlchemyStore("mysql://user@127.0.0.1:1")


@pytest.mark.parametrize(
    ("scheme", "query", "fix"),
    [
        ("postgresql+asyncpg", "", "postgresql+psycopg://"),
        ("postgresql+psycopg_async", "", "postgresql+psycopg://"),
        ("mysql+aiomysql", "", "mysql+pymysql://"),
        ("postgresql+nodriver", "", "postgresql+psycopg://"),
        ("oracle", "", "works with postgresql"),
        ("mysql+pymysql", "ssl-mode=REQUIRED", "ssl_ca="),
        ("mysql+pymysql", "connect_timeout=hunter2", "check its host, port and options"),
        ("postgresql+psycopg", "pgbouncer=true", "Keep libpq's own"),
        ("postgresql+psycopg", "prepare_threshold=0", "Keep libpq's own"),
        ("postgresql+psycopg", "sslmode=no-verify", "sslmode=require"),
        ("postgresql+psycopg2", "schema=hunter2", "Keep libpq's own"),
        ("mysql+pymysql", "ssl=true", "ssl_ca="),
    ],
)
def test_a_url_that_could_never_work_is_refused_with_its_fix(scheme, query, fix):
    url = f"{scheme}://user:hunter2@127.0.0.1:1/shop?{query}"
    with pytest.raises(ValueError) as caught:
        SQLAlchemyStore(url)
    assert fix in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "mysql+pymysql://127.0.0.1:1/shop?ssl_ca=/ca.pem&ssl_check_hostname=false&charset=utf8mb4&read_timeout=5",
        "postgresql+psycopg://user@/shop?host=127.0.0.1:1&host=127.0.0.1:2&sslmode=require&application_name=shop",
    ],
)
def test_the_drivers_own_options_are_accepted(url):
    assert SQLAlchemyStore(url).engine.url == sa.make_url(url)
