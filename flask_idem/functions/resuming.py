"""Finishing the workflows whose callers have gone: find each, take its claim over, and call it again."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from msgspec.structs import replace
from werkzeug.exceptions import HTTPException

from ..admission import Reporter
from ..core.claim import Claim
from ..core.endings import Terms
from ..core.flows import around
from ..core.halts import Misfit
from ..core.keyspace import Keyspace
from ..core.run import Run
from ..core.workflows import FIRST_PAUSE, LONGEST_PAUSE, Ending, WorkflowClaim, end_attempt
from ..errors import KeyStateError, WorkflowPending
from ..stores.base import Appointment, can_list
from ..stores.work import NO_WORK
from ..web.runtime import Runtime
from .adopting import adopt_older_workflows
from .attempts import Attempt, describe_cause
from .calls import METHOD, RUNS
from .keys import KeyRecord, Stored, arguments_of
from .operations import MISSING, Operations
from .workflows import MAX_ATTEMPTS, Workflow

logger = logging.getLogger("flask_idem")


class _TakenError(Exception):
    """Another resumer, or a retry, got there first."""


class _Resumption(Attempt, kw_only=True):
    found: Stored

    def decide(self, may_wait: bool) -> Any:
        found = self.found
        self.reporter.key = found.record.key
        self.reporter.id = found.name
        terms = dataclasses.replace(self.plan.terms, recover=False, ttl=found.record.ttl or self.plan.terms.ttl)
        self.run = _take_over(found, self.claim_of(found.keyspace, found.name, replace(found.record), terms))
        self.reporter.claimed(self.run.claim.record.attempt)
        return RUNS

    def log_cause(self, cause: BaseException | None) -> None:
        logger.warning("%s failed again: %s", str(self.reporter), describe_cause(cause), exc_info=cause)


def _take_over(found: Stored, claim: Claim) -> Run:
    """Only the very record that was found may be taken over. A key that has gone meanwhile must not start anew."""
    claim.expected = found.entry.value
    verdict = claim.acquire()
    if verdict == "unknown":
        with suppress(KeyStateError):
            found.overwrite(replace(found.record, state="unknown", obstacle="The store has lost some of its steps."))
    if verdict != "run":
        raise _TakenError
    return Run(claim)


class Resumer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._operations = Operations(runtime)

    def resume(self, key: str | KeyRecord | None = None, *, now: bool = False) -> Iterator[KeyRecord]:
        """Yields the record of each workflow, as it stands after its attempt."""
        if key is not None:
            yield from filter(None, [self._resume_named(key)])
            return
        for keyspace in self._operations.listable_keyspaces("Give the id of the workflow to resume."):
            adopt_older_workflows(keyspace, self._max_attempts_of, now=now)
            for appointment in keyspace.store.appointments(keyspace.due, math.inf if now else 0):
                yield from filter(None, [self._keep(keyspace, appointment, now)])

    def stuck(self) -> Iterator[KeyRecord]:
        """The workflows that resumers have found stuck, and that still are."""
        for keyspace in self._operations.listable_keyspaces(""):
            for appointment in keyspace.store.appointments(keyspace.stuck, math.inf):
                found = Stored.read(keyspace, appointment.name)
                if found and found.why_stuck:
                    yield self._operations.describe(found)

    def _resume_named(self, key: str | KeyRecord) -> KeyRecord | None:
        """A person has named it, so it gets one more attempt, even if its caller has seen it fail."""
        if (found := self._operations.find(key)) is None:
            raise KeyStateError(MISSING)
        if not found.record.is_workflow:
            raise KeyStateError("Only a workflow can be resumed. A request is finished by its retry.")
        if found.why_stuck == "cut_off":
            self._report_if_stuck(found)
            return None
        return None if found.state in ("running", "done") else self._attempt(found)

    def _keep(self, keyspace: Keyspace, appointment: Appointment, now: bool) -> KeyRecord | None:
        """An appointment only says when to look. The record says what to do."""
        found = Stored.read(keyspace, appointment.name)
        # An appointment that is not yet due may be that of a call which is about to write its record.
        is_due = appointment.delay <= 0
        if found is None or found.state == "done" or found.why_stuck not in (None, "misfit"):
            if found and found.state == "done":  # Its worker died before it could tidy up.
                found.outlive(found.entry.time_left)
            elif found:
                self._report_if_stuck(found)
            if is_due:
                keyspace.store.unschedule(keyspace.due, appointment.name, appointment.token)
            return None
        if found.state == "released" or (found.state == "unknown" and (now or _wait_of(found) <= 0)):
            return self._attempt(found)
        if is_due:
            self._report_if_stuck(found)
            found.schedule(_wait_of(found))
        return None

    def _max_attempts_of(self, found: Stored) -> int:
        return getattr(self._operations.functions.get(found.record.path), "max_attempts", MAX_ATTEMPTS)

    def _attempt(self, found: Stored) -> KeyRecord | None:
        """The record afterwards, or ``None`` if another got there first."""
        try:
            try:
                attempt = self._prepare(found)
            except Misfit as misfit:
                self._record_misfit(found, misfit)
            else:
                Context().run(attempt)
        except _TakenError:
            return None
        except (WorkflowPending, HTTPException):  # The attempt has logged its failure, or has ended with an abort.
            pass
        except (Exception, SystemExit):
            logger.warning("%s failed again.", str(self._reporter_for(found)), exc_info=True)
        after = Stored.read(found.keyspace, found.name) or found
        self._reporter_for(found).resumed(found.record.attempt + 1, "finished" if after.state == "done" else "failed")
        self._report_if_stuck(after)
        return self._operations.describe(after)

    def _prepare(self, found: Stored) -> Any:
        """The attempt, as a function without arguments. Raises ``Misfit``."""
        name = found.record.path
        workflow = self._operations.functions.get(name)
        if not isinstance(workflow, Workflow):
            raise Misfit(f"No workflow is named {name!r} here.")
        plan = workflow.plan_in(self._runtime)
        if not plan.is_enforced:
            raise Misfit(f"The workflow {name!r} has mode={plan.policy.mode!r} here.")
        with self._runtime.app.app_context():  # A model's validators may use it.
            call = workflow.parameters.call_of(
                workflow.function, arguments_of(found.keyspace, found.name, found.record)
            )
        make_call = partial(_Resumption, found=found, max_attempts=workflow.max_attempts)
        function = around(workflow.function, partial(workflow.flow_in, self._runtime.app, plan, make_call))
        attempt = partial(function, *call.args, **call.keywords)
        return (lambda: asyncio.run(attempt())) if workflow.is_async else attempt

    def _record_misfit(self, found: Stored, misfit: Misfit) -> None:
        """An attempt that ends before any code runs."""
        keyspace = found.keyspace
        store = keyspace.store
        terms = Terms(found.record.ttl or 0, FIRST_PAUSE, resumable=True, open_ttl=store.longest_ttl)
        claim = WorkflowClaim(
            keyspace,
            store,
            found.name,
            replace(found.record),
            bool,
            [],
            terms,
            self._reporter_for(found),
            NO_WORK,
            max_attempts=self._max_attempts_of(found),
        )
        end_attempt(_take_over(found, claim), Ending.MISFIT, misfit)

    def _report_if_stuck(self, found: Stored) -> None:
        """The record notes that it has been reported, so that only one of many resumers does so."""
        if (reason := found.why_stuck) is None:
            return
        keyspace = found.keyspace
        is_new = found.progress.reported != reason
        if can_list(keyspace.store) and (is_new or reason != "misfit"):
            keyspace.store.schedule(keyspace.stuck, found.name, 0)
        if is_new:
            with suppress(KeyStateError):
                found.change_progress(reported=reason)
                self._reporter_for(found).stuck(reason, self._operations.describe(found).stuck_reason)

    def _reporter_for(self, found: Stored) -> Reporter:
        return Reporter(self._runtime.app, found.record.path, METHOD, True, found.record.key, found.name)


def _wait_of(found: Stored) -> float:
    """The seconds until a resumer should look again, by the store's clock."""
    if found.state == "unreadable":
        return LONGEST_PAUSE
    if found.state == "running":
        return min(found.entry.time_left - found.record.lapses_at, FIRST_PAUSE)
    return found.entry.time_left - found.progress.due_at
