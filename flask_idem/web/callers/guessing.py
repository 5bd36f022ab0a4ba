"""Who is calling: an identity, which has keys of its own, and what else a retry must match."""

from __future__ import annotations

import enum
import re
import time
from collections.abc import Container, Mapping
from typing import Any
from uuid import UUID

from flask import Flask, Request, Response
from msgspec import Struct
from werkzeug.http import parse_cookie, parse_date

from ...current import get_request
from ...errors import ConfigurationError, IdempotencyError
from ...plans import Naming
from ..reads import Reads
from ..request.addresses import client_address
from ..request.keys import FORM_TYPES, UNGUESSABLE_LENGTH
from ..sessions import SessionWatch
from . import evidence
from .logins import Logins, User

_API_KEYS = ("HTTP_X_API_KEY", "HTTP_API_KEY", "HTTP_X_AUTH_TOKEN")
_UUID = re.compile(r"H{8}-H{4}-H{4}-H{4}-H{12}|(?<!H)H{32}(?!H)".replace("H", "[0-9a-fA-F]"))
_SIGNED = re.compile(r"(digest|aws4-\S+|signature|hawk|\S*hmac\S*|negotiate) |oauth .*oauth_signature=", re.IGNORECASE)

#: A fact that a retry need not match. It says whether a form that was changed is the same visitor's.
BROWSER = "browser"

Identity = tuple[object, ...]


class Caller(Struct, frozen=True):
    identity: Identity
    #: The headers whose names suggest a credential, a person or a tenant. ``None`` where a scope function decides.
    headers: Mapping[str, str] | None = None
    #: The session's entries as text, less those that are known to change.
    session: Mapping[str, str] = {}
    #: Its cookies and address, or a verified user's claims.
    facts: Mapping[str, object] = {}
    user: User | None = None
    #: The headers that hold its key, or a token that was verified and may be refreshed.
    free: tuple[str | None, ...] = ()
    #: It sends a credential, or its identity is as fleeting as one. A retry may come under another.
    may_rotate: bool = False
    #: The identity that it claims, and can no longer show.
    former: Identity | None = None
    #: A verified user's cookies that the response has changed. An empty one was deleted.
    new_cookies: Mapping[str, str] = {}


