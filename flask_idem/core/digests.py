"""The one way that parts become a hash: MessagePack, where each part carries its length."""

from __future__ import annotations

from collections.abc import Callable
from hashlib import blake2b, sha256

import msgspec

# The hook is for subclasses of str, such as Markup.
frame = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode


def digest(*parts: object) -> bytes:
    return sha256(frame(parts)).digest()


#: Makes 16 bytes of its arguments.
Mac = Callable[..., bytes]


def mac_under(secret: bytes) -> Mac:
    keyed = blake2b(key=sha256(secret).digest(), digest_size=16)

    def mac(*parts: object) -> bytes:
        state = keyed.copy()
        state.update(frame(parts))
        return state.digest()

    return mac


#: A proof is sealed with its record, so its hashes need no secret, and no change of secret can make them differ. Up to
#: format 3 they were keyed with the app's secret.
PROOF_MAC = mac_under(b"")
