"""One run under a key: it learns what the run does, and ends its claims as the table of endings says."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import msgspec
from msgspec.structs import replace

from ..stores.base import StoreError, Work
from . import pages
from .claim import Claim
from .endings import Effect, Ending, Fate, Terms, fate_of
from .places import Answer, Call, FixedProofs, Outcome, Place, Verdict
from .record import Step
from .results import UNFIT
from .slot import Observer

logger = logging.getLogger("flask_idem")

MAX_NOTE_BYTES = 8192

_STOPPED_SHORT = "%s ended before the step %r, which an earlier attempt took. Its answer is not stored."

#: This process's live runs that a retry would carry on.
RESUMABLE: WeakSet[Run] = WeakSet()


class Halt(BaseException):
    """The attempt can't go on. No ``except Exception`` in the app may carry on past it."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        self.reason = reason
        self.detail = detail


class Callee:
    """A run or a step. The app may say that it did nothing, and a decorator may call its function more than once."""

    disclaimed = _was_called = False
    may_disclaim = True

    def begin_call(self) -> None:
        """A ``release()`` speaks for the latest call, so it counts only if every call has had one."""
        if self._was_called:
            self.may_disclaim, self.disclaimed = self.disclaimed, False
        self._was_called = True


class Run(Callee):
    kept = ended = False
    last_call: Call | None = None
    #: A step finished, in this attempt or in one whose result this attempt has used.
    stepped = False
    #: How many of this attempt's steps began, did not finish, and must not run twice.
    cut_off = 0
    #: What core.steps keeps between one step and the next.
    position = result_bytes = 0
    last_recorded = -1
    #: An operator, or ``recover``, has said that the steps which did not finish may run.
    cleared = False
    _after_crash = False
    halt: Halt | None = None
    #: The call of the step before, if that raised and may be tried again.
    failed_call: tuple[object, ...] | None = None
    #: The step before, with its result, if it returned and said that it did nothing.
    idle_step: Step | None = None
    #: The outermost step that is running, for a thread that it has started.
    open_step: Any = None
    #: A step's transaction is open. A write to the claim from outside it would block, or keep it from committing.
    in_transaction = False

    def __init__(
        self,
        claims: list[Claim],
        verdict: Verdict,
        lead: Claim,
        terms: Terms,
        work: Work,
        on_settled: Callable[[Outcome], None],
    ) -> None:
        """``lead`` is the claim that has seen the most attempts."""
        self.claims = claims
        self.claim = claims[-1]
        self.claim.on_settled = on_settled
        self.terms = terms
        self.work = work
        self.root = lead.record.root or lead.slot.name
        self.steps: dict[int, Step] = {}
        #: What each of this attempt's steps first raised.
        self.raised: dict[int, type] = {}
        self.turn = threading.Lock()
        #: The hashes of the names that finished steps gave to ``derive_key``.
        self.derived: set[bytes] = set()
        self.recovering = verdict is Verdict.RECOVER
        if lead.taken or len(claims) > 1:
            self._take_up(lead)
        if terms.resumable:
            RESUMABLE.add(self)
        work.begin()
        lead.place.keyspace.sweeper.nudge()

    def _take_up(self, lead: Claim) -> None:
        """Carry on from what earlier attempts left, under every name."""
        found = {claim.found.state for claim in self.claims if claim.taken and claim.found}
        self.cleared, self._after_crash = "released" in found, "running" in found
        # Any name may have the last word on a step, since a worker can die between writing to one and to the next.
        steps = sorted(
            (step for claim in self.claims for step in claim.history or ()), key=lambda s: s.state == "finished"
        )
        self.steps = {step.index: step for step in steps}
        self.last_recorded = max(self.steps, default=-1)
        # The steps are paged afresh, so that the pages live as long as this attempt's record.
        self._change(attempt=lead.record.attempt, notes=lead.record.notes, steps=tuple(self.steps.values()), page=None)
        for claim in self.claims:
            claim.record.root = None if self.root == claim.slot.name else self.root
            claim.record.successor = None if claim.slot.name == self.claim.slot.name else self.claim.slot.name
            claim.place.keyspace.sweeper.nudge()

    def alias(self, place: Place, observer: Observer) -> Claim:
        """A claim on another name, under which the retry may come instead. It is ended with this run's."""
        record = replace(self.claim.record, state="unknown", root=self.root, steps=(), page=None)
        return Claim(place, record, self.terms._replace(rerun=False, resumable=False, recover=False), observer, Work())

    def run_again(self) -> None:
        """``recover`` has found that what was cut off did nothing."""
        self.position, self.cleared, self.disclaimed = 0, True, False

    def keep(self) -> None:
        self.kept, self.disclaimed = True, False
        self.save()

    def release(self) -> None:
        if self.may_disclaim:
            self.kept, self.disclaimed = False, True

    def note(self, facts: dict[str, Any]) -> None:
        try:
            data = msgspec.json.encode({**(self.claim.record.notes or {}), **facts})
            notes = msgspec.json.decode(data)
            msgspec.msgpack.encode(notes)
        except UNFIT as error:
            raise TypeError(f"A note must be text, a number, or a list or dict of them: {error}") from error
        if len(data) > MAX_NOTE_BYTES:
            raise ValueError(f"A claim's notes may take up to {MAX_NOTE_BYTES} bytes in all, not {len(data)}.")
        self._change(notes=notes)
        if not self.in_transaction:
            self.save()

    def log(self, step: Step) -> None:
        self.steps[step.index] = step
        for claim in self.claims:
            claim.record = pages.with_steps(claim.record, [step])

    def is_started(self, index: int) -> bool:
        return index in self.steps and self.steps[index].state == "started"

    def save(self) -> None:
        """Have the store know all that is known here. Raises ``ClaimLostError`` or ``StoreError``."""
        self._change(state=self._state(hold=False))
        for claim in self.claims:
            claim.save()

    def _state(self, *, hold: bool) -> str:
        bars_rerun = hold or self.kept or self.cut_off or self.recovering or self.terms.hides_steps
        return "unknown" if bars_rerun else "running"

    def _change(self, **fields: Any) -> None:
        for claim in self.claims:
            claim.record = replace(claim.record, **fields)

    def _effect(self, ending: Ending) -> Effect:
        undone = ending >= Ending.FAILED and self.work.undo()
        if self.kept or self.cut_off:
            return Effect.KEPT
        if self.stepped or self.work.commits:
            return Effect.WORKED
        return Effect.DISCLAIMED if self.disclaimed else Effect.UNDONE if undone else Effect.UNSEEN

    def end(
        self, ending: Ending, answer: Answer | None, error: BaseException | None = None, aliases: Iterable[Claim] = ()
    ) -> None:
        """Raises ``StoreError`` if the run's transaction did not commit."""
        if self.ended:
            return
        self._mark_ended()
        if self.halt is not None:
            ending, error = max(ending, Ending.FAILED), self.halt
        effect = self._effect(ending)
        in_doubt = self._after_crash or bool(self.raised and self._hides_a_failure(error))
        stopped_short = self.last_recorded >= self.position and not (self.recovering or self.cleared)
        fate = fate_of(ending, effect, self.terms, in_doubt=in_doubt, stopped_short=stopped_short)
        if stopped_short and ending < Ending.FAILED:
            logger.warning(_STOPPED_SHORT, str(self.claim.slot.observer), self.steps[self.last_recorded].name)
        if fate in (Fate.HOLD, Fate.ABANDON):
            self._change(state=self._state(hold=fate is Fate.HOLD), failure=error and type(error).__name__)
        claims = self.claims[::-1]
        for alias in aliases:
            if fate is not Fate.STORE:  # Only the first name may be taken over, or each could be.
                alias.place = replace(alias.place, credentials=FixedProofs(()))
            if fate is not Fate.GIVE_BACK or alias.slot.token:
                claims.append(alias)
        try:
            for claim in claims:
                if fate is Fate.STORE:
                    assert answer is not None
                    claim.complete(answer)
                else:
                    claim.give_back() if fate is Fate.GIVE_BACK else claim.leave_open()
        except BaseException:
            for claim in claims:
                claim.stop()
            raise

    def _hides_a_failure(self, error: BaseException | None) -> bool:
        """A step was cut off, and not by the exception that ends the run, as a step's own ``abort()`` would."""
        return any(self.is_started(index) and kind is not type(error) for index, kind in self.raised.items())

    def _mark_ended(self) -> None:
        self.ended, self.last_call = True, None
        if self.terms.resumable:
            RESUMABLE.discard(self)

    def commit_early(self) -> None:
        """The answer starts to leave before the run is over. Raises ``StoreError``."""
        try:
            self.claim.slot.call("replace", self.work.commit)
        except StoreError:
            self._mark_ended()
            self.claim.lose()
            self.stop_renewing()
            raise

    def give_up_recovery(self) -> None:
        """Leave the key as it was found, but for the steps that ``recover`` took."""
        self._mark_ended()
        self.work.undo()
        for claim in self.claims[::-1]:
            with suppress(StoreError):
                claim.leave_open() if self.position else claim.give_back()

    def stop_renewing(self) -> None:
        for claim in self.claims:
            claim.stop()
