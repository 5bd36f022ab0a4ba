"""Sealing: AES-256-GCM, under a key of its own for each stored name.

Each of the app's secrets gives a master key, by HKDF. A name's key is the keyed BLAKE2b of that name under the master
key. So a sealed value opens only under its own name, and a key seals only the few writes of one name, which keeps its
random nonces far from their limit of 2**32.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_BYTES = 32
_NONCE_BYTES = 12
# The app's secret also signs its sessions. This label keeps our keys apart from every other use of it.
_PURPOSE = b"flask-idem sealed records 1"


class Keyring:
    """The first of ``secrets`` seals. All of them open, and so do the ``fallbacks``."""

    def __init__(self, secrets: Sequence[bytes] = (), fallbacks: Sequence[bytes] = ()) -> None:
        self.can_seal = bool(secrets)
        self.secrets = list(dict.fromkeys([*secrets, *fallbacks]))
        self._masters = [blake2b(key=_master_key(secret), digest_size=_KEY_BYTES) for secret in self.secrets]

    def seal(self, name: str, data: bytes, context: bytes) -> tuple[bytes, bytes]:
        """The nonce and the ciphertext, which are stored one after the other. They open only with this ``context``."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce, _cipher(self._masters[0], name).encrypt(nonce, data, context)

    def open(self, name: str, value: bytes, start: int, context: bytes) -> bytes | None:
        """What is sealed in the value from ``start`` on. ``None`` if no key opens it."""
        nonce = value[start : start + _NONCE_BYTES]
        ciphertext = value[start + _NONCE_BYTES :]
        for master in self._masters if ciphertext else ():
            try:
                return _cipher(master, name).decrypt(nonce, ciphertext, context)
            except InvalidTag:
                continue
        return None


def _master_key(secret: bytes) -> bytes:
    return HKDF(SHA256(), _KEY_BYTES, salt=None, info=_PURPOSE).derive(secret)


def _cipher(master: blake2b, name: str) -> AESGCM:
    key = master.copy()
    key.update(name.encode())
    return AESGCM(key.digest())
