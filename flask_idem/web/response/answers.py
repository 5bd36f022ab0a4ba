"""What a duplicate gets: the first answer again, or a refusal."""

from __future__ import annotations

from contextlib import suppress
from urllib.parse import urlsplit

from flask import Flask, Request, Response
from werkzeug.urls import iri_to_uri

from ...core.claim import Claim
from ...core.verdicts import Verdict
from ...errors import IdempotencyError, is_browser
from ...options import Policy
from ...runtime.refusals import refuse, refuse_for
from ...runtime.reporter import Reporter
from ..callers.proof import Proof
from .stored import revive


def replay(claim: Claim, policy: Policy, app: Flask, reporter: Reporter) -> Response:
    """For a request that is done, and is this caller's."""
    if policy.on_duplicate == "replay":
        if (response := revive(claim.response(), app.response_class)) is None:
            raise refuse(reporter, "response_unavailable")
        reporter.duplicate("replayed")
        return response
    if policy.on_duplicate >= 300:
        raise refuse(reporter, "duplicate", None, policy.on_duplicate)
    found = claim.found
    assert found is not None
    # A success would tell a sender that its event was handled.
    if (found.status or 0) >= (400 if found.status in policy.store_statuses else 300) or found.correctable:
        raise refuse(reporter, "response_unavailable", f"The first request was answered with {found.status}.")
    response = app.response_class(status=policy.on_duplicate)
    del response.headers["Content-Type"]
    reporter.duplicate("duplicate")
    return response


def needs_only_the_label(claim: Claim, proof: Proof) -> bool:
    """Whether a duplicate can have its usual answer though no key opens the record, as a webhook's can."""
    is_done = claim.found is not None and claim.found.state == "done" and claim.found_name == claim.name
    return is_done and claim.record.is_key_public and not proof.hashes


def refusal_of(verdict: Verdict, claim: Claim, proof: Proof, reporter: Reporter) -> IdempotencyError:
    refusal = refuse_for(verdict, claim, reporter, proof.explain() if verdict == "unproven" else None)
    is_changed_form = verdict == "reused" and is_browser(proof.environ)
    if is_changed_form and claim.found and claim.found_name == claim.name and proof.is_same_visitor(claim.found.proofs):
        first = revive(claim.response(), Response)
        if first is not None and first.status_code in range(300, 400) and first.location:
            with suppress(ValueError):
                location = iri_to_uri(first.location)
                refusal.location = location if urlsplit(location).scheme in ("", "http", "https") else None
    return refusal


def render(app: Flask, request: Request, refusal: IdempotencyError) -> Response:
    # Flask's own lookup would find a handler for 409 or for any HTTPException, which would drop the reason.
    for scope in (*request.blueprints, None):
        if handler := app.error_handler_spec.get(scope, {}).get(None, {}).get(IdempotencyError):
            return app.make_response(app.ensure_sync(handler)(refusal))
    return app.make_response(refusal.get_response(request.environ))
