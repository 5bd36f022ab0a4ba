"""What a declaration leaves on a function, class or blueprint, and how it is found again."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

from flask import Blueprint, Flask
from flask.views import MethodView

from ...layers import cells_of, layers_of

UNSAFE_METHODS = ("POST", "PUT", "PATCH", "DELETE")

_ATTRIBUTE = "_idem_marks"


@dataclass(eq=False)
class Declaration:
    methods: frozenset[str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    exempt: bool = False


@dataclass(eq=False)
class Mark:
    """A declaration, applied to one thing."""

    declaration: Declaration
    holder: Any
    #: The holder is our own wrapper around a function.
    wraps: bool = False
    #: Some route has been seen to lead to the holder.
    routed: bool = False
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class Cover:
    """A declaration by endpoint pattern."""

    patterns: tuple[str, ...]
    exempt: tuple[str, ...]
    declaration: Declaration


def attach(mark: Mark) -> None:
    # On every layer: above @route, the function that was routed is one of the inner ones.
    for layer in layers_of(mark.holder):
        with suppress(AttributeError):
            setattr(layer, _ATTRIBUTE, (*own_marks(layer), mark))


def detach(mark: Mark) -> None:
    setattr(mark.holder, _ATTRIBUTE, tuple(other for other in own_marks(mark.holder) if other is not mark))


def own_marks(holder: object) -> tuple[Mark, ...]:
    marks: tuple[Mark, ...] = getattr(holder, "__dict__", {}).get(_ATTRIBUTE, ())
    return marks


def marks_on(function: Any, is_elsewhere: Callable[[Mark], bool] = lambda mark: True) -> list[Mark]:
    """Outermost first. A mark that wraps the function counts too, as above ``@route``, unless it is another route's."""
    layers = layers_of(function)
    marks = sorted({mark for layer in layers for mark in own_marks(layer)}, key=lambda mark: -mark.number)
    return [mark for mark in marks if mark.holder in layers or (is_above(mark, function) and not is_elsewhere(mark))]


def is_above(mark: Mark, view: Any) -> bool:
    return layers_of(view)[0] in layers_of(mark.holder)


def view_marks(view: Any, method: str, is_elsewhere: Callable[[Mark], bool]) -> list[list[Mark]]:
    """Level by level from the outside in: each class with the methods it passes on, the routed function, the method."""
    levels = []
    for cls in getattr(class_of(view), "__mro__", ())[::-1]:
        # An override keeps its base's declaration, since it may call super(), but not its exemption.
        functions = [vars(cls).get(name) for name in ("dispatch_request", method.lower())]
        methods = [mark for function in functions for mark in marks_on(function)]
        levels += [list(own_marks(cls))[::-1], [mark for mark in methods if not mark.declaration.exempt]]
    return [*levels, marks_on(view, is_elsewhere), *map(marks_on, _functions_of(view, method)[1:])]


class Census:
    """Tells a wrapper that was written above ``@route`` from one that has a route of its own.

    That route may be in another app, or on a blueprint that is not registered, and nothing but the heap lists those.
    It is searched once, and only for a wrapper that this app does not route.
    """

    def __init__(self, app: Flask) -> None:
        self._app = app

    def has_route(self, mark: Mark) -> bool:
        mark.routed = mark.routed or id(mark.holder) in self._here or id(mark.holder) in self._anywhere
        return mark.routed

    def shared_layers(self, view: Any) -> list[Any]:
        """Those of another route's view, if this one is wrapped around it."""
        layers = layers_of(view)[1:]
        return next((layers[depth:] for depth, layer in enumerate(layers) if id(layer) in self._views), [])

    @cached_property
    def _views(self) -> set[int]:
        return {id(layers_of(view)[0]) for view in self._app.view_functions.values()}

    @cached_property
    def _here(self) -> set[int]:
        return _routed_by([self._app])

    @cached_property
    def _anywhere(self) -> set[int]:
        return _routed_by([each for each in gc.get_objects() if issubclass(type(each), (Flask, Blueprint))])


def _routed_by(owners: list[Flask | Blueprint]) -> set[int]:
    return {id(layer) for owner in owners for view in _views_of(owner) for layer in layers_of(view)}


def _views_of(owner: Flask | Blueprint) -> Iterator[Any]:
    yield from list(vars(owner).get("view_functions", {}).values())
    for add_route in vars(owner).get("deferred_functions", ()):
        yield from (value for value in cells_of(add_route) if type(value) is FunctionType)


def class_of(view: Any) -> type | None:
    classes = (getattr(layer, "view_class", None) for layer in layers_of(view))
    return next((cls for cls in classes if isinstance(cls, type)), None)


def layers_for(view: Any, method: str) -> list[Any]:
    """All that a request with this verb passes through, outermost first."""
    return [layer for function in _functions_of(view, method) for layer in layers_of(function)]


def _functions_of(view: Any, method: str) -> list[Any]:
    """The routed function, then those of its class that handle this verb."""
    cls = class_of(view)
    functions = [view, getattr(cls, "dispatch_request", None), getattr(cls, method.lower(), None)]
    return [function for function in functions if function is not None]


def handler_of(cls: type, method: str) -> tuple[type, str]:
    """The class that defines the app's own function for this verb, and that function's name."""
    name = method.lower() if issubclass(cls, MethodView) and hasattr(cls, method.lower()) else "dispatch_request"
    return next(base for base in cls.__mro__ if name in vars(base)), name
