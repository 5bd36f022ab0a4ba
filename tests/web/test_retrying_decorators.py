"""A decorator calls a view, a step or a function again, as tenacity does after an exception."""

import asyncio
import inspect
from contextlib import suppress
from functools import cache, wraps

import pytest
from flask import Flask

from flask_idem import Idempotency, IdempotencyError, current_claim, step

from .helpers import once_then_fine, send, twice
from .test_steps import UNKNOWN

PAYERS = set()


def trying_twice(function):
    @wraps(function)
    def again(*args):
        with suppress(OSError):
            return function(*args)
        return function(*args)

    return again


def provider(*outcomes):
    """A call that meets each of these in turn, and then succeeds; and a list of what it has charged."""
    script, charges = list(outcomes), []

    def charge(*args):
        outcome = script.pop(0) if script else "paid"
        if outcome == "refused":
            current_claim.release()
            raise ConnectionRefusedError
        charges.append(outcome)
        if outcome == "timed out":
            raise TimeoutError
        return "paid"

    return charge, charges


def result_of(job):
    try:
        return job(1)
    except IdempotencyError as refusal:
        return refusal.reason
    except OSError:
        return "error"


def once(function, **options):
    app = Flask(__name__)
    app.testing = True
    return Idempotency(app, store="memory://").once("job", **options)(function)


@pytest.mark.parametrize("what", ["view", "step", "function"])
@pytest.mark.parametrize(
    ("outcomes", "answers", "results"),
    [
        (["refused"], [200, "replayed"], ["paid", "paid"]),
        (["refused", "refused"], [500, 200], ["error", "paid"]),
        (["refused", "timed out"], [500, UNKNOWN], ["error", UNKNOWN]),
        (["timed out", "refused"], [500, UNKNOWN], ["error", UNKNOWN]),
    ],
)
def test_a_release_counts_only_if_every_call_has_one(shop, what, outcomes, answers, results):
    charge, charges = provider(*outcomes)
    tried = trying_twice(charge)
    if what == "function":
        job = once(tried)
        assert [result_of(job), result_of(job)] == results
    else:
        pay = step(tried)
        app = shop(lambda: pay()) if what == "step" else shop(tried, resumable=False)
        assert twice(app.client) == answers
    assert len(charges) == 1


@pytest.mark.parametrize("what", ["view", "step", "function"])
@pytest.mark.parametrize(("first", "may_run"), [(ConnectionRefusedError, True), (TimeoutError, False)])
def test_so_it_is_for_a_release_in_a_decorator_further_in(shop, what, first, may_run):
    trouble = iter([first, ConnectionRefusedError])

    def charge(*args):
        if error := next(trouble, None):
            raise error
        return "paid"

    @trying_twice
    @wraps(charge)
    def careful(*args):
        try:
            return charge(*args)
        except ConnectionRefusedError:
            current_claim.release()
            raise

    if what == "function":
        job = once(careful)
        assert [result_of(job), result_of(job)] == ["error", "paid" if may_run else UNKNOWN]
    else:
        pay = step(careful)
        app = shop(lambda: pay()) if what == "step" else shop(careful, resumable=False)
        assert twice(app.client) == [500, 200 if may_run else UNKNOWN]


def test_a_function_with_a_decorator_may_be_a_covered_view():
    app = Flask(__name__)
    idem = Idempotency(app, store="memory://")
    app.post("/")(idem.once("pay", key=lambda: 1)(trying_twice(lambda: "paid")))
    idem.cover()
    assert send(app.test_client()).text == "paid"


def test_a_decorator_further_in_that_is_an_object_hides_no_second_call():
    charge, charges = provider("refused", "timed out")
    job = once(trying_twice(cache(charge)))
    assert ([result_of(job), result_of(job)], charges) == (["error", UNKNOWN], ["timed out"])


@pytest.mark.parametrize("what", ["view", "step", "function"])
def test_a_decorator_sees_the_function_that_it_was_given(what):
    def pay(order: int):
        return str(order)

    def looks_of(function):
        code = function.__code__
        names = inspect.getfullargspec(function).args, code.co_varnames[: code.co_argcount]
        return names, function.__module__, repr(function), inspect.isfunction(function), function in PAYERS

    def decorate(function):
        @wraps(function)
        def looking(*args, **kwargs):
            seen.append(looks_of(function))
            function.calls += 1
            return function(*args, **kwargs)

        return looking

    seen, pay.calls = [], 0
    PAYERS.add(pay)
    if what == "view":
        app = Flask(__name__)
        app.post("/<int:order>")(decorate(pay))
        Idempotency(app, store="memory://").cover()
        assert twice(app.test_client(), "/7") == [200, "replayed"]
    else:
        assert (step if what == "step" else once)(decorate(pay))(7) == "7"
    assert (seen[0], pay.calls) == (looks_of(pay), len(seen))


def test_so_it_is_for_an_async_step(shop):
    charge, charges = provider("refused", "timed out")

    async def pay():
        return charge()

    @step
    @wraps(pay)
    async def tried():
        with suppress(OSError):
            return await pay()
        return await pay()

    assert (twice(shop(lambda: asyncio.run(tried())).client), charges) == ([500, UNKNOWN], ["timed out"])


def test_a_functions_second_call_repeats_no_finished_step(shop):
    charge, mail = shop.step("charge"), shop.step("mail", once_then_fine(), repeatable=True)
    job = once(trying_twice(lambda order: [charge(), mail()]), resumable=True)
    assert ([result_of(job), job(1)], shop.ran) == (["in_progress", ["charge1", "mail3"]], ["charge", "mail", "mail"])


def test_nor_a_step_that_is_the_whole_function_and_was_cut_off(shop):
    charge, charges = provider("timed out")
    job = once(trying_twice(step(charge)), resumable=True)
    assert ([result_of(job), result_of(job)], charges) == ([UNKNOWN, UNKNOWN], ["timed out"])


@pytest.mark.parametrize(("statuses", "fates"), [([201, None, 201], [201, "replayed"]), ([503, 201], [422, UNKNOWN])])
def test_a_success_counts_whatever_calls_came_before_it(shop, statuses, fates):
    def view():
        if (status := next(script)) is None:
            raise TimeoutError
        return "", status

    @wraps(view)
    def insisting():
        for _ in statuses[1:]:
            with suppress(TimeoutError):
                view()
        result = view()
        return result if fates[0] == 201 else ("", 422)

    script = iter(statuses * 2)
    assert twice(shop(insisting, resumable=False).client) == fates


@pytest.mark.parametrize(("status", "fates"), [(504, [504, 200]), (408, [408, 200])])
def test_a_step_that_a_timeout_cancels_was_cut_off_and_keeps_its_place(shop, status, fates):
    slow = [True, True]

    @step(repeatable=True)
    async def charge():
        if slow and slow.pop():
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        return "paid"

    async def view():
        for _ in range(2):
            with suppress(asyncio.CancelledError):
                return await asyncio.ensure_future(charge())
        return "", status

    app = shop(view)
    assert twice(app.client) == fates
    assert app.idem.key(shop.id).attempt == 2
