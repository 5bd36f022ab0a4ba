"""A covered request's way through WSGI and Flask. We wrap four methods of the app, and one of its session interface.

``wsgi_app`` ends the request's claim on every way out, before the first byte of a buffered response.
``full_dispatch_request`` sees the request before the app's hooks do, and makes its gate. ``dispatch_request`` stands
outside all of the view's decorators, where a response is copied and a replay put in. ``process_response`` has the
``after_request`` hooks, and saves the session.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import GeneratorType
from typing import Any

import flask
from flask import Flask, Response, has_request_context
from flask.sessions import SecureCookieSession

from ..admission import Reporter
from ..core.halts import halt_in
from ..current import GATE, HANDLES_HALTS, RUN, get_request, work_of_request
from ..errors import ConfigurationError, IdempotencyError, WorkflowHalt, WorkflowPending, refusal_in
from ..stores.work import NO_WORK, watch_work
from . import answers, wsgi
from .attempt import Answered, Attempt
from .cors import expose_headers
from .declaring.guards import NOT_THROUGH_WSGI
from .gate import Gate
from .handlers import is_abort
from .later import follow_caller, follow_response, has_failed, later_caller, may_save
from .proofs import hand_back, ignore, watch_request
from .request.body import Body
from .responses import status_of
from .runtime import Runtime
from .script import SCRIPT_PATH, script_for
from .sessions import SentSession

# A list in the environ, where dispatch leaves the request's gate. Unlike a plain value, it survives a copy of the
# environ by a middleware inside ours.
_SLOT = "flask_idem.gate"
_get_session: Callable[[], Any] = flask.session._get_current_object  # type: ignore[attr-defined]
# With these a decorator says that what is asked can't be done. With any other, such as 403, it says who may ask.
_VALIDATORS_STATUSES = (400, 404, 409, 410, 412, 422)
_TRY_LATER_STATUSES = (409, 425, 429, 503)
_NOT_REACHED = (
    "succeeded without its key being checked: a decorator answered it, or called the view's function by another way."
    " If that has an effect, put @idempotent above the decorator."
)


def wrap_app(app: Flask, runtime: Runtime) -> None:
    is_flasks_own = getattr(app.dispatch_request, "__func__", None) is Flask.dispatch_request
    vars(app).update(
        wsgi_app=partial(_serve, runtime, app.wsgi_app),
        full_dispatch_request=partial(_full_dispatch, runtime, app.full_dispatch_request),
        dispatch_request=partial(_dispatch, runtime, app.dispatch_request, is_flasks_own),
        process_response=partial(_process, app.process_response),
    )
    runtime.on_serving = partial(_watch_saving, app)


def _serve(runtime: Runtime, app: Callable[..., Any], environ: dict[str, Any], start_response: Any) -> Any:
    if environ.get("PATH_INFO", "").endswith(SCRIPT_PATH) and (script := script_for(environ)):
        return script(environ, start_response)
    slot: list[Any] = []
    environ[_SLOT] = slot
    held = wsgi.HeldStart(start_response) if runtime.may_commit else None
    try:
        body = app(environ, held or start_response)
        if not slot and type(body) is GeneratorType:
            body = wsgi.started(body)
    except BaseException as error:
        if slot:
            wsgi.abort(slot.pop(), error)
        raise
    finally:
        slot.append(None)  # A dispatch after this would never be settled, and is refused.

    if len(slot) > 1:
        gate = slot.pop(0)
        try:
            gate.finish()
        except BaseException as error:
            return wsgi.take_back(gate, body, error, held)(environ, start_response)
        if gate.body.spool or (gate.attempt and gate.attempt.recording):
            body = wsgi.Closing(body, gate)
    if held is not None:
        held.release()
    return body


def _full_dispatch(runtime: Runtime, with_hooks: Callable[..., Any], *args: Any) -> Any:
    """Make the gate before the app's hooks, which may read the body, change the session or write to a database."""
    request = get_request()
    vars(request).setdefault(RUN)
    vars(request)[HANDLES_HALTS] = True
    if not runtime.serving:
        runtime.start_serving()
    place: tuple[Any, str] = request.endpoint, request.method
    if (route := runtime.gated.get(place)) is None:
        return _refusing_halts(runtime.app, with_hooks, args)
    environ = request.environ
    if (slot := environ.get(_SLOT)) != []:
        raise ConfigurationError(NOT_THROUGH_WSGI)

    plan, placement = route
    app = runtime.app
    body = Body(request, plan.policy.max_request_bytes, app.config["MAX_CONTENT_LENGTH"])
    live = _get_session()
    live.accessed = False  # Otherwise every response would gain a Vary header.
    session = SentSession(live, type(live), isinstance(live, SecureCookieSession))
    if live:
        session.note_entries()
    work = watch_work(work_of_request) if "sqlalchemy" in sys.modules else NO_WORK
    reporter = Reporter(app, *place, plan.is_enforced)
    gate = Gate(runtime, plan, placement, request, environ, body, session, work, reporter, plan.is_enforced)
    vars(request)[GATE] = gate
    slot.append(gate)
    if plan.guesses_caller:
        if runtime.logins.jwt:
            runtime.logins.forget_earlier_request()
        may_be_user = session.entries or runtime.logins.has_extension or "REMOTE_USER" in environ
        gate.reads = watch_request(request, gate.read_before.add, live if may_be_user else None)
    try:
        return _refusing_halts(app, with_hooks, args)
    finally:
        gate.is_before_claim = False
        if gate.reads is not None:
            hand_back(request, gate.reads, environ, is_streaming=bool(gate.attempt and gate.attempt.recording))


