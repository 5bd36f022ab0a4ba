"""Extensions that work in hooks, and WSGI middleware."""

import gzip
import re

import pytest
from flask import Blueprint, Flask, abort, render_template_string, request, url_for
from flask_compress import Compress
from flask_cors import CORS, cross_origin
from flask_limiter import Limiter
from flask_wtf import CSRFProtect, FlaskForm
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix
from wtforms import StringField
from wtforms.validators import DataRequired

from flask_idem import Idempotency, from_form, idempotent
from flask_idem.testing import store_down

from .apps import REPLAYED, make_app, post, refusal

ORIGINS = ["https://a.example", "https://b.example"]
TEXT = "tea " * 1000


def add_orders(app, cover, *decorators, answer=lambda: ({"text": TEXT}, 201), **options):
    blueprint = Blueprint("shop", __name__)

    def create():
        app.runs.append(request.remote_addr)
        return answer()

    view = cover(blueprint, **options)(create)
    for decorator in decorators:
        view = decorator(view)
    blueprint.post("/orders")(view)
    app.register_blueprint(blueprint)
    return app


@pytest.fixture(params=["extension", "decorator"])
def cors_app(request, cover):
    def build(**details):
        app = make_app()
        if request.param == "decorator":
            return add_orders(app, cover, cross_origin(origins=ORIGINS), **details)
        CORS(app, origins=ORIGINS)
        return add_orders(app, cover, **details)

    return build


def allowed(response):
    return response.headers.getlist("Access-Control-Allow-Origin")


def exposed(response):
    return response.headers.getlist("Access-Control-Expose-Headers")


@pytest.mark.parametrize(
    "details", [{}, {"answer": lambda: abort(409), "store_statuses": [409]}], ids=["return", "abort"]
)
def test_cors_answers_each_replay_for_its_own_origin(cors_app, details):
    app = cors_app(**details)
    answers = [post(app, headers={"Origin": origin}) for origin in [*ORIGINS, "https://other.example"]]
    assert [(answer.headers[REPLAYED], allowed(answer)) for answer in answers[1:]] == [
        ("true", ORIGINS[1:]),
        ("true", []),
    ]
    assert [exposed(answer) for answer in answers[1:]] == [["Idempotent-Replayed, Retry-After"], []]
    assert answers[1].headers.getlist("Vary") == ["Origin"]
    assert len(app.runs) == 1


def test_cors_lets_a_page_read_a_refusal(cors_app):
    app = cors_app()
    post(app, headers={"Origin": ORIGINS[0]})
    refused = [post(app, key=key, headers={"Origin": ORIGINS[1]}, data="changed") for key in (None, "k1")]
    with store_down(app):
        refused.append(post(app, headers={"Origin": ORIGINS[1]}))
    assert [answer.status_code for answer in refused] == [400, 422, 503]
    for answer in refused:
        assert (allowed(answer), exposed(answer)) == (ORIGINS[1:], ["Idempotent-Replayed, Retry-After"])


def test_cors_keeps_the_headers_that_the_app_exposes(cover):
    app = add_orders(make_app(), cover, cross_origin(send_wildcard=True, expose_headers=["X-Total", "retry-after"]))
    for _ in range(2):
        answer = post(app, headers={"Origin": ORIGINS[0]})
        assert (allowed(answer), exposed(answer)) == (["*"], ["X-Total, retry-after, Idempotent-Replayed"])


def test_cors_is_found_inside_an_explicit_declaration():
    app = make_app()
    app.post("/orders")(idempotent(cross_origin(origins=ORIGINS)(lambda: "Done")))
    answers = [post(app, headers={"Origin": origin}) for origin in ORIGINS]
    assert (answers[1].headers[REPLAYED], allowed(answers[1])) == ("true", ORIGINS[1:])


def test_a_view_that_reads_the_origin_is_not_replayed_to_another(cors_app):
    app = cors_app(answer=lambda: request.headers["Origin"])
    assert [post(app, headers={"Origin": origin}).status_code for origin in ORIGINS] == [200, 409]


def test_a_cors_preflight_needs_no_key(cors_app):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "idempotency-key"}
    answer = cors_app().test_client().options("/orders", headers={"Origin": ORIGINS[0], **asks})
    assert (answer.status_code, answer.headers["Access-Control-Allow-Headers"]) == (200, "idempotency-key")


