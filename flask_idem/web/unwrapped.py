"""A request that came past our ``wsgi_app``, as Connexion's do. Its claim ends when its context is popped.

That is the last thing that Flask's own ``wsgi_app`` does. So here too the claim outlasts the app's teardown functions,
which may commit, and ends before the first byte of the body.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import flask.globals
from flask import Response

from .gate import Gate
from .response.wsgi import Closing

NO_TRANSACTION = (
    "This view has transaction=True, but the request came past Flask-Idem's app.wsgi_app, as all do under Connexion 3."
    " Its status would be sent before the commit. Set transaction=False."
)


def dispatch_unwrapped(gate: Gate, dispatch: Callable[[], Response], args: tuple[Any, ...]) -> Response:
    """``args`` are those of ``full_dispatch_request``, to which Flask 3.2 passes its context."""
    context = args[0] if args else flask.globals.request_ctx._get_current_object()  # type: ignore[attr-defined]
    pop = context.pop
    failure: BaseException | None = None
    closing: Closing | None = None

    def pop_and_finish(*args: Any, **kwargs: Any) -> None:
        nonlocal failure, closing
        del context.pop  # A stream may push and pop the context again.
        try:
            pop(*args, **kwargs)
            if failure is None:
                gate.finish()
        except BaseException as error:
            failure = error
            raise
        finally:
            if failure is not None:
                gate.end_after(failure)
            # The failure's traceback holds the request. Dropping `closing` any earlier would abandon the claim.
            failure = closing = None

    try:
        with gate:
            response = dispatch()
    except BaseException as error:
        failure = error
        raise
    finally:
        context.pop = pop_and_finish  # Only now, since a stream that the view or a hook reads pops the context too.
    if gate.needs_closing:
        response.direct_passthrough = False  # Otherwise Werkzeug skips the functions of call_on_close.
        closing = Closing((), partial(gate.close, drain=True), gate.abandon)
        response.call_on_close(closing.close)
    return response
