"""Taking a step: a checkpoint before it, and its outcome after it, so that a later attempt can carry on from there."""

from __future__ import annotations

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from ...stores.base import StoreError
from ..claim import ClaimLostError
from ..errors import OwnError, ResultError, StepError
from ..flows import Flow
from ..halts import KILLS, PATCH_IT, Halt, Misfit, Postponed, halt_in
from ..record import Step
from ..run import Run
from .call import StepCall, step_of
from .log import Failure
from .recalling import check_same_call, recall
from .spec import Spec, hash_in

logger = logging.getLogger("flask_idem")

MAX_STEPS = 1000

#: Runs a step's body, and returns its result.
Action = Callable[[StepCall], Flow]


def _call_function(step: StepCall) -> Flow:
    value = yield step.call
    if step.spec.codec.has_not_begun(value):
        step.release()
        raise StepError(
            f"The step {step.spec.name!r} did not start: a plain decorator hides that it is async."
            " Put @step directly above the async def."
        )
    return value


def take_step(run: Run | None, spec: Spec, call: partial[Any], action: Action = _call_function) -> Flow:
    if run is None:
        _refuse_while_halting()
        return (yield from _skipping(spec, _call_plainly(call), "A call without a claim"))
    if spec.has_place and (outer := step_of(run)):
        return (yield from _inside_another(outer, spec, call, action))
    try:
        _note_what_is_being_handled(run)
        run.check_may_step()
        _check_may_start(run, spec)
        return (yield from (_take_turn if spec.has_place else _take)(run, spec, call, action))
    except BaseException as error:
        if _is_no_outcome(error):
            run.bar_steps(halt_in(error) or error)
        raise


def _refuse_while_halting() -> None:
    """Refuse a step in an ``except`` or ``finally`` block that is handling ``WorkflowPending``.

    The step could be a refund for work that a resumer will finish. With a claim, the run refuses such a step.
    """
    error = sys.exc_info()[1]
    if not isinstance(error, Exception) and (halt := halt_in(error)):
        raise halt


def _note_what_is_being_handled(run: Run) -> None:
    """Notice a halt or a cancellation whose ``except`` or ``finally`` block is calling this step."""
    error = sys.exc_info()[1]
    if error is run.handled_by_caller:
        return
    if halt := halt_in(error):  # A workflow is pending in a thread that has no claim.
        run.bar_steps(halt)
    elif isinstance(error, asyncio.CancelledError):
        run.steps.note_interruption()


def _is_no_outcome(error: BaseException) -> bool:
    """Whether the error is Flask-Idem's own, a kill or a halt, and so says nothing of the step.

    If it were saved as a failure, ``except Exception: refund()`` could undo a payment that was made.
    """
    return isinstance(error, (OwnError, *KILLS)) or halt_in(error) is not None


def _call_plainly(call: partial[Any]) -> Flow:
    return (yield call)


def _skipping(spec: Spec, flow: Flow, who: object) -> Flow:
    """The flow, with ``None`` in the place of the exception of a step that may be skipped."""
    try:
        return (yield from flow)
    except Exception as error:
        if not _is_skipped(spec, error, who):
            raise
        return None


def _is_skipped(spec: Spec, error: Exception, who: object) -> bool:
    if is_skipped := spec.skips and not _is_no_outcome(error):
        logger.error("%s goes on without the step %r, which failed.", str(who), spec.name, exc_info=error)
    return is_skipped


def _inside_another(outer: StepCall, spec: Spec, call: partial[Any], action: Action) -> Flow:
    """Run a step that is called inside another step. The inner step has no checkpoint."""
    run = outer.run
    inner = StepCall(run, spec, call, outer.started, run.is_kept, run.claim.writes.commits, outer)
    with inner.entered():
        flow = action(inner) if spec.has_own_claim else _call_plainly(call)
        result = yield from _skipping(spec, flow, run.claim.listener)
    outer.derived_inside |= inner.derived | inner.derived_inside
    return result


