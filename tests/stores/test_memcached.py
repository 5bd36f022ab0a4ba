import math
import socket

import pytest
from pymemcache.client import base

from flask_idem.stores import MemcachedStore, StoreError, StoreFullError
from tests.support.servers import MemcachedServer

from .values import ANSWER, CLAIM, RIVAL, finish_soon, held


@pytest.fixture
def store(new_store_url, open_store):
    return open_store(new_store_url("memcached"))


@pytest.fixture
def other(store, open_store, memcached_server):
    """The same server, as another worker has it."""
    return open_store(memcached_server.url)


def before_next(monkeypatch, method, happen):
    """Let something happen just before a client's next call of this method."""
    original = getattr(base.Client, method)

    def call(client, *args, **options):
        monkeypatch.setattr(base.Client, method, original)
        happen(client)
        return original(client, *args, **options)

    monkeypatch.setattr(base.Client, method, call)


def test_check_names_each_setting_that_breaks_a_promise(start_server, open_store):
    bad, good = start_server(MemcachedServer("-C")), start_server(MemcachedServer("-M", "-I", "2m"))
    restart, *findings = open_store(f"{bad.url},127.0.0.1:{good.port}").check()
    assert "restart" in restart.message
    assert all(f":{bad.port} " in finding.message and finding.is_problem for finding in findings)
    assert [(finding.message.rpartition("Start it ")[2], finding.at_startup) for finding in findings] == [
        ("with -M.", True),
        ("without -C.", True),
        ("with -I 2m.", False),
    ]


def test_check_only_notes_settings_that_it_cannot_see(store, monkeypatch):
    stats = base.Client.stats
    monkeypatch.setattr(base.Client, "stats", lambda client, _: stats(client, "unheard-of"))
    _, note = store.check()
    assert "-M" in note.message and not note.is_problem


def test_without_cas_nothing_is_claimed(start_server, open_store):
    store = open_store(start_server(MemcachedServer("-C")).url)
    with pytest.raises(StoreError, match="without -C"):
        store.insert("a", CLAIM, 60)
    assert held(store, "a") is None


@pytest.mark.parametrize("ttl", [30 * 86400 - 1, 30 * 86400, 30 * 86400 + 0.5])
def test_a_ttl_around_thirty_days_is_not_taken_for_a_date(store, ttl):
    store.insert("a", CLAIM, ttl)
    assert store.read("a").time_left == pytest.approx(ttl, abs=60)


def test_a_ttl_past_2038_does_not_cut_the_lease_short(store):
    store.insert("a", CLAIM, 100 * 365 * 86400)
    assert store.read("a").time_left == math.inf


def test_a_read_that_was_interrupted_leaves_no_reply_for_the_next_call(store, monkeypatch):
    def interrupt(*args):
        raise SystemExit

    store.insert("taken", CLAIM, 60)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(base, "_recv", interrupt)
        store.insert("free", CLAIM, 60)
    assert store.insert("taken", RIVAL, 60) == CLAIM


def test_a_key_that_vanishes_between_add_and_gets_is_claimed_afresh(store, other, monkeypatch):
    other.insert("a", RIVAL, 60)

    def release(client):
        client.version()  # Once it answers, the add has been refused.
        assert other.delete("a", RIVAL)

    before_next(monkeypatch, "gets_many", release)
    assert store.insert("a", CLAIM, 60) is None
    assert held(other, "a") == CLAIM


@pytest.mark.parametrize("ending", ["replace", "delete"])
@pytest.mark.parametrize("meanwhile", [CLAIM + b"renewed", RIVAL], ids=["renewal", "successor"])
@pytest.mark.parametrize("claimed", ["here", "elsewhere"])
def test_an_ending_survives_a_renewal_and_spares_a_successor(store, other, monkeypatch, ending, meanwhile, claimed):
    def write(client):
        assert other.replace("a", CLAIM, meanwhile, 60)

    (store if claimed == "here" else other).insert("a", CLAIM, 60)
    before_next(monkeypatch, "cas" if ending == "replace" else "raw_command", write)
    landed = store.replace("a", CLAIM, ANSWER, 60) if ending == "replace" else store.delete("a", CLAIM)
    expected = (False, RIVAL) if meanwhile == RIVAL else (True, ANSWER if ending == "replace" else None)
    assert (landed, held(store, "a")) == expected


def test_a_full_server_refuses_a_claim_aloud_and_a_silent_write_is_found_out(start_server, open_store):
    store = open_store(start_server(MemcachedServer("-M", "-m", "2", "-f", "4")).url)
    store.insert("a", CLAIM, 60)
    with pytest.raises(StoreFullError):
        for number in range(10_000):
            store.insert(str(number), CLAIM + bytes(6000), 60)
    told = finish_soon(store, "a", ANSWER + bytes(6000))
    assert store.insert("a", RIVAL, 60) == CLAIM
    assert told == [False]


def test_an_error_about_an_owed_write_is_not_taken_for_the_next_calls(store, monkeypatch):
    def provoke_an_error(client):
        client.sock.sendall(b"add huge 0 60 2000000\r\n" + bytes(2_000_000) + b"\r\n")

    store.insert("a", CLAIM, 60)
    before_next(monkeypatch, "cas", provoke_an_error)
    told = finish_soon(store, "a")
    assert store.insert("b", CLAIM, 60) is None
    assert told == [False]


def test_small_writes_are_not_delayed(store):
    assert store._pools[0].run(lambda line: line._socket._raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))


def test_a_claim_after_a_deferred_write_is_added_once(start_server, open_store):
    server = start_server(MemcachedServer())
    store = open_store(server.url)
    store.insert("first", CLAIM, 60)
    finish_soon(store, "first")
    store.insert("second", CLAIM, 60)
    assert base.Client(("127.0.0.1", server.port)).stats()[b"cmd_set"] == 3


def test_each_address_of_a_name_is_tried(memcached_server, monkeypatch):
    def resolve(host, *args):
        hosts = ["::1", "127.0.0.1"] if host == "localhost" else [host]
        return [address for each in hosts for address in getaddrinfo(each, *args)]

    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert held(MemcachedStore(f"localhost:{memcached_server.port}"), "absent") is None


def test_a_unix_socket_works(start_server, open_store):
    class OnASocket(MemcachedServer):
        def _command(self):
            return [super()._command()[0], "-s", "socket"]

        def _answers(self):
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(self.folder / "socket")) == 0

    store = open_store(f"memcached://{start_server(OnASocket()).folder}/socket")
    assert [store.insert("a", value, 60) for value in (CLAIM, RIVAL)] == [None, CLAIM]


def test_the_keys_of_a_node_that_is_down_are_refused_and_never_move(start_server):
    servers = [start_server(MemcachedServer("-M")) for _ in range(3)]
    addresses = [f"127.0.0.1:{server.port}" for server in servers]
    store, reordered = MemcachedStore(addresses), MemcachedStore(addresses[::-1])
    names = [f"idem:{number}" for number in range(30)]
    for name in names:
        store.insert(name, CLAIM, 60)
    on_first = {name for name in names if MemcachedStore(addresses[0]).read(name)}
    assert 0 < len(on_first) < len(names)
    servers[0].stop()
    for name in names * 3:
        if name in on_first:
            with pytest.raises(ConnectionError):
                reordered.insert(name, RIVAL, 60)
        else:
            assert reordered.insert(name, RIVAL, 60) == CLAIM
