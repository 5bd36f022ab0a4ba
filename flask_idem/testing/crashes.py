"""A worker that dies at a chosen point, or at each point in turn."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, NoReturn
from unittest.mock import patch
from uuid import uuid4

from flask import Flask, has_request_context, request_finished

from .. import signals
from ..core.halts import WorkerDied
from ..core.keyspace import Keyspace
from ..core.record import Step
from ..core.run import Run
from ..core.steps import taking
from ..core.steps.call import StepCall
from ..current import RUN, current_run, get_request
from ..functions.calls import Call
from ..operations.operations import Operations
from ..operations.records import KeyRecord
from ..web.declaring.startup import WebRuntime, runtime_of

_MOMENTS = ("before", "inside", "after")

#: Is asked as each step begins, and says whether the worker is to die at this one.
Choice = Callable[[Step], bool]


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
    name = getattr(step, "step_name", step)
    dying = _dying_at_step(when, lambda begun: begun.name == name) if step else _dying_at_view(app, when)
    with _until_it_dies(name or "that"), dying:
        yield


@contextmanager
def _until_it_dies(point: object) -> Iterator[None]:
    try:
        yield
    except WorkerDied:
        return
    raise AssertionError(f"Nothing crashed: nothing won a key and got as far as {point}.")


def _die(run: Run | None) -> NoReturn:
    if run is not None:  # What only the worker knew dies with it.
        run.is_released = False
        run.is_kept = run.is_kept and not run.claim.writes.mark_for_rollback()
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
def _dying_at_step(when: str, is_chosen: Choice) -> Iterator[None]:
    chosen: set[tuple[Run, int]] = set()
    begin_step = taking.begin_step

    def begin(run: Run, step: Step, *, at_most_once: bool) -> None:
        if is_chosen(step):
            chosen.add((run, step.index))
            if when == "before":
                _die(run)
        begin_step(run, step, at_most_once=at_most_once)

    def dying(checkpoint: Callable[..., None]) -> Callable[..., None]:
        def write(run: Run, step: Step, *args: Any) -> None:
            dies = (run, step.index) in chosen
            if when == "after" or not dies:
                checkpoint(run, step, *args)
            if dies:
                _die(run)

        return write

    def fail(step: StepCall, *details: Any) -> None:
        """A step that raises writes nothing, so a kill inside it and one after it are the same."""
        if (step.run, step.started.index) in chosen:
            _die(step.run)
        note_failure(step, *details)

    note_failure = taking.note_failure
    ends = {"end_step": dying(taking.end_step), "commit_step": dying(taking.commit_step), "note_failure": fail}
    with patch.multiple(taking, begin_step=begin, **ends):  # type: ignore[call-overload]
        yield


def every_crash(app: Flask, send: Callable[[], object]) -> None:
    """Kill the worker before, inside and after each call of each step in turn, and see that the run is finished::

        every_crash(app, lambda: app.test_client().post("/orders", json=order, headers=key))

    After each kill, a resumer takes any workflow, and then ``send`` is called again as the retry. Each kill has an
    empty part of the store to itself, so ``send`` uses one key throughout.

    :param send: Sends one request, or calls a ``once`` function or a workflow. It must take the same steps each time.
    :raises AssertionError: A run was not finished. The message says after which kill, and why.
    """
    runtime = runtime_of(app)
    runtime.resolve(warn=False)
    names: list[str] = []

    def only_note(step: Step) -> bool:
        names.append(step.name)
        return False

    with _empty_keyspace(runtime), _dying_at_step("before", only_note):
        send()
    if not names:
        raise AssertionError("Nothing crashed: send() took no step under a claim.")

    problems = []
    for (number, name), when in itertools.product(enumerate(names), _MOMENTS):
        for key in _unfinished_after(runtime, send, when, number):
            problems.append(f"- {when} step {number + 1}, {name!r}: {key.path} is not finished. {_why(key)}")
    if problems:
        raise AssertionError("\n".join(["A kill leaves the run unfinished:", *problems]))


def _unfinished_after(runtime: WebRuntime, send: Callable[[], object], when: str, number: int) -> list[KeyRecord]:
    ids: dict[str, None] = {}
    numbers = itertools.count()
    with (
        _empty_keyspace(runtime),
        signals.key_claimed.connected_to(lambda app, event: ids.setdefault(event.id), runtime.app),
    ):
        with _until_it_dies(f"step {number + 1}"), _dying_at_step(when, lambda step: next(numbers) == number):
            send()
        operations = Operations(runtime.app)
        for id in reversed(list(ids)):  # An inner workflow comes before the one that waits for it.
            if (key := operations.key(id)) and key.is_workflow:
                operations.resume(id)
        with suppress(Exception):  # The keys say what became of the retry.
            send()
        return [key for key in map(operations.key, ids) if key and key.state != "done"]


def _why(key: KeyRecord) -> str:
    if key.stuck_reason:
        return key.stuck_reason
    if cut_off := [step.name for step in key.steps if step.state == "cut_off" and not step.workflow]:
        return (
            f"The step {cut_off[-1]!r} was cut off. It must be repeatable, a transaction or skipped to go on from that."
        )
    return "It needs resumable=True, and a retry under the same key that succeeds."


@contextmanager
def _empty_keyspace(runtime: WebRuntime) -> Iterator[None]:
    keyspace = runtime.keyspace
    fresh = Keyspace(keyspace.store, f"crash-{uuid4().hex[:12]}")
    with patch.multiple(keyspace, prefix=fresh.prefix, due=fresh.due, stuck=fresh.stuck):
        yield
