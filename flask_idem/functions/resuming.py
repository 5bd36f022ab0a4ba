"""Finishing the workflows whose callers have gone: find each, take its claim over, and call it again."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..admission import Reporter
from ..core.outages import summarise
from ..core.pointers import unpack_pointer
from ..core.run import Run
from ..core.steps.results import UNFIT
from ..errors import KeyStateError
from ..stores.summary import TOKEN_BYTES
from ..web.runtime import Runtime
from .keys import KeyRecord, Stored
from .once import METHOD, RUNS
from .operations import MISSING, Operations
from .workflows import OPEN, Workflow, WorkflowCall, list_as_open, stored_arguments

logger = logging.getLogger("flask_idem")

FIRST_PAUSE = 10.0
LONGEST_PAUSE = 3600.0


class _TakenError(Exception):
    """Another resumer, or a retry, got there first."""


class _Resumption(WorkflowCall, kw_only=True):
    found: Stored

    def decide(self, may_wait: bool) -> Any:
        """Only the very record that was found may be taken over. A key that has gone meanwhile must not start anew."""
        found = self.found
        self.reporter.key = found.record.key
        self.reporter.id = found.name
        terms = dataclasses.replace(self.plan.terms, recover=False, ttl=found.record.ttl or self.plan.terms.ttl)
        claim = self.claim_of(found.keyspace, found.name, replace(found.record), terms)
        list_as_open(claim)
        claim.expected = found.entry.value
        if claim.acquire() != "run":
            raise _TakenError
        # A run that has taken a step never gives its key back. Giving it back would forget this attempt, and the
        # workflow would never reach max_attempts.
        self.run = Run(claim, has_stepped=True)
        self.reporter.claimed(claim.record.attempt)
        return RUNS


class Resumer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._operations = Operations(runtime)
        #: The workflows that were met, and wait for a person.
        self.stuck: list[KeyRecord] = []

    def resume(self, key: str | KeyRecord | None = None, *, now: bool = False) -> Iterator[KeyRecord]:
        """Yields the record of each workflow, as it stands after its attempt."""
        for found in self._open_workflows() if key is None else [self._one(key)]:
            workflow = self._workflow_of(found)
            if workflow is None or found.state in ("running", "done"):
                continue
            owner = found.read_owner()
            if owner and owner.state == "running":  # The request that called the workflow may be about to send a 4xx.
                continue
            if reason := _why_stuck(found, workflow, owner):
                self._report_stuck(found, reason)
            elif (now or key is not None or _is_due(found)) and (after := self._attempt(workflow, found)):
                reason = _why_stuck(after, workflow, after.read_owner())
                yield self._report_stuck(after, reason) if reason else self._operations.describe(after)

    def _one(self, key: str | KeyRecord) -> Stored:
        if (found := self._operations.find(key)) is None:
            raise KeyStateError(MISSING)
        if found.record.arguments is None:
            raise KeyStateError("Only a workflow can be resumed. A request is finished by its retry.")
        return found

    def _open_workflows(self) -> Iterator[Stored]:
        for keyspace in self._operations.listable_keyspaces("Give the id of the workflow to resume."):
            store = keyspace.store
            for name, entry in store.scan(keyspace.prefix + OPEN):
                if (target := unpack_pointer(entry.value)) is None or target.is_foreign:
                    continue
                found = Stored.read(keyspace, target.name)
                if found is None or found.state == "done":  # Its worker died before it could remove the pointer.
                    store.delete(name, entry.value[:TOKEN_BYTES])
                else:
                    yield found

    def _workflow_of(self, found: Stored) -> Workflow | None:
        name = found.record.path
        workflow = self._operations.functions.get(name)
        if isinstance(workflow, Workflow) and workflow.plan_in(self._runtime).is_enforced:
            return workflow
        if found.state != "running":
            self._runtime.warn_once(f"The workflow {name!r} is not known here, or not enforced, so it is not resumed.")
        return None

    def _attempt(self, workflow: Workflow, found: Stored) -> Stored | None:
        """The record afterwards, or ``None`` if no attempt was made."""
        reporter = self._reporter_for(found)
        try:
            call = workflow.call_with(stored_arguments(found) or b"")
        except UNFIT as error:
            self._runtime.warn_once(f"{reporter} is not resumed: its arguments no longer fit. {summarise(error)}")
            return None
        plan = workflow.plan_in(self._runtime)
        attempt = workflow.without_request(self._runtime, plan, partial(_Resumption, found=found), call)
        try:
            asyncio.run(attempt()) if workflow.is_async else attempt()
        except _TakenError:
            return None
        except (Exception, SystemExit):
            logger.warning("%s failed again.", str(reporter), exc_info=True)
        after = Stored.read(found.keyspace, found.name) or found
        reporter.resumed(found.record.attempt + 1, "finished" if after.state == "done" else "failed")
        return after

    def _report_stuck(self, found: Stored, reason: str) -> KeyRecord:
        """The record notes that it has been reported, so that only one of many resumers does so."""
        record = found.record
        if not record.is_reported:
            with suppress(KeyStateError):
                found.overwrite(replace(record, state="unknown", is_reported=True))
                self._reporter_for(found).stuck(reason)
            found = Stored.read(found.keyspace, found.name) or found
        self.stuck.append(self._operations.describe(found))
        return self.stuck[-1]

    def _reporter_for(self, found: Stored) -> Reporter:
        return Reporter(self._runtime.app, found.record.path, METHOD, True, found.record.key, found.name)


def _why_stuck(found: Stored, workflow: Workflow, owner: Stored | None) -> str | None:
    record = found.record
    if found.state != "unknown":
        return None
    if record.state == "unknown":
        return "cut_off"
    if record.owner and _has_refused(owner):
        return "refused"
    return "max_attempts" if record.attempt >= workflow.max_attempts else None


def _has_refused(owner: Stored | None) -> bool:
    """A customer who was told that the card was declined must not be charged later.

    An owner that has gone counts as having refused, since a request that answers with a 4xx may give its key back.
    """
    return owner is None or owner.state == "unreadable" or owner.record.status in range(400, 500)


def _is_due(found: Stored) -> bool:
    """The record was last written with its whole ``ttl``, so the store's own clock says how long ago that was."""
    record = found.record
    assert record.ttl is not None
    pause = min(FIRST_PAUSE * 2 ** min(record.attempt - 1, 20), LONGEST_PAUSE, record.ttl / 2)
    return record.state == "released" or record.ttl - found.entry.time_left >= pause
