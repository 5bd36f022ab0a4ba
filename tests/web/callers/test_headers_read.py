"""A header that the app read must be the same in a retry. One that nothing read changes freely."""

from dataclasses import dataclass
from uuid import uuid4

import pytest
from flask import abort, after_this_request, g, request, session, stream_with_context

from flask_idem import current_claim, idempotent, step
from flask_idem.testing import crash
from tests.web.helpers import UUID_KEY, fate, send

REFUSED = "response_unavailable"
GATEWAY = {"Authorization": "Bearer gateway"}
WAYS = {
    "get": lambda name: request.headers.get(name),
    "in": lambda name: name in request.headers,
    "getlist": lambda name: request.headers.getlist(name),
    "environ": lambda name: request.environ.get(f"HTTP_{name.upper().replace('-', '_')}"),
    "copy": lambda name: dict(request.environ).get(f"HTTP_{name.upper().replace('-', '_')}"),
    "dict": lambda name: dict(request.headers).get(name),
    "items": lambda name: {key.lower(): value for key, value in request.headers.items()}.get(name.lower()),
}


def tracing():
    names = (
        "traceparent X-Request-Id X-Amzn-Trace-Id X-B3-SpanId sentry-trace CF-Ray X-Stainless-Retry-Count User-Agent"
    )
    return {name: uuid4().hex for name in names.split()}


def fates(client, *headers, **request):
    return [fate(send(client, key=UUID_KEY, headers={**GATEWAY, **each}, **request)) for each in headers]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["X-Employee-Id", "X-One-Time-Token", "X-Geo-Api-Key"])
def test_a_hook_takes_the_caller_from_a_header(app, client, cover, runs, name, way):
    app.before_request(lambda: setattr(g, "employee", WAYS[way](name)))
    cover()
    assert fates(client, {name: "a"}, {name: "b"}, {}, {name: "a"}) == [201, REFUSED, REFUSED, "replayed"]
    assert f"{name} header" in send(client, key=UUID_KEY, headers=GATEWAY).json["detail"]
    assert runs.count == 1


@pytest.mark.parametrize("name", ["X-One-Time-Token", "X-Geo-Api-Key"])
def test_a_credential_counts_though_only_a_gateway_read_it(client, cover, name):
    cover()
    assert fates(client, {name: "a"}, {name: "b"}) == [201, REFUSED]


@pytest.mark.parametrize("options", [{}, {"scope": lambda: "ann"}, {"scope_by": ["endpoint"]}])
@pytest.mark.parametrize("order", [1, -1], ids=["preview first", "real first"])
def test_a_view_that_reads_a_header_which_is_there_or_not(client, cover, options, order):
    cover(lambda: "preview" if request.headers.get("X-Dry-Run") else "done", **options)
    first, second = [{"X-Dry-Run": "1"}, {}][::order]
    assert fates(client, first, second, first) == [200, REFUSED, "replayed"]


@pytest.mark.parametrize(
    "view",
    [
        lambda: stream_with_context(request.headers["X-Mode"] for _ in "ab"),
        lambda: current_claim.keep() or abort(403),
    ],
    ids=["stream", "error handler"],
)
def test_all_that_shapes_the_stored_answer_counts(app, client, cover, view):
    app.register_error_handler(403, lambda error: (request.headers["X-Mode"], 403))
    cover(view)
    assert fates(client, {"X-Mode": "a"}, {"X-Mode": "b"}, {"X-Mode": "a"})[1:] == [REFUSED, "replayed"]


@pytest.mark.parametrize("view", [lambda: "ok", lambda: iter("ok")])
def test_what_runs_afresh_for_a_replay_does_not_count(app, client, cover, view):
    app.after_request(lambda response: response.headers.set("Mode", request.headers["X-Mode"]) or response)
    cover(view)
    assert fates(client, {"X-Mode": "a", "X-Unread": "a"}, {"X-Mode": "b", "X-Unread": "b"}) == [200, "replayed"]


