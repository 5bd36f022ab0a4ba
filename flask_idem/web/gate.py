"""One covered request, from top to bottom: run the view, replay its answer, or refuse.

``middleware.py`` makes a gate for each covered request, and calls its methods in the order in which they stand here.
Only the gate moves its phase on:

    HOOKS ----> DECORATORS ----> DECIDING ----> RUNNING
      |             |               |              | a refusal comes out of the view
      v             v               v              v
    ANSWERED_    ANSWERED_  ---> ANSWERED <--------+
    BY_HOOK      BY_DECORATOR  (a look-up finds the first answer)

When Flask returns, every phase becomes ``OVER`` but for ``RUNNING`` and ``ANSWERED``. Those two stay, since a stream
may call the view even later.

The view runs only once its claim is won, and the store lets one request win. The claim has a lease, so a killed worker
leaves its key unknown and not free. ``attempt.py`` judges how the view ended, and the table in ``core/endings.py`` says
what then becomes of the key.

A stored response goes out only where three things match: the name, the fingerprint, and the proof. ``claimant.py``
makes all three, and ``core/claim.py`` compares them.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flask import Request, Response, has_request_context

from ..core.claim import Claim
from ..core.errors import ConfigurationError
from ..core.flows import run_flow
from ..core.halts import halt_in
from ..core.no_repr import NoRepr
from ..core.verdicts import WINS, Verdict
from ..current import GATE, RUN, Recovery, get_request
from ..errors import IdempotencyError, is_browser, refusal_in
from ..runtime.admission import observe, recovering
from ..runtime.plans import UNSET_STORE
from ..runtime.reporter import Reporter
from ..stores.base import StoreError
from ..stores.database_writes import DatabaseWrites
from .attempt import Attempt
from .claimant import Claimant
from .request.addresses import is_local
from .request.incoming import Incoming
from .request.key import places_of
from .response import answers
from .response.cookies import cookies_for
from .response.cors import expose_headers
from .response.stored import REPLAYED, status_of
from .route import GatedRoute

# With these a decorator says that what is asked can't be done. With any other, such as 403, it says who may ask.
_VALIDATORS_STATUSES = (400, 404, 409, 410, 412, 422)
_BEHIND_A_VALIDATOR = (
    "can't be carried on: a decorator refuses its retry before the gate, perhaps for what the first try did."
    " Put @idempotent above that decorator."
)
_TOO_LATE = "A decorator called this view after its request. Put @idempotent above it."
_NOT_REACHED = (
    "succeeded without its key being checked: a decorator answered it, or called the view's function by another way."
    " If that has an effect, put @idempotent above the decorator."
)


class Phase(enum.Enum):
    #: The app's ``before_request`` hooks are running.
    HOOKS = enum.auto()
    #: The view's decorators outside the gate are running.
    DECORATORS = enum.auto()
    #: The gate is reading the key and asking the store. It stays here if the app's scope or key function raises.
    DECIDING = enum.auto()
    #: The view may run. It has an attempt if a claim was won, and none without a key or under ``fail_open``.
    RUNNING = enum.auto()
    #: The gate has a replay or a refusal, which takes the place of whatever the view returns.
    ANSWERED = enum.auto()
    #: ``open()`` was never called. A hook's answer stands, and a decorator's may give way to a replay.
    ANSWERED_BY_HOOK = enum.auto()
    ANSWERED_BY_DECORATOR = enum.auto()
    #: Flask has returned, and the gate never decided. The view may no longer be called.
    OVER = enum.auto()


HOOKS, DECORATORS, DECIDING, RUNNING, ANSWERED, ANSWERED_BY_HOOK, ANSWERED_BY_DECORATOR, OVER = Phase
_DECIDED = (RUNNING, ANSWERED)


class Answered(BaseException):
    """Carries the gate's answer out past a view's decorators, which would take it for the view's result or error."""


