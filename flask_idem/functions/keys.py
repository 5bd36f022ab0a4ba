"""A key in a store, and what an operator sees of it."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core.keyspace import Keyspace, derive_key
from ..core.pointers import unpack_pointer
from ..core.record import Record, Step, data_of, pack, unpack
from ..core.steps import pages
from ..errors import KeyStateError
from ..stores.base import Entry, ValueTooLargeError
from ..stores.summary import TOKEN_BYTES

CHANGED = "It has changed meanwhile, and was left as it is. Look at it again."

_LONGEST_LIFE = 10 * 366 * 24 * 3600
# Stands for a record that can't be read. It has no steps and no arguments.
_UNREADABLE = Record("", "", "", b"", (), 0)


@dataclass(frozen=True)
class StepRecord:
    """A step of a :class:`KeyRecord`: ``[step.name for step in key.steps if step.state == "cut_off"]``."""

    #: Its ``name=``, or else its function's name.
    name: str
    #: ``finished``, ``running``, or ``cut_off`` where it began and did not finish.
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
    #: A workflow's arguments, by name.
    arguments: dict[str, Any] | None = None
    #: It is a workflow that no resumer will try again until a person has settled or released it.
    is_stuck: bool = False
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
        return cls(keyspace, name, entry, unpack(entry.value) or _UNREADABLE)

    @classmethod
    def read(cls, keyspace: Keyspace, name: str) -> Stored | None:
        return cls.of(keyspace, name, keyspace.store.read(name))

    @property
    def state(self) -> str:
        if self.record is _UNREADABLE:
            return "unreadable"
        if self.record.is_leased(self.entry.time_left):
            return "running"
        return "unknown" if self.record.state == "running" else self.record.state

    @property
    def root(self) -> str:
        """The name that its derived keys come from."""
        return self.record.root or self.name

    def read_steps(self) -> list[Step]:
        """In order. The record itself has only the latest, and even the last one may have moved to a page."""
        return pages.history(self.record, self.read_beside) or []

    def read_owner(self) -> Stored | None:
        """The claim that this workflow belongs to."""
        return Stored.read(self.keyspace, self.record.owner) if self.record.owner else None

    def read_beside(self, name: str, *, prolong: float = 0) -> bytes | None:
        """A page or a pointer. With ``prolong`` it then lives that many seconds more."""
        store = self.keyspace.store
        entry = store.read(name)
        if entry and prolong > entry.time_left:
            store.replace(name, entry.value[:TOKEN_BYTES], entry.value, prolong)
        return entry and data_of(entry.value)

    def overwrite(self, record: Record, usual_ttl: float = 0) -> None:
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
            raise KeyStateError(CHANGED)

    def delete(self) -> None:
        store = self.keyspace.store
        if not store.delete(self.name, self.entry.value[:TOKEN_BYTES]) and store.read(self.name):
            raise KeyStateError(CHANGED)
