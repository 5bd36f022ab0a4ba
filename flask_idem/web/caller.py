"""Who is calling, and how an app says so with a scope function."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from uuid import UUID

from ..core.opaque import Opaque
from ..errors import ConfigurationError, IdempotencyError
from .callers.logins import User

#: The start of the label of one cookie, and of one entry of the session.
COOKIE = "cookie:"
ENTRY = "session:"
#: A retry need not match this label. It says whether a form that was changed comes from the same visitor.
BROWSER = "browser"


class Caller(Opaque):
    #: It is part of the stored name, so each identity has keys of its own.
    identity: tuple[object, ...]
    #: How it is known to differ from others: one of ``core.pointers.VERIFIERS``. Empty for a guess.
    verifier: str = ""
    #: What a retry must match even if the app never reads it, by label. ``None`` where nothing was guessed.
    shown: Mapping[str, object] | None = None
    user: User | None = None
    #: A user's cookies and session entries, by label. They count if the app reads them.
    readable: Mapping[str, object] = {}
    #: The labels that may change between tries, such as the header of a verified token.
    free: tuple[str | None, ...] = ()
    #: Finds more such headers, which takes a call to the app's user loader.
    find_tokens: Callable[[], set[str]] = set


def scoped_caller(value: object) -> Caller:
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
