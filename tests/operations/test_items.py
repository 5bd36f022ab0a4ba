"""A request and its workflow as one item: finding it, its history, and acting on it by either id."""

import json
import logging

import pytest
from flask import request
from freezegun import freeze_time

from flask_idem import Item, KeyStateError, Operations, WorkflowPending, current_claim
from flask_idem.core.history import MAX_DETAIL, MAX_HAPPENINGS
from flask_idem.operations import census
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash
from tests.functions.market import KEY, Market


@pytest.fixture(autouse=True)
def fresh_counts(monkeypatch):
    monkeypatch.setattr(census, "REST", 0)


def shop(store=None, *, keyed=False, resumable=True):
    market = Market(store)
    charge, ship = market.step("charge"), market.step("ship", repeatable=True)

    @market.idem.workflow("checkout", key=(lambda order: order) if keyed else None, max_attempts=1)
    def checkout(order: str) -> str:
        charge(order)
        ship(order)
        return "sold"

    def view():
        current_claim.note(order=114, customer=request.headers["Idempotency-Key"][:3])
        return checkout(request.headers["Idempotency-Key"])

    market.view(view, resumable=resumable)
    market.checkout = checkout
    market.operations = Operations(market.app, by="ann")
    return market


def cut_off(market, key=None):
    with crash(market.app, "inside", step="charge"):
        market.post(KEY | ({"Idempotency-Key": key} if key else {}))


def listed(market, *words):
    return json.loads(market.cli("list", "--json", *words).output)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_checkout_is_one_item_and_is_counted_once(store_url, keyed):
    if store_url.startswith("memcached"):
        pytest.skip("memcached can't list its keys")
    market = shop(store_url, keyed=keyed)
    cut_off(market)
    [item] = market.operations.items()
    assert ([key.path for key in item.keys], item.cause) == (["/", "checkout"], "cut_off")
    assert item.actions == ("settle_step", "settle", "release")
    assert [market.operations.item(key.id).version for key in item.keys] == [item.version] * 2
    for words in [], ["--stuck"], ["--path", "checkout"], ["--note", "order=114"], ["--key", KEY["Idempotency-Key"]]:
        assert [(row["id"], row["cause"]) for row in listed(market, *words)] == [(item.id, "cut_off")], words
    overview = market.operations.overview(60)
    assert (overview.keys, overview.stuck, overview.causes, sum(overview.by_age)) == (1, 1, {"cut_off": 1}, 1)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("which", ["/", "checkout"])
@pytest.mark.parametrize(
    ("words", "charges"),
    [(["release"], 2), (["settle", "--step", "charge", "--body", "-"], 1)],
    ids=["release", "step"],
)
def test_an_action_on_either_id_lets_the_retry_finish(keyed, which, words, charges):
    market = shop(keyed=keyed)
    cut_off(market)
    assert market.post().status_code == 409
    assert market.cli(*words, market.key(which).id[:15], "--yes", input='"ch_1"').exit_code == 0
    assert (market.post().text, market.calls["charge"], market.calls["ship"]) == ("sold", charges, 1)
    assert len(listed(market)) == 1


def test_settling_the_request_ends_its_workflow_too():
    market = shop()
    cut_off(market)
    market.idem.settle(market.key("/").id, ("by hand", 201), by="ann")
    assert (market.post().text, market.resume(), market.calls["ship"]) == ("by hand", [], 0)
    assert [(key.state, key.history[-1].by) for key in market.idem.keys(None)] == [("done", "ann")] * 2


def test_a_job_that_releases_a_request_does_not_vouch_for_its_workflows_step():
    market = shop()
    cut_off(market)
    market.idem.release(market.key("/"))
    assert (market.post().status_code, market.calls["charge"]) == (409, 1)


def test_releasing_a_workflow_does_not_vouch_for_a_plain_view():
    market = shop(resumable=False)
    cut_off(market)
    market.idem.release(market.key("checkout").id)
    assert market.resume() == ["done"]
    assert market.operations.item(market.key("checkout").id).cause == "unknown"
    assert market.post().json["reason"] == "outcome_unknown"


def test_a_workflow_is_resumed_by_its_requests_id():
    market = shop()
    market.down.add("ship")
    market.post()
    market.down.clear()
    assert market.cli("resume", market.key("/").id).exit_code == 0
    assert market.key("checkout").state == "done"


def test_an_item_that_has_changed_is_left_alone():
    market = shop()
    cut_off(market)
    [item] = market.operations.items()
    market.operations.release(item)
    for action in market.operations.release, market.operations.resume, lambda item: market.operations.settle(item, ""):
        with pytest.raises(KeyStateError, match="changed"):
            action(item)


def test_the_history_has_each_attempts_error_and_each_operator():
    market = shop()
    cut_off(market)
    market.operations.settle(market.key("/").id, "ch_1", step="charge")
    market.down.add("ship")
    market.resume()
    assert [(line.kind, line.attempt, line.detail, line.by) for line in market.key("checkout").history] == [
        ("failed", 1, "WorkerDied", None),
        ("settled", 1, "charge", "ann"),
        ("attempt", 2, None, None),
        ("failed", 2, "ProviderError: ship is down", None),
    ]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [ValueError("\ud800" + "x" * 10**6), Unprintable(), ValueError("a\nsecret")])
