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

    def bypass(gate: object) -> None:
        if on_bypass is not None:
            on_bypass(gate is not None)

    @wraps(view)
    def gated(*args: Any, **kwargs: Any) -> Any:
        gate = current_gate()
        if gate is None or (post is not gate.placement.opens_at and post is not gate.placement.begins_at):
            bypass(gate)
        elif not (gate.may_run or gate.open()):
            raise Answered
        elif gate.attempt is not None and post is gate.placement.begins_at:
            with gate.attempt:
                return gate.attempt.note_result(view(*args, **kwargs))
        return view(*args, **kwargs)

    @wraps(view)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        from asgiref.sync import sync_to_async

        gate = current_gate()
        if gate is None or (post is not gate.placement.opens_at and post is not gate.placement.begins_at):
            bypass(gate)
        # The gate blocks, and may call the app's own async functions, so it opens off the event loop.
        elif not (gate.may_run or await sync_to_async(gate.open)()):
            raise Answered
        elif gate.attempt is not None and post is gate.placement.begins_at:
            with gate.attempt:
                return gate.attempt.note_result(await view(*args, **kwargs))
        return await view(*args, **kwargs)

    return gated_async if inspect.iscoroutinefunction(view) else gated
