"""A covered request's way through Flask. We wrap three methods of the app, and one of its session interface.

``full_dispatch_request`` sees the request before the app's hooks do, and makes its gate. ``dispatch_request`` stands
outside all of the view's decorators, where a response is copied and a replay put in. ``process_response`` has the
``after_request`` hooks, and saves the session.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Flask, Response, has_request_context

from ..core.endings import Ending
from ..current import GATE, RUN, get_request, refusal_in
from ..errors import ConfigurationError, IdempotencyError
from .attempt import Attempt
from .cors import expose_headers
from .declaring.entrances import Answered
from .declaring.guards import NOT_THROUGH_WSGI
from .gate import Gate
from .later import follow_caller, follow_response, later_caller
from .middleware import SLOT
from .reads import hand_back
from .responses import status_of
from .runtime import Runtime

# With these a decorator says that what is asked can't be done. With any other, such as 403, it says who may ask.
_VALIDATORS_STATUSES = (400, 404, 409, 410, 412, 422)
_NOT_REACHED = (
    "succeeded without its key being checked: a decorator answered it, or called the view's function by another way."
    " If that has an effect, put @idempotent above the decorator."
)


def wrap_dispatch(app: Flask, runtime: Runtime) -> None:
    is_flasks_own = getattr(app.dispatch_request, "__func__", None) is Flask.dispatch_request
    vars(app).update(
        full_dispatch_request=partial(_full_dispatch, runtime, app.full_dispatch_request),
        dispatch_request=partial(_dispatch, runtime, app.dispatch_request, is_flasks_own),
        process_response=partial(_process, app.process_response),
    )
    runtime.on_serving = partial(_watch_saving, app)


def _full_dispatch(runtime: Runtime, with_hooks: Callable[..., Any], *args: Any) -> Any:
    request = get_request()
    vars(request).setdefault(RUN)
    if not runtime.serving:
        runtime.start_serving()
    if (route := runtime.gated.get((request.endpoint, request.method))) is None:
        return with_hooks(*args)
    slot = request.environ.get(SLOT)
    if slot != []:
        raise ConfigurationError(NOT_THROUGH_WSGI)
    gate = vars(request)[GATE] = Gate(runtime, route, request)
    slot.append(gate)
    try:
        return with_hooks(*args)
    finally:
        gate.is_unopened = False
        if gate.reads is not None:
            hand_back(request, gate.reads, gate.environ, is_streaming=bool(gate.attempt and gate.attempt.recording))


def _dispatch(runtime: Runtime, run_view: Callable[..., Any], is_flasks_own: bool, *args: Any) -> Any:
    """The gate opens further in, inside the decorators that come before it. If there are none, it opens here."""
    request = get_request()
    gate: Gate | None = vars(request).get(GATE)
    if gate is None:
        if not runtime.serving:
            runtime.start_serving()
        if (request.endpoint, request.method) in runtime.gated:
            raise ConfigurationError(NOT_THROUGH_WSGI)
        return run_view(*args)

    placement = gate.placement
    gate.is_dispatched = True
    result = refusal = None
    for installation in placement.installations:
        installation.check()
    try:
        if not (is_flasks_own and placement.is_outermost) or gate.open():
            result = run_view(*args)
    except Exception as error:
        if gate.answer is None:
            if gate.attempt is not None:
                gate.attempt.note_error(error)
            if not (isinstance(error, IdempotencyError) and gate.attempt and gate.plan.is_enforced):
                raise
            refusal = error
    except BaseException as error:
        if not (isinstance(error, Answered) or refusal_in(error)):
            raise
    finally:
        gate.is_unopened = False
        gate.work.leave()
        if gate.attempt is not None and gate.plan.policy.resumable and gate.session.live.modified:
            later = later_caller(gate, gate.attempt.proof, {})
            gate.attempt.has_changed_caller = later is None or later[0] != gate.attempt.proof.name

    attempt = gate.attempt
    if attempt is not None and (halt := attempt.run.halt):
        gate.reporter.warn(f"was stopped: {halt.detail or halt.reason}")
        attempt.error = None
        refusal = refusal_in(halt)
    if refusal is not None:
        gate.refuse(refusal)
        del refusal  # Its traceback holds this frame.
    if gate.answer is not None:
        if attempt is not None:
            attempt.note_reads(False)
        return placement.cors(gate.answer) if placement.cors else gate.answer
    if attempt is not None:
        return attempt.take_copy(result)
    if not gate.was_opened and status_of(result) < 300:
        gate.reporter.unprotected("not_reached")
        gate.reporter.warn(_NOT_REACHED)
    return result


def _process(after_hooks: Callable[..., Response], *args: Any) -> Response:
    """If a hook raises, Flask calls this again with its own 500."""
    gate: Gate | None = vars(get_request()).get(GATE)
    if gate is None:
        return after_hooks(*args)
    attempt = gate.attempt
    session = gate.session
    gate.is_unopened = False
    if attempt is None and args[-1].status_code in _VALIDATORS_STATUSES and _was_refused_ahead(gate):
        gate.look_up()
        if gate.answer is not None:
            cors = gate.placement.cors
            args = (*args[:-1], cors(gate.answer) if cors else gate.answer)
    session.live.__class__ = session.own_class  # Its interface may pickle the object itself.
    if attempt is not None and attempt.head is None:
        if attempt.error is not None and gate.answer is None:
            attempt.take_copy_of_error(args[-1])
        attempt.note_reads(False)

    response = after_hooks(*args)

    if attempt is not None:
        attempt.final_status = response.status_code
        user = attempt.proof.caller.user
        if attempt.has_changed_caller and _has_failed(attempt, response):
            del response.headers["Set-Cookie"]
            follow_caller(gate, attempt, {})  # A guest whose id a hook made up will get another one.
        elif session.live.modified or response.headers.getlist("Set-Cookie") or (user and user.claims_may_change):
            follow_response(gate, attempt, response)
    elif gate.replayed_cookies:
        response.headers.setlist("Set-Cookie", gate.replayed_cookies)
    if (origin := gate.environ.get("HTTP_ORIGIN")) and gate.plan.is_enforced:
        expose_headers(response, origin)
    return response


def _was_refused_ahead(gate: Gate) -> bool:
    """By one of the view's decorators. The answer of a hook stands."""
    return gate.is_dispatched and gate.plan.is_enforced and not (gate.was_opened or gate.answer)


