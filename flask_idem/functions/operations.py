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
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core import pages
from ..core.keyspace import Keyspace, derive_key
from ..core.pointers import unpack_pointer
from ..core.record import Record, data_of, pack, unpack
from ..core.results import Codec
from ..errors import KeyStateError
from ..options import Policy
from ..stores.base import Entry, Store, ValueTooLargeError
from ..stores.summary import TOKEN_BYTES
from ..web.responses import head_of, serialise
from ..web.runtime import Runtime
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

    def read_beside(self, name: str, *, prolong: float = 0) -> bytes | None:
        """A page or a pointer. With ``prolong`` it then lives that many seconds more."""
        store = self.keyspace.store
        entry = store.read(name)
        if entry and prolong > entry.time_left:
            store.replace(name, entry.value[:TOKEN_BYTES], entry.value, prolong)
        return entry and data_of(entry.value)

    def describe(self) -> KeyRecord:
        record = self.record
        expires_in = math.ceil(self.entry.time_left) if math.isfinite(self.entry.time_left) else None
        if record is None:
            return KeyRecord(self.name, expires_in=expires_in)
        root = record.root or self.name
        states = {"finished": "finished", "started": "running" if self.state == "running" else "cut_off"}
        steps = pages.history(record, self.read_beside) or ()
        return KeyRecord(
            id=self.name,
            key=record.key,
            method=record.method,
            path=record.path,
            state=self.state,
            status=record.status,
            attempt=record.attempt,
            created=datetime.fromtimestamp(record.created, timezone.utc),
            failure=record.failure,
            notes=record.notes or {},
            steps=tuple(StepRecord(step.name, states[step.state], derive_key(root, (step.index,))) for step in steps),
            response_bytes=None if record.response is None else len(record.response),
            encrypted=record.encrypted,
            expires_in=expires_in,
            _root=root,
        )

    def overwrite(self, record: Record, usual_ttl: float) -> None:
        """Only if it is still as it was read. It gets a new token, so that a stalled owner can't write over it."""
        store = self.keyspace.store
        # The ttl starts again, or a key that is settled late would soon be forgotten, and its retry would run.
        life = min(max(self.entry.time_left, record.ttl or usual_ttl), _LONGEST_LIFE)
        prolong = partial(self.read_beside, prolong=life + 1)
        pages.history(record, prolong)
        if record.pointer:
            prolong(record.pointer)
        value = pack(os.urandom(TOKEN_BYTES), replace(record, lapses_at=math.inf))
        try:
            is_written = store.replace(self.name, self.entry.value[:TOKEN_BYTES], value, life)
        except ValueTooLargeError:
            raise ValueError("The response is larger than the store can hold.") from None
        if not is_written and getattr(store.read(self.name), "value", None) != value:  # It may have been sent twice.
            raise KeyStateError(_CHANGED)

    def delete(self) -> None:
        store = self.keyspace.store
        if not store.delete(self.name, self.entry.value[:TOKEN_BYTES]) and store.read(self.name):
            raise KeyStateError(_CHANGED)


class Operations:
    def __init__(self, runtime: Runtime) -> None:
        # Routes and functions may name previous stores.
        if not hasattr(runtime, "coverage"):
            runtime.resolve(warn=False)
        self._functions = functions_of(runtime)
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
        if not can_list(self._keyspaces[0].store):
            raise NotImplementedError("This store can't list its keys. Take an id from a log line or an event.")
        return (found.describe() for found in self._scan(state, wanted))

    def _scan(self, state: str | None, wanted: Callable[[bytes], bool]) -> Iterator[_Stored]:
        for keyspace in self._keyspaces:
            store = keyspace.store
            scan = store.scan if state in (None, "done", "unreadable") else store.scan_unfinished
            for name, entry in scan(keyspace.prefix) if can_list(store) else ():
                # A colon marks a value beside a record, or the key of another app whose prefix begins with ours.
                if ":" not in name.removeprefix(keyspace.prefix) and wanted(entry.value):
                    found = _stored(keyspace, name, entry)
                    # One store may be known under two spellings, and its keys are listed once.
                    if found and state in (None, found.state) and not self._read(name, before=keyspace):
                        yield found

    def key(self, id: str) -> KeyRecord | None:
        found = self._read(self._full(id))
        return found and found.describe()

    def settle(self, key: str | KeyRecord, response: Any) -> None:
        found = self._read_to_change(key)
        record = found.record
        if record is None or found.state == "done":
            raise KeyStateError(f"Only an unknown key can be settled, and it is {found.state}.")
        status, data = (None, self._result(record, response)) if record.method == METHOD else self._response(response)
        done = replace(
            record,
            state="done",
            status=status,
            steps=tuple(replace(step, result=None) for step in record.steps),
            response=found.keyspace.seal(data, found.name, record.fingerprint),
            encrypted=found.keyspace.cipher is not None,
        )
        found.overwrite(done, self._ttl)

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
        found = self._read_to_change(key, force=force)
        record = found.record
        if found.state == "done" and not isinstance(key, KeyRecord):  # A retry may have finished it just now.
            raise KeyStateError(f"It is done. To have it run a second time, release the record of {found.name}.")
        if record and record.state != "done" and (record.steps or record.page or record.notes):
            found.overwrite(replace(record, state="released"), self._ttl)
        else:
            found.delete()

    def _read_to_change(self, key: str | KeyRecord, *, force: bool = False) -> _Stored:
        if (found := self._read(self._full(key.id if isinstance(key, KeyRecord) else key))) is None:
            raise KeyStateError(MISSING)
        if isinstance(key, KeyRecord) and _version(key) != _version(found.describe()):
            raise KeyStateError(_CHANGED)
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

    def _read(self, name: str, before: Keyspace | None = None) -> _Stored | None:
        """From the first store that has a record of this name."""
        for keyspace in takewhile(lambda each: each is not before, self._keyspaces):
            if keyspace.prefix == name[:-64] and (found := _stored(keyspace, name, keyspace.store.read(name))):
                return found
        return None


def _stored(keyspace: Keyspace, name: str, entry: Entry | None) -> _Stored | None:
    """A pointer is no key."""
    return None if entry is None or unpack_pointer(entry.value) else _Stored(keyspace, name, entry, unpack(entry.value))


def can_list(store: Store) -> bool:
    return type(store).scan is not Store.scan


def _version(key: KeyRecord) -> tuple[object, ...]:
    return key.state, key.attempt, key.created
