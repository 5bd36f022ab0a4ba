"""Four methods of the app are wrapped, and each hands a covered request to its gate.

``wsgi_app`` ends the request's claim on every way out, before the first byte of a buffered response.
``full_dispatch_request`` sees the request before the app's hooks do, and makes its gate. ``dispatch_request`` stands
outside all of the view's decorators, where a response is copied and a replay put in. ``process_response`` has the
``after_request`` hooks, and saves the session.

A framework may have kept ``wsgi_app`` from before we wrapped it. ``unwrapped.py`` ends the claims of its requests.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import GeneratorType
from typing import Any

import flask
from flask import Flask, Request, Response

from ..assets import FOLDER
from ..core.errors import ConfigurationError
from ..core.outages import summarise
from ..current import GATE, HANDLES_HALTS, RUN, attach_gate, get_request, writes_of_request
from ..errors import IdempotencyError, refusal_in
from ..runtime.reporter import Reporter
from ..stores.base import StoreError
from ..stores.watching import watch_writes
from .browser.script import asset_for
from .declaring.guards import NOT_DISPATCHED
from .declaring.startup import WebRuntime
from .gate import Gate, gate_of
from .request.body import Body
from .request.incoming import Incoming
from .request.session import SentSession
from .response import answers, wsgi
from .response.cors import is_cors
from .route import GatedRoute
from .unwrapped import NO_TRANSACTION, dispatch_unwrapped

# A list in the environ, where dispatch leaves the request's gate. Unlike a plain value, it survives a copy of the
# environ by a middleware inside ours.
_SLOT = "flask_idem.gate"
_NOT_COMMITTED = "The request's changes may not have been saved. Retry shortly, with the same key."
_DISPATCHED_AGAIN = "This view is idempotent, but its request was dispatched twice, or after it had been answered."
_get_session: Callable[[], Any] = flask.session._get_current_object  # type: ignore[attr-defined]


def wrap_app(app: Flask, runtime: WebRuntime) -> None:
    is_flasks_own = getattr(app.dispatch_request, "__func__", None) is Flask.dispatch_request
    vars(app).update(
        wsgi_app=partial(_serve, runtime, app.wsgi_app),
        full_dispatch_request=partial(_full_dispatch, runtime, app.full_dispatch_request),
        dispatch_request=partial(_dispatch, runtime, app.dispatch_request, is_flasks_own),
        process_response=partial(_process, app.process_response),
    )


def _serve(runtime: WebRuntime, app: Callable[..., Any], environ: dict[str, Any], start_response: Any) -> Any:
    if FOLDER in environ.get("PATH_INFO", "") and (asset := asset_for(environ)):
        return asset(environ, start_response)
    slot: list[Gate | None] = []
    environ[_SLOT] = slot
    held = wsgi.HeldStart(start_response) if runtime.may_commit else None
    try:
        body = app(environ, held or start_response)
        if not slot and type(body) is GeneratorType:
            body = wsgi.started(body)
    except BaseException as error:
        if slot and (gate := slot.pop()):
            gate.end_after(error)
        raise
    finally:
        slot.append(None)  # Nothing would end the claim of a dispatch after this, so that is refused.

    if len(slot) > 1 and (gate := slot.pop(0)):
        try:
            gate.finish()
        except BaseException as error:
            gate.close(drain=False)
            wsgi.close_body(body)
            if not isinstance(error, StoreError):
                raise
            return _refusal_of_commit(runtime, environ, held)(environ, start_response)
        if gate.needs_closing:
            body = wsgi.Closing(body, partial(gate.close, drain=True), gate.abandon)
    if held is not None:
        held.release()
    return body


def _refusal_of_commit(runtime: WebRuntime, environ: dict[str, Any], held: wsgi.HeldStart | None) -> Any:
    """Takes the place of a response whose transaction did not commit."""
    refusal = IdempotencyError("store_unavailable", _NOT_COMMITTED)
    refusal.docs_url = runtime.docs_url
    response = refusal.get_response(environ)
    response.headers.extend(filter(is_cors, held.headers) if held else ())
    return response


def _full_dispatch(runtime: WebRuntime, with_hooks: Callable[..., Any], *args: Any) -> Any:
    """Make the gate before the app's hooks, which may read the body, change the session or write to a database."""
    request = get_request()
    vars(request).setdefault(RUN)
    vars(request)[HANDLES_HALTS] = True
    if not runtime.serving:
        runtime.start_serving()
    app = runtime.app
    place: tuple[Any, str] = request.endpoint, request.method
    if (route := runtime.gated.get(place)) is None:
        return _refusing_halts(app, with_hooks, args)
    slot = request.environ.get(_SLOT)
    try:
        gate = _make_gate(route, request, place, slot)
    except Exception as error:
        _fail_unless_observed(route, place, error)
        return _refusing_halts(app, with_hooks, args)
    attach_gate(request, gate)
    if slot is None:
        return dispatch_unwrapped(gate, partial(_refusing_halts, app, with_hooks, args), args)
    slot.append(gate)
    with gate:
        return _refusing_halts(app, with_hooks, args)


def _make_gate(route: GatedRoute, request: Request, place: tuple[str, str], slot: list[Gate | None] | None) -> Gate:
    plan = route.plan
    if slot or gate_of(request):
        raise ConfigurationError(_DISPATCHED_AGAIN)
    if slot is None and plan.policy.transaction:
        raise ConfigurationError(NO_TRANSACTION)
    body = Body(request, plan.policy.max_request_bytes, route.app.config["MAX_CONTENT_LENGTH"])
    incoming = Incoming(request, request.environ, body, SentSession.of(_get_session()))
    route.recogniser.watch(incoming)
    return Gate(route, incoming, watch_writes(writes_of_request), Reporter(route.app, *place, plan.is_enforced))


def _fail_unless_observed(route: GatedRoute, place: tuple[str, str], error: Exception) -> None:
    """The request can have no gate. If it is only observed, it runs as it would without us."""
    if route.plan.is_enforced:
        raise error
    attach_gate(get_request(), None)
    reporter = Reporter(route.app, *place, enforced=False)
    reporter.unprotected("not_reached")
    reporter.warn(f"would have failed: {summarise(error)}")


def _refusing_halts(app: Flask, with_hooks: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """For a workflow that is pending in a hook, or in a view with no gate."""
    try:
        return with_hooks(*args)
    except BaseException as error:
        if (refusal := refusal_in(error)) is None:
            raise
    finalize: Callable[..., Response] = app.finalize_request
    return finalize(*args, answers.render(app, get_request(), refusal))


def _dispatch(runtime: WebRuntime, run_view: Callable[..., Any], is_flasks_own: bool, *args: Any) -> Any:
    request = get_request()
    if gate := gate_of(request):
        return gate.dispatch(partial(run_view, *args), is_flasks_own)
    if not runtime.serving:
        runtime.start_serving()
    place: tuple[Any, str] = request.endpoint, request.method
    if (route := runtime.gated.get(place)) and GATE not in vars(request):
        _fail_unless_observed(route, place, ConfigurationError(NOT_DISPATCHED))
    return run_view(*args)


def _process(after_hooks: Callable[..., Response], *args: Any) -> Response:
    """The last argument is the response. Flask 3.2 passes its context before that."""
    request = get_request()
    vars(request).pop(HANDLES_HALTS, None)
    if gate := gate_of(request):
        return gate.process(partial(after_hooks, *args[:-1]), args[-1])
    return after_hooks(*args)
