"""Noticing what the app looks up in a request. As with ``Vary``, its answer may depend on any of that.

A header, a cookie or a session entry that is asked for by name is noted under that name. Any other way of reading one
of the three notes all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from flask import Request, has_request_context
from werkzeug.datastructures import EnvironHeaders, ImmutableMultiDict

from ..current import get_request
from .callers.vendors import CHANGING_HEADERS

COOKIE = "cookie:"
ENTRY = "session:"
#: In the place of a name: all of them.
ALL = "*"
ALL_HEADERS = "HTTP_*"

# Werkzeug reads these for every request. Without them, most requests have nothing to note.
_UNCOUNTED = CHANGING_HEADERS - {"HTTP_COOKIE"} | {
    "CONTENT_TYPE",
    "CONTENT_LENGTH",
    "wsgi.input",
    "wsgi.input_terminated",
}
_BY_NAME = ("__getitem__", "__contains__", "get", "getlist", "setdefault", "pop")
_OTHER_WAYS = ("__iter__", "__repr__", "keys", "values", "items", "copy", "to_dict", "lists", "listvalues")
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


def _noting(method: Any, label: str, *, by_name: bool) -> Any:
    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_request_context() and isinstance(reads := get_request().environ, Reads):
            reads.note(f"{label}{args[0] if args else ALL}" if by_name else label + ALL)
        return method(self, *args, **kwargs)

    return noting


@cache
def _noting_class(cls: Any, label: str) -> Any:
    names = _OTHER_WAYS if cls is Reads else _BY_NAME + _OTHER_WAYS
    methods = {
        name: _noting(getattr(cls, name), label, by_name=name in _BY_NAME) for name in names if hasattr(cls, name)
    }
    if hasattr(cls, "__bool__"):  # Flask-Session goes through every entry only to say whether there is one.
        methods["__bool__"] = lambda self: len(self) > cls.__contains__(self, "_permanent")
    return type(cls)(cls.__name__, (cls,), {**methods, "__slots__": ()})


_AllReads = _noting_class(Reads, "HTTP_")


def watch_request(request: Request, note: Callable[[str], object], session: Any) -> Reads:
    """For an app without a scope function. ``session`` is given if the caller may be a logged-in user."""
    if session is not None:  # All of a guest's cookies and entries count, whether they are read or not.
        vars(request)["cookies"] = _noting_class(ImmutableMultiDict, COOKIE)(request.cookies)
        try:
            session.__class__ = _noting_class(session.__class__, ENTRY)
        except TypeError:  # Its class can't be swapped.
            note(ENTRY + ALL)
    reads: Reads = _AllReads(request.environ)
    reads.note = note
    request.environ = reads
    vars(request.headers)["environ"] = reads
    return reads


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


def watch_headers(request: Request, note: Callable[[str], object]) -> Reads:
    """Under a scope function the caller is known, so only the headers that the view asks for by name count."""
    for attribute in vars(request).keys() & _PARSED_ONCE.keys():
        note(_PARSED_ONCE[attribute])
    reads = request.environ = Reads(request.environ)
    reads.note = note
    vars(request.headers)["environ"] = reads
    if type(request.headers) is EnvironHeaders:
        request.headers.__class__ = _NamedHeaders
    return reads


def hand_back(request: Request, reads: Reads, environ: dict[str, Any], *, is_streaming: bool) -> None:
    """Outer middleware and access logs expect what the app wrote in the server's own environ."""
    environ.clear()
    environ.update(dict.items(reads))
    if not is_streaming:
        request.environ = environ
    # Each of the two holds the request, and Flask will break that cycle only in the one that the request has.
    (environ if is_streaming else reads)["werkzeug.request"] = None
