"""What the code has acted on stays so."""

import asyncio
import errno
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import wraps

import pydantic
import pytest
import requests

from flask_idem import (
    ConfigurationError,
    IdempotencyError,
    ResultError,
    StepError,
    WorkflowPending,
    current_claim,
    step,
)
from flask_idem.core.steps.failures import pack_failure, unpack_failure
from flask_idem.testing import crash

from .market import DeclinedError, ProviderError


@pytest.mark.parametrize("options", [{}, {"repeatable": True}], ids=["plain", "repeatable"])
def test_a_payout_that_was_refunded_is_not_made_after_a_release(market, options):
    pay_out, refund, mail = market.step("pay_out", **options), market.step("refund"), market.step("mail")

    @market.idem.workflow("sale")
    def sell(order: int) -> str:
        try:
            return pay_out()
        except ProviderError as error:
            refund()
            mail()
            return f"refunded: {error}"

    market.down = {"pay_out", "mail"}
    with pytest.raises(ProviderError, match="mail"):
        sell(1)
    market.down.clear()
    key = market.key("sale")
    assert [each.state for each in key.steps] == ["failed", "finished", "cut_off"]
    market.idem.release(key.id)
    assert market.resume() == ["done"]
    assert (sell(1), market.effects) == ("refunded: pay_out is down", ["refund", "mail"])


def test_a_failure_is_not_saved_until_another_step_begins(market):
    sell = market.sale(retry_for=None)
    market.down = {"pay_out"}
    with crash(market.app, "before", step="refund"):
        sell(1)
    market.down.clear()
    assert (sell(1), market.effects) == ("paid", ["charge", "pay_out", "mail"])


@pytest.mark.parametrize("options", [{}, {"repeatable": True}], ids=["plain", "repeatable"])
def test_a_loop_of_tries_goes_the_same_way_on_a_later_attempt(market, options):
    pay_out, refund = market.step("pay_out", **options), market.step("refund", repeatable=True)

    def view():
        for _ in range(3):
            with suppress(ProviderError):
                return pay_out()
        return refund()

    market.view(view)
    market.down = {"pay_out", "refund"}
    assert market.post().status_code == 500
    market.down.clear()
    assert (market.post().text, market.calls["pay_out"]) == ("refund", 3)


def test_calling_a_failed_step_again_later_is_refused_on_every_attempt(market):
    pay_out, alert = market.step("pay_out", repeatable=True), market.step("alert", repeatable=True)

    @market.idem.once("sale", resumable=True)
    def sell(order):
        with suppress(ProviderError):
            pay_out()
        market.down.clear()
        alert()
        pay_out()

    market.down = {"pay_out"}
    for _ in range(2):
        with pytest.raises(StepError, match="earlier call of the step 'pay_out' failed"):
            sell(1)
    assert market.effects == ["alert"]


class RichError(Exception):
    __slots__ = ("slot",)

    def __init__(self, code, *, amount):
        super().__init__(f"Refused with {code}")
        self.code, self.amount, self.slot, self.client = code, amount, [1], object()


def test_a_saved_exception_has_its_class_and_its_plain_attributes():
    data, dropped = pack_failure(RichError("card", amount=Decimal("1.50")))
    error = unpack_failure(data)
    assert (type(error), str(error), error.slot, dropped) == (RichError, "Refused with card", [1], ["client"])
    assert vars(error) == {"code": "card", "amount": Decimal("1.50")}


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(errno.ECONNRESET, "Reset"),
        FileNotFoundError(errno.ENOENT, "No such file", "a.txt"),
        requests.ConnectionError(OSError("refused")),
        KeyError(("a", 1)),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_saved_exception_reads_the_same(error):
    again = unpack_failure(pack_failure(error)[0])
    assert (type(again), str(again)) == (type(error), str(error))
    assert getattr(again, "errno", None) == getattr(error, "errno", None)


def test_a_class_that_only_its_constructor_can_make_counts_as_dropped():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python("many")
    data, dropped = pack_failure(raised.value)
    assert (type(unpack_failure(data)), dropped) == (ValueError, ["__class__"])


def test_a_huge_exception_is_cut_down():
    data, dropped = pack_failure(ValueError("x" * 2**21))
    assert (len(data) < 2**13, dropped) == (True, ["args[0]"])


def test_a_handler_that_misses_what_was_dropped_does_not_fit(market, caplog):
    refund = market.step("refund", repeatable=True)

    @step
    def pay_out():
        raise RichError("card", amount=1)

    @market.idem.workflow("sale")
    def sell(order: int) -> None:
        try:
            pay_out()
        except RichError as error:
            refund(error.client is None)

    with crash(market.app, "inside", step="refund"):
        sell(1)
    assert "without its 'client'" in caplog.text
    [key] = market.idem.resume(now=True)
    assert (key.is_stuck, key.failure) == (True, "AttributeError")
    assert "ended before the step 'refund'" in key.stuck_reason


