"""A step: a checkpoint before it, and its result after it, so that a later attempt can carry on from there."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

from msgspec import field
from msgspec.structs import replace

from ...stores.base import StoreError
from ..claim import ClaimLostError
from ..digests import digest
from ..errors import ResultError, StepError
from ..flows import Flow
from ..keyspace import derive_key
from ..record import Step
from ..run import RESUMABLE, Releasable, Run
from .results import UNFIT, Codec

MAX_STEPS = 1000

_HASH_BYTES = 12


class Spec(NamedTuple):
    """A step, as it was declared."""

    name: str
    repeatable: bool
    transaction: bool
    codec: Codec
    #: The function's qualified name. Empty where the step was given a name.
    function: str
    #: A call's arguments, in one spelling. Empty where they are not to be compared.
    spell: Callable[[partial[Any]], bytes]


class StepCall(Releasable):
    """One call of a step, while it runs."""

    run: Run
    spec: Spec
    started: Step
    #: Whether ``keep()`` was called before this step. A ``release()`` in the step does not take that back.
    was_kept: bool
    outer: StepCall | None = None
    #: Version 0.2.0 began this call, and that version had no keys without a name.
    began_with_named_keys: bool = False
    #: Hashes of the names that this call has given to ``derive_key``, and those that its finished inner steps have.
    derived: set[bytes] = field(default_factory=set)
    derived_inside: set[bytes] = field(default_factory=set)

    def release(self) -> None:
        if self._may_release:
            self.is_released = True
            self.run.is_kept = self.was_kept

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        _under_way.add(self)
        try:
            yield
        finally:
            _under_way.discard(self)
            _current.reset(token)

    def key_named(self, name: str) -> str:
        mark = digest(self.spec.name, name)[:_HASH_BYTES]
        if self._has_spent(mark):
            raise StepError(
                f"An earlier call of the step {self.spec.name!r} has used derive_key({name!r}), so the other service"
                " would take this call for a retry. Leave the name out, or derive the key in the view and pass it in,"
                " with a name for each call: derive_key(f'pay-{id}')."
            )
        self.derived.add(mark)
        return derive_key(self.run.root, name)

    def _has_spent(self, mark: bytes) -> bool:
        return mark in self.derived_inside or (self.outer._has_spent(mark) if self.outer else mark in self.run.derived)

    def own_key(self) -> str:
        run = self.run
        this = self.started
        if self.outer is not None:
            raise StepError(
                f"The step {self.spec.name!r} is inside another, so it has no checkpoint and no key of its own. Call it"
                " from the view, or give derive_key() a name for each call."
            )
        if self.began_with_named_keys:
            run.stop_for_good(f"The step {this.name!r} was cut off before its derive_key() lost its name.")
        if any(run.steps.get(index) == replace(this, index=index) for index in run.raised.keys() - {this.index}):
            raise StepError(
                f"An earlier call of the step {this.name!r} failed, and this one may or may not be the same again. Try"
                " a step again at once, and with the very same arguments."
            )
        return derive_key(run.root, (this.index,))

    def finish(self, value: object) -> tuple[Step, Any]:
        """The checkpoint for this result, and the result as every attempt will see it."""
        run = self.run
        if self.spec.codec.has_not_begun(value):
            self.release()
            raise StepError(
                f"The step {self.spec.name!r} did not start: a plain decorator hides that it is async."
                " Put @step directly above the async def."
            )
        data, value = self.spec.codec.round_trip(value, run.claim.terms.max_result_bytes - run.result_bytes)
        run.result_bytes += len(data)
        finished = run.claim.keyspace.finish_step(self.started, data, run.root)
        return replace(finished, derived=tuple(self.derived | self.derived_inside)), value


_current: ContextVar[StepCall | None] = ContextVar("flask_idem.step", default=None)
# Of the whole process.
_under_way: set[StepCall] = set()


def step_of(run: Run) -> StepCall | None:
    """The step of this run that the caller is inside."""
    step = _current.get()
    return step if step is not None and step.run is run else None


def key_for(run: Run, name: str | None) -> str:
    """What ``current_claim.derive_key(name)`` gives."""
    step: StepCall | None = step_of(run) or run.open_step
    if step is None:
        return derive_key(run.root, name)
    return step.own_key() if name is None else step.key_named(name)


def refuse_stray(spec: Spec) -> None:
    """A bare thread can't tell whose it is. It may be a resumable run's, unless a step could have started it."""
    if RESUMABLE and not _under_way and threading.current_thread() is not threading.main_thread():
        raise StepError(
            f"The step {spec.name!r} was called in a thread that has no claim, where it would not be saved. Call it"
            " from the view, or use the thread inside a step."
        )


def take_step(run: Run | None, spec: Spec, call: partial[Any]) -> Flow:
    if run is None:
        return (yield call)
    if outer := step_of(run):  # A step inside another has no checkpoint.
        inner = StepCall(run, spec, outer.started, run.is_kept, outer)
        with inner.entered():
            result = yield call
        outer.derived_inside |= inner.derived | inner.derived_inside
        return result
    if run.halt is not None:
        raise run.halt
    if not run.turn.acquire(blocking=False):
        raise StepError(
            f"The step {spec.name!r} was started beside another. Steps run one at a time, since their order must"
            " repeat. Run things side by side inside one step."
        )
    try:
        return (yield from _take_turn(run, spec, call))
    finally:
        run.open_step = None
        run.turn.release()


def _take_turn(run: Run, spec: Spec, call: partial[Any]) -> Flow:
    _check_may_start(run, spec)
    this_call = spec.name, call.args, call.keywords
    # A loop that tries a step again keeps its place, or a later attempt would try once more than this one did.
    index = run.position - _is_same(this_call, run.failed_call)
    started = Step(
        index, spec.name, "started", None, False, hash_in(run.root, spec.function), hash_in(run.root, spec.spell(call))
    )
    step = run.open_step = StepCall(run, spec, started, run.is_kept)
    run.position = index + 1
    run.failed_call = None
    if run.idle_step is not None:  # The run goes on from that step's result, so a later attempt must get it too.
        run.log(run.idle_step)
        run.idle_step = None
    if (known := run.steps.get(index)) and known.state != "undone":
        _check_same_call(run, known, started)
        if known.state == "finished":
            return _recall(run, spec, known)
        step.began_with_named_keys = known.arguments is None and not run.is_cleared
    try:
        return (yield from _in_transaction(step, call) if spec.transaction else _on_its_own(step, call))
    except BaseException as error:  # A timeout of asyncio or gevent is no Exception.
        run.raised.setdefault(index, type(error))
        if spec.repeatable or spec.transaction or not run.is_started(index):
            run.failed_call = this_call
        raise


def _is_same(call: object, other: object) -> bool:
    with suppress(Exception):  # Arrays, for one, refuse to say.
        return bool(call == other)
    return False


def hash_in(root: str, text: str | bytes) -> bytes:
    return digest(root, text)[:_HASH_BYTES] if text else b""


def _check_may_start(run: Run, spec: Spec) -> None:
    spec.codec.classes  # noqa: B018
    if run.has_ended:
        problem = "its claim has ended. Call it before the view or the function returns"
    elif not run.claim.terms.allows_steps:
        problem = "transaction=True would roll its checkpoint back. Use resumable=True, and @step(transaction=True)"
    elif run.position >= MAX_STEPS:
        problem = f"a run may have up to {MAX_STEPS:,} steps. Do several things in each"
    elif spec.transaction and (obstacle := run.claim.keyspace.store.transaction_obstacle()):
        problem = f"it has transaction=True, but {obstacle}"
    else:
        return
    raise StepError(f"The step {spec.name!r} did not start: {problem}.")


def _check_same_call(run: Run, known: Step, step: Step) -> None:
    """Otherwise this call would get another's result, or its key at the other service."""
    if known.name != step.name:
        run.stop_for_good(f"An earlier attempt took the step {known.name!r} where this one takes {step.name!r}.")
    if run.is_cleared and known.state != "finished":
        return
    if known.function and step.function and known.function != step.function:
        run.stop_for_good(f"An earlier attempt took the step {step.name!r} with another function of that name.")
    if known.arguments and step.arguments and known.arguments != step.arguments:
        run.stop_for_good(f"An earlier attempt took the step {step.name!r} with other arguments.")


