"""The wrappers at which a request's gate opens, and at which its view's own function begins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from ...current import current_gate


class Answered(BaseException):
    """Carries the gate's answer out past a view's decorators, which would take it for the view's result or error."""


def entrance(view: Callable[..., Any], post: object, on_bypass: Callable[[bool], None] | None = None) -> Any:
    """A wrapper that acts only for a gate that opens or begins at ``post``, so that any route may call it.

    ``on_bypass`` is told of each other call, and whether the request has a gate at all.
    """

    def find_gate() -> Any:
        gate = current_gate()
        if gate is not None and (post is gate.placement.opens_at or post is gate.placement.begins_at):
            return gate
        if on_bypass is not None:
            on_bypass(gate is not None)
        return None

    @wraps(view)
    def gated(*args: Any, **kwargs: Any) -> Any:
        gate = find_gate()
        if gate is not None and not gate.open():
            raise Answered
        if gate is None or gate.attempt is None or post is not gate.placement.begins_at:
            return view(*args, **kwargs)
        with gate.attempt:
            return gate.attempt.note_result(view(*args, **kwargs))

    @wraps(view)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        from asgiref.sync import sync_to_async

        gate = find_gate()
        # The gate blocks, and may call the app's own async functions, so it runs off the event loop.
        if gate is not None and not await sync_to_async(gate.open)():
            raise Answered
        if gate is None or gate.attempt is None or post is not gate.placement.begins_at:
            return await view(*args, **kwargs)
        with gate.attempt:
            return gate.attempt.note_result(await view(*args, **kwargs))

    return gated_async if inspect.iscoroutinefunction(view) else gated
