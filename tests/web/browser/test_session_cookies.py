"""A prompt replay repeats the first response's cookies, and only for the browser that they were meant for."""

import html
import json
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from uuid import uuid4

import pytest
from flask import redirect, request, request_finished, request_started, session
from flask_caching import Cache
from flask_login import logout_user
from freezegun import freeze_time

from flask_idem import from_form, idempotent
from tests.integrations.apps import REPLAYED

from .visitors import SESSIONS, holding, make_site, page

TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"
NOBODY = [None, [], {}]
ANN = ["ann", ["Welcome"], {}]


@pytest.fixture(params=SESSIONS)
def sessions(request):
    return request.param


@pytest.fixture
def site(sessions):
    return make_site(sessions)


def form(key=None, **fields):
    return {"idempotency_key": key or str(uuid4()), **fields}


def login_form(key=None, user="ann", **more):
    return form(key, user=user, password="right", **more)


def state(browser):
    """The user, the flashed messages and the cart."""
    return json.loads(html.unescape(re.search("state>(.*)</p>", browser.get("/").text)[1]))


def copy_of(browser):
    """The same browser, as it stays if it drops the next response."""
    copy = browser.application.test_client()
    for name in ("session", "remember_token"):
        if cookie := browser.get_cookie(name):
            copy.set_cookie(name, cookie.value)
    return copy


def double_click(browser, path, data):
    """The second request opens its session while the first one runs, and only its response arrives."""
    app = browser.application
    with ThreadPoolExecutor() as pool, holding(app) as hold:
        first = pool.submit(copy_of(browser).post, path, data=data)
        assert hold.holding.wait(60)

        def let_the_first_finish(app):
            hold.release()
            first.result(60)

        with request_started.connected_to(let_the_first_finish, app):
            return browser.post(path, data=data)


@pytest.mark.parametrize("cart", [{}, {"tea": 1}], ids=["no session", "a session"])
def test_a_double_clicked_login_logs_in_and_flashes_once(site, cart):
    browser = site.test_client()
    if cart:
        browser.get("/put/tea")
    assert double_click(browser, "/login", login_form()).headers[REPLAYED] == "true"
    assert [state(browser), state(browser), site.runs] == [["ann", ["Welcome"], cart], ["ann", [], cart], ["right"]]


@pytest.mark.parametrize("received", [True, False], ids=["received", "lost"])
def test_a_login_that_is_sent_again_afterwards_flashes_once(site, received):
    browser, data = site.test_client(), login_form()
    (browser if received else copy_of(browser)).post("/login", data=data)
    assert browser.post("/login", data=data).headers[REPLAYED] == "true"
    assert (state(browser), site.runs) == (ANN, ["right"])


def test_a_replayed_login_is_remembered_if_it_asked_to_be(site):
    browser = site.test_client()
    double_click(browser, "/login", login_form(remember="on"))
    browser.delete_cookie("session")
    assert state(browser)[0] == "ann"


@pytest.mark.parametrize("user", [None, "ann"])
@pytest.mark.parametrize("overlapping", [True, False], ids=["overlapping", "one after the other"])
def test_a_double_clicked_checkout_empties_the_cart(site, user, overlapping):
    browser, data = site.test_client(), form(address="here")
    if user:
        browser.post("/login", data=login_form(), follow_redirects=True)
    browser.get("/put/tea", follow_redirects=True)
    if overlapping:
        again = double_click(browser, "/checkout", data)
    else:
        copy_of(browser).post("/checkout", data=data)
        again = browser.post("/checkout", data=data)
    assert (again.headers[REPLAYED], state(browser), site.runs.count("here")) == ("true", [user, ["Thanks"], {}], 1)


def test_a_cart_that_was_filled_again_is_left_alone(site):
    browser, data = site.test_client(), form(address="here")
    browser.post("/login", data=login_form(), follow_redirects=True)
    browser.get("/put/tea")
    browser.post("/checkout", data=data, follow_redirects=True)
    browser.get("/put/cocoa")
    browser.post("/checkout", data=data)
    assert (state(browser), site.runs.count("here")) == (["ann", [], {"cocoa": 1}], 1)


