from functools import partial, wraps

import flask
import pytest
from flask import Flask
from flask.views import MethodView, View

from flask_idem import Blueprint, ConfigurationError, Idempotency, exempt, from_route, idempotent, webhook
from tests.web.helpers import fate, make_app, send, twice

VERBS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def covered_verbs(app, path="/"):
    return [verb for verb in VERBS if fate(send(app.test_client(), path, None, method=verb)) == "key_missing"]


def route_all(scaffold, rule="/", decorate=lambda view: view):
    scaffold.add_url_rule(rule, rule, decorate(lambda: "ok"), methods=VERBS)


def decorator(view):
    return wraps(view)(lambda *args, **kwargs: view(*args, **kwargs))


def raised_by_post(app, path="/"):
    app.testing = True
    with pytest.raises(ConfigurationError) as caught:
        send(app.test_client(), path)
    return str(caught.value)


@pytest.mark.parametrize(("methods", "expected"), [(None, ["POST"]), (["post", "DELETE"], ["POST", "DELETE"])])
def test_a_blueprint_covers_routes_from_before_and_after_and_nested(app, methods, expected):
    outer, inner = Blueprint("outer", __name__), flask.Blueprint("inner", __name__)
    route_all(outer, "/before")
    outer.idempotent(methods=methods)
    route_all(outer, "/after")
    route_all(inner, "/nested")
    outer.register_blueprint(inner)
    app.register_blueprint(outer)
    route_all(app, "/elsewhere")
    for path in ("/before", "/after", "/nested"):
        assert covered_verbs(app, path) == expected
    assert covered_verbs(app, "/elsewhere") == []


def test_a_plain_blueprint_registered_twice_before_the_extension(runs):
    app, blueprint = Flask(__name__), flask.Blueprint("plain", __name__)
    assert idempotent(methods=["POST"])(blueprint) is blueprint
    blueprint.add_url_rule("/", "view", runs, methods=["POST"])
    app.register_blueprint(blueprint, url_prefix="/a")
    app.register_blueprint(blueprint, url_prefix="/b", name="again")
    Idempotency(app, store="memory://")
    assert twice(app.test_client(), "/a/") == twice(app.test_client(), "/b/") == [201, "replayed"]
    assert not hasattr(flask.Blueprint, "idempotent")


@pytest.mark.parametrize("bare", [True, False])
def test_the_blueprint_method_as_a_decorator_covers_one_view(app, bare):
    blueprint = Blueprint("shop", __name__)
    route_all(blueprint, "/one", blueprint.idempotent if bare else blueprint.idempotent())
    route_all(blueprint, "/other")
    app.register_blueprint(blueprint)
    assert covered_verbs(app, "/one") == VERBS[1:]
    assert covered_verbs(app, "/other") == []


def test_a_decorator_above_the_route(app, client, runs):
    @idempotent(methods=["PUT"])
    @decorator
    @app.route("/", methods=VERBS)
    def view():
        return runs()

    assert covered_verbs(app) == ["PUT"]
    assert twice(client, method="PUT") == [201, "replayed"]


@pytest.mark.parametrize("by", ["blueprint", "cover", "view"])
@pytest.mark.parametrize(
    "loosen",
    [exempt, webhook, idempotent(required=False), idempotent(mode="off"), idempotent(on_error="release")],
)
def test_a_declaration_above_the_route_may_not_loosen_another(runs, by, loosen):
    app = Flask(__name__)
    idem = Idempotency(app, store="memory://")
    blueprint = Blueprint("shop", __name__)
    view = idempotent(runs) if by == "view" else runs
    blueprint.add_url_rule("/", "view", view, methods=["POST"])
    loosen(view)
    if by == "blueprint":
        blueprint.idempotent()
    elif by == "cover":
        idem.cover()
    app.register_blueprint(blueprint)
    assert "Write it below @route" in raised_by_post(app)
    assert runs.count == 0


def test_above_the_route_it_may_loosen_what_nothing_else_covers(app, client):
    idempotent(required=False)(app.post("/", endpoint="optional")(lambda: "ok"))
    exempt(app.post("/free")(lambda: "ok"))
    assert (fate(send(client, key=None)), twice(client)) == (200, [200, "replayed"])
    assert app.extensions["idem"].coverage.routes["<lambda>", "POST"].exempt


