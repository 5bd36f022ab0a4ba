"""A double click makes the browser drop the first response, and its cookies. So a prompt replay repeats them."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

import msgspec
from flask import Response
from werkzeug.http import parse_cookie, parse_date

from ...core.claim import Claim
from ...core.digests import digest, frame
from ...core.packing import LockedError, is_sealed_data
from ...core.verdicts import Verdict
from ...stores.base import StoreError
from ..request.addresses import client_address
from ..request.headers import steady_cookies_in


def changes_in(response: Response, environ: dict[str, Any]) -> dict[str, str]:
    """The cookies to which the response gives a new value. That is empty for one that it deletes."""
    sent = parse_cookie(environ)
    changes = dict(map(_name_and_value, response.headers.getlist("Set-Cookie")))
    return {name: value for name, value in changes.items() if value != sent.get(name, "")}


def _name_and_value(header: str) -> tuple[str, str]:
    pair, _, rest = header.partition(";")
    name, value = next(iter(parse_cookie(pair).items()), ("", ""))
    attributes = parse_cookie(rest.lower())
    expires = parse_date(attributes.get("expires"))
    is_deleted = attributes.get("max-age") == "0" or (expires is not None and expires.timestamp() <= time.time())
    return name, "" if is_deleted else value


def cookies_to_keep(response: Response, claim: Claim, environ: dict[str, Any]) -> tuple[bytes, bytes] | None:
    """They are kept only sealed, and open only for the same request from the same browser."""
    if not (claim.keyspace.secrets.keyring.can_seal and (cookies := response.headers.getlist("Set-Cookie"))):
        return None
    return frame(cookies), digest(claim.name, claim.record.fingerprint, _browser(environ))


def cookies_for(verdict: Verdict, claim: Claim, environ: dict[str, Any]) -> list[str]:
    """The first response's ``Set-Cookie`` headers, if they are still in the store and are for this browser."""
    assert claim.found is not None and claim.found.cookies is not None
    cookies: list[str] = []
    keyspace = claim.keyspace
    name = claim.found.cookies
    place = claim.found_name, claim.record.fingerprint, _browser(environ)
    with suppress(StoreError, LockedError):
        if stored := claim.calls.read_side_value(name):
            is_older = not is_sealed_data(stored)
            data = (
                keyspace.secrets.older.cookies(stored, *place)
                if is_older
                else keyspace.open_data(name, stored, digest(*place))
            )
            cookies = msgspec.msgpack.decode(data) if data else []
    # A refusal repeats only those that delete. A second click on "Log out" must not leave "remember me" in place.
    return [header for header in cookies if verdict == "done" or not _name_and_value(header)[1]]


def _browser(environ: dict[str, Any]) -> tuple[object, ...]:
    return client_address(environ), environ.get("HTTP_USER_AGENT"), steady_cookies_in(environ)
