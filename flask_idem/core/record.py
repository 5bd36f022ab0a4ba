"""What is stored under a key. docs/format.md describes the bytes."""

from __future__ import annotations

import os
from typing import Any, Literal

import msgspec

from ..stores.summary import FORMATS, TOKEN_BYTES, Proof, Summary, reader_of

#: Later releases add fields at the end, which version 0.2.0 skips. So the byte that names the format has stayed.
FORMAT = FORMATS[-1]
#: In the place of that byte, in a value that stands beside a record.
SIDE_VALUE = b"A"


class Step(msgspec.Struct, array_like=True, frozen=True, gc=False):
    index: int
    name: str
    #: ``undone``: it began, and is known to have done nothing.
    state: Literal["started", "undone", "finished"]
    #: ``None`` in a finished step whose result could not be kept.
    result: bytes | None = None
    encrypted: bool = False
    # Format 2 ends here.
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
    #: Only format 2 used these two.
    postscript: str | None = None
    successor: str | None = None
    # Format 2 ends here.
    #: Whether every effect of the run that wrote this was in a step. ``None`` in the older formats.
    resumable: bool | None = None
    #: The run's own ``ttl``, which starts again when an operator settles the key.
    ttl: float | None = None
    #: The name of the request's pointer, which must then live longer too.
    pointer: str | None = None
    #: If the response logged its caller in: the proofs for a retry that comes under that user's name.
    later_proofs: dict[str, tuple[Proof, ...]] | None = None
    #: The name under which the response's cookies stay for a minute.
    cookies: str | None = None
    #: A hash of the request's credentials, where a decorator may check those ahead of a scope function.
    sender: bytes | None = None
    #: A workflow's arguments, and whether they are encrypted.
    arguments: tuple[bytes, bool] | None = None
    #: A resumer has said that this workflow waits for a person.
    is_reported: bool = False
    #: The name of the claim that this workflow belongs to.
    owner: str | None = None

    @property
    def is_resumable(self) -> bool:
        return bool(self.steps or self.page) if self.resumable is None else self.resumable

    @property
    def is_format_1(self) -> bool:
        return any(isinstance(proof, bytes) for proof in self.proofs)

    def is_leased(self, time_left: float) -> bool:
        return time_left > self.lapses_at


encode = msgspec.msgpack.Encoder().encode
unpack = reader_of(Record)


def pack(token: bytes, record: Record) -> bytes:
    return token + FORMAT + encode(record)


def side_value(data: bytes) -> bytes:
    return os.urandom(TOKEN_BYTES) + SIDE_VALUE + data


def data_of(value: bytes) -> bytes:
    return value[TOKEN_BYTES + 1 :]
