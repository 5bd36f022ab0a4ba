"""The script that gives a page's forms their keys: its tag, and the file behind it."""

from __future__ import annotations

import re
from hashlib import sha256
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from flask import current_app, has_request_context, request
from markupsafe import Markup
from werkzeug import Response

from ...options import DEFAULT_KEY, FORM_FIELD

# Without ".js", which a web server in front may look for among its own files.
SCRIPT_PATH = "/_idempotency/script"
_SOURCE = (files(__package__) / "static" / "idempotency.js").read_bytes()
_VERSION = f"v={sha256(_SOURCE).hexdigest()[:12]}"
_ANY_VERSION = re.compile("v=[0-9a-f]{12}")
_TAG = Markup('<script src="{}" data-field="{}" data-header="{}"{}></script>')


def idempotency_script(*, nonce: str | None = None, field: str = FORM_FIELD, header: str = DEFAULT_KEY.name) -> Markup:
    root = request.script_root if has_request_context() else current_app.config["APPLICATION_ROOT"].rstrip("/")
    url = f"{quote(root)}{SCRIPT_PATH}?{_VERSION}"
    return _TAG.format(url, field, header, Markup(' nonce="{}"').format(nonce) if nonce else "")


def script_for(environ: dict[str, Any]) -> Response | None:
    """The script, if this request is for it. Call this where the path ends with ``SCRIPT_PATH``.

    It is served ahead of Flask, so it has no route to list or to clash with, and no login hook turns it away.
    """
    query = environ.get("QUERY_STRING", "")
    # A middleware further in may not have taken the app's prefix off yet. Then only the version in the tag's address
    # tells the script from a route of the app's, such as /files/<path:name>.
    is_ours = environ["PATH_INFO"] == SCRIPT_PATH or _ANY_VERSION.fullmatch(query)
    if not is_ours or environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
        return None
    # During a deploy, a page from another release may ask for a version that this worker lacks.
    caching = "public, max-age=31536000, immutable" if query == _VERSION else "no-cache"
    return Response(_SOURCE, mimetype="text/javascript", headers={"Cache-Control": caching})
