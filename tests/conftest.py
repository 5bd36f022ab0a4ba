"""Servers and store URLs.

Each pytest process has its own session servers, and runs one test at a time. So a test may freeze or restart one, if
it leaves it working. A server with other settings comes from ``start_server``.
"""

import os
from contextlib import ExitStack

import pytest

from flask_idem import stores
from flask_idem.core import keeper
from tests.support.fixtures import running
from tests.support.gunicorn import Gunicorn
from tests.support.servers import MariaDBServer, MemcachedServer, PostgresServer, RedisServer, Server

pytest.register_assert_rewrite("flask_idem.testing.contract", "tests.support.orders")

MSSQL_URL = os.environ.get("IDEM_TEST_MSSQL_URL")
SHARED_STORES = ["sqlite", "redis", "memcached", "postgresql", "mariadb", "sqlalchemy-sqlite"]
if MSSQL_URL:
    SHARED_STORES.append("mssql")


def pytest_addoption(parser):
    parser.addoption("--no-servers", action="store_true", help="skip each test that would start or use a server")


@pytest.fixture(scope="session", autouse=True)
def no_servers(pytestconfig):
    """Fixtures often pick their server as they run, so the start itself is the one sure sign that a test needs one."""
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--no-servers"):
            for kind in Server, Gunicorn:
                patch.setattr(kind, "__init__", lambda *args, **options: pytest.skip("needs a server"))
        yield


@pytest.fixture(autouse=True)
def own_keeper():
    """The writes that a test leaves undone, for a server that is gone, must not hold up the next test."""
    stop_keeper()
    yield
    stop_keeper()


def stop_keeper():
    """A keeper's thread ends once it is no longer listed for its process."""
    keeper.keepers.pop(os.getpid(), None)


@pytest.fixture
def idle_keeper(monkeypatch):
    """No keeper thread runs. A running keeper renews leases, and holds on to a request for a moment when it wakes."""
    monkeypatch.setattr(keeper.Keeper, "start", lambda self: None)
    stop_keeper()  # A keeper may have started while earlier fixtures were set up.


@pytest.fixture(scope="session")
def redis_server():
    with running(RedisServer()) as server:
        yield server


@pytest.fixture(scope="session")
def memcached_server():
    with running(MemcachedServer("-M", "-m", "512")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with running(PostgresServer()) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with running(MariaDBServer()) as server:
        yield server


@pytest.fixture
def start_server():
    """``start_server(RedisServer(...))`` runs a server for this test alone."""
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(running(server))


@pytest.fixture
def new_store_url(request, tmp_path, monkeypatch):
    """``new_store_url("redis")`` gives the URL of an empty store of that kind."""

    def new(kind):
        if kind in ("redis", "valkey", "memcached"):
            server = request.getfixturevalue(f"{kind}_server")
            server.flush()
            return server.url
        if kind == "postgresql":
            return stack.enter_context(request.getfixturevalue("postgres_server").database())
        if kind in ("mariadb", "mysql"):
            # PyMySQL loads every trusted certificate for each connection, which takes longer than most tests.
            monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
            return stack.enter_context(request.getfixturevalue(f"{kind}_server").database())
        if kind == "mssql":
            return _emptied_mssql()
        return {
            "memory": "memory://",
            "sqlite": f"sqlite:///{tmp_path / 'keys.sqlite3'}",
            "sqlalchemy-sqlite": f"sqlite+pysqlite:///{tmp_path / 'database.sqlite3'}",
        }[kind]

    with ExitStack() as stack:
        yield new


@pytest.fixture
def patient_stores(monkeypatch):
    """For a test with no silent server in it: a busy machine can outlast the default timeout of a second or two."""
    for kind in "MemcachedStore", "MongoStore", "RedisStore", "SQLAlchemyStore", "SQLiteStore":
        monkeypatch.setitem(getattr(stores, kind).__init__.__kwdefaults__, "timeout", 30.0)


@pytest.fixture(params=["memory", *SHARED_STORES])
def store_url(request, new_store_url, patient_stores):
    return new_store_url(request.param)


@pytest.fixture(params=SHARED_STORES)
def shared_store_url(request, new_store_url):
    """A store that several processes can share."""
    return new_store_url(request.param)


@pytest.fixture(params=["postgresql", "mariadb", "sqlite"])
def database_url(request, new_store_url):
    """The SQLAlchemy URL of an empty database. As ``IDEM_STORE`` it gives an ``SQLAlchemyStore``."""
    return new_store_url("sqlalchemy-sqlite" if request.param == "sqlite" else request.param)


def _emptied_mssql():
    import sqlalchemy as sa

    with sa.create_engine(MSSQL_URL, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("DROP TABLE IF EXISTS idem_keys")
    return MSSQL_URL
