"""Forms, htmx, Turbo, fetch and other origins in headless Chromium, under a strict Content-Security-Policy."""

import json
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from uuid import uuid4

import flask_admin
import pytest
from flask import abort, redirect, request, send_file, session
from flask_admin import Admin
from flask_admin.contrib.sqla import ModelView
from flask_admin.form import SecureForm
from flask_cors import cross_origin
from flask_sqlalchemy import SQLAlchemy
from gevent import pywsgi, sleep
from jinja2 import DictLoader
from selenium.webdriver import Keys
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from wtforms import HiddenField
from wtforms.validators import Regexp

from flask_idem import IdempotencyError, from_form, idempotent, step
from tests.integrations.apps import make_app, serving
from tests.support.fixtures import needing_programs
from tests.support.processes import wait_until
from tests.support.programs import MissingProgram

from .chromium import CLICK_TWICE, STRICT, Chromium, Network
from .visitors import SESSIONS, bare_site, make_site, page

pytestmark = pytest.mark.browser

PACKAGES = Path(__file__).parents[3] / "node_modules"
TO_ANYWHERE = STRICT.replace("connect-src", "connect-src *")
ANN = {"user": "ann", "password": "right"}


@pytest.fixture(scope="module")
def chromiums(tmp_path_factory):
    started = {}

    def get(caches_pages):
        if caches_pages not in started:
            chromium = Chromium(tmp_path_factory.mktemp("profile"), caches_pages=caches_pages)
            started[caches_pages] = stack.enter_context(chromium)
        return started[caches_pages]

    with ExitStack() as stack:
        yield get


@pytest.fixture
def browser(request, chromiums):
    browser = chromiums(getattr(request, "param", True))
    browser.get("about:blank")
    for command in "Network.clearBrowserCookies", "Network.clearBrowserCache", "Page.resetNavigationHistory":
        browser.execute_cdp_cmd(command, {})
    return browser


either_cache = pytest.mark.parametrize("browser", [True, False], ids=["bfcache", "no bfcache"], indirect=True)


@pytest.fixture
def serve():
    def serve(app, policy=STRICT, server=serving):
        app.network = Network(app, policy)
        app.url = stack.enter_context(server(app))
        return app

    with ExitStack() as stack:
        yield serve


def state(browser):
    """The user, the flashed messages and the cart."""
    return json.loads(browser.one("#state").text)


# Double clicks and retries


@pytest.mark.parametrize(("browser", "script"), [(True, True), (False, False)], indirect=["browser"])
@pytest.mark.parametrize("sessions", SESSIONS)
def test_double_clicks_log_in_flash_once_and_empty_the_cart(browser, serve, sessions, script):
    site = serve(make_site(sessions, script=script))
    browser.get(f"{site.url}/put/tea")
    browser.get(f"{site.url}/login")
    browser.double_click(site.network, **ANN)
    assert state(browser) == ["ann", ["Welcome"], {"tea": 1}]
    browser.get(f"{site.url}/checkout")
    browser.double_click(site.network, address="here")
    assert state(browser) == ["ann", ["Thanks"], {}]
    browser.refresh()
    assert (state(browser), site.runs, len(site.network.posts)) == (["ann", [], {}], ["right", "here"], 4)


@contextmanager
def keeping_alive(app):
    """Werkzeug's server closes each connection, and Chromium retries by itself only on one that it has used."""
    ports, stop = [], threading.Event()

    class Handler(pywsgi.WSGIHandler):
        def get_environ(self):
            return {**super().get_environ(), "werkzeug.socket": self.socket}

    def run():
        server = pywsgi.WSGIServer(("127.0.0.1", 0), app, handler_class=Handler, log=None, spawn=100)
        server.start()
        ports.append(server.server_port)
        while not stop.is_set():
            sleep(0.02)
        server.stop(0)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield f"http://127.0.0.1:{wait_until(lambda: ports)[0]}"
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("script", "expected"), [(True, ["ann", ["Welcome"], {}]), (False, [None, [], {}])], ids=["script", "field alone"]
)
def test_chromiums_own_retry_is_replayed(browser, serve, script, expected):
    """This guest has no session, so only the script's key brings the cookies back."""
    site = serve(make_site(script=script), server=keeping_alive)
    browser.get(f"{site.url}/login")
    site.network.losses = 1
    browser.send(**ANN)
    assert (state(browser), site.runs, len(site.network.posts)) == (expected, ["right"], 2)


def test_a_reload_after_a_lost_answer_is_replayed(browser, serve):
    site = serve(make_site("server", script=True))
    browser.get(f"{site.url}/login")
    with site.network.losing_answers():
        browser.send(**ANN)
    browser.refresh()
    assert (state(browser), site.runs) == (["ann", ["Welcome"], {}], ["right"])


# Corrections and Back


@either_cache
@pytest.mark.parametrize("script", [True, False], ids=["script", "no script"])
def test_a_corrected_form_and_the_right_password_go_through(browser, serve, script):
    site = serve(make_site(script=script))
    browser.get(f"{site.url}/signup")
    browser.send(name="a1")
    assert "Only letters" in browser.one("p").text
    with browser.leaving():
        browser.refresh()
    browser.double_click(site.network, name="ann")
    browser.get(f"{site.url}/login")
    browser.send(user="ann", password="wrong")
    browser.send(**ANN)
    assert (state(browser)[0], site.runs, len(site.network.posts)) == ("ann", ["a1", "ann", "wrong", "right"], 6)


@either_cache
def test_without_the_script_an_edit_after_back_gets_a_page_for_visitors(browser, serve):
    site = serve(site_with(FORM % "{{ idempotency_field() }}"))
    site.config["SCRIPT"] = False
    browser.get(f"{site.url}/page")
    browser.send(text="Elm Stret")
    browser.go_back()
    browser.send(text="Elm Street")
    assert browser.one("h1").text == "This form was already sent"
    browser.send("a")
    assert (browser.current_url, site.runs) == (f"{site.url}/?saved=1", ["Elm Stret"])


