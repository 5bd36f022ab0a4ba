"""One run of a view: what was seen of it, the copy of its response, and which of the four endings that makes."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import Any, TypeVar

from flask import Response
from werkzeug.exceptions import HTTPException

from ..core.claim import Answer
from ..core.endings import Ending, Fate
from ..core.pointers import Pointer
from ..core.run import Run
from ..current import get_request, running
from ..options import KeySource
from ..reporter import Reporter
from .caller import Caller
from .cors import READ_BY_CORS, without_cors
from .declaring.placement import Placement
from .forms import holds_key
from .handlers import is_abort, refusal_statuses
from .proofs import VISITOR, Proof
from .reads import Reads
from .responses import Head, body_of, head_of, serialise, status_of
from .streams import Recording

T = TypeVar("T")


class Attempt:
    #: The app's own function began, and the status in what it returned.
    has_begun = False
    own_status: int | None = None
    #: The last exception that came out of it or of its decorators, and the statuses that make that one a refusal.
    error: BaseException | None = None
    refusal_statuses: Container[int] = ()
    #: Flask-Login refused the caller, perhaps with a redirect.
    is_turned_away = False
    #: The response outside the view's decorators, before the app's ``after_request`` hooks.
    head: Head | None = None
    recording: Recording | None = None
    _body: bytes | None = None
    #: The status after those hooks. It stays 500 if one of them raises.
    final_status = 500
    #: Flask has returned, so only a stream may still be running.
    _is_finished = False

    #: What ``web/later.py`` found: the sealed cookies, the names under which a retry may come, and its callers there.
    cookies: bytes | None = None
    later_pointers: tuple[Pointer, ...] = ()
    later_callers: tuple[tuple[str, Caller], ...] = ()
    #: The view is resumable, and has logged its caller in or out.
    has_changed_caller = False

    def __init__(
        self, run: Run, proof: Proof, placement: Placement, source: KeySource, reads: Reads | None, reporter: Reporter
    ) -> None:
        self.run = run
        #: An observed view must behave as if it had no claim.
        self.visible_run = run if reporter.enforced else None
        self.proof = proof
        self.policy = proof.plan.policy
        self._store_statuses: Container[int] = self.policy.store_statuses
        self._placement = placement
        self._source = source
        self._reads = reads
        self._reporter = reporter
        self._tokens: list[Any] = []
        if reads is not None:
            reads.note = proof.note

    def note_reads(self, counts: bool) -> None:
        """What is looked up after the copy is taken does not count, since that code runs afresh for a replay."""
        if self._reads is not None:
            self._reads.note = self.proof.note if counts else id

    def __enter__(self) -> None:
        """The app's own function begins."""
        if self.has_begun:
            self.note_reads(True)
            self.run.call_again()
        self.has_begun = True
        self._tokens.append(running.set((self.visible_run, get_request())))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        running.reset(self._tokens.pop())
        if error is not None:
            self.note_error(error)
        if "flask_cors" in sys.modules and self._reads is not None:
            # Flask-CORS looks at the request next, and will look at a retry too.
            note = self.proof.note
            self._reads.note = lambda name: name in READ_BY_CORS or note(name)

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
                sees = self._placement.sees_function
                self.refusal_statuses = refusal_statuses(self._reporter.app, get_request(), error, sees)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.refusal_statuses = ()

    def take_copy(self, result: Any) -> Response:
        response = self._reporter.app.make_response(result)
        if isinstance(result, HTTPException):
            response.make_sequence()
        if response.is_sequence:
            self._body = body_of(response)
        else:
            self._record_stream(response)
        self.head = without_cors(head_of(response)) if self._placement.cors else head_of(response)
        self.note_reads(False)
        return response

    def take_copy_of_error(self, response: Response) -> None:
        """Flask-CORS adds its headers inside Flask's error handling, and a replay gets its own."""
        response.make_sequence()
        self._body = body_of(response)
        self.head = without_cors(head_of(response))

    def take_recovered(self, result: Any) -> Response:
        """``recover`` has found the answer, which is stored whatever its status."""
        self.has_begun = self.run.is_kept = True
        self._store_statuses = range(600)
        return self.take_copy(result)

    def _record_stream(self, response: Response) -> None:
        response.response = self.recording = Recording(
            response,
            run=self.visible_run,
            note_reads=self.note_reads,
            limit=self.policy.max_response_bytes,
            # Without us, a stream would stop when its client hangs up.
            patience=self.policy.lease if self.visible_run else 0,
            on_end=self._note_stream_end,
        )
        self.run.work.meet_obstacle("its response is streamed")

    def _note_stream_end(self, body: bytes | None, error: BaseException | None) -> None:
        self._body = body
        if error is not None:
            self.fail(error)
        if self._is_finished:
            self._end()

    def ending(self) -> Ending:
        """The first rule that fits decides."""
        if self.error is not None and not isinstance(self.error, Exception):
            return Ending.INTERRUPTED
        if self.head is None:
            return Ending.FAILED
        status = self.head.status_code
        if self.error is not None and status not in self.refusal_statuses:
            return Ending.FAILED
        if self.final_status >= 400 and self.final_status // 100 > status // 100:
            return Ending.FAILED  # A hook made a worse class of error out of the answer.
        if self.is_turned_away or (not self.has_begun and 300 <= status < 400):
            return Ending.DECLINED  # It was sent to a login page.
        if status in self._store_statuses:
            return Ending.DONE
        own = self.own_status
        if own is not None and (own in self._store_statuses or own < 400 <= status):
            return Ending.FAILED  # The function succeeded, and a decorator made an error of that.
        return Ending.FAILED if status >= 500 else Ending.DECLINED

    def finish(self) -> None:
        """Flask has returned or raised. Raises ``StoreError`` if the view's transaction did not commit."""
        self._is_finished = True
        if self.recording is None or self.recording.ended or self.ending() >= Ending.FAILED:
            return self._end()
        self.run.commit_early()
        self.place_later_pointers()  # The cookies leave ahead of the stream.

    def _end(self) -> None:
        if self.later_callers:
            self._add_later_proofs()
        if self.error is not None and not is_abort(self.error):
            self.run.work.undo()  # Even where its handler has answered with a 4xx.
        fate = self.run.end(self.ending(), self._answer(self.head) if self.head else None, self.error)
        if self.later_pointers and fate not in (None, Fate.GIVE_BACK):
            self.place_later_pointers()
        self._reporter.detached = True
        self.error = None

    def _answer(self, head: Head) -> Answer:
        body = self._body
        is_wanted = self.policy.on_duplicate == "replay"
        response = None
        if is_wanted and body is not None and len(body) <= self.policy.max_response_bytes:
            response = serialise(head, body)
        correctable = self._source.kind == "form" and holds_key(
            body or b"", self._source.name, self.run.claim.record.key
        )
        return Answer(head.status_code, response, is_wanted and response is None, correctable, self.cookies)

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
