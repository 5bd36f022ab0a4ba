"""A step: a checkpoint before it, and its result after it, so that a later attempt can carry on from there."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from ..stores.base import StoreError
from ..stores.work import transaction_obstacle
from .claim import ClaimLostError
from .digests import digest
from .flows import Flow
from .keyspace import derive_key
from .record import Step
from .results import UNFIT, Codec, ResultError
from .run import RESUMABLE, Callee, Halt, Run

MAX_STEPS = 1000

_HASH_BYTES = 12


class StepError(RuntimeError):
    """A step was called where it can't be protected, and did not start."""


class Spec(NamedTuple):
    name: str
    repeatable: bool
    transaction: bool
    codec: Codec
    #: The function's qualified name. Empty where the step was given a name.
    function: str
    #: A call's arguments, in one spelling. Empty where they are not to be compared.
    spell: Callable[[partial[Any]], bytes]


class _Inside(Callee):
    """One call of a step, while it runs."""

    #: Version 0.2.0 began this step, and it had no keys without a name.
    began_with_named_keys = False

    def __init__(self, run: Run, name: str, index: int, outer: _Inside | None = None) -> None:
        self.run = run
        self.name = name
        self.index = index
        self.outer = outer
        #: Hashes of the names that this call has given to ``derive_key``, and those that its finished inner steps have.
        self.derived: set[bytes] = set()
        self.derived_inside: set[bytes] = set()
        self._was_kept = run.kept

    def release(self) -> None:
        if self.may_disclaim:
            self.disclaimed, self.run.kept = True, self._was_kept

    def has_spent(self, mark: bytes) -> bool:
        return mark in self.derived_inside or (self.outer.has_spent(mark) if self.outer else mark in self.run.derived)


_inside: ContextVar[_Inside | None] = ContextVar("flask_idem.step", default=None)
# Of the whole process.
_under_way: set[_Inside] = set()


@contextmanager
def _entering(inside: _Inside) -> Iterator[None]:
    token = _inside.set(inside)
    _under_way.add(inside)
    try:
        yield
    finally:
        _under_way.discard(inside)
        _inside.reset(token)


def key_for(run: Run, name: str | None) -> str:
    """``current_claim.derive_key(name)``."""
    inside = step_of(run) or run.open_step
    if inside is None:
        return derive_key(run.root, name)
    if name is None:
        return _own_key(inside)
    mark = digest(inside.name, name)[:_HASH_BYTES]
    if inside.has_spent(mark):
        raise StepError(
            f"An earlier call of the step {inside.name!r} has used derive_key({name!r}), so the other service would"
            " take this call for a retry. Leave the name out, or derive the key in the view and pass it in,"
            " with a name for each call: derive_key(f'pay-{id}')."
        )
    inside.derived.add(mark)
    return derive_key(run.root, name)


def _own_key(inside: _Inside) -> str:
    run = inside.run
    if inside.outer is not None:
        raise StepError(
            f"The step {inside.name!r} is inside another, so it has no checkpoint and no key of its own. Call it from"
            " the view, or give derive_key() a name for each call."
        )
    if inside.began_with_named_keys:
        stop_for_good(run, f"The step {inside.name!r} was cut off before its derive_key() lost its name.")
    this = run.steps[inside.index]
    failed = [run.steps[index] for index in run.raised if index != inside.index and run.is_started(index)]
    if any(step.name == this.name and step.arguments == this.arguments for step in failed):
        raise StepError(
            f"An earlier call of the step {inside.name!r} failed, and this one may or may not be the same again. Try"
            " a step again at once, and with the very same arguments."
        )
    return derive_key(run.root, (inside.index,))


def refuse_stray(spec: Spec) -> None:
    """A bare thread can't tell whose it is. It may be a resumable run's, unless a step could have started it."""
    if RESUMABLE and not _under_way and threading.current_thread() is not threading.main_thread():
        raise StepError(
            f"The step {spec.name!r} was called in a thread that has no claim, where it would not be saved. Call it"
            " from the view, or use the thread inside a step."
        )


def step_of(run: Run) -> _Inside | None:
    """The step of this run that the caller is inside."""
    inside = _inside.get()
    return inside if inside is not None and inside.run is run else None


