"""A claim replaces or deletes its record only through its fence, which names the token that it expects to find.

Each stored value begins with a token: twelve bytes that name its owner, then the number of the write. A write lands
only on the token that it names. So a stalled owner can't touch its successor's record, and a write that was delayed
on its way can't undo a later one.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import partial

from msgspec import field

from ..stores.base import StoreError, Then
from ..stores.summary import TOKEN_BYTES
from .no_repr import NoRepr
from .record import Record
from .store_calls import MAX_RACES, StoreCalls

_OWNER_BYTES = 12

_new_owner = partial(os.urandom, _OWNER_BYTES)


class Fence(NoRepr):
    calls: StoreCalls
    name: str
    #: The token that this claim believes to be in the store. Empty while the claim does not hold the name.
    token: bytes = b""
    _owner: bytes = field(default_factory=_new_owner)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def stamp(self, record: Record) -> bytes:
        """The record as a stored value, under this owner's next token."""
        return self.calls.keyspace.pack(self.name, self._owner + next(self._numbers).to_bytes(4, "big"), record)

    def stamp_as_new_owner(self, record: Record) -> bytes:
        """For a write that somebody else commits. If that commit lands unheard, no later write of ours undoes it."""
        return _new_owner() + self.stamp(record)[_OWNER_BYTES:]

    @property
    def owner(self) -> bytes:
        return self._owner

    def note_landed(self, value: bytes) -> None:
        """The store has this value, which one of the two methods above made."""
        self.token = value[:TOKEN_BYTES]
        self._owner = value[:_OWNER_BYTES]

    def note_given_back(self) -> None:
        self.token = b""

    def write(self, value: bytes, ttl: float, over: bytes = b"") -> bool:
        """False if the name is neither ours nor held under the token ``over``."""
        token = value[:TOKEN_BYTES]
        if is_written := self._if_ours(over or self.token, "replace", value, ttl, landed=token):
            self.token = token
        return is_written

    def write_soon(self, value: bytes, ttl: float, then: Then) -> bool:
        """Send a last write without waiting for its reply. False if the store did not take it that way."""
        return self.calls.call("replace", self.calls.store.replace_soon, self.name, self.token, value, ttl, then)

    def restore(self, value: bytes, ttl: float) -> bool:
        """Put an earlier owner's value back. False if the name is not ours."""
        return self._if_ours(self.token, "replace", value, ttl)

    def delete(self) -> bool:
        """False if the name is not ours."""
        return self._if_ours(self.token, "delete")

    def _if_ours(self, token: bytes, operation: str, *args: object, landed: bytes = b"") -> bool:
        # One of our writes may have landed though its reply was lost, or the client library may have sent it twice.
        # The store then has another token than we expect, but still our owner.
        calls = self.calls
        for _ in range(MAX_RACES):
            if token and calls.call(operation, getattr(calls.store, operation), self.name, token, *args):
                return True
            entry = calls.read(self.name)
            if entry is None or not entry.value.startswith(self._owner):
                return False
            token = entry.value[:TOKEN_BYTES]
            if landed and token >= landed:
                return True
        raise StoreError("The store neither takes the write nor has another owner's.")
