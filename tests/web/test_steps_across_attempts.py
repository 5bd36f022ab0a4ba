"""A run keeps its steps however the app gets back to them: by a decorator, a stream, a made-up request or a login."""

import asyncio
import io
import sys
from contextlib import suppress
from functools import wraps
from uuid import uuid4

import pytest
from cachelib import SimpleCache
from flask import Flask, abort, current_app, flash, g, request, send_file, session
from flask.sessions import SecureCookieSession, SecureCookieSessionInterface
from flask_login import LoginManager, UserMixin, current_user, login_user
from flask_session import Session

from flask_idem import Idempotency, IdempotencyError, current_claim, idempotent, step
from flask_idem.testing import store_down
from tests.support.servers import RedisServer
from tests.support.topologies import admin

from .helpers import UUID_KEY, fail, fate, once_then_fine, send, twice
from .test_steps import UNKNOWN


def trying_again(view):
    @wraps(view)
    def again():
        with suppress(TimeoutError):
            if (result := view())[1] < 500:
                return result
        return view()

    return again


@pytest.fixture(params=["above @idempotent", "below @idempotent", "cover"])
def retried(request):
    def build(view):
        app = Flask(__name__)
        idem = Idempotency(app, store="memory://", resumable=True)
        if request.param == "cover":
            idem.cover("view")
        declared = {
            "above @idempotent": lambda: trying_again(idempotent(view)),
            "below @idempotent": lambda: idempotent(trying_again(view)),
            "cover": lambda: trying_again(view),
        }
        app.add_url_rule("/", "view", declared[request.param](), methods=["POST"])
        return app.test_client()

    return build


@pytest.mark.parametrize("trouble", [fail, lambda: 503])
def test_a_decorator_that_tries_the_view_again_repeats_no_finished_step(shop, retried, trouble):
    charge, mail, status = shop.step("charge"), shop.step("mail"), once_then_fine(trouble)

    def view():
        payment, failure = charge(), status()
        return ({}, failure) if failure else ([payment, mail()], 201)

    client = retried(view)
    assert (fate(send(client)), send(client).json) == ("in_progress", ["charge1", "mail2"])


@pytest.mark.parametrize("how", ["step", "keep"])
def test_nor_what_must_not_happen_twice(shop, retried, how):
    def kept():
        current_claim.keep()
        shop.ran.append("charge")
        fail()

    charge = shop.step("charge", fail) if how == "step" else kept
    assert (twice(retried(lambda: charge())), shop.ran) == ([UNKNOWN, UNKNOWN], ["charge"])


@pytest.mark.parametrize(("resumable", "fates"), [(True, ["in_progress", 201]), (False, [UNKNOWN, UNKNOWN])])
@pytest.mark.parametrize("doubt", ["fails at its commit", "gets a fresh connection"])
def test_a_second_call_that_may_be_a_repeat_is_left_to_the_clients_retry(shop, doubt, resumable, fates):
    charge, trouble = shop.step("charge"), once_then_fine()

    def view(connection):
        return charge(), (connection and trouble()) or 201

    @wraps(view)
    def in_transaction():
        result = view(object() if doubt == "gets a fresh connection" else None)
        return trouble() or result

    app = shop(trying_again(in_transaction), resumable=resumable)
    assert (twice(app.client), shop.ran) == (fates, ["charge"])


def test_a_decorator_that_calls_the_view_for_each_item_is_stopped(shop):
    pay, trouble = step(lambda item: item, name="pay"), once_then_fine()

    def view(item):
        paid = pay(item)
        return trouble() or paid

    @wraps(view)
    def for_each():
        with suppress(TimeoutError):
            view("a")
        return [view("b"), view("c")]

    app = shop(for_each)
    assert twice(app.client) == ["in_progress", "in_progress"]


def test_steps_in_a_stream_that_has_no_request_context(shop):
    pay, notify = shop.step("pay"), shop.step("notify", once_then_fine(), repeatable=True)
    app = shop(lambda: (each() for each in (pay, notify)))
    with pytest.raises(TimeoutError):
        send(app.client)
    assert (send(app.client).text, fate(send(app.client))) == ("pay1notify3", "replayed")


async def in_a_task_group(function):
    async with asyncio.TaskGroup() as group:
        group.create_task(function())


needs_task_groups = pytest.mark.skipif(sys.version_info < (3, 11), reason="TaskGroup is new in Python 3.11")