def take_step(run: Run | None, spec: Spec, call: partial[Any]) -> Flow:
    if run is None:
        return (yield call)
    if outer := step_of(run):
        return (yield from _within(outer, spec, call))
    if run.halt is not None:
        raise run.halt
    if not run.turn.acquire(blocking=False):
        raise StepError(
            f"The step {spec.name!r} was started beside another. Steps run one at a time, since their order must"
            " repeat. Run things side by side inside one step."
        )
    try:
        _check(run, spec)
        function = _hash(run, spec.function)
        arguments = _hash(run, spec.spell(call))
        # A loop that tries a step again keeps its place, or a later attempt would try once more than this one did.
        this_call = spec.name, call.args, call.keywords
        index = run.position - is_same(this_call, run.failed_call)
        known, run.position, run.failed_call = run.steps.get(index), index + 1, None
        if run.idle_step is not None:  # The run goes on from its result, which a later attempt must then get too.
            run.log(run.idle_step)
            run.idle_step = None
        started = Step(index, spec.name, "started", function=function, arguments=arguments)
        inside = run.open_step = _Inside(run, spec.name, index)
        if known is not None and known.state != "undone":
            _check_same_call(run, known, started)
            if known.state == "finished":
                return _recall(run, spec, known)
            inside.began_with_named_keys = known.arguments is None and not run.cleared
        try:
            return (yield from (_in_transaction if spec.transaction else _on_its_own)(inside, spec, started, call))
        except BaseException as error:  # A timeout of asyncio or gevent is no Exception.
            run.raised.setdefault(index, type(error))
            if spec.repeatable or spec.transaction or not run.is_started(index):
                run.failed_call = this_call
            raise
    finally:
        run.open_step = None
        run.turn.release()


def _within(outer: _Inside, spec: Spec, call: partial[Any]) -> Flow:
    """A step inside another has no checkpoint. Its ``release()`` speaks of itself, not of the step around it."""
    inside = _Inside(outer.run, spec.name, outer.index, outer)
    with _entering(inside):
        result = yield call
    outer.derived_inside |= inside.derived | inside.derived_inside
    return result


def _hash(run: Run, text: str | bytes) -> bytes:
    return digest(run.root, text)[:_HASH_BYTES] if text else b""


def _check_same_call(run: Run, known: Step, step: Step) -> None:
    """Otherwise this call would get another's result, or its key at the other service."""
    if known.name != step.name:
        stop_for_good(run, f"An earlier attempt took the step {known.name!r} where this one takes {step.name!r}.")
    if run.cleared and known.state != "finished":
        return
    if known.function and step.function and known.function != step.function:
        stop_for_good(run, f"An earlier attempt took the step {step.name!r} with another function of that name.")
    if known.arguments and step.arguments and known.arguments != step.arguments:
        stop_for_good(run, f"An earlier attempt took the step {step.name!r} with other arguments.")


def is_same(call: object, other: object) -> bool:
    with suppress(Exception):  # Arrays, for one, refuse to say.
        return bool(call == other)
    return False


def _check_not_passed_over(run: Run, spec: Spec, index: int) -> None:
    """An attempt that went on without this step may have done something else in its place, such as another payment."""
    if index < run.last_recorded and not run.cleared:
        stop_for_good(run, f"An earlier attempt went on without the step {spec.name!r}, so it is not done now.")


def _check(run: Run, spec: Spec) -> None:
    spec.codec.classes  # noqa: B018
    if run.ended:
        problem: str | None = "its claim has ended. Call it before the view or the function returns"
    elif not run.terms.allows_steps:
        problem = "transaction=True would roll its checkpoint back. Use resumable=True, and @step(transaction=True)"
    elif run.position >= MAX_STEPS:
        problem = f"a run may have up to {MAX_STEPS:,} steps. Do several things in each"
    else:
        obstacle = transaction_obstacle(run.claim.place.keyspace.store) if spec.transaction else None
        problem = obstacle and f"it has transaction=True, but {obstacle}"
    if problem:
        raise StepError(f"The step {spec.name!r} did not start: {problem}.")


def _recall(run: Run, spec: Spec, step: Step) -> Any:
    run.stepped = True
    run.derived.update(step.derived)
    if (data := run.claim.place.keyspace.unseal(step.result, step.encrypted, run.root, step.index)) is not None:
        run.result_bytes += len(data)
        with suppress(*UNFIT):
            return spec.codec.decode(data)
    stop_for_good(run, f"The step {spec.name!r} has run, but its result was not kept, or can't be read.")


