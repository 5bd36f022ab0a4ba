"""The context in which a workflow runs for its caller: the caller's context variables, and an app context of its own.

A resumer has no request, and not the caller's ``g``. So neither has the first attempt, and a mistake shows at once.

Ending an app context runs the app's teardown functions, and those also end what belongs to the thread, such as a
``scoped_session`` that the caller still uses. So inside a caller's app context, a workflow's own is torn down only if
its ``g`` holds something, and only when the caller's ends.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context

from flask import Flask, appcontext_tearing_down, g, has_app_context
from flask.ctx import AppContext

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
    except BaseException as error:
        _end(app_context, context, error)
        raise
    _end(app_context, context, None)


def _end(app_context: AppContext, context: Context, error: BaseException | None) -> None:
    def teardown() -> None:
        context.run(app_context.pop, error)

    if not has_app_context():  # No later teardown would come for the thread's own session.
        return teardown()
    _remove_own_session(app_context.app, context)
    if list(app_context.g):
        _tear_down_later(teardown)


def _remove_own_session(app: Flask, context: Context) -> None:
    """Flask-SQLAlchemy has a session for each app context. This one's connection and locks must go at once."""
    sessions = getattr(app.extensions.get("sqlalchemy"), "session", None)
    if sessions is not None and context.run(sessions.registry.has):
        is_callers = sessions.registry.has() and sessions() is context.run(sessions)
        if not is_callers:
            context.run(sessions.remove)


def _tear_down_later(teardown: Callable[[], None]) -> None:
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
