"""One covered request, from top to bottom: run the view, replay its answer, or refuse.

``hooks.py`` makes a gate for each covered request, and a wrapper around the view calls :meth:`Gate.open`. Start-up has
put that wrapper there, or failed. Read :meth:`Gate._decide` first.

The view runs only once its claim is won, and the store lets one request win. The claim's name has the caller in it, so
the claim also takes a pointer whose name has not. That stops a retry which looks like another caller's, unless both
callers are verified. What becomes of the key afterwards is in ``core/endings.py``.

A stored response goes out only where three things match: the name, the fingerprint, and the proof. The proof has what
the caller showed of itself, such as a token, and whatever else the app looked up.
"""

from __future__ import annotations

from time import time
from typing import Any
from urllib.parse import quote

from flask import Request, Response

from ..core.claim import WINS, Claim, Verdict
from ..core.outages import summarise
from ..core.pointers import Pointer
from ..core.record import Record
from ..core.run import Run
from ..current import RUN, RUN_AGAIN, refusal_in, work_of_request
from ..errors import ConfigurationError, IdempotencyError, is_browser
from ..options import KeySource
from ..plans import UNSET_STORE, Naming
from ..reporter import Reporter
from ..stores.work import watch_work
from . import answers
from .attempt import Attempt
from .caller import Caller, scoped_caller
from .callers.evidence import credentials_in, steady_entries
from .callers.guessing import guess_caller
from .cookies import cookies_for
from .declaring.coverage import Route
from .proofs import Proof
from .reads import ENTRY, Reads, watch_headers, watch_request
from .request.addresses import is_local
from .request.body import Body
from .request.fingerprint import host_name, path_of, query_of, take_fingerprint
from .request.keys import UNGUESSABLE_LENGTH, places_of, read_key, wait_for
from .responses import REPLAYED
from .runtime import Runtime
from .sessions import SentSession, texts_of

_MAX_CORRECTIONS = 99
_MAX_STORED_PATH = 1024
_BEHIND_A_VALIDATOR = (
    "can't be carried on: a decorator refuses its retry before the gate, perhaps for what the first try did."
    " Put @idempotent above that decorator."
)