def site_with(body, script="", **headers):
    """Its page has that body, and its own script. A form's target is /save."""
    site = make_site(script=True)
    site.get("/page", endpoint="page")(lambda: (page(f"{body}<script src=/page.js></script>"), headers))
    site.get("/page.js", endpoint="script")(lambda: (script, {"Content-Type": "text/javascript"}))

    @site.post("/save")
    @idempotent(key=from_form())
    def save():
        site.runs.append(request.form["text"])
        return redirect(f"/?saved={len(site.runs)}", 303)

    return site


FORM = "<form method=POST action=/save>%s<input name=text><button>Save</button></form>"


@either_cache
@pytest.mark.parametrize("field", ["", "{{ idempotency_field() }}"], ids=["no field", "a field"])
def test_after_back_an_edit_saves_and_the_same_form_is_replayed(browser, serve, field):
    site = serve(site_with(FORM % field))
    browser.get(f"{site.url}/page")
    browser.send(text="typo")
    for edit, saved in [({}, 1), ({"text": "fixed"}, 2), ({}, 2), ({"text": "typo"}, 3)]:
        browser.go_back()
        browser.send(**edit)
        assert browser.current_url == f"{site.url}/?saved={saved}"
    browser.get(f"{site.url}/page")
    browser.send(text="typo")
    assert site.runs == ["typo", "fixed", "typo", "typo"]


@either_cache
@pytest.mark.parametrize("caching", ["private", "no-store"])
def test_back_from_a_lost_answer_keeps_the_key(browser, serve, caching):
    site = serve(site_with(FORM % "{{ idempotency_field() }}", **{"Cache-Control": caching}))
    browser.get(f"{site.url}/page")
    with site.network.losing_answers():
        browser.send(text="once")
    browser.go_back(cacheable=False)
    browser.send(text="once")
    assert (browser.current_url, site.runs) == (f"{site.url}/?saved=1", ["once"])


def test_two_visitors_of_one_cached_page_have_keys_of_their_own(browser, serve):
    cached = str(uuid4())
    site = serve(site_with(FORM % f"<input type=hidden name=idempotency_key value={cached}>"))
    for _ in range(2):
        browser.execute_cdp_cmd("Network.clearBrowserCookies", {})
        browser.get(f"{site.url}/page")
        browser.send(text="tea")
    assert site.runs == ["tea", "tea"]
    assert len({cached, *(key for _, key in site.network.posts)}) == 3


FRESH_TOKEN = """
document.forms[0].addEventListener("submit", (event) => {
  event.preventDefault();
  Promise.resolve().then(() => { event.target.card.value = Math.random(); setTimeout(() => event.target.submit()); });
});
"""


@either_cache
@pytest.mark.parametrize(
    "field",
    ["<meta name=card><input type=hidden name=card>", "<input hidden name=card>", "<input id=card name=g-reCAPTCHA>"],
)
def test_a_fresh_card_token_is_no_edit(browser, serve, field):
    site = serve(site_with(FORM % field, FRESH_TOKEN))
    browser.get(f"{site.url}/page")
    browser.double_click(site.network, text="once")
    assert browser.one("h1").text == "This form was already sent"
    browser.go_back()
    browser.send()
    assert (browser.one("h1").text, site.runs, len(site.network.posts)) == ("This form was already sent", ["once"], 3)


KEPT = "return Object.values(sessionStorage)"


@either_cache
def test_another_password_after_back_runs_and_none_is_kept(browser, serve):
    site = serve(site_with(FORM.replace("name=text", "name=text type=password") % "{{ idempotency_field() }}"))
    browser.get(f"{site.url}/page")
    browser.send(text="wrong")
    [_] = kept = browser.execute_script(KEPT)
    browser.go_back()
    browser.send(text="right")
    assert (site.runs, browser.execute_script(KEPT)) == (["wrong", "right"], kept)


def test_a_double_click_runs_once_though_the_page_clears_its_password(browser, serve):
    clear = "addEventListener('submit', ({target}) => setTimeout(() => target.pin.value = ''))"
    site = serve(site_with(FORM % "<input type=password name=pin>", clear))
    browser.get(f"{site.url}/page")
    browser.double_click(site.network, text="once", pin="1234")
    assert (site.runs, len(site.network.posts)) == (["once"], 2)


@either_cache
def test_the_same_password_after_a_lost_answer_is_replayed(browser, serve):
    site = serve(site_with(FORM % "{{ idempotency_field() }}<input type=password name=password>"))
    browser.get(f"{site.url}/page")
    with site.network.losing_answers():
        browser.send(text="once", password="right")
    browser.go_back(cacheable=False)
    browser.send(text="once", password="right")
    assert (browser.current_url, site.runs) == (f"{site.url}/?saved=1", ["once"])


@pytest.mark.parametrize(
    "form",
    [
        "<form method=post action=%s/save><button>Go</button></form>",
        "<form method=post action=/save><button formaction=%s/save>Go</button></form>",
        "<form method=post action=/ ><button formmethod=get title=%s>Go</button></form>",
        "<form method=post action=/save title=%s data-no-idempotency><button>Go</button></form>",
    ],
    ids=["action", "formaction", "get", "opted out"],
)
def test_no_key_goes_to_another_origin_or_into_a_url(browser, serve, form):
    other = serve(site_with(""))
    site = serve(site_with(form % other.url))
    browser.get(f"{site.url}/page")
    browser.send()
    assert "idempotency_key" not in browser.current_url
    assert [*site.network.posts, *other.network.posts] == [(None, None)] * ("get" not in form)


