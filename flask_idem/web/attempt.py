"""One run of a view under a claim: what was seen of it, its response, and which of the four endings that makes."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import Any, TypeVar

from flask import Response
from msgspec import field
from werkzeug.exceptions import HTTPException

from ..core.claim import Answer, Claim
from ..core.endings import GIVE_BACK, Ending
from ..core.no_repr import NoRepr
from ..core.run import Run
from ..core.verdicts import Verdict
from ..current import get_request, running
from ..errors import IdempotencyError, WorkflowHalt, WorkflowPending, refusal_in
from .browser.field import holds_key
from .caller_changes import CallerChange
from .callers.caller import Caller
from .callers.proof import Proof
from .claimant import Claimant
from .request.reads import Reads, ignore
from .response.copies import Copy, copy_of
from .response.cors import READ_BY_CORS
from .response.handlers import declining_statuses, is_abort, status_outside_flask
from .response.stored import status_of
from .response.streams import Recording

T = TypeVar("T")

_TRY_LATER_STATUSES = (409, 425, 429, 503)


class Attempt(NoRepr):
    claimant: Claimant
    run: Run
    #: The run as the view sees it. An observed view must behave as if it had no claim.
    visible_run: Run | None
    _caller: Caller
    _proof: Proof
    #: What is looked up after the copy is taken does not count, since that code runs afresh for a replay.
    _reads: Reads
    _store_statuses: Container[int]

    #: The app's own function began, and the status in what it returned.
    _has_begun: bool = False
    _own_status: int | None = None
    #: The last exception that came out of it or of its decorators, and the statuses with which that one declines.
    _error: BaseException | None = None
    _declining_statuses: Container[int] = ()
    #: Flask-Login refused the caller, perhaps with a redirect.
    _is_turned_away: bool = False

    _copy: Copy | None = None
    _recording: Recording | None = None
    #: The status after the app's ``after_request`` hooks. It stays 500 if one of them raises.
    _final_status: int = 500

    _change: CallerChange | None = None
    #: The view is resumable, and has logged its caller in or out.
    _has_changed_caller: bool = False
    #: Flask has returned, so only a stream may still be running.
    _is_finished: bool = False
    _tokens: list[Any] = field(default_factory=list)

    @classmethod
    def begin(cls, claimant: Claimant, verdict: Verdict, claim: Claim) -> Attempt:
        """The key is won. From here on, what the app looks up goes into the proof."""
        plan = claimant.route.plan
        caller, proof = claimant.callers[claim]
        reads = proof.watch(claimant.incoming)
        run = Run(claim, is_recovering=verdict == "recover")
        return cls(claimant, run, run if plan.is_enforced else None, caller, proof, reads, plan.policy.store_statuses)

    @property
    def is_streaming(self) -> bool:
        return self._recording is not None

    # The app's own function

    def __enter__(self) -> None:
        if self._has_begun:
            self._reads.note = self._proof.note
            self.run.call_again()
        self._has_begun = True
        self._tokens.append(running.set((self.visible_run, get_request())))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        running.reset(self._tokens.pop())
        if error is not None:
            self._note_error(error)
        if "flask_cors" in sys.modules:
            # Flask-CORS looks at the request next, and will look at a retry too.
            proof = self._proof
            self._reads.note = lambda name: None if name in READ_BY_CORS else proof.note(name)

    def note_result(self, result: T) -> T:
        status = status_of(result)
        # A decorator may have called the function again after a failure. A later failure does not cancel a success.
        self._own_status = min(status, self._own_status or status)
        self._error = None
        return result

    def _note_error(self, error: BaseException) -> None:
        if error is not self._error and (self._error is None or self._declining_statuses):
            self.fail(error)
            if self._own_status is None:  # An error after the function has returned can't decline: its work is done.
                route = self.claimant.route
                self._declining_statuses = declining_statuses(
                    route.app, get_request(), error, route.placement.sees_function
                )

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._declining_statuses = ()

    def note_escaped(self, error: BaseException) -> None:
        """An error has come out of Flask. If the view aborted, that may only be how its answer travels on."""
        status = status_outside_flask(error)
        if status is None or self._copy is not None or status not in self._declining_statuses:
            return self.fail(error)
        self._copy = copy_of(Response(status=status), has_cors=False)
        self._copy.body = None  # It is rendered where we can't see it.
        self._final_status = status

    def note_turned_away(self) -> None:
        self._is_turned_away = True

    # What comes out of the view's decorators

    def takes_as_refusal(self, error: Exception) -> bool:
        """False for an exception that is for the app's error handlers."""
        self._note_error(error)
        if is_abort(error) and self._reports_pending_as_failed(error):
            self.run.halt_at_bar()
            return True
        return isinstance(error, IdempotencyError) and self.visible_run is not None

    def note_caller(self) -> None:
        """Note whether a resumable view has logged in or out. If it then fails, its session is not saved.

        Its retry thus has the same name, and can carry the run on.
        """
        claim = self.run.claim
        if claim.terms.resumable and self.claimant.incoming.session.live.modified:
            later = self.claimant.later_caller(claim, {})
            self._has_changed_caller = later is None or later[0] != claim.name

    def refusal_after_halt(self, result: object) -> IdempotencyError | None:
        """The view may have swallowed a halt, and returned this result. A halt that is no refusal is raised."""
        if self.run.barred_by is not None and self._reports_pending_as_failed(result):
            self.run.halt_at_bar()
        if (halt := self.run.halt) is None:
            return None
        refusal = halt if isinstance(halt, IdempotencyError) else refusal_in(halt)
        if refusal is None:
            self.fail(halt)
            raise halt
        self._error = None
        self.claimant.reporter.stopped(halt)
        if isinstance(halt, WorkflowHalt) and self.run.may_be_resumed:
            self.claimant.reporter.expect_another_attempt()
        return refusal

    def _reports_pending_as_failed(self, result: object) -> bool:
        """Whether the view says that a workflow has failed though it goes on, as after a bare ``except``."""
        if not isinstance(self.run.barred_by, WorkflowPending):
            return isinstance(self.run.barred_by, WorkflowHalt)
        return (status := status_of(result)) >= 400 and status not in _TRY_LATER_STATUSES

    # The response

    def take_copy(self, result: Any) -> Response:
        route = self.claimant.route
        response = route.app.make_response(result)
        if isinstance(result, HTTPException):
            response.make_sequence()
        if not response.is_sequence:
            self._record_stream(response)
        self._copy = copy_of(response, has_cors=route.placement.cors is not None)
        self.stop_noting()
        return response

    def take_recovered(self, result: Any) -> Response:
        """The answer that ``recover`` has found is stored whatever its status."""
        self._has_begun = True
        self._store_statuses = range(600)
        return self.take_copy(result)

    def take_handlers_copy(self, response: Response) -> None:
        """Where the view raised, the response comes from an error handler."""
        if self._copy is None and self._error is not None:
            response.make_sequence()
            self._copy = copy_of(response, has_cors=True)  # Flask-CORS adds its headers inside Flask's error handling.

    def stop_noting(self) -> None:
        self._reads.note = ignore

    def _record_stream(self, response: Response) -> None:
        policy = self._proof.plan.policy
        response.response = self._recording = Recording(
            chunks=response.iter_encoded(),
            close_chunks=getattr(response.response, "close", None),
            length=response.content_length,
            is_file=response.direct_passthrough,
            run=self.visible_run,
            reads=self._reads,
            note=self._proof.note,
            limit=policy.max_response_bytes,
            # An observed stream stops when its client hangs up, as it would without us.
            patience=policy.lease if self.visible_run else 0,
            on_end=self._note_stream_end,
        )
        self.run.claim.writes.meet_obstacle("its response is streamed")

    def _note_stream_end(self, body: bytes | None, error: BaseException | None) -> None:
        if self._copy is not None:
            self._copy.body = body
        if error is not None:
            self.fail(error)
        if self._is_finished:
            self.finish()

    # The session and the cookies

    def may_save_session(self, response: Response) -> bool:
        session = self.claimant.incoming.session
        if not session.live.modified:
            return True
        if self._has_changed_caller and self._fails_with(response):
            return False
        if not session.in_cookie:  # A duplicate sees a login as soon as it is saved on the server.
            change = self._caller_change()
            change.follow_caller({})
            change.place_pointers(before_commit=self._proof.plan.policy.transaction)
        return True

    def note_final(self, response: Response) -> None:
        """The app's hooks have run, and the session is saved."""
        is_modified = self.claimant.incoming.session.live.modified
        self._final_status = response.status_code
        if self._has_changed_caller and self._fails_with(response):
            del response.headers["Set-Cookie"]
            self._caller_change().follow_caller({})  # A guest whose id a hook made up will get another one.
        elif is_modified or response.headers.getlist("Set-Cookie") or self._caller.may_change_unseen:
            self._caller_change().follow_response(response)

    def _fails_with(self, response: Response) -> bool:
        return self._ending(response.status_code) >= Ending.FAILED

    def _caller_change(self) -> CallerChange:
        if self._change is None:
            self._change = CallerChange(self.claimant, self.run.claim)
        return self._change

    # Ending

    def _ending(self, final_status: int) -> Ending:
        """The first rule that fits decides."""
        if self._error is not None and not isinstance(self._error, Exception):
            return Ending.INTERRUPTED
        if self._copy is None:
            return Ending.FAILED
        status = self._copy.status
        if self._error is not None and status not in self._declining_statuses:
            return Ending.FAILED
        if final_status >= 400 and final_status // 100 > status // 100:
            return Ending.FAILED  # A hook made a worse class of error out of the answer.
        if self._is_turned_away or (not self._has_begun and 300 <= status < 400):
            return Ending.DECLINED  # The caller was sent to a login page.
        if status in self._store_statuses:
            return Ending.DONE
        own = self._own_status
        if own is not None and (own in self._store_statuses or own < 400 <= status):
            return Ending.FAILED  # The function succeeded, and a decorator made an error of that.
        return Ending.FAILED if status >= 500 else Ending.DECLINED

    def finish(self) -> None:
        """Flask has returned or raised, or a stream has ended after that.

        Raises ``StoreError`` if the view's transaction did not commit.
        """
        self._is_finished = True
        run = self.run
        change = self._change
        ending = self._ending(self._final_status)
        if self._recording is not None and not self._recording.ended and ending < Ending.FAILED:
            run.commit_early()
            if change is not None:
                change.place_pointers()  # The cookies leave ahead of the stream.
            return

        if change is not None:
            change.add_proofs()
        if self._error is not None and not is_abort(self._error):
            run.claim.writes.mark_for_rollback()  # Even where its handler has answered with a 4xx.
        fate = run.end(ending, self._answer(), self._error)
        if change is not None and fate not in (None, GIVE_BACK):
            change.place_pointers()
        self.claimant.reporter.detach()
        self._error = None

    def _answer(self) -> Answer:
        policy = self._proof.plan.policy
        incoming = self.claimant.incoming
        copy = self._copy
        answer = Answer(copy.status if copy else None, None, cookies=self._change.cookies if self._change else None)
        if policy.on_duplicate == "replay":
            answer.response = copy.stored(policy.max_response_bytes) if copy else None
            answer.is_missing = answer.response is None
        if incoming.key_source.kind == "form" and copy and copy.body:
            answer.correctable = holds_key(copy.body, incoming.key_source.name, incoming.key)
        return answer

    def close(self, *, drain: bool) -> None:
        """With ``drain``, record the rest of a stream that its client did not wait for."""
        if self._recording is not None:
            self._recording.close(drain=drain and not self.run.has_ended)
