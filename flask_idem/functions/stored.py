"""A record as it was read from a store, and the writes to it that no claim makes."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core.keyspace import Keyspace, derive_key
from ..core.older import progress_of
from ..core.packing import LockedError, LockedRecord, as_locked
from ..core.pointers import unpack_pointer
from ..core.record import Progress, Record, Step, data_of
from ..core.steps import pages
from ..core.workflows import FIRST_PAUSE, StuckReason, why_stuck
from ..errors import KeyStateError
from ..stores.base import Entry, ValueTooLargeError
from ..stores.summary import TOKEN_BYTES

LOCKED = "It is sealed with a secret that this app does not have."
CHANGED = "It has changed meanwhile, and was left as it is. Look at it again."

# The seconds by which a page or a pointer outlives its record.
_MARGIN = 60
# How soon a resumer looks again at a record that it can't read. Its secret may be back by then.
_UNREADABLE_PAUSE = 60.0
# Stands for a record that can't be read. It has no steps and no arguments.
_UNREADABLE = Record("", "", "", b"", (), 0)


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
        record = keyspace.unpack(name, entry.value) or _UNREADABLE
        found = cls(keyspace, name, entry, record)
        try:
            if record.page and record.state != "done":  # Its pages may be sealed with an older secret than it is.
                pages.history(record, found.read_page)
        except LockedError:
            return found._replace(record=as_locked(record, record.is_workflow))
        return found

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
        history = self._read_pages(None) or []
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

    @property
    def seconds_until_due(self) -> float:
        """Until a resumer should look at this workflow again, by the store's clock."""
        match self.state:
            case "released":
                return 0
            case "running":
                return min(self.entry.time_left - self.record.lapses_at, FIRST_PAUSE)
            case "unreadable":
                return _UNREADABLE_PAUSE
        return self.entry.time_left - self.progress.due_below

    def workflow_behind(self, step: Step) -> Stored | None:
        """The workflow that belongs to this run, and has this place among its steps."""
        return Stored.read(self.keyspace, name_under_step(self.keyspace, derive_key(self.root, (step.index,))))

    def read_page(self, name: str, *, life: float | None = None) -> bytes | None:
        """``None`` if it has gone. Raises ``LockedError``."""
        data = self._read_beside(name, life=life)
        return data and self.keyspace.open_data(name, data, pages.CONTEXT)

    def _read_pages(self, life: float | None) -> list[Step] | None:
        with suppress(LockedError):  # A record that is done needs its pages no more.
            return pages.history(self.record, partial(self.read_page, life=life))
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
        self._read_pages(life + _MARGIN)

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
