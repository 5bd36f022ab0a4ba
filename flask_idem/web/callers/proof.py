"""What a retry must match to get the first answer.

A proof maps a label to a keyed hash, for each thing that could have shaped that answer. A retry matches if it gives the
same hash for each label. Where the app has said who is calling, the labels are the headers that the view asked for by
name. ``guessing/proof.py`` adds many more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec import field

from ...core.digests import PROOF_MAC, Mac
from ...core.no_repr import NoRepr
from ...runtime.plans import Naming, Plan
from ...stores.summary import StoredProof
from ..request.headers import is_login
from ..request.incoming import Incoming
from ..request.reads import Reads
from ..request.vendors import CHANGING_HEADERS

#: How the WSGI names of headers and of a client's certificate begin.
HEADERS = ("HTTP_", "SSL_CLIENT_")


class Proof(NoRepr):
    plan: Plan
    naming: Naming
    #: The stored name that this proof is for.
    name: str
    environ: dict[str, Any]
    #: The record holds this very dict, so each checkpoint saves what the app has read so far.
    hashes: dict[str, bytes] = field(default_factory=dict)
    #: A label that differed from the first request's, once a match has failed.
    difference: str = ""
    mac: Mac = PROOF_MAC

    def watch(self, incoming: Incoming) -> Reads:
        """The key is won, so what the app looks up from now on is noted here."""
        # With a fingerprint function or none, the app has said what counts, so no header does.
        if self.plan.policy.fingerprint in ("content", "bytes"):
            return incoming.watch_named_headers(self.note)
        return Reads()

    def note(self, name: object) -> None:
        """The app has looked this up. The caller is known, so its credential may change between tries."""
        if isinstance(name, str) and name.startswith("HTTP_") and name != "HTTP_*" and not is_login(name):
            self.add([name])

    def add(self, labels: Iterable[str]) -> None:
        for label in labels:
            if not (label in self.hashes or label in CHANGING_HEADERS or self._may_change(label)):
                value = self._value_of(label)
                self.hashes[label] = b"" if value is None else self.mac(self.name, label, value)

    def _may_change(self, label: str) -> bool:
        return label in self.plan.free_headers

    def _value_of(self, label: str) -> object:
        return self.environ.get(label) if label.startswith(HEADERS) else None

    def matches(self, proofs: tuple[StoredProof, ...]) -> bool:
        return self.hashes in proofs or any(map(self._fits, proofs))

    def _fits(self, proof: StoredProof) -> bool:
        if isinstance(proof, bytes):  # In format 1, the proof of a caller who was not guessed is empty.
            return not proof
        fresh = partial(Proof, self.plan, self.naming, self.name, self.environ)
        return self._accept(proof, lambda mac: fresh(mac=mac).differences_from(proof))

    def differences_from(self, proof: dict[str, bytes]) -> set[str]:
        """The labels in which the two differ, once this one has been given the other's labels."""
        self.add(proof)
        return {label for label, value in self.hashes.items() if proof.get(label) != value}

    def _accept(self, proof: dict[str, bytes], differences_under: Callable[[Mac], set[str]]) -> bool:
        """An older proof was keyed with one of the app's secrets, so each is tried."""
        tries = []
        for mac in self.naming.keyspace.secrets.macs:
            if not (differing := differences_under(mac)):
                self.add(proof)  # If this request takes the run over, what the earlier attempt read goes on counting.
                return True
            tries.append(differing)
        closest = min(tries, key=len)
        self.difference = self.difference or min(closest)
        return False

    def is_same_visitor(self, proofs: tuple[StoredProof, ...]) -> bool:
        """For another request under the same key."""
        return self.matches(proofs)

    def explain(self) -> str:
        what, fix = self._words_for(self.difference)
        return (
            f"This key was used by a request that differed in its {what}, so its response is not repeated. Retry as"
            f" the first request was sent, or look the result up. For the app's owner: @idem.scope says who is"
            f" calling{fix}."
        )

    def _words_for(self, label: str) -> tuple[str, str]:
        """What differed, and a further fix."""
        if not label.startswith(HEADERS):
            return "caller", ""
        header = label.removeprefix("HTTP_").replace("_", "-").title()
        return f"{header} header", ", and ignore_headers lets a header change"