@either_cache
def test_another_page_between_two_tries_changes_nothing(browser, serve):
    site = make_site(script=True)
    site.before_request(lambda: session.update(history=[*session.get("history", []), request.path]))
    browser.get(f"{serve(site).url}/login")
    browser.send(**ANN)
    browser.get(f"{site.url}/checkout")
    browser.send(address="here")
    browser.get(f"{site.url}/?news")
    browser.back()
    browser.go_back(cacheable=False)
    browser.send(address="here")
    assert (browser.current_url, site.runs) == (f"{site.url}/?order=2", ["right", "here"])


# Web components

COMPONENTS = """
const root = document.querySelector("div")?.attachShadow({mode: "open"});
root?.append(document.querySelector("template").content);
window.form = (root ?? document).querySelector("form");
customElements.define("x-field", class extends HTMLElement {
  static formAssociated = true;
  #internals = this.attachInternals();
  set value(text) { this.#internals.setFormValue(text); }
});
"""
IN_SHADOW = "<div %s></div><template><form method=post action=/save><input name=text>%s</form></template>"
WAYS = {
    "click": lambda browser: browser.execute_script("return form.querySelector('button')").click(),
    "enter": lambda browser: browser.execute_script("return form.text").send_keys(Keys.ENTER),
    "submit": lambda browser: browser.execute_script("form.submit()"),
    "requestSubmit": lambda browser: browser.execute_script("form.requestSubmit()"),
}


@pytest.mark.parametrize(
    ("body", "way"),
    [
        *((IN_SHADOW % ("", "<button>Save</button>" * (way == "click")), way) for way in WAYS),
        ("<form method=post action=/save><x-field name=text></x-field><button>Save</button></form>", "click"),
    ],
    ids=[*WAYS, "custom element"],
)
def test_a_web_components_form_is_replayed_until_it_is_edited(browser, serve, body, way):
    site = serve(site_with(body, COMPONENTS))
    browser.get(f"{site.url}/page")
    for text, saved in [("tea", 1), ("tea", 1), ("cocoa", 2)]:
        browser.execute_script("form.elements.text.value = arguments[0]", text)
        with browser.leaving():
            WAYS[way](browser)
        assert browser.current_url == f"{site.url}/?saved={saved}"
        browser.back()
        browser.wait_for("window.form")
    assert site.runs == ["tea", "cocoa"]


def test_a_shadow_roots_host_can_opt_out(browser, serve):
    site = serve(site_with(IN_SHADOW % ("data-no-idempotency", ""), COMPONENTS))
    browser.get(f"{site.url}/page")
    with browser.leaving():
        WAYS["enter"](browser)
    assert site.network.posts == [(None, None)]


# htmx

LIST = """<script src=/htmx.js></script><ul></ul>
<form hx-post=/add hx-target=ul hx-swap=beforeend>
{{ idempotency_field() }}<input name=text><button id=add>Add</button></form>
<button id=more hx-post=/add name=text value=+1 hx-target=ul hx-swap=beforeend>+1</button>
"""
SETTLED = "!document.querySelector('.htmx-request, .htmx-settling, .htmx-added')"
AJAX = "htmx.ajax('POST', '/add', {source: '#more', target: 'ul', swap: 'beforeend', values: {text: arguments[0]}})"
COUNT_REQUESTS = """
window.ended = 0;
for (const type of ["htmx:afterRequest", "htmx:finally:request"]) addEventListener(type, () => window.ended++);
const reset = () => window.resets && document.forms[0].reset();
for (const type of ["htmx:afterRequest", "htmx:after:request"]) addEventListener(type, reset);
"""


@pytest.fixture(params=["htmx-2", "htmx.org"], ids=["htmx 2", "htmx 4"])
def htmx(request):
    return installed(request.param)


def installed(package, script="htmx.min.js"):
    with needing_programs():
        if not (path := PACKAGES / package / "dist" / script).exists():
            raise MissingProgram(f"{package} is not installed. Run: make node_modules")
    return path


@pytest.fixture
def open_list(browser, serve, htmx):
    def open_list(declare="header", body=LIST, policy=STRICT):
        site = site_with(body, COUNT_REQUESTS)
        site.get("/htmx.js", endpoint="htmx")(lambda: send_file(htmx))

        @site.post("/add")
        def add():
            site.runs.append(request.form["text"])
            return abort(500) if request.form["text"] == "fails" else f"<li>{request.form['text']}</li>"

        if declare == "cover":
            site.idem.cover("add")
        else:
            idempotent(**({"key": from_form()} if declare == "form" else {}))(add)
        browser.get(f"{serve(site, policy).url}/page")
        return site

    return open_list


def press(browser, button):
    ended = browser.execute_script("return ended")
    browser.one(button).click()
    browser.wait_for(f"ended > {ended}")


def items(browser):
    return browser.execute_script("return Array.from(document.querySelectorAll('li'), (item) => item.textContent)")


@pytest.mark.parametrize("declare", ["header", "form", "cover"])
def test_each_htmx_action_happens_once_and_shows_once(browser, open_list, declare):
    site = open_list(declare)
    for text in "tea", "cocoa", "cocoa":
        browser.fill(text=text)
        press(browser, "#add")
    for _ in range(3):
        press(browser, "#more")
    browser.execute_script("window.resets = true")
    for ended, button in enumerate(["#add", "#more"], 7):
        with site.network.holding() as held:
            browser.one(button).click()
            assert held.wait(30)
            browser.one(button).click()
        browser.wait_for(f"ended >= {ended}")
    browser.fill(text="last")  # It queues behind whatever htmx may still be holding.
    press(browser, "#add")
    browser.wait_for("document.body.textContent.includes('last')")
    assert items(browser) == site.runs == ["tea", "cocoa", "cocoa", "+1", "+1", "+1", "cocoa", "+1", "last"]


