"""The tests that every store must pass."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import pytest

from ..stores.base import Finding, Store, ValueTooLargeError, Write, can_list
from ..stores.summary import PLAIN_FORMAT, TOKEN_BYTES, State, Summary

T = TypeVar("T")

_RIVALS = 8
_HOUR = 3600
_YEAR = 366 * 24 * _HOUR
_TOLD_OF_MANY = [[False], [True], [True]] * 10
# They differ in the last byte and in letter case alone, and are neither text nor C strings.
_MINE, _THEIRS = (b"\x00\xff%".ljust(TOKEN_BYTES - 1) + last for last in (b"a", b"A"))


class StoreContract:
    """A store's tests: ``class TestMine(StoreContract)``, with a ``store`` fixture. It need not be empty."""

    @pytest.fixture
    def name(self) -> str:
        return f"contract:{os.urandom(16).hex()}"

    def test_a_pair_is_two_inserts(self, store: Store, name: str) -> None:
        mine = Write(f"{name}a", _MINE, 600)
        # Letter case tells names apart.
        assert store.insert_pair(Write(f"{name}A", _THEIRS, _HOUR), mine) == (None, None)
        theirs = mine._replace(value=_THEIRS)
        assert store.insert_pair(Write(name, _THEIRS, _HOUR), theirs) == (None, _MINE)
        assert store.insert_pair(theirs, Write(name, _MINE, _HOUR))[0] == _MINE
        _assert_holds(store, mine.name, _MINE, 600)
        _assert_holds(store, name, _THEIRS)

    @pytest.mark.parametrize("size", [0, 256, 900_000])
    def test_only_the_owner_changes_a_value(self, store: Store, name: str, size: int) -> None:
        value = _MINE + b"\r\nEND\r\n'\\" + os.urandom(size) + _THEIRS + b"\x00 "
        assert store.insert(name, value, _HOUR) is None
        assert store.insert(name, _MINE, 600) == value
        assert not store.replace(name, _THEIRS, _THEIRS, 600)
        assert not store.delete(name, _THEIRS)
        _assert_holds(store, name, value)
        assert store.replace(name, _MINE, value, _HOUR), "writing the same value again counts"
        told: list[bool] = []
        for token in _THEIRS, _MINE:
            _replace_soon(store, name, token, _THEIRS + value, told)
            store.collect()
        assert told == [False, True]
        _assert_holds(store, name, _THEIRS + value, 600)
        assert store.delete(name, _THEIRS)
        assert store.read(name) is None

    def test_a_huge_value_is_kept_whole_or_refused(self, store: Store, name: str) -> None:
        kept = _MINE + bytes(9 * 2**20)
        store.insert(name, _MINE, _HOUR)
        try:
            store.replace(name, _MINE, kept, _HOUR)
        except ValueTooLargeError:
            kept = _MINE
        _assert_holds(store, name, kept)
        assert store.delete(name, _MINE)

    @pytest.mark.parametrize("ttl", [600.9, _YEAR])
    def test_time_left_is_never_rounded_down(self, store: Store, name: str, ttl: float) -> None:
        expires = time.monotonic() + ttl
        store.insert(name, _MINE, _HOUR)
        assert store.replace(name, _MINE, _THEIRS, ttl)
        assert _assert_holds(store, name, _THEIRS, ttl) > expires - time.monotonic() - 0.05, (
            "a live lease would look lapsed"
        )

    def test_an_expired_value_is_absent(self, store: Store, name: str) -> None:
        _let_expire(store, name)
        assert not store.replace(name, _MINE, _MINE, _HOUR)
        assert not store.delete(name, _MINE)
        assert _race(lambda token: store.insert(name, token, _HOUR)).count(None) == 1

    def test_one_thread_wins_each_race(self, store: Store, name: str) -> None:
        def take(token: bytes) -> bool:
            return store.replace(name, winner, _MINE, _HOUR) if token[0] % 2 else store.delete(name, winner)

        for _ in range(20):
            replies = _race(lambda token: store.insert(name, token, _HOUR))
            winner = bytes([replies.index(None)]) * TOKEN_BYTES
            assert replies.count(winner) == _RIVALS - 1
            assert _race(take).count(True) == 1
            store.delete(name, _MINE)

    def test_threads_get_their_own_replies(self, store: Store, name: str) -> None:
        told = _race(lambda token: _write_many(store, f"{name}:{token[0]}"))
        store.collect()
        assert told == [_TOLD_OF_MANY] * _RIVALS

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_forked_processes_get_their_own_replies(self, store: Store, name: str) -> None:
        def work() -> None:
            told = _write_many(store, f"{name}:{os.getpid()}")
            store.collect()
            store.close()
            assert told == _TOLD_OF_MANY

        def work_in_child() -> None:
            parents.clear()
            work()
            assert not parents, "the child read its parent's reply"

        parents: list[bool] = []
        store.insert(name, _MINE, _HOUR)
        _replace_soon(store, name, _MINE, _THEIRS, parents)  # The children inherit a connection that is owed a reply.
        children = [multiprocessing.get_context("fork").Process(target=work_in_child, daemon=True) for _ in range(3)]
        for child in children:
            child.start()
        work()
        for child in children:
            child.join(60)
            assert child.exitcode == 0
        assert parents == [True]

    def test_scans_give_the_live_names_under_a_prefix(self, store: Store, name: str) -> None:
        try:
            list(store.scan(name))
        except NotImplementedError:
            pytest.skip("scan is optional")
        prefix = f"{name}:[_%*]"
        live = {f"{prefix}{number}": _MINE + bytes([number]) for number in range(210)}
        unfinished = {f"{prefix}running": _record("running")}
        live |= {f"{prefix}done": _record("done"), **unfinished}
        for each, value in {**live, f"{name}:_": _MINE, f"{name}:[abc]": _MINE}.items():
            store.insert(each, value, _HOUR)
        _let_expire(store, f"{prefix}expired")
        assert {each: entry.value for each, entry in store.scan(prefix)} == live
        assert {each: entry.value for each, entry in store.scan_unfinished(prefix)} == unfinished

    def test_appointments_come_in_the_order_in_which_they_are_due(self, store: Store, name: str) -> None:
        if not can_list(store):
            pytest.skip("scan is optional")
        agenda = f"{name}:d:"
        first, second, later = (f"{name}:{os.urandom(32).hex()}" for _ in range(3))
        replaced = store.schedule(agenda, first, _HOUR)
        store.schedule(f"{name}:s:", later, -_HOUR)
        for each, delay in (second, -60), (later, 12 * _YEAR), (first, -600):
            store.schedule(agenda, each, delay)
        store.unschedule(agenda, first, replaced)
        due = store.appointments(agenda, -_YEAR, 0)
        assert [(each.name, round(each.delay / 60)) for each in due] == [(first, -10), (second, -1)]
        assert [each.name for each in store.appointments(agenda, -_YEAR, _YEAR, 1)] == [first]
        assert [each.name for each in store.appointments(agenda, _YEAR, 13 * _YEAR)] == [later]
        list(store.scan(name))  # An agenda must not break the listing of the values around it.
        store.unschedule(agenda, first, due[0].token)
        store.unschedule(agenda, second)
        store.unschedule(agenda, later, store.schedule(agenda, later, 0))
        store.unschedule(f"{name}:s:", later)
        assert store.appointments(agenda, -_YEAR, 13 * _YEAR) == []

    def test_upkeep_spares_what_is_live(self, store: Store, name: str) -> None:
        store.insert(name, _MINE, _HOUR)
        if not store.expires_records:
            for number in range(3):
                store.insert(f"{name}{number}", _MINE, 0.05)
            _let_expire(store, f"{name}last")
            assert store.purge(2) == 2
        while store.purge(500):
            pass
        assert all(isinstance(finding, Finding) for finding in store.check())
        store.close()
        _assert_holds(store, name, _MINE)


