"""A covered request's way through Flask: where its gate opens, and what is done on each way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flask import Flask, Request, Response

from ..current import BEFORE_GATE, is_replay, refusal_in, work_of_request
from ..errors import ConfigurationError, IdempotencyError
from ..reporter import Reporter
from ..stores.work import watch_work
from .answers import render
from .attempt import Attempt
from .callers.logins import Logins
from .cors import expose_headers
from .declaring.coverage import Route
from .declaring.entrances import Answered
from .gate import Gate
from .reads import Reads
from .request.body import Body
from .responses import status_of
from .sessions import SessionWatch

_NOT_REACHED = (
    "succeeded without its key being checked: a decorator answered it, or called the view's function by another way."
    " If that has an effect, put @idempotent above the decorator."
)


class Visit:
    #: The run of the view, once the key is won.
    attempt: Attempt | None = None
    _answer: Response | None = None
    _opened = _finished = False

    def __init__(self, app: Flask, logins: Logins, route: Route, request: Request) -> None:
        """Before the app's hooks, which may read the body or the headers, change the session or write to a database."""
        plan, placement = route.plan, route.placement
        assert plan is not None and placement is not None
        self.opens_at, self.begins_at = placement.opens_at, placement.begins_at
        reporter = Reporter(app, route.endpoint, route.method, plan.policy.mode == "enforce")
        body = Body(request, plan.policy.max_request_bytes, app.config["MAX_CONTENT_LENGTH"])
        reads = Reads(request, cookies=plan.infers_caller)
        has_login = logins.has_extension or "REMOTE_USER" in reads.environ
        session = SessionWatch(plan.infers_caller, has_login, plan.policy.scope is not None)
        logins.forget_earlier_request()
        vars(request)[BEFORE_GATE] = reporter.enforced
        work = watch_work(work_of_request)
        self._gate = Gate(app, logins, plan, placement, request, reporter, body, reads, session, work)

    def dispatch(self, run_view: Callable[..., Any], args: tuple[Any, ...], is_flasks_own: bool) -> Any:
        """Stands outside all of the view's decorators. The gate itself opens further in."""
        gate, placement, result, refusal = self._gate, self._gate.placement, None, None
        for installation in placement.installations:
            installation.check()
        try:
            if not (is_flasks_own and placement.is_outermost) or self.open():
                result = run_view(*args)
        except Exception as error:
            if self._answer is None:
                if self.attempt is None:
                    raise
                self.attempt.note_error(error)
                if not (isinstance(error, IdempotencyError) and gate.reporter.enforced):
                    self.attempt.expect_handler()
                    raise
                refusal = error
        except BaseException as error:
            if not (isinstance(error, Answered) or refusal_in(error)):
                raise
        finally:
            gate.work.leave()
            self.leave_view()
        if self.attempt is not None and (refusal or self.attempt.run.halt):
            self._refuse(self.attempt, refusal)
            del refusal  # Its traceback holds this frame.
        if not self._opened and status_of(result) < 300:
            gate.reporter.unprotected("not_reached")
            gate.reporter.warn(_NOT_REACHED)
        if self._answer is not None:
            return placement.cors(self._answer) if placement.cors else self._answer
        return result if self.attempt is None else self.attempt.take_snapshot(result)

    def leave_view(self) -> None:
        """It has ended, or a hook has answered in its place. Nothing comes before a gate any more."""
        vars(self._gate.request)[BEFORE_GATE] = False
        if self.attempt is None:
            self._gate.session.stop()
        else:
            self.attempt.leave_view()

    def _refuse(self, attempt: Attempt, refusal: IdempotencyError | None) -> None:
        """In the place of a view that has begun, and has been halted or has raised this."""
        gate = self._gate
        if halt := attempt.run.halt:
            gate.reporter.warn(f"was stopped: {halt.detail or halt.reason}")
            refusal, attempt.trace.error = refusal_in(halt), None
        assert refusal is not None
        gate.reads.pause()
        attempt.restore_caller()
        self._answer = render(gate.app, gate.request, refusal)

    def open(self) -> bool:
        """Whether the view may run. If not, the answer is ready."""
        if not self._opened:
            if self._finished:
                raise ConfigurationError("A decorator called this view after its request. Put @idempotent above it.")
            gate = self._gate
            vars(gate.request)[BEFORE_GATE] = False
            try:
                if gate.reporter.enforced:
                    self._answer = gate.enforce()
                else:
                    gate.observe()
            finally:
                self.attempt = gate.attempt
            self._opened = True
        return self._answer is None

    def note_failure(self) -> None:
        """No handler has answered an exception. Flask makes its own 500 next, or lets the exception out."""
        self._gate.session.stop()
        if self.attempt is not None:
            self.attempt.restore_caller()
            self.attempt.follow_response(None)

    def note_response(self, response: Response) -> None:
        """The response after the hooks."""
        gate = self._gate
        gate.session.stop()
        if self.attempt is not None:
            self.attempt.trace.final_status = response.status_code
            self.attempt.follow_response(response)
        if not gate.reporter.enforced:
            return
        is_refused = self._answer is not None and self.attempt is None and gate.session.session and not is_replay()
        if is_refused and gate.finder and gate.plan.infers_caller:
            gate.finder.withhold_new_identity(response)
        if origin := gate.reads.environ.get("HTTP_ORIGIN"):
            expose_headers(response, origin)

    def finish(self, error: BaseException | None = None) -> None:
        """Flask has returned, or raised ``error``. Raises ``StoreError`` if the view's transaction did not commit."""
        self._finished = True
        del self._gate.request  # It holds this visit. Left in a cycle, its body would stay until a collection.
        try:
            if self.attempt is not None:
                if error is not None:
                    self.attempt.trace.error, self.attempt.trace.refusal_statuses = error, ()
                self.attempt.finish()
        finally:
            self._gate.work.close()

    @property
    def needs_closing(self) -> bool:
        return bool(self._gate.body.spool or (self.attempt and self.attempt.recording))

    def close(self, *, drain: bool = True) -> None:
        """The response has gone out, or never will."""
        try:
            if self.attempt is not None:
                self.attempt.close(drain=drain)
        finally:
            if self._gate.body.spool:
                self._gate.body.spool.close()
