"""A request as the store sees it: its name, its record, its pointer and its proof.

The record's name has the caller in it, and a retry may look like another caller's, as after a login. So the claim also
takes a second name, which leaves the caller out, and puts there a pointer to its record. Whoever meets that pointer
does not run, unless both callers are known to differ, as two logged-in users are.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from msgspec import field
from werkzeug.exceptions import HTTPException

from ..core.claim import Claim
from ..core.digests import PROOF_MAC, Mac
from ..core.flows import run_flow
from ..core.no_repr import NoRepr
from ..core.outages import summarise
from ..core.pointers import Pointer
from ..core.record import Record
from ..core.verdicts import Verdict
from ..runtime.admission import BUSY, Admission, NoVerdict, waiting
from ..runtime.plans import Naming
from ..runtime.reporter import Reporter
from ..stores.database_writes import DatabaseWrites
from .callers.caller import Caller
from .callers.proof import Proof
from .request.headers import credentials_in, steady_credentials_in
from .request.incoming import Incoming
from .request.key import wait_for
from .route import GatedRoute

_MAX_CORRECTIONS = 99
_MAX_STORED_PATH = 1024


class Claimant(NoRepr):
    route: GatedRoute
    incoming: Incoming
    writes: DatabaseWrites
    reporter: Reporter
    #: It only looks up an earlier request's record.
    takes_nothing: bool = False
    #: The caller and the proof behind each claim that it has made. Under ``previous=`` there are two claims.
    callers: dict[Claim, tuple[Caller, Proof]] = field(default_factory=dict)
    #: How often a form has been corrected under its key.
    _correction: int = 0

    def try_for_key(self) -> tuple[Verdict, Claim] | None:
        """``None`` where the store is down, and the app has chosen ``fail_open``."""
        plan = self.route.plan
        self.reporter.key = self.incoming.key
        self.incoming.take_fingerprint(plan.policy)
        while True:
            admission = Admission(plan, self.reporter, self._make_claim(plan.naming), self._make_claim)
            seconds = admission.seconds_to_wait(wait_for(plan.policy, self.incoming.key_source))
            if (outcome := admission.ask(seconds > 0)) is BUSY:
                outcome = run_flow(waiting(admission.ask, seconds, time.sleep))
            if isinstance(outcome, NoVerdict):
                return None
            verdict, claim = outcome
            if verdict == "absent" and plan.naming.scope is not None:
                claim.look_elsewhere()
            if verdict in ("elsewhere", "absent") and self._was_logged_in_by(claim):
                return "done", claim
            if verdict != "reused" or not self._prepare_another_try(claim.found):
                return outcome

    def _make_claim(self, naming: Naming) -> Claim:
        """A claim, not yet won. With ``previous=``, this is called a second time, for the old settings."""
        plan = self.route.plan
        incoming = self.incoming
        keyspace = naming.keyspace
        caller = self.route.recogniser.identify(incoming, naming)
        parts = incoming.parts_of_name(naming)
        correction = (self._correction,) if self._correction else ()
        name = keyspace.name(caller.identity, *parts, *correction)
        proof = caller.start_proof(plan, naming, name, incoming)

        path = incoming.path if incoming.path.isascii() and incoming.path.isprintable() else quote(incoming.path)
        fingerprint = incoming.fingerprint
        method = incoming.request.method
        record = Record(incoming.key, method, path[:_MAX_STORED_PATH], fingerprint, (proof.hashes,), time.time())
        if not (plan.guesses_caller or self.route.placement.is_outermost):
            # Only the gate's look-up compares this, for a retry that a decorator has refused.
            record.sender = self._sender(PROOF_MAC, steady_credentials_in)
        # Such a key has no body to guess behind it, and earns no response.
        record.is_key_public = plan.policy.fingerprint is False and plan.policy.on_duplicate != "replay"

        pointers = []
        if "caller" in naming.scope_by:
            verifier = "" if naming.scope is not None and self._has_just_begun_a_session() else caller.verifier
            record.pointer = keyspace.side_name("twin", *parts, fingerprint)  # "twin" is part of the stored format.
            pointers.append(Pointer(keyspace.store, record.pointer, is_of_request=True, verifier=verifier))

        store = self.writes.store_for(keyspace.store) if plan.policy.transaction else keyspace.store
        claim = Claim(
            keyspace,
            store,
            name,
            record,
            proof.matches,
            pointers,
            plan.terms,
            self.reporter,
            self.writes,
            self.takes_nothing,
        )
        self.callers[claim] = caller, proof
        return claim

    def _has_just_begun_a_session(self) -> bool:
        """A hook may have made up a guest, whom the scope function now names. The retry would get another."""
        session = self.incoming.session
        return bool(session.live.modified and not session.entries and session.steady_now())

    def _sender(self, mac: Mac, read: Callable[[dict[str, Any]], object]) -> bytes:
        return mac(self.incoming.fingerprint, self.incoming.key, read(self.incoming.environ))

    def has_credentials_of(self, claim: Claim) -> bool:
        """Whether the record that the claim has found was sent with this request's credentials, or earned them."""
        sender = claim.found.sender if claim.found else None
        in_format_3 = [self._sender(mac, credentials_in) for mac in claim.keyspace.secrets.macs]
        return sender == claim.record.sender or sender in in_format_3 or self._was_logged_in_by(claim)

    def _prepare_another_try(self, found: Record | None) -> bool:
        """The key has another request's record. Returns whether this request may still be a rightful one."""
        assert found is not None
        incoming = self.incoming
        if found.correctable and incoming.key_source.kind == "form" and self._correction < _MAX_CORRECTIONS:
            self._correction += 1  # That form was sent back with its errors, so this one goes under the next name.
        elif not (found.is_format_1 and incoming.adopt_format_1_fingerprint(self.route.plan.policy, found.fingerprint)):
            return False
        self.callers.clear()
        return True

    def later_caller(self, claim: Claim, new_cookies: dict[str, str]) -> tuple[str, Caller] | None:
        """The name and the caller of a retry that brings these cookies, and the session as it is now."""
        first, proof = self.callers[claim]
        try:
            caller = self.route.recogniser.identify(self.incoming, proof.naming, new_cookies)
        except HTTPException:  # The scope function would refuse that retry.
            return None
        except Exception as error:
            self.reporter.warn(f"will not replay to a retry that brings the new cookies: {summarise(error)}")
            return None
        if caller.identity == first.identity:
            return claim.name, caller
        return claim.keyspace.name(caller.identity, *self.incoming.parts_of_name(proof.naming)), caller

    def unscoped_caller(self, claim: Claim, of: str, new_cookies: dict[str, str] | None) -> tuple[str, Caller] | None:
        """The caller as if there were no scope function, and a name for it among the later proofs of the record ``of``.

        A guest's login may earn it a scope. That can't be known ahead, since the scope function may need the app's
        hooks. So the login's record and its retry both go by this caller instead.
        """
        naming = self.callers[claim][1].naming
        if naming.scope is None or not self.incoming.is_unforgeable(self.route.plan.policy):
            return None
        try:
            caller = self.route.recogniser.guess(self.incoming, naming, new_cookies)
        except Exception:  # The retry is then refused.
            return None
        return claim.keyspace.name("earned", caller.identity, of), caller

    def _was_logged_in_by(self, claim: Claim) -> bool:
        """Whether the record that was found is a guest's, and its response made that guest this caller."""
        found = claim.found
        if found is None or found.state != "done" or not found.later_proofs:
            return False
        if (unscoped := self.unscoped_caller(claim, claim.found_name, None)) is None:
            return False
        name, caller = unscoped
        proof = caller.start_proof(self.route.plan, self.callers[claim][1].naming, name, self.incoming)
        return proof.matches(found.later_proofs.get(name, ()))
