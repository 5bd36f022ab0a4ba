"""What start-up has prepared for one covered route, and each of its requests goes by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from flask import Flask, Response

from ..core.errors import ConfigurationError
from ..runtime.decorators import layers_of, original_of
from ..runtime.plans import Plan
from .callers.recogniser import Recogniser


class Installation(NamedTuple):
    """A view with an entrance in it, and its place: an endpoint in an app, or a method in a class."""

    owner: Any
    name: str
    view: Any
    enforced: bool

    def install(self) -> None:
        if isinstance(self.owner, type):
            binds = hasattr(view_at(self.owner, self.name), "__get__")
            setattr(self.owner, self.name, self.view if binds else staticmethod(self.view))
        else:
            self.owner[self.name] = self.view

    def check(self) -> None:
        current = view_at(self.owner, self.name)
        if current is self.view or not self.enforced:
            return
        if not any(map(original_of, layers_of(current, as_written=False))):
            raise ConfigurationError(f"{self.name} was replaced after the first request, and so is not protected.")


class Placement(NamedTuple):
    """Where the gate stands among the view's decorators. ``declaring/placement.py`` works it out."""

    #: The ids of the entrance at which the gate opens, and of the one at which the app's own function begins.
    opens_at: object
    begins_at: object
    installations: tuple[Installation, ...]
    #: Some of the view's decorators are inside the gate.
    has_inner_decorators: bool
    #: False where they hide the function, so that their errors can't be told from its own.
    sees_function: bool
    #: A copy of the view's ``@cross_origin`` that only adds headers, for replays and refusals.
    cors: Callable[[Response], Response] | None
    #: Nothing of the app's stands between Flask and the gate, so a duplicate need not be dispatched at all.
    is_outermost: bool = False


class GatedRoute(NamedTuple):
    app: Flask
    plan: Plan
    placement: Placement
    recogniser: Recogniser


def view_at(owner: Any, name: str) -> Any:
    return (vars(owner) if isinstance(owner, type) else owner).get(name)
