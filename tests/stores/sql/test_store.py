import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import scoped_session, sessionmaker

from flask_idem.stores import SQLAlchemyStore, StoreError, Write
from flask_idem.stores.sql import calls, statements
from tests.stores.records import OTHER, TOKEN, record
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import MariaDBServer


@pytest.fixture
def engine(database_url):
    engine = sa.create_engine(database_url, pool_size=2, max_overflow=0)
    yield engine
    engine.dispose()


@pytest.fixture
def store(engine):
    with closing(SQLAlchemyStore(engine)) as store:
        yield store


def rows(store):
    with store.engine.connect() as connection:
        return connection.execute(sa.select(store.table).order_by("id")).all()


def wins(store, name="a"):
    return store.insert(name, record(), 3600) is None


def test_an_auditor_can_read_the_table(store):
    store.insert("a", record(key="clé-💳", attempt=2), 60)
    [claim] = rows(store)
    assert (claim.key, claim.method, claim.path) == ("clé-💳", "POST", "/orders")
    assert (claim.state, claim.status, claim.attempt) == ("running", None, 2)
    store.replace("a", TOKEN, record("done", status=201), 3600)
    [done] = rows(store)
    assert (done.state, done.status, done.created_at) == ("done", 201, claim.created_at)
    assert done.created_at <= done.updated_at
    assert (done.expires_at - done.updated_at).total_seconds() == pytest.approx(3600, abs=0.01)


@pytest.mark.parametrize(
    "fields",
    [{"path": "/a\0b", "key": "\0"}, {"path": "/" + "💳" * 70_000}, {"method": "VERSION-CONTROL", "key": "'%s\\$1"}],
    ids=["NUL", "long path", "long method"],
)
def test_no_request_is_too_odd_for_the_auditors_columns(store, fields):
    assert store.insert("a", record(**fields), 60) is None
    assert store.replace("a", TOKEN, record("done", **fields), 60)
    assert store.insert("a", OTHER, 60) == record("done", **fields)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb", "sqlalchemy-sqlite"])
def test_processes_that_start_together_create_the_table_and_one_wins(new_store_url, open_store, patient_stores, kind):
    store, context = open_store(new_store_url(kind)), multiprocessing.get_context("fork")
    start = context.Barrier(6)

    def work():
        start.wait(60)
        sys.exit(10 if store.insert("a", os.urandom(16), 60) is None else 20)

    children = [context.Process(target=work, daemon=True) for _ in range(6)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert sorted(child.exitcode for child in children) == [10, 20, 20, 20, 20, 20]


def test_losing_the_race_to_create_the_table_is_no_error(store, engine):
    @sa.event.listens_for(store.table, "before_create")
    def another_worker_is_first(*args, **kwargs):
        store.table.to_metadata(sa.MetaData()).create(engine)

    assert wins(store)


def test_without_create_table_a_missing_table_is_an_error(engine):
    metadata = sa.MetaData()
    with closing(SQLAlchemyStore(engine, metadata=metadata, table_name="retries", create_table=False)) as store:
        with pytest.raises(sa.exc.DBAPIError, match="retries"):
            wins(store)
        assert sa.inspect(engine).get_table_names() == []
        metadata.create_all(engine)
        assert wins(store)
        assert sa.inspect(engine).get_table_names() == ["retries"]


MIGRATED_APP = """
import sys
from flask import Flask
from flask_migrate import Migrate, init, migrate, upgrade
from flask_sqlalchemy import SQLAlchemy
from flask_idem.stores import SQLAlchemyStore

app = Flask("shop")
app.config["SQLALCHEMY_DATABASE_URI"] = sys.argv[1]
db = SQLAlchemy(app)
Migrate(app, db)
SQLAlchemyStore(db, create_table=False)
with app.app_context():
    init(), migrate(), upgrade(), migrate()
"""


@pytest.mark.slow
def test_flask_migrate_creates_the_table_and_then_finds_nothing_to_change(database_url, engine, tmp_path):
    command, environment = [sys.executable, "-c", MIGRATED_APP, database_url], {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("migrations/versions/*.py"))) == 1
    assert [index["column_names"] for index in sa.inspect(engine).get_indexes("idem_keys")] == [["expires_at"]]
    with closing(SQLAlchemyStore(engine, create_table=False)) as store:
        assert store.insert("a", record(key="💳"), 60) is None
        assert store.replace("a", TOKEN, bytes(100_000), 60)
        assert store.read("a").value == bytes(100_000)
        assert wins(store, "A")