def test_the_second_half_of_a_double_click_sends_no_form_even_after_a_quick_answer(browser, open_list):
    site = open_list()
    browser.fill(text="tea")
    press(browser, "#add")
    box = browser.one("#add").rect
    for kind in "mousePressed", "mouseReleased":
        click = {"type": kind, "x": box["x"] + 5, "y": box["y"] + 5, "button": "left", "clickCount": 2}
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", click)
    browser.fill(text="last")
    press(browser, "#add")
    browser.wait_for("document.body.textContent.includes('last')")
    assert items(browser) == site.runs == ["tea", "last"]


def test_another_item_that_is_sent_before_the_answer_is_not_dropped(browser, open_list):
    site = open_list()
    with site.network.holding():
        for text in "tea", "cocoa":
            browser.fill(text=text + Keys.ENTER)
    browser.wait_for("ended === 2")
    assert items(browser) == site.runs == ["tea", "cocoa"]


@pytest.mark.parametrize(("texts", "runs"), [("ab", "ab"), ("aa", "a")])
def test_a_second_click_is_dropped_only_if_its_hx_vals_are_the_same(browser, open_list, texts, runs):
    button = "<button id=vals hx-post=/add hx-vals='js:{text: window.text}' hx-target=ul hx-swap=beforeend>Go</button>"
    site = open_list(body=LIST + button, policy=STRICT.replace("script-src", "script-src 'unsafe-eval'"))
    with site.network.holding() as held:
        for text in texts:
            browser.execute_script("window.text = arguments[0]; document.querySelector('#vals').click()", text)
            assert held.wait(30)
    browser.wait_for(f"document.querySelectorAll('li').length >= {len(runs)} && {SETTLED}")
    browser.execute_script("window.text = 'z'; document.querySelector('#vals').click()")
    browser.wait_for("document.querySelector('ul').textContent.includes('z')")
    assert items(browser) == site.runs == [*runs, "z"]


def test_an_htmx_request_keeps_its_key_until_it_succeeds(browser, open_list):
    site = open_list()
    with site.network.losing_answers():
        press(browser, "#more")
    for _ in range(2):
        press(browser, "#more")
    assert items(browser) == site.runs == ["+1", "+1"]
    for text in "fails", "fails", "tea":
        browser.fill(text=text)
        press(browser, "#add")
    assert site.runs[2:] == ["fails", "tea"]


def test_a_form_that_is_swapped_for_its_copy_keeps_an_unanswered_key(browser, open_list):
    site = open_list(body=LIST.replace("<input name=text>", "<input type=hidden name=card><input name=text>"))
    browser.execute_script("document.forms[0].card.value = 'set by a script'")
    browser.fill(text="tea")
    with site.network.losing_answers():
        press(browser, "#add")
    browser.execute_script("const [old] = document.forms; old.outerHTML += ''; htmx.process(document.forms[0])")
    for _ in range(2):
        browser.fill(text="tea")
        press(browser, "#add")
    assert items(browser) == site.runs == ["tea", "tea"]


SWAP = "document.forms[0].outerHTML = arguments[0]; htmx.process(document.forms[0])"
PAY = LIST[LIST.index("<form") : LIST.index("</form>")].replace(
    "{{ idempotency_field() }}", "<input type=hidden name=card>"
)


@pytest.mark.parametrize(("texts", "runs"), [("22", "2"), ("232", "232")])
def test_a_swapped_form_repeats_only_its_last_request_whatever_its_card_token(browser, open_list, texts, runs):
    site = open_list()
    browser.execute_script(
        "addEventListener('click', ({target}) => target.form && (target.form.card.value = Math.random()))"
    )
    for number, text in enumerate(texts):
        browser.execute_script(SWAP, PAY)
        browser.fill(text=text)
        with nullcontext() if number else site.network.losing_answers():
            press(browser, "#add")
    assert site.runs == list(runs)


def test_a_control_that_goes_back_to_a_value_whose_answer_was_lost_saves_it(browser, open_list):
    options = "".join(f"<option id=size{size}>{size}" for size in "123")
    site = open_list(body=f"{LIST}<select name=text hx-post=/add hx-target=ul hx-swap=beforeend>{options}</select>")
    with site.network.losing_answers():
        press(browser, "#size2")
    for size in "32":
        press(browser, f"#size{size}")
    assert site.runs == ["2", "3", "2"]


@either_cache
def test_htmx_goes_on_after_back(browser, open_list):
    site = open_list()
    press(browser, "#more")
    with browser.leaving():
        browser.get(site.url)
    browser.go_back()
    press(browser, "#more")
    assert site.runs == ["+1", "+1"]


def test_requests_that_no_click_made_are_never_dropped(browser, open_list):
    site = open_list()
    with site.network.holding():
        for text in "tea", "cocoa":
            browser.execute_script(AJAX, text)
    browser.wait_for("ended === 2")
    assert items(browser) == site.runs == ["tea", "cocoa"]


def test_htmx_sends_no_key_to_another_origin(browser, serve, open_list):
    other = make_app()
    other.post("/add")(cross_origin()(lambda: ""))
    allow = """<meta name=htmx-config content='{"selfRequestsOnly": false, "mode": "cors"}'>"""
    open_list(body=allow + LIST.replace("/add", f"{serve(other).url}/add"), policy=TO_ANYWHERE)
    press(browser, "#more")
    assert other.network.posts == [(None, None)]


# htmx's queues

QUEUED = LIST.replace("<button id=more", "<button id=more hx-sync='ul:queue all'").replace(
    "<form", "<form hx-sync='this:queue all'"
)


def tap(browser, site, button, times):
    """All but the first tap come while the first one's request runs."""
    with site.network.holding() as held:
        for _ in range(times):
            browser.one(button).click()
            assert held.wait(30)


