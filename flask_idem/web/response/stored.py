"""A response as it is stored, and as it is sent again."""

from __future__ import annotations

from typing import Any

import msgspec
from flask import Response
from werkzeug import Response as BaseResponse
from werkzeug.datastructures import Headers
from werkzeug.exceptions import HTTPException
from werkzeug.http import parse_list_header

from ...core.digests import frame

MAX_HEADER_BYTES = 16 * 2**10
REPLAYED = "Idempotent-Replayed"
_MARK = REPLAYED, "true"

_SECRETS = "set-cookie set-cookie2 authorization www-authenticate authentication-info"
_PROXIES = "proxy-authorization proxy-authenticate proxy-authentication-info proxy-connection"
_HOPS = "connection keep-alive te trailer transfer-encoding upgrade"
_NEVER_REPLAYED = frozenset(f"{_SECRETS} {_PROXIES} {_HOPS} {REPLAYED.lower()}".split())
_decode = msgspec.msgpack.Decoder(tuple[str, list[tuple[str, str]], bytes]).decode


def status_of(result: Any) -> int:
    """The status in what a view returned, without making a response of it."""
    if isinstance(result, tuple) and result:
        if len(result) > 1 and isinstance(result[1], int):
            return result[1]
        given = str(result[1])[:3] if len(result) > 1 else ""
        return int(given) if given.isdecimal() else status_of(result[0])
    if isinstance(result, HTTPException):
        return result.code or 200
    return result.status_code if isinstance(result, BaseResponse) else 200


def serialise(status: str, headers: list[tuple[str, str]], body: bytes) -> bytes | None:
    """``None`` if the headers are too large to keep, or are not text."""
    if not _NEVER_REPLAYED.isdisjoint(map(str.lower, dict(headers))):
        hop_by_hop = parse_list_header(", ".join(Headers(headers).getlist("Connection")).lower())
        left_out = _NEVER_REPLAYED.union(hop_by_hop)
        headers = [header for header in headers if header[0].lower() not in left_out]
    try:
        packed = frame((status, headers, body))
    except (TypeError, UnicodeError):
        return None
    return packed if len(packed) - len(body) <= MAX_HEADER_BYTES else None


def revive(stored: bytes | None, response_class: type[Response]) -> Response | None:
    """``None`` if there is none, or it is damaged."""
    try:
        status, headers, body = _decode(stored or b"")
        response = response_class([body], status=status, content_type="")
        # All at once, with no Content-Type but its own. Format 1 stored an Authorization header.
        response.headers[:] = [*(header for header in headers if header[0].lower() != "authorization"), _MARK]
    except (ValueError, msgspec.DecodeError):
        return None
    return response