def _check_not_passed_over(run: Run, step: Step) -> None:
    """An attempt that went on without this step may have done something else in its place, such as another payment."""
    if step.index < run.last_recorded and not run.is_cleared:
        run.stop_for_good(f"An earlier attempt went on without the step {step.name!r}, so it is not done now.")


def _recall(run: Run, spec: Spec, step: Step) -> Any:
    run.has_stepped = True
    run.derived.update(step.derived)
    if (data := run.claim.keyspace.unseal(step.result, step.encrypted, run.root, step.index)) is not None:
        run.result_bytes += len(data)
        with suppress(*UNFIT):
            return spec.codec.decode(data)
    run.stop_for_good(f"The step {spec.name!r} has run, but its result was not kept, or can't be read.")


def _on_its_own(step: StepCall, call: Callable[[], Any]) -> Flow:
    run = step.run
    started = step.started
    at_most_once = not step.spec.repeatable
    _check_not_passed_over(run, started)
    if at_most_once and run.is_started(started.index) and run.is_recovering and not run.is_cleared:
        run.stop_for_good(f"The step {started.name!r} was cut off, and only RUN_AGAIN lets it run again.")
    yield partial(begin_step, run, started, at_most_once)
    commits = run.claim.work.commits
    has_returned = False
    try:
        with step.entered():
            value = yield call
        has_returned = True
        finished, value = step.finish(value)
    except Exception as error:
        if has_returned and isinstance(error, ResultError):  # It has run, and no later attempt can get past it.
            run.cut_off += 1
            yield partial(end_step, run, replace(started, state="finished"), at_most_once)
        elif step.is_released and run.claim.work.commits == commits:
            yield partial(end_step, run, replace(started, state="undone"), at_most_once)
        raise
    if step.is_released and run.claim.work.commits == commits:
        run.idle_step = finished
        finished = replace(started, state="undone")
    yield partial(end_step, run, finished, at_most_once)
    return value


