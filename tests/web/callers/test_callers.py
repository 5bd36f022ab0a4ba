from base64 import b64encode
from functools import wraps
from uuid import uuid4

import flask_jwt_extended as jwt
import flask_login
import pytest
from flask import Flask, abort, g, make_response, request, session
from freezegun import freeze_time

from flask_idem import RUN_AGAIN, Blueprint, ConfigurationError, Idempotency, current_claim, idempotent
from flask_idem.stores import MemoryStore
from tests.web.helpers import UUID_KEY, fate, make_app, send, twice

REFUSED = "response_unavailable"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def basic(pair):
    return {"Authorization": f"Basic {b64encode(pair.encode()).decode()}"}


@pytest.fixture(params=["blueprint", "view"])
def guard(request, app, runs):
    """Routes the counting view behind an auth decorator, with the gate outside it or inside it."""

    def add(check):
        blueprint = Blueprint("shop", __name__)
        blueprint.idempotent()
        blueprint.add_url_rule("/", "v", check(idempotent(runs) if request.param == "view" else runs), methods=["POST"])
        app.register_blueprint(blueprint)

    return add


@pytest.mark.parametrize(
    ("key", "first", "second", "expected"),
    [
        ("k", bearer("a"), bearer("b"), REFUSED),
        ("k", bearer("a"), {}, REFUSED),
        ("k", bearer("a"), {"Authorization": "bearer  a"}, "replayed"),
        (UUID_KEY, bearer("a"), bearer("a"), "replayed"),
        (UUID_KEY, bearer("a"), bearer("b"), REFUSED),
        (UUID_KEY, bearer("a"), {}, REFUSED),
        ("k", basic("ann:x"), basic("bob:x"), REFUSED),
        ("k", basic("ann:x"), basic("ann:wrong"), REFUSED),
        ("k", {"X-API-Key": "a"}, {"X-API-Key": "b"}, REFUSED),
        ("k", {"Authorization": "Digest nonce=1"}, {"Authorization": "Digest nonce=2"}, REFUSED),
        ("k", {"X-Tenant": "a"}, {"X-Tenant": "b"}, REFUSED),
        ("k", {"X-Forwarded-Email": "a"}, {}, REFUSED),
        ("k", {}, {"Stripe-Account": "a"}, REFUSED),
        ("k", {"Cookie": "sid=a"}, {"Cookie": "sid=b"}, REFUSED),
        *[
            ("k", {"Cookie": f"{name}=a"}, {"Cookie": f"{name}=b"}, REFUSED)
            for name in ("_gateway_session", "mp_session", "amp_token", "bm_session", "AWSELBAuthSessionCookie-0")
        ],
        (UUID_KEY.replace("-", ""), bearer("a"), bearer("b"), REFUSED),
        ("0f" * 32, bearer("a"), bearer("b"), REFUSED),
        ("k", {"Cookie": "sid=a; x=1; _ga=1"}, {"Cookie": "x=1; AWSALB=2; sid=a"}, "replayed"),
        *[
            ("k", {name: "1"}, {name: "2"}, "replayed")
            for name in (
                *("User-Agent", "X-Forwarded-For", "traceparent", "X-Request-Id", "X-CSRF-Token", "X-Client-IP"),
                *("X-Stripe-Client-Telemetry", "X-Stainless-Retry-Count", "X-Amzn-Trace-Id", "Sec-Fetch-User"),
                "X-Azure-ClientIP",
            )
        ],
    ],
)
def test_a_second_request_by_its_credentials(app, cover, key, first, second, expected):
    cover()
    client = app.test_client(use_cookies=False)
    for headers, outcome in (first, 201), (second, expected), (first, "replayed"):
        cookie = {"HTTP_COOKIE": headers["Cookie"]} if "Cookie" in headers else {}
        response = send(client, key=key, headers=headers, environ_overrides=cookie)
        assert fate(response) == outcome
        assert outcome != REFUSED or "@idem.scope" in response.json["detail"]


