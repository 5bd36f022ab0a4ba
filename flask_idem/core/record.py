"""What is stored under a key. docs/format.md describes the bytes."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from ..stores.summary import FORMATS, TOKEN_BYTES, Summary

FORMAT = FORMATS[-1]


class Step(msgspec.Struct, array_like=True, frozen=True, gc=False):
    index: int
    name: str
    #: ``undone``: it began, and is known to have done nothing.
    state: Literal["started", "undone", "finished"]
    #: ``None`` in a finished step whose result could not be kept.
    result: bytes | None = None
    encrypted: bool = False
    # Version 0.2.0 wrote no more than that, and skips the rest.
    #: Hashes of the function's qualified name, and of the call's arguments. An empty one matches anything.
    function: bytes = b""
    arguments: bytes | None = None
    #: A hash of each name that a finished step gave to ``derive_key``.
    derived: tuple[bytes, ...] = ()


class Record(Summary):
    response: bytes | None = None
    encrypted: bool = False
    # Format 1 ends here.
    #: The name that derived keys come from, where that is not the record's own.
    root: str | None = None
    #: The latest checkpoints, and the name of the page that holds those before them.
    steps: tuple[Step, ...] = ()
    page: str | None = None
    notes: dict[str, Any] | None = None
    #: The class of the exception that ended the last attempt.
    failure: str | None = None
    #: The answer asked for a correction, so another request may follow under this key.
    correctable: bool = False
    #: The name of a short-lived value that goes with the response.
    postscript: str | None = None
    #: Under a previous name: the present one, where the same run has its other record.
    successor: str | None = None
    # Format 2 ends here.
    #: Whether every effect of the run that wrote this was in a step.
    resumable: bool | None = None
    #: The run's own ``ttl``, which starts again when an operator settles the key.
    ttl: float | None = None

    @property
    def is_resumable(self) -> bool:
        return bool(self.steps or self.page) if self.resumable is None else self.resumable

    @property
    def is_format_1(self) -> bool:
        return any(isinstance(proof, bytes) for proof in self.proofs)

    def is_leased(self, time_left: float) -> bool:
        return time_left > self.lapses_at


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


def pack(token: bytes, record: Record) -> bytes:
    return token + FORMAT + _encode(record)


def unpack(value: bytes) -> Record | None:
    """The record in a stored value, or ``None`` if it is damaged or in a format from a later release."""
    if not value.startswith(FORMATS, TOKEN_BYTES):
        return None
    try:
        return _decode(memoryview(value)[TOKEN_BYTES + 1 :])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
