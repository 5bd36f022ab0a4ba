"""A caller whose credential changes, lapses or fails between tries never gets a second run."""

from datetime import timedelta
from itertools import permutations
from uuid import uuid4

import flask_jwt_extended as jwt
import flask_login
import pytest
from flask import abort, redirect, request, session
from freezegun import freeze_time

from flask_idem import idempotent
from flask_idem.testing import crash, race
from tests.web.helpers import UUID_KEY, fate, make_app, send, twice

from .test_callers import basic

REFUSED = "response_unavailable"
ULID = "01JAB3C4D5E6F7G8H9J0KMNPQR"


def api_key(value):
    return {"X-API-Key": value}


def bearer(value):
    return {"Authorization": f"Bearer {value}"}


def user(id):
    return type("User", (flask_login.UserMixin,), {"id": id})()


@pytest.mark.parametrize(
    "credential", [api_key, bearer, lambda value: {"X-Auth-Token": value}, lambda value: basic(f"{value}:")]
)
@pytest.mark.parametrize("key", ["inv-7", ULID, UUID_KEY])
def test_the_same_request_under_a_rotated_credential(client, cover, runs, credential, key):
    cover()
    tries = [fate(send(client, key=key, headers=credential(value), json=1)) for value in ("one", "two", "two", "one")]
    assert (tries, runs.count) == ([201, REFUSED, REFUSED, "replayed"], 1)


CREDENTIALS = {
    "API key": api_key("one"),
    "bearer": bearer("two"),
    "Basic": basic("ann:three"),
    "signed": {"Authorization": 'Digest username="ann", response="four"'},
    "the app's own header": {"X-Service-Token": "five"},
}


@pytest.mark.parametrize(("first", "second"), list(permutations(CREDENTIALS, 2)))
@pytest.mark.parametrize("key", ["inv-7", UUID_KEY])
def test_the_same_request_under_another_kind_of_credential(client, cover, runs, first, second, key):
    cover()
    tries = [fate(send(client, key=key, headers=CREDENTIALS[kind], json=1)) for kind in (first, second, first)]
    assert (tries, runs.count) == ([201, REFUSED, "replayed"], 1)


@pytest.fixture(params=["JWT", "request_loader"])
def token_for(request, app):
    if request.param == "request_loader":
        loader = flask_login.LoginManager(app).request_loader
        loader(lambda request: user(request.authorization.token) if request.authorization else None)
        return bearer
    jwt.JWTManager(app)
    with app.app_context():
        return {name: bearer(jwt.create_access_token(name)) for name in ("ann", "bob")}.get


@pytest.mark.parametrize("order", [1, -1], ids=["to the token", "from the token"])
@pytest.mark.parametrize("key", ["inv-7", UUID_KEY])
def test_nor_between_an_api_key_and_a_users_token(client, cover, runs, token_for, key, order):
    cover()
    first, second = [api_key("one"), token_for("ann")][::order]
    tries = [fate(send(client, key=key, headers=headers)) for headers in (first, second, first)]
    assert (tries, runs.count) == ([201, REFUSED, "replayed"], 1)


def test_nor_with_a_token_that_has_expired(app, client, cover, runs):
    jwt.JWTManager(app)
    cover()
    with app.app_context():
        token = bearer(jwt.create_access_token("7", expires_delta=timedelta(seconds=-1)))
    assert ([fate(send(client, headers=headers)) for headers in (api_key("one"), token)], runs.count) == (
        [201, REFUSED],
        1,
    )


@pytest.mark.parametrize("headers", [api_key("one"), {}])
@pytest.mark.parametrize("login", ["session", "server"])
def test_nor_when_it_has_become_a_user(client, cover, login, headers):
    cover()
    send(client, headers=api_key("one"))
    with client.session_transaction() as stored:
        stored.update({"user_id": 7} if login == "session" else {})
    environ = {"REMOTE_USER": "ann"} if login == "server" else {}
    assert fate(send(client, headers=headers, environ_base=environ)) == REFUSED


