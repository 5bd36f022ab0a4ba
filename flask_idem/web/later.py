"""A response may change who its caller is, as by logging it in. Its retry may or may not bring the new cookies.

Either way it must not run again, so the request's pointer stops making an exception for other verified callers. It
should also get the replay, so the caller's new name gets a pointer, and the record a proof for that caller.
"""

from __future__ import annotations

from flask import Response
from werkzeug.exceptions import HTTPException

from ..core.endings import Ending
from ..core.outages import summarise
from ..core.pointers import Pointer
from .attempt import Attempt
from .caller import Caller
from .callers.evidence import steady_entries
from .callers.vendors import is_changing_cookie
from .cookies import changes_in, seal_cookies
from .gate import Gate
from .proofs import Proof
from .sessions import texts_of


def follow_response(gate: Gate, attempt: Attempt, response: Response) -> None:
    cookies = changes_in(response, gate.environ)
    session = gate.session
    user = attempt.proof.caller.user
    if session.in_cookie:  # A permanent session gets a new signature with each response, so we go by its entries.
        app = gate.runtime.app
        cookies.pop(app.session_interface.get_cookie_name(app), None)
    if cookies or session.live.modified or (user and user.claims_may_change):
        follow_caller(gate, attempt, cookies)
        if gate.vouches and "caller" in attempt.proof.naming.scope_by and gate.plan.policy.on_duplicate == "replay":
            attempt.cookies = seal_cookies(response, attempt.run.claim, gate.environ)


def follow_caller(gate: Gate, attempt: Attempt, cookies: dict[str, str]) -> None:
    """Find where the caller's retry will come, once it has the session as it is now, and these cookies."""
    session = gate.session
    pointers = {(pointer.store, pointer.name): pointer for pointer in attempt.later_pointers}
    has_changed = steady_entries(texts_of(session.entries_now())) != steady_entries(session.texts)
    if has_changed or not all(map(is_changing_cookie, cookies)):
        pointers.update({(each.store, each.name): each for each in attempt.run.claim.pointers if each.is_of_request})
    for proof in gate.proofs.values():  # Under previous= there are two.
        if (later := later_caller(gate, proof, cookies)) is None:
            continue
        name, caller = later
        store = proof.naming.keyspace.store
        if name != proof.name:
            pointers.setdefault((store, name), Pointer(store, name, is_foreign=proof is not attempt.proof))
        # Whoever has logged out could be anyone, and so could whoever shares a scope function's new value.
        if proof is attempt.proof and caller.shown is not None and (name == proof.name or caller.user):
            attempt.later_callers += (later,)
    attempt.later_pointers = tuple(pointers.values())


def later_caller(gate: Gate, proof: Proof, cookies: dict[str, str]) -> tuple[str, Caller] | None:
    try:
        caller = gate.identify(proof.naming, cookies)
    except HTTPException:  # The scope function would refuse that retry.
        return None
    except Exception as error:
        gate.reporter.warn(f"will not replay to a retry that brings the new cookies: {summarise(error)}")
        return None
    if caller.identity == proof.caller.identity:
        return proof.name, caller
    return proof.naming.keyspace.name(caller.identity, *gate.parts_of_name(proof.naming)), caller


def has_failed(attempt: Attempt, response: Response) -> bool:
    """Whether the run fails with this response.

    A resumable view that fails must leave its caller as it came, since another caller could not carry the run on.
    """
    attempt.final_status = response.status_code
    return attempt.ending() >= Ending.FAILED


def may_save(gate: Gate, response: Response) -> bool:
    """Whether Flask may save the session."""
    attempt = gate.attempt
    session = gate.session
    if attempt is None:
        is_stale = (
            gate.answer is not None
            and gate.reporter.id
            and session.may_be_stale
            and (gate.is_replay or not session.live.modified)
        )
        return not (is_stale or gate.replayed_cookies)
    if attempt.has_changed_caller and has_failed(attempt, response):
        return False
    if session.live.modified and not session.in_cookie:  # A duplicate sees a login as soon as it is saved.
        follow_caller(gate, attempt, {})
        attempt.place_later_pointers(before_commit=gate.plan.policy.transaction)
    return True
