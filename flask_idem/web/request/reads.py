"""Noticing what the app looks up in its request, since that may shape its answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flask import Request
from werkzeug.datastructures import EnvironHeaders

from .vendors import CHANGING_HEADERS

# Werkzeug reads these for every request. Without them, most requests have nothing to note.
_UNCOUNTED = CHANGING_HEADERS - {"HTTP_COOKIE"} | {
    "CONTENT_TYPE",
    "CONTENT_LENGTH",
    "wsgi.input",
    "wsgi.input_terminated",
}
# A request parses these headers once. If a hook has asked, the view is not seen to ask again.
_PARSED_ONCE = {
    "accept_mimetypes": "HTTP_ACCEPT",
    "accept_charsets": "HTTP_ACCEPT_CHARSET",
    "accept_encodings": "HTTP_ACCEPT_ENCODING",
    "accept_languages": "HTTP_ACCEPT_LANGUAGE",
    "if_match": "HTTP_IF_MATCH",
    "if_none_match": "HTTP_IF_NONE_MATCH",
    "if_modified_since": "HTTP_IF_MODIFIED_SINCE",
    "if_unmodified_since": "HTTP_IF_UNMODIFIED_SINCE",
    "if_range": "HTTP_IF_RANGE",
    "range": "HTTP_RANGE",
}
_get = dict.get
_getitem = dict.__getitem__


def ignore(name: str) -> None:
    """The ``note`` of a :class:`Reads` whose look-ups do not count."""


class Reads(dict[str, Any]):
    """Takes the place of a request's environ, and passes each name that is looked up to ``note``."""

    __slots__ = ("note",)
    note: Callable[[str], object]

    def __getitem__(self, name: str) -> Any:
        if name not in _UNCOUNTED:
            self.note(name)
        return _getitem(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in _UNCOUNTED:
            self.note(name)
        return _get(self, name, default)

    def __contains__(self, name: Any) -> bool:
        if name not in _UNCOUNTED:
            self.note(name)
        return dict.__contains__(self, name)


class _NamedHeaders(EnvironHeaders):
    """``dict(request.headers)`` looks up each name that ``keys()`` gave it. That is no asking by name."""

    _values: Mapping[str, str] = {}

    def keys(self, lower: bool = False) -> Iterator[str]:
        self._values = dict(self.items(lower))
        return iter(self._values)

    def getlist(self, key: str, type: Any = None) -> list[Any]:
        self.get(key)  # Werkzeug goes through all headers for this one.
        return super().getlist(key, type)

    def __getitem__(self, name: str) -> str:  # type: ignore[override]
        is_copying = any(name is listed for listed in self._values)
        return self._values[name] if is_copying else super().__getitem__(name)


def watch_headers(request: Request, note: Callable[[str], object], reads: Reads | None) -> Reads:
    """Under a scope function the caller is known, so only the headers that the view asks for by name count."""
    for attribute in vars(request).keys() & _PARSED_ONCE.keys():
        note(_PARSED_ONCE[attribute])
    if reads is None:
        reads = request.environ = vars(request.headers)["environ"] = Reads(request.environ)
    reads.note = note
    if type(request.headers) is EnvironHeaders:
        request.headers.__class__ = _NamedHeaders
    return reads