def test_a_hand_written_decorator(client, guard, runs):
    def token_required(view):
        return wraps(view)(lambda: view() if request.headers.get("X-Shop-Token") in ("a", "b") else abort(401))

    guard(token_required)
    assert fate(send(client, headers={"X-Shop-Token": "wrong"})) == 401
    assert twice(client, headers={"X-Shop-Token": "a"}) == [201, "replayed"]
    assert fate(send(client, headers={"X-Shop-Token": "b"})) == REFUSED
    assert fate(send(client)) in (401, REFUSED)
    assert runs.count == 1


def test_the_apps_hooks_run_before_a_replay(app, client, cover):
    allowed = [True]
    app.before_request(lambda: None if allowed else abort(403))
    cover()
    send(client)
    allowed.clear()
    assert fate(send(client)) == 403


class TestFlaskLogin:
    @pytest.fixture(autouse=True)
    def users(self, app, guard):
        users = {name: type("User", (flask_login.UserMixin,), {"id": name})() for name in ("1", "2")}
        flask_login.LoginManager(app).user_loader(users.get)
        guard(flask_login.login_required)
        app.add_url_rule("/login", "login", lambda: "Log in")
        return users

    def logged_in(self, app, user_id, **more):
        client = app.test_client()
        with client.session_transaction() as stored:
            stored.update(_user_id=user_id, **more)
        return client

    def test_each_user_has_its_own_keys_on_any_device(self, app, caplog):
        clients = [self.logged_in(app, user_id) for user_id in "1212"]
        clients[2].set_cookie("theme", "dark")
        assert [send(client).json["run"] for client in clients] == [1, 2, 1, 2]
        assert "@idem.scope" not in caplog.text

    def test_a_deleted_or_logged_out_user_meets_the_apps_401(self, app, users):
        client = self.logged_in(app, "1")
        send(client)
        assert fate(send(app.test_client())) == 401
        del users["1"]
        assert fate(send(client)) == 401

    def test_a_redirect_to_the_login_page_is_not_stored(self, app):
        app.login_manager.login_view = "login"
        assert [fate(send(app.test_client())) for _ in range(2)] == [302, 302]

    def test_two_tenants_with_a_user_1(self, app):
        send(self.logged_in(app, "1", tenant="a"))
        assert fate(send(self.logged_in(app, "1", tenant="b"))) == REFUSED
        assert fate(send(self.logged_in(app, "1", tenant="a"), headers={"X-Tenant": "b"})) == REFUSED

    def test_a_loader_that_is_down_does_not_make_a_user_nobody(self, app, runs):
        app.login_manager.user_loader(lambda user_id: 1 / 0)
        assert (fate(send(self.logged_in(app, "1"))), runs.count) == (500, 0)


class TestJWT:
    @pytest.fixture(autouse=True)
    def revoked(self, app, guard):
        revoked = set()
        jwt.JWTManager(app).token_in_blocklist_loader(lambda header, claims: claims["sub"] in revoked)
        guard(jwt.jwt_required())
        return revoked

    def token(self, app, subject, **claims):
        with app.app_context():
            return bearer(jwt.create_access_token(subject, additional_claims=claims))

    def test_a_refreshed_token_replays_and_another_subject_runs(self, app, client):
        assert [send(client, headers=self.token(app, subject)).json["run"] for subject in "1212"] == [1, 2, 1, 2]

    def test_a_bad_token_meets_the_apps_own_answer(self, app, client, revoked):
        token = self.token(app, "1")
        send(client, headers=token)
        revoked.add("1")
        for headers, status in (token, 401), ({}, 401), (bearer("junk"), 422):
            assert twice(client, headers=headers) == [status, status]

    def test_two_tenants_with_a_user_1(self, app, client):
        send(client, headers=self.token(app, "1", tenant="a"))
        assert fate(send(client, headers=self.token(app, "1", tenant="b"))) == REFUSED
        assert fate(send(client, headers=self.token(app, "1", tenant="a", iss="other"))) == 201

    def test_an_app_context_around_requests_does_not_mix_callers(self, app, client):
        with app.app_context():
            assert [send(client, headers=self.token(app, subject)).json["run"] for subject in "12"] == [1, 2]


