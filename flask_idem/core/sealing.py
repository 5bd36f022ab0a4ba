"""Sealing: AES-256-GCM, under a key of its own for each hour.

HKDF makes that key of the app's secret and the hour, which is stored ahead of the nonce. So a key seals only one hour's
writes, which keeps its random nonces far from their limit of 2**32. The stored name is part of the associated data, so
a sealed value opens only under its own name.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import lru_cache, partial

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .digests import frame

_KEY_BYTES = 32
_HOUR_BYTES = 4
_NONCE_BYTES = 12
_CACHED_HOURS = 256
# The app's secret also signs its sessions. This label keeps our keys apart from every other use of it.
_PURPOSE = b"flask-idem sealed records 1"


class Keyring:
    """The first of ``secrets`` seals. All of them open, and so do the ``fallbacks``."""

    def __init__(self, secrets: Sequence[bytes] = (), fallbacks: Sequence[bytes] = ()) -> None:
        self.can_seal = bool(secrets)
        self.secrets = list(dict.fromkeys([*secrets, *fallbacks]))
        # Setting a cipher up costs more than sealing a small value with it.
        self._ciphers_by_hour = [lru_cache(_CACHED_HOURS)(partial(_cipher, secret)) for secret in self.secrets]

    def seal(self, name: str, data: bytes, context: bytes) -> tuple[bytes, bytes, bytes]:
        """The hour, the nonce and the ciphertext, to be stored in that order. They open only with this ``context``."""
        hour = int(time.time() // 3600).to_bytes(_HOUR_BYTES, "big", signed=True)
        nonce = os.urandom(_NONCE_BYTES)
        return hour, nonce, self._ciphers_by_hour[0](hour).encrypt(nonce, data, frame((name, context)))

    def open(self, name: str, value: bytes, start: int, context: bytes) -> bytes | None:
        """What is sealed in the value from ``start`` on. ``None`` if no key opens it."""
        start_of_nonce = start + _HOUR_BYTES
        end_of_nonce = start_of_nonce + _NONCE_BYTES
        hour = value[start:start_of_nonce]
        nonce = value[start_of_nonce:end_of_nonce]
        ciphertext = value[end_of_nonce:]
        for cipher_for in self._ciphers_by_hour if ciphertext else ():
            try:
                return cipher_for(hour).decrypt(nonce, ciphertext, frame((name, context)))
            except InvalidTag:
                continue
        return None


def _cipher(secret: bytes, hour: bytes) -> AESGCM:
    return AESGCM(HKDF(SHA256(), _KEY_BYTES, salt=None, info=_PURPOSE + hour).derive(secret))
