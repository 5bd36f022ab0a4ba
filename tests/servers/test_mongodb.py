"""MongoStore on a real mongod, which only conda-forge offers."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone
from uuid import uuid4

import pymongo
import pytest
from bson.raw_bson import RawBSONDocument
from pymongo.errors import OperationFailure, PyMongoError

from flask_idem import WorkflowPending
from flask_idem.stores import MongoStore, StoreFullError, ValueTooLargeError, Write
from flask_idem.testing.contract import StoreContract, _record
from tests.chaos.run import Plan, run
from tests.formats.test_format_1 import ORDER, call
from tests.formats.test_format_4 import golden_store
from tests.functions.market import KEY, Market
from tests.support.fixtures import needing_programs, running
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import MongoServer
from tests.web.helpers import fate

MINE, THEIRS = b"m" * 16, b"t" * 16
# Each of these would lose or garble a key, if the store took it over from the app's client.
CARELESS = {"w": 0, "readPreference": "secondary", "document_class": RawBSONDocument}


@pytest.fixture(scope="session")
def server():
    with running(MongoServer("--setParameter", "ttlMonitorSleepSecs=1")) as server:
        yield server


@pytest.fixture
def database(server):
    with server.client() as client:
        yield client[uuid4().hex]


@pytest.fixture
def url(server, database):
    return server.url.replace("/test", f"/{database.name}")


@pytest.fixture
def store(url):
    with closing(MongoStore(url, timeout=30)) as store:
        yield store


@contextmanager
def failing(database, commands, **how):
    """The server's own fail point."""
    data = {"failCommands": commands, **how}
    database.client.admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=data)
    try:
        yield
    finally:
        database.client.admin.command("configureFailPoint", "failCommand", mode="off")


@contextmanager
def profiled(database):
    """Afterwards, the list has the server's account of each statement."""
    statements = []
    database.command("profile", 2)
    yield statements
    database.command("profile", 0)
    statements += database.system.profile.find({"ns": f"{database.name}.idem_records"})
    database.system.profile.drop()