@pytest.mark.parametrize("is_decorated", [False, True])
def test_above_the_route_it_may_add_options_to_a_blueprints(app, client, is_decorated):
    def view():
        return "ok"

    blueprint = idempotent(Blueprint("shop", __name__))
    idempotent(on_duplicate=409)(blueprint.post("/")(decorator(view) if is_decorated else view))
    app.register_blueprint(blueprint)
    assert twice(client) == [200, "duplicate"]


def test_one_function_wrapped_for_two_routes_keeps_their_options_apart(app, client, cover):
    def view():
        return "ok"

    cover(view, "/a", on_duplicate=409)
    cover(partial(view), "/b")
    assert twice(client, "/a") == [200, "duplicate"]
    assert twice(client, "/b") == [200, "replayed"]


def test_options_merge_from_the_outside_in(runs):
    app = Flask(__name__)
    app.config.update(IDEM_TTL=1, IDEM_LEASE=1, IDEM_WAIT=1, IDEM_MAX_KEY_LENGTH=1, IDEM_REQUIRED=False)
    Idempotency(app, store="memory://", lease=2, wait=2, max_key_length=2)
    outer, inner = Blueprint("outer", __name__), Blueprint("inner", __name__)
    outer.idempotent(wait=3, max_key_length=3, namespace="outer")
    inner.idempotent(max_key_length=4)
    inner.add_url_rule("/", "view", idempotent(required=True)(runs), methods=["POST", "PUT"])
    outer.register_blueprint(inner)
    app.register_blueprint(outer)
    assert twice(app.test_client()) == [201, "replayed"]
    for route in app.extensions["idem"].coverage.routes.values():
        policy = route.policy
        assert (policy.ttl, policy.lease, policy.wait, policy.max_key_length, policy.required) == (1, 2, 3, 4, True)
    assert route.plan.origins == {
        "ttl": "config",
        "lease": "constructor",
        "wait": "blueprint outer",
        "namespace": "blueprint outer",
        "max_key_length": "blueprint outer.inner",
        "required": "view",
    }


def test_several_declarations_protect_once(app, client, runs, events):
    blueprint = Blueprint("shop", __name__)
    blueprint.idempotent()
    blueprint.add_url_rule("/", "view", idempotent(decorator(idempotent(runs))), methods=["POST"])
    app.register_blueprint(blueprint)
    assert twice(client) == [201, "replayed"]
    assert len(events) == 3


def test_exempt_views_and_blueprints(app):
    outer, inner = Blueprint("outer", __name__), exempt(Blueprint("inner", __name__))
    outer.idempotent()
    route_all(outer, "/below", exempt)
    route_all(outer, "/both", lambda view: exempt(idempotent(view)))
    route_all(inner, "/nested")
    route_all(inner, "/again", idempotent(methods=["POST"]))
    outer.register_blueprint(inner)
    app.register_blueprint(outer)
    assert [send(app.test_client(), path, None).text for path in ("/below", "/both", "/nested")] == ["ok"] * 3
    assert covered_verbs(app, "/again") == ["POST"]


@pytest.mark.parametrize("inline", [True, False])
def test_an_async_view_with_an_async_scope(app, client, runs, inline):
    async def caller():
        return "alice"

    async def view():
        return runs()

    blueprint = Blueprint("shop", __name__)
    blueprint.idempotent(scope=caller)
    blueprint.post("/")(idempotent(view) if inline else view)
    app.register_blueprint(blueprint)
    assert twice(client) == [201, "replayed"]
    assert fate(send(client, key=None)) == "key_missing"


