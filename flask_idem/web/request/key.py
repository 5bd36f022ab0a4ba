"""Where a request's key comes from, and what a key may look like."""

from __future__ import annotations

import re
from typing import Any
from uuid import UUID

from flask import Request, current_app
from msgspec import MsgspecError

from ...errors import IdempotencyError
from ...options import FORM_FIELD, KeySource, Policy
from .body import Body
from .fingerprint import MAX_PARSED_BYTES
from .formdata import MAX_KEY_BYTES
from .jsondata import excerpt, is_dense

PATTERN_SECONDS = 0.1
#: JSON or a form is read into memory to find a key in it.
MAX_SEARCHED_BYTES = 32 * 2**20
FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")

_FORM_WAIT_SECONDS = 5.0
_PLACES = {
    "header": "the {} header",
    "json": "the JSON member {}",
    "route": "the URL",
    "form": "the form field {}",
    "function": "the place that this API documents",
}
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
    values: list[str] = []
    for source in policy.key:
        for variable in source.variables:
            # dict.get goes past the environ's own get(), which would note that the app had read this header.
            if (value := dict.get(request.environ, variable)) is not None:
                values += [value] if _BARE.fullmatch(value) else _parse_header(value)
        if source.kind != "header":
            values = _outside_headers(source, policy, request, body)
        if values:
            break
    else:
        return None

    key = values[0]
    if len(set(values)) > 1:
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
    return key, source


def wait_for(policy: Policy, source: KeySource) -> float:
    """How long a duplicate waits. A form's does by default, so that a double click lands on the result page."""
    if policy.wait is not None:
        return policy.wait
    return _FORM_WAIT_SECONDS if source.kind == "form" else 0.0


def places_of(policy: Policy) -> str:
    """For the sentence "Send it in ..."."""
    return " or ".join(_PLACES[source.kind].format(source.name) for source in policy.key)


def _outside_headers(source: KeySource, policy: Policy, request: Request, body: Body) -> list[str]:
    """The keys in a form, the URL, the JSON body or what a function returns."""
    value: object = None
    if source.kind == "form":
        return _in_form(source.name, request, body)
    if source.kind == "route":
        value = (request.view_args or {}).get(source.name)
    elif source.function is not None:
        body.load(request)
        value = current_app.ensure_sync(source.function)()
    # Where the key has several places, a body that is not JSON is no mistake.
    elif (request.is_json or len(policy.key) == 1) and (size := body.load(request)):
        value = _in_json(_searched(body, size).read(), source.name.split("."))

    if value is None:
        return []
    if isinstance(value, str):
        return [str.__str__(value)]
    if isinstance(value, (int, UUID)) and not isinstance(value, bool):
        return [str(value)]
    raise _invalid(f"must be text or a whole number, not {type(value).__name__}")


def _searched(body: Body, size: int) -> Body:
    if size > MAX_SEARCHED_BYTES:
        raise IdempotencyError(
            "request_too_large", f"A body that holds the key may have up to {MAX_SEARCHED_BYTES} bytes."
        )
    return body


def _in_json(data: bytes, path: list[str]) -> object:
    try:
        # The app's own parser has the last word, so that the key is the one that the view sees.
        if len(data) > MAX_PARSED_BYTES or is_dense(data):
            return current_app.json.loads(excerpt(data, path))
        value = current_app.json.loads(data)
    except (ValueError, MsgspecError, RecursionError):
        raise _invalid("can't be read, because the body is not JSON") from None
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def _in_form(name: str, request: Request, body: Body) -> list[str]:
    """The values that ``request.form`` has for this field. Asking it would leave the view's ``get_data()`` empty."""
    if request.mimetype not in FORM_TYPES:
        return []
    size = body.load(request)
    if request.mimetype == "multipart/form-data":
        try:
            parts = body.parts(request.mimetype_params.get("boundary", ""), request.max_form_parts)
        except ValueError:  # To Flask, a malformed form is an empty one.
            return []
        return [part.text for part in parts if part.name == name and part.text is not None]
    # The fields come as Latin-1. Flask reads them as UTF-8, and leaves any other byte percent-encoded.
    wanted = name.encode().decode("latin-1")
    values = [value.encode("latin-1") for field, value in _searched(body, size).fields if field == wanted]
    if sum(map(len, values)) > MAX_KEY_BYTES:
        raise _invalid("is too long")
    return [value.decode(errors="werkzeug.url_quote") for value in values]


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


def _invalid(problem: str) -> IdempotencyError:
    return IdempotencyError("key_invalid", f"The idempotency key {problem}.")
