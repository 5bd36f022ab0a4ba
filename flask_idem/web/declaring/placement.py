"""Where a route's gate stands, and where its view begins."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from flask import Flask, Response, has_request_context

from ...errors import ConfigurationError
from ...layers import has_way_in, hides_a_function, is_copy, layers_of, originals, swapped
from ..cors import cors_decorator_in
from .entrances import entrance
from .marks import Mark, class_of, handler_of, layers_for

# The post of an entrance around all of a view's decorators.
_OUTERMOST = object()


class Installation(NamedTuple):
    """A view with an entrance in it, and its place: an endpoint in an app, or a method in a class."""

    owner: Any
    name: str
    view: Any

    def install(self) -> None:
        if isinstance(self.owner, type):
            binds = hasattr(_view_at(self.owner, self.name), "__get__")
            setattr(self.owner, self.name, self.view if binds else staticmethod(self.view))
        else:
            self.owner[self.name] = self.view

    def check(self) -> None:
        current = _view_at(self.owner, self.name)
        if current is not self.view and not any(map(is_copy, layers_of(current, as_written=False))):
            raise ConfigurationError(f"{self.name} was replaced after the first request, and so is not protected.")


class Placement(NamedTuple):
    opens_at: object
    begins_at: object
    installations: tuple[Installation, ...]
    #: Some of the view's decorators are inside the gate.
    has_inner_decorators: bool
    #: False where they hide the function, so that their errors can't be told from its own.
    sees_function: bool
    cors: Callable[[Response], Response] | None
    #: Nothing of the app's stands between Flask and the gate, so a duplicate need not be dispatched at all.
    is_outermost: bool = False


def place_gate(app: Flask, endpoint: str, method: str, written: Mark | None, *, enforced: bool) -> Placement:
    """``written`` is the innermost ``@idempotent`` on the view itself, which stays where it is."""
    view = app.view_functions[endpoint]
    cls, layers = class_of(view), layers_for(view, method)
    cors = cors_decorator_in(layers)
    owner, name = (app.view_functions, endpoint) if cls is None else handler_of(cls, method)
    own = layers_of(_view_at(owner, name))
    function = own[-1]
    if written and written.holder in own and not any(map(_is_apps_decorator, own[own.index(written.holder) :])):
        return Placement(written, written, (), False, True, cors, cls is None and view is written.holder)

    # A class is also for others to call, but only this route leads to the copy of a function.
    on_bypass = _require_request if enforced and cls is None and written is None else None
    entered = swapped(own[0], function, _stand_in(function, on_bypass)) if has_way_in(own) else None
    inside = () if entered is None else (Installation(owner, name, entered),)
    if written is None:
        if entered is None or hides_a_function(function):
            raise ConfigurationError(_no_way_in(endpoint, name, function))
        return Placement(function, function, inside, False, True, cors, cls is None and len(own) == 1)
    if written.holder in layers:
        return Placement(written, function if inside else written, inside, True, bool(inside), cors)

    # It was written above @route, so its own wrapper is not what Flask calls.
    outermost = entrance(inside[0].view if inside and cls is None else layers[0], _OUTERMOST)
    originals[outermost] = layers[0]
    installations = (*(inside if cls else ()), Installation(app.view_functions, endpoint, outermost))
    decorated = any(map(_is_apps_decorator, layers))
    return Placement(_OUTERMOST, function if inside else _OUTERMOST, installations, decorated, bool(inside), cors)


def _view_at(owner: Any, name: str) -> Any:
    return (vars(owner) if isinstance(owner, type) else owner).get(name)


def _stand_in(function: Any, on_bypass: Callable[[bool], None] | None) -> Any:
    wrapper = entrance(function, function, on_bypass)
    originals[wrapper] = function
    return wrapper


def _require_request(has_gate: bool) -> None:
    if not has_request_context():
        raise ConfigurationError(
            "A decorator called a covered view outside its request, as in a thread, where it has no key. Add the line"
            " @idempotent above that decorator, or have it use flask.copy_current_request_context."
        )


def _no_way_in(endpoint: str, name: str, function: Any) -> str:
    if hides_a_function(function):
        problem, fix = "seems to have a decorator without functools.wraps", "Have it use functools.wraps"
    else:
        problem = "has a decorator that Flask-Idem can't get inside"
        fix = f"Add the line @idempotent directly above def {getattr(function, '__name__', name)}(...)"
    return (
        f"{endpoint} {problem}, so that decorator would not check a retry. {fix}, or exempt the view. If the decorator"
        f" need not check retries: app.view_functions[{endpoint!r}] = idempotent(app.view_functions[{endpoint!r}])"
    )


def _is_apps_decorator(layer: Any) -> bool:
    is_ours = type(layer) is FunctionType and layer.__globals__.get("__package__") == __package__
    return hasattr(layer, "__wrapped__") and not is_ours and not isinstance(layer, MethodType)
