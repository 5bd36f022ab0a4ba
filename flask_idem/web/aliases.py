"""A view may change who its caller is, as by logging it in. A retry may or may not bring the new cookies."""

from __future__ import annotations

from contextlib import suppress

from msgspec import Struct
from werkzeug.exceptions import HTTPException

from ..core.claim import Claim
from ..core.outages import summarise
from ..core.places import Place
from ..core.run import Run
from ..options import Policy
from ..reporter import Reporter
from ..stores.base import StoreError
from .callers.guessing import CallerFinder
from .naming import Applicant
from .proofs import Proofs


def becomes_another(finder: CallerFinder, first: Applicant) -> bool:
    """Whether the session, as it is now, names another caller or none."""
    try:
        return finder.find_after(first.naming, []).identity != first.caller.identity
    except Exception:
        return True


class LaterCaller(Struct, eq=False):
    run: Run
    #: The caller as it came, under one naming, and its claim there.
    first: Applicant
    claim: Claim
    finder: CallerFinder
    policy: Policy
    reporter: Reporter
    #: The other name under which a retry with the new cookies comes.
    alias: Claim | None = None

    def follow(self, cookies: list[str]) -> None:
        """Let the caller, as the session and these cookies leave it, have the replay as well."""
        naming, first, proofs = self.first.naming, self.first.caller, self.claim.place.credentials
        try:
            caller = self.finder.find_after(naming, cookies)
        except HTTPException:  # The scope function would refuse that retry.
            return
        except Exception as error:
            return self.reporter.warn(f"will not replay to a retry that brings the new cookies: {summarise(error)}")
        if caller.identity == first.identity:
            assert isinstance(proofs, Proofs)
            if caller != first and caller not in proofs.after:
                proofs.after += (caller,)
            return
        name = naming.keyspace.name(caller.identity, *self.first.parts)
        # Without a proof it only stops a second run. Whoever has logged out could be anyone.
        proofs = Proofs(naming.keyspace, name, caller if caller.user else None, self.finder, self.policy)
        place = Place(naming.keyspace, name, proofs)
        if self.alias is None or self.alias.place.name != name:
            if self.alias is not None:
                self.alias.give_back()
            self.alias = self.run.alias(place, self.reporter)
        self.alias.place = place

    def claim_alias(self) -> None:
        """Where the caller learns of its change before the run is over."""
        if self.alias is not None and not self.alias.slot.token:
            with suppress(StoreError):
                self.alias.acquire()
