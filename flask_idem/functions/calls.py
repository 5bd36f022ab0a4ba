"""One call of a function that runs once: run it, give the first result, or refuse."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from flask import current_app

from ..core.claim import Answer, Claim, needs_no_proof
from ..core.digests import digest
from ..core.endings import Ending, Terms
from ..core.errors import ResultError
from ..core.flows import Flow, then_commit
from ..core.halts import KILLS, PATCH_IT, RESTORE_KEY, Misfit, halt_in
from ..core.history import kills_in_a_row
from ..core.keeper import current_keeper
from ..core.keyspace import Keyspace
from ..core.no_repr import NoRepr
from ..core.pointers import Pointer
from ..core.record import Record
from ..core.run import Run
from ..core.steps.arguments import Identity
from ..core.steps.call import StepCall, step_around
from ..core.steps.results import UNFIT
from ..core.steps.spec import Spec
from ..core.steps.taking import take_step
from ..core.verdicts import WINS, Verdict
from ..current import RUN_AGAIN, current_request, running
from ..errors import ConfigurationError, IdempotencyError, WorkflowHalt, refusal_in
from ..runtime.admission import BUSY, UNPROTECTED, Admission, NoVerdict, observe, recovering, waiting
from ..runtime.plans import Naming, Plan
from ..runtime.refusals import refuse, refuse_for
from ..runtime.reporter import Reporter
from ..stores.base import StoreError
from ..stores.database_writes import DatabaseWrites
from .aborts import pack_abort, unpack_abort
from .function import Function
from .queues import max_kills, means_done
from .stored import LOCKED

#: In the place of a request's method.
METHOD = "CALL"

#: In the place of a result: the function is to run.
RUNS = object()


class Call(NoRepr):
    """One call and its key. For an ``async def`` function, what its flow yields runs on other threads."""

    once: Function
    call: partial[Any]
    plan: Plan
    writes: DatabaseWrites
    reporter: Reporter
    #: The run that makes this call.
    outer: Run | None = None
    is_in_request: bool = False
    #: Set once the key is won.
    run: Run | None = None
    _identity: Identity | None = None
    #: The key is won, and none of the app's code has run under it yet.
    _is_untouched: bool = False

    def flow(self) -> Flow:
        outer = self.outer
        if outer is not None and outer.stopped_by is not None:
            raise outer.stopped_by
        call = self.call
        if outer is not None and (spec := self.step_in(outer)):
            if not spec.has_place and outer.steps.has_format_3_steps_ahead:
                yield partial(self._check_is_done, outer)
            return (yield from take_step(outer, spec, call, self.as_step))
        if outer is not None and not step_around(outer):
            outer.before_step(outer)
        return (yield from self.own_flow())

    def step_in(self, outer: Run) -> Spec | None:
        """The call as a step of the run that makes it. Only a run that a later attempt may replay needs that."""
        is_replayable = (outer.claim.terms.resumable or outer.has_taken_steps) and not outer.has_ended
        if not (is_replayable and self.plan.is_enforced) or step_around(outer):
            return None
        once = self.once
        key = digest(once.name, self.identity.key)
        return Spec(once.name, once.codec, key, once.canonical_json, math.inf, has_own_claim=True, has_place=False)

    def as_step(self, step: StepCall) -> Flow:
        if step.age > self.plan.terms.ttl and not step.run.is_cleared:
            yield partial(self._check_is_remembered, step.run)
        return (yield from self.own_flow())

    def _check_is_remembered(self, outer: Run) -> None:
        """An earlier attempt made this call, and never saved its result. Its own key may have expired since."""
        if not self._own_records(outer):
            outer.stop_for_good(f"The call of {self.once.name!r} was cut off so long ago that its key has expired.")

    def _check_is_done(self, outer: Run) -> None:
        """Version 0.3.0 went on from this call and saved nothing of it. If it failed then, it must not run now."""
        if not any(record.state == "done" for record in self._own_records(outer)):
            detail = f"An earlier attempt went on without a result of {self.once.name!r}, so that is not called now."
            outer.stop(Misfit(detail, PATCH_IT))

    def _own_records(self, outer: Run) -> list[Record]:
        naming = self.plan.naming
        names = {self.name_in(naming, identity) for identity in (self.identity, self.identity.older) if identity}
        try:
            entries = [outer.claim.calls.read(name, naming.keyspace.store) for name in names]
        except StoreError as error:
            raise IdempotencyError("store_unavailable") from error
        records = (
            entry and naming.keyspace.unpack(name, entry.value) for name, entry in zip(names, entries, strict=True)
        )
        return [record for record in records if record]

    def own_flow(self) -> Flow:
        """The call under its own key."""
        policy = self.plan.policy
        try:
            if policy.mode == "observe":
                yield partial(observe, partial(self.decide, False), self.reporter)
            elif policy.mode == "enforce" and (result := (yield from self._win())) is not RUNS:
                if isinstance(result, BaseException):
                    raise result
                return result
            flow = self._run()
            if self.once.options.get("transaction"):  # Its writes count without a commit, as a step's do.
                flow = then_commit(flow, self.plan.naming.keyspace.store)
            result = yield from flow
            if self.run is not None:
                result = yield partial(self.finish, self.run, result)
        except BaseException as error:
            if self.run is not None and (instead := (yield from self._failing(self.run, error))) is not error:
                raise instead from instead.__cause__
            raise
        finally:
            if self.run is not None:  # Also where its event loop has gone, and nothing could end it.
                self.run.abandon()
            # The keeper would repeat a failed write, but a queue's worker may leave as soon as its task returns.
            is_protected = self.plan.is_enforced and (self.run is not None or not policy.fail_open)
            if self.reporter.store_has_failed and is_protected and not self.is_in_request:
                yield current_keeper().flush
            self.reporter.detach()
        if means_done(result):
            raise result
        return result

    def _failing(self, run: Run, error: BaseException) -> Flow:
        """A cancellation during the last write must not hide that a workflow goes on."""
        answers: list[BaseException] = []
        try:
            yield lambda: answers.append(self.fail(run, error))
        except asyncio.CancelledError:
            if not (answers and isinstance(answers[0], WorkflowHalt)):
                raise
        return answers[0]

    def _win(self) -> Flow:
        """It waits here, and not on a thread: waiting duplicates would take all those that the first call needs."""
        wait = self.plan.policy.wait or 0
        if (result := (yield partial(self.decide, wait > 0))) is BUSY:
            return (yield from waiting(self.decide, wait, asyncio.sleep if self.once.is_async else time.sleep))
        return result

    def decide(self, may_wait: bool) -> Any:
        """The first call's answer, ``RUNS`` or ``BUSY``. A refusal is raised."""
        once = self.once
        reporter = self.reporter
        if reporter.id is None:
            reporter.key = self.identity.shown
            if self.plan.policy.transaction:
                self.writes.join(self.plan.naming.keyspace.store, self.plan.on_obstacle)
        outcome = Admission(self.plan, reporter, self.make_claim(self.plan.naming), self.make_claim).ask(may_wait)
        if isinstance(outcome, NoVerdict):
            return RUNS if outcome is UNPROTECTED else outcome
        verdict, claim = outcome
        if verdict in ("reused", "elsewhere") and self.identity.older:  # Version 0.3.0 may have stored this call.
            self._identity = self.identity.older
            return self.decide(may_wait)
        if verdict == "done":
            try:
                result = self.first_answer(claim.response() or b"")
            except UNFIT:
                detail = f"{once.name!r} has run under this key, but its result was not kept, or can't be read."
                raise refuse(reporter, "response_unavailable", detail) from None
            reporter.duplicate("replayed")
            return result
        if verdict not in WINS:
            raise self.refusal_of(verdict, claim)
        self.run = Run(claim, is_recovering=verdict == "recover")
        reporter.claimed(claim.record.attempt)
        self._is_untouched = True
        return RUNS

    def refusal_of(self, verdict: Verdict, claim: Claim) -> BaseException:
        if verdict == "locked" and claim.found and claim.found.state != "done":
            # A consumer takes response_unavailable for work that is done, and would drop this job.
            return refuse(self.reporter, "outcome_unknown", f"The first call did not finish. {LOCKED} {RESTORE_KEY}")
        reused = f"{self.once.name!r} was called with other arguments under this key."
        return refuse_for(verdict, claim, self.reporter, reused if verdict == "reused" else None)

    def first_answer(self, data: bytes) -> Any:
        """What a duplicate gets. An exception is to be raised."""
        return unpack_abort(data) or self.once.codec.decode(data)

    @property
    def identity(self) -> Identity:
        if self._identity is None:
            try:
                self.once.codec.classes  # noqa: B018
                self._identity = self.identify()
            except Exception:
                self.reporter.rejected("key_invalid")
                raise
        return self._identity

    def identify(self) -> Identity:
        return self.once.arguments.identify(self.call, self.plan.policy.fingerprint)

    def name_in(self, naming: Naming, identity: Identity) -> str:
        return naming.keyspace.name("once", naming.namespace, self.once.name, identity.key)

    def make_claim(self, naming: Naming) -> Claim:
        identity = self.identity
        # A function has no caller, so its one proof is empty, and any call matches it.
        record = Record(identity.shown, METHOD, self.once.name, identity.fingerprint, ({},), time.time())
        claim = self.claim_of(naming.keyspace, self.name_in(naming, identity), record, self.plan.terms)
        if identity.older and (older_name := self.name_in(naming, identity.older)) != claim.name:
            # Calls that only version 0.3.0 took for one are known to differ, so they let each other pass.
            claim.pointers.append(Pointer(naming.keyspace.store, older_name, verifier="scope", is_foreign=True))
        return claim

    def claim_of(self, keyspace: Keyspace, name: str, record: Record, terms: Terms) -> Claim:
        store = self.writes.store_for(keyspace.store)
        return Claim(keyspace, store, name, record, needs_no_proof, [], terms, self.reporter, self.writes)

    def _run(self) -> Flow:
        run = self.run
        self._is_untouched = False
        if run is not None:
            run.handled_by_caller = sys.exc_info()[1]
            if (limit := max_kills.get()) and self.plan.is_enforced and kills_in_a_row(run.claim.record) >= limit:
                run.stop_for_good(f"Its worker was killed in each of the last {limit} attempts, so no more are made.")
        token = running.set((run if self.plan.is_enforced else None, current_request()))
        try:
            result = (yield from self._recover(run)) if run is not None and run.is_recovering else RUN_AGAIN
            return (yield from self._call_function()) if result is RUN_AGAIN else result
        finally:
            running.reset(token)

    def _call_function(self) -> Flow:
        """An exception that means "done" takes the place of the result, until the key has been ended with it."""
        try:
            return (yield self.call)
        except Exception as error:
            if means_done(error):
                return error
            raise

    def _recover(self, run: Run) -> Flow:
        once = self.once
        recover = self.plan.policy.recover
        assert recover is not None
        recover = recover if once.is_async else current_app.ensure_sync(recover)
        recover_this_call = once.arguments.passed_to(partial(partial, recover), self.call)
        return (yield from recovering(run, self.reporter, recover_this_call, self._accept_recovered))

    def _accept_recovered(self, result: object) -> object:
        """A result that can't be stored raises here, which leaves the key unknown."""
        if self.once.arguments.signature.return_annotation in (None, "None"):  # From recover, None means "can't tell".
            result = None
        self.once.codec.round_trip(result, sys.maxsize)
        return result

    def finish(self, run: Run, result: object) -> Any:
        is_enforced = self.plan.is_enforced
        if run.stopped_by is not None:  # The function has swallowed it.
            raise run.stopped_by
        if is_enforced and isinstance(result, (CoroutineType, GeneratorType, AsyncGeneratorType)):
            if self.once.codec.has_not_begun(result):
                run.release()
            raise ConfigurationError(
                f"The function {self.once.name!r} returned a {type(result).__name__}, so its work has not been done."
                " Put @idem.once directly above an async def, and not on a generator."
            )
        run.claim.writes.leave()
        try:
            data, as_stored = self._round_trip(result)
        except ResultError:
            if not self.plan.policy.transaction:  # With a transaction, it is all rolled back.
                _complete(run, None)
            if is_enforced:
                raise
            return result
        _complete(run, data if len(data) <= run.claim.terms.max_result_bytes else None)
        return as_stored if is_enforced else result

    def _round_trip(self, result: Any) -> tuple[bytes, Any]:
        return (pack_abort(result), result) if means_done(result) else self.once.codec.round_trip(result, sys.maxsize)

    def fail(self, run: Run, error: BaseException) -> BaseException:
        """End the run, and return the exception that the caller is to get."""
        if self._is_untouched:  # Its task was cancelled while the key was being won.
            run.release()
        halt = halt_in(run.stopped_by) or halt_in(error)
        if halt is not None and not isinstance(error, KILLS):
            error = halt
            self.reporter.stopped(halt)
            if isinstance(halt, WorkflowHalt) and run.may_be_resumed:
                self.reporter.expect_another_attempt()
        run.claim.writes.leave()
        with suppress(StoreError):
            run.end(Ending.FAILED if isinstance(error, Exception) else Ending.INTERRUPTED, Answer(None, None), error)
        return error if isinstance(error, WorkflowHalt) else refusal_in(error) or error


def _complete(run: Run, data: bytes | None) -> None:
    try:
        run.end(Ending.DONE, Answer(None, data, is_missing=data is None))
    except StoreError as error:
        raise IdempotencyError("store_unavailable", "The call's changes may not have been saved.") from error