def test_looking_for_a_token_refuses_nobody(app, client, cover):
    jwt.JWTManager(app)
    cover()
    assert twice(client, headers=bearer("not-a-jwt")) == [201, "replayed"]


def test_a_user_from_the_session_or_the_server(app, cover):
    cover()
    runs = []
    for user in "abab":
        client = app.test_client()
        with client.session_transaction() as stored:
            stored["user_id"] = user
        runs += [
            send(client).json["run"],
            send(app.test_client(), key="other", environ_base={"REMOTE_USER": user}).json["run"],
        ]
    assert runs == [1, 2, 3, 4] * 2


@pytest.mark.parametrize("change", ["session", "cookie", "login"])
def test_a_retry_matches_with_or_without_the_first_responses_cookies(app, client, cover, runs, change):
    def view():
        response = make_response(runs())
        if change == "cookie":
            response.set_cookie("basket", "7")
        else:
            session["user_id" if change == "login" else "basket"] = 7
        return response

    cover(view)
    assert twice(client) == [201, "replayed"]
    without = send(app.test_client())
    assert fate(without) == "replayed" and "Set-Cookie" not in without.headers


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("_id", "ab", REFUSED),
        ("api_at", "ab", REFUSED),
        ("expires_at", (1800000000.5, 1800000001.5), "replayed"),
        ("touched_at", ("2027-01-01T10:00:00", "2027-01-01T10:00:01"), "replayed"),
    ],
)
def test_what_counts_in_a_session(app, cover, name, values, expected):
    cover()
    fates = []
    for value in values:
        client = app.test_client()
        with client.session_transaction() as stored:
            stored[name] = value
        fates.append(fate(send(client)))
    assert fates == [201, expected]


def test_a_guest_id_that_a_hook_makes_up(app, client, cover):
    app.before_request(lambda: session.setdefault("user_id", str(uuid4())) and None)
    cover()
    assert [fate(send(sender)) for sender in (client, client, app.test_client())] == [201, "replayed", "replayed"]


def test_a_refusal_does_not_hand_a_guest_another_id(app, client, cover, runs):
    app.before_request(lambda: session.setdefault("user_id", str(uuid4())) and None)
    cover(lambda: runs() and iter("ab"))
    lost = send(app.test_client(), buffered=False)
    assert fate(send(client)) == "in_progress"
    lost.close()
    assert (fate(send(client)), runs.count) == ("replayed", 1)


@pytest.mark.parametrize("ending", ["stream", "raise", "5xx"])
def test_a_view_that_logs_its_caller_in_and_does_not_finish(app, client, cover, runs, ending):
    def view():
        runs()
        session["user_id"] = 7
        current_claim.keep() if ending == "raise" else None
        return {"stream": lambda: iter("ab"), "raise": lambda: 1 / 0, "5xx": lambda: abort(502)}[ending]()

    cover(view, on_error="hold", recover=lambda: RUN_AGAIN)
    first = send(client, buffered=False)
    assert (fate(send(client)), runs.count) == ("in_progress" if ending == "stream" else REFUSED, 1)
    first.close()
    assert (fate(send(client)), runs.count) == ("replayed" if ending == "stream" else REFUSED, 1)


def test_a_view_that_logs_its_caller_out(client, cover, runs):
    cover(lambda: session.clear() or runs())
    with client.session_transaction() as stored:
        stored["user_id"] = 7
    assert twice(client) == [201, REFUSED]


def test_a_view_that_changes_the_session_and_raises_is_recovered(client, cover):
    cover(lambda: session.update(paid=True) or 1 / 0, on_error="hold", recover=lambda: "found")
    assert twice(client) == [500, "replayed"]


def test_a_view_that_gives_its_user_an_account(app, client, cover, runs):
    user = type("User", (flask_login.UserMixin,), {"id": 1, "account_id": None})()
    flask_login.LoginManager(app).request_loader(lambda request: user)
    cover(lambda: setattr(user, "account_id", 5) or runs())
    assert twice(client) == [201, "replayed"]