def _refusing_halts(app: Flask, with_hooks: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """For a workflow that is pending in a hook, or in a view with no gate."""
    try:
        return with_hooks(*args)
    except BaseException as error:
        if (refusal := refusal_in(error)) is None:
            raise
    finalize: Callable[..., Response] = app.finalize_request
    return finalize(*args, answers.render(app, get_request(), refusal))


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
            if gate.attempt and is_abort(error) and _hides_a_workflow(gate.attempt.run.barred_by, error):
                result = error
            elif not (isinstance(error, IdempotencyError) and gate.attempt and gate.plan.is_enforced):
                raise
            else:
                refusal = error
    except BaseException as error:
        if not isinstance(error, Answered):
            if (halt := halt_in(error)) is None:
                raise
            refusal = refusal_in(halt)
            if gate.attempt is not None:
                gate.attempt.run.halt = gate.attempt.run.halt or halt
    finally:
        gate.is_before_claim = False
        if gate.work.is_watched:
            gate.work.leave()
        if gate.attempt is not None and gate.plan.policy.resumable and gate.session.live.modified:
            later = later_caller(gate, gate.attempt.proof, {})
            gate.attempt.has_changed_caller = later is None or later[0] != gate.attempt.proof.name

    attempt = gate.attempt
    if attempt is not None and attempt.run.barred_by is not None and _hides_a_workflow(attempt.run.barred_by, result):
        attempt.run.halt = attempt.run.barred_by
    if attempt is not None and attempt.run.halt is not None:
        refusal = _refusal_after_halt(attempt, attempt.run.halt)
    if refusal is not None:
        gate.refuse(refusal)
        del refusal  # Its traceback holds this frame.
    if gate.answer is not None:
        if attempt is not None:
            attempt.reads.note = ignore
        return placement.cors(gate.answer) if placement.cors else gate.answer
    if attempt is not None:
        return attempt.take_copy(result, placement.cors)
    if not gate.was_opened and status_of(result) < 300:
        gate.reporter.unprotected("not_reached")
        gate.reporter.warn(_NOT_REACHED)
    return result


def _hides_a_workflow(error: BaseException | None, result: Any) -> bool:
    """Whether the view says that a workflow has failed though it goes on, as after a bare ``except``."""
    if not isinstance(error, WorkflowPending):
        return isinstance(error, WorkflowHalt)
    return (status := status_of(result)) >= 400 and status not in _TRY_LATER_STATUSES


def _refusal_after_halt(attempt: Attempt, halt: BaseException) -> IdempotencyError:
    """The view may have swallowed the halt. One that is no refusal is raised."""
    refusal = halt if isinstance(halt, IdempotencyError) else refusal_in(halt)
    if refusal is None:
        attempt.fail(halt)
        raise halt
    attempt.error = None
    attempt.reporter.stopped(halt)
    return refusal


def _process(after_hooks: Callable[..., Response], *args: Any) -> Response:
    """If a hook raises, Flask calls this again with its own 500."""
    state = vars(get_request())
    state.pop(HANDLES_HALTS, None)
    gate: Gate | None = state.get(GATE)
    if gate is None:
        return after_hooks(*args)
    attempt = gate.attempt
    session = gate.session
    gate.is_before_claim = False
    # A decorator's answer may give way to a replay. The answer of a hook stands.
    was_answered_ahead = not gate.was_opened and gate.is_dispatched and gate.plan.is_enforced
    if was_answered_ahead and gate.answer is None and args[-1].status_code in _VALIDATORS_STATUSES:
        gate.look_up()
        if gate.answer is not None:
            cors = gate.placement.cors
            args = (*args[:-1], cors(gate.answer) if cors else gate.answer)
    session.live.__class__ = session.own_class  # Its interface may pickle the object itself.
    if attempt is not None and attempt.status is None:
        if attempt.error is not None and gate.answer is None:
            # Flask-CORS adds its headers inside Flask's error handling.
            attempt.take_copy(args[-1], has_cors=True, is_error=True)
        attempt.reads.note = ignore

    response = after_hooks(*args)

    if attempt is not None:
        attempt.final_status = response.status_code
        user = attempt.proof.caller.user
        if attempt.has_changed_caller and has_failed(attempt, response):
            del response.headers["Set-Cookie"]
            follow_caller(gate, attempt, {})  # A guest whose id a hook made up will get another one.
        elif session.live.modified or response.headers.getlist("Set-Cookie") or (user and user.claims_may_change):
            follow_response(gate, attempt, response)
    elif gate.replayed_cookies:
        response.headers.setlist("Set-Cookie", gate.replayed_cookies)
    if (origin := gate.environ.get("HTTP_ORIGIN")) and gate.plan.is_enforced:
        expose_headers(response, origin)
    return response


def _watch_saving(app: Flask) -> None:
    """Flask has no hook between its last ``after_request`` function and saving the session."""
    interface = app.session_interface
    save = interface.save_session

    def save_session(app: Flask, session: Any, response: Response) -> None:
        gate: Any = vars(get_request()).get(GATE) if has_request_context() else None
        is_usual = gate is None or (gate.attempt is not None and not session.modified)
        if is_usual or may_save(gate, response):
            save(app, session, response)

    if getattr(save, "__module__", None) != __name__:  # Apps share Flask's default interface.
        vars(interface)["save_session"] = save_session