class Gate:
    #: One of these is set once the gate has opened, unless the view runs without a claim.
    attempt: Attempt | None = None
    answer: Response | None = None
    was_opened = False
    may_run = False
    is_replay = False
    #: The request has been answered.
    is_over = False
    #: The first response's cookies, which the replay repeats.
    replayed_cookies: list[str] | None = None
    reads: Reads | None = None
    #: How often a form has been corrected under its key.
    _correction = 0
    _only_looks = False
    #: Flask has called the view, so no hook has answered in its place.
    is_dispatched = False

    def __init__(self, runtime: Runtime, route: Route, request: Request) -> None:
        """Before the app's hooks, which may read the body or the headers, change the session or write to a database."""
        assert route.plan is not None and route.placement is not None
        self.runtime = runtime
        self.plan = plan = route.plan
        self.placement = route.placement
        self.request = request
        #: The server's own environ, in which we can look without it counting as the app's reading.
        self.environ: dict[str, Any] = request.environ
        #: The app's hooks and outer decorators are running. They come before the claim, so nothing protects them.
        self.is_unopened = plan.is_enforced
        self.reporter = Reporter(runtime.app, route.endpoint, route.method, plan.is_enforced)
        self.body = Body(request, plan.policy.max_request_bytes, runtime.app.config["MAX_CONTENT_LENGTH"])
        self.session = SentSession()
        self.work = watch_work(work_of_request)
        self.proofs: dict[Claim, Proof] = {}
        self._read_before: set[str] = set()
        if plan.guesses_caller:
            if runtime.logins.jwt:
                runtime.logins.forget_earlier_request()
            may_be_user = self.session.entries or runtime.logins.has_extension or "REMOTE_USER" in self.environ
            self.reads = watch_request(request, self._read_before.add, self.session.live if may_be_user else None)

    def open(self) -> bool:
        """Whether the view may run. If not, the answer is ready."""
        if not self.may_run and self.answer is None:
            if self.is_over:
                raise ConfigurationError("A decorator called this view after its request. Put @idempotent above it.")
            self.is_unopened = False
            self.was_opened = True
            if self.plan.local_only and not is_local(self.request):
                raise ConfigurationError(UNSET_STORE)
            try:
                if self.plan.is_enforced:
                    self.answer = self._decide()
                else:
                    self._observe()
            except IdempotencyError as refusal:
                self.refuse(refusal)
            self.may_run = self.answer is None
        return self.answer is None

    def _decide(self) -> Response | None:
        """The answer, or ``None`` if the view is to run. A refusal is raised."""
        policy = self.plan.policy
        request = self.request
        if (found := read_key(policy, request, self.body)) is None:
            self._go_without_key()
            return None
        self.key, source = found
        if policy.transaction:  # The claim then commits together with the view's own writes.
            self.work.join(self.plan.naming.keyspace.store, self.plan.on_obstacle)
        if (outcome := self._ask_store(source)) is None:  # The store is down, and the app has chosen fail_open.
            return None
        verdict, claim = outcome
        if verdict not in WINS:
            return self._answer_duplicate(verdict, claim)

        # This request has won. From here on, what the app looks up goes into the proof.
        proof = self.proofs[claim]
        if self.reads is None and policy.fingerprint in ("content", "bytes"):
            self.reads = watch_headers(request, proof.note)
        attempt = self.attempt = Attempt(Run(claim, verdict), proof, self.placement, source, self.reads, self.reporter)
        vars(request)[RUN] = attempt.visible_run
        self.reporter.claimed(claim.record.attempt)
        return self._recover(attempt) if verdict is Verdict.RECOVER else None

    def _ask_store(self, source: KeySource) -> tuple[Verdict, Claim] | None:
        """Take the request's fingerprint, and try to win its key."""
        policy = self.plan.policy
        self.reporter.key = self.key
        size = self.body.load(self.request)
        self.path = path_of(self.request)
        self.fingerprint = take_fingerprint(policy.fingerprint, self.request, self.path, self.body, size)
        wait = wait_for(policy, source)
        outcome = self.plan.win(self._make_claim, wait, self.reporter)
        while outcome and outcome[0] is Verdict.REUSED and self._prepare_another_try(outcome[1].found, source, size):
            outcome = self.plan.win(self._make_claim, wait, self.reporter)
        return outcome

    def _make_claim(self, naming: Naming) -> Claim:
        """A claim, not yet won. Under ``previous=`` the plan asks for a second one, with the old settings."""
        keyspace = naming.keyspace
        caller = self.identify(naming)
        parts = self.parts_of_name(naming)
        name = keyspace.name(caller.identity, *parts, *([self._correction] if self._correction else []))
        proof = Proof(self.plan, naming, name, caller, self.environ)
        if self._read_before and caller.shown is not None:
            for read in self._steady_reads():
                proof.note(read)
        path = self.path if self.path.isascii() and self.path.isprintable() else quote(self.path)
        record = Record(
            self.key, self.request.method, path[:_MAX_STORED_PATH], self.fingerprint, (proof.hashes,), time()
        )
        if not (self.placement.is_outermost or self.plan.guesses_caller):
            record.sender = keyspace.mac(self.fingerprint, self.key, credentials_in(self.environ))
        pointers = []
        if "caller" in naming.scope_by:
            # The first part is what version 0.2.0 called this pointer. Its workers look for the same name.
            record.pointer = keyspace.side_name("twin", *parts, self.fingerprint)
            pointers.append(self._pointer_at(record.pointer, naming, caller))
        claim = Claim(
            keyspace,
            name,
            record,
            matches=proof.matches,
            pointers=pointers,
            terms=self.plan.terms,
            listener=self.reporter,
            work=self.work,
        )
        claim.only_looks = self._only_looks
        self.proofs[claim] = proof
        return claim

    def _pointer_at(self, name: str, naming: Naming, caller: Caller) -> Pointer:
        pointer = Pointer(naming.keyspace.store, name, is_of_request=True, verifier=caller.verifier)
        if naming.scope is None:
            return pointer
        session = self.session
        if session.live.modified and not session.entries and steady_entries(texts_of(session.entries_now())):
            pointer.verifier = ""  # A hook may have just made this caller up, and will make up another for the retry.
        elif self.plan.previous is None and (session.in_cookie or not self.plan.policy.transaction):
            # A scope function knows its caller, so the pointer can wait until a response changes that caller. It
            # can't where old workers rely on it, or where a login is saved before its transaction commits.
            pointer.only_looks = True
        return pointer

    def identify(self, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        """Who is calling. With ``new_cookies``, who that will be once the response has arrived."""
        by_address = "ip" in naming.scope_by
        if "caller" not in naming.scope_by:
            return Caller(("ip", self.request.remote_addr) if by_address else ())
        if naming.scope is not None:
            return scoped_caller(self.runtime.app.ensure_sync(naming.scope)())
        if self.reads is not None and new_cookies is None:
            self.environ.update(dict.items(self.reads))  # A hook may have put the caller there.
        logins = self.runtime.logins
        return guess_caller(
            self.environ, self.key, logins, self.session, by_address=by_address, new_cookies=new_cookies
        )

    def parts_of_name(self, naming: Naming) -> tuple[object, ...]:
        scope_by = naming.scope_by
        endpoint = (self.request.method, self.path) if "endpoint" in scope_by else None
        host = host_name(self.request.host) if "host" in scope_by else None
        query = query_of(self.request) if "query" in scope_by else None
        return naming.namespace, endpoint, host, query, self.key

    @property
    def vouches(self) -> bool:
        """Nobody else could send this request: its key can't be guessed, and its whole body is compared."""
        return len(self.key) >= UNGUESSABLE_LENGTH and self.plan.policy.fingerprint in ("content", "bytes")

    def _answer_duplicate(self, verdict: Verdict, claim: Claim) -> Response:
        """The replay. A refusal is raised."""
        if claim.found and claim.found.cookies and self.plan.is_enforced:
            self.replayed_cookies = cookies_for(verdict, claim, self.environ)
        if verdict is not Verdict.DONE:
            raise answers.refusal_of(verdict, claim, self.proofs[claim], self.placement, self.reporter)
        response = answers.replay(claim, self.plan.policy, self.runtime.app, self.reporter)
        self.is_replay = self.plan.is_enforced
        return response

    def refuse(self, refusal: IdempotencyError) -> None:
        if self.reporter.id is None:  # The store was never asked.
            self.reporter.rejected(refusal.reason)
            if is_browser(self.environ):  # A visitor's page leaves the cause out, so the log must have it.
                self.reporter.warn(f"was refused: {refusal.reason}. {refusal.description}")
        elif self.attempt is None and self.session.may_be_stale:
            self.session.live.modified = False  # It is then saved only if the app's handler of refusals changes it.
        self.answer = answers.render(self.runtime.app, self.request, refusal)

    # Side roads

    def _observe(self) -> None:
        """Report what the gate would do. The view runs in any case."""
        try:
            self._decide()
        except Exception as error:
            if self.reporter.id is None:
                self.body.stop_keeping()
                self.reporter.rejected(getattr(error, "reason", None) or "caller_unknown")
            if not isinstance(error, IdempotencyError):
                self.reporter.warn(f"would have failed: {summarise(error)}")

    def look_up(self) -> None:
        """A decorator has refused this request ahead of the gate. It may have done so because the first try worked,
        as when a name is now taken. So a retry still gets its own answer, and nothing is claimed.
        """
        self._only_looks = True
        try:
            if (found := read_key(self.plan.policy, self.request, self.body)) is None:
                return
            self.key, source = found
            outcome = self._ask_store(source) if self.vouches else None
            if outcome is None or outcome[0] in (Verdict.ABSENT, Verdict.REUSED):
                return
            # The refusal may be of a credential, which a scope function would take on trust.
            if getattr(outcome[1].found, "sender", None) != outcome[1].record.sender:
                return
            if outcome[0] is Verdict.UNKNOWN:
                self.reporter.warn(_BEHIND_A_VALIDATOR)
            self.answer = self._answer_duplicate(*outcome)
        except Exception as error:
            # Any other error leaves the decorator's answer: the scope function may need one that has not run.
            if isinstance(error, IdempotencyError) and self.reporter.id:
                self.refuse(error)

    def _go_without_key(self) -> None:
        policy = self.plan.policy
        if self.runtime.app.ensure_sync(policy.required)() if callable(policy.required) else policy.required:
            detail = f"Send a unique idempotency key in {places_of(policy)}, and the same one with each retry."
            raise IdempotencyError("key_missing", detail)
        self.body.stop_keeping()
        self.reporter.unprotected("key_missing")

    def _steady_reads(self) -> set[str]:
        """A session entry that a hook rewrites, such as a page history, changes with every request by its nature."""
        sent = self.session.texts
        now = texts_of(self.session.entries_now()) if sent and self.session.live.modified else {}
        return self._read_before - {ENTRY + name for name, text in now.items() if sent.get(name, text) != text}

    def _prepare_another_try(self, found: Record | None, source: KeySource, size: int) -> bool:
        """The key has another request's record. Returns whether this request may still be a rightful one."""
        assert found is not None
        if found.correctable and source.kind == "form" and self._correction < _MAX_CORRECTIONS:
            self._correction += 1  # That form was sent back with its errors, so this one goes under the next name.
        elif found.is_format_1 and found.fingerprint == self._fingerprint_in_format_1(size):
            self.fingerprint = found.fingerprint
        else:
            return False
        self.proofs.clear()
        return True

    def _fingerprint_in_format_1(self, size: int) -> bytes:
        """Version 0.1.0 parsed some bodies that are now compared as bytes."""
        return take_fingerprint(self.plan.policy.fingerprint, self.request, self.path, self.body, size, format_1=True)

    def _recover(self, attempt: Attempt) -> Response | None:
        """Ask the app what an earlier attempt did."""
        assert self.plan.policy.recover is not None
        try:
            result = self.runtime.app.ensure_sync(self.plan.policy.recover)()
            if result is RUN_AGAIN:
                attempt.run.run_again()
                return None
            if result is None:
                raise IdempotencyError("outcome_unknown")
            response = attempt.take_recovered(result)
        except BaseException as error:
            self.attempt = vars(self.request)[RUN] = None
            self.reporter.duplicate("outcome_unknown")
            attempt.run.give_up_recovery()
            attempt.close(drain=False)
            if refusal := refusal_in(error):
                raise refusal from error
            raise
        response.headers[REPLAYED] = "true"
        self.is_replay = True
        self.reporter.duplicate("replayed")
        return response
