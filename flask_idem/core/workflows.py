"""What becomes of a workflow: one table, and the claim that keeps an open workflow alive and listed.

After an attempt, a workflow is in one of four states:

- ``DONE``: its callers get its result, or its ``abort()``. Its ``ttl`` starts, and its arguments are dropped.
- ``OPEN``: a resumer carries on. Its caller gets ``WorkflowPending``.
- ``WAITING``: its caller has got an exception, so no resumer carries on. It waits for that caller or for a person.
- ``FORGOTTEN``: its caller has got an exception, and nothing had begun.

The caller is told the truth because ``OPEN`` is the only state that a resumer takes, and the only one that gives
``WorkflowPending``. A state that the store has not confirmed counts as ``OPEN``.
"""

from __future__ import annotations

import enum
import logging
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ..stores.base import StoreError
from .agenda import AT_ONCE
from .claim import Answer, Claim, ClaimLostError
from .endings import Fate
from .halts import Postponed
from .older import progress_of
from .record import Progress, Record
from .run import Run
from .verdicts import WINS, Verdict

logger = logging.getLogger("flask_idem")

FIRST_PAUSE = 10.0
LONGEST_PAUSE = 3600.0
#: An attempt that lasts this many leases may be hanging.
SLOW_LEASES = 10

StuckReason = Literal["cut_off", "failed", "max_attempts", "misfit", "slow", "locked"]


class AttemptEnding(enum.Enum):
    #: ``abort()`` with a 4xx, past all saved steps. A result is the same.
    ANSWER = enum.auto()
    #: A repeatable or transaction step's uncaught exception, a lost lease, or a store that failed.
    SETBACK = enum.auto()
    #: A step failed within its ``retry_for``, or a function that this one calls is still being tried.
    POSTPONED = enum.auto()
    #: The code does not fit the saved steps.
    MISFIT = enum.auto()
    #: Any other exception: the workflow's own, a plain step's, a saved one, or a cancellation.
    FAILURE = enum.auto()
    #: The process is ending.
    KILL = enum.auto()


class State(enum.Enum):
    DONE = enum.auto()
    OPEN = enum.auto()
    WAITING = enum.auto()
    FORGOTTEN = enum.auto()


DONE, OPEN, WAITING, FORGOTTEN = State


class Row(NamedTuple):
    #: After a first attempt in which no step began, after any other attempt by a caller, and after a resumer's.
    untouched: State
    by_caller: State
    by_resumer: State
    #: Whether a resumer's attempt counts towards ``max_attempts``.
    counts: bool


# fmt: off
TABLE = {
    #                     untouched  by_caller  by_resumer  counts
    AttemptEnding.ANSWER:    Row(DONE,      DONE,      DONE,       False),
    AttemptEnding.SETBACK:   Row(OPEN,      OPEN,      OPEN,       True),
    AttemptEnding.POSTPONED: Row(OPEN,      OPEN,      OPEN,       False),
    AttemptEnding.MISFIT:    Row(OPEN,      OPEN,      OPEN,       False),
    AttemptEnding.FAILURE:   Row(FORGOTTEN, WAITING,   OPEN,       True),
    AttemptEnding.KILL:      Row(OPEN,      OPEN,      OPEN,       True),
}
# fmt: on


def why_stuck(record: Record) -> StuckReason | None:
    """For an open workflow with no attempt under way. A resumer still tries a misfit, and leaves the others alone."""
    progress = progress_of(record)
    if record.state == "unknown":
        return "cut_off"
    if progress.is_seen:
        return "failed"
    if record.state == "released":
        return None
    if record.obstacle:
        return "misfit"
    return "max_attempts" if progress.attempts_left < 1 else None


def pause_after(resumes: int) -> float:
    return min(FIRST_PAUSE * 2.0 ** min(resumes, 20), LONGEST_PAUSE)