def _has_failed(attempt: Attempt, response: Response) -> bool:
    """Then a resumable view must leave its caller as it came, as a kill would. Another caller could not carry on."""
    attempt.final_status = response.status_code
    return attempt.ending() >= Ending.FAILED


def _watch_saving(app: Flask) -> None:
    """Flask has no hook between its last ``after_request`` function and saving the session."""
    interface = app.session_interface
    save = interface.save_session

    def save_session(app: Flask, session: Any, response: Response) -> None:
        gate: Any = vars(get_request()).get(GATE) if has_request_context() else None
        is_usual = gate is None or (gate.attempt is not None and not session.modified)
        if is_usual or _may_save(gate, response):
            save(app, session, response)

    if getattr(save, "__module__", None) != __name__:  # Apps share Flask's default interface.
        vars(interface)["save_session"] = save_session


def _may_save(gate: Gate, response: Response) -> bool:
    attempt = gate.attempt
    session = gate.session
    if attempt is None:
        is_stale = (
            gate.answer is not None
            and gate.reporter.id
            and session.may_be_stale
            and (gate.is_replay or not session.live.modified)
        )
        return not (is_stale or gate.replayed_cookies)
    if attempt.has_changed_caller and _has_failed(attempt, response):
        return False
    if session.live.modified and not session.in_cookie:  # A duplicate sees a login as soon as it is saved.
        follow_caller(gate, attempt, {})
        attempt.place_later_pointers(before_commit=gate.plan.policy.transaction)
    return True
