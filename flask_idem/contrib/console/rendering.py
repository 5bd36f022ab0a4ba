"""The console's own Jinja environment. No setting or template of the app can turn its escaping off."""

from __future__ import annotations

import json
import time
from datetime import datetime
from typing import Any

from flask import Response, request, url_for
from jinja2 import Environment, PackageLoader, StrictUndefined

from flask_idem import AGES, CAUSES

from . import wording
from .guard import csrf_fields, visitor

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def render(template: str, status: int = 200, **values: Any) -> Response:
    notice = wording.NOTICES.get(request.args.get("did", ""))
    page = _environment.get_template(template).render({"visitor": visitor(), "notice": notice, "query": "", **values})
    # A caller's text may have a lone surrogate.
    return Response(page.encode(errors="replace"), status, content_type="text/html; charset=utf-8")


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= size), ("s", 1))
    return f"{int(max(seconds, 0) // size)} {unit}"


def age(moment: datetime | float) -> str:
    return duration(time.time() - (moment.timestamp() if isinstance(moment, datetime) else moment))


def shown(value: object, limit: int = 4000) -> str:
    """As JSON where it can be, since that is how an operator types a result."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}…"


_environment = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_environment.filters.update(age=age, duration=duration, shown=shown, number="{:,}".format)
_environment.globals.update(
    AGE_LABELS=[*(f"< {duration(limit)}" for limit in AGES), "older"],
    CAUSES=CAUSES,
    csrf_fields=csrf_fields,
    url_for=url_for,
    wording=wording,
)
