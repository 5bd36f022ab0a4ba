"""Code that goes on after a failure in a less usual way. None may take a way that an earlier attempt did not."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from flask import abort, g

from flask_idem import IdempotencyError, WorkflowPending, current_claim, step
from flask_idem.testing import crash

from .market import DeclinedError, ProviderError


def test_a_retry_that_releases_and_returns_leaves_nothing_to_a_resumer(market):
    charge = market.step("charge", repeatable=True)

    @market.idem.workflow("pay")
    def pay(order: int) -> str:
        with suppress(*[ProviderError] * (current_claim.attempt > 1)):
            return charge()
        current_claim.release()
        return "declined"

    market.down = {"charge"}
    with pytest.raises(WorkflowPending):
        pay(1)
    assert pay(1) == "declined"
    market.down.clear()
    assert (market.resume(), market.effects) == ([], [])


def test_a_cancellation_that_was_only_cleaned_up_after_does_not_come_back_as_a_timeout(market):
    unlock, refund = market.step("unlock"), market.step("refund")

    @step(repeatable=True)
    async def pay_out():
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    @market.idem.workflow("sale")
    async def sell(order: int) -> None:
        try:
            try:
                await pay_out()
            finally:
                unlock()
        except Exception:
            refund()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(sell(1))
    with pytest.raises(IdempotencyError, match="was interrupted"):
        asyncio.run(sell(1))
    assert market.effects == ["unlock"]


class WrappedError(Exception):
    original = None


@pytest.mark.parametrize("other_way", ["pays out", "returns"])
def test_a_handler_that_takes_another_way_without_a_dropped_attribute_does_not_fit(market, other_way):
    refund, pay_out = (market.idem.once(name)(lambda order, name=name: market.step(name)()) for name in ("r", "p"))

    @step
    def reserve():
        error = WrappedError()
        error.original = object()
        raise error

    @market.idem.workflow("sale")
    def sell(order: int) -> str:
        try:
            return reserve()
        except WrappedError as error:
            if error.original is not None:
                return refund(order)
            return pay_out(order) if other_way == "pays out" else "paid"

    with crash(market.app, "after", step="r"):
        sell(1)
    assert ([key.is_stuck for key in market.idem.resume(now=True)], market.effects) == ([True], ["r"])


@pytest.mark.parametrize("says_no", [lambda: ("Payment failed", 402), lambda: abort(400)])
def test_a_view_cannot_say_no_for_a_workflow_that_goes_on(market, says_no):
    sell = market.sale()

    def view():
        with suppress(BaseException):
            return sell(1)
        return says_no()

    market.view(view)
    market.down = {"charge"}
    assert market.post().json["reason"] == "in_progress"


def test_a_workflow_that_is_pending_in_a_bare_thread_leads_to_no_refund(market):
    pay_out, refund = market.step("pay_out", repeatable=True), market.step("refund")
    inner = market.idem.workflow("inner", key=lambda order: order)(lambda order: pay_out())

    @market.idem.workflow("outer")
    def outer(order: int) -> str:
        try:
            with ThreadPoolExecutor() as pool:
                return pool.submit(inner, order).result()
        except Exception:
            return refund()

    market.down = {"pay_out"}
    with pytest.raises(WorkflowPending):
        outer(1)
    market.down.clear()
    assert (market.resume(), market.effects) == (["done", "done"], ["pay_out"])


def test_a_handler_of_a_pending_workflow_may_call_another(market):
    sell, alert = market.sale(), market.idem.workflow("alert")(lambda order: market.step("alert")())
    market.down = {"charge"}
    try:
        sell(1)
    except WorkflowPending:
        alert(1)
    assert market.effects == ["alert"]


@pytest.mark.parametrize("action", ["release", "settle"])
def test_a_job_that_goes_through_the_keys_starts_no_workflow_that_was_seen_to_fail(market, action):
    charge, ship = market.step("charge"), market.step("ship")
    sell = market.idem.workflow("sale")(lambda order: charge() and ship())
    market.down = {"charge"}
    with pytest.raises(ProviderError):
        sell(1)
    market.down.clear()
    for key in market.idem.keys("unknown"):
        market.idem.release(key) if action == "release" else market.idem.settle(key, "found", step="charge")
    assert (market.resume(), market.effects, market.key("sale").is_stuck) == ([], [], True)
    assert sell(1) == "ship"


def test_a_failed_step_may_be_tried_again_later_under_its_named_key(market):
    keys, audit = [], market.step("audit")

    @step
    def charge():
        keys.append(current_claim.derive_key("charge"))
        if len(keys) == 1:
            raise ProviderError

    @market.idem.once("pay")
    def pay(order):
        with suppress(ProviderError):
            return charge()
        audit()
        return charge()

    pay(1)
    assert keys == [keys[0]] * 2


def test_a_fallback_with_a_changed_dict_is_another_call(market):
    @step(repeatable=True)
    def charge(parameters):
        if parameters["card"] == "a":
            raise DeclinedError
        return parameters["card"]

    @market.idem.workflow("pay")
    def pay(order: int) -> str | None:
        parameters = {}
        for parameters["card"] in "ab":
            with suppress(DeclinedError):
                return charge(parameters)

    assert pay(1) == "b"


def test_retry_for_in_an_inner_function_uses_up_no_attempts(market):
    pay_out = market.step("pay_out", repeatable=True, retry_for=3600)
    inner = market.idem.once("inner", resumable=True)(lambda order: pay_out())
    market.down = {"pay_out"}
    with pytest.raises(WorkflowPending):
        market.idem.workflow("outer", max_attempts=1)(lambda order: inner(order))(1)
    assert [key.is_stuck for _ in range(3) for key in market.idem.resume(now=True)] == [False] * 3


def test_a_failed_workflows_teardown_is_given_its_exception(market):
    errors = []
    market.app.teardown_appcontext(lambda error: "link" in g and errors.append(type(error)))
    connect = market.idem.workflow("connect")(lambda number: g.setdefault("link", number) / 0)
    with market.app.app_context(), suppress(ZeroDivisionError):
        connect(1)
    assert errors == [ZeroDivisionError]


def test_going_on_from_a_step_that_may_have_taken_effect_is_logged(market, caplog):
    market.sale(retry_for=None)
    market.down.add("pay_out")
    assert market.sell(7) == "refunded"
    assert caplog.text.count("goes on after the step 'pay_out' raised") == 1
