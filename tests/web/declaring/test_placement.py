"""The gate of a blueprint, a class, a cover or a declaration above @route stands inside the view's decorators."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial, partialmethod, update_wrapper, wraps

import decorator
import pytest
import wrapt
from flask import Flask, abort, copy_current_request_context, current_app, g, redirect, request
from flask.views import MethodView, View

from flask_idem import Blueprint, ConfigurationError, Idempotency, current_claim, exempt, idempotent, step
from tests.web.helpers import fate, make_app, send, twice

REGISTRY = {}


def check():
    if not current_app.config.get("ALLOWED", True):
        abort(403)


def plain(view):
    @wraps(view)
    def wrapper(*args, **kwargs):
        check()
        return current_app.ensure_sync(view)(*args, **kwargs)

    return wrapper


def awaiting(view):
    @wraps(view)
    async def wrapper(*args, **kwargs):
        check()
        return await view(*args, **kwargs)

    return wrapper


def through_a_helper(view):
    def call(args):
        return view(*args)

    return wraps(view)(lambda *args: check() or call(args))


def calling_itself(view):
    @wraps(view)
    def wrapper(*args, checked=False):
        return view(*args) if checked else check() or wrapper(*args, checked=True)

    return wrapper


def in_a_default(view):
    return wraps(view)(lambda *args, _view=view: check() or _view(*args))


def in_a_partial(view):
    return update_wrapper(partial(lambda view: check() or view(), view), view)


def catching_everything(view):
    @wraps(view)
    def wrapper(*args):
        check()
        try:
            return view(*args)
        except BaseException:
            return "Sorry", 500

    return wrapper


def in_a_thread(view, carry=copy_current_request_context):
    @wraps(view)
    def wrapper(*args):
        check()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(carry(view), *args).result()

    return wrapper


@decorator.decorator
def by_the_decorator_package(view, *args, **kwargs):
    return check() or view(*args, **kwargs)


@wrapt.decorator
def by_wrapt(view, instance, args, kwargs):
    return check() or view(*args, **kwargs)


class BareObject:
    def __init__(self, view):
        self.view = view

    def __call__(self, *args, **kwargs):
        return check() or self.view(*args, **kwargs)


class SlottedObject(BareObject):
    __slots__ = ("view",)


def an_object(view):
    return update_wrapper(SlottedObject(view), view)


def a_plain_object(view):
    return update_wrapper(BareObject(view), view)


def an_object_with_its_own_method(view):
    wrapper = a_plain_object(view)
    wrapper.call = wrapper.__call__
    return wrapper


def also_in_an_object(view):
    caller = BareObject(view)
    return wraps(view)(lambda: view and caller())


def also_in_a_method(view):
    call = BareObject(view).__call__
    return wraps(view)(lambda: view and call())


def also_in_a_table(view):
    versions = {"v1": view}
    return wraps(view)(lambda: view and (check() or versions["v1"]()))


def without_wraps(view):
    return lambda *args, **kwargs: check() or view(*args, **kwargs)


@pytest.fixture(params=["blueprint", "cover"])
def covering(request):
    def build(view, **options):
        app, blueprint = Flask("shop"), Blueprint("shop", __name__)
        app.testing = True
        app.idem = Idempotency(app)
        blueprint.idempotent(**options) if request.param == "blueprint" else app.idem.cover("shop.*", **options)
        blueprint.add_url_rule("/", "pay", view, methods=["POST"])
        app.register_blueprint(blueprint)
        return app

    return build


@pytest.fixture
def pay(runs):
    def pay(*self):
        return runs()

    return pay


def assert_checks_each_try(app, runs):
    client = app.test_client()
    assert twice(client) == [201, "replayed"]
    app.config["ALLOWED"] = False
    assert [fate(send(client, key=key)) for key in ("k", "new", None)] == [403] * 3
    app.config["ALLOWED"] = True
    assert (fate(send(client)), runs.count) == ("replayed", 1)


ENTERED = [plain, through_a_helper, calling_itself, in_a_default, in_a_partial, catching_everything, in_a_thread]


@pytest.mark.parametrize("guard", [*ENTERED, a_plain_object, by_the_decorator_package, by_wrapt])
def test_a_revoked_role_gets_no_replay(covering, pay, runs, guard):
    assert_checks_each_try(covering(plain(guard(pay))), runs)


@pytest.mark.parametrize("guard", [plain, awaiting])
def test_an_async_view(covering, runs, guard):
    async def pay():
        return runs()

    assert_checks_each_try(covering(guard(pay)), runs)


@pytest.mark.parametrize("shape", ["bound", "wrapped bound", "classmethod", "partial", "object"])
def test_views_that_are_not_plain_functions(covering, pay, runs, shape):
    class Till:
        guarded, bare, shared = plain(pay), pay, classmethod(plain(pay))

    views = {
        "bound": Till().guarded,
        "wrapped bound": plain(Till().bare),
        "classmethod": Till.shared,
        "partial": partial(plain(pay), "self"),
        "object": plain(runs),
    }
    assert_checks_each_try(covering(views[shape]), runs)


@pytest.mark.parametrize("declared", ["outside", "on the class"])
@pytest.mark.parametrize("shape", ["method", "decorators", "inherited", "super", "dispatch", "view", "one instance"])
def test_class_based_views(covering, pay, runs, shape, declared):
    class Guarded(MethodView):
        post = plain(pay)

    class Dispatching(MethodView):
        post = pay

        def dispatch_request(self):
            return check() or super().dispatch_request()

    class Extended(Guarded):
        @plain
        def post(self):
            return super().post()

    cls = {
        "method": Guarded,
        "decorators": type("Listed", (MethodView,), {"post": pay, "decorators": [plain]}),
        "inherited": type("Heir", (Guarded,), {}),
        "super": Extended,
        "dispatch": Dispatching,
        "view": type("Plain", (View,), {"dispatch_request": plain(pay)}),
        "one instance": type("Once", (Guarded,), {"init_every_request": False}),
    }[shape]
    if declared == "outside":
        app = covering(cls.as_view("pay"))
    else:
        app = make_app()
        app.add_url_rule("/", view_func=idempotent(cls).as_view("pay"), methods=["POST"])
    assert_checks_each_try(app, runs)


def test_a_login_redirect_is_not_stored_and_the_scope_sees_the_login(covering, runs):
    def login_required(view):
        @wraps(view)
        def wrapper():
            g.user = request.headers.get("User")
            return view() if g.user else redirect("/login")

        return wrapper

    client = covering(login_required(runs), scope=lambda: g.user).test_client()
    assert twice(client) == [302, 302]
    assert twice(client, headers={"User": "ann"}) == twice(client, headers={"User": "bob"}) == [201, "replayed"]


def test_a_decorator_keeps_its_own_state(covering, pay):
    def counting(view):
        calls = 0

        @wraps(view)
        def wrapper():
            nonlocal calls
            wrapper.calls = calls = calls + 1
            return view()

        return wrapper

    app = covering(view := counting(pay))
    assert twice(app.test_client()) == [201, "replayed"]
    view()
    assert view.calls == 3


@pytest.mark.parametrize(
    "guard", [an_object, an_object_with_its_own_method, also_in_an_object, also_in_a_method, also_in_a_table]
)
def test_a_decorator_with_no_way_in_fails_at_start_up_and_the_fix_works(covering, pay, runs, guard):
    app = covering(guard(pay))
    with pytest.raises(ConfigurationError, match=r"^shop\.pay .* @idempotent directly above def pay\("):
        app.idem.resolve(app)
    assert_checks_each_try(covering(guard(idempotent(pay))), runs)


@pytest.mark.parametrize("guard", [without_wraps, BareObject])
def test_a_decorator_that_hides_its_function_fails_at_start_up(covering, pay, guard):
    app = covering(guard(pay))
    with pytest.raises(ConfigurationError, match=r"^shop\.pay .* functools\.wraps"):
        app.idem.resolve(app)


@pytest.mark.parametrize("guard", [an_object, without_wraps])
def test_a_view_that_cannot_be_edited_is_covered_from_outside(covering, pay, guard):
    app = covering(guard(pay))
    app.view_functions["shop.pay"] = idempotent(app.view_functions["shop.pay"])
    assert twice(app.test_client()) == [201, "replayed"]


def test_a_decorator_that_leaves_the_request_behind(covering, pay, runs):
    view = in_a_thread(pay, carry=lambda view: view)
    with pytest.raises(ConfigurationError, match="outside its request"):
        send(covering(view).test_client())
    assert runs.count == 0
    assert twice(covering(view, mode="observe").test_client()) == [201, 201]


@pytest.mark.parametrize("way", ["registry", "dispatch"])
def test_a_way_round_that_start_up_cannot_see_is_reported_and_the_fix_works(covering, pay, events, caplog, way):
    def build(protect):
        if way == "registry":
            REGISTRY["pay"] = pay
            return protect(wraps(pay)(lambda: pay and REGISTRY["pay"]()))
        methods = {"post": lambda self: abort(405), "put": pay, "dispatch_request": protect(lambda self: self.put())}
        return type("Pay", (MethodView,), methods).as_view("pay")

    assert fate(send(covering(build(lambda view: view)).test_client())) == 201
    assert [event.reason for event in events] == ["not_reached"] and "put @idempotent above" in caplog.text
    assert twice(covering(build(idempotent)).test_client()) == [201, "replayed"]


def test_a_decorator_object_keeps_its_state(covering, pay):
    class Counting(BareObject):
        calls = 0

        def __call__(self):
            self.calls += 1
            return self.view()

    view = update_wrapper(Counting(pay), pay)
    assert twice(covering(view).test_client()) == [201, "replayed"]
    assert (view.calls, view.view) == (2, pay)


def test_a_method_that_is_no_function_fails_at_start_up(covering, pay):
    app = covering(type("Pay", (MethodView,), {"post": partialmethod(pay)}).as_view("pay"))
    with pytest.raises(ConfigurationError, match="can't get inside"):
        app.idem.resolve(app)


@pytest.mark.parametrize("loosen", [exempt, idempotent(required=False)])
def test_a_factory_that_loosens_one_route_of_a_shared_function(covering, pay, loosen):
    apps = [covering(pay) for _ in range(3)]
    for app in apps:
        app.add_url_rule("/loose", "loose", loosen(pay), methods=["POST"])
    for app in reversed(apps):
        assert [fate(send(app.test_client(), path, None)) for path in ("/", "/loose")] == ["key_missing", 201]


def test_a_view_that_is_replaced_after_the_first_request(covering, pay):
    app = covering(pay)
    send(app.test_client())
    app.view_functions["shop.pay"] = plain(app.view_functions["shop.pay"])
    assert fate(send(app.test_client())) == "replayed"
    app.view_functions["shop.pay"] = pay
    with pytest.raises(ConfigurationError, match="was replaced"):
        send(app.test_client())


def test_an_explicit_gate_stays_where_it_is_written(covering, pay):
    app = covering(idempotent(plain(pay)))
    send(app.test_client())
    app.config["ALLOWED"] = False
    assert fate(send(app.test_client())) == "replayed"


def declared_above_its_route(view, **options):
    app = make_app()
    app.testing = True
    idempotent(**options)(app.post("/", endpoint="pay")(view))
    return app


@pytest.mark.parametrize("guard", [*ENTERED, by_the_decorator_package, by_wrapt])
def test_above_the_route_a_revoked_role_gets_no_replay(pay, runs, guard):
    assert_checks_each_try(declared_above_its_route(guard(pay)), runs)


def test_above_the_route_of_an_async_view(runs):
    async def pay():
        return runs()

    assert_checks_each_try(declared_above_its_route(awaiting(pay)), runs)


def test_above_the_route_of_a_class_based_view(pay, runs):
    cls = type("Pay", (MethodView,), {"post": plain(pay), "decorators": [plain]})
    assert_checks_each_try(declared_above_its_route(cls.as_view("pay")), runs)


@pytest.mark.parametrize("guard", [an_object, without_wraps])
def test_above_the_route_no_way_in_fails_at_start_up_and_the_way_out_works(pay, guard):
    app = declared_above_its_route(guard(pay), on_duplicate=409)
    with pytest.raises(ConfigurationError, match=r"any options from above its @route: app\.view_functions\['pay'\] ="):
        app.extensions["idem"].resolve()
    app.view_functions["pay"] = idempotent(app.view_functions["pay"], on_duplicate=409)
    assert twice(app.test_client()) == [201, "duplicate"]


def test_above_the_route_a_second_declaration_gets_inside_and_the_options_stay(pay):
    app = declared_above_its_route(an_object(idempotent(pay)), on_duplicate=409)
    assert twice(app.test_client()) == [201, "duplicate"]
    app.config["ALLOWED"] = False
    assert fate(send(app.test_client())) == 403


def test_above_the_route_a_decorator_that_leaves_the_request_behind(pay, runs):
    with pytest.raises(ConfigurationError, match="outside its request"):
        send(declared_above_its_route(in_a_thread(pay, carry=lambda view: view)).test_client())
    assert runs.count == 0


def test_a_factory_that_gives_options_to_one_route_of_a_shared_view(covering, pay):
    view = plain(pay)
    apps = [covering(view) for _ in range(2)]
    for app in apps:
        app.add_url_rule("/other", "other", idempotent(on_duplicate=409)(view), methods=["POST"])
    for app in apps:
        assert [twice(app.test_client(), path)[1] for path in ("/", "/other")] == ["replayed", "duplicate"]


def test_two_declarations_above_one_route(app, client, pay):
    idempotent(methods=["POST"])(idempotent(methods=["PUT"])(app.route("/", methods=["POST", "PUT"])(by_wrapt(pay))))
    assert twice(client) == twice(client, method="PUT") == [201, "replayed"]


@pytest.mark.parametrize("loosen", [exempt, idempotent(required=False)])
@pytest.mark.parametrize("other", ["route", "app that has started"])
def test_a_shared_function_is_loosened_only_where_that_is_said(covering, pay, loosen, other):
    app = covering(pay)
    owner = app if other == "route" else make_app()
    owner.add_url_rule("/loose", "loose", loosen(pay), methods=["POST"])
    assert send(owner.test_client(), "/loose", None).status_code == 201
    assert fate(send(app.test_client(), key=None)) == "key_missing"
    assert twice(app.test_client()) == [201, "replayed"]


@pytest.mark.parametrize("loosen", [exempt, idempotent(required=False)])
@pytest.mark.parametrize("other", [make_app, lambda: Blueprint("internal", __name__)])
def test_a_loose_wrapper_with_no_known_route_fails_at_start_up(covering, pay, loosen, other):
    app = covering(pay)
    other().add_url_rule("/loose", "loose", loosen(pay), methods=["POST"])
    with pytest.raises(ConfigurationError, match="made for another app"):
        app.idem.resolve(app)


@pytest.mark.parametrize("loosen", [exempt, idempotent(required=False), idempotent(mode="off")])
def test_nor_where_a_declaration_is_wrapped_around_the_loose_routes_view(app, client, pay, loosen):
    app.add_url_rule("/loose", "loose", loose := loosen(pay), methods=["POST"])
    app.add_url_rule("/", "strict", idempotent(required=True, mode="enforce")(loose), methods=["POST"])
    assert (fate(send(client, key=None)), twice(client)) == ("key_missing", [201, "replayed"])
    assert send(client, "/loose", None).status_code == 201


def test_the_gate_of_such_a_shared_view_stays_inside_its_check(app, client, pay):
    app.add_url_rule("/v1", "v1", view := plain(idempotent(pay)), methods=["POST"])
    app.add_url_rule("/", "v2", idempotent(ttl=3600)(view), methods=["POST"])
    assert fate(send(client)) == 201
    app.config["ALLOWED"] = False
    assert fate(send(client)) == fate(send(client, "/v1")) >= 400


@pytest.mark.parametrize("is_class", [False, True])
def test_an_app_without_the_extension_may_share_a_covered_view(covering, pay, is_class):
    view = type("Pay", (MethodView,), {"post": plain(pay)}).as_view("pay") if is_class else plain(pay)
    apps = [covering(view), make_app(), Flask("bare")]
    apps[1].add_url_rule("/", "pay", idempotent(view), methods=["POST"])
    apps[2].add_url_rule("/", "pay", view, methods=["POST"])
    assert fate(send(apps[2].test_client())) == 500  # Until its app starts, the wrapper may be one above @route.
    apps[1].extensions["idem"].resolve()
    assert [twice(app.test_client()) for app in apps] == [[201, "replayed"], [201, "replayed"], [201, 201]]


def test_an_uncovered_route_that_calls_a_covered_function_is_an_ordinary_call(covering, pay):
    app = covering(pay)
    app.post("/other")(lambda: pay())
    assert twice(app.test_client()) == [201, "replayed"]
    assert twice(app.test_client(), "/other") == [201, 201]


protections = pytest.mark.parametrize(
    "protect", [current_claim.keep, lambda: current_claim.derive_key("a"), step(lambda: None, name="spend")]
)


@protections
def test_a_hook_before_the_gate_cannot_protect_its_effect(covering, pay, runs, protect):
    app = covering(pay)
    app.testing = True
    app.before_request(lambda: protect() and None)
    app.post("/other")(lambda: "uncovered")
    with pytest.raises(ConfigurationError, match="Call it from the view"):
        send(app.test_client())
    assert (fate(send(app.test_client(), "/other")), runs.count) == (200, 0)


@protections
@pytest.mark.parametrize("hook", [lambda: abort(401), lambda: ("", 401)])
def test_once_a_hook_has_answered_they_are_harmless(covering, pay, protect, hook):
    app = covering(pay)
    app.before_request(hook)
    app.after_request(lambda response: (protect(), response)[1])
    app.testing = True
    assert fate(send(app.test_client())) == 401


@protections
def test_a_decorator_before_the_gate_cannot_protect_its_effect(covering, pay, runs, protect):
    @wraps(pay)
    def spending():
        protect()
        return pay()

    app = covering(spending)
    app.testing = True
    with pytest.raises(ConfigurationError, match="@idempotent above that decorator"):
        send(app.test_client())
    assert twice(covering(idempotent(spending)).test_client()) == [201, "replayed"]
    assert runs.count == 1


def test_a_wrapt_decorator_on_a_method_that_two_apps_share(covering, pay, runs):
    cls = type("Pay", (MethodView,), {"post": by_wrapt(pay)})
    first = covering(cls.as_view("pay"))
    assert_checks_each_try(first, runs)
    assert twice(covering(cls.as_view("pay")).test_client(), key="b") == [201, "replayed"]
    assert twice(first.test_client(), key="c") == [201, "replayed"]


def test_a_wrapt_decorator_that_looks_its_function_up(covering, pay, runs):
    checks = {pay: check}

    @wrapt.decorator
    def by_table(view, instance, args, kwargs):
        return checks.get(view, bool)() or view(*args, **kwargs)

    assert_checks_each_try(covering(by_table(pay)), runs)


@pytest.mark.parametrize("mode", ["observe", "off"])
@pytest.mark.parametrize("trouble", ["no way in", "hidden", "hidden mark", "replaced"])
def test_only_enforcing_fails_over_where_the_gate_stands(covering, pay, caplog, mode, trouble):
    views = {"no way in": an_object, "hidden": without_wraps}
    view = views.get(trouble, plain)(pay)
    if trouble == "hidden mark":
        view = without_wraps(idempotent(mode=mode)(pay))
    app = covering(view, mode=mode)
    assert twice(app.test_client()) == [201, 201]
    assert ("start-up would fail" in caplog.text) == (mode == "observe" and trouble != "replaced")
    if trouble == "replaced":
        app.view_functions["shop.pay"] = pay
        assert twice(app.test_client()) == [201, 201]