@pytest.mark.parametrize(("key", "options"), [("1", {}), (None, {"fingerprint": False})])
def test_a_duplicate_never_writes_its_stale_copy_over_a_server_side_session(key, options):
    browser = make_site("server", **options).test_client()
    browser.get("/put/tea")
    double_click(browser, "/checkout", form(key, address="here"))
    assert state(browser) == [None, ["Thanks"], {}]


@pytest.mark.parametrize("key", ["1", None], ids=["guessable", "unguessable"])
def test_a_duplicate_never_brings_back_a_server_side_session_that_was_deleted(key):
    site = make_site("server")
    site.post("/leave")(idempotent(key=from_form())(lambda: session.clear() or ""))
    browser = site.test_client()
    browser.post("/login", data=login_form(), follow_redirects=True)
    earlier = copy_of(browser)
    assert double_click(browser, "/leave", form(key)).headers[REPLAYED] == "true"
    assert [state(browser), state(earlier)] == [NOBODY, NOBODY]


def test_values_come_back_as_the_session_itself_gives_them(site, sessions):
    @site.post("/keep")
    @idempotent(key=from_form())
    def keep():
        session["kept"] = {7: b"tea"}
        return ""

    site.get("/kept")(lambda: repr(session["kept"]))
    first, second, data = site.test_client(), site.test_client(), form()
    assert [REPLAYED in browser.post("/keep", data=data).headers for browser in (first, second)] == [False, True]
    assert second.get("/kept").text == first.get("/kept").text


@pytest.mark.parametrize(
    "stranger",
    [
        {"headers": {"User-Agent": "Another"}},
        {"environ_base": {"REMOTE_ADDR": "192.0.2.9"}},
        {"headers": {"X-Forwarded-For": "192.0.2.9"}},
    ],
    ids=["browser", "address", "address behind a proxy"],
)
def test_the_very_same_request_from_elsewhere_gets_no_session(site, stranger):
    data, other = login_form(), site.test_client()
    site.test_client().post("/login", data=data)
    other.post("/login", data=data, **stranger)
    assert (state(other), site.runs) == (NOBODY, ["right"])


@pytest.mark.parametrize("scope", [None, lambda: "everyone"], ids=["inferred", "one scope for all"])
def test_another_session_gets_nothing(sessions, scope):
    site = make_site(sessions, **({"scope": scope} if scope else {}))
    data, other = login_form(), site.test_client()
    other.get("/put/tea")
    site.test_client().post("/login", data=data)
    other.post("/login", data=data)
    assert (state(other), site.runs) == ([None, [], {"tea": 1}], ["right"])


def test_a_server_side_session_that_only_looks_the_same_gets_nothing():
    site = make_site("server", scope=lambda: "everyone")
    data, browser, other = login_form(), site.test_client(), site.test_client()
    for each in browser, other:
        each.get("/put/tea")
    for each in browser, other:
        each.post("/login", data=data)
    assert (state(other), site.runs) == ([None, [], {"tea": 1}], ["right"])


def key_in(response):
    return re.search('name="idempotency_key" value="(.*?)"', response.text)[1]


@pytest.mark.parametrize("scope", [None, lambda: "everyone"], ids=["inferred", "one scope for all"])
@pytest.mark.parametrize("cookie", [None, ("consent", "yes"), ("session", "")], ids=["none", "another", "empty"])
def test_a_guest_who_got_the_same_cached_field_gets_no_session(sessions, scope, cookie):
    site = make_site(sessions, **({"scope": scope} if scope else {}))
    cache = Cache(site, config={"CACHE_TYPE": "SimpleCache"})
    site.get("/cached")(cache.cached()(lambda: page("{{ idempotency_field() }}")))
    guests, keys = [site.test_client(), site.test_client()], set()
    for guest in guests:
        keys.add(key := key_in(guest.get("/cached")))
        guest.delete_cookie("session")
        if cookie:
            guest.set_cookie(*cookie)
        response = guest.post("/login", data=login_form(key, remember="on"))
    assert (len(keys), response.headers.getlist("Set-Cookie")) == (1, [])
    assert ([state(guest) for guest in guests], site.runs) == ([ANN, NOBODY], ["right"])


