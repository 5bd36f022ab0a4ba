"""The user that the app's own login has verified, if there is one. A check that raises never makes the user nobody."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from flask import Flask, Request, g
from msgspec import Struct

from ...errors import IdempotencyError
from ...options import variable_of
from .evidence import TENANT_NAMES

_JWT_MODULES = ("jwt.", "flask_jwt_extended.")
_JWT_STATE = ("_jwt_extended_jwt", "_jwt_extended_jwt_header", "_jwt_extended_jwt_user", "_jwt_extended_jwt_location")
_CHANGING_CLAIMS = frozenset(
    {"exp", "iat", "nbf", "jti", "csrf", "fresh", "auth_time", "nonce", "at_hash", "c_hash", "rh", "uti", "aio"}
)


class User(Struct, frozen=True):
    identity: tuple[str, ...]
    #: What else is known that tells this user from another with the same id.
    claims: Mapping[str, object] = {}
    #: The header whose token the identity was verified from. It may be refreshed between tries.
    token_variable: str | None = None
    #: Flask-Login loaded it from a token that is opaque to us, and may be all that tells two tenants' users apart.
    opaque: bool = False
    #: A hook has logged it in during this very request, perhaps as a guest whom it has just made up.
    is_new: bool = False
    #: The claims come from its row, which the view can change.
    claims_may_change: bool = False
    #: False where the request only claims this identity, which an earlier try may have had.
    verified: bool = True
    #: The token is genuine, but has expired or been revoked.
    lapse: Exception | None = None


class Logins:
    """The login extensions that one app has."""

    def __init__(self, app: Flask) -> None:
        self._manager: Any = getattr(app, "login_manager", None)
        self._request_loader = getattr(self._manager, "request_callback", None)
        self.flask_login = bool(getattr(self._manager, "user_callback", None) or self._request_loader)
        self.jwt = "flask-jwt-extended" in app.extensions
        self.has_extension = self.flask_login or self.jwt
        # Flask-Security's ids are random, so its token has nothing to add to them.
        header = app.config.get("SECURITY_TOKEN_AUTHENTICATION_HEADER") if "security" in app.extensions else None
        self.security_variable = header and variable_of(header)
        self._app = app

    def when_turned_away(self, receiver: Callable[[Flask], None]) -> None:
        if self.flask_login:
            from flask_login import user_needs_refresh, user_unauthorized

            user_unauthorized.connect(receiver, self._app)
            user_needs_refresh.connect(receiver, self._app)

    def forget_earlier_request(self) -> None:
        """``g`` outlives a request where an app context was pushed around it."""
        if self.jwt:
            g.pop(_JWT_STATE[0], None)

    def forget_user(self, changed_entries: list[str]) -> None:
        """Have Flask-Login ask the session again. Only if it must, since its database may be what has failed."""
        if self.flask_login and "_user_id" in changed_entries:
            g.pop("_login_user", None)

    def load_again(self, request: Request) -> None:
        if self._request_loader is not None:
            self._request_loader(request)

    def find_user(
        self, request: Request, sent: Mapping[str, Any], session: Mapping[str, Any], new_cookies: Mapping[str, str]
    ) -> User | None:
        """``sent`` is the session that the caller has, and ``session`` the one that the hooks have left."""
        claimed = None
        if self.flask_login:
            if user := self._flask_login_user(request, sent, session):
                return user
            if "_user_id" in sent:
                claimed = User(("login", str(sent["_user_id"])), verified=False)
        if self.jwt and (user := self._jwt_user(request, new_cookies)):
            if user.verified:
                return user
            claimed = user
        # An id that a hook has only just made up for a guest would be another one on the retry.
        if sent and (user_id := sent.get("user_id")) not in (None, ""):
            if user_id == session.get("user_id"):
                return User(("session", str(user_id)))
            claimed = User(("session", str(user_id)), verified=False)
        if name := dict.get(request.environ, "REMOTE_USER"):
            return User(("remote", ascii(name)), token_variable="HTTP_AUTHORIZATION")
        return claimed

    def _flask_login_user(self, request: Request, sent: Mapping[str, Any], session: Mapping[str, Any]) -> User | None:
        from flask_login import COOKIE_NAME, current_user

        user = current_user._get_current_object()
        if user is None or not user.is_authenticated:
            return None
        try:
            user_id = user.get_id()
        except (NotImplementedError, AttributeError):
            user_id = None
        # UserMixin.get_id() is str(self.id), whatever that is.
        identity = ("login", _required_id(None if user_id == "None" else user_id))
        tenancy = [(name, getattr(user, name)) for name in TENANT_NAMES if hasattr(user, name)]
        claims = {name: value for name, value in tenancy if isinstance(value, (str, int, UUID))}
        if "_user_id" in sent:
            return User(identity, claims, claims_may_change=bool(tenancy))
        remembered = self._app.config.get("REMEMBER_COOKIE_NAME", COOKIE_NAME) in request.cookies
        return User(
            identity, claims, "HTTP_AUTHORIZATION", True, "_user_id" in session and not remembered, bool(tenancy)
        )

    def _jwt_user(self, request: Request, new_cookies: Mapping[str, str]) -> User | None:
        config, state = self._app.config, vars(g)
        token = new_cookies.get(config["JWT_ACCESS_COOKIE_NAME"])
        claims, location, lapse = state.get(_JWT_STATE[0]), state.get(_JWT_STATE[3]), None
        try:
            if token or not claims:
                claims, location = _verify_jwt(token, state)
        except Exception as error:
            if not type(error).__module__.startswith(_JWT_MODULES) or "Connection" in type(error).__name__:
                raise
            # The view may well run without the token. One that has lapsed keeps its name, and loses the response.
            if not hasattr(error, "jwt_data"):
                return self._claimed_in_jwt(request)
            claims, location, lapse = {**error.jwt_data, "lapsed": True}, "", error
        if not claims:
            return None
        steady = {name: value for name, value in claims.items() if name not in _CHANGING_CLAIMS}
        variable = variable_of(config["JWT_HEADER_NAME"]) if location == "headers" else None
        return User(self._jwt_identity(claims), steady, variable, lapse=lapse)

    def _claimed_in_jwt(self, request: Request) -> User | None:
        import jwt

        config = self._app.config
        header = request.headers.get(config["JWT_HEADER_NAME"], "").rpartition(" ")[2]
        for token in header, request.cookies.get(config["JWT_ACCESS_COOKIE_NAME"], ""):
            with suppress(jwt.PyJWTError, IdempotencyError):
                return User(self._jwt_identity(jwt.decode(token, options={"verify_signature": False})), verified=False)
        return None

    def _jwt_identity(self, claims: Mapping[str, Any]) -> tuple[str, ...]:
        return "jwt", str(claims.get("iss", "")), _required_id(claims.get(self._app.config["JWT_IDENTITY_CLAIM"]))


def _verify_jwt(new_cookie: str | None, state: dict[str, Any]) -> tuple[Any, Any]:
    from flask_jwt_extended import decode_token, verify_jwt_in_request

    if new_cookie:
        return decode_token(new_cookie), "cookies"
    # The view must find things as it would without us: it may ask for a fresh token, or for none.
    before = {name: state[name] for name in _JWT_STATE if name in state}
    try:
        verify_jwt_in_request(optional=True, verify_type=False)
        return state.get(_JWT_STATE[0]), state.get(_JWT_STATE[3])
    finally:
        for name in _JWT_STATE:
            state.pop(name, None)
        state.update(before)


def _required_id(user_id: object) -> str:
    if user_id is None or user_id == "":
        raise IdempotencyError("caller_unknown", "The logged-in user has no id. The app needs an @idem.scope function.")
    return str(user_id)
