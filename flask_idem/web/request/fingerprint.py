"""Whether two requests are the same: a hash of what a request says, not of how it is spelled."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from operator import itemgetter
from typing import Any

import msgspec
from flask import Request, current_app

from ...core.digests import digest
from ...errors import ConfigurationError, IdempotencyError
from .body import Body
from .formdata import parse_media, sorted_fields
from .jsondata import canonical, is_dense, sorted_json

MAX_PARSED_BYTES = 8 * 2**20

_CSRF_FIELD = re.compile(r"(?:^|[-_])[cx]srf(?:[-_]?token)?$|^csrfmiddlewaretoken$", re.IGNORECASE)
_parse_media = lru_cache(64)(parse_media)


def take_fingerprint(
    how: object, request: Request, path: str, body: Body, size: int, *, format_1: bool = False
) -> bytes:
    """Format 1 parsed even dense JSON."""
    if how is False:
        return digest(host_name(request.host))
    if callable(how):
        return digest(request.method, host_name(request.host), path, _chosen(how))
    media, boundary = _parse_media(request.environ.get("CONTENT_TYPE", "")) if size else (("", ()), "")
    if how == "content":
        query, content = query_of(request), _content(media[0], boundary, body, size, format_1)
    else:
        query, content = request.query_string, None
    return digest(request.method, host_name(request.host), path, query, media, content or ("bytes", _hash(body)))


@lru_cache(64)
def host_name(host: str) -> str:
    return re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1)


def path_of(request: Request) -> str:
    path, rule = request.path, request.url_rule
    # With or without its last slash, such a path is one resource.
    if rule is not None and not rule.strict_slashes and "<path:" not in rule.rule:
        path = path.removesuffix("/") or "/"
    return request.root_path + path


def query_of(request: Request) -> object:
    try:
        return sorted_fields(request.query_string) if request.query_string else []
    except ValueError as error:  # Not compared as bytes, since the query may be part of the stored name.
        raise IdempotencyError("request_too_large", f"The query has {error}.") from None


def _chosen(function: Callable[[], object]) -> bytes:
    value = current_app.ensure_sync(function)()
    try:
        return sorted_json(value)
    except TypeError as error:
        message = f"The fingerprint function must return text, bytes, numbers, lists or dicts with text keys: {error}"
        raise ConfigurationError(message) from error


def _content(media_type: str, boundary: str, body: Body, size: int, format_1: bool) -> tuple[str, object] | None:
    """``None`` where the body has to be compared as bytes."""
    if media_type == "multipart/form-data" and boundary and (parts := body.parts(boundary)) is not None:
        return "multipart", [part.packed for part in sorted(_without_csrf(parts), key=itemgetter(0))]
    if size > MAX_PARSED_BYTES:
        return None
    try:
        if media_type == "application/json" or media_type.endswith("+json"):
            data = body.read()
            return ("json", sha256(canonical(data)).digest()) if format_1 or not is_dense(data) else None
        if media_type == "application/x-www-form-urlencoded":
            return "form", _without_csrf(sorted_fields(body.read()))
    except (ValueError, ArithmeticError, msgspec.MsgspecError, RecursionError):
        pass
    return None


def _without_csrf(fields: list[Any]) -> list[Any]:
    own_name = current_app.config.get("WTF_CSRF_FIELD_NAME")
    # The substring test spares a large form the pattern, which is slow to fail.
    return [f for f in fields if f[0] != own_name and not ("srf" in f[0].lower() and _CSRF_FIELD.search(f[0]))]


def _hash(body: Body) -> bytes:
    content = sha256()
    for chunk in body.chunks():
        content.update(chunk)
    return content.digest()
