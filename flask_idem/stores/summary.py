"""What a store may know of a value: its owner's token, and the fields with which a record begins in every format."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec

T = TypeVar("T")

TOKEN_BYTES = 16
#: The byte after the token, in each format of record. Other bytes there mark the values that stand beside a record.
FORMATS = (b"\x01", b"\x02")

State = Literal["running", "unknown", "released", "done"]
#: One hash in format 1. Since format 2, a hash for each thing that a retry must match.
StoredProof = bytes | dict[str, bytes]


class Summary(msgspec.Struct, array_like=True, gc=False):
    key: str
    method: str
    path: str
    fingerprint: bytes
    proofs: tuple[StoredProof, ...]
    #: The claimant's wall clock, for people to read. No decision depends on it.
    created: float
    state: State = "running"
    attempt: int = 1
    #: The lease is over once the store says that this little of the record's life is left. Only the store's clock
    #: counts, so hosts need not agree on the time.
    lapses_at: float = math.inf
    status: int | None = None


def reader_of(kind: type[T]) -> Callable[[bytes], T | None]:
    """A function that decodes a stored value. It gives ``None`` for a pointer, damage, or a later format."""
    decode = msgspec.msgpack.Decoder(kind).decode

    def read(value: bytes) -> T | None:
        try:
            return decode(memoryview(value)[TOKEN_BYTES + 1 :]) if value.startswith(FORMATS, TOKEN_BYTES) else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    return read


summarise_value = reader_of(Summary)


def is_unfinished(value: bytes) -> bool:
    summary = summarise_value(value)
    return summary is not None and summary.state != "done"