@pytest.mark.parametrize("key", ["inv-7", UUID_KEY])
def test_two_verified_users_may_send_the_same_request_under_one_key(client, cover, token_for, key):
    cover()
    assert [twice(client, key=key, headers=token_for(name)) for name in ("ann", "bob")] == [[201, "replayed"]] * 2


@pytest.mark.parametrize("credential", [api_key, bearer])
def test_another_request_under_the_same_key_is_another_customer(client, cover, credential):
    cover()
    tries = [("a", 1), ("a", 2), ("b", 2), ("b", 2), ("c", 2), ("a", 1)]
    expected = [201, "key_reused", 201, "replayed", REFUSED, "replayed"]
    assert [fate(send(client, headers=credential(who), json=body)) for who, body in tries] == expected


def test_a_key_that_was_given_back_runs_under_the_new_credential(client, cover, runs):
    cover(lambda: abort(401) if request.headers["X-API-Key"] == "revoked" else runs())
    tries = [fate(send(client, headers=api_key(value))) for value in ("revoked", "new", "newer", "new")]
    assert tries == [401, 201, REFUSED, "replayed"]


def test_a_killed_run_is_not_rerun_under_the_new_credential(app, client, cover, runs):
    cover(on_crash="rerun")
    with crash(app):
        send(client, headers=api_key("one"))
    assert (fate(send(client, headers=api_key("two"))), runs.count) == (REFUSED, 1)


def test_it_is_refused_for_as_long_as_the_first_is_kept(client, cover):
    with freeze_time() as clock:
        cover(lambda: str(clock.tick(9)), ttl=100)
        send(client, headers=api_key("one"))
        clock.tick(99)
        assert fate(send(client, headers=api_key("two"))) == REFUSED
        clock.tick(2)
        assert fate(send(client, headers=api_key("two"))) == 200


def test_several_credentials_at_once_run_once_on_every_store(store_url, runs):
    app = make_app(store=store_url)
    app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
    answers = race(app, lambda: send(app.test_client(), headers=api_key(uuid4().hex)), 4)
    assert (sorted(map(str, map(fate, answers))), runs.count) == (["201", *["in_progress"] * 3], 1)


@pytest.mark.parametrize(
    ("key", "first", "second", "expected"),
    [
        ("1", ("8.8.8.8", None), ("9.9.9.9", None), REFUSED),
        ("1", ("8.8.8.8", None), ("8.8.8.8", None), "replayed"),
        (ULID, ("8.8.8.8", None), ("9.9.9.9", None), "replayed"),
        ("1", ("10.0.0.1", "8.8.8.8"), ("10.0.0.1", "9.9.9.9"), REFUSED),
        ("1", ("10.0.0.1", "8.8.8.8, 10.0.0.7"), ("10.0.0.2", "8.8.8.8, 10.0.0.8"), "replayed"),
        ("1", ("10.0.0.1", "8.8.8.8"), ("10.0.0.1", "8.8.8.8, 9.9.9.9"), REFUSED),
        ("1", ("8.8.8.8", None), ("9.9.9.9", "8.8.8.8"), REFUSED),
        ("1", ("10.0.0.1", "192.168.0.5"), ("10.0.0.1", "192.168.0.6"), REFUSED),
    ],
)
def test_a_guest_with_a_guessable_key_proves_its_address(client, cover, key, first, second, expected):
    def post(peer, forwarded):
        headers = {"X-Forwarded-For": forwarded} if forwarded else {}
        return fate(send(client, key=key, headers=headers, environ_base={"REMOTE_ADDR": peer}))

    cover()
    assert [post(*first), post(*second)] == [201, expected]


