"""How one claim places, keeps and removes its pointers. ``pointers.py`` says what a pointer is for."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from ..stores.base import KeyBusyError, Store, StoreError, Write
from ..stores.summary import TOKEN_BYTES
from .keeper import PendingWrite, current_keeper
from .no_repr import NoRepr
from .older import is_older_copy
from .pointers import Pointer, Target, pack_pointer, unpack_pointer
from .record import Record
from .store_calls import MAX_RACES, StoreCalls
from .verdicts import Verdict

#: Says what the record behind another's pointer means for this request. ``None`` if that record has gone.
Follow = Callable[[Target, Pointer], Verdict | None]


class Inserted(Struct):
    """What stood in the way of a record, and of the pointer that went in with it."""

    existing_record: bytes | None
    existing_pointer: bytes | None = None
    has_placed_all: bool = False


class Pointing(NoRepr):
    calls: StoreCalls
    #: The name of the claim's record.
    name: str
    pointers: list[Pointer]
    #: How long each pointer lasts after it is written.
    life: float

    def insert_record(self, write: Write) -> Inserted:
        """Insert the record. Nearly always there is only the request's pointer, which goes in the same round trip."""
        calls = self.calls
        if len(self.pointers) != 1 or not (pointer := self.pointers[0]).is_of_request:
            return Inserted(calls.call("insert", calls.store.insert, *write), None, not self.pointers)
        # The value is noted first, so that it can be removed if the reply is lost.
        pointer.value = pack_pointer(write.value[:TOKEN_BYTES], self.name, pointer.verifier)
        existing, rival = calls.call(
            "insert", calls.store.insert_pair, write, Write(pointer.name, pointer.value, self.life)
        )
        if not (is_placed := existing is None and rival is None):
            pointer.value = b""
        return Inserted(existing, rival, is_placed)

    def place_all(self, rival: bytes | None, record: Record, follow: Follow, *, is_takeover: bool) -> Verdict | None:
        """Make each pointer lead to the record, or say why this request must not run. ``rival`` saves a read."""
        for pointer in self.pointers:
            successor_of = partial(self._in_place_of, pointer, record, follow)
            if refusal := self._place(pointer, self._store_of(pointer), rival, successor_of, reads_first=is_takeover):
                return refusal
        return None

    def insist_on(self, pointer: Pointer, record: Record, deadline: float) -> None:
        """The run has changed its caller, so its retry may look like anybody's. This pointer then stops them all."""
        if pointer.value and not pointer.verifier:
            return
        pointer.verifier = ""
        if pointer not in self.pointers:
            self.pointers.append(pointer)

        def write() -> None:
            # A pointer that is new after the view can't join the view's transaction any more.
            store = self._store_of(pointer) if pointer.value else pointer.store
            self._place(
                pointer, store, pointer.value, partial(self._in_place_of, pointer, record, None), reads_first=True
            )

        try:
            write()
        except StoreError:
            current_keeper().endings.add(PendingWrite(write, deadline))

    def prolong(self) -> None:
        for pointer in self.pointers:
            if value := pointer.value:
                self.calls.prolong(pointer.name, value, self.life, self._store_of(pointer))

    def remove(self) -> None:
        """A shared pointer stays, since it stands for another caller's record too."""
        for pointer in self.pointers:
            if (target := unpack_pointer(pointer.value)) and not target.is_shared:
                self.calls.call("delete", self._store_of(pointer).delete, pointer.name, pointer.value[:TOKEN_BYTES])

    def _place(
        self,
        pointer: Pointer,
        store: Store,
        existing: bytes | None,
        successor_of: Callable[[bytes], Target | Verdict],
        *,
        reads_first: bool,
    ) -> Verdict | None:
        # A new claim's pointer is likely to be free, so its first try is an insert. Any other try reads first, since a
        # full store refuses an insert without saying what is there.
        calls = self.calls
        for _ in range(MAX_RACES):
            if reads_first and not existing and (entry := calls.read(pointer.name, store)):
                existing = entry.value
            successor = successor_of(existing) if existing else self._target_of(pointer)
            if isinstance(successor, str):
                return successor
            value = pack_pointer(os.urandom(TOKEN_BYTES), *successor)
            if existing:
                token = existing[:TOKEN_BYTES]
                is_written = calls.call("replace", store.replace, pointer.name, token, value, self.life)
            else:
                is_written = calls.insert(pointer.name, value, self.life, store)
            if is_written:
                pointer.value = value
                return None
            existing = None
            reads_first = True
        raise KeyBusyError

    def _in_place_of(
        self, pointer: Pointer, record: Record, follow: Follow | None, existing: bytes
    ) -> Target | Verdict:
        """What to write over the value in a pointer's way, or why to leave that. With no ``follow``, never leave it."""
        own = self._target_of(pointer)
        if (other := unpack_pointer(existing)) is None:
            return own if is_older_copy(self.calls.keyspace.unpack(pointer.name, existing), record) else "elsewhere"
        if (other.name, other.is_foreign) == (own.name, own.is_foreign):
            # An earlier attempt left this pointer. Rewrite it all the same: another request may have seen our record
            # missing, and our new token makes its takeover of the pointer fail.
            return own._replace(verifier=other.verifier and own.verifier, is_shared=other.is_shared)
        if follow is None or other.lets_pass(own.verifier):
            return own._replace(is_shared=True)
        verdict = follow(other, pointer)
        # A request's pointer to a record of another request is left over from a reused key.
        if verdict and not (verdict == "reused" and pointer.is_of_request):
            return verdict
        return "elsewhere" if other.is_shared else own

    def _target_of(self, pointer: Pointer) -> Target:
        return Target(self.name, pointer.verifier, is_foreign=pointer.is_foreign)

    def _store_of(self, pointer: Pointer) -> Store:
        """Beside the record, a pointer is part of the record's transaction, if there is one."""
        return self.calls.store if pointer.store is self.calls.keyspace.store else pointer.store