def _check_may_start(run: Run, spec: Spec) -> None:
    spec.codec.classes  # noqa: B018
    if run.has_ended:
        problem = "its claim has ended. Call it before the view or the function returns"
    elif not run.claim.terms.allows_steps:
        problem = "transaction=True would roll its checkpoint back. Use resumable=True, and @step(transaction=True)"
    elif spec.has_place and run.steps.position >= MAX_STEPS:
        problem = f"a run may have up to {MAX_STEPS:,} steps. Do several things in each"
    elif spec.transaction and (obstacle := run.claim.keyspace.store.transaction_obstacle()):
        problem = f"it has transaction=True, but {obstacle}"
    else:
        return
    raise StepError(f"The step {spec.name!r} did not start: {problem}.")


def _take_turn(run: Run, spec: Spec, call: partial[Any], action: Action) -> Flow:
    turn = run.steps.turn
    if not turn.acquire(blocking=False):
        raise StepError(
            f"The step {spec.name!r} was started beside another. Steps run one at a time, since their order must"
            " repeat. Run things side by side inside one step."
        )
    try:
        return (yield from _take(run, spec, call, action))
    finally:
        run.open_step = None
        turn.release()


def _take(run: Run, spec: Spec, call: partial[Any], action: Action) -> Flow:
    log = run.steps
    function = hash_in(run.root, spec.function)
    arguments = hash_in(run.root, spec.canonical_json(call))
    this_call = spec.name, function, call.args, call.keywords, arguments
    has_left_a_saved_failure = log.has_left_a_saved_failure
    index = log.take_place(this_call) if spec.has_place else log.take_index(this_call, function)
    known = log[index]
    if known is None and has_left_a_saved_failure:
        detail = f"After a saved failure, the code goes on to {spec.name!r}, where an earlier attempt took another way."
        run.stop(Misfit(detail, PATCH_IT))
    # Version 0.3.0 saved no keyed calls, so while steps that it saved lie ahead, an unknown call does not show that the
    # code has changed.
    if known is None and (later := log.next_saved_step) and not log.has_format_3_steps_ahead:
        detail = f"An earlier attempt came to the step {later.name!r} without this call of {spec.name!r}."
        run.stop(Misfit(detail, PATCH_IT))
    started = Step(index, spec.name, "started", function=function, arguments=arguments, began=_began(run, spec, known))
    step = StepCall(run, spec, call, started, run.is_kept, run.claim.writes.commits)
    if known and known.state != "undone":
        check_same_call(step, known)
        if known.state != "started":
            return recall(step, known, this_call)
        step.began_with_named_keys = known.arguments is None and not run.is_cleared
    run.before_step(run)
    _check_may_run(step, known)
    if spec.has_place:
        run.open_step = step
    try:
        return (yield from _in_transaction(step, action) if spec.transaction else _on_its_own(step, action))
    except BaseException as error:  # A timeout of asyncio or gevent is no Exception.
        note_failure(step, error, this_call)
        raise


def _began(run: Run, spec: Spec, known: Step | None) -> float:
    """When the step first began. A release starts the clock again for a step that has outlasted its limit."""
    now = time.time()
    if known is None or (known.state == "undone" and known.began is None):
        return now
    began = known.began or run.claim.record.created  # Version 0.3.0 kept only the time of the run.
    is_too_old = spec.repeat_for is not None and now - began > spec.repeat_for
    return now if is_too_old and run.is_cleared else began


def _check_may_run(step: StepCall, known: Step | None) -> None:
    run = step.run
    spec = step.spec
    if spec.repeat_for is not None and step.age > spec.repeat_for:
        run.stop_for_good(
            f"The step {spec.name!r} was cut off too long ago to be repeated: the other service may have forgotten"
            " its key."
        )
    is_cut_off = known is not None and known.state == "started"
    if is_cut_off and not spec.may_run_again and run.is_recovering and not run.is_cleared:
        run.stop_for_good(f"The step {spec.name!r} was cut off, and only RUN_AGAIN lets it run again.")


def _check_not_passed_over(step: StepCall) -> None:
    """An attempt that went on without this step may have done something else in its place, such as a refund."""
    if step.run.steps.is_passed_over(step.started):
        name = step.spec.name
        step.run.stop_for_good(f"An earlier attempt went on without the step {name!r}, so it is not done now.")


