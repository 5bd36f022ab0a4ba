"""What a declaration leaves on a function, a class or a blueprint, and how it is found again.

A decorator above ``@route`` wraps a function that Flask has already taken, so no route leads to its wrapper. A mark is
therefore also left on the function, and counts for each of that function's routes, unless the wrapper has a route.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...runtime.decorators import layers_of

UNSAFE_METHODS = ("POST", "PUT", "PATCH", "DELETE")

_ATTRIBUTE = "_idem_marks"


@dataclass(eq=False)
class Declaration:
    methods: frozenset[str] | None
    options: Mapping[str, Any]
    exempt: bool = False


@dataclass(eq=False)
class Mark:
    """A declaration, applied to one thing."""

    declaration: Declaration
    #: A class, a blueprint, or our own wrapper around a function.
    holder: Any
    #: Some app has been seen to route the wrapper, so it was not written above ``@route``.
    routed: bool = False
    #: The modes of its routes in every app, for a call outside a request, where no app can be asked.
    modes: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Cover:
    """A declaration by endpoint pattern."""

    patterns: tuple[str, ...]
    exempt: tuple[str, ...]
    declaration: Declaration

    def __str__(self) -> str:
        return f"idem.cover({', '.join(self.patterns) or '*'}) for {sorted(self.declaration.methods or ['POST'])}"


def attach(mark: Mark) -> None:
    for layer in layers_of(mark.holder):
        with suppress(AttributeError):
            setattr(layer, _ATTRIBUTE, (*own_marks(layer), mark))


def detach(mark: Mark) -> None:
    setattr(mark.holder, _ATTRIBUTE, tuple(other for other in own_marks(mark.holder) if other is not mark))


def own_marks(holder: object) -> tuple[Mark, ...]:
    """The oldest comes first."""
    marks: tuple[Mark, ...] = getattr(holder, "__dict__", {}).get(_ATTRIBUTE, ())
    return marks


def marks_in(function: Any) -> list[Mark]:
    """The marks whose wrappers a call of this function passes through, outermost first."""
    return [mark for layer in layers_of(function) for mark in own_marks(layer) if mark.holder is layer]


def marks_above(view: Any) -> list[Mark]:
    """The marks whose wrappers are around this view and have no known route, outermost first."""
    layers = layers_of(view)
    marks = dict.fromkeys(mark for layer in layers for mark in reversed(own_marks(layer)))
    return [mark for mark in marks if not mark.routed and layers[0] in layers_of(mark.holder)[1:]]


def note_routed(views: Mapping[str, Any]) -> None:
    for view in views.values():
        for mark in marks_in(view):
            mark.routed = True


def class_of(view: Any) -> type | None:
    classes = (getattr(layer, "view_class", None) for layer in layers_of(view))
    return next((cls for cls in classes if isinstance(cls, type)), None)


def methods_of(cls: type | None, method: str) -> list[Any]:
    """The functions of a class-based view that a request with this verb passes through."""
    return [getattr(cls, name) for name in ("dispatch_request", method.lower()) if hasattr(cls, name)]


def inherited_marks(view: Any, method: str) -> list[list[Mark]]:
    """From the base class down: the marks on each class of a view, then those on its methods for this verb."""
    levels = []
    for cls in reversed(getattr(class_of(view), "__mro__", ())):
        # An override keeps its base's declaration, since it may call super(), but not its exemption.
        marks = marks_in(vars(cls).get("dispatch_request")) + marks_in(vars(cls).get(method.lower()))
        levels.append(list(reversed(own_marks(cls))))
        levels.append([mark for mark in marks if not mark.declaration.exempt])
    return levels
