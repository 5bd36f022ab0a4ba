"""Real servers that are refused, frozen, restarted, full, or whose replies are lost."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, idempotent
from flask_idem.core import keeper
from flask_idem.stores import SQLAlchemyStore, SQLiteStore, StoreError, StoreFullError
from flask_idem.stores.summary import TOKEN_BYTES
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.records import pack
from tests.support.servers import MemcachedServer, RedisServer
from tests.support.topologies import admin

from .claims import TOKEN, Request, replayed, running, verdict, without_hanging

# The session's fixture, and bytes that only the request for a claim, or for a completion, holds.
SERVERS = {
    "redis": ("redis_server", b"NX", b"EVAL"),
    "memcached": ("memcached_server", b"add ", b"cas "),
    "postgresql": ("postgres_server", b"running", b"done"),
    "mariadb": ("mariadb_server", b"INSERT INTO", b"UPDATE"),
}


@pytest.fixture(params=SERVERS)
def remote(request, new_store_url, open_store):
    """A store behind a proxy, with a connection open, and the same store reached directly."""
    fixture, claim, completion = SERVERS[request.param]
    server, url = request.getfixturevalue(fixture), new_store_url(request.param)
    with Proxy(server.port) as proxy:
        store = open_store(proxy.reroute(url))
        store.read("idem:warm")
        yield SimpleNamespace(
            server=server,
            url=url,
            proxy=proxy,
            store=store,
            direct=open_store(url),
            claim=claim,
            completion=completion,
        )
        server.thaw()


def test_a_refused_claim_is_an_error_until_the_store_is_back(remote):
    remote.proxy.refuse()
    request = Request(remote.store)
    with pytest.raises(StoreError):
        request.acquire()
    assert request.listener.failures[0][0] == "insert"
    remote.proxy.accept()
    assert verdict(remote.store) == "run"


def test_a_frozen_store_is_an_error_and_the_late_claim_is_taken_back(remote):
    remote.server.freeze()
    assert isinstance(without_hanging(Request(remote.store).acquire), StoreError)
    remote.server.thaw()
    wait_until(lambda: verdict(remote.store) == "run", "the key to be free")


def test_a_store_that_is_frozen_before_the_first_call_is_an_error(remote):
    remote.server.freeze()
    assert isinstance(without_hanging(remote.direct.check), Exception)


def test_idle_connections_that_were_cut_cost_no_request(remote):
    request = running(remote.store)
    remote.proxy.cut()
    request.answer()
    remote.proxy.cut()
    assert request.settled() == ["stored"]
    assert replayed(remote.store) == b"created"


def test_a_claim_whose_reply_never_comes_is_taken_back(remote):
    remote.proxy.drop_next_reply(remote.claim)
    with pytest.raises(StoreError):
        verdict(remote.store)
    wait_until(lambda: verdict(remote.direct) == "run", "the key to be free")


def test_a_claim_that_is_sent_again_after_a_cut_wins(remote):
    remote.proxy.drop_next_reply(remote.claim, cut=True)
    assert verdict(remote.store) == "run"
    assert verdict(remote.direct) == "in_progress"


@pytest.mark.parametrize("cut", [False, True], ids=["timeout", "cut"])
def test_a_completion_whose_reply_is_lost_settles_once(remote, cut):
    request = running(remote.store)
    remote.proxy.drop_next_reply(remote.completion, cut=cut)
    request.answer()
    assert request.settled() == ["stored"]
    assert cut or request.listener.failures
    assert replayed(remote.direct) == b"created"


def test_a_store_that_hangs_does_not_keep_anothers_answer_unconfirmed(new_store_url, open_store, monkeypatch):
    hanging, healthy = (open_store(new_store_url("redis")) for _ in range(2))
    is_hanging, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr("flask_idem.core.claim._QUICK_SECONDS", 600)
    monkeypatch.setattr(hanging, "collect", lambda: is_hanging.set() or may_go_on.wait(120))
    try:
        running(hanging).answer()
        assert is_hanging.wait(60)
        request = running(healthy, "idem:b")
        request.answer()
        assert request.settled() == ["stored"]
    finally:
        may_go_on.set()


def test_failed_endings_are_written_in_the_background(remote):
    answered, released = running(remote.store), running(remote.store, "idem:b")
    remote.proxy.refuse()
    answered.answer()
    released.release()
    wait_until(lambda: len(answered.listener.failures) > 1, "a retry")
    assert verdict(remote.direct) == verdict(remote.direct, "idem:b") == "in_progress"
    remote.proxy.accept()
    assert (answered.settled(), released.settled()) == (["stored"], ["released"])
    assert replayed(remote.direct) == b"created"
    assert verdict(remote.direct, "idem:b") == "run"


EXITING = """
import sys
from flask_idem.core import keeper
from flask_idem.stores.urls import store_from_url
from tests.core.claims import running

