"""The tests that every store must pass."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from typing import TypeVar

import msgspec
import pytest

from ..stores.base import Finding, Store, ValueTooLargeError, Write
from ..stores.summary import FORMATS, TOKEN_BYTES

T = TypeVar("T")

_RIVALS = 8
_HOUR = 3600
# They differ in the last byte and in letter case alone, and are neither text nor C strings.
_MINE, _THEIRS = (b"\x00\xff%".ljust(TOKEN_BYTES - 1) + last for last in (b"a", b"A"))


class StoreContract:
    """A store's tests: ``class TestMine(StoreContract)``, with a ``store`` fixture. It need not be empty."""

    @pytest.fixture
    def name(self) -> str:
        return f"contract:{os.urandom(16).hex()}"

    def test_an_unknown_name_is_absent(self, store: Store, name: str) -> None:
        assert not store.replace(name, _MINE, _MINE, _HOUR)
        assert not store.delete(name, _MINE)
        assert store.read(name) is None

    def test_the_first_insert_wins(self, store: Store, name: str) -> None:
        assert store.insert(name, _MINE + b"first", _HOUR) is None
        assert store.insert(name, _THEIRS, _HOUR) == _MINE + b"first"
        assert store.insert(name, _MINE + b"second", _HOUR) == _MINE + b"first"

    def test_letter_case_tells_names_apart(self, store: Store, name: str) -> None:
        assert store.insert(f"{name}a", _MINE, _HOUR) is None
        assert store.insert(f"{name}A", _THEIRS, _HOUR) is None

    def test_a_pair_is_two_inserts(self, store: Store, name: str) -> None:
        first, second, third = (f"{name}{number}" for number in range(3))
        assert store.insert_pair(Write(first, _MINE, _HOUR), Write(second, _MINE + b"2", 600)) == (None, None)
        assert getattr(store.read(second), "time_left", None) == pytest.approx(600, abs=60)
        assert store.insert_pair(Write(third, _THEIRS, _HOUR), Write(second, _THEIRS, _HOUR)) == (None, _MINE + b"2")
        assert store.insert_pair(Write(first, _THEIRS, _HOUR), Write(second, _THEIRS, _HOUR))[0] == _MINE
        assert [_value(store, each) for each in (first, second, third)] == [_MINE, _MINE + b"2", _THEIRS]

    def test_an_insert_can_read_another_name(self, store: Store, name: str) -> None:
        assert store.insert_and_read(Write(name, _MINE, _HOUR), f"{name}2") == (None, None)
        assert store.insert_and_read(Write(f"{name}2", _THEIRS, _HOUR), name) == (None, _MINE)
        assert store.insert_and_read(Write(name, _THEIRS, _HOUR), f"{name}2")[0] == _MINE

    def test_only_the_owner_replaces(self, store: Store, name: str) -> None:
        store.insert(name, _MINE + _THEIRS, _HOUR)
        assert not store.replace(name, _THEIRS, _THEIRS, _HOUR)
        assert _value(store, name) == _MINE + _THEIRS
        assert store.replace(name, _MINE, _MINE + _THEIRS, _HOUR), "writing the same value again counts"
        assert store.replace(name, _MINE, _THEIRS, _HOUR)
        assert not store.replace(name, _MINE, _MINE, _HOUR)
        assert _value(store, name) == _THEIRS

    def test_only_the_owner_deletes(self, store: Store, name: str) -> None:
        store.insert(name, _MINE + _THEIRS, _HOUR)
        assert not store.delete(name, _THEIRS)
        assert _value(store, name) == _MINE + _THEIRS
        assert store.delete(name, _MINE)
        assert store.insert(name, _THEIRS, _HOUR) is None

    @pytest.mark.parametrize("size", [0, 5000, 900_000])
    @pytest.mark.parametrize("token", [_MINE, _THEIRS], ids=["owner", "stranger"])
    @pytest.mark.parametrize("reader", ["collect", "close"])
    def test_a_deferred_write_is_fenced_and_told_once(
        self, store: Store, name: str, size: int, token: bytes, reader: str
    ) -> None:
        told: list[bool] = []
        value, is_owner = os.urandom(TOKEN_BYTES + size), token == _MINE
        store.insert(name, _MINE, _HOUR)
        if store.replace_soon(name, token, value, 600, told.append):
            assert store.defers
            getattr(store, reader)()
            assert told == [is_owner] or (reader, told) == ("close", [False])
        else:
            told.append(store.replace(name, token, value, 600))
        store.collect()
        assert len(told) == 1
        if told[0] or not is_owner:
            assert _value(store, name) == (value if is_owner else _MINE)
            assert getattr(store.read(name), "time_left", None) == pytest.approx(600 if is_owner else _HOUR, abs=60)

    def test_deferred_replies_reach_their_own_writers(self, store: Store, name: str) -> None:
        def work(token: bytes) -> list[list[bool]]:
            told: list[list[bool]] = [[] for _ in range(30)]
            for number, own in enumerate(told):
                write = (f"{name}:{token[0]}:{number}", token if number % 3 else _THEIRS, _MINE, _HOUR)
                assert store.insert(write[0], token, _HOUR) is None
                if not store.replace_soon(*write, own.append):
                    own.append(store.replace(*write))
                if number % 7 == 0:
                    store.collect()
            return told

        told = _race(work)
        store.collect()
        assert told == [[[number % 3 > 0] for number in range(30)]] * _RIVALS

    @pytest.mark.parametrize("size", [0, 256, 900_000])
    def test_any_bytes_come_back(self, store: Store, name: str, size: int) -> None:
        value = _MINE + b"\r\nEND\r\n'\\" + os.urandom(size) + b"\x00 "
        assert store.insert(name, value, _HOUR) is None
        assert store.insert(name, _THEIRS, _HOUR) == value
        assert store.replace(name, _MINE, value[::-1], _HOUR)
        assert _value(store, name) == value[::-1]

    def test_a_huge_value_is_kept_whole_or_refused(self, store: Store, name: str) -> None:
        kept, huge = _MINE, _MINE + bytes(9 * 2**20)
        store.insert(name, kept, _HOUR)
        with suppress(ValueTooLargeError):
            assert store.replace(name, _MINE, huge, _HOUR)
            kept = huge
        assert _value(store, name) == kept
        assert store.delete(name, _MINE)

    @pytest.mark.parametrize("ttl", [600.5, 24 * _HOUR, 400 * 24 * _HOUR])
    def test_time_left_follows_the_last_successful_write(self, store: Store, name: str, ttl: float) -> None:
        store.insert(name, _MINE, ttl)
        store.insert(name, _THEIRS, ttl * 3)
        store.replace(name, _THEIRS, _THEIRS, ttl * 3)
        assert getattr(store.read(name), "time_left", None) == pytest.approx(ttl, abs=60)
        store.replace(name, _MINE, _MINE, ttl / 2)
        assert getattr(store.read(name), "time_left", None) == pytest.approx(ttl / 2, abs=60)

    def test_time_left_is_never_rounded_down(self, store: Store, name: str) -> None:
        expires = time.monotonic() + 600.9
        store.insert(name, _MINE, 600.9)
        entry = store.read(name)
        assert entry is not None
        assert entry.time_left > expires - time.monotonic() - 0.05, "a live lease would look lapsed"

    def test_an_expired_value_is_absent(self, store: Store, name: str) -> None:
        store.insert(name, _MINE, 0.05)
        _wait_for_expiry(store, name)
        assert not store.replace(name, _MINE, _MINE, _HOUR)
        assert not store.delete(name, _MINE)
        assert _race(lambda token: store.insert(name, token, _HOUR)).count(None) == 1

    def test_one_thread_wins_an_insert(self, store: Store, name: str) -> None:
        for number in range(20):
            replies = _race(partial(store.insert, f"{name}{number}", ttl=_HOUR))
            assert replies.count(None) == 1
            assert replies.count(_value(store, f"{name}{number}")) == _RIVALS - 1

    def test_one_thread_wins_a_replace_or_delete(self, store: Store, name: str) -> None:
        def take(token: bytes) -> bool:
            return store.replace(name, _MINE, token, _HOUR) if token[0] % 2 else store.delete(name, _MINE)

        for _ in range(20):
            assert store.insert(name, _MINE, _HOUR) is None
            assert _race(take).count(True) == 1
            if winner := _value(store, name):
                store.delete(name, winner)

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_forked_processes_get_their_own_replies(self, store: Store, name: str) -> None:
        def work() -> None:
            store.collect()
            for number in range(50):
                own, token = f"{name}:{os.getpid()}:{number}", os.urandom(TOKEN_BYTES)
                assert store.insert(own, token, _HOUR) is None
                assert store.insert(own, _THEIRS, _HOUR) == token
                assert _value(store, name) == _MINE
            store.close()
            assert told_in == [parent] * deferred if os.getpid() == parent else os.getpid() not in told_in

        parent, told_in = os.getpid(), list[int]()
        store.insert(name, _MINE, _HOUR)  # Opens a connection for the children to inherit, with a reply on its way.
        deferred = store.replace_soon(name, _MINE, _MINE, _HOUR, lambda landed: told_in.append(os.getpid()))
        children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(3)]
        for child in children:
            child.start()
        work()
        for child in children:
            child.join(60)
        assert [child.exitcode for child in children] == [0, 0, 0]
        assert _value(store, name) == _MINE

    def test_scan_gives_the_live_names_under_a_prefix(self, store: Store, name: str) -> None:
        try:
            list(store.scan(name))
        except NotImplementedError:
            pytest.skip("scan is optional")
        prefix = f"{name}:[_%*]"
        live = {f"{prefix}{number}": _MINE + bytes([number]) for number in range(210)}
        for each, value in {**live, f"{name}:_": _MINE, f"{name}:[abc]": _MINE}.items():
            store.insert(each, value, _HOUR)
        store.insert(f"{prefix}expired", _MINE, 0.05)
        _wait_for_expiry(store, f"{prefix}expired")
        assert {each: entry.value for each, entry in store.scan(prefix)} == live

    def test_scan_unfinished_gives_the_records_that_are_not_done(self, store: Store, name: str) -> None:
        try:
            list(store.scan_unfinished(name))
        except NotImplementedError:
            pytest.skip("scan is optional")
        unfinished = {}
        store.insert(f"{name}:beside", _MINE + b"\xff", _HOUR)
        for number, (state, path, later_fields) in enumerate(
            product(["running", "unknown", "released", "done"], ["done", "/" * 5000], [1, 12])
        ):
            fields = ["done", "POST", path, b"\xa4done", [b"proof"], 0.0, state, 1, 0.0, 201, *["done"] * later_fields]
            value = _MINE + FORMATS[-1] + msgspec.msgpack.encode(fields)
            store.insert(f"{name}:{number}", value, _HOUR)
            if state != "done":
                unfinished[f"{name}:{number}"] = value
        assert {each: entry.value for each, entry in store.scan_unfinished(name)} == unfinished

    def test_purge_removes_what_has_expired_in_batches(self, store: Store, name: str) -> None:
        store.insert(name, _MINE, _HOUR)
        if not store.expires_records:
            for number in range(5):
                store.insert(f"{name}{number}", _MINE, 0.05)
            _wait_for_expiry(store, f"{name}4")
            assert [store.purge(2), store.purge(2)] == [2, 2]
        while store.purge(500):
            pass
        assert _value(store, name) == _MINE

    def test_it_works_after_check_and_close(self, store: Store, name: str) -> None:
        store.insert(name, _MINE, _HOUR)
        assert all(isinstance(finding, Finding) for finding in store.check())
        store.close()
        assert _value(store, name) == _MINE


def _value(store: Store, name: str) -> bytes | None:
    entry = store.read(name)
    return None if entry is None else entry.value


def _race(attempt: Callable[[bytes], T]) -> list[T]:
    start = threading.Barrier(_RIVALS)

    def run(number: int) -> T:
        start.wait()
        return attempt(bytes([number]) * TOKEN_BYTES)

    with ThreadPoolExecutor(_RIVALS) as threads:
        return list(threads.map(run, range(_RIVALS)))


def _wait_for_expiry(store: Store, name: str) -> None:
    deadline = time.monotonic() + 30
    while store.read(name) is not None:
        assert time.monotonic() < deadline, "the value never expired"
        time.sleep(0.02)