@pytest.mark.parametrize(
    "log", [lambda: request.headers.get("X-Request-Id"), lambda: dict(request.headers), lambda: str(request.headers)]
)
def test_a_logging_hook_does_not_stop_an_ordinary_retry(app, client, cover, log):
    app.before_request(lambda: log() and None)
    cover()
    assert fates(client, tracing(), tracing(), {}) == [201, "replayed", "replayed"]


def test_ignore_headers(client, cover):
    cover(lambda: request.headers["X-Try"], ignore_headers=["x-try", "X-Device-Nonce-Token"])
    assert fates(client, *({"X-Try": n, "X-Device-Nonce-Token": n} for n in "12")) == [200, "replayed"]


def test_with_a_scope_function_only_what_the_view_read_counts_and_no_credential(app, client, cover):
    app.before_request(lambda: request.headers["X-Hook"] and None)
    cover(lambda: request.headers["X-Auth-Token"], scope=lambda: request.headers["X-Scope"][0])
    tries = [{"X-Hook": n, "X-Auth-Token": n, "X-Scope": f"a{n}"} for n in "12"]
    assert fates(client, *tries) == [200, "replayed"]


@pytest.mark.parametrize("name", ["X-Concert-Id", "X-Author-Id", "X-Card-Token", "X-Partition-Key"])
def test_with_a_scope_function_a_header_that_only_sounds_like_a_credential_counts(client, cover, name):
    cover(lambda: request.headers[name], scope=lambda: "ann")
    assert fates(client, {name: "a"}, {name: "b"}, {name: "a"}) == [200, REFUSED, "replayed"]


@pytest.mark.parametrize(("name", "parsed"), [("Accept", "accept_mimetypes"), ("If-Match", "if_match")])
def test_with_a_scope_function_a_header_counts_though_a_hook_parsed_it_first(app, client, cover, name, parsed):
    app.before_request(lambda: getattr(request, parsed) and None)
    cover(lambda: str(getattr(request, parsed)), scope=lambda: "ann")
    assert fates(client, {name: '"a/a"'}, {name: '"b/b"'}, {name: '"a/a"'}) == [200, REFUSED, "replayed"]


@pytest.mark.parametrize("fingerprint", [False, lambda: "same"])
@pytest.mark.parametrize(("scope", "expected"), [(lambda: "ann", "replayed"), (None, REFUSED)])
def test_where_the_app_says_what_the_same_request_is(client, cover, fingerprint, scope, expected):
    cover(lambda: request.headers["X-Mode"], scope=scope, fingerprint=fingerprint)
    assert fates(client, {"X-Mode": "a"}, {"X-Mode": "b"}) == [200, expected]


def test_what_a_killed_attempt_read_counts_for_every_later_one(app, client, cover):
    price = step(lambda: request.headers["X-Currency"], name="price")
    cover(lambda: price(), resumable=True)
    with crash(app, step="price"):
        fates(client, {"X-Currency": "eur"})
    tries = [{"X-Currency": currency} for currency in ("usd", "eur", "usd", "eur")]
    assert fates(client, *tries) == [REFUSED, 200, REFUSED, "replayed"]


def test_outer_middleware_sees_what_the_app_writes_to_the_environ(app, client):
    inner, seen = app.wsgi_app, {}

    @app.post("/")
    @idempotent
    def view():
        request.environ["a"] = request.environ.setdefault("b", 1)
        request.environ.update(c=1)
        del request.environ["gone"]
        return "ok"

    app.wsgi_app = lambda environ, start: (inner(environ, start), seen.update(environ))[0]
    send(client, environ_overrides={"gone": 1})
    assert [seen.get(name) for name in ("a", "b", "c", "gone")] == [1, 1, 1, None]


@pytest.mark.parametrize("retry", [{"X-Api-Version": "2"}, {"X-Api-Version": "1", "X-Dry-Run": "1"}])
def test_a_view_that_goes_through_all_headers_has_read_each_and_the_absent_ones(client, cover, retry):
    cover(lambda: dict(request.headers.items()))
    first = {"X-Api-Version": "1"}
    assert fates(client, first, retry, {**first, **tracing()}) == [200, REFUSED, "replayed"]


@dataclass
class Employee:
    number: str


class Row:
    def __init__(self, id):
        self.id = id


