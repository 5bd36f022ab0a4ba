"""What a store may know of a value: its owner's token, and the fields with which a record begins in every format."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec

T = TypeVar("T")

TOKEN_BYTES = 16
#: The byte after the token, in each format of record. Other bytes there mark the values that stand beside a record.
PLAIN_FORMAT = b"\x02"
SEALED_FORMAT = b"\x03"
PLAIN_FORMATS = (b"\x01", PLAIN_FORMAT)
FORMATS = (*PLAIN_FORMATS, SEALED_FORMAT)

# A sealed record has the length of its label after that byte, and then the label.
_LENGTH_BYTES = 4
_LABEL_START = TOKEN_BYTES + 1 + _LENGTH_BYTES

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


class Label(Summary):
    """What a sealed record leaves readable. Its key may be cut short, and it has no fingerprint or proof."""

    is_workflow: bool = False


def reader_of(kind: type[T]) -> Callable[[bytes | memoryview], T | None]:
    """A function that decodes packed bytes. It gives ``None`` for damage."""
    decode = msgspec.msgpack.Decoder(kind).decode

    def read(data: bytes | memoryview) -> T | None:
        try:
            return decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    return read


_encode = msgspec.msgpack.Encoder().encode
_decode_label = reader_of(Label)
_decode_summary = reader_of(Summary)


def pack_label(label: Label) -> bytes:
    """The part of a sealed record between its token and its nonce."""
    data = _encode(label)
    return SEALED_FORMAT + len(data).to_bytes(_LENGTH_BYTES, "big") + data


def end_of_label(value: bytes) -> int:
    return _LABEL_START + int.from_bytes(value[TOKEN_BYTES + 1 : _LABEL_START], "big")


def label_of(value: bytes) -> Label | None:
    """``None`` unless the value is a sealed record."""
    is_sealed = value.startswith(SEALED_FORMAT, TOKEN_BYTES)
    return _decode_label(value[_LABEL_START : end_of_label(value)]) if is_sealed else None


def summarise_value(value: bytes) -> Summary | None:
    """``None`` for a pointer, damage, or a later format."""
    if value.startswith(PLAIN_FORMATS, TOKEN_BYTES):
        return _decode_summary(memoryview(value)[TOKEN_BYTES + 1 :])
    return label_of(value)


def is_unfinished(value: bytes) -> bool:
    summary = summarise_value(value)
    return summary is not None and summary.state != "done"
