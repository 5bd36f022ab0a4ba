"""Records and the values beside them as stored bytes. They are sealed if the app has a secret.

A sealed record begins with a label in clear, which has only what the stores and the gauges go by. The label is
authenticated along with the record, and is read only where no key opens that.
"""

from __future__ import annotations

from msgspec.structs import astuple

from ..stores.summary import (
    PLAIN_FORMAT,
    PLAIN_FORMATS,
    SEALED_FORMAT,
    TOKEN_BYTES,
    Label,
    Summary,
    end_of_label,
    label_of,
    pack_label,
    reader_of,
)
from .record import Progress, Record, encode
from .sealing import Keyring

#: A shorter key may be a counter or an order number, which two strangers can share.
UNGUESSABLE_LENGTH = 20
#: How much of a longer key stays readable.
SHOWN_LENGTH = 8

# MessagePack never uses this byte, so no plain page begins with it.
_SEALED_DATA = b"\xc1"

_decode = reader_of(Record)


class LockedRecord(Record):
    """Stands for a sealed record that none of the app's secrets opens. It has only what the label says."""


class LockedError(Exception):
    """None of the app's secrets opens a value beside a record."""


def pack(keyring: Keyring, name: str, token: bytes, record: Record) -> bytes:
    if isinstance(record, LockedRecord):
        raise TypeError("A record that no key opens must never be written over.")
    if not keyring.can_seal:
        return token + PLAIN_FORMAT + encode(record)
    # With the whole key, a reader could test guesses at the request against its pointer's name, and then send it.
    key = record.key if len(record.key) < UNGUESSABLE_LENGTH or record.is_key_public else record.key[:SHOWN_LENGTH]
    label = pack_label(
        Label(
            key,
            record.method,
            record.path,
            b"",
            (),
            record.created,
            record.state,
            record.attempt,
            record.lapses_at,
            record.status,
            record.is_workflow,
        )
    )
    return b"".join((token, label, *keyring.seal(name, encode(record), label)))


def unpack(keyring: Keyring, name: str, value: bytes) -> Record | None:
    """``None`` for a pointer, damage, or a later format."""
    if not value.startswith(SEALED_FORMAT, TOKEN_BYTES):
        return _decode(memoryview(value)[TOKEN_BYTES + 1 :]) if value.startswith(PLAIN_FORMATS, TOKEN_BYTES) else None
    end = end_of_label(value)
    if (data := keyring.open(name, value, end, value[TOKEN_BYTES:end])) is not None:
        return _decode(data)
    label = label_of(value)
    return None if label is None else as_locked(label, label.is_workflow)


def as_locked(summary: Summary, is_workflow: bool) -> LockedRecord:
    locked = LockedRecord(*astuple(summary)[: len(Summary.__struct_fields__)])
    locked.progress = Progress(0) if is_workflow else None
    return locked


def seal_data(keyring: Keyring, name: str, data: bytes, context: bytes) -> bytes:
    """For a value beside a record."""
    return b"".join((_SEALED_DATA, *keyring.seal(name, data, context))) if keyring.can_seal else data


def is_sealed_data(stored: bytes) -> bool:
    return stored.startswith(_SEALED_DATA)


def open_data(keyring: Keyring, name: str, stored: bytes, context: bytes) -> bytes:
    """Raises ``LockedError``."""
    if not is_sealed_data(stored):
        return stored
    if (data := keyring.open(name, stored, len(_SEALED_DATA), context)) is None:
        raise LockedError
    return data