def test_a_token_that_expires_between_tries_on_a_route_open_to_guests(app, client, cover):
    jwt.JWTManager(app)
    cover()
    with freeze_time() as clock:
        with app.app_context():
            token = bearer(jwt.create_access_token("1"))
        send(client, headers=token)
        clock.tick(3600)
        assert fate(send(client, headers=token)) == REFUSED
        assert twice(client, key="new", headers=token) == [201, "replayed"]


@pytest.mark.parametrize("key", ["k", UUID_KEY])
@pytest.mark.parametrize("header", ["Authorization", "X-API-Key", "Authentication-Token"])
def test_so_it_is_for_a_token_that_the_apps_loader_no_longer_knows(app, client, cover, runs, key, header):
    users = {name: type("User", (flask_login.UserMixin,), {"id": name})() for name in ("ann", "bob")}
    flask_login.LoginManager(app).request_loader(lambda request: users.get(request.headers.get(header)))
    cover()
    assert [twice(client, key=key, headers={header: name}) for name in users] == [[201, "replayed"]] * 2
    del users["ann"]
    assert (fate(send(client, key=key, headers={header: "ann"})), runs.count) == (REFUSED, 2)
    assert twice(client, key="new", headers={header: "ann"}) == [201, "replayed"]


def test_its_pointer_does_not_stop_a_guest_who_has_two_names(app, client, cover):
    flask_login.LoginManager(app).request_loader(lambda request: None)
    cover(scope_by=["caller", "endpoint", "ip"], previous={"scope_by": ["caller", "endpoint"]})
    assert twice(client, key=UUID_KEY, headers=bearer("cart")) == [201, "replayed"]


def test_a_scope_function_decides_alone(runs):
    app = Flask(__name__)
    idem = Idempotency(app, store="memory://")
    app.before_request(lambda: setattr(g, "caller", callers.pop(0)))
    idem.scope(lambda: abort(401) if g.caller == "abort" else g.caller)
    app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
    cases = [(("a", "bc"), 201), (("ab", "c"), 201), (("a", "bc"), "replayed"), (0, 201), ("0", "replayed")]
    cases += [(None, "caller_unknown"), ("", "caller_unknown"), (("a", None), "caller_unknown"), ("abort", 401)]
    callers = [caller for caller, _ in cases]
    assert [fate(send(app.test_client(), headers=bearer(n))) for n in range(len(cases))] == [to for _, to in cases]


def test_a_scope_that_is_an_object_is_an_error(app, client, cover):
    app.testing = True
    cover(scope=object)
    with pytest.raises(ConfigurationError, match="must return text"):
        send(client)


@pytest.mark.parametrize(
    ("scope_by", "second", "expected"),
    [
        (["endpoint"], {"headers": bearer("b")}, "replayed"),
        (["caller"], {"path": "/other"}, "key_reused"),
        (["caller", "endpoint", "host"], {"base_url": "http://other.test"}, 201),
        (["caller", "endpoint", "query"], {"query_string": "a=1"}, 201),
        (["caller", "endpoint", "ip"], {"environ_base": {"REMOTE_ADDR": "192.0.2.1"}}, 201),
        (["caller", "endpoint"], {"environ_base": {"REMOTE_ADDR": "192.0.2.1"}}, REFUSED),
    ],
)
def test_scope_by(client, cover, scope_by, second, expected):
    for rule in ("/", "/other"):
        cover(rule=rule, scope_by=scope_by)
    send(client)
    assert fate(send(client, **second)) == expected


def test_a_new_secret_causes_no_second_run_and_no_credential_is_kept(runs, caplog):
    store, fates = MemoryStore(), []
    for secret in ("old", "new"):
        app = make_app(store=store, secret=secret)
        app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
        fates.append(fate(send(app.test_client(), headers=bearer("hunter2"))))
    assert fates == [201, REFUSED]
    assert "hunter2" not in repr(list(store.scan(""))) + caplog.text


def test_start_up_names_the_routes_that_replay_to_unknown_callers(client, cover, caplog):
    cover(rule="/guessed")
    cover(rule="/scoped", scope=lambda: 1)
    cover(rule="/refusing", on_duplicate=409)
    twice(client, "/guessed")
    [warning] = [message for message in caplog.messages if "@idem.scope" in message]
    assert warning.endswith("for: POST /guessed")
