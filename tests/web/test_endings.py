"""What becomes of a key, by how its view ended."""

import gc
import http.client
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest
import sqlalchemy as sa
from flask import abort, copy_current_request_context, redirect, request
from freezegun import freeze_time
from werkzeug.exceptions import Gone
from werkzeug.test import EnvironBuilder

from flask_idem import RUN_AGAIN, Blueprint, IdempotencyError, current_claim, idempotent, webhook
from flask_idem.core.keeper import current_keeper
from flask_idem.stores.summary import summarise_value
from flask_idem.testing import crash, store_down

from .helpers import fate, make_app, send, twice

UNKNOWN = "outcome_unknown"
RELEASE = {"on_error": "release"}
REGISTRY = {}


def fail(error=RuntimeError):
    raise error


def keeping(then):
    return lambda: current_claim.keep() or then()


def releasing(then):
    return lambda: current_claim.release() or then()


@pytest.mark.parametrize(
    ("view", "options", "expected"),
    [
        (lambda: redirect("/next"), {}, [302, "replayed"]),
        (lambda: redirect("/next", 307), {}, [307, 307]),
        (lambda: ("no", 403), {}, [403, 403]),
        (lambda: ("no", 503), {}, [503, UNKNOWN]),
        (lambda: ("no", 503), RELEASE, [503, 503]),
        (lambda: (iter("no"), 500), {}, [500, UNKNOWN]),
        (lambda: (iter("no"), 500), RELEASE, [500, 500]),
        (fail, {}, [500, UNKNOWN]),
        (fail, RELEASE, [500, 500]),
        (lambda: abort(404), {}, [404, 404]),
        (lambda: abort(redirect("/next")), {}, [302, "replayed"]),
        (lambda: ("no", 403), {"store_statuses": range(200, 500)}, [403, "replayed"]),
        (lambda: abort(403), {"store_statuses": {403}}, [403, "replayed"]),
        (lambda: Gone(), {"store_statuses": {410}}, [410, "replayed"]),
        (fail, {"store_statuses": {500}}, [500, UNKNOWN]),
        (lambda: abort(502), {}, [502, UNKNOWN]),
        (lambda: abort(400), {}, [400, 400]),
        (keeping(fail), {}, [500, UNKNOWN]),
        (keeping(lambda: ("no", 500)), {}, [500, UNKNOWN]),
        (keeping(fail), RELEASE, [500, UNKNOWN]),
        (keeping(releasing(fail)), {}, [500, 500]),
        (releasing(keeping(fail)), RELEASE, [500, UNKNOWN]),
        (releasing(lambda: "preview"), {}, [200, 200]),
        (keeping(lambda: abort(403)), {}, [403, "replayed"]),
        (lambda: None, {}, [500, UNKNOWN]),
        (lambda: {"cannot": object()}, {}, [500, UNKNOWN]),
    ],
)
def test_endings(client, cover, view, options, expected):
    cover(view, **options)
    assert twice(client) == expected


def test_an_exception_that_a_handler_turns_into_a_redirect_is_not_stored(app, client, cover):
    app.register_error_handler(RuntimeError, lambda error: redirect("/sorry"))
    cover(fail)
    assert twice(client) == [302, UNKNOWN]


def test_an_abort_replays_its_handlers_response(app, client, cover, runs):
    app.register_error_handler(403, lambda error: (runs()[0], 403))
    cover(lambda: abort(403), store_statuses=[403])
    assert [send(client).json for _ in range(2)] == [{"run": 1}] * 2


