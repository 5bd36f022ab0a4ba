import math
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import redis
import redis.asyncio
import valkey

from flask_idem.stores import RedisStore, StoreError, StoreFullError
from flask_idem.stores.redis.checks import judge
from tests.support import topologies
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer
from tests.support.topologies import admin

from .values import ANSWER, CLAIM, RIVAL, finish_soon, held, small_and_large

CLIENTS = {
    "url": lambda port: f"redis://127.0.0.1:{port}",
    "redis-py": lambda port: redis.Redis("127.0.0.1", port, socket_timeout=None),
    "valkey-py": lambda port: valkey.Valkey("127.0.0.1", port, socket_timeout=None),
}
any_client = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)


@pytest.fixture
def server(start_server):
    return start_server(RedisServer())


def as_user(server, *rules):
    admin(server).execute_command("ACL", "SETUSER", "app", "on", ">secret", "~idem:*", "+@all", *rules)
    return RedisStore(server.url.replace("//", "//app:secret@"))


def test_a_first_request_takes_two_round_trips_when_it_waits_for_both(server):
    with Proxy(server.port) as proxy:
        store = RedisStore(proxy.reroute(server.url))
        store.insert("warm", CLAIM, 60)
        proxy.round_trips = 0
        assert store.insert("a", CLAIM, 60) is None
        assert store.replace("a", CLAIM, ANSWER, 60)
        assert proxy.round_trips == 2


def test_flushed_scripts_cost_nothing(server):
    store = RedisStore(server.url)
    store.insert("a", CLAIM, 60)
    admin(server).script_flush()
    assert store.replace("a", CLAIM, ANSWER, 60)


@any_client
@small_and_large
def test_a_full_server_refuses_new_keys_alone(server, client, answer):
    store = RedisStore(client(server.port))
    for name in "abc":
        store.insert(name, CLAIM, 60)
    admin(server).config_set("maxmemory", 1)
    connections = admin(server).info()["total_connections_received"]
    with pytest.raises(StoreFullError):
        store.insert("new", CLAIM, 60)
    assert store.replace("a", CLAIM, answer, 60)
    told = finish_soon(store, "b", answer)
    assert store.delete("c", CLAIM)
    assert told == [True] or (told == [False] and store.replace("b", CLAIM, answer, 60))
    assert held(store, "a") == held(store, "b") == answer
    assert admin(server).info()["total_connections_received"] == connections + 1, "only the test's own is new"


@any_client
def test_a_frozen_server_is_waited_for_once_whoever_made_the_client(server, client, monkeypatch):
    store, connect, opened = RedisStore(client(server.port), timeout=0.2), socket.socket.connect, []
    monkeypatch.setattr(
        socket.socket, "connect", lambda sock, to: opened.append(sock.gettimeout()) or connect(sock, to)
    )
    server.freeze()
    with pytest.raises((redis.TimeoutError, valkey.TimeoutError)):
        store.insert("a", CLAIM, 60)
    assert opened == [0.2]


def test_the_apps_client_is_left_as_it_was_and_may_be_set_up_late(server):
    class Extension:
        def __getattr__(self, name):
            return getattr(client, name)

    client = None
    store = RedisStore(Extension())
    client = redis.Redis("127.0.0.1", server.port, db=2, socket_timeout=30, decode_responses=True)
    settings = dict(client.connection_pool.connection_kwargs)
    store.insert("a", CLAIM, 60)
    store.close()
    assert (client.get("a"), client.connection_pool.connection_kwargs) == (CLAIM.decode(), settings)


def test_an_asyncio_client_is_refused():
    with pytest.raises(TypeError, match="asyncio"):
        RedisStore(redis.asyncio.Redis(host="127.0.0.1", port=1))


