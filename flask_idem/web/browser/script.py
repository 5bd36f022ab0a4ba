"""The script that gives a page's forms their keys: its tag, and the serving of it and our other files."""

from __future__ import annotations

import re
from typing import Any

from flask import current_app, has_request_context, request
from markupsafe import Markup
from werkzeug import Response

from ...assets import ASSETS, SCRIPT
from ...options import DEFAULT_KEY, FORM_FIELD

_ANY_VERSION = re.compile("v=[0-9a-f]{12}")
_TAG = Markup('<script src="{}" data-field="{}" data-header="{}"{}></script>')


def idempotency_script(*, nonce: str | None = None, field: str = FORM_FIELD, header: str = DEFAULT_KEY.name) -> Markup:
    root = request.script_root if has_request_context() else current_app.config["APPLICATION_ROOT"].rstrip("/")
    return _TAG.format(SCRIPT.url(root), field, header, Markup(' nonce="{}"').format(nonce) if nonce else "")


def asset_for(environ: dict[str, Any]) -> Response | None:
    """Our file, if this request is for one.

    It is served ahead of Flask, so it has no route to list or to clash with, and no login hook turns it away.
    """
    asset = next((asset for asset in ASSETS if environ["PATH_INFO"].endswith(asset.path)), None)
    if asset is None:
        return None
    query = environ.get("QUERY_STRING", "")
    # A middleware further in may not have taken the app's prefix off yet. Then only the version in the tag's address
    # tells our file from a route of the app's, such as /files/<path:name>.
    is_ours = environ["PATH_INFO"] == asset.path or _ANY_VERSION.fullmatch(query)
    if not is_ours or environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
        return None
    # During a deploy, a page from another release may ask for a version that this worker lacks.
    caching = "public, max-age=31536000, immutable" if query == asset.version else "no-cache"
    return Response(asset.source, mimetype=asset.mimetype, headers={"Cache-Control": caching})
