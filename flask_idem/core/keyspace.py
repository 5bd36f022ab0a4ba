"""One store, with the prefix and the secrets that turn a request into names, hashes and stored bytes."""

from __future__ import annotations

import hmac
from hashlib import blake2b, sha256
from typing import Protocol
from uuid import UUID

from ..stores.base import Store
from .digests import digest, frame
from .outages import Outages
from .sweeper import Sweeper


class Cipher(Protocol):
    def close(self, data: bytes, binding: bytes) -> bytes: ...

    def open(self, sealed: bytes, binding: bytes) -> bytes | None: ...


class Keyspace:
    def __init__(self, store: Store, prefix: str = "idem", secret: bytes = b"", cipher: Cipher | None = None) -> None:
        self.store = store
        self.prefix = f"{prefix}:"
        self.sweeper = Sweeper(store)
        self.outages = Outages()
        self.encrypts = cipher is not None
        self._secret = secret
        self._mac = blake2b(key=sha256(secret).digest(), digest_size=16)
        self._cipher = cipher

    def name(self, *parts: object) -> str:
        # No secret goes in: changing it would rename live keys, and their retries would run.
        return self.prefix + sha256(frame(parts)).hexdigest()

    def annex_name(self, *parts: object) -> str:
        """For a value that stands beside a record. It is as long as a record's name, and never listed as a key."""
        return f"{self.prefix}a:{digest(*parts).hex()[:62]}"

    def mac(self, *parts: object) -> bytes:
        mac = self._mac.copy()
        mac.update(frame(parts))
        return mac.digest()

    def format_1_mac(self, *parts: object) -> bytes:
        return hmac.digest(self._secret, frame(parts), "sha256")[:16]

    def seal(self, data: bytes | None, *binding: object) -> bytes | None:
        """Encrypted, if there are keys. It opens only with the same ``binding``, so it can't be moved."""
        return data if data is None or self._cipher is None else self._cipher.close(data, digest(*binding))

    def unseal(self, data: bytes | None, encrypted: bool, *binding: object) -> bytes | None:
        if data is None or not encrypted:
            return data
        return self._cipher.open(data, digest(*binding)) if self._cipher else None


def derive_key(root: str, label: object) -> str:
    return str(UUID(bytes=digest("derived", root, label)[:16], version=4))