@pytest.mark.parametrize("button", ["#more", "#add"])
def test_each_press_in_a_queue_is_a_request_of_its_own(browser, open_list, button):
    site = open_list("form", QUEUED)
    browser.fill(text="+1")
    tap(browser, site, button, 3)
    browser.wait_for("ended === 3")
    assert site.runs == ["+1"] * 3


def test_a_lost_request_keeps_its_key_while_the_presses_queued_behind_it_succeed(browser, open_list):
    site = open_list(body=QUEUED)
    site.network.losses = 1
    tap(browser, site, "#more", 3)
    browser.wait_for("ended === 3")
    assert len(site.runs) == 3
    for runs in 3, 4:
        press(browser, "#more")
        assert len(site.runs) == runs


@pytest.mark.parametrize(
    ("parent", "own", "queues_in"),
    [
        ("hx-sync='ul:queue all'", "", "htmx-2"),
        ("hx-sync:inherited='ul:queue all'", "", "htmx.org"),
        ("", "hx-trigger='click queue:all'", "htmx-2"),
        ("", "data-hx-sync='this:queue last'", "htmx-2 htmx.org"),
        ("hx-sync='ul:queue all' hx-disinherit=*", "", ""),
        ("hx-sync='ul:queue all' hx-sync:inherited='ul:queue all'", "hx-sync=this:replace", ""),
    ],
)
def test_a_second_click_counts_only_where_htmx_sees_a_queue(browser, open_list, htmx, parent, own, queues_in):
    site = open_list(body=LIST.replace("<button id=more", f"<div {parent}><button id=more {own}") + "</div>")
    tap(browser, site, "#more", 2)
    clicks = 2 if htmx.parents[1].name in queues_in else 1
    browser.wait_for(f"ended >= {clicks}")
    browser.fill(text="last")
    browser.one("#add").click()
    browser.wait_for(f"document.body.textContent.includes('last') && {SETTLED}")
    assert site.runs == ["+1"] * clicks + ["last"]


@pytest.mark.parametrize(
    ("parent", "own"),
    [
        ("hx-sync='ul:queue all' hx-sync:inherited='ul:queue all'", ""),
        ("", "hx-sync='this:queue first'"),
        ("", "hx-sync='this:queue last'"),
    ],
    ids=["inherited", "first", "last"],
)
def test_a_form_is_sent_twice_only_under_a_queue_all_of_its_own(browser, open_list, parent, own):
    site = open_list(body=LIST.replace("<form", f"<div {parent}><form {own}").replace("</form>", "</form></div>"))
    browser.fill(text="pay")
    tap(browser, site, "#add", 2)
    browser.wait_for(f"ended >= 1 && {SETTLED}")
    browser.one("#more").click()
    browser.wait_for(f"document.querySelector('ul').textContent.includes('+1') && {SETTLED}")
    assert site.runs == ["pay", "+1"]


def test_a_queued_on_off_on_ends_on(browser, open_list):
    """htmx 2 reads a control only as its request leaves the queue."""
    box = "<input type=checkbox id=box name=text hx-post=/add hx-sync='this:queue all' hx-swap=none>"
    site = open_list(body=f"{LIST}<form><input type=hidden name=text value=off>{box}</form>")
    seen = []
    site.before_request_funcs[None].append(lambda: seen.extend(request.form.getlist("text")[-1:]))
    tap(browser, site, "#box", 3)
    browser.wait_for("ended === 3")
    assert (seen[-1], len(site.runs)) == ("on", 3)


# Turbo

TURBO = "<script src=/turbo.js></script><ul id=list></ul>"
COUNT_SUBMISSIONS = "window.ended ??= (addEventListener('turbo:submit-end', () => window.ended++), 0);"
STREAM = "<turbo-stream action=append target=list><template><li>%s</li></template></turbo-stream>"
AS_STREAM = {"Content-Type": "text/vnd.turbo-stream.html"}
IN_FRAME = "<turbo-frame id=frame><form method=post action=/add><button name=text value=tea>Add</form></turbo-frame>"
# The script reads an answer after Turbo has said that it came. A copy that is made later is also read later.
COUNT_READ = """
window.read = 0;
addEventListener("turbo:submit-end", ({detail}) =>
  detail.fetchResponse?.responseText.catch(() => {}).then(() => setTimeout(() => read++)));
"""


@pytest.fixture
def open_turbo(browser, serve):
    def open_turbo(body, answer=None):
        turbo = installed("@hotwired/turbo", "turbo.es2017-umd.js")
        site = site_with(TURBO + body, COUNT_SUBMISSIONS)
        site.get("/turbo.js", endpoint="turbo")(lambda: send_file(turbo))

        @site.post("/add")
        @idempotent
        def add():
            site.runs.append(request.values["text"])
            return answer or (STREAM % request.values["text"], AS_STREAM)

        browser.get(f"{serve(site, TO_ANYWHERE).url}/page")
        return site

    return open_turbo


def test_a_turbo_form_keeps_its_key_until_its_answer_is_shown(browser, open_turbo):
    site = open_turbo(FORM % "{{ idempotency_field() }}")
    browser.execute_script("addEventListener('turbo:before-render', (event) => event.preventDefault())")
    browser.fill(text="tea")
    with site.network.losing_answers():
        press(browser, "button")
    for _ in range(2):
        press(browser, "button")
    [(in_header, in_form)] = set(site.network.posts)
    assert (site.runs, in_header) == (["tea"], in_form)


def test_a_turbo_form_is_new_after_each_page_that_it_led_to(browser, open_turbo):
    site = open_turbo(FORM % "")
    for saved in 1, 2:
        browser.fill(text="tea")
        press(browser, "button")
        browser.wait_for(f"location.search === '?saved={saved}' && document.querySelector('#state')")
        browser.back()
    assert site.runs == ["tea", "tea"]


