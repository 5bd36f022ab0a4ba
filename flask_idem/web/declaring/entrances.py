"""The wrappers at which a request's gate opens, and at which its view begins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Protocol

import flask

from ...current import get_request

#: Where a request holds its gate.
GATE = "_idem_gate"


class Answered(BaseException):
    """Carries the gate's answer out past a view's decorators, which would take it for the view's result or error."""


class Witness(Protocol):
    def watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[Callable[[Any], Any]]:
        """Is entered while the app's own function runs, and gives a function for its result to pass through."""


class Passage(Protocol):
    #: Each is the ``post`` of an entrance.
    opens_at: object
    begins_at: object

    @property
    def attempt(self) -> Witness | None: ...

    def open(self) -> bool: ...


def current_gate() -> Any:
    return vars(get_request()).get(GATE) if flask.has_request_context() else None


def entrance(view: Callable[..., Any], post: object, on_bypass: Callable[[bool], None] | None = None) -> Any:
    """A wrapper that acts only for a gate that opens or begins at ``post``, so that any route may call it.

    ``on_bypass`` is told of each other call, and whether the request has a gate at all.
    """

    def find_gate() -> Passage | None:
        gate: Passage | None = current_gate()
        if gate is not None and (post is gate.opens_at or post is gate.begins_at):
            return gate
        if on_bypass is not None:
            on_bypass(gate is not None)
        return None

    @wraps(view)
    def gated(*args: Any, **kwargs: Any) -> Any:
        gate = find_gate()
        if gate is not None and not gate.open():
            raise Answered
        if gate is None or post is not gate.begins_at or (witness := gate.attempt) is None:
            return view(*args, **kwargs)
        with witness.watch(args, kwargs) as returned:
            return returned(view(*args, **kwargs))

    @wraps(view)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        from asgiref.sync import sync_to_async

        gate = find_gate()
        # Off the event loop, since the gate blocks and may call the app's own async functions.
        if gate is not None and not await sync_to_async(gate.open)():
            raise Answered
        if gate is None or post is not gate.begins_at or (witness := gate.attempt) is None:
            return await view(*args, **kwargs)
        with witness.watch(args, kwargs) as returned:
            return returned(await view(*args, **kwargs))

    return gated_async if inspect.iscoroutinefunction(view) else gated