class WorkflowClaim(Claim, kw_only=True):
    """Each open workflow has an appointment in the store, which tells resumers when to look at its record.

    The appointment is made before the record's first write, so no kill leaves a record without one. It is made again
    with each renewal and at the end, in case the store has lost it. One that outlives its record does no harm.
    """

    max_attempts: int
    _appointment: bytes | None = None

    @property
    def by_resumer(self) -> bool:
        return self.expected is not None

    @property
    def progress(self) -> Progress:
        assert self.record.progress is not None
        return self.record.progress

    @property
    def pause(self) -> float:
        """The seconds after each write at which a resumer may take over."""
        return self.terms.life - self.progress.due_below

    def shorten_pause(self, seconds: float) -> None:
        self.progress.due_below = self.terms.life - min(self.pause, seconds)

    def acquire(self) -> Verdict:
        self.record.progress = Progress(self.max_attempts, due_below=self.terms.life - FIRST_PAUSE)
        self._schedule(min(self.terms.lease, FIRST_PAUSE))
        verdict = super().acquire()
        if verdict not in WINS and self.found and self.found.state == "done":
            self._unschedule()
        elif verdict == "unknown":  # A caller who keeps retrying must not keep a resumer from reporting it.
            self._schedule(AT_ONCE)
        return verdict

    def successor_of(self, found: Record) -> Record:
        """A resumer's attempt is counted as it begins, since it may kill its process."""
        progress = replace(progress_of(found, self.max_attempts), is_seen=False, is_slow=False)
        if found.state == "released":
            progress.attempts_left = max(progress.attempts_left, 1)
        if self.by_resumer:
            progress.resumes += 1
            progress.attempts_left -= 1
        if not (self.by_resumer and found.obstacle):  # A misfit is reported once, however often it is tried.
            progress.reported = None
        progress.due_below = self.terms.life - pause_after(progress.resumes)
        arguments = found.arguments or self.record.arguments
        return replace(super().successor_of(found), progress=progress, arguments=arguments)

    def renew(self) -> None:
        if not self.progress.is_slow and time.monotonic() > self._won_at + SLOW_LEASES * self.terms.lease:
            self.progress.is_slow = True
            logger.error("%s has been running for %d leases, and may be hanging.", str(self.listener), SLOW_LEASES)
        super().renew()
        if not self.has_ended:
            with suppress(StoreError):
                self._schedule(min(self.terms.lease, FIRST_PAUSE))

    def complete(self, answer: Answer) -> None:
        self.stop()
        self.record = replace(self.record, arguments=None)
        super().complete(answer)

    def after_last_write(self, record: Record | None) -> None:
        if record is not None and record.state != "done":
            self._schedule(AT_ONCE if why_stuck(record) else self.pause)
            return
        with suppress(StoreError):  # The appointment then stays, and the resumer that keeps it tidies up.
            self.own_pages.keep_for(self.terms.pointer_life)
            if self.record.attempt > 1:
                self.calls.call("delete", self.keyspace.stuck.remove, self.name)
            self._unschedule()

    def _schedule(self, delay: float) -> None:
        self._appointment = self.calls.call("insert", self.keyspace.due.add, self.name, delay)

    def _unschedule(self) -> None:
        if self._appointment:
            with suppress(StoreError):
                self.calls.call("delete", self.keyspace.due.remove, self.name, self._appointment)


def end_attempt(run: Run, ending: AttemptEnding, error: BaseException, answer: Answer | None = None) -> State:
    """End an attempt that raised, as the table says. Returns the state by which its caller must go."""
    claim = run.claim
    assert isinstance(claim, WorkflowClaim)
    row = TABLE[ending]
    if claim.by_resumer:
        state = row.by_resumer
        claim.progress.attempts_left += not row.counts
    else:
        is_untouched = claim.takeover is None and run.steps.is_untouched and not run.must_not_repeat
        state = row.untouched if is_untouched else row.by_caller
    if state in (WAITING, FORGOTTEN) and not _save_as_seen(run, claim):
        state = OPEN
    if isinstance(error, Postponed):
        claim.shorten_pause(error.time_left)
    fate = {DONE: Fate.STORE, FORGOTTEN: Fate.GIVE_BACK}.get(state, Fate.ABANDON)
    run.end_as(fate, answer or Answer(None, None), error)
    return OPEN if state is DONE and not claim.has_confirmed_its_end else state


def _save_as_seen(run: Run, claim: WorkflowClaim) -> bool:
    """This write comes ahead of the last one. If the store does not confirm it, the last one takes it back."""
    claim.progress.is_seen = True
    try:
        run.save()
    except (ClaimLostError, StoreError):
        claim.progress.is_seen = False
    return claim.progress.is_seen