def _in_transaction(step: StepCall, call: Callable[[], Any]) -> Flow:
    run = step.run
    yield partial(begin_step, run, step.started, False)
    commits = None
    try:
        # These calls are not yielded, since the session belongs to the thread on which the step runs.
        with step.entered(), run.claim.work.transaction(run.claim.store) as (flush, commit):
            commits = run.claim.work.commits
            run.in_transaction = True
            finished, value = step.finish((yield call))
            _check_not_passed_over(run, finished)
            flush()
            commit_step(run, finished, commit)
    except Exception:
        if commits in (None, run.claim.work.commits):
            run.log(replace(step.started, state="undone"))
        else:  # It has committed on another connection, which no rollback takes back.
            run.cut_off += not step.spec.repeatable
        raise
    finally:
        run.in_transaction = False
    return value


def begin_step(run: Run, started: Step, at_most_once: bool) -> None:
    known = run.steps.get(started.index)
    run.cut_off += at_most_once
    run.log(started)
    try:
        run.save()
    except (ClaimLostError, StoreError) as error:
        run.cut_off -= at_most_once
        run.log(known or replace(started, state="undone"))
        _halt(run, error)


def end_step(run: Run, step: Step, at_most_once: bool) -> None:
    run.cut_off -= at_most_once
    run.log(step)
    with suppress(ClaimLostError, StoreError):  # The next checkpoint, or the ending, carries it.
        run.save()


def commit_step(run: Run, step: Step, commit: Callable[..., bool]) -> None:
    try:
        with run.claim.saving_elsewhere(step) as write:
            if not run.claim.call("replace", commit, write):
                raise run.claim.lose()
    except (ClaimLostError, StoreError) as error:
        _halt(run, error)
    run.log(step)


def _halt(run: Run, error: Exception) -> NoReturn:
    run.stop("store_unavailable" if isinstance(error, StoreError) else "in_progress")
