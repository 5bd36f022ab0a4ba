"""The hidden field that gives an HTML form its key."""

from __future__ import annotations

import re
from html.parser import HTMLParser
from uuid import uuid4

from flask import Flask, Response, has_request_context, request, request_finished
from markupsafe import Markup, escape
from werkzeug.http import dump_header, parse_dict_header

from ...options import FORM_FIELD

_INPUT = re.compile(rb"<input\s[^<>]{0,8192}>", re.IGNORECASE)
_HAS_FIELD = "flask_idem.has_field"
# The last digits of each key from the field. The key stays a version 4 UUID, with 90 random bits, so it still fits an
# app's key_pattern and max_key_length. Cached pages outlive a release, so these digits must never change.
_MARK = "f1e1d000"


def idempotency_field(name: str = FORM_FIELD) -> Markup:
    if has_request_context():
        vars(request)[_HAS_FIELD] = True
        # This signal comes after every after_request hook. An app that renders no field never pays for it.
        request_finished.connect(_keep_private)
    key = str(uuid4())[: -len(_MARK)] + _MARK
    # Without autocomplete="off", Firefox puts the old key back into a reloaded form.
    return Markup('<input type="hidden" name="{}" value="{}" autocomplete="off">').format(name, key)


def is_from_field(key: str) -> bool:
    """Whether the key was rendered into a page, which a cache such as Flask-Caching may give to many visitors."""
    return key.endswith(_MARK)


def _keep_private(app: Flask, response: Response) -> None:
    """Visitors who got one copy of the page from a shared cache would all send the same key."""
    if _HAS_FIELD in vars(request):
        directives = parse_dict_header(", ".join(response.headers.getlist("Cache-Control")).lower())
        directives.pop("public", None)
        directives.pop("s-maxage", None)
        if "no-store" not in directives:
            directives["private"] = None
        response.headers["Cache-Control"] = dump_header(directives)


def holds_key(page: bytes, field: str, key: str) -> bool:
    """Whether a page has the form again with the same key, as one that shows the form's errors does."""
    # Only the inputs that mention the key are parsed, since parsing a whole page takes milliseconds.
    if (mention := escape(key).encode()) not in page:
        return False
    for tag in _INPUT.findall(page):
        if mention in tag:
            parser = _Input()
            parser.feed(tag.decode(errors="replace"))
            if parser.found == (field, key):
                return True
    return False


class _Input(HTMLParser):
    found: object = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found = dict(attrs).get("name"), dict(attrs).get("value")
