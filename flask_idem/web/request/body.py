"""The request body, kept so that both the gate and the app can read it, in either order."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

from werkzeug.exceptions import ClientDisconnected, LengthRequired, RequestEntityTooLarge
from werkzeug.wsgi import get_content_length, get_input_stream

from ...core.outages import summarise
from ...errors import ConfigurationError, IdempotencyError
from .formdata import MAX_PARTS, Part, read_parts
from .spool import CHUNK_BYTES, IN_MEMORY_BYTES, Spool

if TYPE_CHECKING:
    from flask import Request

logger = logging.getLogger("flask_idem")


class Body:
    """Takes the place of ``wsgi.input``. A small body is read at once, any other as it is asked for."""

    #: Set for a body that is read as it is asked for. It needs closing.
    spool: Spool | None = None
    _data = b""
    _parts: list[Part] | None = None

    def __init__(self, request: Request, limit: int, app_limit: int | None) -> None:
        environ = request.environ
        self._limit = limit
        self._length = length = get_content_length(environ) if environ.get("CONTENT_LENGTH") else None
        self._too_late = "stream" in vars(request)
        if self._too_late:
            return
        if length is not None and length <= min(IN_MEMORY_BYTES, limit, app_limit or limit):
            self._data = _read_exactly(environ["wsgi.input"], length)
            environ["wsgi.input"] = io.BytesIO(self._data)
            if app_limit is None and len(self._data) == length:
                environ["wsgi.input_terminated"] = True
        else:
            self.spool = Spool(get_input_stream(environ), limit)
            environ["wsgi.input"] = io.BufferedReader(self.spool, CHUNK_BYTES)

    def load(self, request: Request) -> int:
        """Take in the whole body and return its size. A body that is too large, cut short or hidden is refused."""
        if self._too_late:
            raise ConfigurationError(
                "The request body was opened before Flask dispatched the request, so it can't be compared."
                " Read it in a before_request hook or later."
            )
        if self._length is None and _is_hidden(request.environ):
            raise LengthRequired("This server can't read a chunked body. Send the request with a Content-Length.")
        size, promised = len(self._data), self._length or 0
        if self.spool is not None:
            app_limit = request.max_content_length
            limit = self._limit if app_limit is None else min(self._limit, app_limit)
            if promised > limit or (size := self.spool.fill(limit)) > limit:
                raise IdempotencyError("request_too_large", f"The request body may have up to {limit} bytes.")
            if self.spool.failure:
                logger.error("A request body could not be kept in a temporary file: %s", summarise(self.spool.failure))
                detail = "The server has no room for the request body right now. Retry shortly, with the same key."
                raise IdempotencyError("store_unavailable", detail)
        if size < promised:
            raise ClientDisconnected
        return size

    def read(self) -> bytes:
        return self._data if self.spool is None else b"".join(self.spool.chunks())

    def chunks(self) -> Iterable[bytes]:
        if self.spool is not None:
            return self.spool.chunks()
        return (self._data[start : start + CHUNK_BYTES] for start in range(0, len(self._data), CHUNK_BYTES))

    def parts(self, boundary: str) -> list[Part] | None:
        """Read once for the key and the fingerprint. ``None`` if the body is malformed, or past a limit."""
        if self._parts is None:
            with suppress(ValueError, RequestEntityTooLarge):
                parts = list(islice(read_parts(self.chunks(), boundary), MAX_PARTS + 1))
                self._parts = parts if len(parts) <= MAX_PARTS else None
        return self._parts

    def stop_keeping(self) -> None:
        if self.spool is not None:
            self.spool.limit = -1


def _is_hidden(environ: dict[str, Any]) -> bool:
    """Where the server does not mark a chunked body's end, as uWSGI does not, Werkzeug reads it as empty."""
    return "chunked" in environ.get("HTTP_TRANSFER_ENCODING", "").lower() and "wsgi.input_terminated" not in environ


def _read_exactly(stream: IO[bytes], length: int) -> bytes:
    """Less if the client went away."""
    chunks = []
    try:
        while length and (chunk := stream.read(length)):
            chunks.append(chunk)
            length -= len(chunk)
    except (OSError, ValueError):
        pass
    return b"".join(chunks)
