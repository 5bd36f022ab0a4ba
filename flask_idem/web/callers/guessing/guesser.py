"""The caller of a request, for an app that has no scope function.

It is the first of these that the request has: a logged-in user, a credential, an address under ``scope_by="ip"``, or
nobody. That order is part of the stored format, since the identity goes into the record's name.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from flask import Flask, current_app
from werkzeug.datastructures import Authorization, MultiDict

from ....core.packing import UNGUESSABLE_LENGTH
from ....current import get_request
from ....runtime.plans import Naming, Plan
from ...request.addresses import client_address
from ...request.headers import is_credential, personal_names
from ...request.incoming import Incoming
from ...request.key import FORM_TYPES
from ...request.reads import Reads
from ...request.session import SentSession, describe, steady_entries, texts_of
from ...request.vendors import is_changing_cookie
from ..caller import Caller
from ..recogniser import Recogniser
from .logins import TENANT_NAMES, Logins, User, checked_by_connexion
from .proof import BROWSER, GuessedCaller
from .watching import ALL, COOKIE, ENTRY, watch_request

_UUID = re.compile(r"H{8}-H{4}-H{4}-H{4}-H{12}|(?<!H)H{32}(?!H)".replace("H", "[0-9a-fA-F]"))
_SIGNED = re.compile(
    r"(digest|aws4-\S+|signature|hawk|\S{0,64}hmac\S{0,64}|negotiate) |oauth .*oauth_signature=", re.IGNORECASE
)


class Guesser(Recogniser):
    def __init__(self, app: Flask) -> None:
        super().__init__(app)
        self._logins = Logins(app)

    def watch(self, incoming: Incoming) -> None:
        if self._logins.jwt:
            self._logins.forget_earlier_request()
        incoming.reads = watch_request(incoming.request, incoming.read_before.add, self._session_to_watch(incoming))

    def _session_to_watch(self, incoming: Incoming) -> Any:
        """Only a logged-in user's cookies and entries count by name. All of a guest's count, read or not."""
        may_be_user = incoming.session.entries or self._logins.has_extension or "REMOTE_USER" in incoming.environ
        return incoming.session.live if may_be_user else None

    def guess(self, incoming: Incoming, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        if incoming.reads is not None and new_cookies is None:
            incoming.environ.update(dict.items(incoming.reads))  # A hook may have put the caller there.
        return _guess(incoming, self._logins, "ip" in naming.scope_by, new_cookies)


class GuestGuesser(Guesser):
    """For a route with a scope function, which guesses only where that returns ``GUEST``.

    Most of its callers are named, so it does not watch which cookies and session entries the app reads. For a guest,
    all of them count instead.
    """

    def _session_to_watch(self, incoming: Incoming) -> None:
        return None

    def guess(self, incoming: Incoming, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        incoming.read_before |= {COOKIE + ALL, ENTRY + ALL}
        return super().guess(incoming, naming, new_cookies)


def recogniser_for(app: Flask, plan: Plan) -> Recogniser:
    if plan.guesses_caller:
        return Guesser(app)
    has_callers = any(naming and "caller" in naming.scope_by for naming in (plan.naming, plan.previous))
    return GuestGuesser(app) if has_callers else Recogniser(app)


def knows_a_login(app: Flask) -> bool:
    return Logins(app).has_extension


def _guess(
    incoming: Incoming, logins: Logins, by_address: bool, new_cookies: Mapping[str, str] | None
) -> GuessedCaller:
    environ = incoming.environ
    key = incoming.key
    session = incoming.session
    entries = session.entries
    texts = session.texts
    if new_cookies is not None:
        entries = session.entries_now()
        texts = texts_of(entries)
    steady = texts and steady_entries(texts)
    cookies = _cookies(new_cookies or {}) if new_cookies or "HTTP_COOKIE" in environ else []

    shown: dict[str, object] = {}
    for name in personal_names(tuple(environ)):
        shown[name] = environ[name]
    if authorization := environ.get("HTTP_AUTHORIZATION", ""):
        # The scheme's letter case is only spelling.
        scheme, _, token = authorization.strip().partition(" ")
        shown["HTTP_AUTHORIZATION"] = f"{scheme.lower()} {token.lstrip()}" if token else scheme
    if (checked := checked_by_connexion(environ)) is not None:
        shown["connexion"] = describe(checked)

    if entries or logins.has_extension or "REMOTE_USER" in environ:
        user = logins.find_user(get_request(), entries, session.live, new_cookies or {})
        # After session.clear(), Flask-Login's current_user is still the user who came.
        has_left = "_user_id" in session.entries and "_user_id" not in entries
        if user is not None and not (has_left and user.identity[0] == "login"):
            return _user(user, key, logins, shown, steady, cookies)

    credential: tuple[object, ...] = ()
    api_key = environ.get("HTTP_X_API_KEY") or environ.get("HTTP_API_KEY") or environ.get("HTTP_X_AUTH_TOKEN")
    is_basic = authorization[:6].lower() == "basic " and authorization.isascii()
    if is_basic and (basic := Authorization.from_header(authorization)) and basic.username:
        credential = "basic", basic.username
    elif api_key:
        credential = "api-key", api_key
    # One UUID under two tokens is a retry after a refresh, not two callers, and must not get a second name.
    elif authorization and not _UUID.search(key) and not _SIGNED.match(authorization):
        credential = "token", shown["HTTP_AUTHORIZATION"]

    if steady:
        shown["session"] = sorted(steady.items())
    if cookies and (steady_cookies := _steady_cookies(cookies, session)):
        shown["cookies"] = steady_cookies
    if len(key) < UNGUESSABLE_LENGTH and not credential and "HTTP_AUTHORIZATION" not in shown:
        shown["address"] = client_address(environ)
    if environ.get("CONTENT_TYPE", "").startswith(FORM_TYPES):
        shown[BROWSER] = client_address(environ), environ.get("HTTP_USER_AGENT"), texts.get("csrf_token")
    if by_address and not credential:
        return GuessedCaller(("ip", environ.get("REMOTE_ADDR")), "ip", shown)
    return GuessedCaller(credential, "", shown)


def _steady_cookies(cookies: list[tuple[str, str]], session: SentSession) -> list[tuple[str, str]]:
    """A session that is in a cookie counts by its entries, since its signature changes."""
    signed = session.in_cookie and current_app.session_interface.get_cookie_name(current_app)
    return [cookie for cookie in cookies if cookie[0] != signed and not is_changing_cookie(cookie[0])]


def _user(
    user: User,
    key: str,
    logins: Logins,
    shown: dict[str, object],
    entries: Mapping[str, str],
    jar: list[tuple[str, str]],
) -> GuessedCaller:
    # An opaque token may be all that tells two tenants' users apart, unless the key is one that they can't share.
    may_refresh = not user.opaque or _UUID.search(key)
    free = [user.token_variable] if may_refresh else []
    readable: dict[str, object] = {ENTRY + name: text for name, text in entries.items()}
    for name in entries.keys() & TENANT_NAMES:
        shown[ENTRY + name] = entries[name]
    if user.claims:
        shown["claims"] = describe(user.claims)
    counted = []
    for name, value in jar:
        if name in logins.cookies or is_changing_cookie(name):
            free.append(COOKIE + name)
        else:
            counted.append((name, value))
            readable.setdefault(COOKIE + name, value or None)
    readable["cookies"] = counted
    readable["session"] = sorted(entries.items())
    # A user whom a hook has only just logged in may be a guest that it made up, and be another on the retry.
    verifier = "" if user.is_new else user.identity[0]
    return GuessedCaller(
        user.identity, verifier, shown, user, readable, tuple(free), partial(_tokens_of, user, key, logins)
    )


def _tokens_of(user: User, key: str, logins: Logins) -> set[str]:
    """The headers from which the app's own loader verifies this user."""
    request = get_request()
    read: set[str] = set()
    if user.opaque and _UUID.search(key) and isinstance(reads := request.environ, Reads):
        note = reads.note
        reads.note = read.add
        try:
            logins.load_again(request)
        finally:
            reads.note = note
    tokens = {name for name in read if is_credential(name)}
    return tokens | {logins.security_variable} if user.opaque and logins.security_variable else tokens


def _cookies(new: Mapping[str, str]) -> list[tuple[str, str]]:
    # The base class's method does not count as the app reading them.
    kept = [cookie for cookie in MultiDict.items(get_request().cookies, multi=True) if cookie[0] not in new]
    return sorted(kept + [cookie for cookie in new.items() if cookie[1]])
