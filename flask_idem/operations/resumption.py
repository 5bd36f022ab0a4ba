"""A resumer's attempt at one workflow: take its claim over, and call it with its stored arguments."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..core.claim import Claim, needs_no_proof
from ..core.endings import Terms
from ..core.flows import Flow, around
from ..core.halts import RESTORE_KEY, Misfit
from ..core.run import Run
from ..core.workflows import FIRST_PAUSE, AttemptEnding, WorkflowClaim, end_attempt
from ..errors import ConfigurationError, KeyStateError
from ..functions.attempts import Attempt, describe_cause
from ..functions.calls import METHOD, RUNS
from ..functions.stored import LOCKED, Stored, arguments_of
from ..functions.workflows import MAX_ATTEMPTS, Workflow
from ..runtime.plans import Plan
from ..runtime.reporter import Reporter
from ..runtime.runtime import Runtime
from ..stores.watching import UNWATCHED

logger = logging.getLogger("flask_idem")


class TakenError(Exception):
    """Another resumer, or a retry, got there first."""


class _Resumption(Attempt, kw_only=True):
    found: Stored
    before_step: Callable[[Run], None]

    def decide(self, may_wait: bool) -> Any:
        found = self.found
        self.reporter.key = found.record.key
        self.reporter.id = found.name
        terms = dataclasses.replace(self.plan.terms, recover=False, ttl=found.record.ttl or self.plan.terms.ttl)
        self.run = _take_over(found, self.claim_of(found.keyspace, found.name, replace(found.record), terms))
        self.run.before_step = self.before_step
        self.reporter.claimed(self.run.claim.record.attempt)
        return RUNS

    def log_cause(self, cause: BaseException | None) -> None:
        logger.warning("%s failed again: %s", str(self.reporter), describe_cause(cause), exc_info=cause)


def make_attempt(runtime: Runtime, found: Stored, before_step: Callable[[Run], None]) -> None:
    """Raises ``TakenError``, or what the workflow's caller would get."""
    with runtime.app.app_context():
        try:
            workflow, plan, call = load_call(runtime, found)
        except Misfit as misfit:
            return _record_misfit(runtime, found, misfit)
        make_call = partial(_Resumption, found=found, max_attempts=workflow.max_attempts, before_step=before_step)
        drive(call, partial(workflow.flow_in, runtime.app, plan, make_call))


def load_call(runtime: Runtime, found: Stored) -> tuple[Workflow, Plan, partial[Any]]:
    """The stored call, in the present code. Raises ``Misfit``."""
    if found.is_locked:
        raise Misfit(LOCKED, RESTORE_KEY)
    name = found.record.path
    workflow = runtime.functions.get(name)
    if not isinstance(workflow, Workflow):
        fix = "Import the module that declares it, and keep an old name declared until its runs are over."
        raise Misfit(f"No workflow is named {name!r} here.", fix)
    try:
        plan = workflow.plan_in(runtime)
    except ConfigurationError as error:
        raise Misfit(str(error), "Correct its options.") from error
    if not plan.is_enforced:
        raise Misfit(f"The workflow {name!r} has mode={plan.policy.mode!r}.", "Enforce it until its runs are over.")
    arguments = arguments_of(found.keyspace, found.name, found.record)
    return workflow, plan, workflow.parameters.call_of(workflow.function, arguments)


def drive(call: partial[Any], plan: Callable[[partial[Any]], Flow]) -> None:
    """Run the flow around this call to its end, on an event loop of its own if the function is ``async def``."""
    result = around(call.func, plan)(*call.args, **call.keywords)
    if asyncio.iscoroutine(result):
        asyncio.run(result)


def _take_over(found: Stored, claim: Claim) -> Run:
    """Only the very record that was found may be taken over. A key that has gone meanwhile must not start anew."""
    claim.expected = found.entry.value
    verdict = claim.acquire()
    if verdict == "unknown":
        with suppress(KeyStateError):
            found.overwrite(replace(found.record, state="unknown", obstacle="The store has lost some of its steps."))
    if verdict != "run":
        raise TakenError
    return Run(claim)


def _record_misfit(runtime: Runtime, found: Stored, misfit: Misfit) -> None:
    """An attempt that ends before any code runs."""
    keyspace = found.keyspace
    store = keyspace.store
    terms = Terms(found.record.ttl or 0, FIRST_PAUSE, resumable=True, open_ttl=store.longest_ttl)
    reporter = reporter_for(runtime, found)
    claim = WorkflowClaim(
        keyspace,
        store,
        found.name,
        replace(found.record),
        needs_no_proof,
        [],
        terms,
        reporter,
        UNWATCHED,
        max_attempts=MAX_ATTEMPTS,
    )
    end_attempt(_take_over(found, claim), AttemptEnding.MISFIT, misfit)


def reporter_for(runtime: Runtime, found: Stored) -> Reporter:
    return Reporter(runtime.app, found.record.path, METHOD, True, found.record.key, found.name)
