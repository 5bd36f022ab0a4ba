"""A guessed caller, and its proof: all that it showed of itself, and all that the app looked up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

from msgspec.structs import replace

from ....core.digests import PROOF_MAC, Mac
from ....runtime.plans import Naming, Plan
from ....stores.summary import StoredProof
from ...request.addresses import client_address
from ...request.headers import is_credential
from ...request.incoming import Incoming
from ...request.reads import Reads
from ...request.session import SentSession, texts_of
from ...request.vendors import CHANGING_HEADERS
from ..caller import Caller
from ..proof import HEADERS, Proof
from . import older
from .logins import User
from .variables import id_in, may_name_caller
from .watching import ALL, ALL_HEADERS, COOKIE, ENTRY

#: A retry need not match this label. It says whether a form that was changed comes from the same visitor.
BROWSER = "browser"

_VISITOR = "visitor"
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


class GuessedCaller(Caller):
    #: What a retry must match even if the app never reads it, by label.
    shown: Mapping[str, object] = {}
    user: User | None = None
    #: A user's cookies and session entries, by label. They count if the app reads them.
    readable: Mapping[str, object] = {}
    #: The labels that may change between tries, such as the header of a verified token.
    free: tuple[str | None, ...] = ()
    #: Finds more such headers, which takes a call to the app's user loader.
    find_tokens: Callable[[], set[str]] = set

    def start_proof(self, plan: Plan, naming: Naming, name: str, incoming: Incoming) -> Proof:
        proof = GuessedProof(plan, naming, name, incoming.environ, caller=self)
        proof.add(self.shown)
        if incoming.read_before:
            for read in incoming.read_before - _rewritten_entries(incoming.session):
                proof.note(read)
        return proof

    def later_proof(self, first: Proof, name: str) -> dict[str, bytes] | None:
        if not isinstance(first, GuessedProof):  # A scope function named the first caller, who has logged out.
            return None
        later = first.begun_for(self, name)
        later.add(first.hashes.keys() - first.caller.shown.keys())
        if not (self.user or later.hashes.keys() & {"session", "cookies"}):
            later.add([_VISITOR])  # A guest whose session was emptied would otherwise look like every other.
        return later.hashes

    @property
    def may_be_anyone(self) -> bool:
        return self.user is None

    @property
    def may_change_unseen(self) -> bool:
        return self.user is not None and self.user.claims_may_change

    @property
    def token_error(self) -> Exception | None:
        return self.user.lapse if self.user else None


def _rewritten_entries(session: SentSession) -> set[str]:
    """A session entry that a hook rewrites, such as a page history, changes with every request by its nature."""
    sent = session.texts
    now = texts_of(session.entries_now()) if sent and session.live.modified else {}
    return {ENTRY + name for name, text in now.items() if sent.get(name, text) != text}


class GuessedProof(Proof, kw_only=True):
    caller: GuessedCaller

    def watch(self, incoming: Incoming) -> Reads:
        assert incoming.reads is not None  # The guesser has watched since the first hook.
        incoming.reads.note = self.note
        return incoming.reads

    def note(self, name: object) -> None:
        if not isinstance(name, str) or name in self.hashes:
            return
        if name == ALL_HEADERS:
            self.add(["headers", *self._header_names()])
            self.note("HTTP_COOKIE")
        elif name.startswith((COOKIE, ENTRY)) or name == "HTTP_COOKIE":
            if self.caller.user:  # All of a guest's cookies and entries count already.
                self.add([_WHOLE.get(name, name)])
        elif name.startswith(HEADERS):
            self.add([name])
        elif may_name_caller(name) and id_in(self.environ.get(name)) is not None:
            self.add([_VARIABLE + name])

    def _may_change(self, label: str) -> bool:
        return label in self.plan.free_headers or label in self.caller.free

    def _value_of(self, label: str) -> object:
        if shown := self.caller.shown.get(label):
            return shown
        if label.startswith(HEADERS):
            return self.environ.get(label)
        if label.startswith(_VARIABLE):
            return id_in(self.environ.get(label.removeprefix(_VARIABLE)))
        if label == _VISITOR:
            return client_address(self.environ), self.environ.get("HTTP_USER_AGENT")
        return self._header_names() if label == "headers" else self.caller.readable.get(label)

    def _header_names(self) -> list[str]:
        names = self.environ.keys() - CHANGING_HEADERS - self.plan.free_headers - set(self.caller.free)
        return sorted(name for name in names if name.startswith("HTTP_"))

    def begun_for(self, caller: GuessedCaller, name: str, mac: Mac = PROOF_MAC) -> GuessedProof:
        """A new proof for the same request, with only what this caller has shown."""
        proof = GuessedProof(self.plan, self.naming, name, self.environ, mac=mac, caller=caller)
        proof.add(caller.shown)
        return proof

    def _fits(self, proof: StoredProof) -> bool:
        caller = self.caller
        if self._fits_as(caller, proof):
            return True
        if caller.user is not None:
            return False
        return self._fits_as(replace(caller, shown=older.as_shown_before(caller.shown, self.environ)), proof)

    def _fits_as(self, caller: GuessedCaller, proof: StoredProof) -> bool:
        if isinstance(proof, bytes):
            facts = caller.shown, caller.readable, caller.free, caller.user is not None
            secrets = [b"", *self.naming.keyspace.secrets.keyring.secrets]
            return any(proof == older.format_1_proof(*facts, self.name, secret) for secret in secrets)

        def differences_under(mac: Mac) -> set[str]:
            differing = self.begun_for(caller, self.name, mac).differences_from(proof) - {BROWSER}
            return differing - find_tokens() if any(map(is_credential, differing)) else differing

        find_tokens = cache(caller.find_tokens)
        return self._accept(proof, differences_under)

    def is_same_visitor(self, proofs: tuple[StoredProof, ...]) -> bool:
        """Guests may share a key, as from a cached page, and have no cookie."""
        browsers = [proof.get(BROWSER) for proof in proofs if isinstance(proof, dict)]
        return (self.caller.user is not None or self.hashes.get(BROWSER, b"none") in browsers) and self.matches(proofs)

    def _words_for(self, label: str) -> tuple[str, str]:
        if label.startswith(_VARIABLE):
            return f"WSGI variable {label.removeprefix(_VARIABLE)!r}", ", and flask.g can hold a value that changes"
        if what := _WORDS.get(label.partition(":")[0]):
            return what, ""
        return super()._words_for(label)