def test_class_based_views(app, client, runs):
    class Base(MethodView):
        def get(self):
            return "ok"

        post = put = delete = lambda self: runs()

    @idempotent
    class Whole(Base):
        @exempt
        def put(self):
            return "ok"

    class Listed(Base):
        decorators = (idempotent(methods=["DELETE"]),)

    class Single(Base):
        @idempotent
        def post(self):
            return runs()

    class Child(Single):
        @idempotent
        def post(self):
            return super().post()

    class Heir(Single):
        def post(self):
            return super().post()

    class Plain(View):
        methods = ("POST",)

        @idempotent
        def dispatch_request(self):
            return runs()

    expected = {Whole: ["POST", "DELETE"], Listed: ["DELETE"]} | {cls: ["POST"] for cls in (Single, Child, Heir, Plain)}
    for cls in (*expected, Base):
        app.add_url_rule(f"/{cls.__name__}", view_func=cls.as_view(cls.__name__))
    assert covered_verbs(app, "/Base") == []
    for cls, verbs in expected.items():
        assert covered_verbs(app, f"/{cls.__name__}") == verbs
        assert twice(client, f"/{cls.__name__}", method=verbs[0]) == [201, "replayed"]


def test_an_uncovered_request_is_untouched(app, client, cover, events):
    cover()
    app.post("/open")(lambda: type(flask.request.environ["wsgi.input"]).__name__)
    stream = type("Unread", (), {})()
    assert send(client, "/open", environ_overrides={"wsgi.input": stream}).text == "Unread"
    assert events == []
    assert fate(send(client, key=None, headers={"X-HTTP-Method-Override": "GET"})) == "key_missing"


def test_a_route_added_after_an_early_resolve_is_covered(runs):
    app = Flask(__name__)
    Idempotency(app, store="memory://").resolve(app)
    app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
    assert twice(app.test_client()) == [201, "replayed"]


def test_a_decorated_view_that_is_called_outside_a_request(runs):
    with pytest.raises(ConfigurationError, match=r"outside a request.*@idem\.once"):
        idempotent(runs)()
    assert runs.count == 0


@pytest.mark.parametrize("methods", ["POST", [], ["GET"], ["POST", "FETCH"], 5])
def test_bad_methods(methods):
    with pytest.raises(ConfigurationError, match="methods must be a list"):
        idempotent(methods=methods)


@pytest.mark.parametrize("target", [["POST"], Flask(__name__), dict])
def test_bad_targets(target):
    with pytest.raises(ConfigurationError, match="applies to a view or a blueprint"):
        idempotent(target)


def test_declaring_on_a_registered_blueprint(app):
    blueprint = Blueprint("late", __name__)
    app.register_blueprint(blueprint)
    for declare in (blueprint.idempotent, partial(idempotent, blueprint), partial(exempt, blueprint)):
        with pytest.raises(AssertionError, match="already been registered"):
            declare()


@pytest.mark.parametrize("how", ["blueprint", "below", "above", "class"])
def test_a_declaration_without_the_extension(runs, how):
    app = Flask(__name__)
    if how == "blueprint":
        blueprint = idempotent(Blueprint("shop", __name__))
        blueprint.add_url_rule("/", "view", runs, methods=["POST"])
        app.register_blueprint(blueprint)
    elif how == "class":
        app.add_url_rule("/", view_func=idempotent(type("Orders", (MethodView,), {"post": runs})).as_view("view"))
    else:
        wrapped = idempotent(runs)
        app.add_url_rule("/", "view", wrapped if how == "below" else runs, methods=["POST"])
    assert "lacks Idempotency(app)" in raised_by_post(app)
    assert runs.count == 0


@pytest.mark.parametrize(("routed", "declared"), [("GET", None), ("PUT", ["POST"])])
def test_a_declaration_that_covers_none_of_its_verbs(app, cover, routed, declared):
    protect = idempotent(methods=declared)
    app.add_url_rule("/fine", "fine", protect(lambda: "ok"), methods=["POST"])
    app.add_url_rule("/", "view", protect(lambda: "ok"), methods=[routed])
    assert "view is declared idempotent, but routes none" in raised_by_post(app, "/fine")


@pytest.mark.parametrize(
    ("options", "message"), [({"scope_by": ()}, "empty scope_by"), ({"key": from_route("id")}, "names no variable")]
)
def test_options_that_clash_once_merged(app, cover, options, message):
    cover(**options)
    assert message in raised_by_post(app)


@pytest.mark.parametrize("is_class", [False, True])
def test_a_decorator_that_hides_the_declaration(app, runs, is_class):
    hidden = idempotent(type("Pay", (MethodView,), {"post": runs})).as_view("pay") if is_class else idempotent(runs)
    app.post("/")(lambda: hidden())
    assert "functools.wraps" in raised_by_post(app)