@pytest.fixture(params=[lambda function: function(), pytest.param(in_a_task_group, marks=needs_task_groups)])
def halting(request, shop):
    """Takes a step whose checkpoint can't be written."""

    @step
    async def pay():
        shop.ran.append("pay")

    def take(app):
        with store_down(app):
            asyncio.run(request.param(pay))

    return take


def test_a_view_that_has_to_stop_is_refused(shop, halting):
    app = shop(lambda: halting(app))
    assert (fate(send(app.client)), shop.ran) == ("store_unavailable", [])


@needs_task_groups
def test_so_is_an_async_view_whose_step_is_in_a_task_group(shop):
    @step
    async def pay():
        shop.ran.append("pay")

    async def view():
        with store_down(app):
            await in_a_task_group(pay)

    app = shop(view)
    assert (fate(send(app.client)), shop.ran) == ("store_unavailable", [])


def test_so_is_a_recovery(shop, halting):
    app = shop(fail, resumable=False, recover=lambda: halting(app))
    assert (twice(app.client), shop.ran) == ([500, "store_unavailable"], [])


def test_a_stream_that_has_to_stop_ends_in_an_ordinary_exception(shop, halting):
    def chunks():
        yield "begun"
        halting(app)

    app = shop(lambda: chunks())
    with pytest.raises(IdempotencyError, match="503"):
        send(app.client)
    assert shop.ran == []


def test_so_does_a_function(shop, halting):
    app = Flask(__name__)
    job = Idempotency(app, store="memory://").once("job", key=lambda: 1)(lambda: halting(app))
    app.testing = True
    with pytest.raises(IdempotencyError, match="503"):
        job()
    assert shop.ran == []


@pytest.mark.parametrize("exceptions", [None, 2, ["text"]])
def test_a_functions_own_error_is_not_taken_for_a_group(exceptions):
    class BatchError(Exception):
        pass

    def job():
        raise BatchError

    app, BatchError.exceptions = Flask(__name__), exceptions
    app.testing = True
    with pytest.raises(BatchError):
        Idempotency(app, store="memory://").once("job", key=lambda: 1)(job)()


@pytest.mark.parametrize(
    "make_up", [lambda app: app.test_request_context(), lambda app: app.request_context(request.environ)]
)
def test_a_made_up_request_does_not_hide_the_claim(shop, make_up):
    mail, trouble, derived = shop.step("mail"), once_then_fine(), set()

    def view():
        with make_up(current_app):
            derived.add(current_claim.derive_key("pay"))
            return [mail(), trouble() or 0]

    assert (twice(shop(view).client), shop.ran, len(derived)) == ([500, 200], ["mail"], 1)


@pytest.mark.parametrize("scope", [None, lambda: session.get("user_id", "guest")])
@pytest.mark.parametrize(
    ("trouble", "status"), [(fail, 500), (lambda: abort(502), 502), (lambda: 503, 503), (lambda: {}["down"], 504)]
)
def test_a_guest_whom_a_failed_attempt_logged_in_can_finish(shop, scope, trouble, status):
    sign_up, status_of_payment = shop.step("sign up"), once_then_fine(trouble)

    def view():
        session["user_id"] = sign_up()
        return "", status_of_payment() or 201

    app = shop(view, scope=scope)
    app.register_error_handler(KeyError, lambda error: ("", 504))
    app.secret_key = "s" * 32
    app.get("/me")(lambda: session.get("user_id", "nobody"))
    seen = [(fate(send(app.client, key=UUID_KEY)), app.client.get("/me").text) for _ in range(2)]
    assert (seen, shop.ran) == ([(status, "nobody"), (201, "sign up1")], ["sign up"])


def test_a_failed_login_of_a_guest_whose_id_a_hook_made_up_does_not_run_twice(shop):
    sign_up, trouble = shop.step("sign up"), once_then_fine()
    app = shop(
        lambda: session.update(user_id=sign_up()) or trouble() or "",
        scope=lambda: session.get("user_id", session["guest"]),
    )
    app.secret_key = "s" * 32
    app.before_request(lambda: session.setdefault("guest", uuid4().hex) and None)
    assert (twice(app.client), shop.ran) == ([500, "response_unavailable"], ["sign up"])


