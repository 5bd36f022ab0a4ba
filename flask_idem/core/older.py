"""What only the records of earlier versions need. The part that knows HTTP is ``web/callers/guessing/older.py``."""

from __future__ import annotations

from base64 import urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken

from .digests import digest
from .record import Progress, Record


def progress_of(record: Record, max_attempts: int = 1) -> Progress:
    """Version 0.3.0 kept none, and gave every exception to the workflow's caller."""
    return record.progress or Progress(max_attempts, is_seen=record.failure is not None and record.state != "released")


def is_older_copy(copy: Record | None, own: Record) -> bool:
    """Version 0.2.0 wrote a second record where we write a pointer. A later attempt may replace that copy."""
    if copy is None or (copy.created, copy.fingerprint) != (own.created, own.fingerprint):
        return False
    return copy.state != "done" and copy.attempt < own.attempt


class OlderSecrets:
    """Up to format 3, each value was encrypted by itself: a Fernet token of its place's hash, and then its data."""

    def __init__(self, encryption_keys: Sequence[bytes], secrets: Sequence[bytes]) -> None:
        self._for_values = [Fernet(key) for key in encryption_keys]
        self._for_cookies = [Fernet(urlsafe_b64encode(digest("cookies", secret))) for secret in secrets]

    def value(self, data: bytes | None, is_encrypted: bool, *place: object) -> bytes | None:
        """A response, a result or a workflow's arguments. ``None`` if no key opens it."""
        return _decrypt(self._for_values, data, place) if data and is_encrypted else data

    def cookies(self, data: bytes, *place: object) -> bytes | None:
        return _decrypt(self._for_cookies, data, place)


def _decrypt(keys: list[Fernet], token: bytes, place: tuple[object, ...]) -> bytes | None:
    expected = digest(*place)
    for key in keys:
        with suppress(InvalidToken):
            if (plain := key.decrypt(token)).startswith(expected):
                return plain.removeprefix(expected)
    return None
