"""The context in which a workflow runs for its caller: the caller's context variables, and an app context of its own.

A resumer has no request, and not the caller's ``g``. So neither has the first attempt, and a mistake shows at once.

Ending an app context runs the app's teardown functions, and those also end what belongs to the thread, such as a
``scoped_session`` that the caller still uses. So a workflow's context is torn down only if its ``g`` holds something,
and then when its caller's context ends.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial

from flask import Flask, appcontext_tearing_down, g, has_app_context

logger = logging.getLogger("flask_idem")

# In the caller's g: the teardowns that wait for its context to end.
_WAITING = "_idem_teardowns"
# One app context may call workflows all day, and each g may hold a connection.
_MAX_WAITING = 8


@contextmanager
def own_context(app: Flask) -> Iterator[Context]:
    context = Context()
    for variable, value in copy_context().items():
        if not variable.name.startswith("flask."):
            context.run(variable.set, value)
    app_context = app.app_context()
    context.run(app_context.push)
    try:
        yield context
    finally:
        _remove_own_session(app, context)
        if list(app_context.g):
            _tear_down_later(partial(context.run, app_context.pop, None))


def _remove_own_session(app: Flask, context: Context) -> None:
    """Flask-SQLAlchemy has a session for each app context. This one's connection and locks must go at once."""
    sessions = getattr(app.extensions.get("sqlalchemy"), "session", None)
    if sessions is not None and context.run(sessions.registry.has):
        is_callers = has_app_context() and sessions.registry.has() and sessions() is context.run(sessions)
        if not is_callers:
            context.run(sessions.remove)


def _tear_down_later(teardown: Callable[[], None]) -> None:
    if not has_app_context():
        return _on_another_thread(teardown)
    appcontext_tearing_down.connect(_tear_down_waiting)
    waiting = g.setdefault(_WAITING, deque())
    waiting.append(teardown)
    if len(waiting) > _MAX_WAITING:
        _on_another_thread(waiting.popleft())


def _tear_down_waiting(app: Flask, **details: object) -> None:
    for teardown in g.pop(_WAITING, ()):
        _logging_failure(teardown)


def _on_another_thread(teardown: Callable[[], None]) -> None:
    """There, the teardown functions find nothing that belongs to the caller's thread."""
    thread = threading.Thread(target=_logging_failure, args=(teardown,), name="flask-idem-teardown")
    thread.start()
    thread.join()


def _logging_failure(teardown: Callable[[], None]) -> None:
    try:
        teardown()
    except Exception:
        logger.exception("A workflow's app context could not be torn down.")