def test_a_large_value_stays_out_of_lua_and_leaves_nothing_behind(server):
    store, control, large = as_user(server), admin(server), ANSWER + bytes(200_000)
    control.config_set("slowlog-log-slower-than", 0)
    for name in ("idem:a", "idem:b"):
        store.insert(name, CLAIM, 60)
    told = [finish_soon(store, name, large) for name in ("idem:a", "idem:a", "idem:absent")]
    assert store.replace("idem:b", CLAIM, large, 60)
    assert told == [[True], [False], [False]]
    assert sorted(control.keys()) == ["idem:a", "idem:b"]
    logged = [entry[3] for entry in control.execute_command("SLOWLOG", "GET", 128)]
    assert {command[0] for command in logged if any("1998" in part and "more bytes" in part for part in command)} == {
        "SET"
    }


def test_a_large_value_is_kept_for_a_user_who_may_not_rename(server):
    store, large = as_user(server, "-rename"), ANSWER + bytes(200_000)
    store.insert("idem:a", CLAIM, 60)
    assert store.replace("idem:a", CLAIM, large, 60)
    assert (held(store, "idem:a"), admin(server).keys()) == (large, ["idem:a"])


def test_listing_unfinished_keys_fetches_no_response(server):
    store = RedisStore(server.url)
    for state in ("done", "unknown"):
        fields = ["key", "POST", "/", b"", [], 0.0, state, 1, math.inf, 201, bytes(10**6 * (state == "done"))]
        store.insert(f"idem:{state}", CLAIM + b"\x01" + msgspec.msgpack.encode(fields), 60)
    assert [name for name, _ in store.scan_unfinished("idem:")] == ["idem:unknown"]
    assert admin(server).info()["total_net_output_bytes"] < 50_000


@pytest.mark.parametrize("path", ["done", "/" * 5000], ids=["done", "long"])
@pytest.mark.parametrize("later_fields", [1, 12])
def test_only_its_state_says_that_a_record_is_done(server, path, later_fields):
    store = RedisStore(server.url)
    for state in ("running", "unknown", "released", "done"):
        fields = ["done", "POST", path, b"\xa4done", [b"proof"], 0.0, state, 1, math.inf, 201, *["done"] * later_fields]
        store.insert(state, CLAIM + b"\x02" + msgspec.msgpack.encode(fields), 60)
    assert dict(store.scan_unfinished("")).keys() == {"running", "unknown", "released"}


@pytest.mark.parametrize("rule", ["-eval", "-@scripting", "-getrange"])
def test_a_user_who_could_not_record_a_response_claims_nothing(server, rule):
    with pytest.raises(StoreError, match="may run EVAL"):
        as_user(server, rule).insert("idem:a", CLAIM, 60)
    assert admin(server).keys() == []


def test_claims_stop_once_a_write_shows_that_scripts_were_taken_away(server):
    store = as_user(server)
    store.insert("idem:a", CLAIM, 60)
    as_user(server, "-eval")
    told = finish_soon(store, "idem:a")
    store.collect()
    assert told == [False]
    with pytest.raises(StoreError, match="may run EVAL"):
        store.insert("idem:b", CLAIM, 60)
    assert "may run EVAL" in store.check()[0].message


def test_the_commands_that_the_manual_lists_are_enough(server):
    store = as_user(server, "-@all", "+set", "+get", "+getrange", "+pttl", "+pexpire", "+rename", "+del", "+eval")
    large = ANSWER + bytes(200_000)
    assert store.insert("idem:a", CLAIM, 60) is None
    told = finish_soon(store, "idem:a", large)
    assert (held(store, "idem:a"), told) == (large, [True])
    assert store.delete("idem:a", ANSWER)
    assert not any(finding.is_problem for finding in store.check())


def test_the_commands_that_the_manual_lists_for_workflows_are_enough(server):
    store = as_user(server, "-@all", "+eval", "+zadd", "+zrem", "+zscore", "+zrange", "+time")
    store.schedule("idem:d:", "idem:a", -1)
    [appointment] = store.appointments("idem:d:", -60, 0)
    store.unschedule("idem:d:", "idem:a", appointment.token)
    assert store.appointments("idem:d:", -60, 0) == []


