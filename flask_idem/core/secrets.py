"""An app's secrets, in each form that the core needs."""

from __future__ import annotations

from collections.abc import Sequence

from .digests import PROOF_MAC, mac_under
from .older import OlderSecrets
from .sealing import Keyring


class Secrets:
    """:param encryption_keys: Fernet keys. Raises ``ValueError`` or ``TypeError`` for any other."""

    def __init__(
        self, encryption_keys: Sequence[bytes] = (), secrets: Sequence[bytes] = (), fallbacks: Sequence[bytes] = ()
    ) -> None:
        self.keyring = Keyring([*encryption_keys, *secrets], fallbacks)
        self.older = OlderSecrets(encryption_keys, self.keyring.secrets)
        #: Each that may have made a stored proof. Today's comes first.
        self.macs = [PROOF_MAC, *map(mac_under, self.keyring.secrets)]


NO_SECRETS = Secrets()
