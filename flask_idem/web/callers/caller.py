"""Who is calling. This is a caller whom the app has named, and ``guessing/`` has a subclass for the others."""

from __future__ import annotations

from ...core.no_repr import NoRepr
from ...runtime.plans import Naming, Plan
from ..request.incoming import Incoming
from .proof import Proof


class Caller(NoRepr):
    #: It is part of the stored name, so each identity has keys of its own.
    identity: tuple[object, ...]
    #: How it is known to differ from others: one of ``core.pointers.VERIFIERS``. Empty for a guess.
    verifier: str = ""

    def start_proof(self, plan: Plan, naming: Naming, name: str, incoming: Incoming) -> Proof:
        return Proof(plan, naming, name, incoming.environ)

    def later_proof(self, first: Proof, name: str) -> dict[str, bytes] | None:
        """The response has made this caller out of the first. What its retry must match, if it is to get a replay.

        Here it gets none, since many callers may share the new value of a scope function.
        """
        return None

    @property
    def may_be_anyone(self) -> bool:
        """It is a guest."""
        return False

    @property
    def may_change_unseen(self) -> bool:
        """The view can change this caller without touching the session or a cookie."""
        return False

    @property
    def token_error(self) -> Exception | None:
        """What the app's own check would say of a token that is genuine, but has expired or been revoked."""
        return None