@pytest.mark.parametrize(
    "body",
    [
        "<form method=post action=/add><button id=go name=text value=tea>Add</button></form>",
        "<a id=go href=/add?text=tea data-turbo-method=post data-turbo-stream>Add</a>",
    ],
    ids=["form", "link"],
)
def test_each_turbo_stream_happens_once(browser, open_turbo, body):
    site = open_turbo(body)
    with site.network.losing_answers():
        press(browser, "#go")
    for count in 1, 2:
        press(browser, "#go")
        browser.wait_for(f"document.querySelectorAll('li').length === {count}")
    assert site.runs == ["tea", "tea"]


@pytest.mark.parametrize(
    "answer",
    [("", 200), ("", 202), ("", 204), ({"ok": True}, 200), ("", AS_STREAM), ("<!-- nothing -->\n", AS_STREAM)],
    ids=["200", "202", "204", "json", "empty stream", "stream of no actions"],
)
def test_a_turbo_answer_with_nothing_to_show_ends_its_key(browser, open_turbo, answer):
    site = open_turbo(IN_FRAME, answer)
    browser.execute_script(COUNT_READ)
    with site.network.losing_answers():
        press(browser, "button")
    for count in 1, 2, 3:
        press(browser, "button")
        browser.wait_for(f"read === {count}")
    assert site.runs == ["tea"] * 3


def test_a_turbo_answer_that_the_page_takes_over_ends_its_key(browser, open_turbo):
    site = open_turbo(IN_FRAME, "<p>Added")
    browser.execute_script(COUNT_READ + "addEventListener('turbo:before-fetch-response', (e) => e.preventDefault())")
    for count in 1, 2:
        press(browser, "button")
        browser.wait_for(f"read === {count}")
    assert site.runs == ["tea"] * 2


def test_a_turbo_answer_that_breaks_off_keeps_its_key_whatever_is_shown_next(browser, open_turbo):
    site = open_turbo(IN_FRAME)
    site.after_request_funcs[None].append(
        lambda response: (
            response.headers.update({"Content-Length": 9999} if len(site.network.posts) == 1 else {}) or response
        )
    )
    browser.execute_script(COUNT_READ)
    press(browser, "button")
    browser.wait_for("read === 1")
    browser.execute_script("Turbo.renderStreamMessage(arguments[0])", STREAM % "news")
    browser.wait_for("list.textContent === 'news'")
    press(browser, "button")
    assert site.runs == ["tea"]


def test_a_turbo_form_with_no_fields_keeps_its_key_out_of_the_url(browser, open_turbo):
    site = open_turbo("<form method=post action=/add?text=tea><button>Add</button></form>")
    queries = []
    site.before_request_funcs[None].append(lambda: queries.append(request.query_string))
    press(browser, "button")
    [(in_header, in_form)] = site.network.posts
    assert (queries, in_header) == ([b"text=tea"], in_form)


def test_another_button_of_a_turbo_form_is_another_request(browser, open_turbo):
    buttons = "<button id=yes name=text value=yes>Yes</button><button id=no name=text value=no>No</button>"
    site = open_turbo(f"<form method=post action=/add>{buttons}</form>")
    with site.network.losing_answers():
        press(browser, "#yes")
    press(browser, "#no")
    assert site.runs == ["yes", "no"]


def test_the_second_half_of_a_double_click_sends_no_turbo_form(browser, open_turbo):
    site = open_turbo(FORM.replace("/save", "/add") % "")
    for text in "tea", "last":
        browser.fill(text=text)
        press(browser, "button")
        browser.wait_for(f"list.textContent.includes('{text}')")
        browser.execute_script("document.querySelector('button').dispatchEvent(new MouseEvent('click', {detail: 2}))")
    assert items(browser) == site.runs == ["tea", "last"]


def test_turbo_adds_no_key_to_a_form_that_opts_out(browser, open_turbo):
    site = open_turbo(f"<div data-no-idempotency>{FORM % ''}</div>")
    press(browser, "button")
    assert site.network.posts == [(None, None)]


# The page for a form that is still being handled

OWN_FILES = f"{STRICT}; style-src 'self'"
SAYS_RELOAD = "document.readyState === 'complete' && document.body.innerText.includes('then reload this page')"
RELOADS = "performance.getEntriesByType('navigation')[0].type === 'reload'"


def pending_site(body=FORM % "", declare=idempotent(key=from_form(), resumable=True), key=None):  # noqa: B008
    """Its /order calls a workflow, which is pending until ``site.is_up``."""
    site = site_with(body.replace("/save", "order"))
    site.is_up = False

    @step(repeatable=True)
    def charge():
        if not site.is_up:
            raise ConnectionError("The provider is down.")
        site.runs.append("charge")

    checkout = site.idem.workflow("checkout", key=key)(lambda: charge())
    site.post("/order", endpoint="order")(declare(lambda: checkout() or "<h1 id=paid>Paid</h1>"))
    return site


@pytest.mark.parametrize("root", ["", "/my shop"])
def test_the_page_brings_a_visitor_to_a_pending_workflows_answer(browser, serve, root):
    site = serve(pending_site(), OWN_FILES)
    site.wsgi_app = DispatcherMiddleware(NotFound(), {root: site.wsgi_app})
    browser.get(f"{site.url}{root}/page")
    browser.send(text="tea")
    browser.wait_for(f"{RELOADS} && document.body.innerText.includes('checks again by itself')")
    browser.wait_for("getComputedStyle(document.querySelector('main')).maxWidth !== 'none'")
    site.is_up = True
    browser.one("#paid")
    assert (site.runs, len(set(site.network.posts))) == (["charge"], 1)


def test_the_page_brings_a_second_click_to_the_first_ones_answer(browser, serve):
    site = site_with(FORM.replace("/save", "/slow") % "")
    site.post("/slow", endpoint="slow")(
        idempotent(key=from_form(), wait=0)(lambda: site.runs.append("slow") or "<h1 id=paid>Paid</h1>")
    )
    browser.get(f"{serve(site).url}/page")
    with site.network.holding(until_posts=4):
        browser.execute_script(CLICK_TWICE, "button")
        browser.one("#paid")
    assert (site.runs, len(set(site.network.posts))) == (["slow"], 1)