def test_the_history_is_bounded_and_keeps_its_first_line(error):
    market = Market()

    def fail():
        raise error

    step = market.step("first", repeatable=True)
    job = market.idem.once("job", resumable=True)(lambda number: (step(), fail()))
    for _ in range(20):
        with pytest.raises(type(error)):
            job(1)
    history = market.key("job").history
    assert (len(history), history[0].attempt, history[-1].attempt) == (MAX_HAPPENINGS, 1, 20)
    assert history[0].detail.startswith(type(error).__name__)
    assert len(history[0].detail) <= MAX_DETAIL and "secret" not in history[0].detail


def test_filters_yield_each_record_that_matches():
    market = shop()
    cut_off(market, "first")
    market.post(KEY | {"Idempotency-Key": "second"})

    def paths(state=None, **filters):
        return sorted(key.path for key in market.idem.keys(state, **filters))

    assert paths(stuck=True) == paths("unknown", path="checkout") == ["checkout"]
    assert paths(stuck=False) == ["/", "/", "checkout"]
    assert paths(notes={"order": 114}) == paths(notes={"order": "114"}) == ["/", "/"]
    assert paths(notes={"order": 114, "customer": "sec"}) == ["/"]
    assert paths(notes={"order": 1}) == paths(notes={"other": None}) == []


def test_the_start_of_an_id_must_be_long_enough_and_fit_only_one():
    market = shop()
    cut_off(market)
    id = market.key("/").id
    assert market.idem.key(id[5:13].upper()).id == id
    with pytest.raises(KeyStateError, match="first 8 will do"):
        market.idem.key(id[:12])
    market.store.insert(id[:-8] + "0" * 8, b"damaged", 60)
    with pytest.raises(KeyStateError, match="Several ids"):
        market.idem.key(id[:20])


def test_many_keys_are_released_at_once_but_not_one_whose_caller_saw_it_fail():
    market = shop()
    for number in range(3):
        cut_off(market, f"order-{number}")
    market.post(KEY | {"Idempotency-Key": "order-0"})
    assert market.cli("release", "--stuck", input="n\n").exit_code == 1
    assert len(listed(market, "--stuck")) == 3
    result = market.cli("release", "--stuck", "--yes", "--json")
    outcome = json.loads(result.output)
    assert (result.exit_code, len(outcome["released"]), len(outcome["left"])) == (1, 2, 1)
    assert market.resume() == ["done", "done"]
    assert [row["key"] for row in listed(market, "--stuck")] == ["order-0"]


def test_an_action_on_many_never_runs_a_finished_key_again():
    market = shop()
    market.post()
    assert market.cli("release", "--path", "/", "--yes").exit_code == 1
    assert market.post().headers["Idempotent-Replayed"] == "true"


@pytest.mark.parametrize("words", [[], ["0" * 64, "--stuck"], ["--note", "order"]])
def test_an_action_needs_ids_or_filters(words):
    assert shop().cli("release", "--yes", *words).exit_code == 2


def test_waiting_for_a_person_names_commands_that_work():
    market = shop()
    cut_off(market)
    output = market.cli("resume", "--now").output
    [command] = [line.partition("flask idem ")[2] for line in output.splitlines() if "did nothing" in line]
    assert market.cli(*command.split(), "--yes").exit_code == 0
    assert market.resume() == ["done"]


def test_a_passing_failure_is_logged_once(caplog):
    market = shop()
    market.down.add("ship")
    market.post()
    messages = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert [message for message in messages if "kept without" in message] == []
    assert sum("is pending" in message for message in messages) == 1


def test_a_pending_workflow_needs_a_person_only_when_no_resumer_comes():
    market = shop(keyed=True)
    market.down.add("ship")
    with freeze_time() as clock:
        with pytest.raises(WorkflowPending):
            market.checkout("order")
        assert market.key("checkout").cause is None
        clock.tick(600)
        assert market.operations.overview(60).causes == {"overdue": 1}


def test_a_search_looks_first_at_what_needs_a_person_and_says_where_it_stopped():
    market = shop(MemoryStore())
    for number in range(5):
        market.post(KEY | {"Idempotency-Key": f"Order-{number}"})
    cut_off(market, "Order-9")
    market.operations.overview(60)
    whole, short = market.operations.search("order-"), market.operations.search("order-", limit=1)
    assert (len(whole.items), whole.is_complete) == (6, True)
    assert ([item.keys[0].key for item in short.items], short.is_complete) == (["Order-9"], False)
    assert market.operations.search("order", seconds=-1) == ([], 0, False)
    assert market.operations.search(whole.items[0].id[:14]).items == whole.items[:1]


def test_a_workflow_is_left_alone_if_its_caller_has_seen_it_fail_since_the_operator_looked():
    market = shop(keyed=True)
    cut_off(market)
    item = Item((market.key("checkout"),))
    market.post()
    with pytest.raises(KeyStateError, match="changed"):
        market.operations.release(item)


@pytest.mark.parametrize("which", ["/", "checkout"])
def test_a_release_that_is_repeated_after_the_retry_needs_force(which):
    market = shop()
    cut_off(market)
    words = "release", market.key(which).id, "--yes"
    market.cli(*words), market.post()
    assert "--force" in market.cli(*words).output
    assert (market.post().headers["Idempotent-Replayed"], market.key(which).state) == ("true", "done")
    assert market.cli(*words, "--force").exit_code == 0
