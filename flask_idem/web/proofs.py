"""What a retry must match to get the first answer.

A proof maps a label to a keyed hash, for each thing that could have shaped that answer: what the caller showed of
itself, and what the app looked up. A retry matches if it gives the same hash for each label, and shows nothing more.

A header, a cookie or a session entry that the app asks for by name is noted under that name. Any other way of reading
one of the three notes all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from flask import Request, has_request_context
from msgspec import field
from werkzeug.datastructures import EnvironHeaders, ImmutableMultiDict

from ..core.opaque import Opaque
from ..current import get_request
from ..plans import Naming, Plan
from ..stores.summary import Proof as StoredProof
from .caller import BROWSER, COOKIE, ENTRY, Caller
from .callers import evidence, older
from .callers.vendors import CHANGING_HEADERS
from .request.addresses import client_address

VISITOR = "visitor"
#: In the place of a name: all of them.
ALL = "*"
ALL_HEADERS = "HTTP_*"

_HEADERS = ("HTTP_", "SSL_CLIENT_")
_VARIABLE = "environ:"
_WHOLE = {"HTTP_COOKIE": "cookies", COOKIE + ALL: "cookies", ENTRY + ALL: "session"}
_WORDS = {
    "session": "session",
    "cookies": "cookies",
    "cookie": "cookies",
    "address": "network address",
    "claims": "login's claims",
    "headers": "set of headers",
}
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


class Proof(Opaque):
    plan: Plan
    naming: Naming
    name: str
    caller: Caller
    environ: dict[str, Any]
    #: The record holds this very dict, so each checkpoint saves what the app has read so far.
    hashes: dict[str, bytes] = field(default_factory=dict)
    #: What differed from the first request, once a match has failed.
    difference: str = ""

    def add(self, labels: Iterable[str]) -> None:
        caller = self.caller
        for label in labels:
            if not (
                label in self.hashes
                or label in CHANGING_HEADERS
                or label in self.plan.free_headers
                or label in caller.free
            ):
                value = (caller.shown and caller.shown.get(label)) or self._value_of(label)
                self.hashes[label] = b"" if value is None else self.naming.keyspace.mac(self.name, label, value)

    def note(self, name: object) -> None:
        """The app has looked this up."""
        if not isinstance(name, str) or name in self.hashes:
            return
        if self.caller.shown is None:  # The caller is known, so its credential may change.
            if name.startswith("HTTP_") and name != ALL_HEADERS and not evidence.is_login(name):
                self.add([name])
        elif name == ALL_HEADERS:
            self.add(["headers", *self._header_names()])
            self.note("HTTP_COOKIE")
        elif name.startswith((COOKIE, ENTRY)) or name == "HTTP_COOKIE":
            if self.caller.user:  # All of a guest's count already.
                self.add([_WHOLE.get(name, name)])
        elif name.startswith(_HEADERS):
            self.add([name])
        elif evidence.may_name_caller(name) and evidence.id_in(self.environ.get(name)) is not None:
            self.add([_VARIABLE + name])

    def _value_of(self, label: str) -> object:
        if label.startswith(_HEADERS):
            return self.environ.get(label)
        if label.startswith(_VARIABLE):
            return evidence.id_in(self.environ.get(label.removeprefix(_VARIABLE)))
        if label == VISITOR:
            return client_address(self.environ), self.environ.get("HTTP_USER_AGENT")
        return self._header_names() if label == "headers" else self.caller.readable.get(label)

    def _header_names(self) -> list[str]:
        names = self.environ.keys() - CHANGING_HEADERS - self.plan.free_headers - set(self.caller.free)
        return sorted(name for name in names if name.startswith("HTTP_"))

    def of(self, name: str, caller: Caller) -> Proof:
        """The same request from another caller, or from this one as the response has left it."""
        proof = Proof(self.plan, self.naming, name, caller, self.environ)
        proof.add(caller.shown or ())
        return proof

    def matches(self, proofs: tuple[StoredProof, ...]) -> bool:
        if self.hashes in proofs:
            return True
        callers = self.caller, older.as_seen_before(self.caller, self.environ)
        return any(self._fits(proof, caller) for caller in callers for proof in proofs)

    def _fits(self, proof: StoredProof, caller: Caller) -> bool:
        if isinstance(proof, bytes):
            return proof == older.format_1_proof(caller, self.name, self.naming.keyspace.secret)
        mine = self.of(self.name, caller)
        mine.add(proof)
        differing = {label for label, value in mine.hashes.items() if proof.get(label) != value} - {BROWSER}
        if any(map(evidence.is_credential, differing)):
            differing -= caller.find_tokens()
        if differing:
            self.difference = self.difference or min(differing)
        else:  # If this request takes the run over, what the earlier attempt read goes on counting.
            self.add(proof)
        return not differing

    def is_same_visitor(self, proofs: tuple[StoredProof, ...]) -> bool:
        """For another request under the same key. Guests may share a key, as from a cached page, and have no cookie."""
        browsers = [proof.get(BROWSER) for proof in proofs if isinstance(proof, dict)]
        is_guest = self.caller.shown is not None and self.caller.user is None
        return (not is_guest or self.hashes.get(BROWSER, b"none") in browsers) and self.matches(proofs)

    def explain(self) -> str:
        label = self.difference
        what = _WORDS.get(label.partition(":")[0], "caller")
        fix = "@idem.scope says who is calling"
        if label.startswith(_HEADERS):
            what = f"{label.removeprefix('HTTP_').replace('_', '-').title()} header"
            fix += ", and ignore_headers lets a header change"
        elif label.startswith(_VARIABLE):
            what = f"WSGI variable {label.removeprefix(_VARIABLE)!r}"
            fix += ", and flask.g can hold a value that changes"
        return (
            f"This key was used by a request that differed in its {what}, so its response is not repeated. Retry as"
            f" the first request was sent, or look the result up. For the app's owner: {fix}."
        )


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
