"""One covered request, from top to bottom: run the view, replay its answer, or refuse.

``hooks.py`` makes a gate for each covered request, and calls :meth:`Gate.open` just before the view. Where decorators
stand between the two, start-up has put a wrapper inside them that does so, or has failed. Read :meth:`Gate._decide`
first.

The view runs only once its claim is won, and the store lets one request win. The claim has a lease, so a killed worker
leaves its key unknown and not free. ``Attempt.ending`` judges how the view ended, and the table in ``core/endings.py``
says what then becomes of the key.

The claim's name has the caller in it, and a retry may look like another caller's, as after a login. So the claim also
takes a second name, which leaves the caller out, and puts there a pointer to its record. Whoever meets that pointer
does not run, unless both callers are known to differ, as two logged-in users are.

A stored response goes out only where three things match: the name, the fingerprint, and the proof. The proof has what
the app looked up in the request. Without a scope function it also has what the caller showed of itself, such as a
token. ``Claim._meet`` makes the comparison.
"""

from __future__ import annotations

from time import time
from typing import Any
from urllib.parse import quote

from flask import Request, Response
from msgspec import field

from ..admission import Reporter, win
from ..core.claim import WINS, Claim, Verdict
from ..core.opaque import Opaque
from ..core.outages import summarise
from ..core.pointers import Pointer
from ..core.record import Record
from ..core.run import Run
from ..current import RUN, RUN_AGAIN
from ..errors import ConfigurationError, IdempotencyError, is_browser, refusal_in
from ..options import KeySource
from ..plans import UNSET_STORE, Naming, Plan
from ..stores.base import Work
from . import answers
from .attempt import Attempt
from .caller import ENTRY, Caller, scoped_caller
from .callers.evidence import credentials_in, steady_entries
from .callers.guessing import guess_caller
from .cookies import cookies_for
from .declaring.placement import Placement
from .proofs import Proof, Reads, watch_headers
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