def plain(response):
    return gzip.decompress(response.data) if response.content_encoding == "gzip" else response.data


@pytest.mark.parametrize("encodings", [("gzip", "identity", "gzip"), ("identity", "gzip", "identity")])
@pytest.mark.parametrize("registered", [True, False], ids=["extension", "decorator"])
def test_each_replay_is_compressed_as_its_own_request_asks(cover, encodings, registered):
    app = make_app()
    app.config["COMPRESS_REGISTER"] = registered
    compress = Compress(app)
    add_orders(app, cover, *([] if registered else [compress.compressed()]), answer=lambda: TEXT)
    for encoding in encodings:
        answer = post(app, headers={"Accept-Encoding": encoding})
        assert (plain(answer), answer.content_length) == (TEXT.encode(), len(answer.data))
        assert (answer.content_encoding or "identity") == encoding
    assert len(app.runs) == 1


def test_a_compressed_stream_is_recorded_plain(cover):
    app = make_app()
    Compress(app)
    add_orders(app, cover, answer=lambda: iter([TEXT, TEXT]))
    assert post(app, headers={"Accept-Encoding": "deflate"}).content_encoding == "deflate"
    again = post(app)
    assert (again.text, again.headers[REPLAYED]) == (TEXT * 2, "true")


class OrderForm(FlaskForm):
    item = StringField(validators=[DataRequired()])


@pytest.fixture(params=[True, False], ids=["CSRFProtect", "FlaskForm"])
def form_app(request, cover):
    app, blueprint = make_app(), Blueprint("shop", __name__)
    if request.param:
        CSRFProtect(app)

    @blueprint.route("/orders", methods=["GET", "POST"])
    @cover(blueprint, key=from_form())
    def order():
        form = OrderForm()
        if form.validate_on_submit():
            app.runs.append(form.item.data)
            return app.redirect(f"/receipts/{len(app.runs)}", 303)
        page = render_template_string("{{ form.hidden_tag() }}{{ idempotency_field() }}", form=form)
        return page, 400 if form.errors else 200

    app.register_blueprint(blueprint)
    return app


def hidden_fields(response):
    return dict(re.findall(r'name="(\w+)"[^>]* value="([^"]+)"', response.text))


def test_a_wtf_form_that_is_sent_twice_lands_on_one_receipt(form_app):
    browser = form_app.test_client()
    fields = {**hidden_fields(browser.get("/orders")), "item": "tea"}
    assert [browser.post("/orders", data=fields).location for _ in range(2)] == ["/receipts/1"] * 2
    fresh = {**hidden_fields(browser.get("/orders")), "item": "tea"}
    assert browser.post("/orders", data=fresh).location == "/receipts/2"


@pytest.mark.parametrize("mistake", [{"csrf_token": "stale"}, {"item": ""}])
def test_a_wtf_error_gives_the_key_back(form_app, mistake):
    browser = form_app.test_client()
    fields = {**hidden_fields(browser.get("/orders")), "item": "tea"}
    assert browser.post("/orders", data={**fields, **mistake}).status_code == 400
    assert browser.post("/orders", data=fields).status_code == 303
    assert form_app.runs == ["tea"]


def test_a_changed_wtf_form_is_refused_with_a_page(form_app):
    browser = form_app.test_client()
    fields = hidden_fields(browser.get("/orders"))
    browser.post("/orders", data={**fields, "item": "tea"})
    changed = browser.post("/orders", data={**fields, "item": "cocoa"}, headers={"Accept": "text/html,*/*;q=0.8"})
    assert (changed.status_code, changed.mimetype, form_app.runs) == (422, "text/html", ["tea"])


def limiter_for(app, **details):
    return Limiter(lambda: "everyone", app=app, storage_uri="memory://", headers_enabled=True, **details)


def test_a_default_limit_counts_replays_and_reports_afresh(cover):
    app = make_app()
    app.limiter = limiter_for(app, default_limits=["3/hour"])
    add_orders(app, cover)
    answers = [post(app) for _ in range(4)]
    assert [answer.status_code for answer in answers] == [201, 201, 201, 429]
    assert [answer.headers.getlist("X-RateLimit-Remaining") for answer in answers] == [["2"], ["1"], ["0"], ["0"]]
    assert len(app.runs) == 1


