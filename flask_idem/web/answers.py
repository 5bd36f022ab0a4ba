"""What a duplicate gets: the first answer again, or a refusal."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from flask import Flask, Request, Response
from werkzeug.urls import iri_to_uri

from ..core.claim import Claim
from ..core.places import Verdict
from ..current import REPLAYED, get_request
from ..errors import IdempotencyError, is_browser
from ..options import Policy
from ..plans import refuse, refuse_for
from ..reporter import Reporter
from ..stores.base import StoreError
from .callers.guessing import CallerFinder
from .declaring.placement import Placement
from .naming import Applicant
from .proofs import Proofs
from .request.addresses import client_address
from .request.keys import UNGUESSABLE_LENGTH
from .responses import revive


def replay(claim: Claim, policy: Policy, finder: CallerFinder, who: Applicant, reporter: Reporter) -> Response:
    """For a request that is done, and is this caller's."""
    status, found = policy.on_duplicate, claim.found
    assert found is not None
    if status == "replay":
        if (response := _first_response(claim, finder.app)) is None:
            raise refuse(reporter, "response_unavailable")
        if policy.mode == "enforce":
            _restore_session(claim, policy, finder, who, finder.session.catch_up(finder.app, finder.request))
        return as_replay(response, "replayed", policy, reporter)
    if status >= 300:
        raise refuse(reporter, "duplicate", None, status)
    # A success would tell a sender that its event was handled.
    if (found.status or 0) >= (400 if found.status in policy.store_statuses else 300) or found.correctable:
        raise refuse(reporter, "response_unavailable", f"The first request was answered with {found.status}.")
    response = finder.app.response_class(status=status)
    del response.headers["Content-Type"]
    return as_replay(response, "duplicate", policy, reporter)


def _restore_session(claim: Claim, policy: Policy, finder: CallerFinder, who: Applicant, is_saved: bool) -> None:
    """A double click makes the browser drop the first response, and its cookie."""
    if claim.found and claim.found.postscript and (sign := session_signer(policy, who, claim)):
        with suppress(StoreError):
            finder.session.repeat(finder.app, claim.postscript() or b"", sign, is_saved=is_saved)


def as_replay(response: Response, outcome: str, policy: Policy, reporter: Reporter) -> Response:
    if policy.mode == "enforce":
        vars(get_request())[REPLAYED] = True
    reporter.duplicate(outcome)
    return response


def session_signer(policy: Policy, who: Applicant, claim: Claim) -> Callable[..., bytes] | None:
    """Changes to the session are repeated only where nobody else could send the same request."""
    request, record = get_request(), claim.record
    if len(record.key) < UNGUESSABLE_LENGTH or policy.fingerprint not in ("content", "bytes"):
        return None
    if "caller" not in who.naming.scope_by:
        return None
    browser = client_address(request), request.user_agent.string
    return lambda *parts: claim.place.keyspace.mac("session", record.key, record.fingerprint, browser, *parts)


def refusal_of(
    verdict: Verdict, claim: Claim, placement: Placement, finder: CallerFinder, who: Applicant, reporter: Reporter
) -> Exception:
    proofs, found = claim.place.credentials, claim.found
    assert isinstance(proofs, Proofs)
    refusal = refuse_for(verdict, claim, reporter, proofs.explain() if verdict is Verdict.UNPROVEN else None)
    if verdict is Verdict.UNPROVEN and who.caller.user and not finder.session.in_cookie and reporter.enforced:
        _restore_session(claim, proofs.policy, finder, who, is_saved=True)
    if verdict is Verdict.UNPROVEN and who.caller.user and placement.has_inner_decorators:
        return who.caller.user.lapse or refusal  # The app's own check, further in, would have raised that.
    if verdict is Verdict.REUSED and found and is_browser(finder.reads.environ) and proofs.match_browser(found.proofs):
        first = _first_response(claim, finder.app)
        if first is not None and first.status_code in range(300, 400) and first.location:
            with suppress(ValueError):
                location = iri_to_uri(first.location)
                refusal.location = location if urlsplit(location).scheme in ("", "http", "https") else None
    return refusal


def render(app: Flask, request: Request, refusal: IdempotencyError) -> Response:
    # Not through Flask's lookup, where a handler for 409 or for any HTTPException would drop the reason.
    for scope in (*request.blueprints, None):
        if handler := app.error_handler_spec.get(scope, {}).get(None, {}).get(IdempotencyError):
            return app.make_response(app.ensure_sync(handler)(refusal))
    return app.make_response(refusal.get_response(request.environ))


def _first_response(claim: Claim, app: Flask) -> Response | None:
    stored = claim.response()
    return None if stored is None else revive(stored, app.response_class)
