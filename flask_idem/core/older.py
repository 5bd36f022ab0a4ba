"""What only the records of earlier versions need. The part that knows HTTP is ``web/callers/guessing/older.py``."""

from __future__ import annotations

from .record import Progress, Record, unpack


def progress_of(record: Record, max_attempts: int = 1) -> Progress:
    """Version 0.3.0 kept none, and gave every exception to the workflow's caller."""
    return record.progress or Progress(max_attempts, is_seen=record.failure is not None and record.state != "released")


def is_older_copy(value: bytes, own: Record) -> bool:
    """Version 0.2.0 wrote a second record where we write a pointer. A later attempt may replace that copy."""
    copy = unpack(value)
    if copy is None or (copy.created, copy.fingerprint) != (own.created, own.fingerprint):
        return False
    return copy.state != "done" and copy.attempt < own.attempt
