"""Real HTTP clients that time out and retry by themselves, and the client of docs/clients.md."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import uuid4

import pytest
import requests
import stripe
import urllib3
from flask import Flask, request
from requests.adapters import HTTPAdapter, Retry

from flask_idem import IdempotencyError, idempotent, signals
from flask_idem.options import Policy
from tests.manual.pages import DOCS, run, source_of
from tests.support.gunicorn import Gunicorn
from tests.support.nginx import Nginx
from tests.support.processes import free_port, wait_until

from .apps import REPLAYED, make_app, serving

LOGGERS = [
    lambda: [request.headers.get(name) for name in ("X-Request-Id", "Traceparent", "User-Agent", "X-Forwarded-For")],
    lambda: dict(request.headers),
    lambda: str(request.headers),
    lambda: list(request.headers.items()),
    lambda: dict(request.environ),
]


@pytest.fixture(params=["direct", "nginx"])
def app(request, start_server):
    app = slow_app()
    with signals.duplicate_detected.connected_to(app.note, app), serving(app) as url:
        app.url = url if request.param == "direct" else start_server(Nginx(url)).url
        yield app


def slow_app():
    """Its view ends only once a retry has been refused, so the first try always times out. It logs every header."""
    app = make_app()
    app.outcomes, app.logged, app.retried = [], [], threading.Event()
    app.note = lambda app, event: app.outcomes.append(event.outcome) or app.retried.set()
    app.before_request(lambda: app.logged.append([log() for log in LOGGERS]))

    @app.post("/v1/<kind>")
    @idempotent
    def create(kind):
        app.runs.append({**request.form, **{name: file.read() for name, file in request.files.items()}})
        app.retried.wait(30)
        return {"id": f"id_{len(app.runs)}", "object": kind.removesuffix("s")}

    return app


def wait_for_the_view(app):
    """On a busy machine a retry could overtake the try that timed out, and be the one that runs."""
    wait_until(lambda: app.runs, "the first try to reach the view")


@pytest.fixture
def stripe_client(app, monkeypatch):
    class Adapter(HTTPAdapter):
        def send(self, *args, **kwargs):
            try:
                return super().send(*args, **kwargs)
            finally:
                wait_for_the_view(app)

    monkeypatch.setattr(stripe, "enable_telemetry", False)
    (session := requests.Session()).mount("http://", Adapter())
    return stripe.StripeClient(
        "sk_test_loopback",
        base_addresses=dict.fromkeys(["api", "connect", "files", "meter_events"], app.url),
        http_client=stripe.RequestsClient(timeout=0.5, session=session),
        max_network_retries=5,
    )


def test_stripe_retries_a_timeout_and_gets_the_first_response(app, stripe_client):
    customer = stripe_client.v1.customers.create({"name": "Alice", "metadata": {"plan": "tea"}})
    assert (customer.id, customer.last_response.headers[REPLAYED]) == ("id_1", "true")
    assert app.runs == [{"name": "Alice", "metadata[plan]": "tea"}]
    assert (app.outcomes[0], app.outcomes[-1]) == ("in_progress", "replayed")


def test_stripe_repeats_an_upload_with_a_new_boundary(app, stripe_client, tmp_path):
    (path := tmp_path / "receipt.pdf").write_bytes(b"%PDF")
    for _ in range(2):
        with path.open("rb") as file:
            upload = stripe_client.v1.files.create({"purpose": "receipt", "file": file}, {"idempotency_key": "k1"})
        assert upload.id == "id_1"
    assert app.runs == [{"purpose": "receipt", "file": b"%PDF"}]


def test_requests_retries_a_timeout_and_gets_the_first_response(app):
    class Patient(Retry):
        def sleep(self, response=None):
            wait_for_the_view(app)
            super().sleep(response)

    with requests.Session() as session:
        retry = Patient(total=8, backoff_factor=0.05, allowed_methods=["POST"], status_forcelist=[409, 503])
        session.mount("http://", HTTPAdapter(max_retries=retry))
        answer = session.post(f"{app.url}/v1/orders", {"item": "tea"}, headers={"Idempotency-Key": "k1"}, timeout=0.5)
    assert (answer.json()["id"], answer.headers[REPLAYED]) == ("id_1", "true")
    assert app.runs == [{"item": "tea"}]
    assert (app.outcomes[0], app.outcomes[-1]) == ("in_progress", "replayed")


@pytest.mark.parametrize("key", ["order-1", str(uuid4())], ids=["short", "uuid"])
@pytest.mark.parametrize("credential", [{}, {"Authorization": "Bearer t1"}, {"X-API-Key": "one"}])
def test_urllib3_is_replayed_with_new_tracing_headers_on_each_try(app, key, credential):
    def order(number):
        tracing = ("Sentry-Trace", "Baggage", "X-Datadog-Trace-Id", "X-B3-TraceId", "X-Correlation-Id")
        headers = {**credential, "Idempotency-Key": key, "X-Stainless-Retry-Count": str(number)}
        headers.update({name: uuid4().hex for name in tracing})
        return urllib3.request("POST", f"{app.url}/v1/orders", fields={"item": "tea"}, headers=headers)

    app.retried.set()
    assert [order(number).headers.get(REPLAYED) for number in range(3)] == [None, "true", "true"]
    request_ids = {logged[0][0] for logged in app.logged}
    assert len(app.runs) == 1 and (request_ids == {None} or len(request_ids) == 3)


def by_urllib3(url, retry):
    retry = eval(retry, {"Retry": Retry}).new(total=1, raise_on_status=False)
    urllib3.request("POST", url, headers={"Idempotency-Key": "k1"}, retries=retry)


def by_curl(url, options):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    command = ["curl", "-q", *options.split(), "--retry", "1", "-X", "POST", "-H", "Idempotency-Key: k1", url]
    subprocess.run(command, capture_output=True, timeout=60)


def advised(start):
    return re.search(rf"\| `({re.escape(start)}.*)` \|", (DOCS / "clients.md").read_text(encoding="utf-8"))[1]


@pytest.mark.parametrize("reason", ["in_progress", "outcome_unknown"])
@pytest.mark.parametrize(
    ("send", "options", "tries"),
    [
        (by_urllib3, "Retry(allowed_methods=['POST'])", 1),
        (by_urllib3, "Retry(status_forcelist=[409])", 1),
        (by_urllib3, advised("Retry("), 2),
        (by_curl, "--fail", 1),
        (by_curl, "--retry-all-errors", 1),
        (by_curl, advised("--retry"), 2),
    ],
)
def test_stock_clients_retry_every_409_or_none(send, options, tries, reason):
    app, outcomes = make_app(), []

    @app.post("/orders")
    @idempotent
    def order():
        if reason == "in_progress":
            send(f"{url}/orders", options)
        return "Failed", 500

    def note(app, event):
        outcomes.append(event.outcome)

    with signals.duplicate_detected.connected_to(note, app), serving(app) as url:
        urllib3.request("POST", f"{url}/orders", headers={"Idempotency-Key": "k1"})
        if reason == "outcome_unknown":
            send(f"{url}/orders", options)
    assert outcomes == [reason] * tries


@pytest.fixture
def page():
    return run(source_of("clients.md"))


@pytest.mark.parametrize(
    ("proxied", "options", "expected", "runs"),
    [(False, "recover='answer'", 201, 1), (True, "on_crash='rerun'", 201, 2), (True, "", "outcome_unknown", 1)],
)
def test_the_manuals_client_outlasts_a_killed_worker(page, tmp_path, start_server, proxied, options, expected, runs):
    (tmp_path / "wait").touch()
    log, store = tmp_path / "runs", f"sqlite:///{tmp_path / 'keys.sqlite3'}"
    app = f"tests.support.apps:orders({store!r}, {str(tmp_path)!r}, lease=1, {options})"
    with Gunicorn(app, "--preload") as server, ThreadPoolExecutor(1) as pool:
        url = start_server(Nginx(server.url)).url if proxied else server.url
        answer = pool.submit(page.post, f"{url}/orders", {"item": "tea"}, str(uuid4()))
        os.kill(json.loads(wait_until(lambda: log.exists() and log.read_text()))["pid"], signal.SIGKILL)
        assert answer.result().json().get("reason", answer.result().status_code) == expected
    assert len(log.read_text().splitlines()) == runs


@pytest.fixture
def sleeps(page):
    """The client's clock moves only by its own sleeping, which takes no time."""
    sleeps = []
    page.time = SimpleNamespace(sleep=sleeps.append, monotonic=lambda: sum(sleeps))
    return sleeps


