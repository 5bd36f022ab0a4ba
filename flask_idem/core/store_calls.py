"""One claim's way to its store. Each failure is reported, and becomes a ``StoreError``."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from ..stores.base import Entry, KeyBusyError, Store, StoreError, StoreFullError, ValueTooLargeError
from ..stores.summary import TOKEN_BYTES
from .keyspace import Keyspace
from .no_repr import NoRepr
from .record import data_of, side_value
from .verdicts import Listener

T = TypeVar("T")

#: How often a call is repeated while other requests keep changing the value under its name.
MAX_RACES = 8


class StoreCalls(NoRepr):
    keyspace: Keyspace
    #: The keyspace's store, or the run's transaction in it.
    store: Store
    listener: Listener

    def call(self, operation: str, method: Callable[..., T], *args: object) -> T:
        """``operation`` is the word that the ``cache_failed`` signal has for this call."""
        try:
            return method(*args)
        except (KeyBusyError, ValueTooLargeError):
            raise
        except Exception as error:
            self.keyspace.outages.failed(str(self.listener), operation, error)
            self.listener.store_failed(operation, error)
            kind = StoreFullError if isinstance(error, StoreFullError) else StoreError
            raise kind(f"The store's {operation} failed.") from error

    def read(self, name: str, store: Store | None = None) -> Entry | None:
        return self.call("read", (store or self.store).read, name)

    def insert(self, name: str, value: bytes, ttl: float, store: Store | None = None) -> bool:
        """Whether the name now has this value. The client library may have sent the command twice."""
        return self.call("insert", (store or self.store).insert, name, value, ttl) in (None, value)

    def prolong(self, name: str, value: bytes, ttl: float, store: Store | None = None) -> None:
        """Give a value a new life, if it is still there."""
        self.call("replace", (store or self.store).replace, name, value[:TOKEN_BYTES], value, ttl)

    def read_side_value(self, name: str) -> bytes | None:
        """Its data as it is stored, which may be sealed."""
        entry = self.read(name)
        return entry and data_of(entry.value)

    def put_side_value(self, data: bytes, context: bytes, ttl: float) -> tuple[str, bytes]:
        """Store the data under a new name, sealed with this context. Returns the name and the stored value."""
        name = self.keyspace.side_name(os.urandom(16))
        value = side_value(self.keyspace.seal_data(name, data, context))
        self.insert(name, value, ttl)
        return name, value
