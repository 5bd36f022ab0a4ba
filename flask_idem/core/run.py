"""One run under a claim: it learns what the app does, and ends the claim as the table of endings says."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakSet

import msgspec

from ..stores.base import StoreError
from ..stores.database_writes import Commit
from .claim import Answer, Claim, ClaimLostError
from .endings import GIVE_BACK, HOLD, STORE, Effect, Ending, Fate, fate_of
from .errors import StepError
from .halts import PATCH_IT, Halt, Misfit
from .history import history_with, message_of
from .no_repr import NoRepr
from .outages import summarise
from .record import encode
from .steps.log import StepLog
from .steps.results import UNFIT

logger = logging.getLogger("flask_idem")

MAX_NOTE_BYTES = 8192

_CALLED_AGAIN = "A decorator called the function again after it may have taken effect, so this attempt was stopped."

#: This process's live runs that a retry would carry on.
RESUMABLE: WeakSet[Run] = WeakSet()


class Body(NoRepr, kw_only=True, weakref=True):
    """The app's own function in a run or a step. A retrying decorator may call it more than once."""

    #: It has said that it did nothing.
    is_released: bool = False
    _may_release: bool = True
    _was_called: bool = False
    _has_used_nameless_key: bool = False

    def begin_call(self) -> None:
        if self._was_called:
            self.call_again()
        self._was_called = True

    def call_again(self) -> None:
        """A ``release()`` speaks for the latest call, so it counts only if every call has had one."""
        self._may_release = self.is_released
        self.is_released = False
        self._has_used_nameless_key = False

    def use_nameless_key(self) -> None:
        if self._has_used_nameless_key:
            raise StepError(
                "derive_key() was called a second time without a name, and would give the same key. For another try"
                " at one thing, keep the key in a variable. For several things, name a key for each:"
                " derive_key(f'pay-{id}')."
            )
        self._has_used_nameless_key = True


def _go_ahead(run: Run) -> None:
    """Nothing stands before the steps of an ordinary run."""


