"""What an operator, or a reconciliation job, does with keys: look at them, settle them, release them."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime, timezone
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from ..core.halts import RESTORE_KEY
from ..core.keyspace import Keyspace, derive_key
from ..core.record import Record, Step
from ..core.steps import pages
from ..core.steps.results import UNFIT, Codec
from ..core.workflows import FIRST_PAUSE, SLOW_LEASES
from ..errors import KeyStateError
from ..functions.calls import METHOD
from ..functions.registry import functions_of
from ..functions.steps import spec_of
from ..functions.stored import CHANGED, LOCKED, KeyRecord, StepRecord, Stored, arguments_of, name_under_step
from ..functions.workflows import Workflow
from ..options import Policy
from ..stores.base import can_list
from ..stores.summary import label_of
from ..web.declaring.startup import WebRuntime
from ..web.response.stored import serialise

STATES = ("running", "unknown", "released", "done", "unreadable")
MISSING = "No live key has this id. It has expired, or was given back."

_UNTYPED = Codec(lambda: None, "the function")


class Operations:
    def __init__(self, runtime: WebRuntime) -> None:
        # Routes and functions may name previous stores.
        if not hasattr(runtime, "coverage"):
            runtime.resolve(warn=False)
        self.functions = functions_of(runtime)
        self._app = runtime.app
        self._keyspaces = list(dict.fromkeys([runtime.keyspace, *runtime.keyspaces.values()]))
        # A record from before 0.3.0 does not know its own ttl.
        self._ttl = max(
            [Policy().ttl, *(route.policy.ttl for route in runtime.coverage.routes.values() if route.policy)]
        )

    def keys(self, state: str | None = None, wanted: Callable[[bytes], bool] = bool) -> Iterator[KeyRecord]:
        """``wanted`` sees each stored value before it is decoded, which saves time."""
        if state not in (None, *STATES):
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}.")
        keyspaces = self.listable_keyspaces("Take an id from a log line or an event.")
        only_unfinished = state not in (None, "done", "unreadable")
        found = self._scan(
            keyspaces, lambda each: state is None or state == _state_of(each), wanted, only_unfinished=only_unfinished
        )
        return map(self.describe, found)

    def in_doubt(self) -> Iterator[KeyRecord]:
        """The keys that are unknown or stuck."""
        unfinished = self._scan(self.listable_keyspaces(""), _is_in_doubt, bool, only_unfinished=True)
        return map(self.describe, unfinished)

    def listable_keyspaces(self, advice: str) -> list[Keyspace]:
        """A previous store that can't list its keys is passed over. If the present one can't, this raises."""
        if not can_list(self._keyspaces[0].store):
            raise NotImplementedError(f"This store can't list its keys. {advice}")
        return [keyspace for keyspace in self._keyspaces if can_list(keyspace.store)]

    def _scan(
        self,
        keyspaces: list[Keyspace],
        passes: Callable[[Stored], bool],
        wanted: Callable[[bytes], bool],
        *,
        only_unfinished: bool,
    ) -> Iterator[Stored]:
        for keyspace in keyspaces:
            store = keyspace.store
            scan = store.scan_unfinished if only_unfinished else store.scan
            for name, entry in scan(keyspace.prefix):
                # A colon marks a value beside a record, or the key of another app whose prefix begins with ours.
                if ":" not in name.removeprefix(keyspace.prefix) and wanted(entry.value):
                    found = Stored.of(keyspace, name, entry)
                    # One store may be known under two spellings, and its keys are listed once.
                    if found and passes(found) and not self._read(name, before=keyspace):
                        yield found

    def key(self, id: str) -> KeyRecord | None:
        found = self.find(id)
        return found and self.describe(found)

    def find(self, key: str | KeyRecord) -> Stored | None:
        return self._read(self._full(key.id if isinstance(key, KeyRecord) else key))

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
            state=_state_of(found),
            status=record.status,
            attempt=record.attempt,
            created=datetime.fromtimestamp(record.created, timezone.utc),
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
            _root=found.root,
        )

    def _arguments(self, found: Stored) -> dict[str, Any] | None:
        if (data := arguments_of(found.keyspace, found.name, found.record)) is None:
            return None
        with suppress(*UNFIT):
            if isinstance(workflow := self.functions.get(found.record.path), Workflow):
                return workflow.parameters.unpack(data)
        return {name: _decoded(_UNTYPED, each) for name, each in _UNTYPED.decode(data).items()}

    def _workflows_result(self, found: Stored) -> Any:
        record = found.record
        data = found.keyspace.secrets.older.value(record.response, record.encrypted, found.name, record.fingerprint)
        return _decoded(self._codec_of(record), data) if record.is_workflow and data else None

    def settle(self, key: str | KeyRecord, response: Any, step: str | None = None, *, by_name: bool = False) -> None:
        """``by_name`` says that a person has named the key, though it is given as a record."""
        found = self._read_to_change(key)
        record = found.record
        if found.state in ("done", "unreadable"):
            raise KeyStateError(f"Only an unknown key can be settled, and it is {found.state}.")
        if step is not None:
            return self._settle_step(found, step, response, by_name or isinstance(key, str))
        for each in found.read_steps() or record.steps:  # A page may have been lost.
            if (workflow := _workflow_behind(found, each)) and workflow.state != "done":
                raise KeyStateError(
                    f"Its workflow is not done, and could still be resumed. Settle {workflow.name} first."
                )
        status, data = (None, self._result(record, response)) if record.method == METHOD else self._response(response)
        done = replace(
            record,
            state="done",
            status=status,
            steps=tuple(replace(step, result=None) for step in record.steps),
            response=data,
            encrypted=False,
            arguments=None,
            progress=found.progress if record.is_workflow else None,
            obstacle=None,
        )
        found.overwrite(done, self._ttl)
        if record.is_workflow:
            found.keyspace.stuck.remove(found.name)
            found.keyspace.due.remove(found.name)

    def _settle_step(self, found: Stored, name: str, result: object, by_name: bool) -> None:
        """The key is then released, unless another step was cut off too."""
        cut_off = [step for step in found.read_steps() if step.state == "started"]
        step = next((step for step in cut_off if step.name == name), None)
        if step is None:
            raise KeyStateError(f"No step {name!r} was cut off. These were: {[step.name for step in cut_off]}")
        data, _ = _codec_of(found, step).round_trip(result, sys.maxsize)
        finished = replace(step, state="finished", result=data, encrypted=False)
        record = pages.with_step(found.record, finished)
        if len(cut_off) > 1:
            found.overwrite(record, self._ttl)
        else:
            self._let_run(found, record, by_name)

    def _let_run(self, found: Stored, record: Record, by_name: bool) -> None:
        """A job that goes through the keys does not know that a caller was told no, so it starts no such workflow."""
        is_seen = found.progress.is_seen and not by_name
        progress = replace(found.progress, is_seen=is_seen, reported=None) if record.is_workflow else None
        if record.is_workflow:  # First, so that no released workflow is without an appointment.
            found.keyspace.due.add(found.name, FIRST_PAUSE)
        found.overwrite(replace(record, state="released", progress=progress, obstacle=None), self._ttl)
        if record.is_workflow:
            found.keyspace.due.add(found.name)

    def _result(self, record: Record, result: object) -> bytes:
        return self._codec_of(record).round_trip(result, sys.maxsize)[0]

    def _codec_of(self, record: Record) -> Codec:
        return self.functions[record.path].codec if record.path in self.functions else _UNTYPED

    def _response(self, result: Any) -> tuple[int, bytes]:
        with self._app.test_request_context(), closing(self._app.make_response(result)) as response:
            response.direct_passthrough = False
            body = response.get_data()
        if (data := serialise(response.status, list(response.headers), body)) is None:
            raise ValueError("The response's headers are too large to store.")
        return response.status_code, data

    def release(self, key: str | KeyRecord, *, force: bool = False, by_name: bool = False) -> None:
        found = self._read_to_change(key, force=force)
        record = found.record
        if found.is_locked:
            return found.delete()
        if found.state == "done" and not isinstance(key, KeyRecord):  # A retry may have finished it just now.
            raise KeyStateError(f"It is done. To have it run a second time, release the record of {found.name}.")
        if record.state != "done" and (record.steps or record.page or record.notes or record.arguments):
            self._let_run(found, record, by_name or isinstance(key, str))
        else:
            found.delete()

    def _read_to_change(self, key: str | KeyRecord, *, force: bool = False) -> Stored:
        if (found := self.find(key)) is None:
            raise KeyStateError(MISSING)
        if isinstance(key, KeyRecord) and _version(key) != _version(self.describe(found)):
            raise KeyStateError(CHANGED)
        if found.is_locked and not force:
            raise KeyStateError(f"{LOCKED} {RESTORE_KEY} If that is lost for good: flask idem release ID --force")
        if found.state == "running" and not force:
            raise KeyStateError("It is still running. Wait for it to end, or for its lease to run out.")
        return found

    def _full(self, id: str) -> str:
        """An id may be typed without its prefix, and in capitals."""
        parts = re.fullmatch(r"(.*:)?([0-9a-fA-F]{64})", str(id).strip())
        prefixes = [keyspace.prefix for keyspace in self._keyspaces]
        if parts is None or parts[1] not in (None, *prefixes):
            raise KeyStateError(f"An id is {prefixes[0]} and 64 hex digits. To find a key's: flask idem list --key KEY")
        return (parts[1] or prefixes[0]) + parts[2].lower()

    def _read(self, name: str, before: Keyspace | None = None) -> Stored | None:
        """From the first store that has a record of this name."""
        for keyspace in takewhile(lambda each: each is not before, self._keyspaces):
            if keyspace.prefix == name[:-64] and (found := Stored.read(keyspace, name)):
                return found
        return None


def _is_in_doubt(found: Stored) -> bool:
    return found.why_stuck is not None or _state_of(found) == "unknown"


def _state_of(found: Stored) -> str:
    """A resumable request whose workflow has been finished for it needs nobody. It only waits for its retry."""
    record = found.record
    if record.resumable and not record.is_workflow and record.state == "running" and found.state == "unknown":
        steps = found.read_steps()
        workflow = _workflow_behind(found, steps[-1]) if steps else None
        if workflow and workflow.state == "done":
            return "released"
    return found.state


def _workflow_behind(found: Stored, step: Step) -> Stored | None:
    return Stored.read(found.keyspace, name_under_step(found.keyspace, derive_key(found.root, (step.index,))))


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
    cut_off = [f"The step {step.name!r}" for step in steps if step.state == "cut_off"] or ["The work after keep()"]
    return record.obstacle or f"{cut_off[-1]} was cut off, and may have taken effect."


def _describe_step(found: Stored, step: Step) -> StepRecord:
    is_finished = step.state == "finished"
    unfinished = "running" if found.state == "running" else "cut_off"
    data = (
        found.keyspace.secrets.older.value(step.result, step.encrypted, found.root, step.index) if is_finished else None
    )
    workflow = None if is_finished else _workflow_behind(found, step)
    return StepRecord(
        name=step.name,
        state=unfinished if step.state == "started" else step.state,
        derived_key=derive_key(found.root, (step.index,)),
        result=data and _decoded(_codec_of(found, step), data),
        workflow=workflow.name if workflow else None,
    )


def _codec_of(found: Stored, step: Step) -> Codec:
    spec = spec_of(found.root, step)
    return spec.codec if spec else _UNTYPED


def _decoded(codec: Codec, data: bytes) -> Any:
    with suppress(*UNFIT):  # Its class may have changed since.
        return codec.decode(data)
    return None


def _version(key: KeyRecord) -> tuple[object, ...]:
    return key.state, key.attempt, key.created
