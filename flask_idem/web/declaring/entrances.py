"""The wrappers that start-up and the declarations put around a view, at which a request meets its gate."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from ..gate import Answered, Gate, current_gate


def entrance(view: Callable[..., Any], entrance_id: object, on_bypass: Callable[[bool], None] | None = None) -> Any:
    """A wrapper at which a request's gate opens, or at which its view's own function begins.

    It acts only for a gate that opens or begins at ``entrance_id``, so that any route may call it. ``on_bypass`` is
    told of each other call, and whether the request has a gate at all.
    """

    def find_gate() -> Gate | None:
        gate = current_gate()
        if gate is not None and gate.stands_at(entrance_id):
            return gate
        if on_bypass is not None:
            on_bypass(gate is not None)
        return None

    @wraps(view)
    def gated(*args: Any, **kwargs: Any) -> Any:
        if gate := find_gate():
            if not gate.open():
                raise Answered
            if attempt := gate.attempt_at(entrance_id):
                with attempt:
                    return attempt.note_result(view(*args, **kwargs))
        return view(*args, **kwargs)

    @wraps(view)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        from asgiref.sync import sync_to_async

        if gate := find_gate():
            # The gate blocks, and may call the app's own async functions, so it opens off the event loop.
            if not (gate.is_running or await sync_to_async(gate.open)()):
                raise Answered
            if attempt := gate.attempt_at(entrance_id):
                with attempt:
                    return attempt.note_result(await view(*args, **kwargs))
        return await view(*args, **kwargs)

    return gated_async if inspect.iscoroutinefunction(view) else gated