def test_after_two_minutes_the_page_says_to_reload(browser, serve):
    site = serve(pending_site())
    browser.get(f"{site.url}/page")
    browser.send()
    age = "sessionStorage[`flask-idem waiting ${location.href}`] = Date.now() - 120000"
    browser.wait_for(age)
    browser.wait_for(f"{SAYS_RELOAD} && !sessionStorage[`flask-idem waiting ${{location.href}}`]")
    site.is_up = True
    browser.refresh()
    assert (browser.one("#paid").text, site.runs) == ("Paid", ["charge"])


@pytest.mark.parametrize("browser", [False], indirect=True)
def test_a_page_that_comes_back_from_the_history_never_resends(browser, serve):
    """That may be days later, when the key has expired."""
    site = serve(pending_site())
    site.register_error_handler(IdempotencyError, lambda error: setattr(error, "retry_after", 100) or error)
    browser.get(f"{site.url}/page")
    browser.send()
    browser.wait_for("document.body.innerText.includes('checks again by itself')")
    browser.get(f"{site.url}/page")
    browser.back()
    browser.wait_for("document.readyState === 'complete' && document.getElementById('idem-waiting')")
    assert "by itself" not in browser.one("body").text


def test_a_page_whose_script_is_blocked_says_to_reload(browser, serve):
    site = serve(pending_site(FORM % "{{ idempotency_field() }}"), "default-src 'none'")
    browser.get(f"{site.url}/page")
    browser.send()
    assert browser.wait_for(SAYS_RELOAD)
    assert "by itself" not in browser.one("body").text


@pytest.mark.parametrize(
    "declare",
    [
        lambda view: view,
        idempotent(key=from_form(), resumable=True, fail_open=True),
        idempotent(key=from_form(), on_error="release"),
    ],
    ids=["not covered", "fail_open", "not resumable"],
)
def test_the_page_never_resends_to_a_view_that_could_run_twice(browser, serve, declare):
    site = serve(pending_site(declare=declare, key=lambda: "order-1"))
    browser.get(f"{site.url}/page")
    browser.send()
    assert browser.wait_for(SAYS_RELOAD)
    assert not browser.execute_script("return document.scripts.length")


@pytest.mark.parametrize(
    ("package", "script", "form"),
    [
        ("htmx.org", "htmx.min.js", FORM.replace("method=POST action", "hx-target=body hx-post")),
        ("@hotwired/turbo", "turbo.es2017-umd.js", FORM),
    ],
    ids=["htmx 4", "Turbo"],
)
def test_a_page_that_is_swapped_in_neither_reloads_nor_says_to(browser, serve, package, script, form):
    site, path = pending_site("<script src=/library.js></script>" + form % ""), installed(package, script)
    site.get("/library.js", endpoint="library")(lambda: send_file(path))
    browser.get(f"{serve(site).url}/page")
    browser.one("button").click()
    browser.wait_for("document.body.innerText.includes('send the same form again')")
    assert "reloader" not in browser.page_source


# idempotentFetch

CALL = """
const [url, options, done = (result) => window.result = result] = arguments;
const body = new FormData();
body.set("text", "tea");
if (options.signal) options.signal = AbortSignal.abort();
idempotentFetch(url, {body, ...options}).then(
  async (response) => done([response.status, await response.text()]),
  (error) => done(error.name),
);
"""


@pytest.fixture
def api(browser, serve):
    """Its /add gives the answers in ``api.answers`` before it lets a request through."""
    site = site_with("")
    site.answers = []
    site.post("/add", endpoint="add")(lambda: site.runs.append(request.form["text"]) or str(len(site.runs)))
    site.idem.cover("add")
    serve(site, TO_ANYWHERE)
    site.before_request(lambda: site.answers.pop(0) if site.answers and request.path == "/add" else None)
    site.call = lambda url="/add", **options: browser.execute_async_script(CALL, url, options)
    browser.get(f"{site.url}/page")
    return site


def test_a_fetch_is_retried_under_one_key_and_the_next_has_another(api):
    api.answers.append(("", 503))
    api.network.losses = 2
    assert api.call() == [200, "1"]
    assert (len(api.network.posts), len(set(api.network.posts))) == (3, 1)
    assert api.call() == [200, "2"]


def test_a_fetch_waits_for_the_same_call_in_progress(browser, api):
    with api.network.holding(until_posts=3) as held:
        browser.execute_script(CALL, "/add", {})
        assert held.wait(30)
        assert api.call() == [200, "1"]
    assert browser.wait_for("window.result") == [200, "1"]


def test_a_fetch_that_gave_up_keeps_its_key_for_the_next_call(api):
    with api.network.losing_answers():
        assert api.call(patience=1) == "TypeError"
    assert api.call() == [200, "1"]


@pytest.mark.parametrize(
    "answer",
    [
        ("", 503, {"Retry-After": "600"}),
        ("", 503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}),
        ({"reason": "outcome_unknown"}, 409),
        ("Taken", 409),
    ],
)
def test_a_fetch_returns_an_answer_that_is_final_or_asks_for_too_long_a_wait(api, answer):
    api.answers.append(answer)
    assert (api.call()[0], api.runs) == (answer[1], [])


def test_a_fetch_keeps_the_pages_own_key_and_signal(api):
    assert [api.call(headers={"Idempotency-Key": "own"}) for _ in range(2)] == [[200, "1"]] * 2
    assert api.call(signal=True) == "AbortError"


