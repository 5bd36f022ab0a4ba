"""The session as a request found it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flask import session
from flask.sessions import SecureCookieSession

from .callers.evidence import describe

_get_session: Callable[[], Any] = session._get_current_object  # type: ignore[attr-defined]


class SentSession:
    """Made before the app's hooks run, to see the session as the caller sent it."""

    def __init__(self) -> None:
        self.live = live = _get_session()
        live.accessed = False  # Otherwise every response would gain a Vary header.
        self.own_class = type(live)
        self.in_cookie = isinstance(live, SecureCookieSession)
        self.entries: dict[str, Any] = dict(live) if live else {}
        #: Each entry as text, which the view can't change in place.
        self.texts = texts_of(self.entries) if self.entries else {}

    @property
    def may_be_stale(self) -> bool:
        """A duplicate must not save this. The first request may have changed it on the server, or have started one."""
        return not (self.in_cookie and self.entries)

    def entries_now(self) -> dict[str, Any]:
        """As the hooks and the view have left them. This does not count as the app reading them."""
        noting_class = type(self.live)
        self.live.__class__ = self.own_class
        entries = dict(self.live)
        self.live.__class__ = noting_class
        return entries


def texts_of(entries: dict[Any, Any]) -> dict[str, str]:
    return {str(name): describe(value) for name, value in entries.items()}