class Gate(Opaque):
    runtime: Runtime
    plan: Plan
    placement: Placement
    request: Request
    #: The server's own environ, in which we can look without it counting as the app's reading.
    environ: dict[str, Any]
    body: Body
    session: SentSession
    #: What the request commits to the app's own databases.
    work: Work
    reporter: Reporter
    #: The app's hooks and outer decorators are running. They come before the claim, so nothing protects them.
    is_before_claim: bool

    #: Takes the place of the request's environ, to notice what the app looks up.
    reads: Reads | None = None
    #: What the hooks and the outer decorators have looked up.
    read_before: set[str] = field(default_factory=set)
    key: str = ""
    path: str = ""
    fingerprint: bytes = b""
    proofs: dict[Claim, Proof] = field(default_factory=dict)
    #: How often a form has been corrected under its key.
    _correction: int = 0
    #: A decorator has refused the request, which may still get its replay. See :meth:`look_up`.
    _takes_nothing: bool = False

    #: One of these is set once the gate has opened, unless the view runs without a claim.
    attempt: Attempt | None = None
    answer: Response | None = None
    #: The first response's cookies, which the replay repeats.
    replayed_cookies: list[str] | None = None
    #: Flask has called the view, so no hook has answered in its place.
    is_dispatched: bool = False
    #: The request got as far as the gate.
    was_opened: bool = False
    #: The gate has decided that the view runs.
    may_run: bool = False
    is_replay: bool = False
    #: The request has been answered.
    is_over: bool = False

    def open(self) -> bool:
        """Whether the view may run. If not, the answer is ready."""
        if not self.may_run and self.answer is None:
            if self.is_over:
                raise ConfigurationError("A decorator called this view after its request. Put @idempotent above it.")
            self.is_before_claim = False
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
        # Where the caller is not guessed, the watching starts only now. With a fingerprint function or none, the app
        # has said what counts, so no header does.
        if self.reads is None and policy.fingerprint in ("content", "bytes"):
            self.reads = watch_headers(request, proof.note)
        reads = self.reads or Reads()
        reads.note = proof.note
        run = Run(claim, is_recovering=verdict == "recover")
        visible_run = vars(request)[RUN] = run if self.plan.is_enforced else None  # An observed view sees no claim.
        self.attempt = Attempt(
            run, visible_run, proof, reads, self.reporter, source, policy.store_statuses, self.placement.sees_function
        )
        self.reporter.claimed(claim.record.attempt)
        return self._recover(self.attempt) if run.is_recovering else None

    def _ask_store(self, source: KeySource) -> tuple[Verdict, Claim] | None:
        """Take the request's fingerprint, and try to win its key."""
        policy = self.plan.policy
        self.reporter.key = self.key
        size = self.body.load(self.request)
        self.path = path_of(self.request)
        self.fingerprint = take_fingerprint(policy.fingerprint, self.request, self.path, self.body, size)
        wait = wait_for(policy, source)
        while True:
            outcome = win(self.plan, self._make_claim, wait, self.reporter)
            if not (outcome and outcome[0] == "reused" and self._prepare_another_try(outcome[1].found, source, size)):
                return outcome

    def _make_claim(self, naming: Naming) -> Claim:
        """A claim, not yet won. With ``previous=``, this is called a second time, for the old settings."""
        plan = self.plan
        keyspace = naming.keyspace
        caller = self.identify(naming)
        parts = self.parts_of_name(naming)
        correction = (self._correction,) if self._correction else ()
        name = keyspace.name(caller.identity, *parts, *correction)

        proof = Proof(plan, naming, name, caller, self.environ)
        if caller.shown:
            proof.add(caller.shown)
        if self.read_before and caller.shown is not None:  # The caller is a guess, so what the hooks read counts too.
            self._note_earlier_reads(proof)

        path = self.path if self.path.isascii() and self.path.isprintable() else quote(self.path)
        record = Record(
            self.key, self.request.method, path[:_MAX_STORED_PATH], self.fingerprint, (proof.hashes,), time()
        )
        if not (plan.guesses_caller or self.placement.is_outermost):
            # Only look_up() compares this, for a retry that a decorator has refused.
            record.sender = keyspace.mac(self.fingerprint, self.key, credentials_in(self.environ))

        claim = Claim(keyspace, keyspace.store, name, record, proof.matches, [], plan.terms, self.reporter, self.work)
        claim.takes_nothing = self._takes_nothing
        if plan.policy.transaction:
            claim.store = self.work.store_for(keyspace.store)
        if "caller" in naming.scope_by:
            # The first part is what version 0.2.0 called this pointer. Its workers look for the same name.
            record.pointer = keyspace.side_name("twin", *parts, self.fingerprint)
            pointer = Pointer(keyspace.store, record.pointer, is_of_request=True, verifier=caller.verifier)
            claim.pointers.append(pointer)
            if naming.scope is not None:
                self._fit_to_scope(pointer)
        self.proofs[claim] = proof
        return claim

    def _fit_to_scope(self, pointer: Pointer) -> None:
        """A scope function names the same caller on each try, so as a rule the pointer is read and not written.

        ``web/later.py`` writes it after all if the response changes the session or sets a cookie.
        """
        session = self.session
        if session.live.modified and not session.entries and steady_entries(texts_of(session.entries_now())):
            # A hook has just begun this session, perhaps for a guest whom it made up. The retry would get another.
            pointer.verifier = ""
        elif self.plan.previous is None and (session.in_cookie or not self.plan.policy.transaction):
            # In two cases the pointer must be written now. Under previous=, old workers look for it. And a server-side
            # session saves a login before the request's transaction commits.
            pointer.only_looks = True

    def identify(self, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        """Who is calling. With ``new_cookies``, who that will be once the response has arrived."""
        by_address = "ip" in naming.scope_by
        if "caller" not in naming.scope_by:
            return Caller(("ip", self.request.remote_addr) if by_address else ())
        if naming.scope is not None:
            return scoped_caller(self.runtime.app.ensure_sync(naming.scope)())
        if self.reads is not None and new_cookies is None:
            self.environ.update(dict.items(self.reads))  # A hook may have put the caller there.
        return guess_caller(self.environ, self.key, self.runtime.logins, self.session, by_address, new_cookies)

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
        if verdict != "done":
            raise answers.refusal_of(verdict, claim, self.proofs[claim], self.placement, self.reporter)
        response = answers.replay(claim, self.plan.policy, self.runtime.app, self.reporter)
        self.is_replay = self.plan.is_enforced
        return response

    def refuse(self, refusal: IdempotencyError) -> None:
        if self.reporter.id is None:  # The store was never asked.
            self.reporter.rejected(refusal.reason)
            if is_browser(self.environ):  # A visitor's page leaves the cause out, so the log must have it.
                self.reporter.warn(f"was refused: {refusal.reason}. {refusal.description}")
        elif self.attempt is None and self.session.may_be_stale:  # Saving it could undo the first request's changes.
            self.session.live.modified = False  # It is then saved only if the app's handler of refusals changes it.
        self.answer = answers.render(self.runtime.app, self.request, refusal)

    def finish(self) -> None:
        """Flask has returned or raised. Raises ``StoreError`` if the view's transaction did not commit."""
        self.is_over = True
        del self.request  # The request holds its gate. In a cycle, its body would stay in memory until a collection.
        try:
            if self.attempt is not None:
                self.attempt.finish()
        finally:
            if self.work.is_watched:
                self.work.close()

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
        self._takes_nothing = True
        try:
            if (found := read_key(self.plan.policy, self.request, self.body)) is None:
                return
            self.key, source = found
            outcome = self._ask_store(source) if self.vouches else None
            if outcome is None or outcome[0] in ("absent", "reused"):
                return
            # The refusal may be of a credential, which a scope function would take on trust.
            if getattr(outcome[1].found, "sender", None) != outcome[1].record.sender:
                return
            if outcome[0] == "unknown":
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

    def _note_earlier_reads(self, proof: Proof) -> None:
        """A session entry that a hook rewrites, such as a page history, changes with every request by its nature."""
        sent = self.session.texts
        now = texts_of(self.session.entries_now()) if sent and self.session.live.modified else {}
        for read in self.read_before - {ENTRY + name for name, text in now.items() if sent.get(name, text) != text}:
            proof.note(read)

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
            # The answer that was found is stored whatever its status.
            attempt.has_begun = attempt.run.is_kept = True
            attempt.store_statuses = range(600)
            response = attempt.take_copy(result, self.placement.cors)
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
