"""How a route finds its caller, where the app's options or its scope function say who that is."""

from __future__ import annotations

import enum
from uuid import UUID

from flask import Flask

from ...core.errors import ConfigurationError
from ...errors import IdempotencyError
from ...runtime.plans import Naming
from ..request.incoming import Incoming
from .caller import Caller


class Recogniser:
    """Start-up gives each covered route one of these, or else a ``Guesser``."""

    def __init__(self, app: Flask) -> None:
        self._app = app

    def watch(self, incoming: Incoming) -> None:
        """The app's hooks are about to run."""

    def identify(self, incoming: Incoming, naming: Naming, new_cookies: dict[str, str] | None = None) -> Caller:
        """With ``new_cookies``, the caller as it will be once it has those, and the session as it is now."""
        if "caller" in naming.scope_by and naming.scope is not None:
            return _scoped_caller(self._app.ensure_sync(naming.scope)())
        return Caller(("ip", incoming.request.remote_addr) if "ip" in naming.scope_by else ())


def _scoped_caller(value: object) -> Caller:
    """From what a scope function returned."""
    identity = ["scope"]
    for part in value if isinstance(value, (tuple, list)) and value else (value,):
        if isinstance(part, enum.Enum):
            part = part.value
        if part is None or part in ("", b"", (), []):
            raise IdempotencyError("caller_unknown")
        if isinstance(part, bool) or not isinstance(part, (str, int, float, bytes, UUID)):
            # Its str() could be the same for everyone, or differ on every request.
            raise ConfigurationError(
                f"The scope function must return text, numbers or UUIDs, alone or in a tuple, not {type(part)}."
            )
        identity.append(part.hex() if isinstance(part, bytes) else str(part))
    return Caller(tuple(identity), "scope")