def test_one_db_serves_each_app_from_its_own_database(tmp_path):
    db = SQLAlchemy()
    shared = SQLAlchemyStore(db)
    for name in "ab":
        app = Flask(name)
        app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path / name}"
        db.init_app(app)
        with closing(shared.for_app(app)) as store:
            assert wins(store)
    assert list(db.metadata.tables) == ["idem_keys"]


def test_a_scoped_session_gives_its_engine(engine):
    with closing(SQLAlchemyStore(scoped_session(sessionmaker(engine)))) as store:
        assert wins(store)
        assert len(rows(store)) == 1


def test_it_works_while_requests_hold_every_connection_of_the_apps_pool(store, engine):
    with ExitStack() as held, ThreadPoolExecutor(12) as threads:
        for _ in range(2):
            held.enter_context(engine.connect())
        assert all(threads.map(lambda number: wins(store, str(number)), range(24)))
    assert len(rows(store)) == 24


def test_its_connections_are_set_up_as_the_engines_are(store, engine):
    connected = []
    sa.event.listen(engine, "connect", lambda *args: connected.append("connect"))
    sa.event.listen(engine, "do_connect", lambda *args: connected.append("do_connect"))
    store.check()
    assert connected == ["do_connect", "connect"]


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_purge_and_replays_pass_another_transactions_locks(store, engine):
    store.insert("done", TOKEN, 60)
    for name in "abc":
        store.insert(name, TOKEN, 0.001)
    wait_until(lambda: store.read("c") is None, "the rows to expire")
    with engine.connect() as other:
        assert store.statements.try_reuse(other, store.statements.row("b", TOKEN, 60))
        assert store.statements.try_add(other, store.statements.row("d", TOKEN, 60))
        assert store.purge(500) == 2
        assert store.insert("done", OTHER, 60) == TOKEN


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("days", [90, 180, 270])
def test_daylight_saving_does_not_shift_a_lease(database_url, days):
    with closing(SQLAlchemyStore(f"{database_url}?options=-ctimezone%3DEurope/Berlin")) as store:
        store.insert("a", TOKEN, days * 86400)
        assert store.read("a").time_left == pytest.approx(days * 86400, abs=600)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_frozen_database_ties_up_a_bounded_number_of_threads(engine, postgres_server, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_THREADS", 3)
    before, store = set(threading.enumerate()), SQLAlchemyStore(engine, timeout=0.1)
    postgres_server.freeze()
    for _ in range(6):
        with pytest.raises((TimeoutError, StoreError)):
            store.read("a")
    assert len(set(threading.enumerate()) - before) <= 3
    postgres_server.thaw()

    def answers():
        with suppress(TimeoutError, StoreError):
            return store.read("a") is None

    assert wait_until(answers, "the store to recover")


def test_it_still_writes_at_exit_when_no_thread_can_start(store, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    assert [store.insert("a", TOKEN, 60), store.insert("a", TOKEN, 60)] == [None, TOKEN]


def test_an_error_quotes_no_response(engine):
    with pytest.raises(sa.exc.DBAPIError) as caught:
        SQLAlchemyStore(engine, create_table=False).insert("a", TOKEN + b"private", 60)
    assert "private" not in str(caught.value)


def test_check_reports_a_small_packet_limit(start_server, open_store):
    [finding] = open_store(start_server(MariaDBServer("--max-allowed-packet=1M")).url).check()
    assert "max_allowed_packet" in finding.message


def test_a_connection_that_came_too_late_serves_the_next_call(new_store_url):
    engine, allowed, connections = sa.create_engine(new_store_url("sqlalchemy-sqlite")), threading.Event(), []
    sa.event.listen(engine, "connect", lambda connection, record: allowed.wait(60) and connections.append(connection))
    store = SQLAlchemyStore(engine, timeout=1)
    with pytest.raises(TimeoutError):
        store.insert("late", bytes(16), 60)
    allowed.set()
    wait_until(lambda: any(store._calls().pool._idle.values()), "the connection to be kept")
    assert store.read("late") is None
    assert len(connections) == 1


def test_scan_unfinished_reads_past_long_runs_of_done_records(engine, monkeypatch):
    monkeypatch.setattr(statements, "_WINDOW_ROWS", 4)
    monkeypatch.setattr(statements, "_PAGE_ROWS", 2)
    states = ["running", *["done"] * 12, "unknown", "released", "running", "running", "done", "done", "unknown"]
    values = {f"idem:{number:02}": record(state) for number, state in enumerate(states)}
    with closing(SQLAlchemyStore(engine)) as store:
        for name, value in {**values, "idem:other": TOKEN, "other:running": record()}.items():
            store.insert(name, value, 60)
        found = [(name, entry.value) for name, entry in store.scan_unfinished("idem:")]
    assert found == [(name, value) for name, value in values.items() if value != record("done")]


def test_a_pair_is_two_inserts(store):
    def pair(first, second, token):
        return store.insert_pair(Write(first, token + b"1", 600), Write(second, token + b"2", 6000))

    for name in "yz":
        store.insert(name, OTHER, 0.001)
    wait_until(lambda: store.read("z") is None, "the rows to expire")
    assert pair("a", "b", TOKEN) == pair("y", "z", TOKEN) == (None, None)
    assert [round(store.read(name).time_left, -2) for name in "abyz"] == [600, 6000, 600, 6000]
    assert pair("a", "b", OTHER)[0] == TOKEN + b"1"
    assert pair("c", "b", OTHER) == pair("d", "z", OTHER) == (None, TOKEN + b"2")
    assert store.read("c").value == OTHER + b"1"


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_a_claim_a_pair_and_a_replay_take_one_round_trip_each(database_url):
    with (
        Proxy(sa.make_url(database_url).port) as proxy,
        closing(SQLAlchemyStore(proxy.reroute(database_url))) as store,
    ):
        for name in "abc":  # The first two connect and prepare.
            proxy.round_trips = 0
            assert store.insert(name, TOKEN, 60) is None
            assert store.insert(name, OTHER, 60) == TOKEN
            assert store.insert_pair(Write(f"{name}1", TOKEN, 60), Write(f"{name}2", TOKEN, 60)) == (None, None)
            assert store.replace(name, TOKEN, OTHER, 60)
        assert proxy.round_trips == 4


@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
def test_it_works_where_an_insert_returns_nothing_as_on_mysql(store):
    store.check()
    store.statements._claims.clear()
    assert store.insert_pair(Write("a", TOKEN, 60), Write("b", OTHER, 60)) == (None, None)
    assert store.insert_pair(Write("c", TOKEN, 60), Write("b", TOKEN, 60)) == (None, OTHER)
    assert store.insert("a", OTHER, 60) == TOKEN


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_engines_schema_map_is_followed(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA tenant")
    with closing(SQLAlchemyStore(engine.execution_options(schema_translate_map={None: "tenant"}))) as store:
        assert [wins(store), wins(store), wins(store, "b")] == [True, False, True]
        assert len(rows(store)) == 2
    assert sa.inspect(engine).get_table_names() == []
