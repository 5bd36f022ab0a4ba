"""Writes whose reply is read later, on the stores that have them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from flask_idem.stores import MemcachedStore, RedisStore, Write
from flask_idem.stores.pool import Connection
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import MemcachedServer, RedisServer

from .values import ANSWER, CLAIM, RIVAL, finish_soon, held


@pytest.fixture(params=["redis", "memcached"])
def remote(request, start_server):
    """A store behind a proxy that has claimed "a", and the same store reached directly."""

    def store(port):
        return RedisStore(f"redis://127.0.0.1:{port}") if is_redis else MemcachedStore(f"127.0.0.1:{port}")

    is_redis = request.param == "redis"
    server = start_server(RedisServer() if is_redis else MemcachedServer())
    with Proxy(server.port) as proxy:
        remote = SimpleNamespace(server=server, proxy=proxy, store=store(proxy.port), direct=store(server.port))
        assert remote.store.insert("a", CLAIM, 60) is None
        yield remote


def test_the_write_needs_no_reply_and_the_next_call_tells_of_it(remote):
    remote.server.freeze()
    told = finish_soon(remote.store, "a")
    remote.server.thaw()
    wait_until(lambda: held(remote.direct, "a") == ANSWER, "the write to land")
    assert told == []
    assert remote.store.insert("b", CLAIM, 60) is None
    assert told == [True]


def test_a_pair_takes_one_round_trip_and_so_does_a_replay(remote):
    remote.proxy.round_trips = 0
    assert remote.store.insert_pair(Write("b", CLAIM, 60), Write("c", CLAIM, 60)) == (None, None)
    assert remote.proxy.round_trips == 1
    assert remote.store.insert("a", RIVAL, 60) == CLAIM
    assert remote.proxy.round_trips == 2


def test_a_fenced_write_does_not_disturb_the_next_call(remote):
    assert remote.direct.replace("a", CLAIM, RIVAL, 60)
    told = finish_soon(remote.store, "a")
    assert remote.store.insert("b", CLAIM, 60) is None
    assert (told, held(remote.store, "a")) == ([False], RIVAL)


@pytest.mark.parametrize("reader", ["collect", "close", "insert"])
def test_a_lost_connection_is_told_once_and_costs_the_next_call_nothing(remote, reader):
    remote.proxy.drop_next_reply(ANSWER)
    told = finish_soon(remote.store, "a")
    wait_until(lambda: held(remote.direct, "a") == ANSWER, "the write to land")
    remote.proxy.cut()
    assert getattr(remote.store, reader)(*(("b", CLAIM, 60) if reader == "insert" else ())) is None
    assert told == [False]
    remote.store.close()
    assert told == [False]


def test_a_write_after_a_restart_spares_a_successor(remote):
    remote.server.restart(kill=True)
    assert remote.direct.insert("a", RIVAL, 60) is None  # On memcached it gets the CAS id that the claim had.
    assert held(remote.store, "b") is None  # Opens a new connection.
    told = []
    if remote.store.replace_soon("a", CLAIM, ANSWER, 60, told.append):
        remote.store.collect()
        assert told == [False]
    assert held(remote.direct, "a") == RIVAL


def owe_on_many_connections(store, count, monkeypatch):
    """Each write is sent while the others hold their connections."""
    names, together = [f"many:{number}" for number in range(count)], threading.Barrier(count, timeout=60)
    init = Connection.__init__

    def wait_for_the_others(line):
        init(line)
        together.wait()

    for name in names:
        store.insert(name, CLAIM, 60)
    store.close()
    with monkeypatch.context() as patch, ThreadPoolExecutor(count) as threads:
        patch.setattr(Connection, "__init__", wait_for_the_others)
        return list(threads.map(lambda name: finish_soon(store, name), names))


def test_more_replies_than_a_pool_keeps_connections_are_all_read(remote, monkeypatch):
    told = owe_on_many_connections(remote.direct, 40, monkeypatch)
    remote.direct.collect()
    assert told == [[True]] * 40


def test_a_server_that_stays_silent_is_waited_for_once(remote, monkeypatch):
    told = owe_on_many_connections(remote.store, 3, monkeypatch)
    [kind] = {type(line) for pool in _pools(remote.store) for idle in pool._idle.values() for line in idle}
    waits = []

    def time_out(line):
        waits.append(line)
        raise TimeoutError

    monkeypatch.setattr(kind, "read_owed_replies", time_out)
    remote.store.collect()
    assert (told, len(waits)) == ([[False]] * 3, 1)


def _pools(store):
    return [store._server] if isinstance(store, RedisStore) else store._pools


def test_a_frozen_server_is_a_doubt_and_no_error(remote):
    remote.server.freeze()
    told = finish_soon(remote.store, "a")
    remote.store.collect()
    assert told == [False]


class Interruption(BaseException):
    """As a gevent timeout is."""


@pytest.mark.parametrize("is_cut", [False, True], ids=["answered", "cut"])
def test_an_interrupted_listener_keeps_no_other_from_hearing(remote, is_cut):
    told = []

    def interrupt(landed):
        told.append(landed)
        raise Interruption

    for name in "bc":
        assert remote.store.insert(name, CLAIM, 60) is None
    if is_cut:
        remote.proxy.stall()
    for name in "abc":
        assert remote.store.replace_soon(name, CLAIM, ANSWER, 60, interrupt)
    if is_cut:
        remote.proxy.cut()
    with pytest.raises(Interruption):
        remote.store.read("d")
    assert told == [not is_cut, False, False]
