"""Where the caller is a guess, all that the app reads of headers, cookies and session counts, from the first hook on.

One that the app asks for by name is noted under that name. Any other way of reading one of the three notes all of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from flask import Request, has_request_context
from werkzeug.datastructures import ImmutableMultiDict

from ....current import get_request
from ...request.reads import Reads

#: The start of the label of one cookie, and of one entry of the session.
COOKIE = "cookie:"
ENTRY = "session:"
#: In the place of a name: all of them.
ALL = "*"
ALL_HEADERS = "HTTP_*"

_BY_NAME = ("__getitem__", "__contains__", "get", "getlist", "setdefault", "pop")
_OTHER_WAYS = ("__iter__", "__repr__", "keys", "values", "items", "copy", "to_dict", "lists", "listvalues")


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
    """With a ``session``, the cookies and its entries are watched too."""
    if session is not None:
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
