"""Headless Chromium, and a network between it and an app that can hold a request or lose its answer."""

import os
import socket
import threading
from contextlib import contextmanager

from flask import request
from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By
from werkzeug.test import run_wsgi_app

from flask_idem import signals
from tests.support.fixtures import needing_programs
from tests.support.processes import wait_until
from tests.support.programs import find

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
STRICT = "default-src 'none'; script-src 'self'; connect-src 'self'; base-uri 'none'"
# Chromium drops a submission that has not left yet, so the second click waits until the server has the first.
CLICK_TWICE = """
const button = document.querySelector(arguments[0]);
fetch("/once-held").then(() => button.click());
button.click();
"""


class Chromium(webdriver.Chrome):
    def __init__(self, profile, *, caches_pages):
        options = webdriver.ChromeOptions()
        with needing_programs():
            options.binary_location, driver = find("chromium"), find("chromedriver")
        for flag in [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
            options.add_argument(flag)
        if not caches_pages:
            options.add_argument("--disable-back-forward-cache")
        options.add_experimental_option("prefs", {"profile.password_manager_leak_detection": False})
        super().__init__(options, webdriver.ChromeService(driver))
        self.caches_pages = caches_pages

    def one(self, selector):
        return wait_until(lambda: self.find_elements(By.CSS_SELECTOR, selector), selector)[0]

    def fill(self, **fields):
        for name, text in fields.items():
            control = self.one(f"[name={name}]")
            control.clear()
            control.send_keys(text)

    def wait_for(self, condition):
        def holds():
            try:
                return self.execute_script(f"return {condition}")
            except WebDriverException:  # The page was being replaced.
                return False

        return wait_until(holds, condition, 30)

    @contextmanager
    def leaving(self):
        self.execute_script("window.wasLeft = true")
        yield
        self.wait_for("!window.wasLeft && document.readyState === 'complete'")

    def send(self, button="button", **fields):
        self.fill(**fields)
        with self.leaving():
            self.one(button).click()

    def double_click(self, network, button="button", **fields):
        """The second click comes while the first request runs, so the first response is dropped."""
        self.fill(**fields)
        with network.holding(until_posts=len(network.posts) + 2), self.leaving():
            self.execute_script(CLICK_TWICE, button)

    def go_back(self, *, cacheable=True):
        self.back()
        self.wait_for("document.readyState === 'complete' && document.forms.length")
        was_cached = self.execute_script("const was = window.wasLeft; window.wasLeft = false; return Boolean(was)")
        assert was_cached == self.caches_pages or not cacheable


class Network:
    """Also gives each page a strict Content-Security-Policy."""

    #: How many more answers to a POST are lost.
    losses = 0

    def __init__(self, app, policy=STRICT):
        #: Each POST's key in the header, and in the form.
        self.posts = []
        self._app, self._inner = app, app.wsgi_app
        self._held, self._released, self._until_posts = threading.Event(), threading.Event(), None
        app.wsgi_app = self._carry
        app.add_url_rule("/once-held", "once_held", lambda: str(self._held.wait(30)))
        app.before_request(self._note_post)
        app.after_request(lambda response: response.headers.set("Content-Security-Policy", policy) or response)

    def _note_post(self):
        if request.method == "POST":
            self.posts.append((request.headers.get("Idempotency-Key"), request.form.get("idempotency_key")))
            if len(self.posts) == self._until_posts:
                self._released.set()

    def _carry(self, environ, start_response):
        if environ["PATH_INFO"] == "/favicon.ico":  # With Flask-Session it would save a stale copy of the session.
            start_response("204 No Content", [])
            return []
        if environ["REQUEST_METHOD"] != "POST" or not self.losses:
            return self._inner(environ, start_response)
        self.losses -= 1
        run_wsgi_app(self._inner, environ, buffered=True)
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        start_response("204 No Content", [])
        return []

    @contextmanager
    def losing_answers(self):
        self.losses = 100  # Chromium may send the request again by itself.
        yield
        self.losses = 0

    @contextmanager
    def holding(self, until_posts=None):
        """Stops the next view from running until the block ends, or that many POSTs have come."""

        def hold(app, event):
            self._held.set()
            self._released.wait(30)

        self._held.clear()
        self._released.clear()
        self._until_posts = until_posts
        with signals.key_claimed.connected_to(hold, self._app):
            try:
                yield self._held
            finally:
                self._released.set()
