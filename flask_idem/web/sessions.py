"""The session: how a request found it, which entries it read, and the changes that a replay repeats."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Set
from copy import deepcopy
from functools import cache
from typing import Any, cast

import msgspec
from flask import Flask, Request, current_app, session
from flask.sessions import SecureCookieSession, session_json_serializer

from ..core.digests import digest, frame
from ..current import get_request
from .callers.evidence import describe
from .request.fingerprint import path_of

_READ = "_idem_read"
_ORIGIN = "_idem_origin"
_EVERYTHING = object()
_MAC_BYTES = 16
# Flask-Login takes these out again before the session is saved, and sets or clears its cookie by them.
_NEVER_SAVED = ("_remember", "_remember_seconds")

_get_session: Callable[[], Any] = session._get_current_object  # type: ignore[attr-defined]
_decode = msgspec.msgpack.Decoder(tuple[Any, list[str], bool]).decode


class SessionWatch:
    """Made before the app's hooks run, to see the session as the caller sent it."""

    #: For a view whose changes may be undone: the entries as it found them, and as text as it left them.
    _before_view: dict[str, Any] | None = None
    _after_view: dict[str, str] | None = None
    _read_by_hooks: Set[Any] = frozenset()

    def __init__(self, infers_caller: bool, has_login: bool, has_scope: bool) -> None:
        self.session = current = _get_session()
        current.accessed = False  # Or every response would gain a Vary header.
        self.in_cookie = isinstance(current, SecureCookieSession)
        self.sent: dict[str, Any] = dict(current) if current else {}
        #: Each entry as text, which the view can't change in place.
        self.found = _texts(self.sent) if self.sent else {}
        self._id = None if self.in_cookie else getattr(current, "sid", None)
        self._class: Any = type(current)
        self._read: set[Any] = set()
        if has_scope or (infers_caller and (has_login or self.sent)):  # For a guest, all of the entries count.
            try:
                current.__class__, vars(current)[_READ] = _noting(cast(Any, self._class)), self._read
            except TypeError:  # A class that can't be swapped.
                self._read.add(_EVERYTHING)

    def enter_gate(self) -> None:
        # An entry that a hook rewrites, such as a page history, changes with every request by its nature.
        if self._read and self.found and self.session.modified:
            self._read -= {name for name, text in self.now().items() if self.found.get(name, text) != text}
        if self._read:
            self._read_by_hooks = self._read.copy()

    def has_news_for_hooks(self) -> bool:
        """Whether an entry that a hook reads has been set, as by a login."""
        if not ((read := self._read_by_hooks) and self.session.modified):
            return False
        changed, _ = self._differences(self._entries())
        return bool(changed and (_EVERYTHING in read or changed.keys() & read))

    def mark_origin(self, key: str, name: str) -> None:
        self.session[_ORIGIN] = _tag_of(key) + name

    def origin(self, key: str) -> str | None:
        """The name of the record whose run, under this key and path, left the session as it was sent."""
        mark = self.sent.get(_ORIGIN)
        return mark.removeprefix(tag) if isinstance(mark, str) and mark.startswith(tag := _tag_of(key)) else None

    def stop(self) -> None:
        """Before the session is saved, since its interface may pickle the object itself."""
        if type(self.session) is not self._class:
            self.session.__class__ = self._class

    def entries_read(self) -> set[str]:
        return {*map(str, self._read - {_EVERYTHING}), *(self.found if _EVERYTHING in self._read else ())}

    def now(self) -> dict[str, str]:
        return _texts(self._entries())

    def _entries(self) -> dict[str, Any]:
        by_the_app = set(self._read)
        entries = dict(self.session)
        self._read.intersection_update(by_the_app)
        return entries

    def _differences(self, entries: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The entries that are new or changed since the request came, and the names of those that are gone."""
        changed = {name: value for name, value in entries.items() if self.found.get(name) != describe(value)}
        return changed, [name for name in self.found if name not in entries]

    def _apply(self, changed: dict[str, Any], removed: list[str]) -> None:
        self.session.update(changed)
        for name in removed:
            self.session.pop(name, None)

    def prepare_undo(self) -> None:
        self._before_view = deepcopy(self._entries())

    def leave_view(self) -> None:
        if self._before_view is not None:
            self._after_view = self.now()

    @property
    def can_undo(self) -> bool:
        return self._before_view is not None and self.session.modified

    def undo_changes(self) -> list[str]:
        """The view's alone. A hook may have made up the guest's id, or an error handler have logged the user out."""
        entries, now = self._before_view or {}, self.now()
        before, after = _texts(entries), now if self._after_view is None else self._after_view
        names = [name for name in {*before, *after} if before.get(name) != after.get(name) == now.get(name)]
        self._apply({name: entries[name] for name in names if name in entries}, [n for n in names if n not in entries])
        return names

    def _as_sent(self, is_gone: bool) -> object:
        """What a duplicate must have too. A new id or a logout may leave only the cookie of a server-side session."""
        name = current_app.session_interface.get_cookie_name(current_app)
        cookie = None if self.in_cookie else get_request().cookies.get(name)
        return cookie, None if is_gone else sorted(self.found.items())

    @property
    def _codec(self) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """That of Flask's sessions or of Flask-Session's, so that a value comes back as it would from there."""
        if self.in_cookie:
            return session_json_serializer.dumps, session_json_serializer.loads
        return msgspec.msgpack.encode, msgspec.msgpack.decode

    def changes(self, sign: Callable[..., bytes]) -> bytes | None:
        """What has changed since the request came, signed for a caller whose session is as this one was."""
        changed, removed = self._differences(dict(self.session))
        has_new_id = self._id is not None and self._id != self.session.sid
        if not (changed or removed or has_new_id):
            return None
        data = frame((self._codec[0](dict(self.session) if has_new_id else changed), removed, has_new_id))
        is_gone = has_new_id or (self._id is not None and "_remember" in changed and "_user_id" in removed)
        return sign(self._as_sent(is_gone), data) + data

    def catch_up(self, app: Flask, request: Request) -> bool:
        """Take in what became of a server-side session while a duplicate waited, which saving it would undo.

        True if it has changed, and still stands under the same id.
        """
        if self._id is None or not self.found:
            return False
        saved: Any = app.session_interface.open_session(app, request)
        changed, removed = self._differences(dict(saved or {}))
        if not changed and not removed:
            return False
        self._apply(changed, removed)
        return bool(saved)

    def repeat(self, app: Flask, changes: bytes, sign: Callable[..., bytes], *, is_saved: bool) -> None:
        """``is_saved``: a server-side session has the changes already."""
        data = changes[_MAC_BYTES:]
        if not any(hmac.compare_digest(changes[:_MAC_BYTES], sign(self._as_sent(new), data)) for new in (False, True)):
            return
        packed, removed, has_new_id = _decode(data)
        changed = self._codec[1](packed)
        if is_saved:
            # The cookie that a logout meant to clear may have logged this very request in again.
            gone = removed if changed.get("_remember") == "clear" else []
            return self._apply({name: changed[name] for name in _NEVER_SAVED if name in changed}, gone)
        # A login that changed the session's id must not be repeated under the old one, which someone may have planted.
        regenerate = getattr(app.session_interface, "regenerate", None)
        if has_new_id and regenerate is None:
            return
        self._apply(changed, removed)
        if has_new_id and regenerate is not None:
            regenerate(self.session)


def _tag_of(key: str) -> str:
    return digest(key, path_of(get_request())).hex()[:8]


def _texts(entries: dict[Any, Any]) -> dict[str, str]:
    return {str(name): describe(value) for name, value in entries.items()}


@cache
def _noting(cls: Any) -> Any:
    def one(method: Any) -> Any:
        def noting(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            vars(self)[_READ].add(key)
            return method(self, key, *args, **kwargs)

        return noting

    def all_of_them(method: Any) -> Any:
        def noting(self: Any) -> Any:
            vars(self)[_READ].add(_EVERYTHING)
            return method(self)

        return noting

    def none_of_them(method: Any) -> Any:
        def quiet(self: Any) -> Any:
            read, vars(self)[_READ] = vars(self)[_READ], set()
            try:
                return method(self)
            finally:
                vars(self)[_READ] = read

        return quiet

    by_key = dict.fromkeys(("__getitem__", "__contains__", "get", "setdefault", "pop"), one)
    whole = dict.fromkeys(("__iter__", "keys", "values", "items", "copy"), all_of_them)
    wrappers = {**by_key, **whole, "__bool__": none_of_them}  # Flask-Session's goes through every entry.
    methods = {name: wrap(getattr(cls, name)) for name, wrap in wrappers.items() if hasattr(cls, name)}
    return type(cls)(cls.__name__, (cls,), {**methods, "__slots__": ()})
