"""One covered request: run the view, replay its answer, or refuse."""

from __future__ import annotations

from time import time
from urllib.parse import quote

from flask import Flask, Request, Response
from msgspec import Struct

from ..core.outages import summarise
from ..core.places import WINS, Verdict
from ..core.record import Record
from ..core.run import RESUMABLE, Run
from ..current import RUN, RUN_AGAIN, refusal_in
from ..errors import ConfigurationError, IdempotencyError, is_browser
from ..plans import UNSET_STORE, Plan
from ..reporter import Reporter
from ..stores.base import Work
from .answers import as_replay, refusal_of, render, replay
from .attempt import Attempt
from .callers.guessing import CallerFinder
from .callers.logins import Logins
from .declaring.placement import Placement
from .naming import applicant, places_for
from .reads import Reads
from .request.addresses import is_local
from .request.body import Body
from .request.fingerprint import path_of, take_fingerprint
from .request.keys import places_of, read_key, wait_for
from .responses import REPLAYED
from .sessions import SessionWatch

_MAX_CORRECTIONS = 99
_MAX_STORED_PATH = 1024


class Gate(Struct, eq=False):
    app: Flask
    logins: Logins
    plan: Plan
    placement: Placement
    request: Request
    reporter: Reporter
    body: Body
    reads: Reads
    session: SessionWatch
    work: Work
    #: Set once the request has a key, and once that key is won.
    finder: CallerFinder | None = None
    attempt: Attempt | None = None

    def enforce(self) -> Response | None:
        """The answer, or ``None`` if the view is to run."""
        if self.plan.local_only and not is_local(self.request):
            raise ConfigurationError(UNSET_STORE)
        try:
            return self._decide()
        except IdempotencyError as refusal:
            if self.reporter.id is None:
                self.reporter.rejected(refusal.reason)
                if is_browser(self.reads.environ):  # Its page has no word of this.
                    self.reporter.warn(f"was refused: {refusal.reason}. {refusal.description}")
            return render(self.app, self.request, refusal)

    def observe(self) -> None:
        """Report what :meth:`enforce` would do. The view runs in any case."""
        try:
            self._decide()
        except Exception as error:
            if self.reporter.id is None:
                self.body.stop_keeping()
                self.reporter.rejected(getattr(error, "reason", None) or "caller_unknown")
            if not isinstance(error, IdempotencyError):
                self.reporter.warn(f"would have failed: {summarise(error)}")
        # Uncovered, the view would have no claim: its steps would run, and its derived keys be random.
        if self.attempt is not None:
            RESUMABLE.discard(self.attempt.run)
            vars(self.request)[RUN] = None

    def _decide(self) -> Response | None:
        plan, policy, request, reporter = self.plan, self.plan.policy, self.request, self.reporter
        if (found := read_key(policy, request, self.body)) is None:
            self._go_without_key()
            return None
        key, source = found
        reporter.key = key
        size, path = self.body.load(request), path_of(request)
        self.session.enter_gate()
        self.reads.enter_gate()
        finder = CallerFinder(self.app, self.logins, self.reads, self.session, key, plan.key_variables)
        applicants = [applicant(finder, naming, request, path) for naming in plan.namings]
        what = policy.fingerprint, request, path, self.body, size
        shown_path = (path if path.isascii() and path.isprintable() else quote(path))[:_MAX_STORED_PATH]
        record = Record(key, request.method, shown_path, take_fingerprint(*what), (), time())
        self.finder = finder

        correction = 0
        while True:
            places = places_for(applicants, finder, policy, record.fingerprint, correction)
            claims = plan.claims(places, record, reporter, self.work)
            if (decision := plan.contend(claims, wait_for(policy, source), reporter)) is None:
                return None
            verdict, claim = decision
            if verdict is not Verdict.REUSED or (other := claim.found) is None:
                break
            if other.correctable and source.kind == "form" and correction < _MAX_CORRECTIONS:
                correction += 1  # A form that was sent back with its errors leads on to another name.
            elif other.is_format_1 and other.fingerprint == take_fingerprint(*what, format_1=True):
                record.fingerprint = other.fingerprint
            else:
                break

        who = applicants[-1]
        if verdict is Verdict.DONE:
            return replay(claim, policy, finder, who, reporter)
        if verdict not in WINS:
            raise refusal_of(verdict, claim, self.placement, finder, who, reporter)
        run = vars(request)[RUN] = Run(claims, verdict, claim, plan.terms, self.work, reporter.settled)
        self.attempt = Attempt(run, policy, self.placement, source, finder, applicants, reporter)
        if policy.resumable and reporter.enforced:
            self.session.prepare_undo()
        reporter.claimed(run.claim.record.attempt)
        self.reads.resume()
        return self._recover() if verdict is Verdict.RECOVER else None

    def _go_without_key(self) -> None:
        required = self.plan.policy.required
        if self.app.ensure_sync(required)() if callable(required) else required:
            detail = (
                f"Send a unique idempotency key in {places_of(self.plan.policy)}, and the same one with each retry."
            )
            raise IdempotencyError("key_missing", detail)
        self.body.stop_keeping()
        self.reporter.unprotected("key_missing")

    def _recover(self) -> Response | None:
        attempt, recover = self.attempt, self.plan.policy.recover
        assert attempt is not None and recover is not None
        try:
            result = self.app.ensure_sync(recover)()
            if result is RUN_AGAIN:
                attempt.run.run_again()
                return None
            if result is None:
                raise IdempotencyError("outcome_unknown")
            attempt.recovered = attempt.trace.began = attempt.run.kept = True
            response = attempt.take_snapshot(result)
        except BaseException as error:
            self.attempt = vars(self.request)[RUN] = None
            self.reporter.duplicate("outcome_unknown")
            attempt.run.give_up_recovery()
            attempt.close(drain=False)
            if refusal := refusal_in(error):
                raise refusal from error
            raise
        response.headers[REPLAYED] = "true"
        return as_replay(response, "replayed", self.plan.policy, self.reporter)
