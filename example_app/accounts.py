"""Who is calling: an API customer by token, or a visitor by session."""

from __future__ import annotations

from flask import abort, g, request
from werkzeug.datastructures import WWWAuthenticate

ACCOUNTS = {"alice-token": "alice", "bob-token": "bob", "admin-token": "admin"}


def authenticate() -> None:
    token = request.authorization.token if request.authorization else None
    if token not in ACCOUNTS:
        abort(401, f"Send the header Authorization: Bearer {next(iter(ACCOUNTS))}")
    g.account = ACCOUNTS[token]


def operator() -> str:
    """For the console. A browser can't send a bearer token, so it asks for the admin's as a password."""
    login = request.authorization
    if not login or ACCOUNTS.get(login.password) != "admin":
        abort(401, "Sign in with the admin's token.", www_authenticate=WWWAuthenticate("basic", {"realm": "Console"}))
    return "admin"


def caller() -> str | None:
    return g.get("account")
