"""Corrected forms, the pages that a visitor sees, and how the script is served."""

import re
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from flask import Flask, abort, redirect, render_template_string, request
from freezegun import freeze_time
from markupsafe import Markup
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from flask_idem import Idempotency, IdempotencyError, idempotent
from flask_idem.errors import REASONS
from flask_idem.web.browser.field import holds_key
from tests.integrations.apps import REPLAYED, make_app, post

from .visitors import SESSIONS, holding, make_site

BROWSER = {"Accept": "text/html,*/*;q=0.8"}


def opened(site, path):
    """Sends the page's form, with its hidden fields."""
    browser = site.test_client()
    inputs = re.findall(r'name="(\w+)"[^>]* value="([^"]+)"', browser.get(path).text)
    return lambda **fields: browser.post(path, data={**dict(inputs), **fields}, headers=BROWSER)


def fate(response):
    return response.status_code, REPLAYED in response.headers


@pytest.mark.parametrize("sessions", SESSIONS)
def test_each_content_of_a_corrected_form_runs_once(sessions):
    site = make_site(sessions)
    send = opened(site, "/signup")
    answers = [fate(send(name=name)) for name in ("a1", "b2", "a1", "ann", "b2", "a1", "ann", "bob")]
    assert answers == [
        *[(200, False), (200, False), (200, True), (303, False)],
        *[(200, True), (200, True), (303, True), (422, False)],
    ]
    assert site.runs == ["a1", "b2", "ann"]


@pytest.mark.parametrize("sessions", SESSIONS)
def test_the_right_password_after_a_wrong_one_logs_in_once(sessions):
    site = make_site(sessions)
    send = opened(site, "/login")
    answers = [fate(send(user="ann", password=password)) for password in ("wrong", "right", "right")]
    assert (answers, site.runs) == ([(200, False), (303, False), (303, True)], ["wrong", "right"])


@pytest.mark.parametrize("overlapping", [True, False])
def test_two_corrected_clicks_with_fresh_card_tokens_run_once(overlapping):
    site = make_site()
    send = opened(site, "/signup")
    send(name="a1", card="token-1")
    with ThreadPoolExecutor() as pool, holding(site) as hold:
        first = pool.submit(send, name="ann", card="token-2")
        assert hold.holding.wait(60)
        if not overlapping:
            hold.release()
            first.result()
        assert send(name="ann", card="token-3").status_code == 422
    assert (first.result().status_code, site.runs) == (303, ["a1", "ann"])


def test_a_correction_that_failed_is_not_run_again():
    site = make_site()
    site.after_request(lambda response: abort(500) if response.status_code == 303 else response)
    send = opened(site, "/signup")
    assert [send(name=name).status_code for name in ("a1", "ann", "ann", "bob")] == [200, 500, 409, 422]
    assert site.runs == ["a1", "ann"]


def test_a_key_in_a_header_is_never_corrected():
    app = make_app()
    app.post("/orders")(idempotent(lambda: '<input name="idempotency_key" value="k1">'))
    assert [post(app, data={"item": item}).status_code for item in ("tea", "cocoa")] == [200, 422]


@pytest.mark.parametrize(
    ("page", "key", "expected"),
    [
        ('<input name="key" value="k1">', "k1", True),
        ("<INPUT\nvalue=k1 type=hidden name='key'/>", "k1", True),
        ('<input name="key" value="a&amp;b">', "a&b", True),
        ('<input name="key" value="other">' * 5000 + '<input name="key" value="k1">', "k1", True),
        ('<input name="key" value="k12">', "k1", False),
        ('<input name="order" value="k1"><input name="key" value="k2">', "k1", False),
        ("<p>Your key is k1 &lt;input name=key value=k1&gt;", "k1", False),
        ("<input " * 100_000 + "k1", "k1", False),
    ],
    ids=range(8),
)
def test_a_page_holds_the_key_only_in_the_same_field(page, key, expected):
    assert holds_key(page.encode(), "key", key) is expected


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ([], "private"),
        (["public, max-age=60, s-maxage=600"], "max-age=60, private"),
        (["max-age=60", "Public, S-Maxage=600"], "max-age=60, private"),
        (['private="Set-Cookie"'], "private"),
        (["private, max-age=60"], "private, max-age=60"),
        (["no-store"], "no-store"),
    ],
)
def test_a_page_with_the_field_is_private_whatever_a_hook_says(given, sent):
    app = make_app()
    app.get("/form", endpoint="form")(lambda: render_template_string("{{ idempotency_field() }}"))
    app.get("/plain", endpoint="plain")(lambda: render_template_string("{{ idempotency_script() }}"))

    @app.after_request
    def set_caching(response):
        response.headers.setlist("Cache-Control", given)
        return response

    assert app.test_client().get("/form").headers.getlist("Cache-Control") == [sent]
    assert app.test_client().get("/plain").headers.getlist("Cache-Control") == given


def test_a_changed_form_gets_a_page_that_links_to_the_first_answer_and_echoes_nothing():
    send = opened(make_site(), "/checkout")
    send(address="Elm Street")
    refused = send(address="Oak Street")
    assert (refused.status_code, "Street" in refused.text) == (422, False)
    assert "<h1>This form was already sent</h1>" in refused.text
    assert '<a href="/?order=1">' in refused.text