def _assert_holds(store: Store, name: str, value: bytes, ttl: float = _HOUR) -> float:
    """Returns the time left."""
    entry = store.read(name)
    assert entry is not None
    assert entry.value == value
    assert abs(entry.time_left - ttl) < 60
    return entry.time_left


def _record(state: State) -> bytes:
    return _MINE + PLAIN_FORMAT + msgspec.msgpack.encode(Summary("done", "POST", "/", b"", (), 0, state))


def _replace_soon(store: Store, name: str, token: bytes, value: bytes, told: list[bool]) -> None:
    if store.replace_soon(name, token, value, 600, told.append):
        assert store.defers
    else:
        told.append(store.replace(name, token, value, 600))


def _write_many(store: Store, prefix: str) -> list[list[bool]]:
    """What the store tells of each write. Every third one is a stranger's."""
    told: list[list[bool]] = []
    for number in range(30):
        name = f"{prefix}:{number}"
        token = os.urandom(TOKEN_BYTES)
        assert store.insert(name, token, _HOUR) is None
        assert store.insert(name, _THEIRS, _HOUR) == token
        told.append([])
        _replace_soon(store, name, token if number % 3 else _THEIRS, _MINE, told[-1])
        if number % 7 == 0:
            store.collect()
    return told


def _race(attempt: Callable[[bytes], T]) -> list[T]:
    start = threading.Barrier(_RIVALS)

    def run(number: int) -> T:
        start.wait()
        return attempt(bytes([number]) * TOKEN_BYTES)

    with ThreadPoolExecutor(_RIVALS) as threads:
        return list(threads.map(run, range(_RIVALS)))


def _let_expire(store: Store, name: str) -> None:
    store.insert(name, _MINE, 0.05)
    deadline = time.monotonic() + 30
    while store.read(name) is not None:
        assert time.monotonic() < deadline, "the value never expired"
        time.sleep(0.02)
