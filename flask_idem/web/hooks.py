"""Puts a gate into Flask's dispatch of each covered request, by wrapping four methods of the one app object."""

from __future__ import annotations

from typing import Any

from flask import Flask
from werkzeug import Response

from ..current import RUN, get_request
from ..errors import ConfigurationError
from .declaring.entrances import GATE, current_gate
from .declaring.guards import NOT_THROUGH_WSGI
from .middleware import SLOT
from .site import Site
from .visit import Visit


def wrap_dispatch(app: Flask, site: Site) -> None:
    with_hooks, hooks, without_hooks = app.full_dispatch_request, app.preprocess_request, app.dispatch_request
    is_flasks_own = getattr(without_hooks, "__func__", None) is Flask.dispatch_request
    answer_failure = app.handle_exception
    uncovered = site.uncovered_endpoints

    def full_dispatch_request(*args: Any) -> Any:
        request = get_request()
        rule = request.url_rule
        vars(request).setdefault(RUN)
        if rule and rule.endpoint in uncovered:
            return with_hooks(*args)
        route = site.gated_route(rule.endpoint if rule else None, request.method)
        if route is None:
            return with_hooks(*args)
        slot = request.environ.get(SLOT)
        if slot != []:
            raise ConfigurationError(NOT_THROUGH_WSGI)
        visit = vars(request)[GATE] = Visit(app, site.logins, route, request)
        slot.append(visit)
        try:
            response = with_hooks(*args)
        except Exception:
            visit.note_failure()
            raise
        visit.note_response(response)
        return response

    def preprocess_request(*args: Any) -> Any:
        answer: Any = True
        try:
            answer = hooks(*args)
            return answer
        finally:
            if answer is not None and (visit := current_gate()):
                visit.leave_view()

    def dispatch_request(*args: Any) -> Any:
        request = get_request()
        rule = request.url_rule
        if rule and rule.endpoint not in uncovered:
            if visit := vars(request).get(GATE):
                return visit.dispatch(without_hooks, args, is_flasks_own)
            if site.gated_route(rule.endpoint, request.method):
                raise ConfigurationError(NOT_THROUGH_WSGI)
        return without_hooks(*args)

    def handle_exception(*args: Any) -> Any:
        response = answer_failure(*args)
        if (visit := current_gate()) and visit.attempt is not None and isinstance(response, Response):
            visit.attempt.follow_response(response)  # The hooks and the session may have put cookies on this 500.
        return response

    vars(app).update(
        full_dispatch_request=full_dispatch_request,
        preprocess_request=preprocess_request,
        dispatch_request=dispatch_request,
        handle_exception=handle_exception,
    )
