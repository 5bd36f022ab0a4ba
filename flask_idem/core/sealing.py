"""Encryption of stored responses, results and cookies."""

from __future__ import annotations

from collections.abc import Iterable

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from .digests import digest


class Cipher:
    """Sealed data opens only with the same ``binding``, so nobody can move it to another key's record."""

    def __init__(self, keys: Iterable[str | bytes]) -> None:
        self._fernet = MultiFernet(map(Fernet, keys))

    def seal(self, data: bytes, *binding: object) -> bytes:
        return self._fernet.encrypt(digest(*binding) + data)

    def unseal(self, sealed: bytes, *binding: object) -> bytes | None:
        try:
            plain = self._fernet.decrypt(sealed)
        except InvalidToken:
            return None
        expected = digest(*binding)
        return plain.removeprefix(expected) if plain.startswith(expected) else None