def test_one_view_calls_another(app, client, runs):
    app.add_url_rule("/inner", "inner", inner := idempotent(runs), methods=["POST"])
    app.add_url_rule("/covered", "covered", idempotent(lambda: inner()), methods=["POST"])
    app.add_url_rule("/", "open", lambda: inner(), methods=["POST"])
    assert "was called by open" in raised_by_post(app)
    assert twice(client, "/covered") == [201, "replayed"]


def test_a_dispatch_that_avoids_the_hooks(app, cover, runs):
    cover()
    with app.test_request_context(method="POST"), pytest.raises(ConfigurationError, match="full_dispatch_request"):
        app.dispatch_request()
    assert runs.count == 0


def test_a_lazy_middleware_inside_ours(runs):
    app = Flask(__name__)
    inner = app.wsgi_app

    def lazy(environ, start_response):
        yield from inner(dict(environ), start_response)

    app.wsgi_app = lazy
    Idempotency(app, store="memory://")
    app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
    assert twice(app.test_client()) == [201, "replayed"]


def test_apps_in_one_process_keep_apart(runs):
    blueprint = idempotent(Blueprint("shop", __name__))
    blueprint.add_url_rule("/", "view", runs, methods=["POST"])
    apps = make_app(), make_app(on_duplicate=409)
    for app in apps:
        app.register_blueprint(blueprint)
    assert [twice(app.test_client()) for app in apps] == [[201, "replayed"], [201, "duplicate"]]


@pytest.fixture
def site():
    app = Flask(__name__)
    app.idem = Idempotency(app, store="memory://", ttl=1, lease=1)
    for name in ("admin", "shop"):
        blueprint = flask.Blueprint(name, __name__, url_prefix=f"/{name}")
        for endpoint in ("edit", "export"):
            blueprint.add_url_rule(f"/{endpoint}", endpoint, lambda: "ok", methods=VERBS)
        app.register_blueprint(blueprint)
    return app


@pytest.mark.parametrize(
    ("patterns", "options", "expected"),
    [
        ((), {}, [["POST"]] * 3),
        (("admin.*",), {}, [["POST"], ["POST"], []]),
        (("admin.*", "shop.edit"), {"exempt": "*.export"}, [["POST"], [], ["POST"]]),
        (("*.edit",), {"methods": ["PUT", "DELETE"]}, [["PUT", "DELETE"], [], ["PUT", "DELETE"]]),
    ],
)
def test_cover_takes_registered_routes_by_their_endpoints(site, patterns, options, expected):
    site.idem.cover(*patterns, **options)
    assert [covered_verbs(site, path) for path in ("/admin/edit", "/admin/export", "/shop/edit")] == expected


def test_cover_merges_between_the_constructor_and_the_view(site):
    site.idem.cover(lease=2, wait=2, required=False)
    site.idem.cover("own", wait=3)
    site.add_url_rule("/own", "own", idempotent(required=True)(lambda: "ok"), methods=["POST"])
    route_all(site, "/free", exempt)
    routes = site.extensions["idem"].resolve().routes
    policy = routes["own", "POST"].policy
    assert (policy.ttl, policy.lease, policy.wait, policy.required) == (1, 2, 3, True)
    assert routes["/free", "POST"].exempt


@pytest.mark.parametrize(
    ("patterns", "options", "message"),
    [
        (["admin.*", "/admin/*"], {}, "'/admin/*' matches no endpoint that takes POST"),
        (["shop.edt"], {}, "Did you mean 'shop.edit'?"),
        (["static"], {}, "'static' matches no endpoint that takes POST"),
        ([], {"exempt": ["nothing"]}, "'nothing' matches no endpoint."),
        ([["admin.*"]], {}, "takes endpoint patterns"),
        ([], {"mode": "watch"}, "mode must be 'enforce', 'observe' or 'off'"),
    ],
)
def test_a_bad_cover_fails_at_start_up(site, patterns, options, message):
    with pytest.raises(ConfigurationError) as caught:
        site.idem.cover(*patterns, **options)
        site.idem.resolve(site)
    assert message in str(caught.value)
