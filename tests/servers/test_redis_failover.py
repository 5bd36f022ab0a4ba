"""Sentinel and Cluster, while a primary dies or freezes and its replica takes over."""

import socket
from contextlib import contextmanager

import pytest
import redis
import valkey
import valkey.sentinel

from flask_idem.stores import RedisStore, StoreError
from tests.stores.values import ANSWER, CLAIM, RIVAL, finish_soon, held, succeeds
from tests.support import topologies
from tests.support.processes import free_port, wait_until
from tests.support.servers import RedisServer
from tests.support.topologies import admin

either_fault = pytest.mark.parametrize(
    "fail", [lambda server: server.stop(kill=True), RedisServer.freeze], ids=["killed", "frozen"]
)


@contextmanager
def timeouts_met():
    """The length of each wait on a socket that ran out."""
    met = []

    def watch(method):
        def watched(sock, *args):
            try:
                return method(sock, *args)
            except TimeoutError:
                met.append(sock.gettimeout())
                raise

        return watched

    with pytest.MonkeyPatch.context() as patch:
        for name in ("recv", "recv_into"):
            patch.setattr(socket.socket, name, watch(getattr(socket.socket, name)))
        yield met


@either_fault
@pytest.mark.parametrize("source", ["url", "redis-py", "valkey-py"])
def test_keys_and_claims_survive_a_sentinel_failover(source, fail):
    with topologies.watched() as servers:
        port = servers.sentinel.port
        client = {
            "url": f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/main/2",
            "redis-py": servers.client(db=2),
            "valkey-py": valkey.sentinel.Sentinel([("127.0.0.1", port)]).master_for("main", db=2),
        }[source]
        store, careful = RedisStore(client), RedisStore(client, wait_for_replicas=1, timeout=2)
        assert careful.insert("a", CLAIM, 600) is None
        assert held(store, "a") == CLAIM
        fail(servers.primary)
        servers.hurry()
        told = finish_soon(store, "a")
        store.collect()
        assert told == [False]
        wait_until(lambda: succeeds(store.replace, "a", CLAIM, ANSWER, 600), "the failover")
        assert store.insert("a", RIVAL, 60) == ANSWER
        assert "db2" in admin(servers.replica).info("keyspace")
        # The new primary confirms nothing until it has a replica of its own.
        careful.close()
        with pytest.raises(StoreError, match="0 of 1"):
            careful.insert("b", CLAIM, 60)


def test_a_frozen_sentinel_is_waited_for_by_the_stores_timeout():
    with topologies.watched() as servers:
        store = RedisStore(servers.client(), timeout=0.3)
        servers.sentinel.freeze()
        with timeouts_met() as met:
            with pytest.raises(redis.ConnectionError, match="No master found"):
                store.read("a")
            wait_until(lambda: 0.3 in met, "the Sentinel's connection to time out")
        store.close()


def test_sentinel_and_its_primary_may_have_a_password_each():
    with topologies.watched() as servers:
        admin(servers.sentinel).execute_command("ACL", "SETUSER", "default", ">w@tch")
        admin(servers.primary).execute_command("ACL", "SETUSER", "app", "on", ">s@cret", "~*", "+@all")
        url = f"redis+sentinel://app:s%40cret@127.0.0.1:{servers.sentinel.port}/main"
        assert not succeeds(RedisStore(url).read, "a")
        store = RedisStore(f"{url}?sentinel_password=w%40tch")
        assert store.insert("a", CLAIM, 60) is None
        assert "app" in {client["user"] for client in admin(servers.primary).client_list()}


@either_fault
@pytest.mark.parametrize("kind", [redis.RedisCluster, valkey.ValkeyCluster])
def test_a_cluster_serves_its_other_keys_while_a_primary_is_down_and_then_all(kind, fail):
    # No failover until the test asks for one, so that it can look at the time in between.
    settings = ["--cluster-require-full-coverage", "no", "--cluster-replica-no-failover", "yes"]
    with topologies.cluster(*settings, spare=True) as (first, second, _, spare):
        client = kind("127.0.0.1", second.port)
        store, names = RedisStore(client), [f"idem:{number}" for number in range(30)]
        lost = [name for name in names if client.get_node_from_key(name).port == first.port]
        for name in names:
            assert store.insert(name, CLAIM, 600) is None
        wait_until(lambda: admin(spare).dbsize() == len(lost) > 2, "the replica to have the claims")
        fail(first)
        for name in lost[:2]:
            with timeouts_met() as met:
                assert not succeeds(store.insert, name, RIVAL, 60)
            assert met in ([], [1.0])
        with timeouts_met() as met:
            assert all(held(store, name) == CLAIM for name in names if name not in lost)
        assert met == []

        admin(spare).execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: all(succeeds(store.read, name) for name in lost), "the failover")
        assert all(store.replace(name, CLAIM, ANSWER, 600) for name in names)
        wait_until(lambda: succeeds(list, store.scan("idem:")), "every node to hear of the failover")
        assert {name: entry.value for name, entry in store.scan("idem:")} == dict.fromkeys(names, ANSWER)
