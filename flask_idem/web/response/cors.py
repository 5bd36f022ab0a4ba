"""What a page on another origin needs from a replay or a refusal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from flask import Response

from ...runtime.decorators import swapped
from .stored import REPLAYED

#: What Flask-CORS looks up in a request, as ``Reads`` notes it.
READ_BY_CORS = frozenset({"HTTP_*", "HTTP_ORIGIN", "HTTP_ACCESS_CONTROL_REQUEST_PRIVATE_NETWORK"})

_EXPOSED = (REPLAYED, "Retry-After")


def cors_decorator_in(layers: Iterable[Any]) -> Callable[[Response], Response] | None:
    """A copy of the view's ``@cross_origin`` that only adds headers, for replays and refusals."""
    for layer in layers:
        if getattr(layer, "__globals__", {}).get("__package__") == "flask_cors" and hasattr(layer, "__wrapped__"):
            decorator: Callable[[Response], Response] = swapped(layer, layer.__wrapped__, lambda response: response)
            return decorator
    return None


def is_cors(header: tuple[str, str]) -> bool:
    name = header[0].lower()
    return name.startswith("access-control-") or (name, header[1]) == ("vary", "Origin")


def expose_headers(response: Response, origin: str) -> None:
    if response.access_control_allow_origin in ("*", origin):
        exposed = ", ".join(response.headers.getlist("Access-Control-Expose-Headers"))
        known = {name.strip().lower() for name in exposed.split(",")}
        missing = [name for name in _EXPOSED if name.lower() not in known]
        response.headers["Access-Control-Expose-Headers"] = ", ".join(filter(None, [exposed, *missing]))
