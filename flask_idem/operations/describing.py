"""A stored record, as an operator sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from msgspec.structs import astuple

from ..core.halts import RESTORE_KEY
from ..core.keyspace import derive_key
from ..core.record import Record, Step
from ..core.steps.results import UNFIT, Codec
from ..core.workflows import SLOW_LEASES
from ..functions.once import Once
from ..functions.steps import spec_of
from ..functions.stored import LOCKED, Stored, arguments_of
from ..functions.workflows import Workflow
from ..stores.summary import label_of
from .records import HistoryEntry, KeyRecord, StepRecord

# A workflow that has been due for this many seconds shows that no resumer is running, or that none keeps up.
_OVERDUE_SECONDS = 300
_UNTYPED = Codec(lambda: None, "the function")


class Describer:
    def __init__(self, functions: Mapping[str, Once]) -> None:
        self._functions = functions

    def describe(self, found: Stored) -> KeyRecord:
        record = found.record
        expires_in = math.ceil(found.entry.time_left) if math.isfinite(found.entry.time_left) else None
        if found.state == "unreadable" and not found.is_locked:
            return KeyRecord(found.name, expires_in=expires_in)
        steps = tuple(_describe_step(found, step) for step in found.read_steps())
        return KeyRecord(
            id=found.name,
            key=record.key,
            method=record.method,
            path=record.path,
            state=state_of(found),
            status=record.status,
            attempt=record.attempt,
            created=_moment(record.created),
            failure=record.failure,
            notes=record.notes or {},
            steps=steps,
            response_bytes=None if record.response is None else len(record.response),
            encrypted=record.encrypted or label_of(found.entry.value) is not None,
            expires_in=None if record.progress and found.is_open_workflow else expires_in,
            is_workflow=record.is_workflow,
            arguments=self._arguments(found),
            result=self._workflows_result(found),
            is_stuck=found.why_stuck is not None,
            stuck_reason=_stuck_reason(found, steps),
            failure_was_seen=found.is_open_workflow and found.progress.is_seen,
            cause=cause_of(found),
            history=tuple(HistoryEntry(_moment(each.time), *astuple(each)[1:]) for each in record.history),
            _root=found.root,
        )

    def _arguments(self, found: Stored) -> dict[str, Any] | None:
        if (data := arguments_of(found.keyspace, found.name, found.record)) is None:
            return None
        with suppress(*UNFIT):
            if isinstance(workflow := self._functions.get(found.record.path), Workflow):
                return workflow.parameters.unpack(data)
        return {name: _decoded(_UNTYPED, each) for name, each in _UNTYPED.decode(data).items()}

    def _workflows_result(self, found: Stored) -> Any:
        record = found.record
        data = found.keyspace.secrets.older.value(record.response, record.encrypted, found.name, record.fingerprint)
        return _decoded(self.codec_of(record), data) if record.is_workflow and data else None

    def codec_of(self, record: Record) -> Codec:
        return self._functions[record.path].codec if record.path in self._functions else _UNTYPED


def state_of(found: Stored) -> str:
    """A resumable request whose workflow has been finished for it needs nobody. It only waits for its retry."""
    record = found.record
    if record.resumable and not record.is_workflow and record.state == "running" and found.state == "unknown":
        steps = found.read_steps()
        workflow = found.workflow_behind(steps[-1]) if steps else None
        if workflow and workflow.state == "done":
            return "released"
    return found.state


def is_unknown(found: Stored) -> bool:
    """A record that no secret opens still has a label, which says whether its run ended."""
    if found.is_locked:
        return found.state != "running" and found.record.state in ("running", "unknown")
    return state_of(found) == "unknown"


def cause_of(found: Stored) -> str | None:
    if found.why_stuck is not None:
        return found.why_stuck
    if found.is_open_workflow:
        is_overdue = found.state == "unknown" and found.seconds_until_due < -_OVERDUE_SECONDS
        return "overdue" if is_overdue else None
    if not is_unknown(found):
        return None
    if found.is_locked:
        return "locked"
    is_held = found.record.state == "unknown"
    return "cut_off" if is_held and any(step.state == "started" for step in found.read_steps()) else "unknown"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _stuck_reason(found: Stored, steps: tuple[StepRecord, ...]) -> str | None:
    record = found.record
    match found.why_stuck:
        case None:
            return None
        case "failed":
            return f"Its caller saw it fail with {record.failure or 'an exception'}, so no resumer carries it on."
        case "locked":
            return f"{LOCKED} {RESTORE_KEY}"
        case "slow":
            return f"Its attempt has lasted {SLOW_LEASES} leases, and may be hanging."
        case "max_attempts":
            return f"The resumers have run out of attempts. The last ended with {record.failure or 'a kill'}."
    if cut_off := [step.name for step in steps if step.state == "cut_off"]:
        return record.obstacle or f"The step {cut_off[-1]!r} was cut off, and may have taken effect."
    return record.obstacle or f"Its attempt ended with {record.failure or 'a kill'}, after work that can't be repeated."


def _describe_step(found: Stored, step: Step) -> StepRecord:
    is_finished = step.state == "finished"
    unfinished = "running" if found.state == "running" else "cut_off"
    data = (
        found.keyspace.secrets.older.value(step.result, step.encrypted, found.root, step.index) if is_finished else None
    )
    workflow = None if is_finished else found.workflow_behind(step)
    return StepRecord(
        name=step.name,
        state=unfinished if step.state == "started" else step.state,
        derived_key=derive_key(found.root, (step.index,)),
        result=data and _decoded(codec_of_step(found, step), data),
        workflow=workflow.name if workflow else None,
    )


def codec_of_step(found: Stored, step: Step) -> Codec:
    spec = spec_of(found.root, step)
    return spec.codec if spec else _UNTYPED


def _decoded(codec: Codec, data: bytes) -> Any:
    with suppress(*UNFIT):  # Its class may have changed since.
        return codec.decode(data)
    return None
