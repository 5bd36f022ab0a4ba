"""What an operator, or a reconciliation job, does with keys: look at them, settle them, release them."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core import pages
from ..core.keyspace import Keyspace, derive_key
from ..core.record import Record, pack, unpack
from ..core.results import Codec
from ..core.slot import data_of
from ..errors import KeyStateError
from ..options import Policy
from ..runtime import Runtime
from ..stores.base import Entry, Store, ValueTooLargeError
from ..stores.summary import TOKEN_BYTES
from ..web.responses import head_of, serialise
from .once import METHOD, functions_of

STATES = ("running", "unknown", "released", "done", "unreadable")
MISSING = "No live key has this id. It has expired, or was given back."

_CHANGED = "It has changed meanwhile, and was left as it is. Look at it again."
_LONGEST_LIFE = 10 * 366 * 24 * 3600
_UNTYPED = Codec(lambda: None, "the function")


@dataclass(frozen=True)
class StepRecord:
    """A step of a :class:`KeyRecord`: ``[step.name for step in key.steps if step.state == "cut_off"]``."""

    #: Its ``name=``, or else its function's name.
    name: str
    #: ``finished``, ``running``, or ``cut_off`` where it began and did not finish.
    state: str
    #: What ``current_claim.derive_key()``, with no name, gives this call of the step.
    derived_key: str


@dataclass(frozen=True)
class KeyRecord:
    """What is known of one key, as ``idem.key(id)`` returns it. It never holds the response, or a step's result."""

    #: What :meth:`~Idempotency.key`, :meth:`~Idempotency.settle` and :meth:`~Idempotency.release` take.
    id: str
    #: As the caller sent it.
    key: str | None = None
    #: The request's method, or ``CALL`` for a function.
    method: str | None = None
    #: The request's path, or the function's name.
    path: str | None = None
    #: ``running``, ``unknown``, ``released``, ``done`` or ``unreadable``.
    state: str = "unreadable"
    #: The status of its answer.
    status: int | None = None
    #: 1, and one more for each later attempt.
    attempt: int | None = None
    #: When the first attempt began.
    created: datetime | None = None
    #: The class of the exception that ended the last attempt. ``None`` after a kill.
    failure: str | None = None
    #: What ``current_claim.note()`` has saved.
    notes: dict[str, Any] = field(default_factory=dict)
    #: The steps that began, in order.
    steps: tuple[StepRecord, ...] = ()
    #: The size of the stored response, or ``None`` if there is none.
    response_bytes: int | None = None
    #: Whether that response is encrypted.
    encrypted: bool = False
    #: Seconds until the key is forgotten.
    expires_in: int | None = None
    _root: str = field(default="", repr=False)

    def derive_key(self, name: str | None = None) -> str:
        """What ``current_claim.derive_key(name)`` gave the view. Each step has its own ``derived_key``."""
        return derive_key(self._root or self.id, name)