class Commands(pymongo.monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        pass

    failed = succeeded


class TestFromURL(StoreContract):
    pass


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_apps_own_client_serves_forked_workers(server, database):
    with server.client(**CARELESS) as client:
        store = MongoStore(client[database.name], timeout=30)
        StoreContract().test_forked_processes_get_their_own_replies(store, "forked")


def test_a_first_request_is_two_majority_writes_and_its_retry_is_replayed(server):
    commands = Commands()
    with server.client(event_listeners=[commands], **CARELESS) as client:
        market = Market(MongoStore(client, collection=uuid4().hex, timeout=30))
        market.view(lambda: (uuid4().hex, 201))
        market.post({**KEY, "Idempotency-Key": str(uuid4())})
        commands.sent.clear()
        first = market.post()
        assert first.status_code == 201
        assert [each["writeConcern"] for each in commands.sent] == [{"w": "majority"}] * 2
        assert market.post().text == first.text
        assert commands.sent[-1]["readConcern"] == {"level": "majority"}
        assert commands.sent[-1].get("$readPreference", {}).get("mode") != "secondary"


def test_a_golden_document_replays(store, database):
    expires = datetime.now(timezone.utc) + timedelta(minutes=10)
    for name, entry in golden_store("json").scan(""):
        database.idem_records.insert_one(
            {"_id": name, "token": entry.value[:16], "value": entry.value, "expires": expires}
        )
    assert [fate(call(store, key=key, **ORDER)) for key in "kjj"] == ["replayed", 201, "replayed"]


def test_a_workflow_is_listed_and_then_finished_by_a_resumer(url, patient_stores):
    market = Market(url)
    market.sale()
    market.down.add("pay_out")
    with pytest.raises(WorkflowPending):
        market.sell(7)
    assert "sale" in market.cli("list").output
    assert market.idem.resume() == []
    market.down.clear()
    assert market.resume() == ["done"]
    assert market.effects == ["charge", "pay_out", "mail"]
    assert "done" in market.cli("list").output
    assert (checked := market.cli("check")).exit_code == 0, checked.output


def test_an_expired_value_is_absent_without_the_ttl_index_and_removed_with_it(store, database):
    store.check()
    database.idem_records.drop_index("expires_1")
    for name in "ab":
        store.insert(name, MINE, 0.01)
    wait_until(lambda: store.read("b") is None, "the values to expire")
    assert list(store.scan("")) == []
    assert not store.replace("a", MINE, MINE, 600)
    assert not store.delete("a", MINE)
    assert database.idem_records.count_documents({}) == 2
    assert store.insert_pair(Write("a", THEIRS, 600), Write("b", THEIRS, 1)) == (None, None)
    assert store.check() == []
    wait_until(lambda: database.idem_records.distinct("_id") == ["a"], "the TTL monitor")


def test_check_gives_the_command_for_an_index_that_it_cannot_create(store, database):
    database.idem_records.create_index("expires")
    assert store.insert("a", MINE, 600) is None
    [finding] = store.check()
    assert 'createIndex({"expires": 1}, {"expireAfterSeconds": 0})' in finding.message
    with failing(database, ["listIndexes"], errorCode=13):
        assert [each.is_problem for each in store.check()] == [False]


def test_a_look_reads_only_what_is_due_or_unfinished(store, database):
    for number in range(30):
        store.insert(f"idem:{number}", _record("running" if number < 2 else "done"), 600)
        store.schedule("idem:d:", f"idem:{os.urandom(32).hex()}", -60 if number < 3 else 600)
    with profiled(database) as statements:
        assert len(store.appointments("idem:d:", -600, 0)) == 3
        assert len(list(store.scan_unfinished("idem:"))) == 2
        assert store.replace("idem:0", _record("running")[:16], _record("done"), 600)
        assert len(list(store.scan_unfinished("idem:"))) == 1
    assert max(max(each["keysExamined"], each["docsExamined"]) for each in statements) <= 4


def test_a_value_that_is_too_large_changes_nothing(store):
    largest = MINE.ljust(15 * 2**20)
    assert store.insert("a", largest, 600) is None
    with pytest.raises(ValueTooLargeError):
        store.replace("a", MINE, largest + b" ", 600)
    assert store.read("a").value == largest


def test_a_server_that_blocks_writes_refuses_new_keys_and_replays_old_ones(store, database):
    market = Market(store)
    market.view(lambda: (uuid4().hex, 201))
    first = market.post().text
    for code, name in (371, "UserWritesBlocked"), (14031, "OutOfDiskSpace"):
        with failing(database, ["update"], errorCode=code):
            with pytest.raises(StoreFullError, match=name):
                store.insert("a", MINE, 600)
            assert market.post().text == first
            assert market.post({**KEY, "Idempotency-Key": str(uuid4())}).status_code == 503


def test_a_write_that_failed_or_that_no_majority_confirmed_is_an_error(store, database):
    unconfirmed = {"code": 64, "errmsg": "waiting for replication timed out"}
    with failing(database, ["update"], writeConcernError=unconfirmed), pytest.raises(OperationFailure):
        store.insert("a", MINE, 600)
    database.command("collMod", "idem_records", validator={"absent": {"$exists": True}})
    with pytest.raises(OperationFailure, match="validation"):
        store.insert("b", MINE, 600)


def test_an_insert_whose_reply_was_lost_still_wins(server, url):
    with Proxy(server.port) as proxy, closing(MongoStore(proxy.reroute(url), timeout=30)) as store:
        store.check()
        proxy.drop_next_reply(b"upsert", cut=True)
        assert store.insert_pair(Write("a", MINE, 600), Write("b", MINE, 600)) == (None, None)
        assert store.insert("a", THEIRS, 600) == MINE


def test_a_silent_server_times_out_whatever_the_client_says(server, database):
    with Proxy(server.port) as proxy, pymongo.MongoClient(proxy.reroute(server.url)) as client:
        client.admin.command("ping")
        proxy.stall()
        with pytest.raises(PyMongoError) as caught:
            MongoStore(client, timeout=0.2).read("a")
        proxy.resume()
    assert caught.value.timeout


def test_the_deadline_of_the_apps_own_queries_does_not_count(store):
    with pymongo.timeout(1e-9):
        assert store.insert("a", MINE, 600) is None


def test_a_refused_login_does_not_show_its_password(url, patient_stores):
    # After a refusal, PyMongo waits for the next heartbeat.
    result = Market(url.replace("//", "//ann:hunter2@") + "&heartbeatFrequencyMS=500").cli("check")
    assert "Authentication failed" in result.output
    assert "hunter2" not in result.output


def test_an_asyncio_client_is_refused():
    with pytest.raises(TypeError, match="AsyncMongoClient"):
        MongoStore(pymongo.AsyncMongoClient("127.0.0.1", 1, connect=False))


def test_without_pymongo_the_error_names_the_extra():
    code = "import sys; sys.modules['pymongo'] = None; from flask_idem.stores import MongoStore"
    assert "Flask-Idem[mongodb]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_nothing_runs_twice_under_faults(tmp_path):
    with needing_programs():
        result = run(Plan("claim", "mongodb", requests=300, kills=4, outages=3), tmp_path)
    assert result.problems == []
    assert 0 < result.effects < result.answers["201"]
