"""One call of a step while it runs: its derived keys, and its outcome as a checkpoint."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec import field
from msgspec.structs import replace

from ..digests import digest
from ..errors import StepError
from ..keyspace import derive_key
from ..record import Step
from ..run import RESUMABLE, Body, Run
from .failures import pack_failure
from .spec import HASH_BYTES, Spec, hash_in

logger = logging.getLogger("flask_idem")

_CHANGED_ARGUMENTS = (
    "%s: the step %r changed its argument in place. A later attempt would not see that change, so it will stop there."
    " Return the new value instead."
)


class StepCall(Body):
    run: Run
    spec: Spec
    call: partial[Any]
    started: Step
    #: Whether ``keep()`` was called before this step. A ``release()`` in the step does not take that back.
    was_kept: bool
    #: How many SQL writes the run had committed before this step.
    commits_before: int
    outer: StepCall | None = None
    #: Version 0.2.0 began this call, and that version had no keys without a name.
    began_with_named_keys: bool = False
    #: Hashes of the names that this call has given to ``derive_key``, and those that its finished inner steps have.
    derived: set[bytes] = field(default_factory=set)
    derived_inside: set[bytes] = field(default_factory=set)

    @property
    def age(self) -> float:
        """Seconds since the step first began, in this attempt or in an earlier one."""
        return time.time() - (self.started.began or 0)

    @property
    def has_committed(self) -> bool:
        return self.run.claim.writes.commits != self.commits_before

    @property
    def did_nothing(self) -> bool:
        return self.is_released and not self.has_committed

    def release(self) -> None:
        if self._may_release:
            self.is_released = True
            self.run.is_kept = self.was_kept

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        if not self.spec.has_own_claim:
            _under_way.add(self)
        try:
            yield
        finally:
            _under_way.discard(self)
            _current.reset(token)

    # Derived keys

    def key_named(self, name: str) -> str:
        mark = digest(self.spec.name, name)[:HASH_BYTES]
        if self._has_spent(mark):
            raise StepError(
                f"An earlier call of the step {self.spec.name!r} has used derive_key({name!r}), so the other service"
                " would take this call for a retry. Leave the name out, or derive the key in the view and pass it in,"
                " with a name for each call: derive_key(f'pay-{id}')."
            )
        self.derived.add(mark)
        return derive_key(self.run.root, name)

    def _has_spent(self, mark: bytes) -> bool:
        if mark in self.derived_inside:
            return True
        return self.outer._has_spent(mark) if self.outer else self.run.steps.has_spent(mark, self.started)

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
        if run.steps.has_saved_failure(this):
            raise StepError(
                f"An earlier call of the step {this.name!r} failed, and this one may or may not be the same again. Try"
                " a step again at once, and with the very same arguments."
            )
        self.use_nameless_key()
        return derive_key(run.root, (this.index,))

    # Outcomes

    def finished(self, value: object) -> tuple[Step, Any]:
        """The checkpoint for this result, and the result as every attempt will see it. Raises ``ResultError``."""
        log = self.run.steps
        data, value = self.spec.codec.round_trip(value, self.run.claim.terms.max_result_bytes - log.result_bytes)
        log.result_bytes += len(data)
        return self._outcome(data), value

    def failed(self, error: BaseException) -> tuple[Step, list[str]]:
        """The checkpoint for this exception, and the attributes that it drops."""
        data, dropped = pack_failure(error)
        latest = self.run.steps[self.started.index]
        is_undone = latest is not None and latest.state == "undone"
        outcome = replace(self._outcome(data), state="failed", did_nothing=is_undone)
        # Raised again, it would stop a later attempt's process.
        if isinstance(error, (KeyboardInterrupt, GeneratorExit)):
            return replace(outcome, result=None), []
        return outcome, dropped

    def _outcome(self, data: bytes) -> Step:
        run = self.run
        if has_changed := self._has_changed_arguments():
            logger.warning(_CHANGED_ARGUMENTS, str(run.claim.listener), self.spec.name)
        outcome = replace(self.started, state="finished", result=data)
        return replace(outcome, derived=tuple(self.derived | self.derived_inside), changed_arguments=has_changed)

    def _has_changed_arguments(self) -> bool:
        with suppress(Exception):  # The app's fingerprint function may miss what the step has taken out.
            return hash_in(self.run.root, self.spec.canonical_json(self.call)) != self.started.arguments
        return True


_current: ContextVar[StepCall | None] = ContextVar("flask_idem.step", default=None)
# The steps that are running anywhere in this process.
_under_way: set[StepCall] = set()


def step_of(run: Run) -> StepCall | None:
    """The step of this run that the caller is inside."""
    step = _current.get()
    return step if step is not None and step.run is run else None


def step_around(run: Run) -> StepCall | None:
    """The step that the caller is inside, or else the run's open step, which may have started this thread."""
    step: StepCall | None = step_of(run) or run.open_step
    return step


def key_for(run: Run, name: str | None) -> str:
    """What ``current_claim.derive_key(name)`` gives."""
    try:
        if step := step_around(run):
            return step.own_key() if name is None else step.key_named(name)
        if name is None:
            run.use_nameless_key()
        return derive_key(run.root, name)
    except StepError as error:
        run.bar_steps(error)  # The app may catch it and raise its own, which would pass for the step's failure.
        raise


def is_patched(run: Run, name: str, adds: str | None) -> bool:
    if step := step_around(run):
        error = StepError(
            f"patched({name!r}) was called inside the step {step.spec.name!r}, where its answer could not be saved in"
            " time. Call it before the step, and pass the answer in."
        )
        run.bar_steps(error)
        raise error
    return run.steps.is_patched(name, adds)


def refuse_stray(spec: Spec) -> None:
    """Refuse a step in a thread with no claim while a resumable run is under way: it would not be saved.

    The exception is a thread that a running step may have started.
    """
    if RESUMABLE and not _under_way and threading.current_thread() is not threading.main_thread():
        raise StepError(
            f"The step {spec.name!r} was called in a thread that has no claim, where it would not be saved. Call it"
            " from the view, or use the thread inside a step."
        )
