"""One attempt at a workflow: how it ended, and what its caller is told. ``core/workflows.py`` has the table."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from ..core.claim import Answer, Claim, needs_no_proof
from ..core.digests import digest
from ..core.endings import Terms
from ..core.flows import Flow
from ..core.halts import KILLS, Halt, Misfit, Postponed, halt_in
from ..core.keyspace import Keyspace
from ..core.record import Record
from ..core.run import Run
from ..core.steps.arguments import Identity
from ..core.steps.call import StepCall
from ..core.steps.spec import Spec
from ..core.verdicts import Verdict
from ..core.workflows import OPEN, AttemptEnding, WorkflowClaim, end_attempt, why_stuck
from ..errors import IdempotencyError, WorkflowHalt, WorkflowPending, refusal_in
from ..runtime.plans import Naming
from .aborts import pack_abort, status_of_abort
from .calls import Call
from .parameters import Parameters
from .stored import Stored, arguments_of, name_under_step

logger = logging.getLogger("flask_idem")

# A caller's retry is an attempt too, so it need not wait as long as a resumer does.
_LONGEST_RETRY_AFTER = 60


class Attempt(Call, kw_only=True):
    max_attempts: int

    def claim_of(self, keyspace: Keyspace, name: str, record: Record, terms: Terms) -> Claim:
        store = keyspace.store
        terms = replace(terms, open_ttl=store.longest_ttl)
        return WorkflowClaim(
            keyspace,
            store,
            name,
            record,
            needs_no_proof,
            [],
            terms,
            self.reporter,
            self.writes,
            max_attempts=self.max_attempts,
        )

    def finish(self, run: Run, result: object) -> Any:
        # After a result that could not be kept, the step has run, whatever the code has made of the error.
        if stop := run.stopped_by or run.ended_short() or (run.barred_by if run.needs_a_person else None):
            raise stop
        if run.claim.takeover is not None:  # Giving the key back would leave the earlier attempt to a resumer.
            run.cancel_release()
        result = super().finish(run, result)
        if not run.claim.has_confirmed_its_end:
            raise _pending(run.claim)
        return result

    def fail(self, run: Run, error: BaseException) -> BaseException:
        claim = run.claim
        if run.has_ended:
            return (refusal_in(error) or error) if claim.has_confirmed_its_end else _pending(claim)
        claim.writes.leave()
        ending, error = _judge(run, error)
        if ending is not AttemptEnding.FAILURE:
            self.reporter.expect_another_attempt()
        answer = Answer(status_of_abort(error), pack_abort(error)) if ending is AttemptEnding.ANSWER else None
        if end_attempt(run, ending, error, answer) is not OPEN or ending is AttemptEnding.KILL:
            return refusal_in(error) or error
        pending = _pending(claim)
        pending.__cause__ = error.__cause__ if isinstance(error, (Postponed, WorkflowHalt)) else error
        if not isinstance(error, WorkflowHalt):  # The inner workflow has logged its own.
            self.log_cause(pending.__cause__ or error)
        return pending

    def log_cause(self, cause: BaseException | None) -> None:
        """The caller never sees this exception, so an error tracker must find it in the log."""
        logger.error("%s is pending: %s", str(self.reporter), describe_cause(cause), exc_info=cause)


def describe_cause(cause: BaseException | None) -> str:
    return (cause.detail or cause.reason) if isinstance(cause, Halt) else f"it met {type(cause).__name__}."


def _judge(run: Run, error: BaseException) -> tuple[AttemptEnding, BaseException]:
    """The row of the table, and the exception that decides it. The first rule that fits counts."""
    if isinstance(error, KILLS):
        return AttemptEnding.KILL, error
    error = run.stopped_by or halt_in(error) or error
    if isinstance(error, WorkflowPending):
        is_out_of_attempts = error.is_stuck and not isinstance(error.__cause__, Misfit)
        return AttemptEnding.SETBACK if is_out_of_attempts else AttemptEnding.POSTPONED, error
    if isinstance(error, WorkflowHalt):
        return AttemptEnding.SETBACK, error
    if isinstance(error, Misfit):
        return AttemptEnding.MISFIT, error
    if isinstance(error, Postponed) or (isinstance(error, IdempotencyError) and error.reason == "in_progress"):
        return AttemptEnding.POSTPONED, error
    refusal = refusal_in(error) or error
    is_transient = isinstance(refusal, IdempotencyError) and refusal.retry_after is not None
    if not is_transient and isinstance(error, Exception) and (misfit := run.ended_short(error)):
        return AttemptEnding.MISFIT, misfit
    if status_of_abort(error) and not run.needs_a_person:
        return AttemptEnding.ANSWER, error
    failure = run.steps.last_failure
    is_transient |= (
        failure is not None and failure.error is error and failure.is_transient and isinstance(error, Exception)
    )
    return AttemptEnding.SETBACK if is_transient and run.may_be_resumed else AttemptEnding.FAILURE, error


def _pending(claim: Claim) -> WorkflowPending:
    assert isinstance(claim, WorkflowClaim)
    is_stuck = claim.has_confirmed_its_end and why_stuck(claim.record) is not None
    return WorkflowPending(claim.name, math.ceil(min(max(claim.pause, 1), _LONGEST_RETRY_AFTER)), is_stuck)


class CallersAttempt(Attempt, kw_only=True):
    """An attempt that the app makes, and not a resumer. It may be a retry, which takes over from an earlier one."""

    parameters: Parameters
    #: The workflow has no key, and is named after its place among the outer run's steps.
    has_place: bool
    _step_key: str | None = None
    _packed: bytes = b""

    def step_in(self, outer: Run) -> Spec | None:
        if not self.has_place:
            if spec := super().step_in(outer):  # The write that begins the step then saves this, ahead of a kill.
                outer.note_workflow(self.name_in(self.plan.naming, self.identity))
            return spec
        return Spec(self.once.name, self.once.codec, "", self._canonical_json_as_step, math.inf, has_own_claim=True)

    def _canonical_json_as_step(self, call: partial[Any], *, older: bool = False) -> bytes:
        return msgspec.json.encode(self.once.canonical_json(call, older=older))

    def as_step(self, step: StepCall) -> Flow:
        if self.has_place:
            self._step_key = step.own_key()
        return super().as_step(step)

    def identify(self) -> Identity:
        if self._step_key is None:
            identity = super().identify()
        else:
            older = Identity(b"", self._step_key, digest(self.once.canonical_json(self.call, older=True)))
            identity = Identity(b"", self._step_key, digest(self.once.canonical_json(self.call)), older)
        self._packed = self.parameters.pack(self.call, self.plan.terms.max_result_bytes)
        return identity

    def name_in(self, naming: Naming, identity: Identity) -> str:
        if self._step_key is None:
            return super().name_in(naming, identity)
        return name_under_step(naming.keyspace, self._step_key)

    def make_claim(self, naming: Naming) -> Claim:
        claim = super().make_claim(naming)
        claim.record.arguments = self._packed, False
        if self.outer is not None:
            claim.record.owner = self.outer.claim.name
            self.outer.note_workflow(claim.name)
        return claim

    def decide(self, may_wait: bool) -> Any:
        decision = super().decide(may_wait)
        if self.run is not None:  # Every attempt gets the first one's arguments, as they are read back from the store.
            claim = self.run.claim
            self.call = self.parameters.call_of(
                self.once.function, arguments_of(claim.keyspace, claim.name, claim.record)
            )
        return decision

    def refusal_of(self, verdict: Verdict, claim: Claim) -> BaseException:
        refusal = super().refusal_of(verdict, claim)
        if verdict == "locked" and claim.found and claim.found.state != "done":
            # Once the secret is back a resumer carries on, so the caller must not take this for a failure.
            return WorkflowPending(claim.found_name, _LONGEST_RETRY_AFTER, is_stuck=True)
        return refusal

    def own_flow(self) -> Flow:
        try:
            return (yield from super().own_flow())
        except IdempotencyError as refusal:
            if self.run is None and refusal.reason == "in_progress":
                raise WorkflowPending(self.reporter.id or "") from None
            if self.run is None and refusal.reason == "store_unavailable":  # The first write may have landed.
                raise WorkflowHalt("store_unavailable") from None
            if refusal.reason == "outcome_unknown":
                yield self._note_that_it_was_seen
            raise

    def _note_that_it_was_seen(self) -> None:
        """The workflow waits for a person in any case. Now no job that settles its step may start it again either."""
        with suppress(Exception):
            found = Stored.read(self.plan.naming.keyspace, self.reporter.id or "")
            if found and found.state == "unknown" and not found.progress.is_seen:
                found.change_progress(is_seen=True)
