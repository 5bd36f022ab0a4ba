"""What a retry must match to get the first answer: a keyed hash of each thing that could have shaped it."""

from __future__ import annotations

import json
from collections.abc import Iterable

from msgspec import Struct

from ..core.keyspace import Keyspace
from ..options import Policy
from ..stores.summary import Proof
from .callers import evidence
from .callers.guessing import BROWSER, Caller, CallerFinder
from .reads import CHANGING_HEADERS, COOKIE, HEADER_NAMES, VARIABLE

_ENTRY = "session:"
_PARTS = {
    "session": "session",
    "cookies": "cookies",
    "cookie": "cookies",
    "address": "network address",
    "claims": "login's claims",
    HEADER_NAMES: "set of headers",
}


class Proofs(Struct, eq=False):
    """One caller's credentials under one name."""

    keyspace: Keyspace
    name: str
    #: Without one, nobody matches.
    caller: Caller | None
    finder: CallerFinder
    policy: Policy
    #: The caller as the response leaves it, who may have the replay too. A server-side session changes even for one
    #: who never got the new cookies.
    after: tuple[Caller, ...] = ()
    #: Under a previous name: the caller's present one. A new scope function may tell apart those whom the old did not.
    successor: str | None = None
    #: What differed from the first request, once a match has failed.
    difference: str | None = None
    #: The caller's own proof. It grows as the app reads, and takes in what an earlier attempt read.
    own: dict[str, bytes] | None = None

    def proofs(self) -> tuple[Proof, ...]:
        caller, after, own, reads = self.caller, self.after, self.own, self.finder.reads
        if caller is None:
            return ()
        if own is None:
            own = self.own = self._with(caller, {}, self._shown(caller))
        if reads.outside or reads.inside or caller.user:
            own = self.own = self._with(caller, own, self._read(caller))
        if not after:
            return (own,)
        read = own.keys() - self._shown(caller)
        return own, *(self._with(each, {}, [*self._shown(each), *self._read(each), *read]) for each in after)

    def match(self, proofs: tuple[Proof, ...]) -> bool:
        caller = self.caller
        if caller is None or self.own in proofs:
            return caller is not None
        return any(
            proof == self._format_1(caller) if isinstance(proof, bytes) else self._fits(caller, proof)
            for proof in proofs
        )

    def match_browser(self, proofs: tuple[Proof, ...]) -> bool:
        """For another request under the same key. Guests may share a key, as from a cached page, and have no cookie."""
        mine = (self.own or {}).get(BROWSER)
        is_guest = self.caller is not None and self.caller.headers is not None and self.caller.user is None
        same = [proof for proof in proofs if isinstance(proof, dict) and mine and proof.get(BROWSER) == mine]
        return self.match(proofs) and (bool(same) or not is_guest)

    def explain(self) -> str:
        label = self.difference or ""
        if label.startswith(("HTTP_", "SSL_")):
            what = f"{label.removeprefix('HTTP_').replace('_', '-').title()} header"
            fix = "@idem.scope says who is calling, and ignore_headers lets a header change"
        elif label.startswith(VARIABLE):
            what = f"WSGI variable {label.removeprefix(VARIABLE)!r}"
            fix = "@idem.scope says who is calling, and flask.g can hold a value that changes"
        else:
            what, fix = _PARTS.get(label.partition(":")[0], "caller"), "@idem.scope says who is calling"
        return (
            f"This key was used by a request that differed in its {what}, so its response is not repeated. Retry as"
            f" the first request was sent, or use a new key for a new request. For the app's owner: {fix}."
        )

    def _fits(self, caller: Caller, proof: dict[str, bytes]) -> bool:
        # What the first request showed must be the same, and this one must show nothing more.
        labels = [*(label for label in proof if label != "successor" or self.successor), *self._shown(caller)]
        mine = self._with(caller, {}, labels)
        differing = {
            label for label, mac in mine.items() if proof.get(label, mac if label == "successor" else None) != mac
        }
        differing.discard(BROWSER)
        if caller.user is not None and evidence.has_credential(differing):
            differing -= self.finder.tokens_of(caller.user)
        if differing:
            self.difference = self.difference or min(differing)
        else:
            self.own = {**mine, **(self.own or {})}
        return not differing

    def _with(self, caller: Caller, proof: dict[str, bytes], labels: Iterable[str]) -> dict[str, bytes]:
        proof, ignored = proof.copy(), self.policy.ignore_headers
        for label in labels:
            if (
                label not in proof
                and label not in caller.free
                and label not in ignored
                and label not in CHANGING_HEADERS
            ):
                proof[label] = self._mac_of(caller, label)
        return proof

    def _shown(self, caller: Caller) -> list[str]:
        """What counts whether or not the app reads it."""
        labels = ["successor"] if self.successor else []
        if caller.headers is not None:
            labels += [*caller.headers, *caller.facts]
        if caller.session and caller.user is None:
            labels.append("session")
        elif caller.session:
            labels += [_ENTRY + name for name in evidence.TENANT_NAMES if name in caller.session]
        return labels

    def _read(self, caller: Caller) -> list[str]:
        reads = self.finder.reads
        if caller.headers is None:
            counts = self.policy.fingerprint in ("content", "bytes")
            return [name for name in reads.headers_inside() if counts and not evidence.is_login(name)]
        read = reads.outside | reads.inside
        labels = reads.headers_in(read) + reads.variables_in(read)
        if caller.user:  # Anyone else's session and cookies count whole.
            labels += [_ENTRY + name for name in self.finder.session.entries_read()]
            cookies = (label for label in read if type(label) is str and label.startswith(COOKIE))
            labels += [label for label in cookies if self.finder.cookie_counts(label.removeprefix(COOKIE))]
        return labels

    def _mac_of(self, caller: Caller, label: str) -> bytes:
        value: object
        reads = self.finder.reads
        if label.startswith(("HTTP_", "SSL_")):
            value = (caller.headers or {}).get(label) or reads.environ.get(label)
        elif label.startswith(_ENTRY):
            value = caller.session.get(label.removeprefix(_ENTRY))
        elif label.startswith(COOKIE):
            name = label.removeprefix(COOKIE)
            value = caller.new_cookies.get(name, reads.cookies.get(name)) or None
        elif label.startswith(VARIABLE):
            value = reads.variable(label.removeprefix(VARIABLE))
        elif label == HEADER_NAMES:
            free = {*caller.free, *self.policy.ignore_headers}
            value = [name for name in reads.header_names() if name not in free]
        elif label == "session":
            value = sorted(caller.session.items())
        else:
            value = self.successor if label == "successor" else caller.facts.get(label)
        return b"" if value is None else self.keyspace.mac(self.name, label, value)

    def _format_1(self, caller: Caller) -> bytes:
        if caller.headers is None:
            return b""
        headers = sorted(header for header in caller.headers.items() if evidence.counts_in_format_1(header[0]))
        entries = ", ".join(f"{json.dumps(name)}: {text}" for name, text in sorted(caller.session.items()))
        last = caller.facts.get("claims", "") if caller.user else caller.facts.get("cookies", [])
        found = headers, entries and f"{{{entries}}}", last
        return self.keyspace.format_1_mac(self.name, found) if caller.user or any(found) else b""