@pytest.mark.parametrize(
    "kind", [str, int, lambda n: int(n) + 2**60, lambda n: {"id": n}, lambda n: ("acme", n), Employee, Row]
)
def test_a_caller_that_a_middleware_puts_in_the_environ(app, client, cover, kind):
    def middleware(environ, start_response, inner=app.wsgi_app):
        environ["acme.employee"] = kind(environ["HTTP_X_EMPLOYEE_ID"])
        environ.update({"acme.request_id": uuid4().hex, "acme.began": uuid4().int, "acme.span": object()})
        return inner(environ, start_response)

    app.wsgi_app = middleware
    cover(lambda: str([request.environ[f"acme.{name}"] for name in ("employee", "request_id", "began", "span")]))
    assert fates(client, *({"X-Employee-Id": who} for who in "121")) == [200, REFUSED, "replayed"]


@pytest.mark.parametrize("into", [lambda: request.environ, lambda: request.environ["acme.context"]])
def test_a_caller_that_a_hook_copies_into_the_environ(app, client, cover, into):
    def middleware(environ, start_response, inner=app.wsgi_app):
        environ.update({"acme.principal": [environ["HTTP_X_N"]], "acme.context": {}})
        return inner(environ, start_response)

    app.wsgi_app = middleware
    app.before_request(lambda: into().update({"acme.name": request.environ["acme.principal"][0]}))
    cover(lambda: into()["acme.name"])
    assert fates(client, *({"X-N": who} for who in "121")) == [200, REFUSED, "replayed"]


@pytest.mark.parametrize("names", [iter, lambda environ: environ.keys()])
def test_a_view_that_goes_through_the_environs_names_has_read_them(client, cover, names):
    cover(lambda: str("HTTP_X_DRY_RUN" in names(request.environ)))
    assert fates(client, {"X-Dry-Run": "1"}, {}, {"X-Dry-Run": "1"}) == [200, REFUSED, "replayed"]


def test_so_has_a_hook(app, client, cover):
    app.before_request(lambda: vars(request).update(flags=[name for name in request.environ if "FLAG" in name]))
    cover()
    assert fates(client, {"X-Flag-Dry": "1"}, {}, {"X-Flag-Dry": "1"}) == [201, REFUSED, "replayed"]


def test_a_refusal_names_the_variable_that_differed(app, client, cover):
    app.before_request(lambda: request.environ.update(ticket=uuid4().hex))
    cover(lambda: request.environ["ticket"])
    assert "WSGI variable 'ticket'" in [send(client) for _ in range(2)][1].json["detail"]


def test_a_cookie_counts_for_a_user_if_the_app_read_it(app, client, cover):
    def view():
        after_this_request(lambda response: response.delete_cookie("cart") or response)
        return str([request.cookies.get(name) for name in ("org", "cart", "remember_token")])

    cover(view)
    app.get("/login")(lambda: session.update(user_id=1) or "")
    client.get("/login")
    client.set_cookie("cart", "tea")
    seen = []
    for org in "aba":
        for name, value in {"org": org, "unread": uuid4().hex, "remember_token": uuid4().hex}.items():
            client.set_cookie(name, value)
        seen.append(fate(send(client)))
    assert seen == [200, REFUSED, "replayed"]


@pytest.mark.parametrize("name", ["X-Forwarded-Client-Cert", "X-Origin-Secret"])
def test_a_proxys_own_secret_does_not_make_two_guests_one(client, cover, name):
    cover()
    peers = [{"REMOTE_ADDR": address} for address in ("192.0.2.1", "192.0.2.2")]
    assert [fate(send(client, headers={name: "same"}, environ_base=peer)) for peer in peers] == [201, REFUSED]


@pytest.mark.parametrize("key", [UUID_KEY, "01ARZ3NDEKTSV4RRFFQ69G5FAV", "1"])
def test_another_basic_pair_is_a_rotation_unless_it_sends_another_request(client, cover, key):
    cover()
    assert [fate(send(client, key=key, auth=(f"id{n}", f"secret{n}"))) for n in "12"] == [201, REFUSED]
    assert fate(send(client, key=key, auth=("id3", "secret3"), json="other")) == 201
