"""Whether an exception from a view refuses the request, or is a failure that a handler only happens to catch."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from typing import Any

from flask import Flask, Request
from werkzeug.exceptions import HTTPException

from ...errors import IdempotencyError

_MAX_CAUSES = 20


def is_abort(error: BaseException) -> bool:
    return isinstance(error, HTTPException) or _is_from(error, "apiflask.exceptions", "starlette.exceptions")


def status_outside_flask(error: BaseException) -> int | None:
    """The status with which an ASGI app around Flask answers this error. Connexion raises each abort again as one."""
    return getattr(error, "status_code", None) if _is_from(error, "starlette.exceptions") else None


def _is_from(error: BaseException, *modules: str) -> bool:
    return any(cls.__module__ in modules for cls in type(error).__mro__)


def declining_statuses(app: Flask, request: Request, error: BaseException, from_function: bool) -> Container[int]:
    """An abort counts as its response. Another exception is a refusal only if its own handler says so with a 4xx."""
    if isinstance(error, IdempotencyError) or not isinstance(error, Exception):
        return ()
    if is_abort(error):
        return range(100, 600)
    return range(400, 500) if from_function and _has_own_handler(app, request, error) else ()


def _has_own_handler(app: Flask, request: Request, error: Exception) -> bool:
    kind = type(error)
    # Flask-RESTX and Flask-RESTful put their own lookups in front of Flask's.
    route = app.handle_user_exception
    while isinstance(route, partial) and route.args:
        api: Any = getattr(route.func, "__self__", None)
        route = route.args[0]
        if request.endpoint and hasattr(api, "owns_endpoint") and api.owns_endpoint(request.endpoint):
            tables = [getattr(owner, "error_handlers", {}) for owner in (api, *getattr(api, "namespaces", ()))]
            handled = next((cls for table in tables for cls in table if issubclass(kind, cls)), None)
            if handled is not None or kind.__name__ in getattr(api, "errors", ()):
                return handled is None or _is_meant_for(app, handled, error)
    for scope in (*request.blueprints, None):
        handlers = app.error_handler_spec.get(scope, {}).get(None, {})
        if handled := next((cls for cls in kind.__mro__ if cls in handlers), None):
            return _is_meant_for(app, handled, error)
    return False


def _is_meant_for(app: Flask, handled: type, error: Exception) -> bool:
    """A handler for ``StripeError`` also gets a timeout, and one for ``ValueError`` a provider's broken JSON."""
    if handled is type(error):
        return handled is not Exception
    is_apps_own = type(error).__module__.partition(".")[0] == app.import_name.partition(".")[0]
    return handled.__module__ != "builtins" and is_apps_own and not _is_from_network(error)


def _is_from_network(error: BaseException | None) -> bool:
    for _ in range(_MAX_CAUSES):
        if error is None or isinstance(error, (ConnectionError, TimeoutError)):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, (ConnectionError, TimeoutError))
