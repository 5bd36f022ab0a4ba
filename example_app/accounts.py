"""Who is calling: an API customer by token, or a visitor by session."""

from __future__ import annotations

import os
from hmac import compare_digest

from flask import abort, g, request
from werkzeug.datastructures import WWWAuthenticate

# The defaults are public, and so are only for a shop on your own machine.
TOKENS = {"alice": "alice-token", "bob": "bob-token", "admin": os.environ.get("SHOP_ADMIN_TOKEN") or "admin-token"}


def authenticate() -> None:
    token = request.authorization.token if request.authorization else None
    g.account = _owner_of(token) or abort(401, f"Send the header Authorization: Bearer {TOKENS['alice']}")


def operator() -> str:
    """For the console. A browser can't send a bearer token, so it asks for the admin's as a password."""
    login = request.authorization
    if not login or _owner_of(login.password) != "admin":
        abort(401, "Sign in with the admin's token.", www_authenticate=WWWAuthenticate("basic", {"realm": "Console"}))
    return "admin"


def caller() -> str | None:
    return g.get("account")


def _owner_of(token: str | None) -> str | None:
    """Compares in constant time, so that the time of a refusal says nothing about a token."""
    given = (token or "").encode()
    return next((account for account, known in TOKENS.items() if compare_digest(given, known.encode())), None)
