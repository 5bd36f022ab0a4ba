"""Steps in a view."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import patch
from uuid import UUID, uuid4

import pytest
from cryptography.fernet import Fernet
from flask import abort, copy_current_request_context
from freezegun import freeze_time

from flask_idem import (
    RUN_AGAIN,
    ConfigurationError,
    ResultError,
    StepError,
    current_claim,
    step,
)
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash, store_down
from tests.support.processes import wait_until

from .helpers import fail, fate, once_then_fine, send, twice

UNKNOWN = "outcome_unknown"


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("name", ["charge", "receipt"])
def test_a_retry_carries_on_after_a_kill_at_any_point(shop, store_url, when, name):
    charge, receipt = shop.step("charge", repeatable=True), shop.step("receipt")
    app = shop(lambda: [charge(), receipt()], store_url)
    with crash(app, when, name):
        send(app.client)
    retry = send(app.client)
    if (when, name) == ("inside", "receipt"):
        assert (fate(retry), shop.ran) == (UNKNOWN, ["charge", "receipt"])
        assert "'receipt'" in retry.json["detail"]
    else:
        assert shop.ran == ["charge"] * (2 if when == "inside" else 1) + ["receipt"]
        assert retry.json == [f"charge{len(shop.ran) - 1}", f"receipt{len(shop.ran)}"]
        assert fate(send(app.client)) == "replayed"


@pytest.mark.parametrize(
    ("options", "trouble", "retry", "ran"),
    [
        ({}, fail, UNKNOWN, "ab"),
        ({"repeatable": True}, fail, 200, "abb"),
        ({}, lambda: current_claim.release() or fail(), 200, "abb"),
    ],
)
def test_a_step_that_raises(shop, options, trouble, retry, ran):
    a, b = shop.step("a"), shop.step("b", once_then_fine(trouble), **options)
    app = shop(lambda: [a(), b()])
    assert (twice(app.client), "".join(shop.ran)) == ([500, retry], ran)


def test_a_plain_step_whose_exception_the_view_caught_does_not_run_again(shop):
    a, b, trouble = shop.step("a", fail), shop.step("b"), once_then_fine()

    def view():
        with suppress(Exception):
            a()
        return [b(), trouble() or 0]

    assert (twice(shop(view).client), shop.ran) == ([500, 200], ["a", "b"])


@pytest.mark.parametrize(
    ("view", "retry"),
    [
        (lambda steps: steps.fine() and abort(403), "replayed"),
        (lambda steps: steps.fine() and (current_claim.release() or abort(403)), "replayed"),
        (lambda steps: steps.aborts(), "replayed"),
        (lambda steps: steps.aborts_repeatably(), 403),
        (lambda steps: abort(403), 403),
    ],
)
def test_a_4xx_is_replayed_once_a_step_may_have_done_something(shop, view, retry):
    steps = SimpleNamespace(fine=shop.step("a"), aborts=shop.step("b", lambda: abort(403)))
    steps.aborts_repeatably = shop.step("c", lambda: abort(403), repeatable=True)
    assert twice(shop(lambda: view(steps)).client) == [403, retry]


def test_a_resumed_attempt_that_is_refused_before_its_steps_loses_none(shop):
    a, answers = shop.step("a"), iter([lambda: a() and fail(), lambda: abort(429), lambda: a()])
    app = shop(lambda: next(answers)())
    assert ([fate(send(app.client)) for _ in range(4)], shop.ran) == ([500, 429, 200, "replayed"], ["a"])


@pytest.mark.parametrize(
    ("options", "retry"), [({}, UNKNOWN), ({"on_error": "release"}, UNKNOWN), ({"recover": lambda: RUN_AGAIN}, 200)]
)
def test_without_resumable_a_finished_step_is_work_and_stays_finished(shop, options, retry):
    a, trouble = shop.step("a"), once_then_fine()
    app = shop(lambda: [a(), trouble() or 0], resumable=False, **options)
    assert (twice(app.client), shop.ran) == ([500, retry], ["a"])


def test_keep_outranks_resumable(shop):
    assert twice(shop(lambda: current_claim.keep() or fail()).client) == [500, UNKNOWN]


def test_release_lets_the_step_that_was_cut_off_run(shop):
    a, b = shop.step("a"), shop.step("b", once_then_fine())
    app = shop(lambda: [a(), b()])
    send(app.client)
    key = app.idem.key(shop.id)
    assert [(each.name, each.state) for each in key.steps] == [("a", "finished"), ("b", "cut_off")]
    assert (key.state, key.failure) == ("unknown", "TimeoutError")
    app.idem.release(shop.id)
    assert (send(app.client).json, shop.ran) == (["a1", "b3"], ["a", "b", "b"])


@pytest.mark.parametrize("deployed", ["xab", "axb", "ba", "ax"])
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_steps_that_changed_in_a_deploy_stop_before_any_runs(shop, deployed, caught):
    def view_of(names):
        def view():
            for name in names:
                with suppress(caught):
                    shop.step(name)()
            return "ok"

        return view

    old, new = shop(view_of("ab")), shop(view_of(deployed))
    with crash(old):
        send(old.client)
    retry = send(new.client)
    assert (fate(retry), fate(send(old.client)), shop.ran) == (UNKNOWN, 200, ["a", "b"])
    assert "An earlier attempt took the step" in retry.json["detail"]


@pytest.mark.parametrize(
    ("taken", "early", "status"),
    [
        (0, lambda: "already placed", 200),
        (1, lambda: "already placed", 200),
        (1, lambda: iter("a stream"), 200),
        (1, lambda: abort(409), 409),
    ],
)
def test_an_answer_that_comes_before_the_saved_steps_does_not_finish_the_request(shop, caplog, taken, early, status):
    steps = [shop.step(name) for name in "abc"]
    whole = shop(lambda: [each() for each in steps])
    short = shop(lambda: ([each() for each in steps[:taken]], early())[1])
    with crash(whole, "after", "b"):
        send(whole.client)
    assert (fate(send(short.client)), short.idem.key(shop.id).state) == (status, "unknown")
    assert "ended before the step 'b'" in caplog.text
    assert (twice(whole.client), shop.ran) == ([200, "replayed"], ["a", "b", "c"])


def test_a_released_key_may_finish_without_its_saved_steps(shop):
    old, new = shop(lambda: [shop.step("a")(), shop.step("b", fail)()]), shop(lambda: [shop.step("a")()])
    send(old.client)
    new.idem.release(shop.id)
    assert (twice(new.client), shop.ran) == ([200, "replayed"], ["a", "b"])


@dataclass
class Payment:
    id: UUID
    amount: Decimal


def test_every_attempt_sees_the_same_typed_result(shop):
    @dataclass
    class Local:
        parts: tuple[int, ...]

    @step
    def pay() -> Payment:
        return Payment(uuid4(), Decimal("10.50"))

    @step
    def local() -> "list[Local]":
        return [Local((1, 2))]

    untyped, seen, trouble = step(lambda: (1, {2: b"3"}), name="untyped"), [], once_then_fine()
    app = shop(lambda: seen.append([pay(), local(), untyped()]) or trouble() or "ok")
    assert twice(app.client) == [500, 200]
    assert seen == [[Payment(seen[0][0].id, Decimal("10.50")), [Local((1, 2))], (1, {2: b"3"})]] * 2


def wrong_type() -> int:
    return "one"


@pytest.mark.parametrize("function", [object, wrong_type, lambda: "x" * 101])
@pytest.mark.parametrize("repeatable", [False, True])
def test_a_result_that_cannot_be_stored_counts_as_run(shop, function, repeatable):
    shop.propagate = True
    app = shop(lambda: step(function, name="quote", repeatable=repeatable)(), max_response_bytes=100)
    with pytest.raises(ResultError, match="the step 'quote'"):
        send(app.client)
    assert fate(send(app.client)) == UNKNOWN
    app.idem.release(shop.id)
    assert "'quote' has run" in send(app.client).json["detail"]


def test_the_results_share_one_limit(shop):
    shop.propagate = True
    with pytest.raises(ResultError, match="max_response_bytes leaves room for 38"):
        send(shop(lambda: [step(lambda: "x" * 60, name="a")() for _ in "12"], max_response_bytes=100).client)


def test_what_could_never_be_a_step_fails_before_it_runs(shop):
    def misspelt() -> "Paymnet":  # noqa: F821
        shop.ran.append(1)

    shop.propagate = True
    with pytest.raises(ResultError, match="return annotation of the step 'misspelt'"):
        send(shop(lambda: step(misspelt)()).client)
    with pytest.raises(ResultError, match="generator"):
        step(lambda: (yield))
    with pytest.raises(ConfigurationError, match="applies to a function"):
        step("charge")
    assert shop.ran == []


def test_results_are_encrypted_and_bound_to_their_place(shop):
    card, trouble = step(lambda: "card 4242" * 400, name="card"), once_then_fine()
    app = shop(
        lambda: [card(), step(lambda: "4242", name="pin")(), trouble() or 0], encryption_keys=Fernet.generate_key()
    )
    send(app.client)
    assert not any(b"4242" in entry.value for _, entry in shop.store.scan(""))
    assert send(app.client).json[1] == "4242"


def test_a_thousand_steps_write_no_more_than_they_hold_and_one_more_is_refused(shop):
    shop.propagate, trouble, written = True, once_then_fine(), []
    one = step(lambda n: shop.ran.append(n) or str(n).ljust(500), name="one")
    app = shop(lambda: [one(n).strip() for n in range(1000)] + [trouble() or one(0)])

    def counting(write):
        return lambda *args: written.append(len(args[-2])) or write(*args)

    with patch.multiple(MemoryStore, insert=counting(MemoryStore.insert), replace=counting(MemoryStore.replace)):
        with pytest.raises(TimeoutError):
            send(app.client)
        with pytest.raises(StepError, match="up to 1,000 steps"):
            send(app.client)
    assert shop.ran == list(range(1000))
    assert sum(written) < 10 * 1000 * 500


@pytest.mark.parametrize("size", [1, 100 * 1024])
def test_many_results_come_back_from_every_store(shop, store_url, size):
    count, trouble = 70 if size == 1 else 8, once_then_fine()
    one = step(lambda n: shop.ran.append(n) or [n, "x" * size], name="one")
    app = shop(lambda: [one(n)[0] for n in range(count)] + [trouble() or count], store_url)
    send(app.client)
    assert (send(app.client).json, len(shop.ran)) == (list(range(count + 1)), count)


def test_older_checkpoints_live_as_long_as_their_key_and_a_lost_one_is_never_a_miss(shop):
    large = step(lambda: shop.ran.append(1) or "x" * 5000, name="large")
    app = shop(lambda: large() and fail(), ttl=100)
    with freeze_time() as clock:
        for _ in range(4):
            assert fate(send(app.client)) == 500
            clock.tick(99)
        for name, entry in list(shop.store.scan("idem:a:")):
            shop.store.delete(name, entry.value[:16])
        assert (fate(send(app.client)), shop.ran) == (UNKNOWN, [1])


def test_a_store_that_is_down_between_two_steps(shop):
    outage, b = ExitStack(), shop.step("b")
    a = shop.step("a", lambda: outage.enter_context(store_down(app)))

    def view():
        first = a()
        with suppress(Exception):
            return [first, b()]
        return "carried on"

    app = shop(view)
    with outage:
        assert (fate(send(app.client)), shop.ran) == ("store_unavailable", ["a"])
    wait_until(lambda: app.idem.key(shop.id).state != "running")
    assert send(app.client).json == ["a1", "b2"]


def test_a_worker_that_lost_its_claim_starts_no_other_step(shop):
    def stall():
        with freeze_time() as clock, ThreadPoolExecutor(1) as pool:
            clock.tick(31)
            assert pool.submit(send, app.test_client()).result().json == ["a2", "b3"]

    a, b = shop.step("a", once_then_fine(stall), repeatable=True), shop.step("b")
    app = shop(lambda: [a(), b()])
    assert (fate(send(app.client)), shop.ran) == ("in_progress", ["a", "a", "b"])
    assert send(app.client).json == ["a2", "b3"]


def test_outside_a_claim_or_inside_another_step_it_is_simply_called(shop):
    inner = step(lambda: object(), name="inner")
    app = shop(lambda: shop.step("outer", inner)(), required=False)
    assert type(inner()) is object
    assert (send(app.client, key=None).text, send(app.client).text) == ("outer1", "outer2")
    assert [each.name for each in app.idem.key(shop.id).steps] == ["outer"]


def test_steps_on_threads_side_by_side_are_an_error_on_the_first_attempt(shop):
    shop.propagate, began, go_on = True, threading.Event(), threading.Event()
    a, b = shop.step("a", lambda: began.set() or go_on.wait(60)), shop.step("b")

    def view():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(copy_current_request_context(a))
            try:
                return began.wait(60) and b()
            finally:
                go_on.set()

    with pytest.raises(StepError, match="'b' was started beside another"):
        send(shop(view).client)
    assert shop.ran == ["a"]


class TestAsync:
    @pytest.fixture
    def fetch(self, shop):
        @step(repeatable=True)
        async def fetch(number) -> int:
            await asyncio.sleep(0)
            shop.ran.append(number)
            return number

        return fetch

    def test_they_carry_on_after_a_kill(self, shop, fetch):
        async def view():
            return [await fetch(1), shop.step("plain")(), await fetch(2)]

        app = shop(view)
        with crash(app, step="plain"):
            send(app.client)
        assert (send(app.client).json, shop.ran) == ([1, "plain2", 2], [1, "plain", 2])

    def test_gather_is_an_error_except_inside_one_step(self, shop, fetch):
        async def both():
            return list(await asyncio.gather(fetch(1), fetch(2)))

        shop.propagate = True
        assert send(shop(step(both)).client).json == [1, 2]
        with pytest.raises(StepError, match="beside another"):
            send(shop(both).client, key="other")


def test_a_transaction_step_on_another_store_fails_loudly(shop):
    shop.propagate = True
    with pytest.raises(StepError, match="transaction=True, but its store is not an SQLAlchemyStore"):
        send(shop(lambda: shop.step("a", transaction=True)()).client)
    assert shop.ran == []


def test_notes_reach_later_attempts_and_recover(shop):
    seen = []

    def recover():
        seen.append(current_claim.notes)
        current_claim.note(asked=len(seen))
        return RUN_AGAIN if len(seen) > 1 else None

    def view():
        return current_claim.notes or current_claim.note(payment=UUID(int=1)) or fail()

    app = shop(view, resumable=False, recover=recover)
    assert [fate(send(app.client)) for _ in range(3)] == [500, UNKNOWN, 200]
    assert seen == [{"payment": str(UUID(int=1))}, {"payment": str(UUID(int=1)), "asked": 1}]


@pytest.mark.parametrize(("value", "error"), [(object(), TypeError), (2**70, TypeError), ("x" * 9000, ValueError)])
def test_a_note_that_cannot_be_stored(shop, value, error):
    def view():
        with pytest.raises(error, match="note"):
            current_claim.note(fact=value)
        return current_claim.notes

    assert send(shop(view).client).json == {}


def did_nothing():
    current_claim.release()
    fail()


@pytest.mark.parametrize(("options", "trouble"), [({}, did_nothing), ({"repeatable": True}, fail)])
def test_a_loop_that_tries_a_step_again_keeps_its_place(shop, options, trouble):
    charge, receipt, later = (
        shop.step("charge", once_then_fine(trouble), **options),
        shop.step("receipt"),
        once_then_fine(),
    )

    def view():
        for _ in range(3):
            with suppress(TimeoutError):
                return [charge(), receipt(), later() or 0]
            if "receipt" in shop.ran:
                fail()

    app = shop(view)
    assert (twice(app.client), shop.ran) == ([500, 200], ["charge", "charge", "receipt"])


def test_a_loop_over_items_does_not_take_one_for_another(shop):
    trouble, later = once_then_fine(), once_then_fine()
    notify = step(lambda who: shop.ran.append(who) or trouble() or who, name="notify", repeatable=True)

    def view():
        sent = []
        for who in "ab":
            with suppress(TimeoutError):
                sent.append(notify(who))
        return later() or sent

    app = shop(view)
    send(app.client)
    assert (send(app.client).json, shop.ran) == (["b"], ["a", "b"])


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_step_is_not_done_after_its_fallback(shop, repeatable):
    card = shop.step("card", once_then_fine(fail if repeatable else did_nothing), repeatable=repeatable)
    wallet, later = shop.step("wallet"), once_then_fine()

    def view():
        try:
            paid = card()
        except TimeoutError:
            paid = wallet()
        return later() or paid

    assert (twice(shop(view).client), shop.ran) == ([500, 200], ["card", "wallet"])


def test_steps_in_recover_are_remembered_and_one_that_was_cut_off_is_not_run(shop):
    a, b = shop.step("a"), shop.step("b", fail)
    app = shop(fail, resumable=False, recover=lambda: [a(), b()])
    assert ([fate(send(app.client)) for _ in range(4)], shop.ran) == ([500, 500, UNKNOWN, UNKNOWN], ["a", "b"])


def test_nor_after_a_fallback_that_was_cut_off(shop):
    card, wallet = shop.step("card", once_then_fine(did_nothing)), shop.step("wallet", repeatable=True)

    def view():
        with suppress(TimeoutError):
            return card()
        return wallet()

    app = shop(view)
    with crash(app, "inside", "wallet"):
        send(app.client)
    assert (fate(send(app.client)), shop.ran) == (200, ["card", "wallet", "wallet"])


def test_a_steps_own_stop_iteration_stays_one(shop):
    with pytest.raises(StopIteration):
        step(lambda: next(iter([])), name="first")()


def test_release_in_a_nested_step_does_not_speak_for_the_outer_one(shop):
    checkout = shop.step("checkout", shop.step("mail", did_nothing))
    assert (twice(shop(lambda: checkout()).client), shop.ran) == ([500, UNKNOWN], ["checkout", "mail"])


def test_keep_in_a_step_takes_back_its_release(shop):
    app = shop(lambda: shop.step("a", lambda: current_claim.release() or current_claim.keep() or fail())())
    assert twice(app.client) == [500, UNKNOWN]
    with app.app_context():
        assert [each.name for each in app.idem.key(shop.id).steps] == ["a"]


def in_a_pool(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def test_a_step_in_a_bare_thread_of_a_resumable_view_does_not_start(shop):
    shop.propagate = True
    with pytest.raises(StepError, match="thread that has no claim"):
        send(shop(lambda: in_a_pool(shop.step("pay"))).client)
    assert shop.ran == []
    assert in_a_pool(shop.step("script")) == "script1"


def test_a_step_may_call_steps_in_a_pool(shop):
    both = shop.step("both", lambda: in_a_pool(shop.step("inner")))
    assert (twice(shop(lambda: both()).client), shop.ran) == ([200, "replayed"], ["both", "inner"])


def test_an_observed_view_may_call_a_step_in_a_pool(shop):
    assert send(shop(lambda: in_a_pool(shop.step("pay")), mode="observe").client).text == "pay1"


@pytest.mark.parametrize("option", ["repeatable", "transaction"])
def test_a_steps_kind_is_true_or_false(option):
    with pytest.raises(ConfigurationError, match="True or False"):
        step(**{option: "false"})