def test_a_fetch_never_reaches_another_origin(serve, api):
    other = make_app()
    other.post("/add")(cross_origin()(lambda: ""))
    url = f"{serve(other).url}/add"
    api.answers.append(redirect(url, 307))
    assert (api.call(url), api.call(patience=0), other.network.posts) == ("TypeError", "TypeError", [])


# Flask-Admin

MASTER = """{% extends admin_base_template %}
{% block head_tail %}{{ idempotency_script(nonce="n0nce") }}{% endblock %}"""
WITH_NONCE = "default-src 'self'; script-src 'nonce-n0nce'; style-src 'self' 'nonce-n0nce'; base-uri 'none'"


@pytest.fixture
def open_admin(browser, serve, tmp_path):
    def open_admin(path, *, script=True):
        app = bare_site()
        app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path / 'teas'}"
        db = SQLAlchemy(app)

        class Tea(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            name = db.Column(db.String)

        class KeyedForm(SecureForm):
            idempotency_key = HiddenField(default=lambda: str(uuid4()))

        class Teas(ModelView):
            column_editable_list = ("name",)
            form_args = {"name": {"validators": [Regexp("[a-z]+$")]}}  # noqa: RUF012
            form_base_class = SecureForm if script else KeyedForm

        if script:
            app.jinja_loader = DictLoader({"admin/master.html": MASTER})
        Admin(app, csp_nonce_generator=lambda: "n0nce").add_view(Teas(Tea, db))
        app.idem.cover("tea.*")
        app.idem.cover("tea.ajax_update", on_error="release")
        with app.app_context():
            db.create_all()
            db.session.add_all(Tea(name=name) for name in ("black", "green", "white"))
            db.session.commit()

        def names():
            with app.app_context():
                return db.session.scalars(db.select(Tea.name).order_by(Tea.id)).all()

        app.names = names
        browser.get(f"{serve(app, WITH_NONCE).url}/admin/tea/{path}")
        return app

    return open_admin


@either_cache
@pytest.mark.parametrize("script", [True, False], ids=["script", "a field"])
def test_flask_admins_form_is_corrected_and_saved_once(browser, open_admin, script):
    admin = open_admin("new/", script=script)
    browser.send("[type=submit]", name="red1")
    browser.double_click(admin.network, "[type=submit]", name="red")
    assert admin.names() == ["black", "green", "white", "red"]
    assert browser.one("body").text.count("successfully created") == 1


@either_cache
def test_flask_admin_deletes(browser, open_admin):
    admin = open_admin("?page=0")
    browser.double_click(admin.network, "form.icon button")
    assert (admin.names(), browser.one("body").text.count("successfully deleted")) == (["green", "white"], 1)
    browser.go_back(cacheable=False)
    browser.send("tr:last-child form.icon button")
    assert admin.names() == ["green"]
    browser.one(".action-checkbox").click()
    with browser.leaving():
        browser.execute_script("window.confirm = () => true; modelActions.execute('delete')")
    assert admin.names() == []


def test_flask_admin_edits_inline(browser, open_admin):
    admin = open_admin("")
    for name, saved in [("red", "red"), ("red1", "red"), ("red1", "red"), ("blue", "blue"), ("red", "red")]:
        if not browser.execute_script("return $('.editable-error-block:visible').length"):
            browser.wait_for("!document.querySelector('.editable-input')")
            browser.one("a.editable").click()
        posts, control = len(admin.network.posts), browser.one(".editable-input input")
        wait_until(control.is_displayed)
        control.clear()
        control.send_keys(name + Keys.ENTER)
        wait_until(lambda: len(admin.network.posts) > posts)  # noqa: B023
        browser.wait_for("!jQuery.active")
        assert admin.names()[0] == saved
        assert "outcome_unknown" not in browser.page_source
    assert browser.one("a.editable").text == "red"


def test_jquery_keeps_the_callers_key_and_sends_none_to_another_origin(browser, serve):
    other = make_app()
    other.post("/save")(cross_origin()(lambda: ""))
    site = site_with("<script src=/jquery.js></script>")
    jquery = Path(flask_admin.__file__).with_name("static") / "vendor" / "jquery.min.js"
    site.get("/jquery.js", endpoint="jquery")(lambda: send_file(jquery))
    browser.get(f"{serve(site, TO_ANYWHERE).url}/page")
    for url, headers in ("/save", {"Idempotency-Key": "own"}), (f"{serve(other).url}/save", {}):
        browser.execute_async_script(
            "$.post(arguments[0]).always(() => arguments[1]())", {"url": url, "headers": headers}
        )
    assert (site.network.posts, other.network.posts) == ([("own", None)], [(None, None)])


# Other origins

FETCH = """
const [url, body, done = (result) => window.result = result] = arguments;
fetch(url, {method: "POST", body, headers: {"Idempotency-Key": "k1"}}).then(
  ({status, headers}) => done([status, headers.get("Idempotent-Replayed"), headers.get("Retry-After")]),
  (error) => done(error.name),
);
"""


def test_pages_on_other_origins_read_replays_and_refusals(browser, serve):
    first, second, stranger = (serve(make_site(), TO_ANYWHERE) for _ in range(3))
    api = make_app()
    api.post("/orders")(cross_origin(origins=[first.url, second.url])(idempotent(lambda: ("", 201))))
    url = f"{serve(api).url}/orders"
    browser.get(first.url)
    with api.network.holding() as held:
        browser.execute_script(FETCH, url, "tea")
        assert held.wait(30)
        assert browser.execute_async_script(FETCH, url, "tea") == [409, None, "1"]
    assert browser.wait_for("window.result") == [201, None, None]
    browser.get(second.url)
    answers = [browser.execute_async_script(FETCH, url, body) for body in ("tea", "cocoa")]
    assert answers == [[201, "true", None], [422, None, None]]
    browser.get(stranger.url)
    assert browser.execute_async_script(FETCH, url, "tea") == "TypeError"
