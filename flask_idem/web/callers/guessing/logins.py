"""The user that the app's own login has verified, if there is one. A check that raises never makes the user nobody."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from flask import Flask, Request, g

from ....core.no_repr import NoRepr
from ....errors import IdempotencyError
from ....options import variable_of

#: Names in a session, and on a Flask-Login user, that may be all that tells two tenants' users apart.
TENANT_NAMES = ("tenant", "tenant_id", "org_id", "organization_id", "account_id", "workspace_id")

_JWT_MODULES = ("jwt.", "flask_jwt_extended.")
_JWT_STATE = ("_jwt_extended_jwt", "_jwt_extended_jwt_header", "_jwt_extended_jwt_user", "_jwt_extended_jwt_location")
_CHANGING_CLAIMS = frozenset(
    {"exp", "iat", "nbf", "jti", "csrf", "fresh", "auth_time", "nonce", "at_hash", "c_hash", "rh", "uti", "aio"}
)


class User(NoRepr):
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
        names = "SESSION_COOKIE_NAME", "REMEMBER_COOKIE_NAME", "JWT_ACCESS_COOKIE_NAME", "JWT_REFRESH_COOKIE_NAME"
        #: The cookies that hold a login, and may be refreshed between two tries.
        self.cookies = {"remember_token", *map(app.config.get, names)}
        self._app = app

    def forget_earlier_request(self) -> None:
        """``g`` outlives a request where an app context was pushed around it."""
        g.pop(_JWT_STATE[0], None)

    def load_again(self, request: Request) -> None:
        if self._request_loader is not None:
            self._request_loader(request)

    def find_user(
        self, request: Request, sent: Mapping[str, Any], session: Mapping[str, Any], new_cookies: Mapping[str, str]
    ) -> User | None:
        """``sent`` is the session that the caller has, and ``session`` the one that the hooks have left."""
        if self.flask_login and (user := self._flask_login_user(request, sent, session)):
            return user
        if self.jwt and (user := self._jwt_user(new_cookies)):
            return user
        # An id that a hook has only just made up for a guest would be another one on the retry.
        if (user_id := sent.get("user_id")) not in (None, "") and user_id == session.get("user_id"):
            return User(("session", str(user_id)))
        if name := dict.get(request.environ, "REMOTE_USER"):
            return User(("remote", ascii(name)), token_variable="HTTP_AUTHORIZATION")
        return None

    def _flask_login_user(self, request: Request, sent: Mapping[str, Any], session: Mapping[str, Any]) -> User | None:
        import flask_login

        user = flask_login.current_user._get_current_object()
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
        remembered = self._app.config.get("REMEMBER_COOKIE_NAME", flask_login.COOKIE_NAME) in request.cookies
        is_new = "_user_id" in session and not remembered
        return User(identity, claims, "HTTP_AUTHORIZATION", opaque=True, is_new=is_new, claims_may_change=bool(tenancy))

    def _jwt_user(self, new_cookies: Mapping[str, str]) -> User | None:
        config = self._app.config
        state = vars(g)
        token = new_cookies.get(config["JWT_ACCESS_COOKIE_NAME"])
        claims = state.get(_JWT_STATE[0])
        location = state.get(_JWT_STATE[3])
        lapse = None
        try:
            if token or not claims:
                claims, location = _verify_jwt(token, state)
        except Exception as error:
            if not type(error).__module__.startswith(_JWT_MODULES) or "Connection" in type(error).__name__:
                raise
            # The view may well run without the token. One that has lapsed keeps its name, and loses the response.
            if not hasattr(error, "jwt_data"):
                return None
            claims = {**error.jwt_data, "lapsed": True}
            location = None
            lapse = error
        if not claims:
            return None
        steady = {name: claims[name] for name in claims.keys() - _CHANGING_CLAIMS}
        variable = variable_of(config["JWT_HEADER_NAME"]) if location == "headers" else None
        identity = "jwt", str(claims.get("iss", "")), _required_id(claims.get(config["JWT_IDENTITY_CLAIM"]))
        return User(identity, steady, variable, lapse=lapse)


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


def checked_by_connexion(environ: dict[str, Any]) -> object:
    """Whom Connexion's security handlers found. They run outside Flask, so we never see which headers they read."""
    if "asgi.scope" not in environ:
        return None
    context = (environ["asgi.scope"].get("extensions") or {}).get("connexion_context", {})
    info = context.get("token_info")
    if not (user := context.get("user")):
        return info or None
    return [user, *(info.get(name) for name in ("iss", *TENANT_NAMES))] if isinstance(info, Mapping) else user
