"""The session as a request found it, and which of its entries stay the same from one try to the next."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import date
from functools import lru_cache
from typing import Any

from flask.sessions import SecureCookieSession
from werkzeug.http import http_date, parse_date

from ...core.no_repr import NoRepr

# These three patterns are part of the stored formats, since proofs leave out what they match.
_CHANGING_IN_SESSION = re.compile(
    r"[cx]srf|^_(flashes|fresh|permanent|remember|remember_seconds)$|^_?last_?(seen|activ|request|access|visit)"
)
_NAME_OF_A_TIME = re.compile(r"expir|timestamp|_(at|time|until)$")
_TIME = re.compile(r"\d{10}(\d{3})?(\.\d+)?|\d{4}-\d\d-\d\d[T ][\d:.+Z-]+")


class SentSession(NoRepr):
    """Made before the app's hooks run, to see the session as the caller sent it."""

    live: Any
    #: The class of ``live``, which is swapped for a subclass while its reads are watched.
    own_class: type
    in_cookie: bool
    entries: dict[str, Any]
    #: Each entry as text, which the view can't change in place.
    texts: dict[str, str]

    @classmethod
    def of(cls, live: Any) -> SentSession:
        live.accessed = False  # Otherwise every response would gain a Vary header.
        entries = dict(live) if live else {}
        return cls(live, type(live), isinstance(live, SecureCookieSession), entries, entries and texts_of(entries))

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

    def steady_now(self) -> dict[str, str]:
        return steady_entries(texts_of(self.entries_now()))

    def stop_watching(self) -> None:
        """Give the session its own class back, since its interface may pickle the object itself."""
        self.live.__class__ = self.own_class


def texts_of(entries: dict[Any, Any]) -> dict[str, str]:
    return {str(name): describe(value) for name, value in entries.items()}


def steady_entries(session: Mapping[str, str]) -> dict[str, str]:
    """Of a session whose values have been described."""
    return {name: text for name, text in session.items() if not _changes(name, text, session)}


def _changes(name: str, text: str, session: Mapping[str, str]) -> bool:
    if name == "_id":
        return "_user_id" in session  # Flask-Login's hash of the device. Without it, this may be the user's own id.
    return _always_changes(name) or bool(_NAME_OF_A_TIME.search(name) and _is_time(text))


@lru_cache(256)
def _always_changes(name: str) -> bool:
    return _CHANGING_IN_SESSION.search(name) is not None


def _is_time(text: str) -> bool:
    return _TIME.fullmatch(text.strip('"')) is not None or (text.endswith(' GMT"') and bool(parse_date(text[1:-1])))


def describe(value: object) -> str:
    """Text that is the same before and after a trip through the session cookie."""
    if type(value) is int:  # The JSON encoder would give the same text, but each call to it is slow.
        return str(value)
    try:
        return _encode(value)
    except TypeError:
        return ascii(value)


_encode = json.JSONEncoder(
    sort_keys=True, default=lambda value: http_date(value) if isinstance(value, date) else repr(value)
).encode
