"""One run under a claim: it learns what the app does, and ends the claim as the table of endings says."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakSet

import msgspec
from msgspec import field
from msgspec.structs import replace

from ..stores.base import StoreError
from .claim import Answer, Claim
from .endings import GIVE_BACK, HOLD, STORE, Effect, Ending, Fate, fate_of
from .opaque import Opaque
from .record import Step, encode
from .steps import pages
from .steps.results import UNFIT

logger = logging.getLogger("flask_idem")

MAX_NOTE_BYTES = 8192

_STOPPED_SHORT = "%s ended before the step %r, which an earlier attempt took. Its answer is not stored."
_CALLED_AGAIN = "A decorator called the function again after it may have taken effect, so this attempt was stopped."

#: This process's live runs that a retry would carry on.
RESUMABLE: WeakSet[Run] = WeakSet()


class Halt(BaseException):
    """The attempt can't go on. No ``except Exception`` in the app may carry on past it."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        self.reason = reason
        self.detail = detail


class Releasable(Opaque, kw_only=True, weakref=True):
    """A run or a step, which may say that it did nothing. A retrying decorator may call its function more than once."""

    is_released: bool = False
    _may_release: bool = True
    _was_called: bool = False

    def begin_call(self) -> None:
        if self._was_called:
            self.call_again()
        self._was_called = True

    def call_again(self) -> None:
        """A ``release()`` speaks for the latest call, so it counts only if every call has had one."""
        self._may_release = self.is_released
        self.is_released = False


class Run(Releasable):
    claim: Claim
    #: The app's ``recover`` function is to say what an earlier attempt did.
    is_recovering: bool = False
    #: An operator, or ``recover``, has said that the steps which did not finish may run.
    is_cleared: bool = False
    is_kept: bool = False
    has_ended: bool = False
    halt: Halt | None = None

    #: How many steps this attempt has come to, and the size of their results.
    position: int = 0
    result_bytes: int = 0
    #: The index of the last step that an earlier attempt took.
    last_recorded: int = -1
    #: A step finished, in this attempt or in one whose result this attempt has used.
    has_stepped: bool = False
    #: How many of this attempt's steps began, did not finish, and must not run twice.
    cut_off: int = 0
    #: The call of the step before, if that raised and may be tried again.
    failed_call: tuple[object, ...] | None = None
    #: The step before, with its result, if it returned and said that it did nothing.
    idle_step: Step | None = None
    #: The outermost step that is running, for a thread that it has started.
    open_step: Any = None
    #: A step's transaction is open. A write to the claim from outside it would block, or keep it from committing.
    in_transaction: bool = False
    steps: dict[int, Step] = field(default_factory=dict)
    #: What each of this attempt's steps first raised.
    raised: dict[int, type] = field(default_factory=dict)
    #: The hashes of the names that finished steps gave to ``derive_key``.
    derived: set[bytes] = field(default_factory=set)
    turn: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        claim = self.claim
        self.is_cleared = claim.taken_state == "released"
        if claim.history:
            self.steps = {step.index: step for step in claim.history}
            self.last_recorded = max(self.steps)
            # The steps are paged afresh, so that the pages live as long as this attempt's record.
            claim.record = replace(claim.record, steps=tuple(claim.history), page=None)
        if claim.terms.resumable:
            RESUMABLE.add(self)
        if not claim.keyspace.store.expires_records:
            claim.keyspace.sweeper.nudge()

    @property
    def root(self) -> str:
        """The name that derived keys come from."""
        return self.claim.record.root or self.claim.name

    def call_again(self) -> None:
        """A second call would take the first one's steps again, in new places. So it is left to the client's retry."""
        if self.halt is not None:
            raise self.halt
        if self.is_kept or self.cut_off:
            self.stop_for_good(_CALLED_AGAIN)
        if self.position:
            self.stop("in_progress" if self.claim.terms.resumable else "outcome_unknown", _CALLED_AGAIN)
        super().call_again()

    def stop(self, reason: str, detail: str | None = None) -> NoReturn:
        self.halt = Halt(reason, detail)
        raise self.halt

    def stop_for_good(self, detail: str) -> NoReturn:
        """No later attempt could do better, so the key waits for a person."""
        self.cut_off += 1
        self.stop("outcome_unknown", detail)

    def run_again(self) -> None:
        """``recover`` has found that what was cut off did nothing."""
        self.position = 0
        self.is_cleared = True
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

    def log(self, step: Step) -> None:
        self.steps[step.index] = step
        self.has_stepped |= step.state == "finished"
        self.derived.update(step.derived)
        self.claim.record = pages.with_step(self.claim.record, step)

    def is_started(self, index: int) -> bool:
        return index in self.steps and self.steps[index].state == "started"

    def save(self) -> None:
        """Have the store know all that is known here. Raises ``ClaimLostError`` or ``StoreError``."""
        self._set_state(holds=False)
        self.claim.save()

    def _set_state(self, *, holds: bool) -> None:
        bars_rerun = holds or self.is_kept or self.cut_off or self.is_recovering
        self.claim.record.state = "unknown" if bars_rerun else "running"

    def end(self, ending: Ending, answer: Answer, error: BaseException | None = None) -> Fate | None:
        """Raises ``StoreError`` if the run's transaction did not commit."""
        if self.has_ended:
            return None
        self.has_ended = True
        claim = self.claim
        if claim.terms.resumable:
            RESUMABLE.discard(self)
        if self.halt is not None:
            ending = max(ending, Ending.FAILED)
            error = self.halt

        # The column of the table: the strongest thing that is known of the run's effect.
        effect = Effect.UNDONE if ending >= Ending.FAILED and claim.work.undo() else Effect.UNSEEN
        if self.is_kept or self.cut_off:
            effect = Effect.KEPT
        elif self.has_stepped or claim.work.commits:
            effect = Effect.WORKED
        elif self.is_released:
            effect = Effect.RELEASED

        in_doubt = claim.taken_state == "running"
        for index, kind in self.raised.items():
            # A step's own abort() ends the run with that same exception, and hides nothing.
            in_doubt |= self.is_started(index) and kind is not type(error)
        stopped_short = self.last_recorded >= self.position and not (self.is_recovering or self.is_cleared)
        if stopped_short and ending < Ending.FAILED:
            logger.warning(_STOPPED_SHORT, str(claim.listener), self.steps[self.last_recorded].name)

        fate = fate_of(ending, effect, claim.terms, in_doubt, stopped_short)
        if fate is STORE:
            claim.complete(answer)
        elif fate is GIVE_BACK:
            claim.give_back()
        else:
            self._set_state(holds=fate is HOLD)
            claim.record.failure = None if error is None else type(error).__name__
            claim.record.status = answer.status if ending is Ending.DECLINED else None
            claim.leave_open()
        return fate

    def commit_early(self) -> None:
        """A stream starts to leave before the run is over. Raises ``StoreError``."""
        try:
            self.claim.call("replace", self.claim.work.commit)
        except StoreError:
            self.claim.lose()
            self.abandon()
            raise

    def give_up_recovery(self) -> None:
        """Leave the key as it was found, but for the steps that ``recover`` took."""
        self.abandon()
        self.claim.work.undo()
        with suppress(StoreError):
            if self.position:
                self.claim.leave_open()
            else:
                self.claim.give_back()

    def abandon(self) -> None:
        """Write no more, as if the worker had been killed."""
        self.has_ended = True
        RESUMABLE.discard(self)
        self.claim.stop()