@pytest.mark.parametrize("propagate", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("hook", ["after_request", "teardown_request", "teardown_appcontext", "status"])
def test_a_failure_after_the_view_keeps_the_key(app, client, cover, hook, stream, propagate):
    app.testing, failures = propagate, []

    def fail_once(response):
        if not failures:
            return response
        failures.pop()
        return app.response_class(status=502) if hook == "status" else fail()

    getattr(app, hook.replace("status", "after_request"))(fail_once)
    cover(lambda: failures.append(1) or (iter("ok") if stream else "ok"))
    if hook == "status" or (hook == "after_request" and not propagate):
        assert send(client).status_code >= 500
    else:
        with pytest.raises(RuntimeError):
            send(client)
    assert fate(send(client)) == UNKNOWN


@pytest.mark.parametrize("gate", ["blueprint", "inside", "outside"])
def test_a_serialiser_that_fails_keeps_the_key(app, client, gate):
    def serialised(view):
        return wraps(view)(lambda: view()["missing"])

    def view():
        return fail() if request.args else {}

    blueprint = Blueprint("shop", __name__)
    blueprint.idempotent()
    stack = {"blueprint": [serialised], "inside": [idempotent, serialised], "outside": [serialised, idempotent]}
    for decorator in stack[gate]:
        view = decorator(view)
    blueprint.post("/")(view)
    app.register_blueprint(blueprint)
    assert twice(client, "/?fail", "other") == [500, UNKNOWN]
    assert twice(client) == [500, UNKNOWN]


def test_a_decorator_that_swallows_everything_cannot_change_a_replay(app, client, runs):
    gated = idempotent(runs)

    @app.post("/")
    @wraps(gated)
    def careless():
        try:
            return gated()
        except BaseException:
            return "oops", 500

    assert twice(client) == [201, "replayed"]


@pytest.mark.parametrize(("on_crash", "expected"), [("hold", UNKNOWN), ("rerun", 200)])
def test_an_interrupted_worker(client, cover, on_crash, expected):
    cover(lambda: "ok" if current_claim.attempt == 2 else fail(SystemExit), on_crash=on_crash)
    with pytest.raises(SystemExit):
        send(client)
    assert fate(send(client, data="other")) == "key_reused"
    assert fate(send(client, headers={"X-Tenant": "other"})) == "response_unavailable"
    assert fate(send(client)) == expected


def test_a_held_key_is_not_rerun(client, cover):
    cover(keeping(fail), on_crash="rerun")
    assert twice(client) == [500, UNKNOWN]


def test_the_ttl_starts_at_completion_and_a_replay_does_not_extend_it(client, cover):
    with freeze_time() as clock:
        cover(lambda: str(clock.tick(20)), ttl=100)
        send(client)
        clock.tick(99)
        assert fate(send(client)) == "replayed"
        clock.tick(2)
        assert fate(send(client)) == 200


class TestRecover:
    @pytest.fixture
    def crashed(self, app, client, cover):
        def crashed(*answers):
            answers = iter(answers)
            cover(recover=lambda: next(answers)())
            with crash(app):
                send(client)

        return crashed

    def test_its_response_is_stored_and_sent(self, client, crashed, runs):
        crashed(lambda: ({"found": current_claim.key, "attempt": current_claim.attempt}, 201))
        for response in send(client), send(client):
            assert (response.status_code, fate(response), response.json) == (
                201,
                "replayed",
                {"found": "k", "attempt": 2},
            )
        assert runs.count == 1

    def test_it_may_not_know_or_fail_and_is_asked_again(self, client, crashed, runs):
        crashed(lambda: None, fail, lambda: abort(502), lambda: True, lambda: RUN_AGAIN)
        assert [fate(send(client)) for _ in range(6)] == [UNKNOWN, 500, 502, 500, 201, "replayed"]
        assert runs.count == 2

    def test_one_retry_at_a_time(self, app, client, crashed):
        crashed(lambda: fate(send(app.test_client())))
        assert send(client).text == "in_progress"


def test_derived_keys(app, client, cover):
    seen = []

    def view():
        seen.append((bool(current_claim), current_claim.derive_key("a"), current_claim.derive_key("b")))
        current_claim.keep() if not current_claim else fail()
        return "ok"

    cover(view, required=False, on_error="release")
    twice(client), send(client, key="other"), send(client, headers={"X-API-Key": "other"}), twice(client, key=None)
    assert seen[0] == seen[1]
    assert [claimed for claimed, *_ in seen] == [True] * 4 + [False] * 2
    assert len({key for _, *keys in seen for key in keys}) == 10
    assert not current_claim


class AppError(ValueError):
    pass


class Invalid(AppError):
    __module__ = "shop.errors"


class TestExceptionsThatHandlersAnswer:
    @pytest.mark.parametrize(
        ("handled", "status", "retry"),
        [
            (Invalid, 422, 422),
            (AppError, 400, 400),
            (ValueError, 400, UNKNOWN),
            (Exception, 400, UNKNOWN),
            (Invalid, 502, UNKNOWN),
        ],
    )
    def test_only_its_own_handlers_4xx_is_a_refusal(self, app, client, cover, handled, status, retry):
        app.register_error_handler(handled, lambda error: ("no", status))
        cover(lambda: fail(Invalid))
        assert twice(client) == [status, retry]

    def test_a_handler_for_a_built_in_class_declines_that_class(self, app, client, cover):
        app.register_error_handler(ValueError, lambda error: ("no", 400))
        cover(lambda: int("x"))
        assert twice(client) == [400, 400]

    @pytest.mark.parametrize(
        ("handled", "raised", "retry"),
        [
            (sa.exc.SQLAlchemyError, sa.exc.TimeoutError, UNKNOWN),
            (http.client.HTTPException, http.client.RemoteDisconnected, UNKNOWN),
            (sa.exc.NoResultFound, sa.exc.NoResultFound, 402),
            (sa.exc.SQLAlchemyError, type("OutOfStock", (sa.exc.SQLAlchemyError,), {"__module__": "shop"}), 402),
        ],
    )
    def test_a_librarys_class_needs_a_handler_of_its_own(self, app, client, cover, handled, raised, retry):
        app.register_error_handler(handled, lambda error: ("no", 402))
        cover(lambda: fail(raised))
        assert twice(client) == [402, retry]

    @pytest.mark.parametrize(("cause", "retry"), [(TimeoutError, UNKNOWN), (BrokenPipeError, UNKNOWN), (KeyError, 402)])
    def test_so_does_the_apps_own_if_it_stands_for_a_failed_call(self, app, client, cover, cause, retry):
        def view():
            raise Invalid from cause()

        app.register_error_handler(AppError, lambda error: ("no", 402))
        cover(view)
        assert twice(client) == [402, retry]

    @pytest.mark.parametrize(("module", "retry"), [("provider", UNKNOWN), ("shop", 402), ("shop.billing", 402)])
    def test_a_class_is_the_apps_own_only_if_it_is_in_the_apps_package(self, app, client, cover, module, retry):
        app.register_error_handler(AppError, lambda error: ("no", 402))
        cover(lambda: fail(type("Timeout", (AppError,), {"__module__": module})))
        assert twice(client) == [402, retry]

    def test_the_corrected_request_runs_under_its_key(self, app, client, cover, runs):
        app.register_error_handler(Invalid, lambda error: ("no", 422))
        cover(lambda: runs() if request.json else fail(Invalid))
        assert [fate(send(client, json=body)) for body in ({}, {"a": 1}, {"a": 1})] == [422, 201, "replayed"]

    def test_a_blueprints_catch_all_that_answers_first(self, app, client):
        app.register_error_handler(Invalid, lambda error: ("no", 422))
        blueprint = idempotent(Blueprint("shop", __name__))
        blueprint.register_error_handler(Exception, lambda error: ("oops", 400))
        blueprint.add_url_rule("/", "view", lambda: fail(Invalid), methods=["POST"])
        app.register_blueprint(blueprint)
        assert twice(client) == [400, UNKNOWN]

    def test_after_keep_the_handlers_answer_is_replayed(self, app, client, cover):
        app.register_error_handler(Invalid, lambda error: ("declined", 402))
        cover(keeping(lambda: fail(Invalid)))
        assert twice(client) == [402, "replayed"]

    def test_a_refusal_of_ours_from_inside_the_view_is_a_failure(self, client, cover):
        cover(lambda: fail(IdempotencyError("in_progress")))
        assert twice(client) == ["in_progress", UNKNOWN]

    @pytest.mark.parametrize("gate", ["blueprint", "inside", "outside"])
    @pytest.mark.parametrize("afterwards", [lambda: fail(Invalid), lambda: abort(422), lambda: ("no", 422)])
    def test_an_error_after_the_view_has_succeeded(self, app, client, runs, gate, afterwards):
        def serialised(view):
            return wraps(view)(lambda: view() and afterwards())

        app.register_error_handler(Invalid, lambda error: ("no", 422))
        blueprint, view = idempotent(Blueprint("shop", __name__)), lambda: runs()
        stack = {"blueprint": [serialised], "inside": [idempotent, serialised], "outside": [serialised, idempotent]}
        for decorator in stack[gate]:
            view = decorator(view)
        blueprint.post("/")(view)
        app.register_blueprint(blueprint)
        assert (twice(client), runs.count) == ([422, UNKNOWN], 1)

    def test_a_decorator_inside_the_gate_that_refuses_before_the_view(self, app, client, cover, runs):
        app.register_error_handler(Invalid, lambda error: ("no", 422))
        answers = iter([lambda: fail(Invalid), lambda: abort(403), lambda: redirect("/login"), lambda: None])

        def checked(view):
            return wraps(view)(lambda: next(answers)() or view())

        cover(checked(lambda: runs()))
        assert [fate(send(client)) for _ in range(5)] == [422, 403, 302, 201, "replayed"]


@pytest.mark.parametrize("ending", [fail, lambda: ("no", 503), lambda: abort(409)], ids=["raises", "5xx", "4xx"])
class TestATakeoverThatDoesNotSucceed:
    def crash_then(self, app, client, cover, ending, **options):
        cover(lambda: "ok" if current_claim.attempt == 1 else ending(), **options)
        with crash(app):
            send(client)
        assert send(client).status_code >= 400

    def test_after_a_rerun_the_key_is_unknown(self, app, client, cover, ending):
        self.crash_then(app, client, cover, ending, on_crash="rerun")
        assert fate(send(client)) == UNKNOWN

    @pytest.mark.parametrize("on_error", ["hold", "release"])
    def test_after_run_again_recover_is_asked_again(self, app, client, cover, ending, on_error):
        answers = iter([RUN_AGAIN, None])
        self.crash_then(app, client, cover, ending, recover=lambda: next(answers), on_error=on_error)
        assert (fate(send(client)), list(answers)) == (UNKNOWN, [])

    def test_where_both_reruns_are_safe_the_key_stays_this_requests(self, app, client, cover, ending):
        self.crash_then(app, client, cover, ending, on_crash="rerun", on_error="release")
        assert fate(send(client, data="other")) == "key_reused"
        assert fate(send(client)) in (500, 503, 409)


class TestKeep:
    def test_it_is_in_the_store_before_it_returns(self, app, client, cover, events):
        def view():
            current_claim.keep()
            return summarise_value(app.extensions["idem"].keyspace.store.read(events[0].id).value).state

        cover(view)
        assert send(client).text == "unknown"

    def test_it_raises_where_the_claim_has_been_lost(self, app, client, cover, runs, events):
        def view():
            store = app.extensions["idem"].keyspace.store
            store.delete(events[0].id, store.read(events[0].id).value[:16])
            current_claim.keep()
            return runs()

        cover(view)
        assert (fate(send(client)), runs.count, events[1].outcome) == ("in_progress", 0, "lost")

    def test_it_raises_where_the_store_is_down(self, app, client, cover, runs):
        def view():
            with store_down(app):
                current_claim.keep()
            return runs()

        cover(view)
        assert (fate(send(client)), runs.count) == ("store_unavailable", 0)

    @pytest.mark.parametrize(("status", "retry"), [(502, UNKNOWN), (402, UNKNOWN), (201, 200)])
    def test_a_duplicate_gets_a_success_only_after_one(self, client, cover, status, retry):
        cover(keeping(lambda: ("", status)), on_duplicate=200)
        assert twice(client) == [status, retry]


def test_a_refusal_from_inside_the_view_keeps_its_reason_under_the_apps_own_handlers(app, client, cover):
    app.register_error_handler(409, lambda error: ("A conflict", 409))

    def view():
        raise IdempotencyError("in_progress")

    cover(view, resumable=True)
    assert twice(client) == ["in_progress", "in_progress"]


def test_a_webhook_that_has_done_work_and_declines_is_listed_as_unknown(app, client):
    app.post("/")(webhook(lambda: current_claim.keep() or abort(404)))
    assert twice(client, key=None, headers={"Webhook-Id": "evt_1"}) == [404, UNKNOWN]


def test_a_webhook_needs_its_id_though_the_apps_keys_are_optional():
    app = make_app(required=False)
    app.post("/")(webhook(lambda: "ok"))
    assert fate(send(app.test_client(), key=None)) == "key_missing"


class TestOutsideARequest:
    @pytest.mark.parametrize(
        "call", [current_claim.keep, current_claim.release, current_claim.note, lambda: current_claim.derive_key("a")]
    )
    def test_a_bare_thread_fails_loudly(self, client, cover, call):
        with ThreadPoolExecutor(1) as pool:
            cover(lambda: str(pool.submit(call).exception()))
            assert "copy_current_request_context" in send(client).text

    def test_a_copied_context_carries_the_claim(self, client, cover):
        def view():
            work = copy_current_request_context(lambda: current_claim.keep() or current_claim.derive_key("a"))
            with ThreadPoolExecutor(1) as pool:
                return str(pool.submit(work).result() == current_claim.derive_key("a")), 402

        cover(view)
        assert (send(client).text, fate(send(client))) == ("True", "replayed")

    def test_keep_after_the_claim_has_ended(self, client, cover):
        later = []
        cover(lambda: later.append(copy_current_request_context(current_claim.keep)) or ("no", 400))
        send(client)
        with pytest.raises(IdempotencyError, match="no longer holds"):
            later[0]()


def test_a_stream_that_is_dropped_unclosed_stops_being_renewed(app, cover):
    cover(lambda: iter("ab"))
    environ = EnvironBuilder(method="POST", headers={"Idempotency-Key": "k"}).get_environ()
    stream = app(environ, lambda *args: None)
    assert len(current_keeper().leases) == 1
    del stream
    assert len(current_keeper().leases) == 0


@pytest.mark.parametrize("ending", [lambda: "ok", lambda: ("no", 400), lambda: ("no", 500)])
def test_a_request_is_freed_without_the_garbage_collector(app, cover, idle_keeper, ending):
    seen = []
    cover(lambda: seen.append(weakref.ref(request.environ["wsgi.input"])) or ending())
    gc.disable()
    try:
        app(EnvironBuilder(method="POST", data="a", headers={"Idempotency-Key": "k"}).get_environ(), lambda *args: None)
        assert seen[0]() is None
    finally:
        gc.enable()


def test_an_error_reporter_finds_no_credential_in_our_own_objects(app, client, cover):
    shown = []

    def note_locals(frame, event, argument):
        values = frame.f_locals.values() if "flask_idem" in frame.f_code.co_filename else ()
        ours = [value for value in values if type(value).__module__.startswith("flask_idem")]
        shown.extend(repr(value) for value in ours if not isinstance(value, dict))  # It scrubs a dict by its keys.

    cover(lambda: "ok")
    send(client, key="first")
    sys.setprofile(note_locals)
    try:
        assert twice(client, headers={"X-API-Key": "hunter2"}) == [200, "replayed"]
    finally:
        sys.setprofile(None)
    assert shown and not any("hunter2" in text for text in shown)


def test_a_success_that_never_reached_the_gate_is_reported(app, client, runs, events, caplog):
    def by_name(view):
        REGISTRY["view"] = view
        return wraps(view)(lambda: view and REGISTRY["view"]())

    blueprint = idempotent(Blueprint("shop", __name__))
    blueprint.post("/")(by_name(lambda: runs()))
    app.register_blueprint(blueprint)
    send(client)
    assert ([event.reason for event in events], "without its key being checked" in caplog.text) == (
        ["not_reached"],
        True,
    )


def test_a_commit_in_a_thread_that_has_the_request_is_work(client, cover, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/app.sqlite3", poolclass=sa.NullPool)

    def write():
        with engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE orders (id)")

    def view():
        with ThreadPoolExecutor() as pool:
            pool.submit(copy_current_request_context(write)).result()
        return "declined", 402

    cover(view)
    assert twice(client) == [402, "replayed"]