def _on_its_own(inside: _Inside, spec: Spec, started: Step, call: Callable[[], Any]) -> Flow:
    run = inside.run
    index = started.index
    _check_not_passed_over(run, spec, index)
    at_most_once = not spec.repeatable
    if at_most_once and run.is_started(index) and run.recovering and not run.cleared:
        stop_for_good(run, f"The step {spec.name!r} was cut off, and only RUN_AGAIN lets it run again.")
    yield partial(begin_step, run, started, at_most_once)
    commits = run.work.commits
    try:
        with _entering(inside):
            value = yield call
        _require_begun(inside, spec, value)
    except Exception:
        if inside.disclaimed and run.work.commits == commits:
            yield partial(end_step, run, replace(started, state="undone"), at_most_once)
        raise
    try:
        step, value = _finished(inside, spec, started, value)
    except ResultError:
        # It has run, and no later attempt can get past it.
        run.cut_off += 1
        yield partial(end_step, run, replace(started, state="finished"), at_most_once)
        raise
    if inside.disclaimed and run.work.commits == commits:
        run.idle_step, step = step, replace(started, state="undone")
    yield partial(end_step, run, step, at_most_once)
    return value


def _in_transaction(inside: _Inside, spec: Spec, started: Step, call: Callable[[], Any]) -> Flow:
    run = inside.run
    index = started.index
    store = run.claim.slot.store
    # A previous store can't join the commit, and so must take this for a step that runs at most once.
    at_most_once = any(claim.slot.store is not store for claim in run.claims)
    yield partial(begin_step, run, started, at_most_once)
    commits = None
    try:
        # Not yielded: the session belongs to the thread on which the step runs.
        with _entering(inside), run.work.transaction(store) as (flush, commit):
            commits, run.in_transaction = run.work.commits, True
            value = yield call
            _require_begun(inside, spec, value)
            step, value = _finished(inside, spec, started, value)
            _check_not_passed_over(run, spec, index)
            flush()
            commit_step(run, step, commit)
    except Exception:
        run.cut_off -= at_most_once
        if commits in (None, run.work.commits):
            run.log(replace(started, state="undone"))
        else:  # It has committed on another connection, which no rollback takes back.
            run.cut_off += not spec.repeatable
        raise
    finally:
        run.in_transaction = False
    if at_most_once:
        yield partial(end_step, run, step, at_most_once)
    return value


def _require_begun(inside: _Inside, spec: Spec, value: object) -> None:
    if spec.codec.has_not_begun(value):
        inside.release()
        raise StepError(
            f"The step {spec.name!r} did not start: a plain decorator hides that it is async."
            " Put @step directly above the async def."
        )


def _finished(inside: _Inside, spec: Spec, started: Step, value: object) -> tuple[Step, Any]:
    run = inside.run
    keyspace = run.claim.place.keyspace
    data, value = spec.codec.round_trip(value, run.terms.max_result_bytes - run.result_bytes)
    run.result_bytes += len(data)
    result = keyspace.seal(data, run.root, started.index)
    derived = tuple(inside.derived | inside.derived_inside)
    return replace(started, state="finished", result=result, encrypted=keyspace.encrypts, derived=derived), value


def begin_step(run: Run, started: Step, at_most_once: bool) -> None:
    run.cut_off += at_most_once
    known = run.steps.get(started.index)
    run.log(started)
    try:
        run.save()
    except (ClaimLostError, StoreError) as error:
        run.cut_off -= at_most_once
        run.log(known or replace(started, state="undone"))
        _halt(run, error)


def end_step(run: Run, step: Step, at_most_once: bool) -> None:
    run.cut_off -= at_most_once
    run.stepped |= step.state == "finished"
    run.derived.update(step.derived)
    run.log(step)
    with suppress(ClaimLostError, StoreError):  # The next checkpoint, or the ending, carries it.
        run.save()


def commit_step(run: Run, step: Step, commit: Callable[..., bool]) -> None:
    slot = run.claim.slot
    try:
        with ExitStack() as stack:
            here = [claim for claim in run.claims if claim.slot.store is slot.store]
            if not slot.call("replace", commit, *(stack.enter_context(each.saving_elsewhere(step)) for each in here)):
                raise run.claim.lose()
    except (ClaimLostError, StoreError) as error:
        _halt(run, error)
    run.stepped = True
    run.derived.update(step.derived)
    run.log(step)


def _halt(run: Run, error: Exception) -> NoReturn:
    run.halt = Halt("store_unavailable" if isinstance(error, StoreError) else "in_progress")
    raise run.halt from error


def stop_for_good(run: Run, detail: str) -> NoReturn:
    run.cut_off += 1
    run.halt = Halt("outcome_unknown", detail)
    raise run.halt
