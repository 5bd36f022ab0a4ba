"""One run of a view: where it begins, what was seen of it, its response, and which of the four endings that makes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Container
from functools import wraps
from typing import Any, TypeVar

from flask import Response, has_request_context
from msgspec import field
from werkzeug.exceptions import HTTPException

from ..admission import Reporter
from ..core.claim import Answer
from ..core.endings import GIVE_BACK, Ending
from ..core.opaque import Opaque
from ..core.pointers import Pointer
from ..core.run import Run
from ..current import GATE, get_request, running
from ..options import KeySource
from .caller import Caller
from .cors import READ_BY_CORS, is_cors
from .forms import holds_key
from .handlers import is_abort, refusal_statuses
from .proofs import VISITOR, Proof, Reads, ignore
from .responses import serialise, status_of
from .streams import Recording

T = TypeVar("T")


class Answered(BaseException):
    """Carries the gate's answer out past a view's decorators, which would take it for the view's result or error."""


def entrance(view: Callable[..., Any], post: object, on_bypass: Callable[[bool], None] | None = None) -> Any:
    """A wrapper at which a request's gate opens, or at which its view's own function begins.

    It acts only for a gate that opens or begins at ``post``, so that any route may call it. ``on_bypass`` is told of
    each other call, and whether the request has a gate at all.
    """

    def find_gate() -> Any:
        gate = vars(get_request()).get(GATE) if has_request_context() else None
        if gate is not None and (post is gate.placement.opens_at or post is gate.placement.begins_at):
            return gate
        if on_bypass is not None:
            on_bypass(gate is not None)
        return None

    @wraps(view)
    def gated(*args: Any, **kwargs: Any) -> Any:
        if gate := find_gate():
            if not (gate.may_run or gate.open()):
                raise Answered
            if gate.attempt and post is gate.placement.begins_at:
                with gate.attempt:
                    return gate.attempt.note_result(view(*args, **kwargs))
        return view(*args, **kwargs)

    @wraps(view)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        from asgiref.sync import sync_to_async

        if gate := find_gate():
            # The gate blocks, and may call the app's own async functions, so it opens off the event loop.
            if not (gate.may_run or await sync_to_async(gate.open)()):
                raise Answered
            if gate.attempt and post is gate.placement.begins_at:
                with gate.attempt:
                    return gate.attempt.note_result(await view(*args, **kwargs))
        return await view(*args, **kwargs)

    return gated_async if inspect.iscoroutinefunction(view) else gated


