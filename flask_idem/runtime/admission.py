"""What views and functions share: winning a key, waiting for it, recovering an unknown one, and only observing."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.claim import Claim
from ..core.flows import Flow
from ..core.no_repr import NoRepr
from ..core.outages import summarise
from ..core.renaming import acquire_either, link_names
from ..core.run import Run
from ..core.verdicts import WINS, Verdict
from ..current import RUN_AGAIN
from ..errors import IdempotencyError
from ..stores.base import StoreError
from .plans import Naming, Plan
from .refusals import refuse
from .reporter import Reporter

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.02
# A completion that was sent without waiting may be overtaken by the retry that its response prompts.
_IN_FLIGHT_SECONDS = 0.05


class NoVerdict(enum.Enum):
    #: Another run has the key, and the asker would rather wait than be refused.
    BUSY = enum.auto()
    #: The store is down, and ``fail_open`` lets the run go ahead without a claim.
    UNPROTECTED = enum.auto()


BUSY, UNPROTECTED = NoVerdict


class Admission(NoRepr):
    """One request's or call's tries for its key."""

    plan: Plan
    reporter: Reporter
    claim: Claim
    #: Makes the claim for the old settings, under ``previous=``.
    make_claim: Callable[[Naming], Claim]
    _old_claim: Claim | None = None
    _has_asked: bool = False

    def ask(self, may_wait: bool) -> tuple[Verdict, Claim] | NoVerdict:
        """One try. The claim that it returns is the one which the verdict is about."""
        claim = self.claim
        reporter = self.reporter
        try:
            if self.plan.previous is not None and not self._has_asked:
                previous = claim.calls.call("read", lambda: self.plan.previous_in_its_store)
                self._old_claim = link_names(claim, self.make_claim(previous))
            self._has_asked = True
            reporter.id = claim.name
            verdict, winner = acquire_either(claim, self._old_claim) if self._old_claim else (claim.acquire(), claim)
        except StoreError:
            reporter.id = claim.name
            return self._go_without_store()
        if verdict == "in_progress" and may_wait:
            return BUSY
        reporter.id = winner.name if verdict in WINS else winner.found_name or winner.name
        return verdict, winner

    def _go_without_store(self) -> NoVerdict:
        if not self.plan.policy.fail_open:
            raise IdempotencyError("store_unavailable") from None
        if self.claim.found_name:  # It has seen its key taken, so it is a duplicate.
            raise refuse(self.reporter, "in_progress") from None
        self.reporter.unprotected("fail_open")
        return UNPROTECTED

    def seconds_to_wait(self, wait: float) -> float:
        """The app's ``wait``, or a little more where a completion may still be on its way to the store."""
        return max(wait, _IN_FLIGHT_SECONDS) if self.claim.store.defers and self.claim.terms.defers else wait


def waiting(ask: Callable[[bool], object], seconds: float, sleep: Callable[[float], object]) -> Flow:
    """After a ``BUSY``: pause and ask again, until there is another answer. The last try is told not to wait."""
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE
    answer = BUSY
    while answer is BUSY:
        # The pauses are counted as well as the clock, which a test may have frozen.
        time_left = max(min(deadline - time.monotonic(), seconds), 0)
        yield partial(sleep, min(pause, time_left))
        answer = yield partial(ask, time_left > pause)
        seconds -= pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)
    return answer


def recovering(run: Run, reporter: Reporter, recover: Callable[[], object], accept: Callable[[Any], object]) -> Flow:
    """Ask the app what an earlier attempt did. Returns ``RUN_AGAIN``, or what ``accept`` makes of the app's answer."""
    try:
        result = yield recover
        if result is RUN_AGAIN:
            run.run_again()
            return RUN_AGAIN
        if result is None:
            raise IdempotencyError("outcome_unknown")
        answer = accept(result)
    except BaseException:
        yield run.give_up_recovery
        yield partial(reporter.duplicate, "outcome_unknown")
        raise
    run.keep_recovered()
    yield partial(reporter.duplicate, "replayed")
    return answer


def observe(decide: Callable[[], object], reporter: Reporter) -> str | None:
    """Decide as if enforcing, for the sake of the reports. Returns the reason, if that would have refused."""
    try:
        decide()
    except Exception as error:
        if not isinstance(error, IdempotencyError):
            reporter.warn(f"would have failed: {summarise(error)}")
        return getattr(error, "reason", None) or "caller_unknown"
    return None
