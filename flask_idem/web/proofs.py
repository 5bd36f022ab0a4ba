"""What a retry must match to get the first answer.

A proof maps a label to a keyed hash, for each thing that could have shaped that answer: what the caller showed of
itself, and what the app looked up. A retry matches if it gives the same hash for each label, and shows nothing more.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..plans import Naming, Plan
from ..stores.summary import Proof as StoredProof
from .caller import Caller
from .callers import evidence, older
from .callers.guessing import BROWSER
from .callers.vendors import CHANGING_HEADERS
from .reads import ALL, ALL_HEADERS, COOKIE, ENTRY
from .request.addresses import client_address

VISITOR = "visitor"

_HEADERS = ("HTTP_", "SSL_CLIENT_")
_VARIABLE = "environ:"
_WHOLE = {"HTTP_COOKIE": "cookies", COOKIE + ALL: "cookies", ENTRY + ALL: "session"}
_WORDS = {
    "session": "session",
    "cookies": "cookies",
    "cookie": "cookies",
    "address": "network address",
    "claims": "login's claims",
    "headers": "set of headers",
}


class Proof:
    #: What differed from the first request, once a match has failed.
    difference = ""

    def __init__(self, plan: Plan, naming: Naming, name: str, caller: Caller, environ: dict[str, Any]) -> None:
        self.plan = plan
        self.naming = naming
        self.name = name
        self.caller = caller
        self.environ = environ
        self._free = (*plan.policy.ignore_headers, *plan.key_variables, *caller.free)
        #: The record holds this very dict, so each checkpoint saves what the app has read so far.
        self.hashes: dict[str, bytes] = {}
        if caller.shown:
            self.add(caller.shown)

    def add(self, labels: Iterable[str]) -> None:
        for label in labels:
            if label not in self.hashes and label not in self._free and label not in CHANGING_HEADERS:
                value = (self.caller.shown or {}).get(label) or self._value_of(label)
                self.hashes[label] = b"" if value is None else self.naming.keyspace.mac(self.name, label, value)

    def note(self, name: object) -> None:
        """The app has looked this up."""
        if not isinstance(name, str) or name in self.hashes:
            return
        if self.caller.shown is None:  # The caller is known, so its credential may change.
            if name.startswith("HTTP_") and name != ALL_HEADERS and not evidence.is_login(name):
                self.add([name])
        elif name == ALL_HEADERS:
            self.add(["headers", *self._header_names()])
            self.note("HTTP_COOKIE")
        elif name.startswith((COOKIE, ENTRY)) or name == "HTTP_COOKIE":
            if self.caller.user:  # All of a guest's count already.
                self.add([_WHOLE.get(name, name)])
        elif name.startswith(_HEADERS):
            self.add([name])
        elif evidence.may_name_caller(name) and evidence.id_in(self.environ.get(name)) is not None:
            self.add([_VARIABLE + name])

    def _value_of(self, label: str) -> object:
        if label.startswith(_HEADERS):
            return self.environ.get(label)
        if label.startswith(_VARIABLE):
            return evidence.id_in(self.environ.get(label.removeprefix(_VARIABLE)))
        if label == VISITOR:
            return client_address(self.environ), self.environ.get("HTTP_USER_AGENT")
        return self._header_names() if label == "headers" else self.caller.readable.get(label)

    def _header_names(self) -> list[str]:
        return sorted(
            name for name in self.environ.keys() - CHANGING_HEADERS - {*self._free} if name.startswith("HTTP_")
        )

    def of(self, name: str, caller: Caller) -> Proof:
        """The same request from another caller, or from this one as the response has left it."""
        return Proof(self.plan, self.naming, name, caller, self.environ)

    def matches(self, proofs: tuple[StoredProof, ...]) -> bool:
        if self.hashes in proofs:
            return True
        callers = self.caller, older.as_seen_before(self.caller, self.environ)
        return any(self._fits(proof, caller) for caller in callers for proof in proofs)

    def _fits(self, proof: StoredProof, caller: Caller) -> bool:
        if isinstance(proof, bytes):
            return proof == older.format_1_proof(caller, self.name, self.naming.keyspace.secret)
        mine = self.of(self.name, caller)
        mine.add(proof)
        differing = {label for label, value in mine.hashes.items() if proof.get(label) != value} - {BROWSER}
        if any(map(evidence.is_credential, differing)):
            differing -= caller.find_tokens()
        if differing:
            self.difference = self.difference or min(differing)
        else:  # If this request takes the run over, what the earlier attempt read goes on counting.
            self.add(proof)
        return not differing

    def is_same_visitor(self, proofs: tuple[StoredProof, ...]) -> bool:
        """For another request under the same key. Guests may share a key, as from a cached page, and have no cookie."""
        browsers = [proof.get(BROWSER) for proof in proofs if isinstance(proof, dict)]
        is_guest = self.caller.shown is not None and self.caller.user is None
        return (not is_guest or self.hashes.get(BROWSER, b"none") in browsers) and self.matches(proofs)

    def explain(self) -> str:
        label = self.difference
        what = _WORDS.get(label.partition(":")[0], "caller")
        fix = "@idem.scope says who is calling"
        if label.startswith(_HEADERS):
            what = f"{label.removeprefix('HTTP_').replace('_', '-').title()} header"
            fix += ", and ignore_headers lets a header change"
        elif label.startswith(_VARIABLE):
            what = f"WSGI variable {label.removeprefix(_VARIABLE)!r}"
            fix += ", and flask.g can hold a value that changes"
        return (
            f"This key was used by a request that differed in its {what}, so its response is not repeated. Retry as"
            f" the first request was sent, or look the result up. For the app's owner: {fix}."
        )
