from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from datetime import datetime, timezone

from .base import Entry, Finding, Store

# One lock for all stores, held over a fork so that no child inherits it locked.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class MemoryStore(Store):
    """Keys in this process alone, for tests: ``Idempotency(app, store=MemoryStore())``. It follows freezegun."""

    expires_records = False

    def __init__(self) -> None:
        self._values: dict[str, tuple[bytes, float]] = {}

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        with _lock:
            if entry := self.read(name):
                return entry.value
            self._values[name] = value, _now() + ttl
        return None

    def read(self, name: str) -> Entry | None:
        value, expires = self._values.get(name, (b"", 0.0))
        time_left = expires - _now()
        return Entry(value, time_left) if time_left > 0 else None

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        with _lock:
            if owned := self._is_owned(name, token):
                self._values[name] = value, _now() + ttl
        return owned

    def delete(self, name: str, token: bytes) -> bool:
        with _lock:
            if owned := self._is_owned(name, token):
                del self._values[name]
        return owned

    def scan(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        for name in list(self._values):
            if name.startswith(prefix) and (entry := self.read(name)):
                yield name, entry

    def purge(self, limit: int) -> int:
        with _lock:
            now = _now()
            expired = [name for name, (_, expires) in self._values.items() if expires <= now][:limit]
            for name in expired:
                del self._values[name]
        return len(expired)

    def check(self) -> list[Finding]:
        return [
            Finding(
                "The memory store serves one process and forgets its keys when that ends: a retry that reaches another"
                " worker runs again. Set IDEM_STORE to a server, or to sqlite:///idem.sqlite3 for one host."
            )
        ]

    def _is_owned(self, name: str, token: bytes) -> bool:
        entry = self.read(name)
        return entry is not None and entry.value.startswith(token)


def _now() -> float:
    # Not time.time(), which freezegun leaves running in the keeper's thread.
    return datetime.now(timezone.utc).timestamp()
