"""How a route finds its caller, where the app's options or its scope function say who that is."""

from __future__ import annotations

import enum
from uuid import UUID

from flask import Flask
from msgspec.structs import replace

from ...core.errors import ConfigurationError
from ...errors import IdempotencyError
from ...runtime.plans import Naming
from ..request.incoming import Incoming
from .caller import Caller

_NOBODY = (
    "The server can't tell who is calling. Authenticate, then send the request again. For the app's owner: where guests"
    " are welcome, have the scope function return flask_idem.GUEST for them."
)


class Guest(enum.Enum):
    GUEST = "GUEST"


#: What a scope function returns for a caller who is not logged in, alone or in a tuple beside a tenant.
GUEST = Guest.GUEST


class Recogniser:
    """Start-up gives each covered route one of these, or one of the subclasses in ``guessing/``."""

    def __init__(self, app: Flask) -> None:
        self._app = app

    def watch(self, incoming: Incoming) -> None:
        """The app's hooks are about to run."""

    def identify(self, incoming: Incoming, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        """With ``new_cookies``, the caller as it will be once it has those, and the session as it is now."""
        if "caller" not in naming.scope_by:
            return Caller(("ip", incoming.request.remote_addr) if "ip" in naming.scope_by else ())
        if naming.scope is None:
            return self.guess(incoming, naming, new_cookies)
        value = self._app.ensure_sync(naming.scope)()
        parts = value if isinstance(value, (tuple, list)) and value else (value,)
        named = [_as_text(part) for part in parts if part is not GUEST]
        if len(named) == len(parts):
            return Caller(("scope", *named), "scope")
        guest = self.guess(incoming, naming, new_cookies)
        return replace(guest, identity=("guest", named, *guest.identity)) if named else guest

    def guess(self, incoming: Incoming, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        """The caller as if there were no scope function."""
        raise IdempotencyError("caller_unknown")


def _as_text(part: object) -> str:
    if isinstance(part, enum.Enum):
        part = part.value
    if part is None or part in ("", b"", (), []):
        raise IdempotencyError("caller_unknown", _NOBODY)
    if isinstance(part, bool) or not isinstance(part, (str, int, float, bytes, UUID)):
        # Its str() could be the same for everyone, or differ on every request.
        raise ConfigurationError(
            f"The scope function must return text, numbers or UUIDs, alone or in a tuple, not {type(part)}."
        )
    return part.hex() if isinstance(part, bytes) else str(part)