class Attempt(Opaque):
    run: Run
    #: The run as the view sees it. An observed view must behave as if it had no claim.
    visible_run: Run | None
    proof: Proof
    #: What is looked up after the copy is taken does not count, since that code runs afresh for a replay.
    reads: Reads
    reporter: Reporter
    source: KeySource
    store_statuses: Container[int]
    #: False where decorators hide the function, so that their errors can't be told from its own.
    sees_function: bool

    #: The app's own function began, and the status in what it returned.
    has_begun: bool = False
    own_status: int | None = None
    #: The last exception that came out of it or of its decorators, and the statuses that make that one a refusal.
    error: BaseException | None = None
    refusal_statuses: Container[int] = ()
    #: Flask-Login refused the caller, perhaps with a redirect.
    is_turned_away: bool = False

    #: The response outside the view's decorators, before the app's ``after_request`` hooks.
    status: int | None = None
    _status_line: str = ""
    _headers: list[tuple[str, str]] = field(default_factory=list)
    _body: bytes | None = None
    recording: Recording | None = None
    #: The status after those hooks. It stays 500 if one of them raises.
    final_status: int = 500

    #: What ``web/later.py`` found: the sealed cookies, the names under which a retry may come, and its callers there.
    cookies: bytes | None = None
    later_pointers: tuple[Pointer, ...] = ()
    later_callers: tuple[tuple[str, Caller], ...] = ()
    #: The view is resumable, and has logged its caller in or out.
    has_changed_caller: bool = False
    #: Flask has returned, so only a stream may still be running.
    _is_finished: bool = False
    _tokens: list[Any] = field(default_factory=list)

    def __enter__(self) -> None:
        """The app's own function begins."""
        if self.has_begun:
            self.reads.note = self.proof.note
            self.run.call_again()
        self.has_begun = True
        self._tokens.append(running.set((self.visible_run, get_request())))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        running.reset(self._tokens.pop())
        if error is not None:
            self.note_error(error)
        if "flask_cors" in sys.modules:
            # Flask-CORS looks at the request next, and will look at a retry too.
            proof = self.proof
            self.reads.note = lambda name: None if name in READ_BY_CORS else proof.note(name)

    def note_result(self, result: T) -> T:
        status = status_of(result)
        # A decorator may have called the function again after a failure. A success is never taken back.
        self.own_status = min(status, self.own_status or status)
        self.error = None
        return result

    def note_error(self, error: BaseException) -> None:
        if error is not self.error and (self.error is None or self.refusal_statuses):
            self.fail(error)
            if self.own_status is None:  # An error after the function has returned is no refusal: its work is done.
                self.refusal_statuses = refusal_statuses(self.reporter.app, get_request(), error, self.sees_function)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.refusal_statuses = ()

    def take_copy(self, result: Any, has_cors: object = False, *, is_error: bool = False) -> Response:
        """``has_cors`` says that Flask-CORS may have added its headers already. A replay gets its own."""
        response = self.reporter.app.make_response(result)
        if is_error or isinstance(result, HTTPException):
            response.make_sequence()
        chunks: Any = response.response
        if not response.is_sequence:
            self._record_stream(response)
        elif len(chunks) == 1 and type(chunks[0]) is bytes:
            self._body = chunks[0]
        else:
            self._body = b"".join(response.iter_encoded())
        self._status_line = response.status
        self._headers = response.headers.to_wsgi_list()
        if has_cors:
            self._headers = [header for header in self._headers if not is_cors(header)]
        self.status = response.status_code
        self.reads.note = ignore
        return response

    def _record_stream(self, response: Response) -> None:
        policy = self.proof.plan.policy
        response.response = self.recording = Recording(
            chunks=response.iter_encoded(),
            close_chunks=getattr(response.response, "close", None),
            length=response.content_length,
            is_file=response.direct_passthrough,
            run=self.visible_run,
            reads=self.reads,
            note=self.proof.note,
            limit=policy.max_response_bytes,
            # Without us, a stream would stop when its client hangs up.
            patience=policy.lease if self.visible_run else 0,
            on_end=self._note_stream_end,
        )
        self.run.claim.work.meet_obstacle("its response is streamed")

    def _note_stream_end(self, body: bytes | None, error: BaseException | None) -> None:
        self._body = body
        if error is not None:
            self.fail(error)
        if self._is_finished:
            self.finish()

    def ending(self) -> Ending:
        """The first rule that fits decides."""
        if self.error is not None and not isinstance(self.error, Exception):
            return Ending.INTERRUPTED
        if (status := self.status) is None:
            return Ending.FAILED
        if self.error is not None and status not in self.refusal_statuses:
            return Ending.FAILED
        if self.final_status >= 400 and self.final_status // 100 > status // 100:
            return Ending.FAILED  # A hook made a worse class of error out of the answer.
        if self.is_turned_away or (not self.has_begun and 300 <= status < 400):
            return Ending.DECLINED  # It was sent to a login page.
        if status in self.store_statuses:
            return Ending.DONE
        own = self.own_status
        if own is not None and (own in self.store_statuses or own < 400 <= status):
            return Ending.FAILED  # The function succeeded, and a decorator made an error of that.
        return Ending.FAILED if status >= 500 else Ending.DECLINED

    def finish(self) -> None:
        """Flask has returned or raised, or a stream has ended after that.

        Raises ``StoreError`` if the view's transaction did not commit.
        """
        self._is_finished = True
        run = self.run
        ending = self.ending()
        if self.recording is not None and not self.recording.ended and ending < Ending.FAILED:
            run.commit_early()
            return self.place_later_pointers()  # The cookies leave ahead of the stream.

        if self.later_callers:
            self._add_later_proofs()
        if self.error is not None and not is_abort(self.error):
            run.claim.work.undo()  # Even where its handler has answered with a 4xx.
        policy = self.proof.plan.policy
        body = self._body
        answer = Answer(self.status, None, cookies=self.cookies)
        if policy.on_duplicate == "replay":
            if body is not None and len(body) <= policy.max_response_bytes:
                answer.response = serialise(self._status_line, self._headers, body)
            answer.is_missing = answer.response is None
        if self.source.kind == "form":
            answer.correctable = holds_key(body or b"", self.source.name, run.claim.record.key)

        fate = run.end(ending, answer, self.error)
        if self.later_pointers and fate not in (None, GIVE_BACK):
            self.place_later_pointers()
        self.reporter.detached = True
        self.error = None

    def place_later_pointers(self, *, before_commit: bool = False) -> None:
        for pointer in self.later_pointers:
            if pointer.value or not before_commit:  # On SQLite a new one would wait for our own transaction.
                self.run.claim.insist_on(pointer)

    def _add_later_proofs(self) -> None:
        record = self.run.claim.record
        read = self.proof.hashes.keys() - (self.proof.caller.shown or {}).keys()
        for name, caller in self.later_callers:
            later = self.proof.of(name, caller)
            later.add(read)
            if not (caller.user or later.hashes.keys() & {"session", "cookies"}):
                later.add([VISITOR])  # A guest whose session was emptied would otherwise look like every other.
            if name != self.proof.name:
                proofs = record.later_proofs = dict(record.later_proofs or {})
                proofs[name] = (*proofs.get(name, ()), later.hashes)
            elif later.hashes not in record.proofs:
                record.proofs += (later.hashes,)

    def close(self, *, drain: bool) -> None:
        if self.recording is not None:
            self.recording.close(drain=drain and not self.run.has_ended)
