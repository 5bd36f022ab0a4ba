"""Loud failures for each way in which a declaration could go unheeded."""

from __future__ import annotations

import weakref

from flask import Flask, current_app, request, request_started

from ...errors import ConfigurationError
from .marks import Mark, inherited_marks, marks_above, note_routed

NOT_DISPATCHED = (
    "This view is idempotent, but its request did not come through app.full_dispatch_request(). Send it through the"
    " app or its test client."
)

# A declaration above @route runs none of our code, so only a signal can notice that its app lacks the extension.
_watched: weakref.WeakSet[Mark] = weakref.WeakSet()


def require_extension() -> None:
    if "idem" not in current_app.extensions:
        raise ConfigurationError(f"{request.endpoint} is declared idempotent, but its app lacks Idempotency(app).")


def watch(mark: Mark) -> None:
    _watched.add(mark)
    request_started.connect(_check_app)


def stand_down(app: Flask) -> None:
    """Take the checks off an app that has the extension. A routed wrapper makes its own, in bypasses.py."""
    for name, hooks in app.before_request_funcs.items():
        app.before_request_funcs[name] = [hook for hook in hooks if hook is not require_extension]
    _watched.difference_update([mark for mark in _watched if mark.routed])
    if not _watched:
        request_started.disconnect(_check_app)


def _check_app(app: Flask) -> None:
    if "idem" not in app.extensions:
        note_routed(app.view_functions)
        view = app.view_functions.get(request.endpoint or "")
        marks = marks_above(view) + [mark for level in inherited_marks(view, request.method) for mark in level]
        if any(not mark.declaration.exempt for mark in marks):
            require_extension()