def test_a_routes_limit_gives_the_key_back(cover):
    app = make_app()
    limiter = limiter_for(app)
    add_orders(app, cover, limiter.limit("1/hour"))
    assert [post(app, key=key).status_code for key in ("k1", "k2")] == [201, 429]
    limiter.reset()
    again = post(app, key="k2")
    assert (again.status_code, REPLAYED in again.headers, len(app.runs)) == (201, False, 2)


def test_a_routes_limit_counts_replays(cover):
    app = make_app()
    add_orders(app, cover, limiter_for(app).limit("1/hour"))
    assert [post(app).status_code for _ in range(2)] == [201, 429]


@pytest.mark.parametrize(
    ("config", "untouched"),
    [({"RATELIMIT_HEADER_RETRY_AFTER": "X-RateLimit-Retry-After"}, True), ({}, False)],
    ids=["renamed", "default"],
)
def test_a_limiter_that_sends_headers_raises_retry_after_unless_its_own_is_renamed(cover, config, untouched):
    app = make_app()
    app.config.update(config)
    app.limiter = limiter_for(app, default_limits=["9/hour"])
    add_orders(app, cover)
    with store_down(app):
        refused = post(app)
    assert (refusal(refused), refused.headers["Retry-After"] == "1") == ((503, "store_unavailable"), untouched)


@pytest.fixture(params=["inside", "outside"])
def wrapped_app(request):
    """An app with a middleware that was added before Idempotency, or after it."""

    def build(middleware):
        app = Flask(__name__)
        app.testing, app.runs = True, []
        if request.param == "outside":
            Idempotency(app)
        app.wsgi_app = middleware(app.wsgi_app)
        if request.param == "inside":
            Idempotency(app)
        return app

    return build


def test_proxy_fix_says_whose_address_it_is(wrapped_app, cover):
    app = add_orders(wrapped_app(ProxyFix), cover, scope_by=["caller", "endpoint", "ip"])
    for client, proxy in [("192.0.2.1", "10.0.0.1"), ("192.0.2.2", "10.0.0.1"), ("192.0.2.1", "10.0.0.2")]:
        assert post(app, headers={"X-Forwarded-For": client}, environ_base={"REMOTE_ADDR": proxy}).status_code == 201
    assert app.runs == ["192.0.2.1", "192.0.2.2"]


def test_proxy_fix_says_which_host_and_prefix_it_is(wrapped_app, cover):
    app = wrapped_app(lambda inner: ProxyFix(inner, x_host=1, x_prefix=1))
    add_orders(app, cover, answer=lambda: url_for(".create", _external=True))
    forwarded = {"X-Forwarded-Host": "shop.example", "X-Forwarded-Prefix": "/v1"}
    answers = [post(app, headers=forwarded, base_url=f"http://{node}") for node in ("node1", "node2")]
    assert ([answer.text for answer in answers], len(app.runs)) == (["http://shop.example/v1/orders"] * 2, 1)
    assert post(app, headers={**forwarded, "X-Forwarded-Prefix": "/v2"}).text == "http://shop.example/v2/orders"


def test_mounted_apps_share_a_store_but_no_keys(wrapped_app, cover, new_store_url):
    store = new_store_url("sqlite")
    mounts = {f"/{name}": add_orders(make_app(store=store), cover, answer=lambda name=name: name) for name in "ab"}
    front = add_orders(wrapped_app(lambda inner: DispatcherMiddleware(inner, mounts)), cover, answer=lambda: "front")
    for replayed in (False, True):
        answers = [post(front, path) for path in ("/orders", "/a/orders", "/b/orders")]
        assert [answer.text for answer in answers] == ["front", "a", "b"]
        assert [REPLAYED in answer.headers for answer in answers] == [replayed] * 3


def test_an_app_that_is_mounted_in_itself_is_protected(wrapped_app):
    app = wrapped_app(lambda inner: DispatcherMiddleware(inner, {"/api": inner}))
    add_orders(app, lambda blueprint: idempotent())
    assert [REPLAYED in post(app, "/api/orders").headers for _ in range(2)] == [False, True]