def test_a_step_that_timed_out_stays_timed_out(market):
    refund = market.step("refund", repeatable=True)

    @step(repeatable=True)
    async def pay_out():
        market.calls["pay_out"] += 1
        await asyncio.sleep(60)

    @market.idem.workflow("sale")
    async def sell(order: int) -> str:
        try:
            return await asyncio.wait_for(pay_out(), 0.2)
        except asyncio.TimeoutError:
            return refund()

    market.down = {"refund"}
    with pytest.raises(WorkflowPending):
        asyncio.run(sell(1))
    market.down.clear()
    assert (market.resume(), market.key("sale").result, market.calls["pay_out"]) == (["done"], "refund", 1)


@pytest.mark.parametrize("declare", ["once", "workflow", "view"])
@pytest.mark.parametrize("swallows", [False, True])
def test_no_step_begins_after_an_error_of_our_own(market, declare, swallows):
    pay, refund = step(lambda: object(), name="pay"), market.step("refund")

    def sell(order=1):
        try:
            pay()
        except Exception:
            with suppress(*[Exception] * swallows):
                refund()
        return "refunded"

    market.app.testing = True
    if declare == "view":
        market.view(sell)
    with pytest.raises(ResultError):
        market.post() if declare == "view" else getattr(market.idem, declare)("sale")(sell)(2)
    assert (market.effects, [key.state for key in market.idem.keys(None)]) == ([], ["unknown"])


def test_retry_for_hides_an_exception_until_its_time_is_over(market, clock):
    sell = market.sale(max_attempts=2)
    market.down = {"pay_out"}
    with pytest.raises(WorkflowPending) as pending:
        sell(1)
    assert isinstance(pending.value.__cause__, ProviderError)
    minutes = 0
    while market.key("sale").state != "done":
        assert not market.key("sale").is_stuck
        clock.tick(60)
        minutes += 1
        market.idem.resume()
    assert (minutes in (60, 61), sell(1), market.effects) == (True, "refunded", ["charge", "refund"])


def test_retry_for_stops_a_view_and_its_retry_tries_again(market, caplog):
    pay_out = market.step("pay_out", repeatable=True, retry_for=60)

    def view():
        with suppress(Exception):
            return pay_out()
        return "refunded"

    market.view(view)
    market.down = {"pay_out"}
    assert market.post().json["reason"] == "in_progress"
    assert [each.exc_info[0] for each in caplog.records if each.levelno == logging.ERROR] == [ProviderError]
    market.down.clear()
    assert market.post().text == "pay_out"


def test_retry_for_hides_nothing_where_no_later_attempt_would_come(market):
    market.down = {"pay_out"}
    with pytest.raises(ProviderError):
        market.idem.once("sale")(lambda order: market.step("pay_out", repeatable=True, retry_for=60)())(1)


@pytest.mark.parametrize("trouble", ["raises", "is killed"])
def test_a_step_that_may_be_skipped_runs_at_most_once(market, caplog, trouble):
    sell = market.sale()
    if trouble == "raises":
        market.down = {"mail"}
    else:
        with crash(market.app, "inside", step="mail"):
            sell(1)
    assert (sell(1), market.calls["mail"]) == ("paid", 1)
    assert "goes on without the step 'mail'" in caplog.text
    assert market.key("sale").steps[-1].state == "skipped"


def test_a_step_is_skipped_without_a_claim_too(market):
    market.down = {"mail"}
    assert market.step("mail", if_cut_off="skip")() is None


@pytest.mark.parametrize(("repeatable", "calls"), [(True, 2), (timedelta(days=7), 3)])
def test_a_step_is_not_repeated_once_its_provider_may_have_forgotten_the_key(market, clock, repeatable, calls):
    charge = market.step("charge", repeatable=repeatable)
    market.view(lambda: charge())
    market.down = {"charge"}
    for _ in range(3):
        answer = market.post()
        clock.tick(timedelta(hours=13))
    assert (market.calls["charge"], answer.status_code) == (calls, 409 if calls == 2 else 500)
    market.down.clear()
    market.idem.release(market.key("/"))
    assert market.post().text == "charge"


@pytest.mark.parametrize(
    "options",
    [
        {"retry_for": 60},
        {"repeatable": True, "retry_for": timedelta(hours=23)},
        {"repeatable": timedelta(hours=1), "retry_for": 3600},
        {"repeatable": timedelta(0)},
        {"repeatable": True, "retry_for": "1h"},
        {"repeatable": True, "if_cut_off": "skip"},
        {"if_cut_off": "ignore"},
    ],
    ids=str,
)
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(ConfigurationError):
        step(**options)


@dataclass
class Bill:
    cents: int


