"""URLs, imports and passwords."""

import subprocess
import sys
import traceback

import pytest
from flask import Flask

from flask_idem import Idempotency, idempotent, stores
from tests.support.gunicorn import ROOT
from tests.support.processes import free_port
from tests.support.servers import RedisServer

PASSWORD = "hunter2"


def printed(error):
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("memory://", "MemoryStore"),
        ("sqlite:///keys", "SQLiteStore"),
        ("memcached://127.0.0.1:1,[::1]:2/", "MemcachedStore"),
        ("memcached://127.0.0.1:1/?tls=true", "MemcachedStore"),
        ("valkey://127.0.0.1:1", "RedisStore"),
        ("valkeys://127.0.0.1:1", "RedisStore"),
        ("redis+sentinel://:p%40ss@127.0.0.1:1,[::1]/main/2?sentinel_password=x", "RedisStore"),
        ("postgres+psycopg://127.0.0.1:1/shop", "SQLAlchemyStore"),
        (" REDIS://127.0.0.1:1/2\n", "RedisStore"),
        ("rediss://:p%40ss@127.0.0.1:1?ssl_cert_reqs=none", "RedisStore"),
        ("unix:///nowhere/redis@main.sock?db=1", "RedisStore"),
        ("postgresql+psycopg://user@server:p%40ss@127.0.0.1:1/shop", "SQLAlchemyStore"),
        ("mongodb://user:p%40ss@127.0.0.1:1,127.0.0.1:2/shop?replicaSet=main", "MongoStore"),
        ("mongodb+srv://user:p%40ss@cluster.shop.invalid", "MongoStore"),
        ("mariadb+pymysql://127.0.0.1:1/shop", "SQLAlchemyStore"),
    ],
)
def test_a_url_gives_its_store_without_touching_anything(open_store, tmp_path, url, kind):
    assert type(open_store(url)) is getattr(stores, kind)
    assert list(tmp_path.iterdir()) == []


def test_a_relative_sqlite_path_is_in_the_instance_folder(open_store, tmp_path):
    assert open_store("sqlite:///a/keys").path == tmp_path / "a/keys"


