"""Races, crashes and outages, under an app's own routes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NoReturn, TypeVar
from unittest.mock import patch

from flask import Flask, has_request_context, request_finished

from .. import signals
from ..core.halts import WorkerDied
from ..core.record import Step
from ..core.run import Run
from ..core.steps import taking
from ..current import RUN, current_run, get_request
from ..errors import IdempotencyError
from ..functions.calls import METHOD, Call
from ..functions.once import functions_of
from ..options import Policy
from ..web.request.keys import wait_for
from ..web.runtime import runtime_of

T = TypeVar("T")

_SHORT_HOLD = 0.5
_LONG_HOLD = 5.0
_STORE_CALLS = (
    *("insert", "insert_pair", "insert_and_read", "read", "read_pair", "replace", "replace_soon", "delete"),
    *("schedule", "unschedule", "appointments"),
)


def race(app: Flask, send: Callable[[], T], times: int = 8) -> list[T]:
    """Call ``send`` from several threads at once, and return its results.

    A request that wins a key is held back until the others have met it, so even an instant view is raced::

        answers = race(app, lambda: app.test_client().post("/orders", headers=key))

    :param send: Sends one request, with a client of its own, or calls a ``once`` function. A refusal that it raises
        takes the place of its result.
    :param times: How many threads call it.
    """
    start = threading.Barrier(times)
    all_arrived = threading.Event()
    arrivals = itertools.count(1)

    def arrive() -> None:
        if next(arrivals) >= times:
            all_arrived.set()

    def hold(app: Flask, event: signals.KeyClaimed) -> None:
        arrive()
        policy = _policy_of(app, event)
        wait = max(wait_for(policy, source) for source in policy.key) if policy else 2 * _SHORT_HOLD
        # A duplicate that waits, or that is stuck behind a database lock, answers only after the winner.
        patience = _SHORT_HOLD if wait or (policy and policy.transaction) else _LONG_HOLD
        all_arrived.wait(min(patience, wait / 2 or patience))

    def run(_: int) -> Any:
        start.wait()
        try:
            return send()
        except IdempotencyError as refusal:
            return refusal
        finally:
            arrive()

    with signals.key_claimed.connected_to(hold, app), ThreadPoolExecutor(times) as pool:
        return list(pool.map(run, range(times)))


def _policy_of(app: Flask, event: signals.KeyClaimed) -> Policy | None:
    runtime = runtime_of(app)
    if event.method == METHOD:
        return next(
            (once.plan_in(runtime).policy for once in functions_of(runtime) if once.name == event.endpoint), None
        )
    return runtime.policy_at_gate(event.endpoint, event.method)


@contextmanager
def crash(
    app: Flask, when: Literal["before", "inside", "after"] = "after", step: str | Callable[..., Any] | None = None
) -> Iterator[None]:
    """The worker dies in the block's first request, or call of a ``once`` function, that gets as far as this point::

        with crash(app, "inside", step="charge"):
            client.post("/rides", json=ride, headers=key)

    The block ends there. The key is left as it would be once the dead worker's lease had run out.

    :param when: Just ``"before"`` or ``"after"`` the view, the function or the step. ``"inside"`` a step is its worst
        moment: its work is done, and its checkpoint not yet written.
    :param step: The step's name, or its function.
    :raises AssertionError: Nothing in the block got that far.
    """
    if when not in ("before", "after") and not (when == "inside" and step):
        raise ValueError(f"when must be 'before' or 'after', or 'inside' with a step, not {when!r}.")
    try:
        with _dying_at_step(when, getattr(step, "step_name", step)) if step else _dying_at_view(app, when):
            yield
    except WorkerDied:
        return
    raise AssertionError(f"Nothing crashed: nothing in the block won a key and got as far as {step or 'that'}.")


def _die(run: Run | None) -> NoReturn:
    if run is not None:  # What only the worker knew dies with it.
        run.is_released = False
        run.is_kept = run.is_kept and not run.claim.work.undo()
    raise WorkerDied


@contextmanager
def _dying_at_view(app: Flask, when: str) -> Iterator[None]:
    def after_request(app: Flask, **details: Any) -> None:
        if run := current_run():
            _die(run)

    def after_function(call: Call, run: Run, *args: Any) -> Any:
        is_in_a_view = has_request_context() and vars(get_request()).get(RUN)
        return finish(call, run, *args) if is_in_a_view else _die(run)

    finish = Call.finish
    with ExitStack() as stack:
        if when == "before":
            stack.enter_context(signals.key_claimed.connected_to(lambda app, event: _die(None), app))
        else:
            stack.enter_context(request_finished.connected_to(after_request, app))
            stack.enter_context(patch.object(Call, "finish", after_function))
        yield


@contextmanager
def _dying_at_step(when: str, name: object) -> Iterator[None]:
    def dying(checkpoint: Callable[..., None]) -> Callable[..., None]:
        def write(run: Run, step: Step, *args: Any, **options: Any) -> None:
            if step.name != name or when == "after":
                checkpoint(run, step, *args, **options)
            if step.name == name:
                _die(run)

        return write

    checkpoints = ["begin_step"] if when == "before" else ["end_step", "commit_step"]
    with patch.multiple(taking, **{each: dying(getattr(taking, each)) for each in checkpoints}):  # type: ignore[call-overload]
        yield


@contextmanager
def store_down(app: Flask) -> Iterator[None]:
    """Every call to the app's store fails during the block. Writes that were owed are made soon after it.

    For example: ``with store_down(app): assert client.post("/orders", headers=key).status_code == 503``.
    """

    def refuse(*args: object) -> NoReturn:
        raise ConnectionError("The test has cut the store off.")

    runtime = runtime_of(app)
    runtime.resolve()
    with patch.multiple(runtime.keyspace.store, create=True, **dict.fromkeys(_STORE_CALLS, refuse)):  # type: ignore[call-overload]
        yield