class Run(Body):
    claim: Claim
    #: The app's ``recover`` function is to say what an earlier attempt did.
    is_recovering: bool = False
    #: An operator, or ``recover``, has said that the steps which did not finish may run.
    is_cleared: bool = False
    is_kept: bool = False
    #: No later attempt could do better than this one.
    needs_a_person: bool = False
    has_ended: bool = False
    #: Why this attempt has failed, whatever its code goes on to do.
    halt: BaseException | None = None
    #: Why no further step begins. The code may still catch this and answer.
    barred_by: BaseException | None = None
    #: The exception that its caller was handling when it began.
    handled_by_caller: BaseException | None = None
    #: The outermost step that is running, for a thread that it has started.
    open_step: Any = None
    #: A step's transaction is open. A write to the claim from outside it would block, or keep it from committing.
    in_transaction: bool = False
    #: Only a run with steps has one.
    log: StepLog | None = None
    #: Is called before any step runs, and may stop the run. Resumers and dry runs set it.
    before_step: Callable[[Run], None] = _go_ahead
    #: It has begun a commit that a rerun would repeat.
    _is_marked: bool = False
    #: The token of a mark that was added to such a commit, which may have failed.
    _joined_mark: bytes | None = None

    def __post_init__(self) -> None:
        claim = self.claim
        takeover = claim.takeover
        self.is_cleared = takeover is not None and takeover.record.state == "released"
        if claim.terms.resumable:
            RESUMABLE.add(self)
        if claim.terms.resumable or (takeover and takeover.steps):
            self.log = StepLog(claim)
        if claim.terms.marks_commits:
            claim.writes.guard_commits(self._mark)

    @property
    def root(self) -> str:
        """The name that derived keys come from."""
        return self.claim.record.root or self.claim.name

    @property
    def steps(self) -> StepLog:
        if self.log is None:
            self.log = StepLog(self.claim)
        return self.log

    @property
    def has_taken_steps(self) -> bool:
        return self.log is not None and self.log.position > 0

    @property
    def must_not_repeat(self) -> bool:
        return self.is_kept or self.needs_a_person or bool(self.log and self.log.cut_off)

    @property
    def may_be_resumed(self) -> bool:
        return self.claim.terms.resumable and not (self.must_not_repeat or self.is_recovering)

    # Stopping

    def stop(self, halt: Halt, cause: BaseException | None = None) -> NoReturn:
        self.halt = halt
        raise halt from cause

    def stop_for_good(self, detail: str) -> NoReturn:
        self.needs_a_person = True
        self.stop(Halt("outcome_unknown", detail))

    def note_halt(self, halt: BaseException) -> None:
        """A halt has come out of the app's code. The first one counts."""
        self.halt = self.halt or halt

    def halt_at_bar(self) -> None:
        """The error that barred further steps now fails the whole attempt."""
        self.halt = self.barred_by

    def bar_steps(self, error: BaseException) -> None:
        """The first error counts, unless a halt follows it."""
        if self.barred_by is None or isinstance(error, Halt):
            self.barred_by = error

    @property
    def stopped_by(self) -> BaseException | None:
        """Its own halt, or that of a workflow which it has called."""
        return self.halt or (self.barred_by if isinstance(self.barred_by, Halt) else None)

    def check_may_step(self) -> None:
        # Code that wanted another step and did not get it has not done its job, even if it swallows this error too.
        if self.stopped_by is None:
            self.halt_at_bar()
        if self.stopped_by is not None:
            raise self.stopped_by

    def call_again(self) -> None:
        """A second call would take the first one's steps again, in new places. So it is left to the client's retry."""
        if self.stopped_by is not None:
            raise self.stopped_by
        if self.must_not_repeat:
            self.stop_for_good(_CALLED_AGAIN)
        if self.has_taken_steps:
            self.stop(Halt("in_progress" if self.claim.terms.resumable else "outcome_unknown", _CALLED_AGAIN))
        self.barred_by = None
        super().call_again()

    # What the app says

    def run_again(self) -> None:
        """``recover`` has found that what was cut off did nothing."""
        if self.log is not None:
            self.log.start_over()
        self.is_cleared = True
        self.is_released = False
        self._has_used_nameless_key = False

    def keep_recovered(self) -> None:
        """``recover`` has found the earlier attempt's answer, so no ending gives the key back."""
        self.is_kept = True

    def note_workflow(self, name: str) -> None:
        """The run calls the workflow that has this stored name. The claim's next write says so."""
        self.claim.record.workflow = name

    def cancel_release(self) -> None:
        self.is_released = False

    def keep(self) -> None:
        self.is_kept = True
        self.is_released = False
        self.save()

    def release(self) -> None:
        if self._may_release:
            self.is_kept = False
            self.is_released = True

    def note(self, facts: dict[str, Any]) -> None:
        try:
            data = msgspec.json.encode({**(self.claim.record.notes or {}), **facts})
            notes = msgspec.json.decode(data)
            encode(notes)
        except UNFIT as error:
            raise TypeError(f"A note must be text, a number, or a list or dict of them: {error}") from error
        if len(data) > MAX_NOTE_BYTES:
            raise ValueError(f"A claim's notes may take up to {MAX_NOTE_BYTES} bytes in all, not {len(data)}.")
        self.claim.record.notes = notes
        if not self.in_transaction:
            self.save()

    def save(self) -> None:
        """Have the store know all that is known here. Raises ``ClaimLostError`` or ``StoreError``."""
        self._set_state(holds=False)
        self.claim.save()

    def _mark(self, commit: Commit) -> bool:
        """Have a kill after this commit hold the key. Returns whether the store is known to have the mark."""
        if self.has_ended or self.open_step or self.in_transaction:  # A rerun goes by the step's checkpoint.
            return False
        claim = self.claim
        was_marked = self._is_marked
        try:
            if self._joined_mark and claim.has_landed(self._joined_mark):
                return True
            self._is_marked = True
            self._set_state(holds=False)
            self._joined_mark = claim.save_in(commit)
            if self._joined_mark is None:
                claim.save()
        except (ClaimLostError, StoreError) as error:
            self._is_marked = was_marked
            self._joined_mark = None
            self._set_state(holds=False)
            if not claim.writes.in_view:  # Nothing catches a halt in the app's hooks.
                raise
            self.stop(Halt("store_unavailable" if isinstance(error, StoreError) else "in_progress"))
        return self._joined_mark is None

    def _set_state(self, *, holds: bool) -> None:
        is_unknown = holds or self._is_marked or self.must_not_repeat or self.is_recovering
        self.claim.record.state = "unknown" if is_unknown else "running"

    # Ending

    def ended_short(self, error: BaseException | None = None) -> Misfit | None:
        """Whether an ending now, perhaps with this error, would come before a saved step."""
        if self.log is None or self.is_recovering or self.is_cleared or (step := self.log.missed_step) is None:
            return None
        how = "" if error is None else f" It raised {summarise(error)}."
        misfit = Misfit(f"The code ended before the step {step.name!r}, which an earlier attempt took.{how}", PATCH_IT)
        misfit.__cause__ = error
        return misfit

    def end(self, ending: Ending, answer: Answer, error: BaseException | None = None) -> Fate | None:
        """Raises ``StoreError`` if the run's transaction did not commit."""
        if self.has_ended:
            return None
        claim = self.claim
        log = self.log
        if self.halt is not None:
            ending = max(ending, Ending.FAILED)
            error = self.halt

        # The column of the table: the strongest thing that is known of the run's effect.
        effect = Effect.UNDONE if ending >= Ending.FAILED and claim.writes.mark_for_rollback() else Effect.UNSEEN
        if self.must_not_repeat:
            effect = Effect.KEPT
        elif claim.writes.commits or (log and log.has_worked):
            effect = Effect.WORKED
        elif self.is_released:
            effect = Effect.RELEASED

        follows_a_kill = claim.takeover is not None and claim.takeover.record.state == "running"
        in_doubt = follows_a_kill or (log is not None and log.has_hidden_a_failure(error))
        misfit = self.ended_short() if log and ending < Ending.FAILED else None
        if misfit:
            logger.warning("%s: %s Its answer is not stored.", str(claim.listener), misfit.detail)

        fate = fate_of(ending, effect, claim.terms, in_doubt, misfit is not None)
        if fate is not STORE and ending is not Ending.DECLINED:
            answer = Answer(None, None)
        self.end_as(fate, answer, misfit or error)
        return fate

    def end_as(self, fate: Fate, answer: Answer, error: BaseException | None) -> None:
        claim = self.claim
        self._mark_ended()
        if fate is STORE:
            claim.complete(answer)
        elif fate is GIVE_BACK:
            claim.give_back()
        else:
            self._set_state(holds=fate is HOLD)
            cause = error.__cause__ or error if isinstance(error, Halt) else error
            is_obstacle = isinstance(error, Halt) and error.reason == "outcome_unknown"
            claim.record.failure = None if cause is None else type(cause).__name__
            claim.record.obstacle = getattr(error, "detail", None) if is_obstacle else None
            claim.record.status = answer.status
            claim.record.history = history_with(claim.record, "failed", None if cause is None else message_of(cause))
            claim.leave_open()

    def commit_early(self) -> None:
        """A stream starts to leave before the run is over. Raises ``StoreError``."""
        try:
            self.claim.calls.call("replace", self.claim.writes.commit)
        except StoreError:
            self.claim.lose()
            self.abandon()
            raise

    def give_up_recovery(self) -> None:
        """Leave the key as it was found, but for the steps that ``recover`` took."""
        self.abandon()
        self.claim.writes.mark_for_rollback()
        with suppress(StoreError):
            if self.has_taken_steps:
                self.claim.leave_open()
            else:
                self.claim.give_back()

    def abandon(self) -> None:
        """Write no more, as if the worker had been killed."""
        self._mark_ended()
        self.claim.stop()

    def _mark_ended(self) -> None:
        self.has_ended = True
        # An exception's traceback leads back to this run, and would keep its request in memory.
        self.barred_by = self.handled_by_caller = None
        if self.log is not None:
            self.log.last_failure = None
            RESUMABLE.discard(self)