def test_a_caller_with_a_credential_may_change_its_address(client, cover):
    cover()
    tries = [send(client, "/", "1", headers=bearer("a"), environ_base={"REMOTE_ADDR": f"8.8.8.{n}"}) for n in (1, 2)]
    assert list(map(fate, tries)) == [201, "replayed"]


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [(ValueError, 500), (KeyError, 500), (AttributeError, 500), (TypeError, 500), (None, REFUSED)],
)
def test_a_user_loader_that_fails_on_the_retry(app, client, cover, runs, trouble, expected):
    def load(id):
        if runs.count and trouble:
            raise trouble
        return None if runs.count else user(id)

    flask_login.LoginManager(app).user_loader(load)
    cover()
    with client.session_transaction() as stored:
        stored["_user_id"] = "7"
    assert (twice(client), runs.count) == ([201, expected], 1)


@pytest.mark.parametrize("trouble", ["blocklist", "new signing key"])
def test_a_token_check_that_fails_on_the_retry(app, client, cover, runs, trouble):
    jwt.JWTManager(app).token_in_blocklist_loader(lambda *token: {0: False}[runs.count])
    cover()
    with app.app_context():
        token = bearer(jwt.create_access_token("7"))
    send(client, headers=token)
    if trouble != "blocklist":
        app.config["JWT_SECRET_KEY"] = "another" * 8
    assert (fate(send(client, headers=token)), runs.count) == (500 if trouble == "blocklist" else REFUSED, 1)


def test_an_expired_token_meets_the_apps_own_check_inside_the_gate(app, client, cover, runs):
    jwt.JWTManager(app)
    cover(jwt.jwt_required()(lambda: runs()))
    with freeze_time() as clock, app.app_context():
        token = bearer(jwt.create_access_token("7"))
        send(client, headers=token)
        clock.tick(3600)
        assert fate(send(client, headers=token)) == 401
        assert fate(send(client, headers=bearer(jwt.create_access_token("7")))) == "replayed"


def test_a_hook_that_logs_in_a_new_guest_for_each_request_without_a_cookie(app, cover, runs):
    flask_login.LoginManager(app).user_loader(user)
    app.before_request(lambda: flask_login.login_user(user(uuid4().hex)) and None)
    cover()
    assert ([fate(send(app.test_client())) for _ in range(2)], runs.count) == ([201, REFUSED], 1)


@pytest.mark.parametrize(("key", "expected"), [(UUID_KEY, "replayed"), ("inv-7", REFUSED)])
def test_a_token_that_the_apps_loader_verifies_may_be_refreshed_under_a_uuid(app, client, cover, key, expected):
    flask_login.LoginManager(app).request_loader(lambda request: user(request.headers["X-Shop-Token"][0]))
    app.before_request(lambda: request.headers.get("X-One-Time-Token") and None)
    cover()
    tries = [{"X-Shop-Token": "7a"}, {"X-Shop-Token": "7b"}, {"X-Shop-Token": "7a", "X-One-Time-Token": "b"}]
    assert [fate(send(client, key=key, headers=headers)) for headers in tries] == [201, expected, REFUSED]


def test_a_view_that_logs_out_by_clearing_the_session(app, client, cover, runs):
    flask_login.LoginManager(app).user_loader(user)
    cover(lambda: session.clear() or runs())
    with client.session_transaction() as stored:
        stored["_user_id"] = "7"
    assert (twice(client), runs.count) == ([201, REFUSED], 1)


def test_a_view_that_changes_what_the_scope_function_says(client, cover, runs):
    cover(lambda: session.update(who="ann") or runs(), scope=lambda: session.get("who", "guest"))
    assert (twice(client), runs.count) == ([201, REFUSED], 1)


@pytest.mark.parametrize(("browser", "is_linked"), [("first", True), ("another", False)])
def test_only_its_own_visitor_learns_where_a_form_led(client, cover, browser, is_linked):
    cover(lambda: redirect("/receipts/secret"))
    send(client, key=UUID_KEY, data={"a": 1}, headers={"User-Agent": "first"})
    page = send(client, key=UUID_KEY, data={"a": 2}, headers={"User-Agent": browser, "Accept": "text/html"})
    assert (page.status_code, "/receipts/secret" in page.text) == (422, is_linked)
    assert fate(send(client, key=UUID_KEY, data={"a": 1}, headers={"User-Agent": browser})) == "replayed"