def test_check_only_notes_that_info_is_denied(server):
    [note] = as_user(server, "-@dangerous").check()
    assert "INFO" in note.message and not note.is_problem and not note.at_startup


def test_check_sees_eviction_where_config_is_blocked(start_server):
    evicting = ["--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru", "--rename-command", "CONFIG", ""]
    eviction, persistence = RedisStore(start_server(RedisServer(*evicting)).url).check()
    assert "volatile-lru" in eviction.message and eviction.at_startup
    assert "appendonly" in persistence.message and not persistence.at_startup


@pytest.mark.parametrize("info", [b"os:Amazon ElastiCache\r\naof_enabled:0", b"redis_mode:cluster"])
def test_check_passes_the_replies_of_elasticache_with_a_note(info):
    refusal = redis.ResponseError("Lua scripts without any input keys are not supported.")
    [note] = judge([refusal, info, []], knows_cluster=False)
    assert "replica" in note.message and not note.is_problem and not note.at_startup


@any_client
def test_check_passes_a_sound_server(start_server, client):
    server = start_server(RedisServer("--maxmemory", "64mb", "--appendonly", "yes"))
    assert RedisStore(client(server.port)).check() == []


@any_client
@pytest.mark.parametrize("replicas", [0, 1])
def test_connections_to_a_demoted_primary_are_dropped_and_a_replica_is_named(server, client, replicas):
    with topologies.replicated() as (primary, replica), Proxy(server.port) as address:
        store = RedisStore(client(address.port), wait_for_replicas=replicas, timeout=30)
        assert held(store, "a") is None
        admin(server).replicaof("127.0.0.1", primary.port)
        address.target_port = primary.port
        assert store.insert("a", CLAIM, 60) is None
        assert admin(primary).exists("a")

        store = RedisStore(client(replica.port))
        with pytest.raises(StoreError, match="replica"):
            store.insert("b", CLAIM, 60)
        assert ["replica" in finding.message for finding in store.check()] == [True]


@pytest.mark.parametrize("replicas", [0, 1])
def test_more_than_a_hundred_calls_can_be_under_way(replicas):
    with topologies.replicated() as (primary, _), ThreadPoolExecutor(120) as threads:
        store, control = RedisStore(primary.url, timeout=60, wait_for_replicas=replicas), admin(primary)
        control.client_pause(60_000, all=False)
        calls = [threads.submit(store.insert, str(number), CLAIM, 60) for number in range(120)]
        wait_until(lambda: control.info()["blocked_clients"] == 120 or any(call.done() for call in calls))
        control.client_unpause()
        assert [call.result() for call in calls] == [None] * 120


def test_a_unix_socket_works(start_server, open_store):
    server = start_server(RedisServer("--unixsocket", "socket"))
    assert open_store(f"unix://{server.folder / 'socket'}?db=3").insert("a", CLAIM, 60) is None
    assert list(admin(server).info("keyspace")) == ["db3"]


def test_check_looks_at_every_node_of_a_cluster(redis_cluster):
    store = RedisStore(redis.RedisCluster("127.0.0.1", redis_cluster[0].port))
    assert not any(finding.at_startup for finding in store.check())
    last = admin(redis_cluster[-1])
    last.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    try:
        assert sum("allkeys-lru" in finding.message for finding in store.check()) == 1
    finally:
        last.config_set("maxmemory", 0)


@any_client
def test_a_cluster_node_that_is_taken_for_a_whole_server_is_named(redis_cluster, client):
    store = RedisStore(client(redis_cluster[0].port))
    assert "RedisCluster(" in store.check()[0].message
    with pytest.raises(StoreError, match=r"RedisCluster\("):
        for number in range(30):
            store.insert(f"plain:{number}", CLAIM, 60)


