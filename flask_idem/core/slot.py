"""One name in a store, and the fence on its writes.

A value begins with a token: twelve bytes that name its owner, then the number of the write. Each write names the token
that it expects to find. So a late owner can't touch its successor's record, and a write that was delayed on its way
can't undo a later one.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

from msgspec import Struct, field

from ..stores.base import Entry, KeyBusyError, Store, StoreError, StoreFullError, ValueTooLargeError, Write
from ..stores.summary import TOKEN_BYTES
from .keyspace import Keyspace
from .record import Record, pack

MAX_RACES = 8

_ANNEX = b"A"


class Observer(Protocol):
    """Its ``str()`` says which request this is, for the log."""

    def store_failed(self, operation: str, error: Exception) -> None: ...


class Slot(Struct, eq=False):
    keyspace: Keyspace
    store: Store
    name: str
    observer: Observer
    owner: bytes
    #: The token that we believe is in the store.
    token: bytes = b""
    #: The values beside the record that must live as long as it does, and when each was last written.
    annexes: dict[str, tuple[bytes, float]] = {}
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def stamp(self, record: Record, owner: bytes | None = None) -> bytes:
        return pack((owner or self.owner) + next(self.numbers).to_bytes(4, "big"), record)

    def read(self, name: str | None = None) -> Entry | None:
        entry: Entry | None = self.call("read", self.store.read, name or self.name)
        return entry

    def insert(
        self, name: str, value: bytes, ttl: float, second: Write | None = None
    ) -> tuple[bytes | None, bytes | None]:
        """What stands in the way of each write."""
        store = self.store
        try:
            found = (
                store.insert_pair(Write(name, value, ttl), second) if second else (store.insert(name, value, ttl), None)
            )
        except Exception as error:
            # A full store can still say what it has.
            if isinstance(error, StoreFullError) and (entry := self.read(name)) and entry.value != value:
                return entry.value, None
            self._fail("insert", error)
        if self.keyspace.outages.open and found[0] is None:
            self.keyspace.outages.recovered()
        return found

    def write(self, value: bytes, ttl: float, over: bytes = b"") -> bool:
        """False if the name is neither ours nor held under the token ``over``."""
        token = value[:TOKEN_BYTES]
        if written := self._fenced(over or self.token, "replace", value, ttl, landed=token):
            self.token = token
        return written

    def restore(self, value: bytes, ttl: float) -> bool:
        """Put another owner's value back in the place of ours."""
        return self._fenced(self.token, "replace", value, ttl)

    def delete(self) -> bool:
        return self._fenced(self.token, "delete")

    def _fenced(self, token: bytes, operation: str, *args: object, landed: bytes = b"") -> bool:
        # One of our writes may have landed though its reply was lost, or the client library may have sent it twice.
        for _ in range(MAX_RACES):
            if token and self.call(operation, getattr(self.store, operation), self.name, token, *args):
                return True
            entry = self.read()
            if entry is None or not entry.value.startswith(self.owner):
                return False
            token = entry.value[:TOKEN_BYTES]
            if landed and token >= landed:
                return True
        raise StoreError("The store neither takes the write nor has another owner's.")

    def put_annex(self, data: bytes, ttl: float) -> tuple[str, bytes]:
        name, value = self.keyspace.annex_name(os.urandom(16)), annex(data)
        self.insert(name, value, ttl)
        return name, value

    def read_annex(self, name: str) -> bytes | None:
        entry = self.read(name)
        return entry and data_of(entry.value)

    def keep_annexes(self, ttl: float, older_than: float) -> None:
        for name, (value, written) in list(self.annexes.items()):
            if (now := time.monotonic()) > written + older_than:
                self.call("replace", self.store.replace, name, value[:TOKEN_BYTES], value, ttl)
                self.annexes[name] = value, now

    def call(self, operation: str, method: Callable[..., Any], *args: object) -> Any:
        try:
            return method(*args)
        except Exception as error:
            self._fail(operation, error)

    def _fail(self, operation: str, error: Exception) -> NoReturn:
        if isinstance(error, (KeyBusyError, ValueTooLargeError)):
            raise error
        self.keyspace.outages.failed(str(self.observer), operation, error)
        self.observer.store_failed(operation, error)
        kind = StoreFullError if isinstance(error, StoreFullError) else StoreError
        raise kind(f"The store's {operation} failed.") from error


def annex(data: bytes) -> bytes:
    return os.urandom(TOKEN_BYTES) + _ANNEX + data


def data_of(value: bytes) -> bytes:
    return value[TOKEN_BYTES + len(_ANNEX) :]
