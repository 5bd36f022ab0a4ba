"""If a resumer may carry on, the caller gets ``WorkflowPending``. If it gets any other exception, no resumer does."""

import asyncio
import logging
import pickle
from contextlib import ExitStack, suppress
from datetime import timedelta
from unittest.mock import patch

import pytest
from flask import abort, make_response, redirect
from werkzeug.exceptions import HTTPException

from flask_idem import IdempotencyError, ResultError, WorkflowPending, current_claim, signals, step
from flask_idem.core.keeper import current_keeper
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash, store_down

from .market import KEY, DeclinedError, Market, ProviderError


def declining(market, **options):
    """A workflow that reserves, and then is declined unless the market says otherwise."""
    reserve, charge = market.step("reserve", repeatable=True), market.step("charge", repeatable=True)
    market.is_declined = True

    @market.idem.workflow("pay", **options)
    def pay(order: int) -> str:
        reserve()
        if market.is_declined:
            raise DeclinedError
        return charge()

    return pay


@pytest.mark.parametrize("answer", [lambda: redirect("/failed"), lambda: "Payment failed", lambda: ("No", 402)])
@pytest.mark.parametrize("way", ["directly", "with a key", "nested"])
def test_a_caller_who_was_told_no_is_not_charged(market, answer, way):
    pay = declining(market, key=(lambda order: order) if way == "with a key" else None)
    call = market.idem.workflow("outer")(lambda order: pay(order)) if way == "nested" else pay

    def view():
        with suppress(DeclinedError):
            return call(1)
        return answer()

    market.view(view)
    market.post()
    market.is_declined = False
    reasons = []
    with signals.workflow_stuck.connected_to(lambda app, event: reasons.append(event.reason)):
        assert market.resume() == market.resume() == []
    assert (market.effects, reasons) == (["reserve"], ["failed"] * (2 if way == "nested" else 1))
    assert market.key("pay").failure_was_seen


@pytest.mark.parametrize("by", ["retry", "resume", "release"])
def test_its_caller_or_a_person_starts_it_again(market, by):
    pay = declining(market)
    with pytest.raises(DeclinedError):
        pay(1)
    market.is_declined = False
    pay(1) if by == "retry" else getattr(market.idem, by)(market.key("pay").id)
    market.resume()
    assert (market.key("pay").result, market.effects) == ("charge", ["reserve", "charge"])


def test_a_job_that_resumes_every_stuck_record_does_not_start_it_again(market):
    pay = declining(market)
    with pytest.raises(DeclinedError):
        pay(1)
    market.is_declined = False
    assert [market.idem.resume(key) for key in market.idem.keys(stuck=True)] == [[]]
    assert market.effects == ["reserve"]


@pytest.mark.parametrize("is_covered", [False, True])
def test_a_request_without_a_claim_does_not_refund_on_its_way_out(market, is_covered):
    sell = market.sale(key=lambda order: order)
    refunds = []
    market.down = {"pay_out"}

    def view():
        try:
            return sell(1)
        finally:
            step(refunds.append)(1)

    market.view(view, required=False) if is_covered else market.app.post("/")(view)
    assert (market.post({}).json["reason"], refunds) == ("in_progress", [])


def test_a_result_that_cannot_be_stored_is_named_as_the_cause(market):
    workflow = market.idem.workflow("load")(lambda order: step(lambda: object(), name="row")())
    with pytest.raises(ResultError):
        workflow(1)
    assert "ended with ResultError" in market.key("load").stuck_reason