class _Stored(NamedTuple):
    """A value in a store, as it was read."""

    keyspace: Keyspace
    name: str
    entry: Entry
    #: ``None`` if it can't be read.
    record: Record | None

    @property
    def state(self) -> str:
        if self.record is None:
            return "unreadable"
        if self.record.is_leased(self.entry.time_left):
            return "running"
        return "unknown" if self.record.state == "running" else self.record.state

    def _read_page(self, name: str) -> bytes | None:
        entry = self.keyspace.store.read(name)
        return entry and data_of(entry.value)

    def _prolong_page(self, life: float, name: str) -> bytes | None:
        if entry := self.keyspace.store.read(name):
            self.keyspace.store.replace(name, entry.value[:TOKEN_BYTES], entry.value, life + 1)
        return entry and data_of(entry.value)

    def describe(self) -> KeyRecord:
        _, name, entry, record = self
        expires_in = math.ceil(entry.time_left) if math.isfinite(entry.time_left) else None
        if record is None:
            return KeyRecord(name, expires_in=expires_in)
        steps = pages.history(record, self._read_page) or ()
        unfinished = "running" if self.state == "running" else "cut_off"
        return KeyRecord(
            id=name,
            key=record.key,
            method=record.method,
            path=record.path,
            state=self.state,
            status=record.status,
            attempt=record.attempt,
            created=datetime.fromtimestamp(record.created, timezone.utc),
            failure=record.failure,
            notes=record.notes or {},
            steps=tuple(
                StepRecord(
                    step.name,
                    "finished" if step.state == "finished" else unfinished,
                    derive_key(record.root or name, (step.index,)),
                )
                for step in steps
            ),
            response_bytes=None if record.response is None else len(record.response),
            encrypted=record.encrypted,
            expires_in=expires_in,
            _root=record.root or name,
        )

    def overwrite(self, record: Record | None, usual_ttl: float) -> None:
        """Only if it is still as it was read. Under a new token, so that a stalled owner can't write over it."""
        store, name, token = self.keyspace.store, self.name, self.entry.value[:TOKEN_BYTES]
        # The ttl starts again, or a key that is settled late would soon be forgotten, and its retry would run.
        life = min(max(self.entry.time_left, (record and record.ttl) or usual_ttl), _LONGEST_LIFE)
        if record:
            pages.history(record, partial(self._prolong_page, life))
        if record and record.state == "done":
            record = replace(record, steps=tuple(replace(step, result=None) for step in record.steps))
        value = record and pack(os.urandom(TOKEN_BYTES), replace(record, lapses_at=math.inf))
        try:
            is_written = store.replace(name, token, value, life) if value else store.delete(name, token)
        except ValueTooLargeError:
            raise ValueError("The response is larger than the store can hold.") from None
        if not is_written and getattr(store.read(name), "value", None) != value:  # It may have been sent twice.
            raise KeyStateError(_CHANGED)


