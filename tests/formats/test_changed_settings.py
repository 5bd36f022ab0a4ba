"""What a change of settings does to the retry of an earlier request, and how ``previous=`` bridges it."""

from types import SimpleNamespace

import pytest

from flask_idem import idempotent
from flask_idem.stores import MemoryStore
from tests.integrations.apps import REPLAYED, make_app, post

from .fleet_apps import CHANGES
from .fleets import final_reply, new_key, race, runs_of, workers
from .fleets import post as post_to


def order(store, path="/orders", endpoint="create", base_url="http://shop.example", **options):
    app = make_app(store=store, **options)
    app.add_url_rule(path, endpoint, idempotent(lambda: {"id": 1}), methods=["POST"])
    answer = post(app, path, headers={"X-API-Key": "alice", "Ref": "other"}, base_url=base_url, json={"item": "tea"})
    return answer.json.get("reason") or ("replayed" if REPLAYED in answer.headers else "ran")


@pytest.mark.parametrize(
    ("before", "change", "outcome"),
    [
        ({}, {"prefix": "other"}, "ran"),
        ({}, {"namespace": 2}, "ran"),
        ({}, {"scope_by": ["caller"]}, "ran"),
        ({}, {"scope": lambda: "alice"}, "response_unavailable"),
        ({}, {"key": "Ref"}, "ran"),
        ({}, {"path": "/purchases"}, "ran"),
        ({}, {"base_url": "http://shop.example/v1"}, "ran"),
        ({}, {"endpoint": "renamed"}, "replayed"),
        ({"scope": lambda: "alice"}, {"secret": "new"}, "replayed"),
        ({}, {"secret": "new"}, "replayed"),
        ({"namespace": 1}, {"secret": "new", "encryption_keys": "A" * 43 + "="}, "replayed"),
        ({}, {"fingerprint": False}, "key_reused"),
        ({}, {"base_url": "http://other.example"}, "key_reused"),
    ],
)
def test_a_retry_after_a_deploy(before, change, outcome):
    store = MemoryStore()
    assert [order(store, **before), order(store, **before, **change)] == ["ran", outcome]


@pytest.fixture(scope="module")
def fleet(redis_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    before, during, after = (
        workers("in_a_deploy", redis_server.url, folder, at) for at in ("before", "during", "after")
    )
    with before, during, after:
        yield SimpleNamespace(before=before, during=during, after=after, folder=folder)


def assert_that_each_runs_once(fleet, servers, path, keys):
    for key, replies in race(servers, path, keys, balanced=True).items():
        [run] = runs_of(fleet.folder, key)
        assert [reply.body for reply in replies] == [run] * len(replies)


@pytest.mark.parametrize("setting", CHANGES)
def test_a_rolling_deploy_with_previous_runs_nothing_twice(fleet, setting):
    def new_keys(count):
        return [new_key() for _ in range(count)]

    def answered_by(server):
        return [final_reply(server, path, key).body["key"] for key in new_keys(3)]

    path = f"/{setting}/orders"
    earlier, later = answered_by(fleet.before), answered_by(fleet.during)
    assert_that_each_runs_once(fleet, [fleet.before, fleet.during], path, earlier + later + new_keys(20))
    # The second deploy comes a ttl later, when no key is left that has only its old name.
    later += answered_by(fleet.after)
    assert_that_each_runs_once(fleet, [fleet.during, fleet.after], path, later + new_keys(20))


@pytest.mark.parametrize("setting", CHANGES)
def test_a_worker_with_the_old_settings_sends_a_newer_key_on_to_another_worker(fleet, setting):
    path = f"/{setting}/orders"
    key = new_key()
    first = final_reply(fleet.during, path, key)
    assert final_reply(fleet.during, path, key) == (201, first.body, True)
    refusal = post_to(fleet.before, path, key)
    assert (refusal.status, refusal.body["reason"]) == (409, "in_progress")
    assert runs_of(fleet.folder, key) == [first.body]


@pytest.mark.parametrize("setting", [setting for setting in CHANGES if setting != "scope"])
def test_the_same_deploy_without_previous_runs_twice(fleet, setting):
    key = new_key()
    for server in (fleet.after, fleet.before):
        final_reply(server, f"/{setting}/orders", key)
    assert [run["worker"] for run in runs_of(fleet.folder, key)] == ["after", "before"]
