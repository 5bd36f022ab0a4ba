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
from werkzeug.exceptions import HTTPException

from ...core.digests import digest
from ...errors import ConfigurationError
from .body import Body
from .formdata import parse_media, sorted_fields
from .jsondata import NEVER_DENSE_BYTES, is_dense
from .parsed_json import ParsedJSON

MAX_PARSED_BYTES = 8 * 2**20

_CSRF_FIELD = re.compile(r"(?:^|[-_])[cx]srf(?:[-_]?token)?$|^csrfmiddlewaretoken$", re.IGNORECASE)
_parse_media = lru_cache(64)(parse_media)
_sorted_json = msgspec.json.Encoder(order="sorted").encode


def take_fingerprint(
    how: object, request: Request, path: str, body: Body, size: int, *, format_1: bool = False
) -> bytes:
    """``how`` is the ``fingerprint`` option. With ``format_1`` even dense JSON is parsed, as version 0.1.0 did."""
    host = host_name(request.host)
    if how is False:
        return digest(host)
    if callable(how):
        return digest(request.method, host, path, _chosen(how))
    media, boundary = _parse_media(dict.get(request.environ, "CONTENT_TYPE", "") if size else "")
    if how == "bytes":
        return digest(request.method, host, path, request.query_string, media, _as_bytes(body))
    query = query_of(request) if request.query_string else []
    content = _content(request, media[0], boundary, body, size, format_1) or _as_bytes(body)
    return digest(request.method, host, path, query, media, content)


@lru_cache(64)
def host_name(host: str) -> str:
    return re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1)


def path_of(request: Request) -> str:
    path = request.path
    rule = request.url_rule
    # On a rule without strict slashes, /orders and /orders/ are one resource.
    if rule is not None and not rule.strict_slashes and "<path:" not in rule.rule:
        path = path.removesuffix("/") or "/"
    return request.root_path + path


def query_of(request: Request) -> object:
    """A query with too many fields is refused. It can't be compared as bytes, since it may be in the stored name."""
    return sorted_fields(request.query_string)


def _chosen(function: Callable[[], object]) -> bytes:
    value = current_app.ensure_sync(function)()
    try:
        return _sorted_json(value)
    except TypeError as error:
        message = f"The fingerprint function must return text, bytes, numbers, lists or dicts with text keys: {error}"
        raise ConfigurationError(message) from error


def _content(request: Request, media_type: str, boundary: str, body: Body, size: int, format_1: bool) -> object:
    """``None`` where the body has to be compared as bytes: it has another type, is malformed, or is past a limit."""
    try:
        if media_type == "multipart/form-data":
            parts = sorted(_without_csrf(body.parts(boundary)), key=itemgetter(0))
            return "multipart", [part.packed for part in parts]
        if size > MAX_PARSED_BYTES:
            return None
        if media_type == "application/x-www-form-urlencoded":
            return "form", _without_csrf(body.fields)
        if media_type == "application/json" or media_type.endswith("+json"):
            data = body.read()
            if size <= NEVER_DENSE_BYTES or format_1 or not is_dense(data):
                return "json", sha256(_sorted_json(ParsedJSON().parse_for(request, data))).digest()
    except (ValueError, ArithmeticError, RecursionError, msgspec.MsgspecError, HTTPException):
        pass
    return None


def _without_csrf(fields: list[Any]) -> list[Any]:
    own_name = current_app.config.get("WTF_CSRF_FIELD_NAME")
    # The substring test spares a large form the pattern, which is slow to fail.
    return [f for f in fields if f[0] != own_name and not ("srf" in f[0].lower() and _CSRF_FIELD.search(f[0]))]


def _as_bytes(body: Body) -> object:
    content = sha256()
    for chunk in body.chunks():
        content.update(chunk)
    return "bytes", content.digest()
