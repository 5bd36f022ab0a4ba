"""What views and functions share at the gate: winning a key, refusing a duplicate, and reporting both."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextvars import Context

from blinker import Signal
from flask import Flask
from msgspec import Struct

from . import signals
from .core.claim import WINS, Claim, Verdict
from .core.halts import Halt
from .core.renaming import acquire_either, link_names
from .errors import IdempotencyError, WorkflowHalt
from .plans import Naming, Plan
from .stores.base import StoreError

logger = logging.getLogger("flask_idem")

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.02
# A completion that was sent without waiting may be overtaken by the retry that its response prompts.
_IN_FLIGHT_SECONDS = 0.05

_REFUSALS = {
    "in_progress": ("in_progress", None),
    "reused": ("key_reused", None),
    "unknown": ("outcome_unknown", None),
    "unreadable": ("response_unavailable", "This key has been used, and its record can't be read."),
    "unproven": ("response_unavailable", None),
    "elsewhere": (
        "response_unavailable",
        "This same request was made under this key with other credentials, so it is not carried out again. Retry with"
        " the first ones, or look the result up. The app's owner can say who is calling with @idem.scope.",
    ),
}
_WARNINGS = {
    "kept": "is kept without a response",
    "lost": "could not be settled: its claim was lost, or the store kept failing",
}


class Reporter(Struct, eq=False):
    """One request's signals and log lines. It outlives the request when a write is confirmed or repeated later."""

    app: Flask
    endpoint: str
    method: str
    enforced: bool
    key: str | None = None
    #: The key's stored name. It is set once the store has been asked.
    id: str | None = None
    #: The request has let go, so whatever context is current belongs to another.
    detached: bool = False
    claimed_at: float = 0.0
    store_has_failed: bool = False
    outcome: str | None = None

    def __str__(self) -> str:
        return f"{self.method} {self.endpoint}: key {self.key!r} (id {self.id})"

    def claimed(self, attempt: int) -> None:
        self.claimed_at = time.monotonic()
        if signals.key_claimed.receivers:
            self._send(signals.key_claimed, signals.KeyClaimed, attempt)

    def settled(self, outcome: str) -> None:
        self.outcome = outcome
        if outcome in _WARNINGS:
            self.warn(_WARNINGS[outcome])
        if signals.key_settled.receivers:
            self._send(signals.key_settled, signals.KeySettled, outcome, time.monotonic() - self.claimed_at)

    def duplicate(self, outcome: str, cause: str | None = None) -> None:
        if outcome in ("outcome_unknown", "response_unavailable"):
            self.warn(f"{'was' if self.enforced else 'would be'} refused: {outcome}{f'. {cause}' if cause else ''}")
        if signals.duplicate_detected.receivers:
            self._send(signals.duplicate_detected, signals.DuplicateDetected, outcome)

    def rejected(self, reason: str) -> None:
        self._send(signals.request_rejected, signals.RequestRejected, reason)

    def unprotected(self, reason: str) -> None:
        if reason == "fail_open":  # The outage itself is a warning, and one for each request would drown it.
            logger.info("%s runs unprotected, as fail_open allows", self)
        self._send(signals.request_unprotected, signals.RequestUnprotected, reason)

    def store_failed(self, operation: str, error: Exception) -> None:
        self.store_has_failed = True
        self._send(signals.cache_failed, signals.CacheFailed, operation, error)

    def resumed(self, attempt: int, outcome: str) -> None:
        self._send(signals.workflow_resumed, signals.WorkflowResumed, attempt, outcome)

    def stuck(self, reason: str, sentence: str | None) -> None:
        logger.error("%s waits for a person. %s See: flask idem show %s", str(self), sentence, self.id)
        self._send(signals.workflow_stuck, signals.WorkflowStuck, reason)

    def stopped(self, halt: BaseException) -> None:
        """A halt hides the exception that caused it from the app, so an error tracker must find that in the log."""
        if isinstance(halt, Halt) and not isinstance(halt, WorkflowHalt):  # The workflow has logged its own.
            level = logging.ERROR if halt.__cause__ else logging.WARNING
            logger.log(level, "%s was stopped: %s", str(self), halt.detail or halt.reason, exc_info=halt.__cause__)

    def warn(self, what: str) -> None:
        logger.warning("%s %s", str(self), what)

    def _send(self, signal: Signal, kind: type[signals.Event], *details: object) -> None:
        event = kind(self.endpoint, self.method, self.key, self.id, *details, enforced=self.enforced)
        for receiver in signal.receivers_for(self.app):
            try:
                call = self.app.ensure_sync(receiver)
                Context().run(call, self.app, event=event) if self.detached else call(self.app, event=event)
            except Exception:
                logger.exception("A subscriber to %s failed.", kind.__name__)


def win(
    plan: Plan, make_claim: Callable[[Naming], Claim], wait: float, reporter: Reporter
) -> tuple[Verdict, Claim] | None:
    """Try for the key, for up to ``wait`` seconds while another run has it.

    Returns ``None`` where the store is down and ``fail_open`` lets the run go ahead.
    """
    claim = make_claim(plan.naming)
    old = None
    try:
        if plan.previous is not None:
            old = link_names(claim, make_claim(claim.call("read", lambda: plan.previous_in_its_store)))
        reporter.id = claim.name
        verdict, winner = acquire_either(claim, old) if old else (claim.acquire(), claim)
        if verdict == "in_progress":
            verdict, winner = _keep_trying(claim, old, wait)
    except StoreError:
        reporter.id = claim.name
        if not plan.policy.fail_open:
            raise IdempotencyError("store_unavailable") from None
        if claim.found_name:  # It has seen its key taken, so it is a duplicate.
            raise refuse(reporter, "in_progress") from None
        reporter.unprotected("fail_open")
        return None
    reporter.id = winner.name if verdict in WINS else winner.found_name or winner.name
    return verdict, winner


def _keep_trying(claim: Claim, old: Claim | None, wait: float) -> tuple[Verdict, Claim]:
    outcome: tuple[Verdict, Claim] = "in_progress", claim
    wait = max(wait, _IN_FLIGHT_SECONDS * (claim.store.defers and claim.terms.defers))
    deadline = time.monotonic() + wait
    pause = _FIRST_PAUSE
    # The pauses are counted as well as the clock, which a test may have frozen.
    while outcome[0] == "in_progress" and (time_left := min(deadline - time.monotonic(), wait)) > 0:
        time.sleep(min(pause, time_left))
        wait -= pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)
        outcome = acquire_either(claim, old) if old else (claim.acquire(), claim)
    return outcome


def refuse(reporter: Reporter, reason: str, detail: str | None = None, status: int | None = None) -> IdempotencyError:
    """The refusal of a duplicate, reported."""
    reporter.duplicate(reason, detail)
    return IdempotencyError(reason, detail, status)


def refuse_for(verdict: Verdict, claim: Claim, reporter: Reporter, detail: str | None = None) -> IdempotencyError:
    reason, usual = _REFUSALS[verdict]
    cut_off = [step.name for step in claim.found.steps if step.state == "started"] if claim.found else []
    if verdict == "unknown" and claim.found and claim.found.obstacle:
        usual = claim.found.obstacle
    elif verdict == "unknown" and cut_off:
        usual = f"The first request with this key was cut off in the step {cut_off[-1]!r}, which may have taken effect."
    return refuse(reporter, reason, detail or usual)
