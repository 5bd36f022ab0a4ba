"""The copy of a view's response that is stored for its retries."""

from __future__ import annotations

from typing import Any

from flask import Response

from ...core.no_repr import NoRepr
from .cors import is_cors
from .stored import serialise


class Copy(NoRepr):
    """It is taken outside the view's decorators, and before the app's ``after_request`` hooks."""

    status: int
    status_line: str
    headers: list[tuple[str, str]]
    #: ``None`` for a stream, until that has ended whole.
    body: bytes | None

    def stored(self, limit: int) -> bytes | None:
        """``None`` if there is no whole body, or the response is too large to keep."""
        if self.body is None or len(self.body) > limit:
            return None
        return serialise(self.status_line, self.headers, self.body)


def copy_of(response: Response, *, has_cors: bool) -> Copy:
    """``has_cors`` says that Flask-CORS may have added its headers already. A replay gets its own."""
    chunks: Any = response.response
    if not response.is_sequence:
        body = None
    elif len(chunks) == 1 and type(chunks[0]) is bytes:
        body = chunks[0]
    else:
        body = b"".join(response.iter_encoded())
    headers = response.headers.to_wsgi_list()
    if has_cors:
        headers = [header for header in headers if not is_cors(header)]
    return Copy(response.status_code, response.status, headers, body)
