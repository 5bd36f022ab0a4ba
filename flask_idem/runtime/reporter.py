"""The signals and log lines of one request or call."""

from __future__ import annotations

import logging
import time
from contextvars import Context

from blinker import Signal
from flask import Flask
from msgspec import Struct

from .. import signals
from ..core.halts import Halt
from ..errors import WorkflowHalt

logger = logging.getLogger("flask_idem")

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
    _is_detached: bool = False
    _expects_another_attempt: bool = False
    claimed_at: float = 0.0
    store_has_failed: bool = False
    outcome: str | None = None

    def __str__(self) -> str:
        return f"{self.method} {self.endpoint}: key {self.key!r} (id {self.id})"

    def claimed(self, attempt: int) -> None:
        self.claimed_at = time.monotonic()
        if signals.key_claimed.receivers:
            self._send(signals.key_claimed, signals.KeyClaimed, attempt)

    def ended(self, outcome: str) -> None:
        self.outcome = outcome
        if outcome in _WARNINGS and not (outcome == "kept" and self._expects_another_attempt):
            self.warn(_WARNINGS[outcome])
        if signals.key_settled.receivers:
            self._send(signals.key_settled, signals.KeySettled, outcome, time.monotonic() - self.claimed_at)

    def expect_another_attempt(self) -> None:
        """The failure has been logged, and a retry or a resumer goes on. So the key that is kept needs no warning."""
        self._expects_another_attempt = True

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
        logger.error("%s waits for a person. %s Next: flask idem show %s", str(self), sentence, self.id)
        self._send(signals.workflow_stuck, signals.WorkflowStuck, reason)

    def stopped(self, halt: BaseException) -> None:
        """A halt hides the exception that caused it from the app, so an error tracker must find that in the log."""
        if isinstance(halt, Halt) and not isinstance(halt, WorkflowHalt):  # The workflow has logged its own.
            level = logging.ERROR if halt.__cause__ else logging.WARNING
            logger.log(level, "%s was stopped: %s", str(self), halt.detail or halt.reason, exc_info=halt.__cause__)

    def warn(self, what: str) -> None:
        logger.warning("%s %s", str(self), what)

    def detach(self) -> None:
        """The request is over, so whatever context is current from now on belongs to another."""
        self._is_detached = True

    def _send(self, signal: Signal, kind: type[signals.Event], *details: object) -> None:
        event = kind(self.endpoint, self.method, self.key, self.id, *details, enforced=self.enforced)
        for receiver in signal.receivers_for(self.app):
            try:
                call = self.app.ensure_sync(receiver)
                Context().run(call, self.app, event=event) if self._is_detached else call(self.app, event=event)
            except Exception:
                logger.exception("A subscriber to %s failed.", kind.__name__)
