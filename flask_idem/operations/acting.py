"""Settling and releasing.

A person acts on a whole item, whichever of its ids they give. A job acts on the one record that it has decided on.
"""

from __future__ import annotations

import sys
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from ..core.halts import RESTORE_KEY
from ..core.history import history_with
from ..core.record import Record, Step
from ..core.steps import pages
from ..core.workflows import FIRST_PAUSE
from ..errors import KeyStateError
from ..functions.calls import METHOD
from ..functions.stored import CHANGED, LOCKED, Stored
from ..options import Policy
from ..web.declaring.startup import WebRuntime
from ..web.response.stored import serialise
from .describing import codec_of_step
from .finding import Finder
from .records import Item, KeyRecord, version_of

#: An id or an item from a person, or a record from a job.
Named = str | Item | KeyRecord


class Operator:
    """:param by: Who is acting, for the history."""

    def __init__(self, runtime: WebRuntime, finder: Finder, by: str | None) -> None:
        self._app = runtime.app
        self._finder = finder
        self._by = by
        # A record from before 0.3.0 does not know its own ttl.
        self._ttl = max(
            [Policy().ttl, *(route.policy.ttl for route in runtime.coverage.routes.values() if route.policy)]
        )

    def read(self, key: Named) -> list[Stored]:
        """The record that is named, and for a person the open workflows inside it. It must not have changed."""
        finder = self._finder
        found = finder.require(key.id if isinstance(key, Item) else key)
        if isinstance(key, KeyRecord):
            if version_of(key) != version_of(finder.describe(found)):
                raise KeyStateError(CHANGED)
            return [found]
        chain = finder.chain_of(found)
        inside = chain[chain.index(found) :]
        if isinstance(key, Item) and key.version != finder.item_of(inside).version:
            raise KeyStateError(CHANGED)
        return [each for each in inside if each.state != "done"] or [found]

    def _read_to_change(self, key: Named, *, force: bool = False) -> list[Stored]:
        records = self.read(key)
        for found in records:
            if found.is_locked and not force:
                raise KeyStateError(f"{LOCKED} {RESTORE_KEY} If that is lost for good: flask idem release ID --force")
            if found.state == "running" and not force:
                raise KeyStateError("It is still running. Wait for it to end, or for its lease to run out.")
        return records

    # Settling

    def settle(self, key: Named, response: Any) -> None:
        """The response is for the outermost open record. The workflows inside it end without a result."""
        found, *inside = self._read_to_change(key)
        record = found.record
        if found.state in ("done", "unreadable"):
            raise KeyStateError(f"Only an unknown key can be settled, and it is {found.state}.")
        ending = {each.name for each in inside}
        for step in found.read_steps() or record.steps:  # A page may have been lost.
            workflow = found.workflow_behind(step)
            if workflow and workflow.state != "done" and workflow.name not in ending:
                raise KeyStateError(
                    f"Its workflow is not done, and could still be resumed. Settle {workflow.name} first."
                )
        status, data = (None, self._result(record, response)) if record.method == METHOD else self._response(response)
        for workflow in reversed(inside):
            self._finish(workflow, None, None)
        self._finish(found, status, data)

    def _finish(self, found: Stored, status: int | None, response: bytes | None) -> None:
        record = found.record
        done = replace(
            record,
            state="done",
            status=status,
            steps=tuple(replace(step, result=None) for step in record.steps),
            response=response,
            encrypted=False,
            arguments=None,
            progress=found.progress if record.is_workflow else None,
            obstacle=None,
            history=history_with(record, "settled", by=self._by),
        )
        found.overwrite(done, self._ttl)
        if record.is_workflow:
            found.keyspace.stuck.remove(found.name)
            found.keyspace.due.remove(found.name)

    def settle_step(self, key: Named, name: str, result: object) -> None:
        """The step's record is then released, unless another step was cut off too."""
        records = self._read_to_change(key)
        cut_off = [(found, step) for found in reversed(records) for step in _cut_off_steps(found)]
        found, step = next(((found, step) for found, step in cut_off if step.name == name), (records[0], None))
        if found.state in ("done", "unreadable"):
            raise KeyStateError(f"Only an unknown key can be settled, and it is {found.state}.")
        if step is None:
            others = [step.name for found, step in cut_off if not found.workflow_behind(step)]
            raise KeyStateError(f"No step {name!r} was cut off. These were: {others}")
        if (workflow := found.workflow_behind(step)) and workflow.is_open_workflow:
            raise KeyStateError(
                f"That step is a workflow, which could still be resumed. Settle {workflow.name} itself."
            )
        data, _ = codec_of_step(found, step).round_trip(result, sys.maxsize)
        record = pages.with_step(found.record, replace(step, state="finished", result=data, encrypted=False))
        record.history = history_with(record, "settled", name, self._by)
        if len(_cut_off_steps(found)) > 1:
            found.overwrite(record, self._ttl)
        else:
            self._let_run(found, record, key)

    def _result(self, record: Record, result: object) -> bytes:
        return self._finder.describer.codec_of(record).round_trip(result, sys.maxsize)[0]

    def _response(self, result: Any) -> tuple[int, bytes]:
        with self._app.test_request_context(), closing(self._app.make_response(result)) as response:
            response.direct_passthrough = False
            body = response.get_data()
        if (data := serialise(response.status, list(response.headers), body)) is None:
            raise ValueError("The response's headers are too large to store.")
        return response.status_code, data

    # Releasing

    def release(self, key: Named, *, force: bool = False) -> None:
        records = self._read_to_change(key, force=force)
        if records[0].state == "done" and isinstance(key, str):  # A retry may have finished it just now.
            raise KeyStateError(f"It is done. To have it run a second time, release the record of {records[0].name}.")
        for found in reversed(records):
            record = found.record
            has_more_than_a_claim = record.steps or record.page or record.notes or record.arguments
            if found.is_locked or record.state == "done" or not has_more_than_a_claim:
                found.delete()
            else:
                self._let_run(found, replace(record, history=history_with(record, "released", by=self._by)), key)

    def _let_run(self, found: Stored, record: Record, key: Named) -> None:
        """A job that goes through the keys does not know that a caller was told no, so it starts no such workflow."""
        is_seen = found.progress.is_seen and isinstance(key, KeyRecord)
        progress = replace(found.progress, is_seen=is_seen, reported=None) if record.is_workflow else None
        if record.is_workflow:  # First, so that no released workflow is without an appointment.
            found.keyspace.due.add(found.name, FIRST_PAUSE)
        found.overwrite(replace(record, state="released", progress=progress, obstacle=None), self._ttl)
        if record.is_workflow:
            found.keyspace.due.add(found.name)


def _cut_off_steps(found: Stored) -> list[Step]:
    return [step for step in found.read_steps() if step.state == "started"]