def test_a_first_attempt_that_fails_before_any_step_is_forgotten(market):
    pay = market.idem.workflow("pay")(lambda order: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pay(1)
    assert list(market.store.scan("")) == []


def test_in_a_resumer_the_workflows_own_exception_is_one_more_failed_attempt(market):
    pay = declining(market, max_attempts=3)
    with crash(market.app, "inside", step="reserve"):
        pay(1)
    assert [key.is_stuck for _ in range(5) for key in market.idem.resume(now=True)] == [False, False, True]
    assert not market.key("pay").failure_was_seen


@pytest.mark.parametrize("stop", [lambda: abort(403, "No funds"), lambda: abort(make_response("No funds", 403))])
def test_an_abort_ends_the_workflow_and_its_retry_gets_it_too(market, stop):
    reserve = market.step("reserve")
    pay = market.idem.workflow("pay")(lambda order: reserve() and stop())
    for _ in range(2):
        with pytest.raises(HTTPException) as aborted:
            pay(1)
        response = aborted.value.get_response()
        assert (response.status_code, b"No funds" in response.get_data()) == (403, True)
    key = market.key("pay")
    assert (key.state, key.status, key.result, market.calls["reserve"]) == ("done", 403, None, 1)


def test_except_exception_does_not_catch_a_pending_workflow(market, caplog):
    sell, alert = market.sale(), market.step("alert")

    def view():
        try:
            return sell(1)
        except Exception:
            return "Payment failed"
        finally:
            alert()

    market.view(view)
    market.down = {"charge"}
    answer = market.post()
    assert (answer.status_code, answer.json["reason"], answer.headers["Retry-After"]) == (409, "in_progress", "10")
    assert [each.exc_info[0] for each in caplog.records if each.levelno == logging.ERROR] == [ProviderError]
    market.down.clear()
    assert (market.resume(), market.calls["alert"]) == (["done"], 0)
    assert (market.post().text, market.effects) == ("paid", ["charge", "pay_out", "mail", "alert"])


@pytest.mark.parametrize("resumable", [False, True])
def test_a_view_that_names_it_may_answer(market, resumable):
    sell = market.sale()

    def view():
        try:
            return sell(1)
        except WorkflowPending as pending:
            return {"id": pending.id, "cause": str(pending.__cause__)}, 202

    market.view(view, resumable=resumable)
    market.down = {"charge"}
    expected = [(202, {"id": None, "cause": "charge is down"})] * 2
    answers = [market.post(), market.post()]
    expected[0][1]["id"] = market.key("sale").id
    assert [(each.status_code, each.json) for each in answers] == expected


@pytest.mark.parametrize("place", ["an uncovered view", "an async view", "a hook"])
def test_it_is_a_refusal_wherever_a_request_leaves_it_uncaught(market, place):
    sell = market.sale()

    def view():
        with suppress(Exception):
            return sell(1)
        return "Payment failed"

    async def async_view():
        return view()

    market.app.post("/")(async_view if place == "an async view" else view)
    if place == "a hook":
        market.app.before_request(view)
    market.down = {"charge"}
    assert market.post().json["reason"] == "in_progress"


def test_outside_a_request_it_is_an_ordinary_error_that_a_queue_can_carry(market):
    sell = market.sale()
    task = market.idem.once("task", resumable=True)(lambda order: sell(order))
    market.down = {"charge"}
    with pytest.raises(IdempotencyError) as raised, market.app.test_request_context():
        task(1)
    for error in raised.value, pickle.loads(pickle.dumps(raised.value)):
        assert isinstance(error, WorkflowPending)
        assert (error.id, error.reason, error.retry_after) == (market.key("sale").id, "in_progress", 10)
    assert isinstance(raised.value.__cause__, ProviderError)


@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("key", [None, lambda order: order], ids=["its caller's", "with a key"])
def test_an_outer_workflow_does_not_refund_for_an_inner_one_that_goes_on(market, key, caught):
    pay_out, refund = market.step("pay_out", repeatable=True), market.step("refund")
    inner = market.idem.workflow("inner", key=key)(lambda order: pay_out())

    @market.idem.workflow("outer")
    def outer(order: int) -> str:
        with suppress(caught):
            return inner(order)
        return refund()

    market.down = {"pay_out"}
    with pytest.raises(WorkflowPending):
        outer(1)
    market.down.clear()
    market.resume()
    assert (market.key("outer").result, market.effects) == ("pay_out", ["pay_out"])


def test_an_inner_workflow_does_not_pay_after_the_outer_one_has_refunded(market):
    pay, refund = declining(market), market.step("refund", repeatable=True)

    @market.idem.workflow("outer")
    def outer(order: int) -> str:
        with suppress(DeclinedError):
            return pay(order)
        return refund()

    with crash(market.app, "inside", step="refund"):
        outer(1)
    market.is_declined = False
    assert (market.resume(), market.resume(), market.effects) == (["done"], [], ["reserve", "refund"])


@pytest.mark.parametrize("options", [{"mode": "observe"}, {"mode": "off"}, {"required": False}], ids=str)
def test_without_a_claim_nothing_is_stored_or_resumed(market, options):
    sell = market.sale()
    market.view(lambda: sell(1), **options)
    market.down = {"charge"}
    assert [market.post(KEY if "mode" in options else {}).status_code for _ in range(3)] == [500] * 3
    market.down.clear()
    assert (market.resume(), market.effects) == ([], [])


def test_a_clients_retries_use_up_no_attempts_and_are_never_refused(market):
    sell = market.sale(max_attempts=2)
    market.view(lambda: sell(1))
    market.down = {"charge"}
    assert {market.post().json["reason"] for _ in range(15)} == {"in_progress"}
    assert [key.is_stuck for _ in range(3) for key in market.idem.resume(now=True)] == [False, True]
    assert market.post().json["reason"] == "in_progress"
    market.down.clear()
    assert market.post().text == "paid"


def test_an_open_workflow_does_not_expire_and_a_done_one_does(market, clock):
    large, mail = step(lambda: "x" * 5000, name="large"), market.step("mail", repeatable=timedelta(days=999))
    sell = market.idem.workflow("sale")(lambda order: len(large() + mail()))
    market.down = {"mail"}
    with pytest.raises(WorkflowPending):
        sell("secret")
    clock.tick(timedelta(days=400))
    market.down.clear()
    assert (market.key("sale").expires_in, market.key("sale").arguments) == (None, {"order": "secret"})
    [key] = market.idem.resume()
    assert (key.result, key.arguments, key.expires_in) == (5004, None, 24 * 3600)
    clock.tick(timedelta(hours=26))
    assert list(market.store.scan("")) == []


def test_a_stuck_workflow_outlasts_the_weekend_and_expires_once_it_is_settled(market, clock):
    large, charge = step(lambda: "x" * 5000, name="large"), market.step("charge")
    sell = market.idem.workflow("sale")(lambda order: large() and charge())
    with crash(market.app, "inside", step="charge"):
        sell(1)
    market.resume()
    clock.tick(timedelta(days=3))
    with pytest.raises(IdempotencyError, match="cut off in the step 'charge'"):
        sell(1)
    assert (market.cli("resume").exit_code, market.key("sale").failure_was_seen) == (1, True)
    market.idem.settle(market.key("sale"), "by hand")
    assert (sell(1), market.calls["charge"], market.cli("resume").exit_code) == ("by hand", 1, 0)
    clock.tick(timedelta(hours=26))
    assert list(market.store.scan("")) == []


def test_a_large_result_is_stored_once(market):
    large, mail = step(lambda: "x" * 900_000, name="large"), market.step("mail", repeatable=True)
    sell = market.idem.workflow("sale")(lambda order: large() and mail())
    market.down = {"mail"}
    for _ in range(5):
        with pytest.raises(WorkflowPending):
            sell(1)
    assert sum(len(entry.value) for _, entry in market.store.scan("")) < 910_000


def test_a_cancelled_workflow_is_not_resumed(market):
    @step(repeatable=True)
    async def charge():
        began.set()
        await asyncio.sleep(60)

    @market.idem.workflow("sale")
    async def sell(order: int) -> None:
        await charge()

    async def cancel():
        task = asyncio.ensure_future(sell(1))
        await began.wait()
        task.cancel()
        await task

    began = asyncio.Event()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert (market.resume(), market.key("sale").failure_was_seen) == ([], True)


def test_a_first_write_that_fails_is_a_503_that_the_view_cannot_catch(market):
    sell = market.sale()

    @market.app.post("/")
    def view():
        with suppress(Exception), store_down(market.app):
            return sell(1)
        return "Payment failed"

    assert (market.post().status_code, market.effects) == (503, [])


@pytest.mark.parametrize(
    "ending", [lambda: "declined", lambda: 1 / 0, lambda: abort(403)], ids=["result", "own", "abort"]
)
@pytest.mark.parametrize("has_steps", [False, True])
def test_an_ending_that_the_store_cannot_confirm_is_pending(market, ending, has_steps):
    outage = ExitStack()

    @market.idem.workflow("sale")
    def sell(order: int) -> str:
        has_steps and market.step("reserve")()
        if current_claim.attempt > 1:
            return "resumed"
        outage.enter_context(store_down(market.app))
        return ending()

    market.app.post("/")(lambda: sell(1))
    with outage:
        assert market.post().json["reason"] == "in_progress"
    current_keeper().flush()
    market.resume()
    assert market.key("sale").state == "done"


def test_a_failure_whose_write_lost_its_reply_is_taken_back():
    market = Market(MemoryStore())
    pay = declining(market)
    replace, replies = MemoryStore.replace, iter([True, True, False])

    def losing_one_reply(*arguments):
        is_written = replace(*arguments)
        if not next(replies, True):
            raise TimeoutError
        return is_written

    with patch.object(MemoryStore, "replace", losing_one_reply), pytest.raises(WorkflowPending):
        pay(1)
    market.is_declined = False
    assert market.resume() == ["done"]


def test_a_caller_that_has_lost_its_lease_is_told_to_wait(market, clock):
    @market.idem.workflow("sale")
    def sell(order: int) -> str:
        if current_claim.attempt == 1:
            clock.tick(31)
            market.idem.resume()
            raise DeclinedError
        return "paid"

    with pytest.raises(WorkflowPending):
        sell(1)
    assert sell(1) == "paid"
