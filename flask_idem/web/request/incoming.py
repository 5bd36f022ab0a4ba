"""The facts of one covered request: what was sent, its key and its fingerprint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flask import Request
from msgspec import field

from ...core.no_repr import NoRepr
from ...core.packing import UNGUESSABLE_LENGTH
from ...options import DEFAULT_KEY, KeySource, Policy
from ...runtime.plans import Naming
from .body import Body
from .fingerprint import host_name, path_of, query_of, take_fingerprint
from .key import read_key
from .reads import Reads, watch_headers
from .session import SentSession


class Incoming(NoRepr):
    request: Request
    #: The server's own environ, in which we can look without it counting as the app's reading.
    environ: dict[str, Any]
    body: Body
    session: SentSession
    #: Takes the place of the request's environ, to notice what the app looks up.
    reads: Reads | None = None
    #: What the hooks and the outer decorators have looked up.
    read_before: set[str] = field(default_factory=set)
    #: These two are known after :meth:`find_key`, and the next three after :meth:`take_fingerprint`.
    key: str = ""
    key_source: KeySource = DEFAULT_KEY
    path: str = ""
    fingerprint: bytes = b""
    _size: int = 0

    def find_key(self, policy: Policy) -> bool:
        """False if the request has none. A malformed one is refused."""
        if (found := read_key(policy, self.request, self.body)) is not None:
            self.key, self.key_source = found
        return found is not None

    def take_fingerprint(self, policy: Policy) -> None:
        self._size = self.body.load(self.request)
        self.path = path_of(self.request)
        self.fingerprint = take_fingerprint(policy.fingerprint, self.request, self.path, self.body, self._size)

    def adopt_format_1_fingerprint(self, policy: Policy, stored: bytes) -> bool:
        """Version 0.1.0 parsed some bodies that are now compared as bytes. False if that makes no match either."""
        older = take_fingerprint(policy.fingerprint, self.request, self.path, self.body, self._size, format_1=True)
        if older == stored:
            self.fingerprint = older
        return older == stored

    def is_unforgeable(self, policy: Policy) -> bool:
        """Nobody else could send this request: its key can't be guessed, and its whole body is compared."""
        return len(self.key) >= UNGUESSABLE_LENGTH and policy.fingerprint in ("content", "bytes")

    def parts_of_name(self, naming: Naming) -> tuple[object, ...]:
        """All but the caller."""
        scope_by = naming.scope_by
        endpoint = (self.request.method, self.path) if "endpoint" in scope_by else None
        host = host_name(self.request.host) if "host" in scope_by else None
        query = query_of(self.request) if "query" in scope_by else None
        return naming.namespace, endpoint, host, query, self.key

    def watch_named_headers(self, note: Callable[[str], object]) -> Reads:
        """From now on, each header that the app asks for by name goes to ``note``."""
        self.reads = watch_headers(self.request, note, self.reads)
        return self.reads

    def restore_environ(self, *, is_streaming: bool) -> None:
        """Outer middleware and access logs expect what the app wrote in the server's own environ."""
        if (reads := self.reads) is None:
            return
        self.environ.clear()
        self.environ.update(dict.items(reads))
        if not is_streaming:
            self.request.environ = self.environ
        # Both environs refer to the request. Flask clears only request.environ, so clear the other here, or the
        # request leaks.
        (self.environ if is_streaming else reads)["werkzeug.request"] = None

    def forget_request(self) -> None:
        """The request holds its gate, which holds this. In that cycle, the body would stay until a collection."""
        del self.request
