"""One run of a view: it watches the view, takes a snapshot of its response, and ends the run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import cycle
from typing import Any, TypeVar

from flask import Response, after_this_request
from msgspec import Struct, field
from werkzeug.exceptions import HTTPException

from ..core.calls import begin_call
from ..core.endings import Ending
from ..core.outages import summarise
from ..core.places import Answer, Call
from ..core.run import Run
from ..current import enter_run, leave_run
from ..options import KeySource, Policy
from ..reporter import Reporter
from .aliases import LaterCaller, becomes_another
from .answers import session_signer
from .callers.guessing import CallerFinder
from .cors import without_cors
from .declaring.placement import Placement
from .forms import holds_key
from .naming import Applicant
from .outcomes import Trace, is_abort, refusal_statuses
from .responses import Head, body_of, head_of, serialise, status_of
from .streams import Recording

T = TypeVar("T")


class Attempt(Struct, eq=False):
    run: Run
    policy: Policy
    placement: Placement
    source: KeySource
    finder: CallerFinder
    #: Under the previous naming, if there is one, and under the present one.
    applicants: list[Applicant]
    reporter: Reporter
    trace: Trace = field(default_factory=Trace)
    recording: Recording | None = None
    #: ``recover`` has found the answer, which is stored whatever its status.
    recovered: bool = False
    _head: Head | None = None
    _body: bytes | None = None
    _postscript: bytes | None = None
    _finished: bool = False
    _later: tuple[LaterCaller, ...] = ()

    def watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ViewCall:
        self.trace.began = True
        return ViewCall(self, begin_call(self.run, (*args, *kwargs.values())))

    def note_error(self, error: BaseException) -> None:
        trace, app, sees = self.trace, self.finder.app, self.placement.sees_function
        if error is not trace.error and (trace.error is None or trace.refusal_statuses):
            # An error after the function has returned is never a refusal: its work is done.
            late = trace.own_status is not None
            trace.refusal_statuses = () if late else refusal_statuses(app, self.finder.request, error, sees)
            trace.error = error

    def leave_view(self) -> None:
        finder, session = self.finder, self.finder.session
        # A scope function that takes a hook's word from g can't see that a login makes the retry another caller.
        may_be_unseen = self.policy.scope is not None and self.reporter.enforced and session.has_news_for_hooks()
        if may_be_unseen and not becomes_another(finder, self.applicants[-1]):
            session.mark_origin(finder.key, self.run.claim.slot.name)
        session.leave_view()

    def restore_caller(self) -> None:
        """A resumable view that fails must leave its caller as it came, as a kill would. Another could not carry on.

        Otherwise its changes stay: an emptied cart or a spent nonce may be all that stops an order under a new key.
        """
        finder = self.finder
        if finder.session.can_undo and any(becomes_another(finder, each) for each in self.applicants):
            finder.logins.forget_user(finder.session.undo_changes())

    def expect_handler(self) -> None:
        after_this_request(self._take_snapshot_of_error)

    def _take_snapshot_of_error(self, response: Response) -> Response:
        # Flask calls this again, with its own 500, if a later hook raises.
        if self._head is None:
            response.make_sequence()
            # Flask-CORS adds its headers inside the error handling. A replay gets its own.
            self._body = body_of(response)
            self._note_head(without_cors(head_of(response)), cors="flask_cors" in sys.modules)
        return response

    def take_snapshot(self, result: Any) -> Response:
        response, policy = self.finder.app.make_response(result), self.policy
        if isinstance(result, HTTPException):
            response.make_sequence()
        if response.is_sequence:
            self._body = body_of(response)
        else:
            # Uncovered, a stream would stop when its client hangs up.
            run, patience = (self.run, policy.lease) if policy.mode == "enforce" else (None, 0)
            limit, reads = policy.max_response_bytes, self.finder.reads
            self.recording = Recording(response, run, reads, limit, patience, self._note_stream_end)
            response.response = self.recording
            self.run.work.meet_obstacle("its response is streamed")
        cors = self.placement.cors is not None
        self._note_head(without_cors(head_of(response)) if cors else head_of(response), cors=cors)
        return response

    def _note_head(self, head: Head, *, cors: bool) -> None:
        reads, session = self.finder.reads, self.finder.session
        self._head, self.trace.status = head, head.status_code
        reads.pause()
        session.stop()
        if cors:
            reads.forget_cors()
        if not session.session.modified:
            return
        if head.status_code >= 500 or (self.trace.error and head.status_code not in self.trace.refusal_statuses):
            self.restore_caller()
        if not session.in_cookie:  # A duplicate sees a login as soon as the session is saved.
            self._follow_caller([])
            self._claim_aliases()
        if sign := session_signer(self.policy, self.applicants[-1], self.run.claim):
            try:
                self._postscript = session.changes(sign)
            except (TypeError, ValueError, KeyError) as error:
                self.reporter.warn(f"will not repeat its changes to the session: {summarise(error)}")

    def follow_response(self, response: Response | None) -> None:
        """A retry may or may not bring its cookies."""
        cookies, claims_may_change = [], False
        for each in self.applicants:
            claims_may_change |= bool(each.caller.user and each.caller.user.claims_may_change)
            if response is not None and each.caller.headers is not None:
                cookies = [value for name, value in response.headers if name.lower() == "set-cookie"]
        if cookies or self.finder.session.session.modified or claims_may_change:
            self._follow_caller(cookies)

    def _follow_caller(self, cookies: list[str]) -> None:
        run, rest = self.run, (self.finder, self.policy, self.reporter)
        pairs = zip(self.applicants, cycle(run.claims))  # Two namings may have come to one name.
        self._later = self._later or tuple(LaterCaller(run, first, claim, *rest) for first, claim in pairs)
        for later in self._later:
            later.follow(cookies)

    def _claim_aliases(self) -> None:
        for later in self._later:
            later.claim_alias()

    def finish(self) -> None:
        """Flask has returned or raised. Raises ``StoreError`` if the view's transaction did not commit."""
        self._finished = True
        if self.recording is None or self.recording.ended or self._ending() >= Ending.FAILED:
            return self._end()
        self.run.commit_early()
        self._claim_aliases()  # The cookie leaves ahead of the stream.

    def _note_stream_end(self, body: bytes | None) -> None:
        self._body = body
        if self.recording is not None and self.recording.error is not None:
            self.trace.error, self.trace.refusal_statuses, self.recording.error = self.recording.error, (), None
        if self._finished:
            self._end()

    def close(self, *, drain: bool) -> None:
        if self.recording is not None:
            self.recording.close(drain=drain and not self.run.ended)

    def _ending(self) -> Ending:
        return self.trace.ending(range(600) if self.recovered else self.policy.store_statuses)

    def _end(self) -> None:
        head, body, policy, answer = self._head, self._body, self.policy, None
        if head is not None:
            wanted = policy.on_duplicate == "replay"
            fits = wanted and body is not None and len(body) <= policy.max_response_bytes
            response = serialise(head, body or b"") if fits else None
            correctable = self.source.kind == "form" and holds_key(body or b"", self.source.name, self.finder.key)
            answer = Answer(
                head.status_code, response, not wanted or response is not None, correctable, self._postscript
            )
        if self.trace.error is not None and not is_abort(self.trace.error):
            self.run.work.undo()  # Even where its handler has answered with a 4xx.
        aliases = [later.alias for later in self._later if later.alias]
        self.run.end(self._ending(), answer, self.trace.error, aliases)
        self.reporter.detached = True
        self.trace.error = None


class ViewCall(Struct, eq=False):
    """Is entered while the app's own function runs."""

    attempt: Attempt
    call: Call
    _token: Any = None

    def __enter__(self) -> Callable[[T], T]:
        self._token = enter_run(self.attempt.run if self.attempt.reporter.enforced else None)
        return self._returned

    def _returned(self, result: T) -> T:
        trace, status = self.attempt.trace, status_of(result)
        self.call.failed = status >= 500
        # A decorator may have tried it again after a failure. A success is never taken back.
        trace.own_status, trace.error = min(status, trace.own_status or status), None
        return result

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        leave_run(self._token)
        self.attempt.run.last_call = self.call
        self.attempt.finder.reads.leave_function()
        if error is not None:
            self.call.failed = True
            self.attempt.note_error(error)