@pytest.mark.parametrize(("mode", "fates"), [("enforce", [500, 200, "replayed"]), ("observe", [500, 200, 200])])
def test_flask_logins_user_is_dropped_too_unless_only_observed(shop, mode, fates):
    user, trouble = type("User", (UserMixin,), {"id": "ann"})(), once_then_fine()
    app = shop(lambda: (login_user(user) and trouble()) or "", mode=mode)
    app.secret_key = "s" * 32
    LoginManager(app).user_loader(lambda id: user)
    app.get("/me")(lambda: session.get("_user_id", "nobody"))
    first, who = fate(send(app.client, key=UUID_KEY)), app.client.get("/me").text
    assert ([first, *twice(app.client, key=UUID_KEY)], who) == (fates, "ann" if mode == "observe" else "nobody")


@pytest.mark.parametrize(("entry", "retry"), [("user_id", 200), ("language", 200)])
def test_a_failed_attempt_whose_hook_changed_the_session_does_not_run_twice(shop, entry, retry):
    charge, trouble = shop.step("charge"), once_then_fine()
    app = shop(lambda: session.update(user_id=charge()) or trouble() or "")
    app.secret_key = "s" * 32
    app.before_request(lambda: session.setdefault(entry, uuid4().hex) and None)
    assert (twice(app.client, key=UUID_KEY), shop.ran) == ([500, retry], ["charge"])


@pytest.mark.parametrize("kind", ["cookie", "server"])
@pytest.mark.parametrize(("trouble", "first"), [(lambda: None, 200), (fail, 500)])
def test_a_login_that_the_scope_function_learns_of_only_from_a_hook_does_not_run_twice(shop, kind, trouble, first):
    sign_up, then = shop.step("sign up"), once_then_fine(trouble)
    app = with_sessions(shop(lambda: session.update(who=sign_up()) or then() or "", scope=lambda: g.who), kind)
    app.before_request(lambda: setattr(g, "who", session.get("who", "guest")))
    assert (twice(app.client), shop.ran) == ([first, "response_unavailable"], ["sign up"])
    assert fate(send(app.client, json="another request")) == 200


def test_nor_under_another_spelling_of_its_path(shop):
    app, sign_up = with_sessions(shop(lambda: "", scope=lambda: g.who), "cookie"), shop.step("sign up")
    app.before_request(lambda: setattr(g, "who", session.get("who", "guest")))
    app.post("/join", endpoint="join", strict_slashes=False)(idempotent(lambda: session.update(who=sign_up()) or ""))
    tries = [fate(send(app.client, path)) for path in ("/join", "/join/")]
    assert (tries, shop.ran) == ([200, "response_unavailable"], ["sign up"])


def test_it_does_not_stop_the_same_key_on_another_path(shop):
    app = with_sessions(shop(lambda: session.update(who="ann") or "", scope=lambda: g.who, fingerprint=False), "cookie")
    app.before_request(lambda: setattr(g, "who", session.get("who", "guest")))
    app.post("/next", endpoint="next")(idempotent(lambda: ""))
    assert [fate(send(app.client, path)) for path in ("/", "/next")] == [200, 200]


def test_the_session_is_of_its_own_class_again_when_it_is_saved(shop):
    app, saved = with_sessions(shop(lambda: "", scope=lambda: "ann"), "cookie"), []
    app.session_interface = SecureCookieSessionInterface()
    app.session_interface.save_session = lambda app, session, response: saved.append(type(session))
    app.before_request(lambda: abort(401) if request.headers.get("Idempotency-Key") == "banned" else None)
    fates = [fate(send(app.client, key=key)) for key in ("k", "k", None, "banned")]
    assert (fates, saved) == ([200, "replayed", "key_missing", 401], [SecureCookieSession] * 3)  # Not a replay's.


@pytest.mark.parametrize(("entry", "scope"), [("order", lambda: g.who), ("who", lambda: session.get("who", "guest"))])
def test_other_changes_leave_nothing_of_ours_in_the_session(shop, entry, scope):
    app = with_sessions(shop(lambda: session.update({entry: 1}) or "", scope=scope), "cookie")
    app.before_request(lambda: setattr(g, "who", session.get("who", "guest")))
    app.get("/me")(lambda: dict(session))
    assert (fate(send(app.client)), app.client.get("/me").json) == (200, {entry: 1})


def test_an_error_handlers_logout_stands(shop):
    app = shop(lambda: session.update(cart=1) or fail())
    app.secret_key = "s" * 32
    app.register_error_handler(TimeoutError, lambda error: session.clear() or ("", 303))
    app.get("/login", endpoint="login")(lambda: session.update(user_id="ann") or "")
    app.get("/me")(lambda: dict(session))
    app.client.get("/login")
    assert (fate(send(app.client)), app.client.get("/me").json) == (303, {})


