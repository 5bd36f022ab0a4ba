import math
import multiprocessing
import subprocess
import sys
import threading
import time
import weakref
from datetime import datetime, timedelta, timezone
from unittest.mock import DEFAULT, Mock

import pytest
from freezegun import freeze_time

from flask_idem.core.claim import ClaimLostError
from flask_idem.core.keeper import current_keeper
from flask_idem.core.sweeper import BATCH, Sweeper
from flask_idem.stores import MemoryStore, RedisStore, SQLiteStore
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer

from .claims import TOKEN, Request, replayed, running, verdict, wait_for_lapse

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def python(code, *args):
    result = subprocess.run([sys.executable, "-c", code, *args], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.slow
def test_a_live_claim_outlasts_the_lease_of_a_dead_one(store):
    live = running(store, lease=1)
    running(store, "idem:dead", lease=1).crash()
    wait_for_lapse(store, "idem:dead")
    wait_until(lambda: verdict(store) == "in_progress", "a renewal")
    live.answer()
    assert replayed(store) == b"created"


def test_a_running_claim_outlasts_its_ttl():
    store = MemoryStore()
    with freeze_time() as clock:
        request = running(store, ttl=100, lease=30, pointer="idem:pointer")
        for _ in range(100):
            clock.tick(10)
            request.renew()
        assert verdict(store) == "in_progress"
        assert verdict(store, "idem:rotated", pointer="idem:pointer") == "in_progress"


@pytest.mark.parametrize("successor", [False, True], ids=["forgotten", "taken over"])
def test_a_renewal_that_finds_its_claim_lost_says_so_at_once(successor):
    store = MemoryStore()
    request = running(store)
    store.delete("idem:a", request.token)
    if successor:
        running(store)
    request.renew()
    assert request.listener.outcomes == ["lost"]
    assert verdict(store) == "in_progress"
    with pytest.raises(ClaimLostError):
        request.save()
    request.answer()
    assert request.listener.outcomes == (["lost"] if successor else ["lost", "stored"])


def test_a_renewal_that_was_delayed_cannot_undo_a_later_write():
    store = Mock(wraps=MemoryStore(), defers=False)
    request = running(store)
    store.replace.side_effect = [TimeoutError, DEFAULT, DEFAULT]
    request.renew()
    delayed = store.replace.call_args.args
    request.record.state = "unknown"
    request.save()
    assert not store.replace(*delayed)


def test_a_renewal_that_failed_is_tried_again(new_store_url, open_store, redis_server):
    url = new_store_url("redis")
    with Proxy(redis_server.port) as proxy:
        request = running(open_store(proxy.reroute(url)), lease=0.3)
        proxy.refuse()
        wait_until(lambda: request.listener.failures, "a renewal to fail")
        direct = open_store(url)
        wait_for_lapse(direct)
        proxy.accept()
        wait_until(lambda: verdict(direct) == "in_progress", "a renewal")
    assert request.listener.failures[0][0] == "replace"


def test_a_frozen_server_does_not_hold_up_the_leases_on_another(start_server):
    server = start_server(RedisServer())
    stuck = running(RedisStore(server.url, timeout=600), lease=0.3)
    server.freeze()
    healthy = Mock(wraps=MemoryStore())
    running(healthy, lease=0.3)
    wait_until(lambda: healthy.replace.call_count > 5, "renewals")
    assert stuck.listener.failures == []
    server.thaw()


def test_a_late_owner_cannot_touch_its_successor(store):
    names = ["idem:a", "idem:b"]
    late = [running(store, name, lease=0.05) for name in names]
    for request in late:
        request.crash()
    successors = [Request(store, name, rerun=True) for name in names]
    for successor in successors:
        wait_for_lapse(store, successor.name)
        assert Request(store, successor.name, body=b"other", rerun=True).acquire() == "reused"
        assert Request(store, successor.name, caller=b"bob", rerun=True).acquire() == "unproven"
        assert (successor.acquire(), successor.record.attempt) == ("run", 2)
    late[0].answer(b"late")
    late[1].release()
    assert [request.settled() for request in late] == [["lost"], ["lost"]]
    assert [verdict(store, name) for name in names] == ["in_progress"] * 2


def test_a_takeover_that_went_unconfirmed_is_not_taken_for_a_fresh_claim():
    memory = MemoryStore()
    running(memory).hold()
    store = Mock(wraps=memory)
    # The write lands but is reported as refused, and the next read misses the row, as SQL Server's can.
    store.replace.side_effect = lambda *args: not memory.replace(*args)
    store.read.side_effect = [DEFAULT, None, DEFAULT]
    assert verdict(store, recover=True) == "in_progress"


def test_fast_requests_start_no_thread_and_make_two_store_calls(monkeypatch):
    store = Mock(wraps=MemoryStore(), defers=False)
    current_keeper()
    monkeypatch.setattr(threading.Thread, "start", start := Mock())
    for number in range(100):
        running(store, f"idem:{number}").answer()
    assert (len(store.method_calls), start.call_count) == (200, 0)
    assert not current_keeper().leases


@pytest.mark.slow
def test_the_keeper_starts_with_the_first_claim():
    code = """
import threading
from flask_idem.stores import MemoryStore
from tests.core.claims import running
store = MemoryStore()
print(threading.active_count())
running(store), running(store, "idem:b")
print(threading.active_count())
"""
    assert python(code) == ["1", "2"]


FINISHED_BY_A_CHILD = """
import os
from unittest.mock import DEFAULT, Mock
from flask_idem.core.keeper import current_keeper
from flask_idem.stores import MemoryStore
from tests.core.claims import running

store = Mock(wraps=MemoryStore(), defers=False)
request = running(store)
if os.fork():
    os.wait()
else:
    store.replace.side_effect = [ConnectionError, DEFAULT]
    request.answer()
    current_keeper().flush(60)
    print(*request.listener.outcomes)
"""


@pytest.mark.slow
def test_a_child_that_finishes_its_parents_run_repeats_the_failed_write():
    assert python(FINISHED_BY_A_CHILD) == ["stored"]


def test_a_flush_does_not_wait_for_a_renewal(caplog):
    is_renewing, may_go_on = threading.Event(), threading.Event()
    current_keeper().leases.add(Mock(renew_at=0, renew=lambda: is_renewing.set() or may_go_on.wait(120)))
    assert is_renewing.wait(60)
    current_keeper().flush(0.1)
    may_go_on.set()
    assert caplog.messages == []


@pytest.mark.slow
def test_a_forked_child_renews_its_own_leases_and_not_its_parents(tmp_path):
    store = SQLiteStore(tmp_path / "keys")
    context = multiprocessing.get_context("fork")
    claimed = context.Event()

    def work():
        running(store, "idem:child", lease=0.3)
        claimed.set()
        time.sleep(120)

    parents = running(store, lease=0.6)
    child = context.Process(target=work)
    child.start()
    try:
        assert claimed.wait(60)
        first = store.read("idem:child").value
        parents.crash()
        wait_for_lapse(store)
        wait_until(lambda: store.read("idem:child").value != first, "the child's renewal")
    finally:
        child.kill()
        child.join()
    wait_for_lapse(store, "idem:child")


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from flask_idem.stores.urls import store_from_url
from tests.core.claims import *

store = store_from_url(sys.argv[1], ".")
running(store, "idem:slow", lease=0.3)
first = store.read("idem:slow").value

def send(name):
    request = Request(store, name)
    if request.acquire() == "run":
        gevent.sleep(0.01)
        request.answer(name.encode())
        return 1
    assert request.found.response in (None, name.encode())
    return 0

greenlets = [gevent.spawn(send, f"idem:{number // 8}") for number in range(120)]
print(sum(greenlet.get() for greenlet in greenlets))
wait_until(lambda: store.read("idem:slow").value != first, "a renewal")
"""


@pytest.mark.slow
def test_greenlets_share_a_store_and_leases_are_renewed(store_url):
    assert python(UNDER_GEVENT, store_url) == ["15"]


PATCHED_AFTER_IMPORT = """
from flask import Flask
from flask_idem import Idempotency, current_claim, idempotent
from flask_idem.stores import MemoryStore
import gevent, gevent.event, gevent.monkey
gevent.monkey.patch_all()

class Slow(MemoryStore):
    def replace(self, *args):
        is_renewing.set()
        gevent.sleep(0.05)
        return super().replace(*args)

app, is_renewing = Flask("shop"), gevent.event.Event()
Idempotency(app, store=Slow(), lease=1.5, wait=20)

@app.post("/")
@idempotent
def pay():
    is_renewing.wait()
    current_claim.keep()
    return "paid"

tries = [gevent.spawn(app.test_client().post, headers={"Idempotency-Key": "k"}) for _ in range(2)]
print(*(each.get().text for each in tries))
"""


@pytest.mark.slow
def test_no_wait_blocks_a_worker_that_gevent_patched_after_the_import():
    """That is the order under gunicorn's --preload. The view waits for a renewal, and its duplicate for the view."""
    assert python(PATCHED_AFTER_IMPORT) == ["paid", "paid"]


@pytest.mark.parametrize("kind", ["redis", "memcached", "postgresql", "mariadb"])
def test_hosts_whose_clocks_differ_by_a_minute_agree_on_a_lease(new_store_url, open_store, monkeypatch, kind):
    store = open_store(new_store_url(kind))
    store.check()
    wall, steady = time.time, time.monotonic

    def on_host(skew, action):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: wall() + skew)
            patch.setattr(time, "monotonic", lambda: steady() + skew)
            return action()

    on_host(-60, lambda: running(store, lease=30, created=time.time()).crash())
    assert on_host(60, lambda: verdict(store, rerun=True, recover=True)) == "in_progress"


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgresql", "mariadb", "sqlalchemy-sqlite"])
def test_expired_records_go_in_the_background_in_batches(new_store_url, open_store, monkeypatch, kind):
    monkeypatch.setattr("flask_idem.core.sweeper.BATCH", 10)
    store = open_store(new_store_url(kind))
    request = Request(store)
    request.keyspace.sweeper = Mock()  # Its own sweep would race the one below.
    request.acquire()
    request.answer()
    for number in range(25):
        store.insert(f"idem:{number}", TOKEN, 0.01)
    wait_until(lambda: store.read("idem:24") is None, "the records to expire")
    batches, purge = [], store.purge
    monkeypatch.setattr(store, "purge", lambda limit: batches.append(purge(limit)) or batches[-1])
    Sweeper(store).nudge()
    wait_until(lambda: sum(batches) == 25, "the sweep")
    assert batches == [10, 10, 5]
    assert replayed(store) == b"created"


@pytest.mark.parametrize("days", [-3650, 3650])
def test_the_memory_store_follows_freezegun(days):
    store = MemoryStore()
    with freeze_time(datetime.now(timezone.utc) + timedelta(days)) as clock:
        running(store).answer()
        Sweeper(store).nudge()
        current_keeper().flush(0.5)
        clock.tick(3599)
        assert replayed(store) == b"created"
        clock.tick(2)
        assert store.purge(BATCH) == 1
        assert verdict(store) == "run"


def test_the_keeper_lets_go_of_a_lease_that_it_no_longer_holds():
    class Lease:
        renew_at = 0.0

        def renew(self):
            self.renew_at = math.inf

    keeper, lease = current_keeper(), Lease()
    held = weakref.ref(lease)
    keeper.leases.add(lease)
    wait_until(lambda: held().renew_at, "a renewal")
    keeper.leases.discard(lease)
    del lease
    assert wait_until(lambda: held() is None, "the lease to be freed", seconds=20)
