"""Under ``previous=`` a key has an old name and a new one, and still only one record.

A new run has its record under the new name, and a pointer under the old one. That stops the workers which still have
the old settings. A run that such a worker began keeps its record under the old name, with a pointer under the new one.
"""

from __future__ import annotations

from msgspec.structs import replace

from .claim import Claim
from .pointers import Pointer, unpack_pointer
from .verdicts import WINS, Verdict


def link_names(new: Claim, old: Claim) -> Claim | None:
    """Give each claim pointers under the other's names. Returns ``old``, unless the two names are one."""
    if (old.keyspace.store, old.name) == (new.keyspace.store, new.name):
        return None
    # A key that an old worker has given back must get the same derived keys here.
    new.record.root = old.name
    with_new = _with_those_of(old, new.pointers)
    old.pointers[:] = _with_those_of(new, old.pointers)
    new.pointers[:] = with_new
    return old


def _with_those_of(other: Claim, own: list[Pointer]) -> list[Pointer]:
    places = [(pointer.store, pointer.name) for pointer in own]
    foreign = [replace(each, is_foreign=True) for each in other.pointers if (each.store, each.name) not in places]
    return [Pointer(other.keyspace.store, other.name, is_foreign=True), *own, *foreign]


def acquire_either(new: Claim, old: Claim) -> tuple[Verdict, Claim]:
    verdict = new.acquire()
    if verdict in WINS or verdict == "done":
        return verdict, new
    entry = old.calls.read(old.name)
    if entry is None:
        belongs_to_old = new.found is None  # The new name may point to an old record that has gone.
    else:
        target = unpack_pointer(entry.value)
        belongs_to_old = target is None or not target.is_foreign
    return (old.acquire(), old) if belongs_to_old else (verdict, new)