@pytest.mark.parametrize(("has_session", "expected"), [(True, ["ann", ["Welcome"], {"tea": 1}]), (False, NOBODY)])
def test_a_double_click_with_the_fields_key_runs_once_and_needs_a_session_for_its_cookies(site, has_session, expected):
    browser, data = site.test_client(), login_form(key_in(site.test_client().get("/login")))
    if has_session:
        browser.get("/put/tea")
    again = double_click(browser, "/login", data)
    assert (again.status_code, again.headers[REPLAYED], state(browser), site.runs) == (303, "true", expected, ["right"])


def test_the_fields_key_passes_the_rules_of_an_app_that_wants_version_4_uuids():
    uuid = "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
    browser = make_site(key_pattern=uuid, max_key_length=36).test_client()
    assert browser.post("/login", data=login_form(key_in(browser.get("/login")))).status_code == 303


def test_another_user_gets_nothing(sessions):
    site = make_site(sessions, scope=lambda: "everyone")
    data, bob = login_form(), site.test_client()
    bob.post("/login", data=login_form(user="bob"), follow_redirects=True)
    site.test_client().post("/login", data=data)
    assert bob.post("/login", data=data).headers[REPLAYED] == "true"
    assert state(bob) == ["bob", [], {}]


def test_the_key_without_the_password_gets_nothing(site):
    data, other = login_form(), site.test_client()
    site.test_client().post("/login", data=data)
    assert other.post("/login", data={**data, "password": "guess"}).status_code == 422
    assert state(other) == NOBODY


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("login-1", {}),
        (None, {"fingerprint": False}),
        (None, {"fingerprint": lambda: request.form["user"]}),
        (None, {"scope_by": ["endpoint"]}),
    ],
    ids=["a guessable key", "no fingerprint", "a fingerprint function", "callers share keys"],
)
def test_a_request_that_someone_else_could_send_gets_no_session(sessions, key, options):
    site = make_site(sessions, **options)
    data, other = login_form(key), site.test_client()
    site.test_client().post("/login", data=data)
    assert other.post("/login", data=data).headers[REPLAYED] == "true"
    assert state(other) == NOBODY


@pytest.mark.parametrize(("seconds", "expected"), [(59, ANN), (61, NOBODY)])
def test_the_changes_are_repeated_for_a_minute(sessions, seconds, expected):
    with freeze_time() as clock:
        site = make_site(sessions)
        data, browser = login_form(), site.test_client()
        copy_of(browser).post("/login", data=data)
        clock.tick(timedelta(seconds=seconds))
        assert browser.post("/login", data=data).headers[REPLAYED] == "true"
        assert state(browser) == expected


@pytest.mark.parametrize(("had_session", "seconds"), [(False, 61), (True, 0)])
def test_a_login_that_is_sent_again_after_logging_out_does_not_log_in(sessions, had_session, seconds):
    with freeze_time() as clock:
        site = make_site(sessions)
        data, browser = login_form(), site.test_client()
        if had_session:
            browser.get("/put/tea")
        browser.post("/login", data=data, follow_redirects=True)
        browser.get("/logout", follow_redirects=True)
        clock.tick(timedelta(seconds=seconds))
        browser.post("/login", data=data)
        assert (state(browser), site.runs) == (NOBODY, ["right"])


def test_a_planted_session_id_is_not_logged_in_by_a_replay():
    site = make_site("server with a new id at login")
    planter = site.test_client()
    planter.get("/put/tea")
    browser = copy_of(planter)
    double_click(browser, "/login", login_form())
    assert (state(browser)[0], state(planter)[0]) == ("ann", None)


def test_a_second_click_that_finds_its_old_id_deleted_still_logs_in():
    site = make_site("server with a new id at login")
    browser, data = site.test_client(), login_form()
    browser.get("/signup")  # A CSRF token is all that the session has.
    first, planter = copy_of(browser), copy_of(browser)
    for each in first, browser:
        each.post("/login", data=data)
    with first.session_transaction() as first_session, browser.session_transaction() as second_session:
        assert first_session["csrf_token"] == second_session["csrf_token"]
        assert first_session.sid == second_session.sid
    assert (state(browser), state(planter), site.runs) == (ANN, NOBODY, ["right"])
    browser.get("/logout")
    for each in browser, site.test_client():
        each.post("/login", data=data)
        assert state(each) == NOBODY