class Operations:
    def __init__(self, runtime: Runtime) -> None:
        # Routes and functions may name previous stores.
        if not hasattr(runtime, "coverage"):
            runtime.resolve(warn=False)
        self._functions = functions_of(runtime)
        self._app = runtime.app
        #: For a record from before 0.3.0, which does not know its own.
        self._ttl = max(
            [Policy().ttl, *(route.policy.ttl for route in runtime.coverage.routes.values() if route.policy)]
        )
        self._keyspaces = list(dict.fromkeys([runtime.keyspace, *runtime.settings.keyspaces.values()]))

    def keys(self, state: str | None = None, wanted: Callable[[bytes], bool] = bool) -> Iterator[KeyRecord]:
        """``wanted`` sees each stored value before it is decoded, which saves time."""
        if state not in (None, *STATES):
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}.")
        if not can_list(self._keyspaces[0].store):
            raise NotImplementedError("This store can't list its keys. Take an id from a log line or an event.")
        keyspaces = [keyspace for keyspace in self._keyspaces if can_list(keyspace.store)]
        return (found.describe() for keyspace in keyspaces for found in self._scan(keyspace, state, wanted))

    def _scan(self, keyspace: Keyspace, state: str | None, wanted: Callable[[bytes], bool]) -> Iterator[_Stored]:
        store, prefix = keyspace.store, keyspace.prefix
        listed = [each.store for each in self._keyspaces[: self._keyspaces.index(keyspace)] if each.prefix == prefix]
        for name, entry in (store.scan if state in (None, "done", "unreadable") else store.scan_unfinished)(prefix):
            # Not an annex, nor another app's, whose prefix begins with ours.
            if ":" not in name[len(prefix) :] and wanted(entry.value):
                found = _Stored(keyspace, name, entry, unpack(entry.value))
                if found.state == "unknown":  # A worker that knows only one of its names may have finished it.
                    found = next((copy for copy in self._copies_of(found) if copy.state == "done"), found)
                if found.name == name and state in (None, found.state) and not any(o.read(name) for o in listed):
                    successor = found.record and found.record.successor
                    if not successor or all(copy.state != found.state for copy in self._read(successor)):
                        yield found

    def key(self, id: str) -> KeyRecord | None:
        return next((found.describe() for found in self._read(self._full(id))), None)

    def settle(self, key: str | KeyRecord, response: Any) -> None:
        copies = self._read_to_change(key)
        is_done = any(copy.state == "done" for copy in copies)
        if (first := copies[0].record) is None or is_done:
            raise KeyStateError(f"Only an unknown key can be settled, and it is {'done' if is_done else 'unreadable'}.")
        status, data = (None, self._result(first, response)) if first.method == METHOD else self._response(response)
        for copy in copies:
            if record := copy.record:
                sealed = copy.keyspace.seal(data, copy.name, record.fingerprint)
                done = replace(record, state="done", status=status, response=sealed)
                copy.overwrite(replace(done, encrypted=copy.keyspace.encrypts), self._ttl)

    def _result(self, record: Record, result: object) -> bytes:
        codec = next((once.codec for once in self._functions if once.name == record.path), _UNTYPED)
        return codec.round_trip(result, sys.maxsize)[0]

    def _response(self, result: Any) -> tuple[int, bytes]:
        with self._app.test_request_context(), closing(self._app.make_response(result)) as response:
            response.direct_passthrough = False
            body = response.get_data()
        if (data := serialise(head_of(response), body)) is None:
            raise ValueError("The response's headers are too large to store.")
        return response.status_code, data

    def release(self, key: str | KeyRecord, *, force: bool = False) -> None:
        copies = self._read_to_change(key, force=force)
        done = next((copy for copy in copies if copy.state == "done"), None)
        if done and not (isinstance(key, KeyRecord) and key.state == "done"):
            # A retry may have finished it since the caller looked, or under its other name.
            raise KeyStateError(f"It is done. To have it run a second time, release the record of {done.name}.")
        for copy in copies:
            record = copy.record
            if record and record.state != "done" and (record.steps or record.page or record.notes):
                copy.overwrite(replace(record, state="released"), self._ttl)
            else:
                copy.overwrite(None, self._ttl)

    def _read_to_change(self, key: str | KeyRecord, *, force: bool = False) -> list[_Stored]:
        """The record, and then its copies."""
        if not (copies := self._read(self._full(key.id if isinstance(key, KeyRecord) else key))):
            raise KeyStateError(MISSING)
        copies[1:] = self._copies_of(copies[0])
        if isinstance(key, KeyRecord) and _version(key) != _version(copies[0].describe()):
            raise KeyStateError(_CHANGED)
        if not force and any(copy.state == "running" for copy in copies):
            raise KeyStateError("It is still running. Wait for it to end, or for its lease to run out.")
        return copies

    def _copies_of(self, stored: _Stored) -> list[_Stored]:
        """In the other stores, and under the other names, that ``previous`` gives it."""
        own, name, _, record = stored
        copies = self._read(name, but=own)
        if record is not None:
            prefixed = (keyspace.prefix + name[-64:] for keyspace in self._keyspaces)
            others = {record.root or name, record.successor or name, *prefixed} - {name}
            found = (copy for other in others for copy in self._read(other))
            copies += [copy for copy in found if copy.record and copy.record.fingerprint == record.fingerprint]
        return copies

    def _full(self, id: str) -> str:
        """An id may be typed without its prefix, and in capitals."""
        parts = re.fullmatch(r"(.*:)?([0-9a-fA-F]{64})", str(id).strip())
        prefixes = [keyspace.prefix for keyspace in self._keyspaces]
        if parts is None or parts[1] not in (None, *prefixes):
            raise KeyStateError(f"An id is {prefixes[0]} and 64 hex digits. To find a key's: flask idem list --key KEY")
        return (parts[1] or prefixes[0]) + parts[2].lower()

    def _read(self, name: str, but: Keyspace | None = None) -> list[_Stored]:
        """From each store that has it. One that is done comes first."""
        keyspaces = (keyspace for keyspace in self._keyspaces if keyspace.prefix == name[:-64] and keyspace is not but)
        entries = ((keyspace, keyspace.store.read(name)) for keyspace in keyspaces)
        found = (_Stored(keyspace, name, entry, unpack(entry.value)) for keyspace, entry in entries if entry)
        return sorted(found, key=lambda copy: copy.state != "done")


def can_list(store: Store) -> bool:
    return type(store).scan is not Store.scan


def _version(key: KeyRecord) -> tuple[object, ...]:
    return key.state, key.attempt, key.created