def test_a_failed_attempt_keeps_its_other_changes_to_the_session(shop):
    app = shop(lambda: session.update(message="Try again") or fail())
    app.secret_key = "s" * 32
    app.get("/me")(lambda: session["message"])
    assert (fate(send(app.client)), app.client.get("/me").text) == (500, "Try again")


def with_sessions(app, kind):
    app.secret_key = "s" * 32
    if kind == "server":
        app.config.update(SESSION_TYPE="cachelib", SESSION_CACHELIB=SimpleCache())
        Session(app)
    return app


@pytest.mark.parametrize("kind", ["cookie", "server"])
@pytest.mark.parametrize("trouble", [fail, lambda: 503])
@pytest.mark.parametrize("empty", [lambda: session.pop("cart"), lambda: session["cart"].clear()])
def test_a_failed_login_brings_back_the_guests_cart(shop, kind, trouble, empty):
    sign_up, status = shop.step("sign up"), once_then_fine(trouble)

    def view():
        items = list(session["cart"])
        session["user_id"] = sign_up()
        empty()
        return items, status() or 201

    app = with_sessions(shop(view), kind)
    app.get("/fill")(lambda: session.update(cart=["tea"]) or "")
    app.get("/cart", endpoint="cart")(lambda: session.get("cart", []))
    app.client.get("/fill")
    assert send(app.client).status_code >= 500
    assert (send(app.client).json, app.client.get("/cart").json, shop.ran) == (["tea"], [], ["sign up"])


@pytest.mark.parametrize("repeatable", [False, True])
def test_otherwise_a_spent_nonce_stays_spent_and_stops_an_order_under_a_new_key(shop, repeatable):
    charge, mail = shop.step("charge"), shop.step("mail", once_then_fine(), repeatable=repeatable)
    app = with_sessions(shop(lambda: [charge(), mail()] if session.pop("nonce", None) else abort(400)), "cookie")
    app.get("/form")(lambda: session.update(nonce="n") or "")
    app.client.get("/form")
    assert ([fate(send(app.client, key=key)) for key in "ab"], shop.ran) == ([500, 400], ["charge", "mail"])


def test_an_error_page_need_not_load_the_user_again(shop):
    user, loads = type("User", (UserMixin,), {"id": "ann", "tenant": property(lambda self: tenants.pop())})(), []
    app, tenants = with_sessions(shop(lambda: session.update(coupon=1) or tenants.clear() or fail()), "cookie"), [1] * 9
    LoginManager(app).user_loader(lambda id: loads.append(id) or user)
    app.get("/login")(lambda: login_user(user) and "")
    app.register_error_handler(500, lambda error: (current_user.id, 500))
    app.client.get("/login")
    assert (send(app.client).text, loads) == ("ann", ["ann"])


@pytest.mark.parametrize("trouble", [fail, lambda: 503])
@pytest.mark.parametrize("cookie", ["a hook's", "a new session's", "a renewed session's"])
def test_a_guest_carries_on_with_the_cookie_that_came_with_the_error(shop, trouble, cookie):
    charge, status = shop.step("charge"), once_then_fine(trouble)

    def view():
        charge()
        if cookie != "a hook's":
            flash("Charged")
        if cookie == "a renewed session's":
            current_app.session_interface.regenerate(session)
        return "", status() or 201

    app = with_sessions(shop(view), "server")
    if cookie == "a hook's":
        app.after_request(lambda response: response.set_cookie("visitor", "ann") or response)
    if cookie == "a renewed session's":
        app.get("/")(lambda: session.update(language="en") or "")
        app.client.get("/")
    assert "Set-Cookie" in send(app.client).headers
    assert (twice(app.client), shop.ran) == ([201, "replayed"], ["charge"])


@pytest.mark.parametrize(("trouble", "fates"), [(fail, [500, 200]), (lambda: None, [200, "replayed"])])
def test_and_with_its_old_cookies_where_only_its_server_side_session_has_changed(shop, trouble, fates):
    charge, then = shop.step("charge"), once_then_fine(trouble)
    app = with_sessions(shop(lambda: [charge(), session.pop("cart", None), then()]), "server")
    app.after_request(lambda response: (request.path == "/" and response.set_cookie("visitor", "ann")) or response)
    app.get("/fill")(lambda: session.update(cart=["tea"], language="en") or "")
    app.client.get("/fill")
    cookie = {"Cookie": f"session={app.client.get_cookie('session').value}"}
    assert (twice(app.test_client(use_cookies=False), headers=cookie), shop.ran) == (fates, ["charge"])


