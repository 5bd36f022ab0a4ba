"""Where a request's key comes from, and what a key may look like."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from flask import Request, current_app
from msgspec import MsgspecError

from ...errors import IdempotencyError
from ...options import FORM_FIELD, KeySource, Policy
from .body import Body
from .formdata import MAX_KEY_BYTES, fields_named, read_parts
from .jsondata import excerpt, is_dense

PATTERN_SECONDS = 0.1
#: A shorter key may be a counter or an order number, which two strangers can share.
UNGUESSABLE_LENGTH = 20

_FORM_WAIT_SECONDS = 5.0
# Visible ASCII, less quotes and commas.
_BARE = re.compile(r"[!#-&(-+\--~]+")


def from_header(name: str) -> KeySource:
    """Take the key from a header, bare or quoted: ``@idempotent(key=from_header("Webhook-Id"))``.

    :raises ConfigurationError: ``name`` is no header's name.
    """
    return KeySource("header", name)


def from_json(path: str) -> KeySource:
    """Take the key from the JSON body: ``@idempotent(key=from_json("order.ref"))``.

    :param path: Members' names, with dots between them. A number indexes a list, as in ``"events.0.id"``.
    """
    return KeySource("json", path)


def from_route(name: str) -> KeySource:
    """Take the key from a variable of the URL rule: ``@idempotent(key=from_route("ref"))`` under ``/orders/<ref>``."""
    return KeySource("route", name)


def from_form(name: str = FORM_FIELD) -> KeySource:
    """Take the key from a form: ``@idempotent(key=from_form())``. A duplicate then waits five seconds by default.

    :param name: The field. By default, the one that ``idempotency_field()`` and ``idempotency_script()`` add.
    """
    return KeySource("form", name)


def read_key(policy: Policy, request: Request, body: Body) -> tuple[str, KeySource] | None:
    """The request's key, from the first source that has one. A malformed one is refused."""
    for source in policy.key:
        if source.kind == "json" and len(policy.key) > 1 and not request.is_json:
            continue
        if values := _KINDS[source.kind].find(source, request, body):
            return _checked(values, policy), source
    return None


def wait_for(policy: Policy, source: KeySource) -> float:
    """A double click should land on the result page."""
    return _FORM_WAIT_SECONDS * (source.kind == "form") if policy.wait is None else policy.wait


def places_of(policy: Policy) -> str:
    """For the sentence "Send it in ..."."""
    return " or ".join(_KINDS[source.kind].place.format(source.name) for source in policy.key)


def _checked(values: list[Any], policy: Policy) -> str:
    key = values[0] if type(values[0]) is str else _as_text(values[0])
    if len(values) > 1 and any(_as_text(value) != key for value in values):
        raise _invalid("is given twice, with different values")
    if len(key) > policy.max_key_length:
        raise _invalid(f"is longer than {policy.max_key_length} characters")
    if not key.strip():
        raise _invalid("is blank")
    if not key.isprintable():
        raise _invalid("has a character that can't be printed")
    if (pattern := policy.key_pattern) is not None:
        try:
            matches = pattern.fullmatch(key, timeout=PATTERN_SECONDS)
        except TimeoutError:
            raise _invalid("took too long to check against the pattern") from None
        if not matches:
            raise _invalid(f"does not match the pattern {pattern.pattern}")
    return key


def _in_header(source: KeySource, request: Request, body: Body) -> list[Any]:
    keys = []
    for variable in source.variables:
        # Past the environ's own get(), since this is not the app reading a header.
        if (value := dict.get(request.environ, variable)) is not None:
            keys += [value] if _BARE.fullmatch(value) else _parse_header(value)
    return keys


def _in_json(source: KeySource, request: Request, body: Body) -> list[Any]:
    if not body.load(request):
        return []
    data, path = body.read(), source.name.split(".")
    try:
        if is_dense(data):
            data, path = excerpt(data, path), []
        # The app's own parser, so that the key is the one that the view sees.
        value = current_app.json.loads(data)
    except (ValueError, MsgspecError, RecursionError):
        raise _invalid("can't be read, because the body is not JSON") from None
    for step in path:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return [] if value is None else [value]


def _in_route(source: KeySource, request: Request, body: Body) -> list[Any]:
    value = (request.view_args or {}).get(source.name)
    return [] if value is None else [value]


def _in_form(source: KeySource, request: Request, body: Body) -> list[Any]:
    if request.mimetype not in FORM_TYPES:
        return []
    # Not request.form, after which the view's get_data() would be empty.
    body.load(request)
    if request.mimetype == "multipart/form-data":
        return _in_parts(source.name, body, request.mimetype_params.get("boundary", ""))
    fields = b"".join(islice(fields_named(source.name, body.read()), MAX_KEY_BYTES))
    if len(fields) > MAX_KEY_BYTES:
        raise _invalid("is too long")
    _, form, _ = request.make_form_data_parser().parse(io.BytesIO(fields), request.mimetype, len(fields))
    return form.getlist(source.name)


def _in_parts(name: str, body: Body, boundary: str) -> list[Any]:
    if not boundary:
        return []
    # Where there are too many parts to keep, they are gone through once more.
    parts = body.parts(boundary) or read_parts(body.chunks(), boundary)
    try:
        return [part.text for part in parts if part.name == name and part.text is not None]
    except ValueError:  # To Flask, a malformed form is an empty one.
        return []


def _from_function(source: KeySource, request: Request, body: Body) -> list[Any]:
    assert source.function is not None
    body.load(request)
    value = current_app.ensure_sync(source.function)()
    return [] if value is None else [value]


class _Kind(NamedTuple):
    #: Every value that the request gives as its key.
    find: Callable[[KeySource, Request, Body], list[Any]]
    place: str


FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
_KINDS = {
    "header": _Kind(_in_header, "the {} header"),
    "json": _Kind(_in_json, "the JSON member {}"),
    "route": _Kind(_in_route, "the URL"),
    "form": _Kind(_in_form, "the form field {}"),
    "function": _Kind(_from_function, "the place that this API documents"),
}


def _parse_header(value: str) -> list[Any]:
    """WSGI joins a repeated header with commas, so this is a list."""
    if len(value) > MAX_KEY_BYTES:
        raise _invalid("is too long")
    if '"' not in value:
        keys = [item.strip(" \t") for item in value.split(",")]
        if all(_BARE.fullmatch(key) for key in keys) or keys == [""]:
            return keys
        raise _invalid("must be visible ASCII without spaces, commas or quotes, or else a quoted string")
    import http_sf

    try:
        items: Any = http_sf.parse(value.strip(" \t").encode("ascii"), tltype="list")
    except ValueError:
        items = None
    if not items or any(type(item) is not str for item, _ in items):
        raise _invalid("is not a well-formed quoted string")
    return [item for item, _ in items]


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (int, UUID)) and not isinstance(value, bool):
        return str(value)
    raise _invalid(f"must be text or a whole number, not {type(value).__name__}")


def _invalid(problem: str) -> IdempotencyError:
    return IdempotencyError("key_invalid", f"The idempotency key {problem}.")
