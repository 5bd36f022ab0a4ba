"""Where a route's gate stands, and where its view begins.

Each of the two is an entrance: a wrapper that is known by an id. An ``@idempotent`` below ``@route`` is one
already. Start-up adds one just around the app's own function.
"""

from __future__ import annotations

import logging
from types import FunctionType, MethodType
from typing import Any

from flask import Flask, has_request_context
from flask.views import MethodView

from ...errors import ConfigurationError
from ...runtime.decorators import has_way_in, hides_a_function, layers_of, originals, swapped
from ..response.cors import cors_decorator_in
from ..route import Installation, Placement, view_at
from .entrances import entrance
from .marks import Mark, class_of, methods_of

logger = logging.getLogger("flask_idem")

# The id of an entrance around all of a view's decorators.
_OUTERMOST = object()


def place_gate(app: Flask, endpoint: str, method: str, marks: list[Mark], enforced: bool) -> Placement:
    """The gate stands at the innermost ``@idempotent`` on the view, or else just before the app's own function."""
    view = app.view_functions[endpoint]
    cls = class_of(view)
    layers = [layer for function in (view, *methods_of(cls, method)) for layer in layers_of(function)]
    # A wrapt wrapper around @cross_origin would pass for it.
    cors = cors_decorator_in(layer for layer in layers if type(layer) is FunctionType)
    owner, name = _handler_of(cls, method) if cls else (app.view_functions, endpoint)
    own = layers_of(view_at(owner, name))
    function = own[-1]
    written = next((mark for layer in reversed(layers) for mark in marks if mark.holder is layer), None)
    if written and written.holder in own and not any(map(_is_apps_decorator, layers_of(written.holder))):
        return Placement(written, written, (), False, True, cors, not cls and view is written.holder)

    inside: tuple[Installation, ...] = ()
    if has_way_in(own):
        # Other code may call a class's method too, but only this route leads to the copy of a function.
        is_only_gate = enforced and not (cls or written)
        stand_in = entrance(function, function, _require_request if is_only_gate else None)
        originals[stand_in] = function
        inside = (Installation(owner, name, swapped(own[0], function, stand_in), enforced),)
    if written:
        return Placement(written, function if inside else written, inside, True, bool(inside), cors)
    if inside and not hides_a_function(function):
        return Placement(function, function, inside, False, True, cors, not cls and len(own) == 1)

    why = _no_way_in(endpoint, name, function)
    if enforced:
        raise ConfigurationError(why)
    logger.warning("With mode='enforce', start-up would fail: %s", why)
    # A gate that only observes replays nothing, so it may stand outside the decorators.
    outermost = entrance(layers[0], _OUTERMOST)
    originals[outermost] = layers[0]
    outside = (Installation(app.view_functions, endpoint, outermost, enforced),)
    return Placement(_OUTERMOST, _OUTERMOST, outside, True, False, cors)


def _handler_of(cls: type, method: str) -> tuple[Any, str]:
    """The class that defines the app's own function for this verb, and that function's name."""
    name = method.lower()
    if not (issubclass(cls, MethodView) and hasattr(cls, name)):
        name = "dispatch_request"
    return next(base for base in cls.__mro__ if name in vars(base)), name


def _require_request(has_gate: bool) -> None:
    if not has_request_context():
        raise ConfigurationError(
            "A decorator called a covered view outside its request, as in a thread, where it has no key. Add the line"
            " @idempotent between @route and that decorator, or have it use flask.copy_current_request_context."
        )


def _no_way_in(endpoint: str, name: str, function: Any) -> str:
    problem = "has a decorator that Flask-Idem can't get inside"
    fix = f"Add the line @idempotent directly above def {getattr(function, '__name__', name)}(...)"
    if hides_a_function(function):
        problem = "seems to have a decorator without functools.wraps"
        fix = "Have it use functools.wraps"
    return (
        f"{endpoint} {problem}, so that decorator would not check a retry. {fix}, or exempt the view. If the decorator"
        " need not check retries, declare the view like this, and pass any options from above its @route:"
        f" app.view_functions[{endpoint!r}] = idempotent(app.view_functions[{endpoint!r}])"
    )


def _is_apps_decorator(layer: Any) -> bool:
    is_ours = type(layer) is FunctionType and layer.__globals__ is entrance.__globals__
    return hasattr(layer, "__wrapped__") and not is_ours and not isinstance(layer, MethodType)
