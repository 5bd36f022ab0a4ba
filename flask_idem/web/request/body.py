"""The request body, kept so that both the gate and the app can read it, in either order."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterable

from flask import Request
from werkzeug.exceptions import ClientDisconnected, LengthRequired
from werkzeug.utils import cached_property
from werkzeug.wsgi import get_content_length, get_input_stream

from ...core.outages import summarise
from ...errors import ConfigurationError, IdempotencyError
from .formdata import MAX_PARTS, Part, read_parts, sorted_fields
from .spool import CHUNK_BYTES, IN_MEMORY_BYTES, Spool

logger = logging.getLogger("flask_idem")


class Body:
    """Takes the place of ``wsgi.input``. A small body is read at once, any other as it is asked for."""

    #: Set for a body that is read as it is asked for. It needs closing.
    spool: Spool | None = None
    _data = b""
    _parts: list[Part] | None = None

    def __init__(self, request: Request, limit: int, app_limit: int | None) -> None:
        environ = request.environ
        length = get_content_length(environ) if environ.get("CONTENT_LENGTH") else None
        self._length = length
        self._limit = limit
        self._too_late = "stream" in vars(request)
        if self._too_late:
            return
        if length is None or length > min(IN_MEMORY_BYTES, limit, app_limit or limit):
            self.spool = Spool(get_input_stream(environ), limit)
            environ["wsgi.input"] = io.BufferedReader(self.spool, CHUNK_BYTES)
            return
        chunks = []
        try:
            while length and (chunk := environ["wsgi.input"].read(length)):
                chunks.append(chunk)
                length -= len(chunk)
        except (OSError, ValueError):
            pass  # The client went away, and load() finds the body too short.
        self._data = b"".join(chunks)
        environ["wsgi.input"] = io.BytesIO(self._data)
        if app_limit is None and not length:
            environ["wsgi.input_terminated"] = True

    def load(self, request: Request) -> int:
        """Take in the whole body and return its size. A body that is too large, cut short or hidden is refused."""
        if self._too_late:
            raise ConfigurationError(
                "The request body was opened before Flask dispatched the request, so it can't be compared."
                " Read it in a before_request hook or later."
            )
        size = len(self._data) if self.spool is None else self._fill(self.spool, request)
        if size < (self._length or 0):
            raise ClientDisconnected
        return size

    def _fill(self, spool: Spool, request: Request) -> int:
        # Where the server does not mark a chunked body's end, as uWSGI does not, Werkzeug reads the body as empty.
        is_chunked = "chunked" in request.environ.get("HTTP_TRANSFER_ENCODING", "").lower()
        if is_chunked and "wsgi.input_terminated" not in request.environ and self._length is None:
            raise LengthRequired("This server can't read a chunked body. Send the request with a Content-Length.")
        limit = self._limit
        if request.max_content_length is not None:
            limit = min(limit, request.max_content_length)
        if (self._length or 0) > limit or (size := spool.fill(limit)) > limit:
            raise IdempotencyError("request_too_large", f"The request body may have up to {limit} bytes.")
        if spool.failure:
            logger.error("A request body could not be kept in a temporary file: %s", summarise(spool.failure))
            detail = "The server has no room for the request body right now. Retry shortly, with the same key."
            raise IdempotencyError("store_unavailable", detail)
        return size

    def read(self) -> bytes:
        return self._data if self.spool is None else b"".join(self.chunks())

    def chunks(self) -> Iterable[bytes]:
        if self.spool is not None:
            return self.spool.chunks()
        return (self._data[start : start + CHUNK_BYTES] for start in range(0, len(self._data), CHUNK_BYTES))

    @cached_property
    def fields(self) -> list[tuple[str, str]]:
        """A form is parsed once, for both the key and the fingerprint. So is an upload."""
        return sorted_fields(self.read())

    def parts(self, boundary: str, app_limit: int | None = None) -> list[Part]:
        if self._parts is None:
            self._parts = read_parts(self.chunks(), boundary, min(app_limit or MAX_PARTS, MAX_PARTS))
        return self._parts

    def stop_keeping(self) -> None:
        if self.spool is not None:
            self.spool.limit = -1