@pytest.mark.parametrize("kind", ["cookie", "server"])
def test_a_login_is_dropped_too_if_a_hook_fails_after_the_view(shop, kind):
    sign_up, trouble = shop.step("sign up"), once_then_fine()
    app = with_sessions(shop(lambda: session.update(user_id=sign_up()) or ""), kind)
    app.after_request(lambda response: trouble() or response)
    assert (twice(app.client, key=UUID_KEY), shop.ran) == ([500, 200], ["sign up"])


@pytest.mark.parametrize(("resumable", "retry", "ran"), [(True, 200, "abc"), (False, UNKNOWN, "a")])
def test_a_stream_that_is_closed_with_steps_to_go_is_not_done(shop, resumable, retry, ran):
    steps = [shop.step(name) for name in "abc"]
    app = shop(lambda: (each() * 1000 for each in steps), resumable=resumable, max_response_bytes=1000)
    send(app.client, buffered=False).close()
    assert (fate(send(app.client)), "".join(shop.ran)) == (retry, ran)


def test_a_download_that_is_cut_short_is_done(shop):
    charge = shop.step("charge")
    app = shop(lambda: charge() and send_file(io.BytesIO(b"x" * 10**5), "text/plain"), max_response_bytes=1000)
    send(app.client, buffered=False).close()
    assert (fate(send(app.client)), app.idem.key(shop.id).state) == ("response_unavailable", "done")


@pytest.mark.parametrize("refuse", [lambda: ("", 424), lambda: abort(424)])
def test_a_4xx_that_hides_a_step_which_was_cut_off_does_not_free_the_key(shop, refuse):
    charge = shop.step("charge", once_then_fine(), repeatable=True)

    def view():
        with suppress(TimeoutError):
            return charge()
        return refuse()

    app = shop(view)
    assert [fate(send(app.client, json=amount)) for amount in (1, 500, 1)] == [424, "key_reused", 200]


def test_nor_does_a_refusal_from_the_steps_second_try(shop):
    trouble = once_then_fine()
    charge = shop.step("charge", lambda: trouble() or abort(429), repeatable=True)

    def view():
        with suppress(TimeoutError):
            return charge()
        return charge()

    app = shop(view)
    assert [fate(send(app.client, json=amount)) for amount in (1, 500)] == [429, "key_reused"]


def test_a_steps_own_refusal_frees_the_key(shop):
    check = shop.step("check", lambda: request.json < 10 or abort(409), repeatable=True)
    app = shop(lambda: check())
    assert [fate(send(app.client, json=amount)) for amount in (500, 1)] == [409, 200]


@pytest.mark.parametrize(("kept_before", "retry"), [(False, 200), (True, UNKNOWN)])
def test_release_in_a_step_takes_back_that_steps_keep_alone(shop, kept_before, retry):
    refused = once_then_fine(lambda: current_claim.release() or fail())
    transfer = shop.step("transfer", lambda: current_claim.keep() or refused())
    assert twice(shop(lambda: (kept_before and current_claim.keep()) or transfer()).client) == [500, retry]


@pytest.mark.parametrize(("goes_on", "ran"), [(True, ["coupon", "pay", "pay"]), (False, ["coupon", "coupon", "pay"])])
def test_a_step_that_returns_having_done_nothing_runs_again_unless_a_later_one_began(shop, goes_on, ran):
    trouble = once_then_fine()
    coupon, pay = shop.step("coupon", current_claim.release), shop.step("pay", trouble, repeatable=True)
    app = shop(lambda: [coupon(), goes_on or trouble(), pay()])
    assert (twice(app.client), shop.ran) == ([500, 200], ran)


def test_steps_finish_on_a_redis_that_fills_up_meanwhile(shop, start_server):
    server = start_server(RedisServer())
    fetch = step(lambda: admin(server).config_set("maxmemory", 1) and "x" * 30_000, name="fetch")
    app = shop(lambda: [len(fetch()), shop.step("pay")()], server.url)
    assert (twice(app.client), shop.ran) == ([200, "replayed"], ["pay"])
