"""Two moments that a gate must hear of, and for which it has no wrapper around a method of the app."""

from __future__ import annotations

import sys
from typing import Any

from flask import Flask, Response

from .gate import current_gate


def watch_session_saving(app: Flask) -> None:
    """Flask has no hook between its last ``after_request`` function and saving the session."""
    interface = app.session_interface
    save = interface.save_session

    def save_session(app: Flask, session: Any, response: Response) -> None:
        if (gate := current_gate()) is None or gate.may_save_session(response):
            save(app, session, response)

    if getattr(save, "__module__", None) != __name__:  # Apps share Flask's default interface.
        vars(interface)["save_session"] = save_session


def watch_login_refusals(app: Flask) -> None:
    """Flask-Login may turn a caller away with a redirect, which would otherwise pass for a success."""
    if "flask_login" in sys.modules:
        from flask_login import user_needs_refresh, user_unauthorized

        user_unauthorized.connect(_note_turned_away, app)
        user_needs_refresh.connect(_note_turned_away, app)


def _note_turned_away(app: Flask) -> None:
    if gate := current_gate():
        gate.note_turned_away()