class CallerFinder(Struct, frozen=True, eq=False):
    app: Flask
    logins: Logins
    reads: Reads
    session: SessionWatch
    key: str
    key_variables: tuple[str, ...]

    @property
    def request(self) -> Request:
        return get_request()  # Not held, since the request holds its claim, and that this.

    def find(self, naming: Naming) -> Caller:
        if "caller" not in naming.scope_by:
            return Caller(self._address(naming), free=self.key_variables)
        if naming.scope is None:
            return self._infer(naming, self.session.sent, self.session.found, {}, ())
        value = self.app.ensure_sync(naming.scope)()
        parts = value if isinstance(value, (tuple, list)) and value else (value,)
        return Caller(("scope", *map(_scope_part, parts)), free=self.key_variables)

    def find_after(self, naming: Naming, cookies: list[str]) -> Caller:
        """The caller once it has taken the session and these ``Set-Cookie`` headers."""
        if not naming.infers_caller:
            return self.find(naming)
        now = self.session.session
        # After session.clear(), Flask-Login's current_user is still the user who came.
        gone = self.session.sent.keys() - dict(now).keys()
        return self._infer(naming, now, self.session.now(), dict(map(_cookie_change, cookies)), gone)

    def withhold_new_identity(self, response: Response) -> None:
        """Keep a guest id that a hook made up for a refused duplicate from its client, whose next try would run."""
        if "user_id" not in self.session.sent and "user_id" in self.session.session:
            session_cookie = f"{self.app.session_interface.get_cookie_name(self.app)}="
            cookies = response.headers.getlist("Set-Cookie")
            response.headers.setlist("Set-Cookie", [text for text in cookies if not text.startswith(session_cookie)])

    def tokens_of(self, user: User) -> set[str]:
        """The credentials that the app's own loader verifies this user from, where they may be refreshed."""
        tokens = {self.logins.security_variable} if user.opaque and self.logins.security_variable else set()
        if user.opaque and _UUID.search(self.key):
            read = self.reads.during(lambda: self.logins.load_again(self.request))
            tokens.update(filter(evidence.is_credential, read))
        return tokens

    def cookie_counts(self, name: str) -> bool:
        """For a verified user, whose login cookies may be refreshed."""
        config = self.app.config
        logins = config["SESSION_COOKIE_NAME"], config.get("REMEMBER_COOKIE_NAME"), config.get("JWT_ACCESS_COOKIE_NAME")
        return name not in logins and evidence.is_steady_cookie(name)

    def _infer(
        self,
        naming: Naming,
        sent: Mapping[str, Any],
        texts: Mapping[str, str],
        new_cookies: dict[str, str],
        gone: Container[str],
    ) -> Caller:
        environ = self.reads.environ
        free: tuple[str | None, ...] = self.key_variables
        session = evidence.steady_entries(texts) if texts else texts
        may_have_user = sent or self.logins.has_extension or "REMOTE_USER" in environ
        user = self.logins.find_user(self.request, sent, self.session.session, new_cookies) if may_have_user else None
        if user is not None and user.verified and not (user.identity[0] == "login" and "_user_id" in gone):
            if not user.opaque or _UUID.search(self.key):
                free += (user.token_variable,)
            claims = {"claims": evidence.describe(user.claims)} if user.claims else {}
            changed = new_cookies and {name: text for name, text in new_cookies.items() if self.cookie_counts(name)}
            headers = evidence.headers_of(environ, free)
            may_rotate = user.is_new or user.token_variable in environ or evidence.has_credential(headers)
            return Caller(user.identity, headers, session, claims, user, free, may_rotate, None, changed)

        headers = evidence.headers_of(environ, free)
        credential = self._credential()
        facts: dict[str, object] = {}
        if (new_cookies or "HTTP_COOKIE" in environ) and (cookies := self._cookies(new_cookies)):
            facts["cookies"] = cookies
        if len(self.key) < UNGUESSABLE_LENGTH and not credential and "HTTP_AUTHORIZATION" not in headers:
            facts["address"] = client_address(self.request)
        if environ.get("CONTENT_TYPE", "").startswith(FORM_TYPES):
            facts[BROWSER] = client_address(self.request), environ.get("HTTP_USER_AGENT"), texts.get("csrf_token")
        identity = credential or self._address(naming)
        # A credential that is no part of the name may be replaced by one that is, or have been a user's a moment ago.
        may_rotate = bool(credential) or evidence.has_credential(headers)
        return Caller(identity, headers, session, facts, None, free, may_rotate, user.identity if user else None)

    def _cookies(self, new: dict[str, str]) -> list[tuple[str, str]]:
        jar = [cookie for cookie in self.request.cookies.items(multi=True) if cookie[0] not in new]
        jar += [cookie for cookie in new.items() if cookie[1]]
        session_cookie = self.app.session_interface.get_cookie_name(self.app)
        return evidence.cookies_of(jar, (session_cookie,) if self.session.in_cookie else ())

    def _credential(self) -> Identity:
        environ = self.reads.environ
        authorization = environ.get("HTTP_AUTHORIZATION", "")
        if authorization[:6].lower() == "basic " and (basic := self.request.authorization) and basic.username:
            return "basic", basic.username
        for variable in _API_KEYS:
            if api_key := environ.get(variable):
                return "api-key", api_key
        # One UUID under two tokens is a retry after a refresh, not two callers, and must not get a second name.
        if authorization and not _UUID.search(self.key) and not _SIGNED.match(authorization):
            return "token", evidence.token_of(authorization)
        return ()

    def _address(self, naming: Naming) -> Identity:
        return ("ip", self.request.remote_addr) if "ip" in naming.scope_by else ()


def _scope_part(part: object) -> str:
    if isinstance(part, enum.Enum):
        part = part.value
    if part is None or part in ("", b"", (), []):
        raise IdempotencyError("caller_unknown")
    if isinstance(part, bool) or not isinstance(part, (str, int, float, bytes, UUID)):
        # Its str() could be the same for everyone, or differ on every request.
        message = f"The scope function must return text, numbers or UUIDs, alone or in a tuple, not {type(part)}."
        raise ConfigurationError(message)
    return part.hex() if isinstance(part, bytes) else str(part)


def _cookie_change(header: str) -> tuple[str, str]:
    """A cookie's name and its new value, which is empty if it is being deleted."""
    name, value = next(iter(parse_cookie(header.partition(";")[0]).items()), ("", ""))
    attributes = {key.lower(): text for key, text in parse_cookie(header.partition(";")[2]).items()}
    expires = parse_date(attributes.get("expires"))
    deleted = attributes.get("max-age") == "0" or (expires is not None and expires.timestamp() <= time.time())
    return name, "" if deleted else value