keeper._ROUND_SECONDS = 600
request = running(store_from_url(sys.argv[1], "."))
print(flush=True), input()
request.answer()
request.store.collect()
print(len(request.listener.failures), flush=True), input()
"""


def test_a_clean_exit_writes_what_is_still_queued(remote):
    command = [sys.executable, "-c", EXITING, remote.proxy.reroute(remote.url)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        worker.stdout.readline()
        remote.proxy.refuse()
        print(file=worker.stdin, flush=True)
        assert int(worker.stdout.readline()) > 0
        remote.proxy.accept()
        worker.communicate("\n", timeout=60)
    assert replayed(remote.direct) == b"created"


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_restarted_database_still_has_its_keys(request, new_store_url, open_store, kind):
    store = open_store(new_store_url(kind))
    claim = running(store)
    request.getfixturevalue(SERVERS[kind][0]).restart()
    assert verdict(store) == "in_progress"
    claim.answer()
    assert replayed(store) == b"created"


def test_a_transaction_that_is_cut_between_its_claim_and_its_view_is_an_outage(new_store_url, postgres_server):
    with Proxy(postgres_server.port) as proxy:
        app = Flask(__name__)
        app.config["SQLALCHEMY_DATABASE_URI"] = proxy.reroute(new_store_url("postgresql"))
        db = SQLAlchemy(app)
        Idempotency(app, store=SQLAlchemyStore(db), scope=lambda: "ann").resolve(app)
        app.post("/orders")(idempotent(transaction=True)(lambda: ("", 201)))

        def send(key):
            return app.test_client().post("/orders", headers={"Idempotency-Key": key}).status_code

        assert send("warm") == 201
        proxy.drop_next_reply(b"SAVEPOINT", cut=True)
        assert send("cut") == 503
        wait_until(lambda: send("cut") == 201, "the key to be free")
        with app.app_context():
            db.engine.dispose()


def test_a_killed_redis_with_an_append_only_file_still_has_its_keys(start_server, open_store):
    server = start_server(RedisServer("--appendonly", "yes", "--appendfsync", "always"))
    store = open_store(server.url)
    running(store).answer()
    server.restart(kill=True)
    assert replayed(store) == b"created"


@pytest.mark.parametrize("kind", [RedisServer, MemcachedServer])
def test_after_a_restart_that_forgets_an_owner_records_its_answer_but_spares_a_successor(
    start_server, open_store, kind
):
    server = start_server(kind())
    store = open_store(server.url)
    overtaken, alone = running(store), running(store, "idem:b")
    server.restart(kill=True)
    successor = running(store)  # On memcached it gets the CAS id that the first claim had.
    overtaken.answer(b"late")
    alone.answer()
    assert (overtaken.settled(), alone.settled()) == (["lost"], ["stored"])
    successor.answer(b"second")
    assert (replayed(store), replayed(store, "idem:b")) == (b"second", b"created")


def fill(store, size):
    with pytest.raises(StoreFullError):
        for number in range(100_000):
            store.insert(f"idem:{size}:{number}", TOKEN + bytes(size), 3600)


def test_a_full_redis_replays_and_releases_and_finishes(start_server, open_store):
    server = start_server(RedisServer())
    store = open_store(server.url)
    running(store).answer()
    answered, released = running(store, "idem:b"), running(store, "idem:c")
    admin(server).config_set("maxmemory", 1)
    with pytest.raises(StoreError):
        verdict(store, "idem:new")
    assert replayed(store) == b"created"
    answered.answer()
    released.release()
    assert (answered.settled(), released.settled()) == (["stored"], ["released"])


def test_a_full_memcached_replays_and_releases_and_keeps_its_claims(start_server, open_store):
    store = open_store(start_server(MemcachedServer("-M", "-m", "2", "-f", "4")).url)
    running(store).answer()
    answered, released = running(store, "idem:b"), running(store, "idem:c")
    for size in (100_000, 1000, 100, 0):
        fill(store, size)
    with pytest.raises(StoreError):
        verdict(store, "idem:new")
    assert replayed(store) == b"created"
    answered.answer(bytes(1000))
    assert verdict(store, "idem:b") == "in_progress"
    released.release()
    assert released.listener.outcomes == ["released"]


def test_a_full_sqlite_file_replays_and_refuses_new_keys(tmp_path):
    store = SQLiteStore(tmp_path / "keys")
    running(store).answer()
    store._pool.run(sqlite3.Connection.execute, "PRAGMA max_page_count = 1").close()
    with pytest.raises(StoreError) as caught:
        Request(store, "idem:new", body=bytes(100_000)).acquire()
    assert "full" in str(caught.value.__cause__)
    assert replayed(store) == b"created"


def test_a_locked_sqlite_file_replays_and_catches_up(tmp_path):
    store = SQLiteStore(tmp_path / "keys", timeout=0.05)
    running(store).answer()
    request = running(store, "idem:b")
    with closing(sqlite3.connect(store.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError):
            verdict(store, "idem:new")
        request.answer()
        assert replayed(store) == b"created"
    assert request.settled() == ["stored"]


def test_a_response_that_the_store_will_never_take_is_kept_without_its_body(new_store_url, open_store):
    for kind in ("memcached", "mariadb"):
        store = open_store(new_store_url(kind))
        request = running(store)
        request.answer(bytes(9 * 2**20))
        assert (request.listener.outcomes, request.listener.failures) == (["kept"], [])
        assert replayed(store) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda value: b"",
        lambda value: value[:-3],
        lambda value: value[:TOKEN_BYTES] + b"\x04" + value[TOKEN_BYTES + 1 :],
        lambda value: value.replace(b"running", b"someday"),
        lambda value: value.replace(b"POST", b"\xff\xfe\xfd\xfc"),
    ],
    ids=["empty", "cut short", "newer format", "unknown state", "not text"],
)
def test_a_record_that_cannot_be_read_is_never_a_miss(store, damage):
    value = damage(pack(TOKEN, Request(store).record))
    store.insert("idem:a", value, 3600)
    assert verdict(store, rerun=True, recover=True) == "unreadable"
    assert store.read("idem:a").value == value


@pytest.fixture
def outage(new_store_url, open_store, redis_server):
    with Proxy(redis_server.port) as proxy:
        yield proxy, open_store(proxy.reroute(new_store_url("redis")))


@pytest.mark.parametrize(("limit", "value"), [("MAX_PENDING_WRITES", 2), ("MAX_PENDING_BYTES", 2500)])
def test_the_queue_is_bounded_and_refused_claims_take_no_room_from_responses(outage, monkeypatch, limit, value):
    monkeypatch.setattr(keeper, limit, value)
    proxy, store = outage
    for attempt in range(2):  # The second shows that the room comes back.
        requests = [running(store, f"idem:{attempt}{number}") for number in range(3)]
        proxy.refuse()
        for _ in range(5):
            with suppress(StoreError):
                verdict(store, "idem:refused")
        for request in requests:
            request.answer(bytes(1000))
        proxy.accept()
        assert [request.settled() for request in requests] == [["stored"], ["stored"], ["lost"]]
        assert verdict(store, requests[2].name) == "in_progress"
        keeper.current_keeper().flush()


def test_a_write_is_given_up_once_the_key_would_have_expired(outage):
    proxy, store = outage
    request = running(store, ttl=0.3, lease=0.3)
    proxy.refuse()
    request.answer()
    assert request.settled() == ["lost"]


def test_a_flush_ends_and_says_what_it_could_not_write(caplog):
    stuck = threading.Event()
    keeper.current_keeper().endings.add(keeper.PendingWrite(lambda: stuck.wait(60) and None, deadline=float("inf")))
    without_hanging(lambda: keeper.current_keeper().flush(0.1))
    stuck.set()
    assert "1 finished requests could not be written" in caplog.text