class Gate(NoRepr):
    _route: GatedRoute
    _incoming: Incoming
    #: What the request commits to the app's own databases.
    _writes: DatabaseWrites
    _reporter: Reporter

    _phase: Phase = HOOKS
    #: Set once a claim is won.
    _attempt: Attempt | None = None
    #: Set in the phase ``ANSWERED``.
    _answer: Response | None = None
    #: The answer repeats an earlier one, perhaps with its cookies.
    is_replay: bool = False
    _replayed_cookies: list[str] | None = None

    @property
    def is_before_claim(self) -> bool:
        """Nothing protects what runs now, though the route is enforced."""
        return self._phase in (HOOKS, DECORATORS) and self._route.plan.is_enforced

    @property
    def is_running(self) -> bool:
        return self._phase is RUNNING

    # From the first hook to the last

    def __enter__(self) -> None:
        """The app's hooks are about to run."""

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._phase is HOOKS:
            self._phase = ANSWERED_BY_HOOK
        self._incoming.restore_environ(is_streaming=self._attempt is not None and self._attempt.is_streaming)

    # Around the view and all of its decorators

    def dispatch(self, run_view: Callable[[], Any], is_flasks_own: bool) -> Any:
        """Returns the view's result for Flask. ``is_flasks_own`` is false if the app dispatches in its own way."""
        placement = self._route.placement
        for installation in placement.installations:
            installation.check()
        if self._phase is HOOKS:
            self._phase = DECORATORS
        result, refusal = self._call(run_view, opens_here=is_flasks_own and placement.is_outermost)
        attempt = self._attempt
        if attempt is not None:
            refusal = attempt.refusal_after_halt(result) or refusal
        if refusal is not None:
            self._refuse(refusal)
            del refusal  # Its traceback holds this frame.
        if self._answer is not None:
            return self._with_cors(self._answer)
        if attempt is not None:
            return attempt.take_copy(result)
        if self._phase is ANSWERED_BY_DECORATOR and status_of(result) < 300:
            self._reporter.unprotected("not_reached")
            self._reporter.warn(_NOT_REACHED)
        return result

    def _call(self, run_view: Callable[[], Any], *, opens_here: bool) -> tuple[Any, IdempotencyError | None]:
        """The view's result, or the refusal that came out of it. As a rule the gate opens later, at an entrance."""
        try:
            if opens_here and not self.open():
                return None, None
            return run_view(), None
        except Answered:
            return None, None
        except Exception as error:
            if self._phase is ANSWERED:  # A decorator has failed as the answer passed it.
                return None, None
            if self._attempt is None or not self._attempt.takes_as_refusal(error):
                raise
            return None, error if isinstance(error, IdempotencyError) else None
        except BaseException as error:
            if (halt := halt_in(error)) is None:
                raise
            if self._attempt is not None:
                self._attempt.run.note_halt(halt)
            return None, refusal_in(halt)
        finally:
            if self._phase is DECORATORS:
                self._phase = ANSWERED_BY_DECORATOR
            if self._writes.is_watched:
                self._writes.leave()
            if self._attempt is not None:
                self._attempt.note_caller()

    # At an entrance, inside the decorators that come before the gate

    def stands_at(self, entrance_id: object) -> bool:
        return entrance_id is self._route.placement.opens_at or entrance_id is self._route.placement.begins_at

    def open(self) -> bool:
        """Decide, unless that has been done, and say whether the view may run. If not, the answer is ready."""
        if self._phase in _DECIDED:
            return self._phase is RUNNING
        plan = self._route.plan
        if self._phase is OVER:
            if plan.is_enforced:
                raise ConfigurationError(_TOO_LATE)
            self._reporter.warn(f"would have failed: {_TOO_LATE}")
            return True
        self._phase = DECIDING
        if plan.local_only and not is_local(self._incoming.request):
            raise ConfigurationError(UNSET_STORE)
        try:
            if not plan.is_enforced:
                self._observe()
            elif (answer := self._decide()) is not None:
                self._answer_with(answer)
        except IdempotencyError as refusal:
            self._refuse(refusal)
        if self._phase is DECIDING:
            self._phase = RUNNING
        return self._phase is RUNNING

    def attempt_at(self, entrance_id: object) -> Attempt | None:
        """The attempt, if the app's own function begins at this entrance."""
        return self._attempt if entrance_id is self._route.placement.begins_at else None

    def note_turned_away(self) -> None:
        if self._attempt is not None:
            self._attempt.note_turned_away()

    def _decide(self) -> Response | None:
        """The answer, or ``None`` if the view is to run. A refusal is raised."""
        plan = self._route.plan
        if not self._incoming.find_key(plan.policy):
            self._go_without_key()
            return None
        if plan.policy.transaction:  # The claim then commits together with the view's own writes.
            self._writes.join(plan.naming.keyspace.store, plan.on_obstacle)
        claimant = Claimant(self._route, self._incoming, self._writes, self._reporter)
        if (outcome := claimant.try_for_key()) is None:  # The store is down, and the app has chosen fail_open.
            return None
        verdict, claim = outcome
        if verdict not in WINS:
            return self._answer_duplicate(claimant, verdict, claim)
        attempt = self._attempt = Attempt.begin(claimant, verdict, claim)
        vars(self._incoming.request)[RUN] = attempt.visible_run
        self._reporter.claimed(claim.record.attempt)
        return self._recover(attempt) if verdict == "recover" else None

    def _answer_duplicate(self, claimant: Claimant, verdict: Verdict, claim: Claim) -> Response:
        """The replay. A refusal is raised."""
        route = self._route
        if claim.found and claim.found.cookies and route.plan.is_enforced:
            self._replayed_cookies = cookies_for(verdict, claim, self._incoming.environ)
        caller, proof = claimant.callers[claim]
        if verdict != "done" and not (verdict == "locked" and answers.needs_only_the_label(claim, proof)):
            refusal = answers.refusal_of(verdict, claim, proof, self._reporter)
            if verdict == "unproven" and route.placement.has_inner_decorators and caller.token_error:
                raise caller.token_error  # The app's own check, further in, would have said that the token has expired.
            try:
                raise refusal
            finally:
                del refusal  # Its traceback holds this frame.
        response = answers.replay(claim, route.plan.policy, route.app, self._reporter)
        self.is_replay = route.plan.is_enforced
        return response

    def _refuse(self, refusal: IdempotencyError) -> None:
        incoming = self._incoming
        if self._reporter.id is None:  # The store was never asked.
            self._reporter.rejected(refusal.reason)
            if is_browser(incoming.environ):  # A visitor's page leaves the cause out, so the log must have it.
                self._reporter.warn(f"was refused: {refusal.reason}. {refusal.description}")
        elif self._attempt is None and incoming.session.may_be_stale:
            # Saving this session could undo the first request's changes. It is now saved only if the app's handler
            # of refusals changes it.
            incoming.session.live.modified = False
        plan = self._route.plan
        is_guarded = self._reporter.id is not None and plan.is_enforced and not plan.policy.fail_open
        # Once the view has run, a resend would run it again or meet an unknown key, unless it is resumable.
        may_carry_on = self._phase is not RUNNING or (self._attempt is not None and plan.policy.resumable)
        refusal.is_safe_to_resend = is_guarded and may_carry_on
        self._answer_with(answers.render(self._route.app, incoming.request, refusal))

    def _answer_with(self, response: Response) -> None:
        self._phase = ANSWERED
        self._answer = response

    def _with_cors(self, answer: Response) -> Response:
        if self._attempt is not None:
            self._attempt.stop_noting()
        cors = self._route.placement.cors
        return cors(answer) if cors else answer

    # Around the app's after_request hooks, and the saving of its session

    def process(self, after_hooks: Callable[[Response], Response], response: Response) -> Response:
        """If a hook raises, Flask calls this again with its own 500."""
        if self._phase is HOOKS:
            self._phase = ANSWERED_BY_HOOK
        if self._phase is ANSWERED_BY_DECORATOR and response.status_code in _VALIDATORS_STATUSES:
            self._look_up()
            if self._answer is not None:
                response = self._with_cors(self._answer)
        self._incoming.session.stop_watching()
        attempt = self._attempt
        if attempt is not None:
            if self._phase is RUNNING:
                attempt.take_handlers_copy(response)
            attempt.stop_noting()

        response = after_hooks(response)

        if attempt is not None:
            attempt.note_final(response)
        elif self._replayed_cookies:
            response.headers.setlist("Set-Cookie", self._replayed_cookies)
        if (origin := self._incoming.environ.get("HTTP_ORIGIN")) and self._route.plan.is_enforced:
            expose_headers(response, origin)
        return response

    def may_save_session(self, response: Response) -> bool:
        if self._attempt is not None:
            return self._attempt.may_save_session(response)
        session = self._incoming.session
        is_duplicate = self._phase is ANSWERED and self._reporter.id is not None
        is_stale = is_duplicate and session.may_be_stale and (self.is_replay or not session.live.modified)
        return not (is_stale or self._replayed_cookies)

    # Once Flask has returned or raised

    def finish(self, error: BaseException | None = None) -> None:
        """End the claim, unless a stream is still to come. Raises ``StoreError`` if its transaction did not commit."""
        if self._phase not in _DECIDED:
            self._phase = OVER
        self._incoming.forget_request()
        try:
            if self._attempt is not None:
                if error is not None:
                    self._attempt.note_escaped(error)
                self._attempt.finish()
        finally:
            if self._writes.is_watched:
                self._writes.close()

    def end_after(self, error: BaseException) -> None:
        """Flask has raised, so there is no response to wait for."""
        try:
            with suppress(StoreError):
                self.finish(error)
        finally:
            self.close(drain=False)

    @property
    def needs_closing(self) -> bool:
        return self._incoming.body.spool is not None or (self._attempt is not None and self._attempt.is_streaming)

    def close(self, *, drain: bool) -> None:
        """The response has gone out, or never will."""
        try:
            if self._attempt is not None:
                self._attempt.close(drain=drain)
        finally:
            if spool := self._incoming.body.spool:
                spool.close()

    def abandon(self) -> None:
        """A middleware outside has dropped the stream unclosed, so its lease must not be renewed for ever."""
        if self._attempt is not None:
            self._attempt.run.abandon()

    # Side roads

    def _go_without_key(self) -> None:
        policy = self._route.plan.policy
        if self._route.app.ensure_sync(policy.required)() if callable(policy.required) else policy.required:
            detail = f"Send a unique idempotency key in {places_of(policy)}, and the same one with each retry."
            raise IdempotencyError("key_missing", detail)
        self._incoming.body.stop_keeping()
        self._reporter.unprotected("key_missing")

    def _observe(self) -> None:
        """Report what the gate would do. The view runs in any case."""
        if (reason := observe(self._decide, self._reporter)) and self._reporter.id is None:
            self._incoming.body.stop_keeping()
            self._reporter.rejected(reason)

    def _look_up(self) -> None:
        """A decorator has refused this request ahead of the gate. It may have done so because the first try worked,
        as when a name is now taken. So a retry still gets its own answer, and nothing is claimed.
        """
        plan = self._route.plan
        incoming = self._incoming
        claimant = Claimant(self._route, incoming, self._writes, self._reporter, takes_nothing=True)
        try:
            if not (plan.is_enforced and incoming.find_key(plan.policy) and incoming.is_unforgeable(plan.policy)):
                return
            if (outcome := claimant.try_for_key()) is None:
                return
            verdict, claim = outcome
            # Replay only to the first request's credentials: the scope function may name a caller whom the decorator
            # has just rejected.
            if verdict in ("absent", "reused") or not claimant.has_credentials_of(claim):
                return
            if verdict == "unknown":
                self._reporter.warn(_BEHIND_A_VALIDATOR)
            self._answer_with(self._answer_duplicate(claimant, verdict, claim))
        except Exception as error:
            # Any other error leaves the decorator's answer: the scope function may need a decorator that has not run.
            if isinstance(error, IdempotencyError) and self._reporter.id:
                self._refuse(error)

    def _recover(self, attempt: Attempt) -> Response | None:
        """The answer that the app's ``recover`` function finds, or ``None`` if the view is to run again."""
        recover = self._route.plan.policy.recover
        assert recover is not None
        flow = recovering(attempt.run, self._reporter, self._route.app.ensure_sync(recover), attempt.take_recovered)
        try:
            response: Response | Recovery = run_flow(flow)
        except BaseException as error:
            self._attempt = vars(self._incoming.request)[RUN] = None
            attempt.close(drain=False)
            if refusal := refusal_in(error):
                raise refusal from error
            raise
        if isinstance(response, Recovery):
            return None
        response.headers[REPLAYED] = "true"
        self.is_replay = True
        return response


def gate_of(request: Request) -> Gate | None:
    """``None`` unless the request is covered."""
    return vars(request).get(GATE)


def current_gate() -> Gate | None:
    return gate_of(get_request()) if has_request_context() else None
