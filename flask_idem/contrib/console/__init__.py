"""Pages on which a person finds the keys that wait for them, and settles, releases or resumes those."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from flask import Blueprint

from flask_idem import ConfigurationError, exempt

from . import guard, views
from .problems import Problem
from .wording import ACTIONS

__all__ = ["blueprint"]


def blueprint(*, authorize: Callable[[], str | None], read_only: bool = False) -> Blueprint:
    """The console: ``app.register_blueprint(console.blueprint(authorize=operator_name), url_prefix="/idem")``.

    :param authorize: Runs for every request to the blueprint. It returns the operator's name, which goes into the
        history of each key that they settle or release, or nothing for a 403. It may also call ``abort()``.
    :param read_only: Leave the actions out.
    :raises ConfigurationError: ``authorize`` is not a function.
    """
    if not callable(authorize):
        raise ConfigurationError("authorize must be a function that returns the operator's name, or None to refuse.")
    console = Blueprint("idem_console", __name__, static_folder="static")
    console.before_request(partial(guard.admit, authorize, read_only))
    console.after_request(guard.add_headers)
    console.register_error_handler(Problem, views.problem)
    console.add_url_rule("/", view_func=views.overview)
    console.add_url_rule("/causes/<cause>", view_func=views.cause)
    console.add_url_rule("/search", view_func=views.search)
    console.add_url_rule("/keys/<path:id>", view_func=views.key)
    if not read_only:
        rule = f"/<any({', '.join(ACTIONS)}):action>/<path:id>"
        console.add_url_rule(rule, view_func=views.ask)
        console.add_url_rule(rule, view_func=views.act, methods=["POST"])
    # Its forms need no idempotency key: each names the version of the item that it may change.
    return exempt(console)