def test_a_later_attempt_stops_at_a_step_that_changed_its_argument(market, caplog):
    bills = []

    @step
    def apply_voucher(bill):
        bill.cents -= 400

    @market.idem.workflow("sale")
    def sell(bill: Bill) -> None:
        apply_voucher(bill)
        step(lambda: bills.append(bill.cents), name="charge")()

    with crash(market.app, "before", step="charge"):
        sell(Bill(1000))
    assert "'apply_voucher' changed its argument in place" in caplog.text
    [key] = market.idem.resume(now=True)
    assert (bills, "changed its argument" in key.stuck_reason) == ([], True)


@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_second_nameless_key_is_refused(market, in_a_step):
    def pay_all(order):
        return [current_claim.derive_key() for _ in "abc"]

    with pytest.raises(StepError, match=r"keep the key in a variable.*name a key for each"):
        market.idem.once("pay")(lambda order: (step(pay_all) if in_a_step else pay_all)(order))(1)


def test_a_retrying_decorators_new_call_gets_the_same_nameless_key(market):
    keys = []

    def twice(function):
        @wraps(function)
        def wrapper():
            function()
            return function()

        return wrapper

    pay = step(twice(lambda: keys.append(current_claim.derive_key())), name="pay")
    market.idem.once("sale")(lambda order: pay())(1)
    assert keys == [keys[0]] * 2


class TestFunctionsInsideARun:
    def test_a_result_outlives_its_key(self, market, clock):
        ship = market.idem.once("ship", ttl=60)(lambda order: market.step("ship")())
        mail = market.step("mail", repeatable=timedelta(days=30))
        sell = market.idem.workflow("sale")(lambda order: [ship(order), mail()])
        market.down = {"mail"}
        with pytest.raises(WorkflowPending):
            sell(1)
        market.down.clear()
        clock.tick(timedelta(days=7))
        assert (sell(1), market.calls["ship"]) == (["ship", "mail"], 1)

    @pytest.mark.parametrize("declare", ["once", "workflow"])
    def test_a_call_whose_result_was_never_saved_is_not_made_after_its_key_has_expired(self, market, clock, declare):
        ship = getattr(market.idem, declare)("ship")(lambda order: market.step("parcel")())
        sell = market.idem.workflow("sale")(lambda order: ship(order))
        with crash(market.app, "inside", step="ship"):
            sell(1)
        clock.tick(timedelta(days=7))
        [key] = market.idem.resume()
        assert (market.calls["parcel"], "its key has expired" in key.stuck_reason) == (1, True)

    def test_a_failure_is_saved_and_takes_no_place(self, market):
        @market.idem.once("pay_out", on_error="release")
        def pay_out(order):
            market.calls["pay_out"] += 1
            raise DeclinedError

        refund = market.step("refund", repeatable=True)

        def view():
            with suppress(DeclinedError):
                return pay_out(1)
            return refund()

        market.view(view)
        market.down = {"refund"}
        market.post()
        market.down.clear()
        assert (market.post().text, market.calls["pay_out"]) == ("refund", 1)
        assert [each.name for each in market.key("/").steps] == ["refund"]

    def test_it_saves_the_failure_before_it(self, market):
        pay_out = market.step("pay_out", repeatable=True)
        refund = market.idem.once("refund")(lambda order: "refunded")

        def view():
            with suppress(ProviderError):
                return pay_out()
            return refund(1)

        market.view(view)
        market.down = {"pay_out"}
        with crash(market.app):
            market.post()
        market.down.clear()
        assert (market.post().text, market.effects) == ("refunded", [])

    def test_its_refusal_leads_to_no_refund(self, market):
        pay_out, refund = market.idem.once("pay_out")(lambda order: 1 / 0), market.step("refund")
        with suppress(ZeroDivisionError):
            pay_out(1)

        def view():
            with suppress(Exception):
                return pay_out(1)
            return refund()

        market.view(view)
        assert (market.post().json["reason"], market.effects) == ("outcome_unknown", [])

    def test_calls_may_run_side_by_side(self, market):
        @market.idem.once("ship")
        async def ship(order):
            market.calls["ship"] += 1
            await asyncio.sleep(0)
            return order

        @market.idem.workflow("batch")
        async def batch(count: int) -> list[int]:
            shipped = await asyncio.gather(*map(ship, range(count)))
            market.step("mail", repeatable=True)()
            return shipped

        market.down = {"mail"}
        with pytest.raises(WorkflowPending):
            asyncio.run(batch(40))
        market.down.clear()
        for key in market.idem.keys("done"):
            market.idem.release(key)
        assert (asyncio.run(batch(40)), market.calls["ship"]) == (list(range(40)), 40)

    def test_a_plain_view_may_go_on_after_a_refusal(self, market):
        ship = market.idem.once("ship")(lambda order: 6 // order)
        with suppress(ZeroDivisionError):
            ship(0)

        def view():
            with suppress(IdempotencyError):
                ship(0)
            return [ship(2)]

        market.view(view, resumable=False)
        assert market.post().json == [3]