def test_no_cookie_and_no_password_is_in_the_store(sessions, tmp_path):
    site = make_site(sessions, store=f"sqlite:///{tmp_path / 'keys'}")
    browser, secrets = site.test_client(), {"right"}

    def note_cookies(app, response):
        secrets.update(text.partition(";")[0].partition("=")[2] for text in response.headers.getlist("Set-Cookie"))

    with request_finished.connected_to(note_cookies, site):
        browser.get("/put/tea")
        double_click(browser, "/login", login_form(remember="on"))
    with closing(sqlite3.connect(tmp_path / "keys")) as database:
        stored = repr([database.execute(f"SELECT * FROM {name}").fetchall() for (name,) in database.execute(TABLES)])
    assert (state(browser)[0], "Welcome" in stored, len(secrets) > 2) == ("ann", False, True)
    assert [secret for secret in secrets if secret in stored] == []


@pytest.mark.parametrize("path", ["/login", "/logout-form"])
def test_a_duplicate_that_already_sees_the_saved_session_does_not_run(path):
    """The first request has saved its session, so the second is another caller, but it has not ended yet."""
    site = make_site("server", wait=0)

    @site.post("/logout-form")
    @idempotent(key=from_form())
    def logout_form():
        site.runs.append("right")
        logout_user()
        return redirect("/")

    browser, data, answers = site.test_client(), login_form(), []
    browser.get("/put/tea")
    if path != "/login":
        browser.post("/login", data=login_form(), follow_redirects=True)
        site.runs.clear()
    test_thread = threading.current_thread()

    def click_again(app, response):
        if threading.current_thread() is test_thread:
            with ThreadPoolExecutor() as pool:
                answers.append(pool.submit(copy_of(browser).post, path, data=data).result(60))

    with request_finished.connected_to(click_again, site):
        browser.post(path, data=data)
    browser.post(path, data=data)
    assert (answers[0].status_code, site.runs) == (409, ["right"])


def test_a_view_that_clears_the_session_does_not_run_again_for_the_guest(site):
    site.post("/leave")(idempotent(key=from_form())(lambda: site.runs.append("left") or session.clear() or ""))
    browser, data = site.test_client(), form()
    browser.post("/login", data=login_form())
    assert [browser.post("/leave", data=data).status_code for _ in range(2)] == [200, 409]
    assert site.runs == ["right", "left"]


def test_a_login_that_changes_the_scope_does_not_run_again(sessions):
    site = make_site(sessions, scope=lambda: session.get("_user_id", "guest"))
    browser, data = site.test_client(), login_form()
    for _ in range(2):
        browser.post("/login", data=data)
    assert (state(browser), site.runs) == (ANN, ["right"])


@pytest.mark.parametrize("in_a_hook", [True, False], ids=["hook", "view"])
def test_a_page_history_may_change_between_two_tries(site, in_a_hook):
    def remember_page():
        session["history"] = [*session.get("history", []), request.path]
        return None if in_a_hook else ""

    site.before_request(remember_page) if in_a_hook else site.get("/news")(remember_page)
    browser, data = site.test_client(), form(address="here")
    browser.post("/login", data=login_form(), follow_redirects=True)
    browser.get("/news")
    first = browser.post("/checkout", data=data, follow_redirects=True)
    browser.get("/news")
    again = browser.post("/checkout", data=data)
    assert (again.location, again.headers.get(REPLAYED)) == (first.history[0].location, "true")


def test_an_entry_that_the_view_read_must_not_change(site):
    site.post("/quote")(idempotent(key=from_form())(lambda: session["cart"]))
    browser, data = site.test_client(), form()
    browser.post("/login", data=login_form())
    browser.get("/put/tea")
    browser.post("/quote", data=data)
    browser.get("/put/cocoa")
    assert browser.post("/quote", data=data).json["reason"] == "response_unavailable"


@pytest.mark.parametrize("overlapping", [True, False], ids=["overlapping", "one after the other"])
def test_a_double_clicked_logout_forgets_a_remembered_user(site, overlapping):
    site.post("/leave")(idempotent(key=from_form())(lambda: (logout_user(), redirect("/", 303))[1]))
    browser = site.test_client()
    browser.post("/login", data=login_form(remember="on"))
    data = form()
    if overlapping:
        double_click(browser, "/leave", data)
    else:
        copy_of(browser).post("/leave", data=data)
        browser.post("/leave", data=data)
    assert (state(browser)[0], browser.get_cookie("remember_token")) == (None, None)