def ask(page, view):
    app = Flask(__name__)
    app.post("/")(view)
    with serving(app) as url:
        return page.post(url, {}, "k")


def test_it_waits_out_the_default_lease(page, sleeps):
    answer = ask(page, lambda: IdempotencyError("in_progress") if sum(sleeps) < 2 * Policy().lease else "Recovered")
    assert answer.text == "Recovered" and min(sleeps) >= 1


@pytest.mark.parametrize(("seconds", "expected"), [(45, [45, 45]), (3600, [])])
def test_it_honours_retry_after(page, sleeps, seconds, expected):
    assert ask(page, lambda: ("Busy", 429, {"Retry-After": seconds})).status_code == 429
    assert sleeps == expected


@pytest.mark.parametrize(
    "answer",
    [
        *map(IdempotencyError, ["outcome_unknown", "response_unavailable", "key_reused", "key_invalid", "duplicate"]),
        ("Sold out", 409),
        ("Declined", 402),
        ("Stored", 500, {REPLAYED: "true"}),
    ],
)
def test_it_stops_on_what_will_not_change(page, sleeps, answer):
    assert ask(page, lambda: answer).status_code >= 400
    assert sleeps == []


def test_it_gives_up_on_a_server_that_stays_away(page, sleeps):
    with pytest.raises(requests.ConnectionError):
        page.post(f"http://127.0.0.1:{free_port()}", {}, "k")
    assert 110 < sum(sleeps) <= 120
