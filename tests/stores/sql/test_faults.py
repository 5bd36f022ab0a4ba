"""Databases that refuse, conflict, freeze or fill up, and replies that are read later."""

import multiprocessing
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from flask_idem.stores import SQLAlchemyStore, StoreError, StoreFullError, Write
from tests.stores.records import OTHER, TOKEN
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.proxy import Proxy

on_servers = pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


@pytest.fixture
def server(request, database_url):
    return request.getfixturevalue("postgres_server" if database_url.startswith("postgres") else "mariadb_server")


@pytest.fixture
def admin(database_url):
    engine = sa.create_engine(database_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        yield connection.exec_driver_sql


@pytest.fixture
def connected():
    """A store that holds ``TOKEN`` under "a", and has an idle connection."""
    stores = []

    def connected(source, timeout=30):
        stores.append(SQLAlchemyStore(source, timeout=timeout))
        wait_until(lambda: not isinstance(outcome(lambda: stores[-1].insert("a", TOKEN, 600)), TimeoutError))
        return stores[-1]

    yield connected
    for store in stores:
        store.close()


def outcome(function):
    """What the function returns or raises. A hang fails the test."""
    threads = ThreadPoolExecutor(1)
    call = threads.submit(function)
    threads.shutdown(wait=False)
    return call.exception(60) or call.result()


def waiting_for_locks(admin):
    return admin("SELECT count(*) FROM pg_locks WHERE NOT granted").scalar()


@on_servers
@pytest.mark.parametrize("missing", ["UPDATE", "DELETE"])
def test_a_user_who_could_not_end_a_claim_makes_none(database_url, connected, admin, missing):
    owner, user = connected(database_url), f"u{uuid.uuid4().hex[:12]}"
    admin(f"CREATE USER {user}")
    admin(f"GRANT {', '.join({'SELECT', 'INSERT', 'UPDATE', 'DELETE'} - {missing})} ON idem_keys TO {user}")
    with closing(SQLAlchemyStore(sa.make_url(database_url).set(username=user))) as store:
        [finding] = store.check()
        assert finding.is_problem
        assert "Grant it SELECT, INSERT, UPDATE and DELETE on idem_keys" in finding.message
        with pytest.raises(StoreError, match=finding.message):
            store.insert("b", TOKEN, 60)
        assert owner.read("b") is None
        admin(f"GRANT {missing} ON idem_keys TO {user}")
        assert (store.insert("b", TOKEN, 60), store.check()) == (None, [])


def read_only_while(url, is_replica):
    engine = sa.create_engine(url)
    scope = "SESSION CHARACTERISTICS AS" if engine.name == "postgresql" else "SESSION"

    @sa.event.listens_for(engine, "connect")
    def demote(raw, record):
        if is_replica():
            raw.cursor().execute(f"SET {scope} TRANSACTION READ ONLY")
            raw.commit()

    return engine


@on_servers
def test_a_read_only_database_is_named_and_a_new_connection_finds_the_primary(database_url, connected):
    connected(database_url)
    replica = [True]
    with closing(SQLAlchemyStore(read_only_while(database_url, lambda: replica))) as store:
        with pytest.raises(StoreError, match="read-only"):
            store.insert("b", TOKEN, 60)
        [finding] = store.check()
        assert finding.is_problem
        assert "read-only" in finding.message
        replica.clear()
        assert store.replace("a", TOKEN, OTHER, 60)


def test_a_full_database_says_so_and_can_be_read(new_store_url, connected):
    engine = sa.create_engine(new_store_url("sqlalchemy-sqlite"))
    sa.event.listen(engine, "connect", lambda raw, record: raw.execute("PRAGMA max_page_count = 10"))
    store = connected(engine)
    with pytest.raises(StoreFullError):
        store.insert("b", bytes(100_000), 60)
    assert store.read("a").value == TOKEN


@on_postgresql
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_the_loser_of_a_race_under_repeatable_read_gets_the_winners_value(database_url, connected, admin, driver):
    admin(f"ALTER DATABASE {sa.make_url(database_url).database} SET default_transaction_isolation = 'repeatable read'")
    store = connected(database_url.replace("psycopg", driver))
    with ThreadPoolExecutor(1) as threads, store.engine.connect() as winner:
        store.statements.try_add(winner, store.statements.row("b", OTHER, 60))
        loser = threads.submit(store.insert, "b", TOKEN, 60)
        wait_until(lambda: waiting_for_locks(admin), "the loser to wait")
        winner.commit()
        assert loser.result(60) == OTHER
    store.engine.dispose()


@on_servers
def test_the_victim_of_a_deadlock_tries_again(database_url, connected, admin):
    store, is_postgresql = connected(database_url), database_url.startswith("postgres")
    with ThreadPoolExecutor(1) as threads, store.engine.connect() as rival:
        if is_postgresql:  # Its victim is whoever looks first, and MariaDB's is whoever has written less.
            rival.exec_driver_sql("SET deadlock_timeout = '60s'")
        for name in "vwxyz":
            store.statements.try_add(rival, store.statements.row(name, OTHER, 60))
        victim = threads.submit(store.insert_pair, Write("b", TOKEN, 60), Write("z", TOKEN, 60))
        if is_postgresql:
            wait_until(lambda: waiting_for_locks(admin), "the pair to wait")
        else:
            wait_until(lambda: admin("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'").one()[1] != "0")
        assert store.statements.try_add(rival, store.statements.row("b", OTHER, 60))
        rival.commit()
        assert victim.result(60)[0] == OTHER
    store.engine.dispose()


@on_postgresql
def test_a_burst_that_outlasts_the_timeout_is_served_while_the_server_answers(database_url, connected):
    store = connected(database_url, timeout=1.5)
    with ThreadPoolExecutor(80) as threads:  # Ten turns on each of eight connections.
        calls = [threads.submit(store._calls().run, lambda line: time.sleep(0.2)) for _ in range(80)]
    assert [call.exception() for call in calls] == [None] * 80


@on_servers
@pytest.mark.parametrize("size", [0, 7 * 2**20], ids=["reading", "writing"])
def test_every_call_gives_up_on_a_frozen_server(database_url, connected, server, size):
    store = connected(database_url, timeout=0.3)
    server.freeze()
    with ThreadPoolExecutor(20) as threads:
        errors = list(threads.map(outcome, [lambda: store.replace("a", OTHER, bytes(size), 60)] * (1 if size else 20)))
    server.thaw()
    assert {type(error) for error in errors} == {TimeoutError}
    wait_until(lambda: outcome(lambda: store.insert("a", OTHER, 60)) == TOKEN, "the store to recover")


@pytest.mark.parametrize(
    ("database_url", "driver"),
    [("postgresql", "psycopg"), ("postgresql", "psycopg2"), ("mariadb", "pymysql")],
    indirect=["database_url"],
)
def test_idle_connections_that_a_firewall_forgot_cost_no_call(database_url, connected, server, driver, monkeypatch):
    with Proxy(server.port) as proxy, ThreadPoolExecutor(5) as threads:
        store, together = connected(proxy.reroute(database_url).replace("psycopg", driver), 6), threading.Barrier(5)
        list(threads.map(store._calls().run, [lambda line: together.wait(60)] * 5))
        proxy.forget()
        monkeypatch.setattr("flask_idem.stores.sql.calls._TRUSTED_SECONDS", 0.1)
        time.sleep(0.2)
        assert [store.insert(name, TOKEN, 60) for name in "bcdef"] == [None] * 5
        assert [len(idle) for idle in store._calls().pool._idle.values()] == [1]


@on_postgresql
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_check_reports_commits_that_a_crash_would_lose(database_url, connected, admin, driver):
    url = database_url.replace("psycopg", driver)
    assert connected(url).check() == []
    admin(f"ALTER DATABASE {sa.make_url(url).database} SET synchronous_commit = off")
    [finding] = connected(url).check()
    assert "synchronous_commit" in finding.message and finding.is_problem


@on_postgresql
def test_a_write_lands_before_its_reply_is_read(database_url, connected):
    store, witness, told = connected(database_url), connected(database_url), []
    assert store.defers
    assert store.replace_soon("a", TOKEN, OTHER + bytes(2**20), 60, told.append)
    wait_until(lambda: witness.read("a").value == OTHER + bytes(2**20), "the write to land")
    assert told == []
    store.collect()
    store.collect()
    assert told == [True]


@on_postgresql
@pytest.mark.parametrize("next_call", ["read", "scan", "close"])
def test_the_next_call_reads_the_reply_and_gets_its_own(database_url, connected, next_call):
    store, told = connected(database_url), []
    for _ in range(2):  # The second is fenced.
        assert store.replace_soon("a", TOKEN, OTHER, 60, told.append)
    if next_call == "close":
        store.close()
    else:
        assert (store.read("a") if next_call == "read" else dict(store.scan(""))["a"]).value == OTHER
    assert told == [True, False]


@on_postgresql
def test_a_write_that_fails_at_its_commit_has_not_landed(database_url, connected, admin):
    store, told = connected(database_url), []
    store.insert("b", OTHER, 60)
    admin("ALTER TABLE idem_keys ADD UNIQUE (token) DEFERRABLE INITIALLY DEFERRED")
    assert store.replace_soon("a", TOKEN, OTHER, 60, told.append)
    assert (store.read("a").value, told) == (TOKEN, [False])


@on_postgresql
@pytest.mark.parametrize("when", ["", "DEFERRABLE INITIALLY DEFERRED"], ids=["at once", "at its commit"])
def test_the_connection_of_a_refused_write_serves_after_collect(database_url, connected, admin, when):
    store, told = connected(database_url), []
    store.insert("b", OTHER, 60)
    admin(f"ALTER TABLE idem_keys ADD UNIQUE (token) {when}")
    assert store.replace_soon("a", TOKEN, OTHER, 60, told.append)
    store.collect()
    assert (told, store.read("a").value, store.read("b").value) == ([False], TOKEN, OTHER)


@pytest.fixture
def hold_commits(admin):
    """From then on, the commit of an UPDATE waits until the function that this returns is called."""

    def hold():
        admin("SELECT pg_advisory_lock(1)")
        body = "BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END"
        admin(f"CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
        trigger = "CONSTRAINT TRIGGER hold AFTER UPDATE ON idem_keys INITIALLY DEFERRED"
        admin(f"CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION hold()")
        return lambda: admin("SELECT pg_advisory_unlock(1)")

    return hold


@on_postgresql
def test_a_retry_waits_for_the_commit_that_the_first_request_did_not(database_url, connected, admin, hold_commits):
    store, rival, told = connected(database_url), connected(database_url), []
    let_go = hold_commits()
    assert store.replace_soon("a", TOKEN, OTHER, 60, told.append)
    with ThreadPoolExecutor(1) as threads:
        retry = threads.submit(lambda: rival.insert("a", bytes(16), 60) and rival.read("a").value)
        wait_until(lambda: waiting_for_locks(admin) == 2, "the commit and the retry to wait")
        let_go()
        assert retry.result(60) == OTHER
    store.collect()
    assert told == [True]


@on_postgresql
def test_no_retry_overtakes_a_deferred_write(database_url, connected):
    store, rival = connected(database_url), connected(database_url)
    for name in map(str, range(300)):
        store.insert(name, TOKEN, 60)
        assert store.replace_soon(name, TOKEN, OTHER, 60, bool)
        assert rival.insert(name, bytes(16), 60) == OTHER or rival.read(name).value == OTHER


@on_postgresql
@pytest.mark.parametrize("reader", ["collect", "read"])
@pytest.mark.parametrize("cut", [False, True], ids=["timeout", "cut"])
def test_a_commit_that_is_not_heard_of_is_a_doubt_told_once(database_url, connected, server, hold_commits, reader, cut):
    with Proxy(server.port) as proxy:
        store, told = connected(proxy.reroute(database_url), timeout=1), []
        let_go = hold_commits()
        assert store.replace_soon("a", TOKEN, OTHER, 60, told.append)
        if cut:
            proxy.cut()
        outcome(store.collect if reader == "collect" else lambda: store.read("a"))
        assert told == [False]
        let_go()
        wait_until(lambda: outcome(lambda: store.insert("a", TOKEN, 60)) == OTHER, "the store to recover")
        store.close()
        assert told == [False]


@on_postgresql
def test_a_write_whose_row_is_not_heard_of_raises_and_tells_nothing(database_url, connected, server):
    with Proxy(server.port) as proxy:
        store, told = connected(proxy.reroute(database_url), timeout=0.5), []
        proxy.drop_next_reply(b"the ending")
        with pytest.raises(TimeoutError):
            store.replace_soon("a", TOKEN, OTHER + b"the ending", 60, told.append)
        store.close()
    assert told == []


@on_postgresql
def test_every_reply_is_told_once_while_threads_race_to_read_it(database_url, connected):
    store, told, done = connected(database_url), [], threading.Event()

    def request(number):
        def then(landed):
            told.append((number, landed))

        assert store.insert(str(number), TOKEN, 60) is None
        if not store.replace_soon(str(number), TOKEN, OTHER, 60, then):  # As on a new connection.
            then(store.replace(str(number), TOKEN, OTHER, 60))

    def keep_collecting():
        while not done.wait(0.001):
            store.collect()

    threading.Thread(target=keep_collecting, daemon=True).start()
    try:
        with ThreadPoolExecutor(12) as threads:
            list(threads.map(request, range(400)))
        wait_until(lambda: len(told) >= 400, "the last replies")
    finally:
        done.set()
    assert sorted(told) == [(number, True) for number in range(400)]


@on_postgresql
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_leaves_its_parents_reply_alone(database_url, connected):
    store, told = connected(database_url), []

    def work():
        store.collect()
        assert store.insert("b", TOKEN, 60) is None
        store.close()
        assert told == []

    assert store.replace_soon("a", TOKEN, OTHER, 60, told.append)
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    store.collect()
    assert (child.exitcode, told) == (0, [True])


@pytest.mark.parametrize("database_url", ["mariadb", "sqlite"], indirect=True)
def test_other_drivers_defer_nothing(database_url, connected):
    store = connected(database_url)
    assert not store.defers
    assert not store.replace_soon("a", TOKEN, OTHER, 60, pytest.fail)
    assert store.read("a").value == TOKEN


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from flask_idem.stores import SQLAlchemyStore

store = SQLAlchemyStore(sys.argv[1], timeout=30)
claims = [gevent.spawn(store.insert, str(number % 50), number.to_bytes(16, "big"), 60) for number in range(300)]
assert [claim.get() for claim in claims].count(None) == 50

# The greenlet that holds the row can commit only if the one that waits for it lets others run.
with store.engine.connect() as holder:
    store.statements.try_add(holder, store.statements.row("held", b"h" * 16, 60))
    with gevent.Timeout(0.1, False):
        store.insert("held", b"i" * 16, 60)
        sys.exit("It did not wait.")
    commit = gevent.spawn_later(0.1, holder.commit)
    assert store.insert("held", b"w" * 16, 60) == b"h" * 16
    commit.get()  # It may still be reading its reply, on the connection that closes next.
assert [store.read("none") for _ in range(20)] == [None] * 20
"""


@on_servers
def test_under_gevent_a_call_yields_and_can_be_interrupted(database_url):
    command = [sys.executable, "-c", UNDER_GEVENT, database_url]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
