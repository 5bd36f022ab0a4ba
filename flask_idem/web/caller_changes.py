"""A response may change who its caller is, as by logging it in. Its retry may or may not bring the new cookies.

Either way it must not run again, so the request's pointer stops making an exception for other verified callers. It
should also get the replay, so the caller's new name gets a pointer, and the record a proof for that caller.
"""

from __future__ import annotations

from flask import Response
from msgspec import field
from werkzeug.http import parse_cookie

from ..core.claim import Claim
from ..core.no_repr import NoRepr
from ..core.pointers import Pointer
from ..stores.base import Store
from .browser.field import is_from_field
from .callers.caller import Caller
from .claimant import Claimant
from .request.session import steady_entries
from .request.vendors import is_changing_cookie
from .response.cookies import changes_in, cookies_to_keep


class CallerChange(NoRepr):
    """Only a run whose response sets a cookie or changes the session has one."""

    claimant: Claimant
    claim: Claim
    #: The response's cookies, which a prompt replay repeats, and the context with which they are sealed.
    cookies: tuple[bytes, bytes] | None = None
    #: The names under which a retry may come, by store and name, and its callers there.
    _pointers: dict[tuple[Store, str], Pointer] = field(default_factory=dict)
    _callers: list[tuple[str, Caller]] = field(default_factory=list)

    def follow_response(self, response: Response) -> None:
        route = self.claimant.route
        incoming = self.claimant.incoming
        caller, proof = self.claimant.callers[self.claim]
        cookies = changes_in(response, incoming.environ)
        # A permanent session gets a new signature with each response, so we go by its entries.
        if incoming.session.in_cookie:
            cookies.pop(route.app.session_interface.get_cookie_name(route.app), None)
        if cookies or incoming.session.live.modified or caller.may_change_unseen:
            self.follow_caller(cookies)
            policy = route.plan.policy
            if (
                incoming.is_unforgeable(policy)
                and "caller" in proof.naming.scope_by
                and policy.on_duplicate == "replay"
                and not self._may_be_any_guest()
            ):
                self.cookies = cookies_to_keep(response, self.claim, incoming.environ)

    def _may_be_any_guest(self) -> bool:
        """Guests who got one cached page share its field's key, and only a session cookie tells them apart.

        Checking the first request is enough, since sealed cookies open only for a retry that brings the same cookies.
        """
        app = self.claimant.route.app
        incoming = self.claimant.incoming
        if not is_from_field(incoming.key):
            return False
        return not parse_cookie(incoming.environ).get(app.session_interface.get_cookie_name(app))

    def follow_caller(self, cookies: dict[str, str]) -> None:
        """Find where the caller's retry will come, once it has the session as it is now, and these cookies."""
        session = self.claimant.incoming.session
        if session.steady_now() != steady_entries(session.texts) or not all(map(is_changing_cookie, cookies)):
            self._pointers.update({(each.store, each.name): each for each in self.claim.pointers if each.is_of_request})
        for claim in self.claimant.callers:
            if (later := self.claimant.later_caller(claim, cookies)) is None:
                continue
            name, caller = later
            store = claim.keyspace.store
            if name != claim.name:
                self._pointers.setdefault((store, name), Pointer(store, name, is_foreign=claim is not self.claim))
            # Whoever has logged out could be anyone.
            if claim is self.claim and (name == claim.name or not caller.may_be_anyone):
                self._callers.append(later)
        first, _ = self.claimant.callers[self.claim]
        if first.may_be_anyone and (unscoped := self.claimant.unscoped_caller(self.claim, self.claim.name, cookies)):
            self._callers.append(unscoped)

    def place_pointers(self, *, before_commit: bool = False) -> None:
        for pointer in self._pointers.values():
            if pointer.value or not before_commit:  # On SQLite a new pointer would wait for our own transaction.
                self.claim.insist_on(pointer)

    def add_proofs(self) -> None:
        """Put into the record what each later caller must match. The app has read all that it will by now."""
        record = self.claim.record
        _, first = self.claimant.callers[self.claim]
        for name, caller in self._callers:
            if (proof := caller.later_proof(first, name)) is None:
                continue
            if name != self.claim.name:
                proofs = record.later_proofs = dict(record.later_proofs or {})
                proofs[name] = (*proofs.get(name, ()), proof)
            elif proof not in record.proofs:
                record.proofs += (proof,)
