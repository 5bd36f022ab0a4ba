"""Who may use the console, from which pages, and what a browser may do with its answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from flask import Response, current_app, g, request

from .problems import Problem

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under "no-referrer", a browser would send our own forms with "Origin: null".
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Visitor(NamedTuple):
    name: str
    may_act: bool


def visitor() -> Visitor | None:
    """``None`` unless this request has been admitted."""
    admitted: Visitor | None = g.get("_idem_console_visitor")
    return admitted


def admit(authorize: Callable[[], str | None], read_only: bool) -> None:
    g._idem_console_visitor = None  # An app context, and so ``g``, may outlive a request.
    name = current_app.ensure_sync(authorize)()
    if not name:
        raise Problem(403, "You may not use this console", "Sign in as an operator, and load this page again.")
    if not isinstance(name, str):  # A redirect to a login page is true, and must not let anyone in.
        raise TypeError(f"authorize returned a {type(name).__name__}. Return a name or None, or call abort().")
    # A GET has an Origin if a script sent it. The app's CORS settings must not let another site read these pages.
    if (request.method not in ("GET", "HEAD") or request.origin) and not _is_from_this_origin():
        raise Problem(403, "This request came from another site", "Nothing was done. Use the console's own pages.")
    g._idem_console_visitor = Visitor(name, may_act=not read_only)


def _is_from_this_origin() -> bool:
    """No page can set either header, so this needs no session. Over plain HTTP, a browser sends only ``Origin``."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    try:
        origin = urlsplit(request.origin or "")
    except ValueError:
        return False
    # Behind a proxy that ends TLS, the app may take an https request for an http one.
    return origin.scheme in ("https", request.scheme) and origin.netloc.lower() == request.host.lower()


def csrf_fields() -> dict[str, str]:
    """What Flask-WTF's ``CSRFProtect`` wants in a form, if the app has that."""
    name = current_app.config.get("WTF_CSRF_FIELD_NAME")
    make_token = current_app.jinja_env.globals.get("csrf_token")
    return {name: make_token()} if name and callable(make_token) else {}


def add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
