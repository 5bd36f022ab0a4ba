"""The WSGI variables in which a middleware or a server's login module may have put the caller."""

from __future__ import annotations

import re
from dataclasses import is_dataclass
from functools import lru_cache
from uuid import UUID, uuid4

from ...request.headers import sounds_changing
from ...request.session import describe

_CLOCK_OR_THREAD = re.compile(r"_(START(ED)?|BEG[AI]N|ELAPSED|DEADLINE|CLOCK|AT|T0|[MN]S|THREAD|PID)(_|$)")
_SERVERS_OWN = re.compile(
    r"(HTTP|SSL|CONTENT|REQUEST|SCRIPT|PATH|QUERY|SERVER|REMOTE|RAW|DOCUMENT|GATEWAY|UWSGI|UNIQUE)_|HTTPS$|"
    r"(wsgi|werkzeug|flask|flask_idem|gunicorn|uwsgi|mod_wsgi|waitress|opentelemetry[\w-]*)\."
)


@lru_cache(256)
def may_name_caller(variable: str) -> bool:
    """Of an environ's names that are no headers: those that a middleware or a server's login module may have set."""
    words = "_" + re.sub(r"\W", "_", variable).upper()
    return not (_SERVERS_OWN.match(variable) or sounds_changing(words) or _CLOCK_OR_THREAD.search(words))


def id_in(value: object) -> str | None:
    """``None`` for what would differ on every try, as a time or a tracing span does."""
    try:
        if type(value) is dict or isinstance(value, tuple) or is_dataclass(value):
            return describe(value)
        value = getattr(value, "id", value)
    except Exception:
        return uuid4().hex  # It has an id that can't be had, so no retry can show the same.
    return describe(value) if isinstance(value, (str, bytes, int, UUID)) else None
