"""Following the Sentinels while the old primary still takes writes, and doing without them."""

import gc
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
import redis
import valkey.sentinel

from flask_idem.stores import RedisStore
from tests.stores.values import CLAIM, finish_soon, held, succeeds
from tests.support import topologies
from tests.support.fixtures import running
from tests.support.gunicorn import ROOT
from tests.support.processes import free_port, wait_until
from tests.support.servers import RedisServer
from tests.support.topologies import admin


def mark(servers):
    """Give "who" another value on each server. The primary can't be demoted, so it never sends a client away."""
    admin(servers.primary).execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
    admin(servers.primary).pipeline(False).set("who", "old").wait(1, 0).execute()
    admin(servers.replica).config_set("replica-read-only", "no")
    admin(servers.replica).set("who", "new")


def fail_over(sentinel):
    admin(sentinel).execute_command("SENTINEL", "FAILOVER", "main")


def wait_for_primary(store, who):
    wait_until(lambda: held(store, "who") == who, "the store to follow", seconds=30)


@pytest.mark.parametrize("source", ["url", "redis-py", "valkey-py"])
def test_a_warm_store_follows_a_planned_failover_past_a_frozen_sentinel(source):
    with topologies.watched(2) as servers:
        mark(servers)
        addresses = [("127.0.0.1", each.port) for each in servers.sentinels]
        client = {
            "url": servers.url,
            "redis-py": redis.Sentinel(addresses, sentinel_kwargs={"decode_responses": True}).master_for("main"),
            "valkey-py": valkey.sentinel.Sentinel(addresses).master_for("main"),
        }[source]
        with closing(RedisStore(client, timeout=600)) as store:
            servers.sentinels[0].freeze()
            assert held(store, "who") == b"old"
            fail_over(servers.sentinels[1])
            wait_for_primary(store, b"new")


def test_a_write_that_only_the_old_primary_confirmed_has_not_landed():
    with topologies.watched() as servers, closing(RedisStore(servers.url)) as store:
        store.insert("a", CLAIM, 600)
        told = finish_soon(store, "a")
        fail_over(servers.sentinel)
        [watch] = store._server._watches.values()
        wait_until(lambda: watch.primary[1] == servers.replica.port, "the failover")
        store.collect()
        assert told == [False]


def test_a_sentinel_that_missed_the_failover_counts_only_once_the_others_are_long_gone(monkeypatch):
    monkeypatch.setattr("flask_idem.stores.redis.sentinel._TRUSTED_SECONDS", 600)
    with topologies.watched() as servers:
        mark(servers)
        for server in servers.primary, servers.replica:
            admin(server).execute_command("ACL", "SETUSER", "deaf", "on", ">deaf", "+ping", "+info")
        deaf = RedisServer("--sentinel")
        (deaf.folder / "redis.conf").write_text(
            f"sentinel monitor main 127.0.0.1 {servers.primary.port} 2\n"
            "sentinel auth-user main deaf\nsentinel auth-pass main deaf\n"
        )
        url = servers._replace(sentinels=[deaf, servers.sentinel]).url
        with running(deaf), closing(RedisStore(url)) as store:
            assert held(store, "who") == b"old"
            fail_over(servers.sentinel)
            wait_for_primary(store, b"new")
            servers.sentinel.stop()
            for _ in range(100):
                time.sleep(0.01)
                assert held(store, "who") == b"new"
            # Sentinels that were set up afresh look the same: all that answer have a lower epoch.
            monkeypatch.undo()
            wait_for_primary(store, b"old")


@pytest.mark.parametrize("fail", [RedisServer.stop, RedisServer.freeze], ids=["stopped", "frozen"])
def test_a_warm_store_needs_no_sentinel_even_for_a_new_connection(fail):
    with topologies.watched() as servers, closing(RedisStore(servers.url, timeout=600)) as store:
        store.insert("a", CLAIM, 600)
        fail(servers.sentinel)
        for _ in range(5):
            time.sleep(0.1)
            assert admin(servers.primary).client_kill_filter(_type="normal")
            assert held(store, "a") == CLAIM


def test_the_apps_settings_for_sentinel_hold():
    with topologies.watched() as servers:
        addresses = [("127.0.0.1", servers.sentinel.port)]
        client = redis.Sentinel(addresses, min_other_sentinels=1).master_for("main")
        with closing(RedisStore(client)) as store, pytest.raises(redis.ConnectionError, match="too few"):
            store.read("a")


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_the_threads_end_with_the_store(is_closed):
    before = set(threading.enumerate())
    store = RedisStore(f"redis+sentinel://127.0.0.1:{free_port()}/main")
    assert not succeeds(store.read, "a")
    [thread] = [each for each in set(threading.enumerate()) - before if each.name == "flask-idem-sentinel"]
    if is_closed:
        store.close()
    else:
        del store
        gc.collect()
    wait_until(lambda: not thread.is_alive(), "the thread to end")


FORKED = """
import sys
if sys.argv[1] == "gevent":
    from gevent import monkey; monkey.patch_all()
import os, time, redis
from flask_idem.stores import RedisStore

store = RedisStore(sys.argv[2])
assert store.read("who").value == b"old"
child = os.fork()
assert store.read("who").value == b"old"
if not child:
    redis.Redis("127.0.0.1", int(sys.argv[3])).execute_command("SENTINEL", "FAILOVER", "main")
deadline = time.monotonic() + 30
while store.read("who").value == b"old":
    assert time.monotonic() < deadline
    time.sleep(0.02)
assert not child or os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("kind", ["threads", "gevent"])
def test_a_parent_and_its_forked_child_both_follow(kind):
    with topologies.watched() as servers:
        mark(servers)
        command = [sys.executable, "-c", FORKED, kind, servers.url, str(servers.sentinel.port)]
        subprocess.run(command, cwd=ROOT, check=True, timeout=120)