@small_and_large
@pytest.mark.parametrize("kind", [redis.RedisCluster, valkey.ValkeyCluster])
def test_a_claim_follows_its_slot_to_another_node(redis_cluster, kind, answer):
    client = kind("127.0.0.1", redis_cluster[0].port)
    store, name = RedisStore(client), f"moving:{kind.__name__}:{len(answer)}"
    store.insert(name, RIVAL, 60)
    slot, port = client.keyslot(name), client.get_node_from_key(name).port
    source, target, _ = sorted(redis_cluster, key=lambda node: node.port != port)
    send = {node: admin(node).execute_command for node in redis_cluster}
    source_id, target_id = (send[node]("CLUSTER", "MYID") for node in (source, target))
    send[target]("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    send[source]("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    assert store.replace(name, RIVAL, answer, 60)
    for key in send[source]("CLUSTER", "GETKEYSINSLOT", slot, 1000):
        send[source]("MIGRATE", "127.0.0.1", target.port, key, 0, 5000)
    assert store.insert(name, RIVAL, 60) == answer
    assert store.replace(name, ANSWER, CLAIM + answer, 60)
    assert {each: entry.value for each, entry in store.scan(name)} == {name: CLAIM + answer}
    for node in sorted(redis_cluster, key=lambda node: node is not target):
        send[node]("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert store.replace(name, CLAIM, answer, 60)
    assert admin(target).strlen(name) == len(answer)


@pytest.mark.parametrize("kind", [redis.RedisCluster, valkey.ValkeyCluster])
def test_a_new_key_is_claimed_on_the_node_that_has_just_got_its_slot(redis_cluster, kind):
    client = kind("127.0.0.1", redis_cluster[0].port)
    store = RedisStore(client)
    # Only an empty slot can be moved like this, and other tests leave their keys in this cluster.
    names = (f"moved:{kind.__name__}:{number}" for number in range(1000))
    name = next(name for name in names if not client.cluster_countkeysinslot(client.keyslot(name)))
    assert store.insert(f"{{{name}}}", CLAIM, 60) is None
    assert store.delete(f"{{{name}}}", CLAIM)
    target = next(node for node in redis_cluster if node.port != client.get_node_from_key(name).port)
    target_id = admin(target).execute_command("CLUSTER", "MYID")
    admin(target).execute_command("CLUSTER", "BUMPEPOCH")
    for node in sorted(redis_cluster, key=lambda node: node is not target):
        admin(node).execute_command("CLUSTER", "SETSLOT", client.keyslot(name), "NODE", target_id)
    assert store.insert(name, CLAIM, 60) is None
    assert admin(target).strlen(name) == len(CLAIM)


def test_a_cluster_without_replicas_cannot_confirm_a_claim(redis_cluster):
    store = RedisStore(redis.RedisCluster("127.0.0.1", redis_cluster[0].port), wait_for_replicas=1, timeout=2)
    with pytest.raises(StoreError, match="0 of 1"):
        store.insert("idem:unconfirmed", CLAIM, 60)


def test_a_write_counts_only_once_the_replica_has_it():
    with topologies.replicated() as (primary, replica):
        store = RedisStore(primary.url, wait_for_replicas=1, timeout=2)
        store.insert("a", CLAIM, 60)
        assert admin(replica).exists("a")
        assert not store.defers and not store.replace_soon("a", CLAIM, ANSWER, 60, print)
        replica.freeze()
        calls = [(store.insert, "b", CLAIM, 60), (store.replace, "a", CLAIM, ANSWER + bytes(200_000), 60)]
        with ThreadPoolExecutor() as threads:
            claim, answer = [threads.submit(*call) for call in calls]
            wait_until(lambda: held(store, "b"))
            assert store.insert("b", RIVAL, 60) == CLAIM
        assert "0 of 1" in str(claim.exception()) and "0 of 1" in str(answer.exception())


def test_the_errors_of_a_full_primary_quote_no_response():
    with topologies.replicated() as (primary, _):
        admin(primary).config_set("maxmemory", 1)
        with pytest.raises(StoreFullError) as caught:
            RedisStore(primary.url, wait_for_replicas=1).insert("a", b"private", 60)
        assert "private" not in str(caught.value)
