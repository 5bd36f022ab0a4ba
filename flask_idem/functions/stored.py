"""A key in a store, and what an operator sees of it."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core.keyspace import Keyspace, derive_key
from ..core.older import progress_of
from ..core.packing import LockedError, LockedRecord
from ..core.pointers import unpack_pointer
from ..core.record import Progress, Record, Step, data_of
from ..core.steps import pages
from ..core.workflows import StuckReason, why_stuck
from ..errors import KeyStateError
from ..stores.base import Entry, ValueTooLargeError
from ..stores.summary import TOKEN_BYTES

LOCKED = "It is sealed with a secret that this app does not have."
CHANGED = "It has changed meanwhile, and was left as it is. Look at it again."

# The seconds by which a page or a pointer outlives its record.
_MARGIN = 60
# Stands for a record that can't be read. It has no steps and no arguments.
_UNREADABLE = Record("", "", "", b"", (), 0)


@dataclass(frozen=True)
class StepRecord:
    """A step of a :class:`KeyRecord`: ``[step.name for step in key.steps if step.state == "cut_off"]``."""

    #: Its ``name=``, or else its function's name.
    name: str
    #: ``finished``, ``running``, or ``cut_off`` where it began and did not finish. ``failed`` or ``skipped`` where the
    #: run has gone on without its result.
    state: str
    #: What ``current_claim.derive_key()``, with no name, gives this call of the step.
    derived_key: str
    #: What it returned, until the key is done. Otherwise ``None``.
    result: Any = None
    #: If it is a workflow that did not return: that workflow's id. Its steps have the keys that other services saw.
    workflow: str | None = None


@dataclass(frozen=True)
class KeyRecord:
    """What is known of one key, as ``idem.key(id)`` returns it. It never holds the response."""

    #: What :meth:`~Idempotency.key`, :meth:`~Idempotency.settle` and :meth:`~Idempotency.release` take.
    id: str
    #: As the caller sent it. Where no secret opens the record, a long one is cut to eight characters.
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
    #: Whether the record is sealed, or else its response encrypted.
    encrypted: bool = False
    #: Seconds until the key is forgotten. ``None`` for an open workflow, which does not expire.
    expires_in: int | None = None
    #: It is the record of a workflow, open or done.
    is_workflow: bool = False
    #: An open workflow's arguments, by name.
    arguments: dict[str, Any] | None = None
    #: A finished workflow's result.
    result: Any = None
    #: It is a workflow that waits for a person or may be hanging, or its saved steps do not fit the code.
    is_stuck: bool = False
    #: Why it is stuck, in a sentence.
    stuck_reason: str | None = None
    #: It is a workflow whose caller has seen it fail, and may have told a customer so. Only that caller, or
    #: an action that is given its id, starts it again.
    failure_was_seen: bool = False
    _root: str = field(default="", repr=False)

    def derive_key(self, name: str | None = None) -> str:
        """What ``current_claim.derive_key(name)`` gave the view. Each step has its own ``derived_key``."""
        return derive_key(self._root or self.id, name)


class Stored(NamedTuple):
    """A value in a store, as it was read."""

    keyspace: Keyspace
    name: str
    entry: Entry
    record: Record

    @classmethod
    def of(cls, keyspace: Keyspace, name: str, entry: Entry | None) -> Stored | None:
        """A pointer is no key."""
        if entry is None or unpack_pointer(entry.value):
            return None
        return cls(keyspace, name, entry, keyspace.unpack(name, entry.value) or _UNREADABLE)

    @classmethod
    def read(cls, keyspace: Keyspace, name: str) -> Stored | None:
        return cls.of(keyspace, name, keyspace.store.read(name))

    @property
    def state(self) -> str:
        if self.record is _UNREADABLE:
            return "unreadable"
        if self.record.is_leased(self.entry.time_left):
            return "running"
        if self.is_locked:
            return "unreadable"
        return "unknown" if self.record.state == "running" else self.record.state

    @property
    def is_locked(self) -> bool:
        """It is sealed, and none of the app's secrets opens it."""
        return isinstance(self.record, LockedRecord)

    @property
    def root(self) -> str:
        """The name that its derived keys come from."""
        return self.record.root or self.name

    def read_steps(self) -> list[Step]:
        """In order. The record itself has only the latest, and even the last one may have moved to a page."""
        history = pages.history(self.record, self.read_page) or []
        return [step for step in history if step.index >= 0 and step.state != "undone"]

    @property
    def progress(self) -> Progress:
        return progress_of(self.record)

    @property
    def is_open_workflow(self) -> bool:
        return self.record.is_workflow and self.record.state != "done"

    @property
    def why_stuck(self) -> StuckReason | None:
        if self.state == "unreadable":
            return "locked" if self.is_open_workflow else None
        if self.state not in ("unknown", "released"):
            return "slow" if self.state == "running" and self.progress.is_slow else None
        if self.record.is_workflow:
            return why_stuck(self.record)
        return "misfit" if self.record.state == "running" and self.record.obstacle else None

    def read_page(self, name: str, *, life: float | None = None) -> bytes | None:
        """``None`` if it has gone, or no key opens it."""
        with suppress(LockedError):
            data = self._read_beside(name, life=life)
            return data and self.keyspace.open_data(name, data, pages.CONTEXT)
        return None

    def _read_beside(self, name: str, *, life: float | None) -> bytes | None:
        """A page or a pointer. With ``life`` it then lives that many seconds."""
        store = self.keyspace.store
        entry = store.read(name)
        if entry and life is not None:
            store.replace(name, entry.value[:TOKEN_BYTES], entry.value, life)
        return entry and data_of(entry.value)

    def keep_pages_for(self, life: float) -> None:
        """Have its pages outlive a record that has this many seconds left, and no more."""
        pages.history(self.record, partial(self.read_page, life=life + _MARGIN))

    def change_progress(self, **changes: Any) -> None:
        """Raises ``KeyStateError`` if the record has changed."""
        record = replace(self.record, progress=replace(self.progress, **changes))
        if self.record.progress is None:  # Version 0.3.0 wrote it, and gave it an ordinary ttl.
            self.overwrite(replace(record, pointer=None))
        else:
            self._write(record, self.entry.time_left)

    def overwrite(self, record: Record, usual_ttl: float = 0) -> None:
        """The ``ttl`` starts again, or a key that is settled late would soon be forgotten, and its retry would run."""
        store = self.keyspace.store
        life = min(record.ttl or usual_ttl, store.longest_ttl)
        if not record.is_workflow:
            life = max(life, min(self.entry.time_left, store.longest_ttl))
        elif record.state != "done":
            life = store.longest_ttl
        is_shorter = life < self.entry.time_left
        if not is_shorter:
            self.keep_pages_for(life)
        if record.pointer:
            self._read_beside(record.pointer, life=life + _MARGIN)
        self._write(record, life)
        if is_shorter:
            self.keep_pages_for(life)

    def _write(self, record: Record, life: float) -> None:
        """Only if it is still as it was read. It gets a new token, so that a stalled owner can't write over it."""
        store = self.keyspace.store
        value = self.keyspace.pack(self.name, os.urandom(TOKEN_BYTES), replace(record, lapses_at=math.inf))
        try:
            is_written = store.replace(self.name, self.entry.value[:TOKEN_BYTES], value, life)
        except ValueTooLargeError:
            raise ValueError("The response is larger than the store can hold.") from None
        if not is_written and getattr(store.read(self.name), "value", None) != value:  # It may have been sent twice.
            raise KeyStateError(CHANGED)

    def delete(self) -> None:
        store = self.keyspace.store
        if not store.delete(self.name, self.entry.value[:TOKEN_BYTES]) and store.read(self.name):
            raise KeyStateError(CHANGED)


def name_under_step(keyspace: Keyspace, step_key: str) -> str:
    """The name needs only the step's derived key, so anyone who has the claim's record can find the workflow."""
    return keyspace.name("workflow", step_key)


def arguments_of(keyspace: Keyspace, name: str, record: Record) -> bytes | None:
    return record.arguments and keyspace.secrets.older.value(*record.arguments, "arguments", name)
