import multiprocessing
import os
import resource
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from flask_idem.stores import SQLiteStore, StoreFullError
from tests.support.processes import wait_until

from .records import TOKEN, record

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_the_files_are_private_and_outlive_the_store(tmp_path):
    path = tmp_path / "new/keys"
    store = SQLiteStore(path, fsync=True)
    store.insert("a", TOKEN, 60)
    modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == {"keys": 0o600, "keys-wal": 0o600, "keys-shm": 0o600}
    store.close()
    assert SQLiteStore(path).read("a").value == TOKEN


def test_the_switch_to_wal_waits_for_another_writer(tmp_path):
    with closing(sqlite3.connect(tmp_path / "keys", isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        commit = threading.Timer(0.2, other.commit)
        commit.start()
        assert SQLiteStore(tmp_path / "keys", timeout=60).insert("a", TOKEN, 60) is None
        commit.join()


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_a_child_inherits_no_connection_even_from_a_busy_thread(tmp_path):
    store, done = SQLiteStore(tmp_path / "keys"), threading.Event()

    def keep_busy():
        while not done.is_set():
            store.insert(os.urandom(8).hex(), TOKEN, 60)

    def look():
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                assert not os.readlink(descriptor).startswith(str(store.path))
        assert store.insert(str(os.getpid()), TOKEN, 60) is None

    thread = threading.Thread(target=keep_busy)
    thread.start()
    children = [multiprocessing.get_context("fork").Process(target=look, daemon=True) for _ in range(10)]
    for child in children:
        done.wait(0.01)
        child.start()
    done.set()
    for each in thread, *children:
        each.join(60)
    assert [child.exitcode for child in children] == [0] * 10


def test_the_file_stops_growing(tmp_path):
    store, sizes = SQLiteStore(tmp_path / "keys"), []
    for batch in range(4):
        for number in range(200):
            store.insert(f"{batch}:{number}", TOKEN + bytes(2000), 0.001)
        wait_until(lambda last=f"{batch}:199": store.read(last) is None, "the records to expire")
        assert store.purge(500) == 200
        store.close()
        sizes.append(store.path.stat().st_size)
    assert sizes[-1] < sizes[0] * 1.1


def test_a_log_that_has_grown_is_emptied(tmp_path):
    store, log = SQLiteStore(tmp_path / "keys"), tmp_path / "keys-wal"
    store.insert("large", bytes(12 * 2**20), 60)
    assert log.stat().st_size > 12 * 2**20
    store.purge(1)
    assert log.stat().st_size == 0
    assert len(store.read("large").value) == 12 * 2**20


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("ending", ["clean", "killed"])
def test_restarted_on_a_full_disk_it_reads_old_keys_and_refuses_new_ones(tmp_path, ending):
    store = SQLiteStore(tmp_path / "keys", timeout=30)

    def before():
        store.insert("old", TOKEN, 600)
        if ending == "clean":
            store.close()

    def after():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))  # No file may grow.
        with ThreadPoolExecutor(4) as threads:
            assert {entry.value for entry in threads.map(store.read, ["old"] * 40)} == {TOKEN}
        assert store.read("new") is None
        with pytest.raises(StoreFullError):
            store.insert("new", TOKEN, 600)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert store.insert("new", TOKEN, 600) is None

    in_a_child(before)
    assert (tmp_path / "keys-wal").exists() == (ending == "killed")
    in_a_child(after)


def test_check_reports_a_disk_with_no_room(tmp_path, monkeypatch):
    store, usage = SQLiteStore(tmp_path / "keys"), shutil.disk_usage(tmp_path)
    assert store.check() == []
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=4096))
    [finding] = store.check()
    assert finding.is_problem
    assert "4 KiB left" in finding.message


def test_scan_unfinished_passes_over_done_records_and_other_values(tmp_path):
    store = SQLiteStore(tmp_path / "keys")
    for state in "running", "done", "unknown", "released":
        store.insert(f"idem:{state}", record(state, key="running"), 60)
    store.insert("idem:other", TOKEN + b"running", 60)
    store.insert("else:running", record(), 60)
    assert [name for name, _ in store.scan_unfinished("idem:")] == ["idem:released", "idem:running", "idem:unknown"]
