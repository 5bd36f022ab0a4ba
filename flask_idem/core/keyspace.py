"""One store, with the prefix and the secrets that turn a request into names, hashes and stored bytes."""

from __future__ import annotations

from functools import partial
from uuid import UUID

from ..stores.base import Store
from . import packing
from .agenda import STUCK_OFFSET, Agenda
from .digests import digest
from .outages import Outages
from .secrets import NO_SECRETS, Secrets
from .sweeper import Sweeper


class Keyspace:
    def __init__(self, store: Store, prefix: str = "idem", secrets: Secrets = NO_SECRETS) -> None:
        self.store = store
        self.prefix = f"{prefix}:"
        self.secrets = secrets
        self.due = Agenda(store, f"{self.prefix}d:")
        self.stuck = Agenda(store, f"{self.prefix}s:", STUCK_OFFSET)
        self.sweeper = Sweeper(store)
        self.outages = Outages()
        keyring = secrets.keyring
        #: ``pack(name, token, record)`` and ``unpack(name, value)``, and the same for the data beside a record.
        self.pack = partial(packing.pack, keyring)
        self.unpack = partial(packing.unpack, keyring)
        self.seal_data = partial(packing.seal_data, keyring)
        self.open_data = partial(packing.open_data, keyring)

    def name(self, *parts: object) -> str:
        # No secret goes into a name. Changing the secret would rename live keys, and their retries would run.
        return self.prefix + digest(*parts).hex()

    def side_name(self, *parts: object) -> str:
        """For a value that stands beside a record. It is as long as a record's name, and never listed as a key."""
        return f"{self.prefix}a:{digest(*parts).hex()[:62]}"


def derive_key(root: str, label: object) -> str:
    return str(UUID(bytes=digest("derived", root, label)[:16], version=4))