@pytest.mark.parametrize("difference", ["session", "address", "browser"])
def test_the_link_is_only_for_whoever_sent_the_first_form(difference):
    """As where a cache has given one page, and so one key, to two guests."""
    site, key = make_site(), str(uuid4())
    other = site.test_client()
    if difference == "session":
        other.get("/put/tea")
    else:
        other.environ_base["REMOTE_ADDR" if difference == "address" else "HTTP_USER_AGENT"] = "192.0.2.9"
    site.test_client().post("/checkout", data={"idempotency_key": key, "address": "a"})
    refused = other.post("/checkout", data={"idempotency_key": key, "address": "b"}, headers=BROWSER)
    assert (refused.status_code, re.findall('<a href="(.*)"', refused.text)) == (422, ["/"])


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize(("root", "home"), [("", "/"), ("/my shop", "/my%20shop/")])
def test_every_refusal_page_has_a_way_onward(reason, root, home):
    page = IdempotencyError(reason).get_body({"HTTP_ACCEPT": "text/html", "SCRIPT_NAME": root})
    assert f'<a href="{home}">Go to the home page</a>' in page


def test_a_correction_is_remembered_for_its_own_whole_ttl():
    with freeze_time() as clock:
        site = make_site(ttl=600)
        send = opened(site, "/signup")
        for name in "a1", "ann", "ann":
            send(name=name)
            clock.tick(500)
    assert site.runs == ["a1", "ann"]


@pytest.mark.parametrize(
    ("location", "link"),
    [("javascript:alert(1)", ["/"]), (" JavaScript:alert(1)", ["/"]), ('/a"><b>?x&y', ["/a%22%3E%3Cb%3E?x&amp;y"])],
)
def test_the_link_is_never_code(location, link):
    app = make_app()
    app.post("/orders")(idempotent(lambda: redirect(location)))
    post(app, data={"item": "tea"})
    refused = post(app, data={"item": "cocoa"}, headers=BROWSER)
    assert (refused.status_code, re.findall('<a href="([^%].*)"', refused.text)) == (422, link)


@pytest.mark.parametrize("reason", REASONS)
def test_no_page_speaks_to_the_developer(reason):
    page = IdempotencyError(reason, "Add @idem.scope.").get_response(
        {"HTTP_ACCEPT": "text/html", "REQUEST_METHOD": "GET"}
    )
    assert page.mimetype == "text/html"
    text = Markup(page.get_data(as_text=True)).striptags()
    assert not re.search("idem|key|scope|header|request|store", text, re.IGNORECASE)


def test_the_developers_advice_goes_to_the_log(caplog):
    site, data = make_site(), {"idempotency_key": str(uuid4()), "address": "a"}
    browser = site.test_client()
    assert browser.post("/checkout", headers=BROWSER).status_code == 400
    assert "the form field idempotency_key" in caplog.text
    site.test_client().post("/checkout", data=data)
    browser.get("/put/tea")
    assert browser.post("/checkout", data=data, headers=BROWSER).status_code == 409
    assert "@idem.scope" in caplog.text


def app_with_script(tag="{{ idempotency_script() }}", middleware=lambda inner: inner):
    app = Flask(__name__)
    app.wsgi_app = middleware(app.wsgi_app)
    Idempotency(app, store="memory://")
    app.get("/", defaults={"path": ""})(app.get("/<path:path>")(lambda path: render_template_string(tag)))
    app.before_request(lambda: None if request.path == "/" else redirect("/login"))
    return app


def source_in(page):
    return re.search('src="(.*?)"', page.text)[1]


def test_the_script_is_served_past_a_login_hook_and_has_no_route():
    app = app_with_script()
    browser = app.test_client()
    url = source_in(browser.get("/"))
    script = browser.get(url)
    assert (script.mimetype, script.text[:13]) == ("text/javascript", "// Flask-Idem")
    assert (script.cache_control.immutable, script.cache_control.max_age) == (True, 365 * 24 * 3600)
    assert (browser.head(url).data, browser.post(url).location) == (b"", "/login")
    assert {rule.endpoint for rule in app.url_map.iter_rules()} == {"static", "<lambda>"}


def test_another_version_of_the_script_is_not_cached():
    browser = app_with_script().test_client()
    script = browser.get(source_in(browser.get("/")) + "0")
    assert (script.status_code, script.headers["Cache-Control"]) == (200, "no-cache")


@pytest.mark.parametrize("inside", [True, False])
def test_the_script_is_under_the_apps_prefix(inside):
    def mount(inner):
        return DispatcherMiddleware(Flask("other"), {"/my shop": inner})

    app = app_with_script(middleware=mount) if inside else app_with_script()
    if not inside:
        app.wsgi_app = mount(app.wsgi_app)
    url = source_in(app.test_client().get("/my shop/"))
    assert (url.startswith("/my%20shop/"), app.test_client().get(url).mimetype) == (True, "text/javascript")


def test_the_script_is_under_a_proxys_prefix():
    app = app_with_script(middleware=lambda inner: ProxyFix(inner, x_prefix=1))
    assert source_in(app.test_client().get("/", headers={"X-Forwarded-Prefix": "/v1"})).startswith("/v1/_")


def test_the_tag_takes_a_nonce_and_other_names_as_text():
    app = app_with_script("""{{ idempotency_script(nonce='a"b', field="<f>", header="X-Key") }}""")
    assert (
        app.test_client().get("/").text.endswith('data-field="&lt;f&gt;" data-header="X-Key" nonce="a&#34;b"></script>')
    )
