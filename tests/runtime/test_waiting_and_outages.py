import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from freezegun import freeze_time

from flask_idem import from_form, idempotent, signals
from flask_idem.testing import race, store_down
from tests.support.processes import free_port, wait_until
from tests.support.proxy import Proxy
from tests.web.helpers import fate, make_app, send, twice


def covered_app(view, **options):
    app = make_app(**options)
    app.add_url_rule("/", "view", idempotent(view), methods=["POST"])
    app.add_url_rule("/open", "open", lambda: "ok", methods=["POST"])
    return app


def test_duplicates_of_a_running_request(app, cover):
    def view():
        same, other = send(app.test_client()), send(app.test_client(), data="other")
        return [same.status_code, fate(same), same.headers["Retry-After"], fate(other)]

    cover(view, on_duplicate=200)
    assert send(app.test_client()).json == [409, "in_progress", "1", "key_reused"]


def test_waiters_get_the_first_response_on_every_store(store_url, runs, events):
    app = covered_app(runs, store=store_url, wait=30)
    responses = race(app, lambda: send(app.test_client()), 4)
    assert [response.json for response in responses] == [{"run": 1}] * 4
    assert [event.outcome for event in events if isinstance(event, signals.DuplicateDetected)] == ["replayed"] * 3


def test_a_form_key_waits_by_default(app, cover):
    cover(key=from_form())
    responses = race(app, lambda: send(app.test_client(), key=None, data={"idempotency_key": "k"}), 2)
    assert {fate(response) for response in responses} == {201, "replayed"}


def test_a_waiter_runs_if_the_first_request_is_declined():
    statuses = iter([429, 201])
    app = covered_app(lambda: ("", next(statuses)), wait=30)
    assert {fate(response) for response in race(app, lambda: send(app.test_client()), 3)} == {429, 201, "replayed"}


def test_a_wait_ends_even_on_a_frozen_clock(app, cover):
    cover(lambda: fate(send(app.test_client())), wait=0.05)
    with freeze_time():
        assert send(app.test_client()).text == "in_progress"


@pytest.mark.parametrize(
    ("successor", "expected"), [({"data": "x"}, "key_reused"), ({"headers": {"X-User": "x"}}, "response_unavailable")]
)
def test_a_waiter_checks_the_record_again(monkeypatch, runs, successor, expected):
    started, waiting = threading.Event(), threading.Event()

    def view():
        if started.is_set():
            return runs()
        started.set()
        assert waiting.wait(30)
        return "not now", 429

    def pause(seconds):
        waiting.set()
        assert fate(first.result()) == 429
        assert fate(send(app.test_client(), **successor)) == 201

    app = covered_app(view, wait=30)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(send, app.test_client())
        assert started.wait(30)
        monkeypatch.setattr("flask_idem.web.claimant.time", SimpleNamespace(time=time.time, sleep=pause))
        assert fate(send(app.test_client())) == expected


@pytest.mark.parametrize("scheme", ["redis://:hunter2@", "memcached://", "postgresql+psycopg://shop:hunter2@"])
def test_a_store_that_is_down_refuses_covered_routes_only(runs, events, caplog, scheme):
    client = covered_app(runs, store=f"{scheme}127.0.0.1:{free_port()}", lease=0.1, ttl=0.1).test_client()
    assert send(client, "/open").text == "ok"
    response = send(client)
    assert (response.status_code, fate(response), response.headers["Retry-After"]) == (503, "store_unavailable", "1")
    assert runs.count == 0
    assert ("insert", "k") in [(event.operation, event.key) for event in events if event.endpoint == "view"]
    assert "can't be reached" in caplog.text and "hunter2" not in caplog.text + response.text


def test_fail_open(runs, events):
    app = covered_app(runs, fail_open=True)
    with store_down(app):
        assert twice(app.test_client()) == [201, 201]
    assert [event.reason for event in events if isinstance(event, signals.RequestUnprotected)] == ["fail_open"] * 2


def test_fail_open_does_not_run_a_known_duplicate(monkeypatch):
    def view():
        monkeypatch.setattr(app.extensions["idem"].keyspace.store, "insert", lambda *args: claim)
        monkeypatch.setattr(app.extensions["idem"].keyspace.store, "read", lambda name: 1 / 0)
        answer = fate(send(app.test_client()))
        monkeypatch.undo()
        return answer

    def note_claim(app, event):
        nonlocal claim
        claim = app.extensions["idem"].keyspace.store.read(event.id).value

    app, claim = covered_app(view, fail_open=True), None
    with signals.key_claimed.connected_to(note_claim, app):
        assert send(app.test_client()).text == "in_progress"


def test_a_store_that_fails_after_the_view_loses_no_response(redis_server, new_store_url, runs):
    with Proxy(redis_server.port) as proxy:
        client = covered_app(
            lambda: proxy.refuse() or runs(), store=proxy.reroute(new_store_url("redis"))
        ).test_client()
        assert send(client).json == {"run": 1}
        proxy.accept()
        wait_until(lambda: fate(send(client)) == "replayed", "the response to be stored")
    assert runs.count == 1


@pytest.mark.parametrize(("kind", "first", "replay"), [("redis", 2, 1), ("memcached", 2, 1), ("postgresql", 2, 1)])
@pytest.mark.parametrize("headers", [{}, {"X-API-Key": "a"}], ids=["guest", "api key"])
def test_round_trips(request, new_store_url, runs, kind, first, replay, headers):
    server = request.getfixturevalue(f"{kind.removesuffix('ql')}_server")
    with Proxy(server.port) as proxy:
        app = covered_app(runs, store=proxy.reroute(new_store_url(kind)))
        counts = []
        # The fewest of many: a driver prepares its statements now and then, and the sweeper shares the proxy.
        for key in map(str, range(20)):
            for _ in range(2):
                proxy.round_trips = 0
                send(app.test_client(), key=key, headers=headers)
                app.extensions["idem"].keyspace.store.collect()
                counts.append(proxy.round_trips)
    assert (min(counts[::2]), min(counts[1::2])) == (first, replay)


def test_signals_tell_each_requests_story(app, client, cover, events):
    cover()
    cover(lambda: ("no", 400), "/optional", required=False)
    twice(client), send(client, data="other"), send(client, key="a b")
    send(client, "/optional", None), send(client, "/optional")
    mine = [event for event in events if event.endpoint in ("/", "/optional")]
    assert [(type(event).__name__, event.key, list(vars(event).values())[5]) for event in mine] == [
        ("KeyClaimed", "k", 1),
        ("KeySettled", "k", "stored"),
        ("DuplicateDetected", "k", "replayed"),
        ("DuplicateDetected", "k", "key_reused"),
        ("RequestRejected", None, "key_invalid"),
        ("RequestUnprotected", None, "key_missing"),
        ("KeyClaimed", "k", 1),
        ("KeySettled", "k", "released"),
    ]
    assert app.extensions["idem"].keyspace.store.read(mine[0].id)


def test_a_subscriber_that_raises_changes_nothing(app, client, cover, caplog, events):
    cover()
    with signals.key_claimed.connected_to(lambda app, event: 1 / 0, app):
        assert twice(client) == [201, "replayed"]
    assert "ZeroDivisionError" in caplog.text
    assert any(isinstance(event, signals.KeyClaimed) for event in events)
