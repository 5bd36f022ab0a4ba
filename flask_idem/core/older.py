"""What only the records of versions 0.1.0 and 0.2.0 need. The part that knows HTTP is ``web/callers/older.py``."""

from __future__ import annotations

from .record import Record, unpack


def is_older_copy(value: bytes, own: Record) -> bool:
    """Version 0.2.0 wrote a second record where we write a pointer. A later attempt may replace that copy."""
    copy = unpack(value)
    if copy is None or (copy.created, copy.fingerprint) != (own.created, own.fingerprint):
        return False
    return copy.state != "done" and copy.attempt < own.attempt
