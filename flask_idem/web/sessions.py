"""The session as a request found it."""

from __future__ import annotations

from typing import Any

from msgspec import field

from ..core.opaque import Opaque
from .callers.evidence import describe


class SentSession(Opaque):
    """Made before the app's hooks run, to see the session as the caller sent it."""

    live: Any
    own_class: type
    in_cookie: bool
    entries: dict[str, Any] = field(default_factory=dict)
    #: Each entry as text, which the view can't change in place.
    texts: dict[str, str] = field(default_factory=dict)

    def note_entries(self) -> None:
        self.entries = dict(self.live)
        self.texts = texts_of(self.entries)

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