@pytest.mark.parametrize(
    "url",
    [
        "{}",
        "couchdb://user:{}@127.0.0.1",
        "mongodb://",
        "mongodb://user:{}@127.0.0.1:port",
        "mongodb://127.0.0.1/?password={}",
        "mongodb://127.0.0.1/?w=1&tls={}",
        "mongodb+other://user:{}@127.0.0.1",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite+pysqlite://",
        "memcached://",
        "memcached://127.0.0.1:{}",
        "memcached://user:{}@127.0.0.1",
        "memcached://user:{}?x@127.0.0.1",
        "memcached://127.0.0.1?password={}",
        "memcached://127.0.0.1?tls=maybe",
        "memcached://127.0.0.1/0",
        "memcached://127.0.0.1:1,,127.0.0.1:2",
        "redis+sentinel://:{}@127.0.0.1:1",
        "redis+sentinel://:{}@/main",
        "redis+sentinel://:{}@127.0.0.1:1/main/first",
        "redis+sentinel://:{}@127.0.0.1:1/main?unknown=1",
        "redis+sentinel://:{}@127.0.0.1:1/main?sentinel_unknown=1",
        "redis+cluster://:{}@127.0.0.1:1",
        "redis://:{}@127.0.0.1:port",
        "redis://:{}@127.0.0.1?unknown=1",
        "postgresql+nodriver://user:{}@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_without_its_password(open_store, url):
    with pytest.raises(ValueError) as caught:
        open_store(url.format(PASSWORD))
    assert PASSWORD not in printed(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("kind", "url"),
    [
        ("RedisStore", "redis://:{}/x@127.0.0.1"),
        ("RedisStore", "redis+sentinel://:{}/x@127.0.0.1/main"),
        ("RedisStore", "redis://:{}#x@127.0.0.1"),
        ("RedisStore", "redis://:x@{}?x@127.0.0.1"),
        ("SQLAlchemyStore", "postgresql+psycopg://user:x@{}@127.0.0.1/shop"),
        ("SQLAlchemyStore", "postgresql+psycopg://user:x@{}/x@127.0.0.1/shop"),
        ("SQLAlchemyStore", "postgresql+psycopg://user:x@{}?x@127.0.0.1/shop"),
        ("SQLAlchemyStore", "postgresql+psycopg://user:x@x:{}@127.0.0.1/shop"),
        ("MongoStore", "mongodb://user:1/{}@127.0.0.1"),
        ("MongoStore", "mongodb://user:1?appName={}@127.0.0.1"),
        ("MongoStore", "mongodb://user:x@{}@127.0.0.1"),
        ("MongoStore", "user:{}@127.0.0.1"),
        ("SQLAlchemyStore", "user:{}@127.0.0.1"),
    ],
)
def test_a_password_that_is_not_encoded_is_refused_before_it_is_taken_for_a_host(kind, url):
    with pytest.raises(ValueError, match="encode its password") as caught:
        getattr(stores, kind)(url.format(PASSWORD))
    assert PASSWORD not in printed(caught.value)


@pytest.mark.parametrize("problem", ["refused", "turned away"])
@pytest.mark.parametrize("kind", ["redis", "postgres", "mariadb"])
def test_no_error_or_log_line_shows_the_password(request, open_store, caplog, kind, problem):
    caplog.set_level("DEBUG")
    server = request.getfixturevalue(f"{kind}_server")
    port = free_port() if problem == "refused" else server.port
    store = open_store(f"{server.url.partition(':')[0]}://nobody:{PASSWORD}@127.0.0.1:{port}/0")
    app = Flask(__name__)
    Idempotency(app, store=store)
    app.post("/", endpoint="pay")(idempotent(lambda: "paid"))
    response = app.test_client().post("/", headers={"Idempotency-Key": "a"})
    assert response.status_code == 503
    with pytest.raises(Exception) as claiming:
        store.insert("a", bytes(16), 60)
    with pytest.raises(Exception) as checking:
        store.check()
    assert PASSWORD not in printed(claiming.value) + printed(checking.value) + caplog.text + response.text + repr(store)


def test_an_encoded_password_reaches_redis(start_server, open_store):
    server = start_server(RedisServer("--requirepass", "p@ss/word"))
    assert open_store(server.url.replace("redis://", "valkey://:p%40ss%2Fword@")).insert("a", bytes(16), 60) is None


def test_a_postgres_url_as_hosts_give_it_works(new_store_url, open_store):
    url = new_store_url("postgresql")
    assert open_store(url.replace("postgresql+psycopg", "postgres")).insert("a", bytes(16), 60) is None
    assert open_store(url).read("a").value == bytes(16)


def run(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("url", "imported"),
    [
        ("sqlite:///keys", "sqlite3"),
        ("memory://", ""),
        ("redis://127.0.0.1:1", "redis"),
        ("memcached://127.0.0.1:1", "pymemcache"),
        ("mysql+pymysql://127.0.0.1:1/shop", "sqlalchemy"),
    ],
)
@pytest.mark.slow
def test_a_client_library_is_imported_only_for_its_store(url, imported):
    result = run(
        f"import sys; from flask_idem.stores.urls import store_from_url; store_from_url({url!r}, '.');"
        "print(*{'sqlite3', 'redis', 'pymemcache', 'sqlalchemy'} & set(sys.modules))"
    )
    assert (result.stdout.strip(), result.stderr) == (imported, "")


@pytest.mark.slow
def test_a_missing_sqlalchemy_says_what_to_install():
    result = run("import sys; sys.modules['sqlalchemy'] = None; from flask_idem.stores import SQLAlchemyStore")
    assert "pip install 'Flask-Idem[sql]'" in result.stderr
