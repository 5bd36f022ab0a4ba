"""A request's places in the store: its names, from its key and its caller, and its proofs there."""

from __future__ import annotations

from flask import Request
from msgspec import Struct
from msgspec.structs import replace

from ..core.places import Place
from ..options import Policy
from ..plans import Naming
from .callers.guessing import Caller, CallerFinder
from .proofs import Proofs
from .request.fingerprint import host_name, query_of


class Applicant(Struct, frozen=True):
    """What a request is, for one naming."""

    naming: Naming
    caller: Caller
    #: All that goes into its name, after the identity.
    parts: tuple[object, ...]


def applicant(finder: CallerFinder, naming: Naming, request: Request, path: str) -> Applicant:
    scope_by = naming.scope_by
    parts = (
        naming.namespace,
        (request.method, path) if "endpoint" in scope_by else None,
        host_name(request.host) if "host" in scope_by else None,
        query_of(request) if "query" in scope_by else None,
        finder.key,
    )
    return Applicant(naming, finder.find(naming), parts)


def places_for(
    applicants: list[Applicant], finder: CallerFinder, policy: Policy, fingerprint: bytes, correction: int
) -> list[Place]:
    """``correction`` counts how often a form has been corrected under its key."""
    places: list[Place] = []
    for each in applicants[::-1]:
        keyspace, caller, parts = (
            each.naming.keyspace,
            each.caller,
            (*each.parts, correction) if correction else each.parts,
        )
        name = keyspace.name(caller.identity, *parts)
        proofs = Proofs(keyspace, name, caller, finder, policy)
        if places and places[0].name != name:
            proofs.successor = places[0].name
        twin = keyspace.annex_name("twin", *parts, fingerprint) if caller.may_rotate else None
        if proofs.successor and (keyspace.store, twin) == (places[0].keyspace.store, places[0].twin):
            places[0] = replace(places[0], twin=None)  # It can point to one name, and old workers know only this one.
        former = None if caller.former is None else keyspace.name(caller.former, *parts)
        is_user = caller.user is not None and not caller.user.is_new
        places.insert(0, Place(keyspace, name, proofs, twin, former, is_user, proofs.successor))
    if (origin := finder.session.origin(finder.key)) and all(origin != place.name for place in places):
        places[-1] = replace(places[-1], former=origin)
    return places
