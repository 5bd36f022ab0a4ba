"""One store, with the prefix and the secrets that turn a request into names, hashes and stored bytes."""

from __future__ import annotations

from base64 import urlsafe_b64encode
from functools import cached_property
from hashlib import blake2b, sha256
from uuid import UUID

from msgspec.structs import replace

from ..stores.base import Store
from .agenda import STUCK_OFFSET, Agenda
from .digests import digest, frame
from .outages import Outages
from .record import Step
from .sealing import Cipher
from .sweeper import Sweeper


class Keyspace:
    def __init__(self, store: Store, prefix: str = "idem", secret: bytes = b"", cipher: Cipher | None = None) -> None:
        self.store = store
        self.prefix = f"{prefix}:"
        self.secret = secret
        self.due = Agenda(store, f"{self.prefix}d:")
        self.stuck = Agenda(store, f"{self.prefix}s:", STUCK_OFFSET)
        #: For responses and results, if the app has encryption keys.
        self.cipher = cipher
        self.sweeper = Sweeper(store)
        self.outages = Outages()
        self._mac = blake2b(key=sha256(secret).digest(), digest_size=16)

    def name(self, *parts: object) -> str:
        # No secret goes into a name. Changing the secret would rename live keys, and their retries would run.
        return self.prefix + digest(*parts).hex()

    def side_name(self, *parts: object) -> str:
        """For a value that stands beside a record. It is as long as a record's name, and never listed as a key."""
        return f"{self.prefix}a:{digest(*parts).hex()[:62]}"

    def mac(self, *parts: object) -> bytes:
        mac = self._mac.copy()
        mac.update(frame(parts))
        return mac.digest()

    def seal(self, data: bytes, *binding: object) -> bytes:
        """Encrypted, if the app has keys."""
        return data if self.cipher is None else self.cipher.seal(data, *binding)

    def finish_step(self, step: Step, result: bytes, root: str) -> Step:
        """The step's checkpoint once it has this result, which is encrypted if the app has keys."""
        sealed = self.seal(result, root, step.index)
        return replace(step, state="finished", result=sealed, encrypted=self.cipher is not None)

    def unseal(self, data: bytes | None, encrypted: bool, *binding: object) -> bytes | None:
        if data is None or not encrypted:
            return data
        return self.cipher.unseal(data, *binding) if self.cipher else None

    @cached_property
    def cookie_cipher(self) -> Cipher:
        """Cookies are always encrypted, so their key comes from the app's secret."""
        return Cipher([urlsafe_b64encode(digest("cookies", self.secret))])


def derive_key(root: str, label: object) -> str:
    return str(UUID(bytes=digest("derived", root, label)[:16], version=4))