def note_failure(step: StepCall, error: BaseException, call: tuple[object, ...]) -> None:
    run = step.run
    log = run.steps
    spec = step.spec
    index = step.started.index
    if log[index] is None:  # The step was stopped before it began.
        return
    keeps_place = spec.may_run_again or step.did_nothing
    is_transient = spec.may_run_again and not spec.has_own_claim and not _is_no_outcome(error)
    log.note_failure(Failure(error, index, call if keeps_place else None, is_transient))
    if _is_no_outcome(error):
        return
    if isinstance(error, Exception) and step.age < spec.retry_for and run.may_be_resumed:
        detail = f"The step {spec.name!r} failed, and is to be tried again."
        run.stop(Postponed(detail, spec.retry_for - step.age), cause=error)
    outcome, dropped = step.failed(error)
    log.save_with_next(outcome, dropped)
    if outcome.changed_arguments and keeps_place:  # Another try would pass for a new call, and get a new key.
        run.stop_for_good(f"The step {spec.name!r} changed its argument in place, and then failed.")


def _on_its_own(step: StepCall, action: Action) -> Flow:
    run = step.run
    spec = step.spec
    started = step.started
    _check_not_passed_over(step)
    # A step that may be skipped counts as skipped until it has finished, so a kill inside it needs no further write.
    first = replace(started, state="skipped") if spec.skips else started
    yield partial(begin_step, run, first, at_most_once=not (spec.may_run_again or spec.skips))
    try:
        with step.entered():
            value = yield from _finishing(step, action)
    except Exception as error:
        if _is_skipped(spec, error, run.claim.listener):
            yield partial(end_step, run, first)
            return None
        if step.did_nothing:
            yield partial(end_step, run, replace(started, state="undone"))
        raise
    return value


def _finishing(step: StepCall, action: Action) -> Flow:
    run = step.run
    value = yield from action(step)
    try:
        finished, value = step.finished(value)
    except ResultError:
        if not step.spec.has_place:  # The call's own key still has the result.
            return value
        step.is_released = False
        run.needs_a_person = True  # The step has run but has no stored result, so no later attempt can get past it.
        yield partial(end_step, run, replace(step.started, state="finished"))
        raise
    if step.did_nothing:
        run.steps.save_with_next(replace(finished, did_nothing=True))
        finished = replace(step.started, state="undone")
    yield partial(end_step, run, finished)
    return value


def _in_transaction(step: StepCall, action: Action) -> Flow:
    run = step.run
    yield partial(begin_step, run, step.started, at_most_once=False)
    try:
        # These calls are not yielded, since the session belongs to the thread on which the step runs.
        with step.entered(), run.claim.writes.transaction(run.claim.store) as (flush, commit):
            step.commits_before = run.claim.writes.commits
            run.in_transaction = True
            finished, value = step.finished((yield from action(step)))
            _check_not_passed_over(step)
            flush()
            commit_step(run, finished, commit)
    except Exception:
        if not (run.in_transaction and step.has_committed):
            run.steps.put(replace(step.started, state="undone"))
        elif step.spec.repeat_for is None:  # It has committed on another connection, which no rollback takes back.
            run.steps.cut_off.add(step.started.index)
        raise
    finally:
        run.in_transaction = False
    return value


def begin_step(run: Run, started: Step, *, at_most_once: bool) -> None:
    log = run.steps
    with log.writing:
        known = log[started.index]
        log.put_outcomes()
        log.put(started)
        if at_most_once:
            log.cut_off.add(started.index)
        try:
            run.save()
        except (ClaimLostError, StoreError) as error:
            log.cut_off.discard(started.index)
            log.put(known or replace(started, state="undone", began=None))
            _halt(run, error)


def end_step(run: Run, step: Step) -> None:
    log = run.steps
    with log.writing:
        log.cut_off.discard(step.index)
        log.put(step)
        with suppress(ClaimLostError, StoreError):  # The next checkpoint, or the ending, saves this outcome.
            run.save()


def commit_step(run: Run, step: Step, commit: Callable[..., bool]) -> None:
    try:
        run.claim.save_step_with(step, commit)
    except (ClaimLostError, StoreError) as error:
        _halt(run, error)
    run.steps.put(step)


def _halt(run: Run, error: Exception) -> NoReturn:
    run.stop(Halt("store_unavailable" if isinstance(error, StoreError) else "in_progress"))
