"""mode="observe" and "off" change nothing for a caller or a view. Key lists and IDEM_DOCS_URL."""

import io
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
from flask import Flask, abort, request, send_file, session
from flask_cors import CORS
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from flask_idem import (
    ConfigurationError,
    Idempotency,
    current_claim,
    from_form,
    from_header,
    from_json,
    idempotent,
    is_replay,
    signals,
    step,
)
from flask_idem.stores import MemoryStore, SQLAlchemyStore
from flask_idem.testing import store_down
from tests.support.processes import free_port
from tests.web.helpers import UUID_KEY, fate, make_app, send, twice

LARGE = b"x" * (2**20 + 5000)


def shop(**options):
    """Without options, an app that has never heard of the extension."""
    app, runs = Flask("shop"), []
    app.secret_key = "s" * 32
    CORS(app)

    @step
    def charge():
        runs.append("charge")
        return len(runs), "a tuple stays one"

    @app.post("/<kind>")
    def view(kind):
        runs.append(kind)
        if kind == "fail":
            raise RuntimeError("The till is broken.")
        if kind == "decline":
            abort(402)
        if kind == "login":
            session["user_id"] = len(runs)
        if kind == "stream":
            return (f"{len(runs)}.{number} " for number in range(3))
        if kind == "file":
            return send_file(io.BytesIO(b"%d" % len(runs)), "text/plain")
        if kind == "claim":
            current_claim.keep()
            current_claim.note(unfit=object())
            is_random = current_claim.derive_key("a") != current_claim.derive_key("a")
            return [repr(charge()), bool(current_claim), current_claim.key, is_random, is_replay()]
        body = request.form.to_dict() if kind == "form" else sha256(request.get_data()).hexdigest()
        return {"run": len(runs), "body": body}, 201

    if options:
        Idempotency(app, **{"store": "memory://", **options}).cover()
    return app, runs


def chunked(body):
    environ = {"wsgi.input_terminated": True, "HTTP_TRANSFER_ENCODING": "chunked"}
    return {"input_stream": io.BytesIO(body), "environ_overrides": environ}


def traffic():
    for key in (None, "", " ", "null", "null", "a b", '"', "k" * 300, "a, b", "\xe9"):
        yield "/echo", key, {"json": {"id": key}}
    for kind in ("echo", "form", "fail", "decline", "login", "stream", "file", "claim"):
        for item in ("tea", "tea", "cocoa"):
            yield f"/{kind}", UUID_KEY, {"data": {"item": item, "idempotency_key": "f"}}
    for _ in range(2):
        yield "/echo", "large", {"data": LARGE}
        yield "/echo", "chunked", chunked(LARGE)
        yield "/echo", "broken", {"data": "{", "content_type": "application/json"}
        yield "/echo", "origin", {"headers": {"Origin": "https://shop.example"}}
        yield "/echo", "remote", {"environ_overrides": {"REMOTE_ADDR": "192.0.2.1"}}


def transcript(app, runs):
    client = app.test_client(use_cookies=False)
    answers = [send(client, path, key, **details) for path, key, details in traffic()]
    steady = ("Set-Cookie", "Date")
    heads = [sorted((name, name in steady or value) for name, value in answer.headers) for answer in answers]
    return [(answer.status, head, answer.data) for answer, head in zip(answers, heads, strict=True)], runs


def broken(*args):
    raise RuntimeError("Nobody is logged in.")


@pytest.mark.parametrize("mode", ["observe", "off"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_request_bytes": 100, "max_response_bytes": 1},
        {"scope": broken},
        {"scope": lambda: None},
        {"scope": lambda: abort(401)},
        {"key": broken},
        {"key": from_json("id")},
        {"key": from_form(), "wait": 60},
        {"required": broken},
        {"fingerprint": broken},
        {"recover": broken, "on_duplicate": 409},
        {"resumable": True},
        {"transaction": True},
        {"store": "down"},
        {"store": None},
    ],
    ids=lambda options: ",".join(options),
)
def test_every_answer_is_as_if_uncovered(mode, options, tmp_path):
    if options.get("store") == "down":
        options = {"store": f"redis://127.0.0.1:{free_port()}"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Flask, "auto_find_instance_path", lambda app: str(tmp_path))
        assert transcript(*shop(mode=mode, **options)) == transcript(*shop())


def test_observing_leaves_the_apps_own_size_limit_as_it_is():
    apps = shop(mode="observe"), shop()
    for app, _ in apps:
        app.config["MAX_CONTENT_LENGTH"] = 2**20
    assert transcript(*apps[0]) == transcript(*apps[1])


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_a_stream_is_not_run_on_after_its_client_has_gone(mode):
    app, made = make_app(mode=mode), []
    app.post("/")(idempotent(lambda: (made.append(number) or "x" for number in range(9))))
    send(app.test_client(), buffered=False).close()
    assert made == [0]


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_commits_are_real_and_a_failure_rolls_none_back(mode, tmp_path):
    app = Flask("shop")
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path / 'shop.sqlite3'}"
    db = SQLAlchemy(app)
    Idempotency(app, store=SQLAlchemyStore(db), mode=mode)

    @step(transaction=True)
    def add():
        db.session.execute(text("INSERT INTO orders VALUES (1)"))

    @app.post("/")
    @idempotent(transaction=True)
    def order():
        add()
        db.session.commit()
        abort(500)

    with app.app_context():
        db.session.execute(text("CREATE TABLE orders (id INTEGER)"))
        db.session.commit()
    assert twice(app.test_client()) == [500, 500]
    with app.app_context():
        assert db.session.scalar(text("SELECT count(*) FROM orders")) == 2
        db.engine.dispose()


def test_observing_reports_what_would_have_happened(events):
    client = shop(mode="observe")[0].test_client()
    for key, item in [(None, 1), ("", 1), ("null", 1), ("null", 1), ("null", 2)]:
        send(client, "/echo", key, json=item)
    told = [getattr(event, "reason", None) or getattr(event, "outcome", "claimed") for event in events]
    assert told == ["key_missing", "key_invalid", "claimed", "stored", "replayed", "key_reused"]
    assert not any(event.enforced for event in events)


def test_a_key_that_was_observed_is_replayed_once_enforced():
    store = MemoryStore()
    first = send(shop(mode="observe", store=store)[0].test_client(), "/echo")
    again = send(shop(store=store)[0].test_client(), "/echo")
    assert (fate(again), again.data) == ("replayed", first.data)


def test_off_makes_no_store_call_and_sends_no_signal(events, caplog):
    app, _ = shop(mode="off")
    with store_down(app):
        assert twice(app.test_client(), "/echo") == [201, 201]
    assert events == []
    assert len(caplog.records) == 1


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_an_uncovered_route_may_call_a_view_that_is_not_enforced(mode, runs):
    app = make_app()
    app.add_url_rule("/inner", "inner", inner := idempotent(mode=mode)(runs), methods=["POST"])
    app.post("/")(lambda: inner())
    assert twice(app.test_client()) == [201, 201]


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_start_up_names_the_routes_once_and_strict_counts_them_as_uncovered(app, cover, caplog, mode):
    cover(rule="/new", mode=mode)
    cover(rule="/old")
    result = app.test_cli_runner().invoke(args=["idem", "routes", "--strict"])
    assert result.exit_code == 1 and result.output.endswith("POST /new\n")
    assert f"mode={mode} (view)" in result.output
    twice(app.test_client(), "/new")
    (warning,) = [record for record in caplog.records if f"mode={mode!r}" in record.getMessage()]
    assert warning.levelno == logging.WARNING and warning.getMessage().endswith("on: POST /new")


def test_a_key_list_takes_the_first_that_is_there(client, cover):
    cover(key=[from_header("X-Key"), from_json("ref"), from_form()], fingerprint=False)
    assert twice(client, key=None, headers={"X-Key": "a"}, json={"ref": "b"}) == [201, "replayed"]
    assert twice(client, key=None, json={"ref": "b"}) == [201, "replayed"]
    assert twice(client, key=None, data={"idempotency_key": "c"}) == [201, "replayed"]
    assert fate(send(client, key=None, headers={"X-Key": ""}, json={"ref": "d"})) == "key_invalid"
    detail = send(client, key=None, data="text").json["detail"]
    assert "the X-Key header or the JSON member ref or the form field idempotency_key" in detail


@pytest.mark.parametrize(
    ("request_", "expected"),
    [({"key": "k"}, "in_progress"), ({"key": None, "data": {"idempotency_key": "k"}}, "replayed")],
)
def test_each_source_in_a_list_has_its_own_wait(app, cover, request_, expected):
    began, may_end = threading.Event(), threading.Event()
    cover(lambda: began.set() or (may_end.wait(30) and "done"), key=["Idempotency-Key", from_form()])
    store = app.extensions["idem"].keyspace.store
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        first = pool.submit(send, app.test_client(), **request_)
        assert began.wait(30)
        read, reads = store.read, []
        # Only a duplicate that waits looks a second time.
        patch.setattr(store, "read", lambda name: (reads and may_end.set(), reads.append(name), read(name))[-1])
        with signals.duplicate_detected.connected_to(lambda app, event: may_end.set()):
            assert fate(send(app.test_client(), **request_)) == expected
        assert first.result().text == "done"


@pytest.mark.parametrize("url", ["https://api.example/errors", "/docs/errors?v=2"])
def test_a_problem_links_to_the_apps_docs(runs, url):
    app = make_app()
    app.config["IDEM_DOCS_URL"] = url
    app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
    refused = send(app.test_client(), key=None)
    assert refused.json["type"] == f"{url}#key_missing"
    assert refused.headers["Link"] == f'<{url}#key_missing>; rel="describedby"; type="text/html"'
    assert "Link" not in send(app.test_client()).headers


def test_without_docs_a_problem_has_no_link(client, cover):
    cover()
    refused = send(client, key=None)
    assert refused.json["type"] == "about:blank" and "Link" not in refused.headers


@pytest.mark.parametrize("url", ["", "api.example", "https://a.example/#x", "https://a.example/\r\nX: y", "/a>", 5])
def test_a_bad_docs_url(url):
    with pytest.raises(ConfigurationError, match="IDEM_DOCS_URL must be"):
        make_app(docs_url=url)


@pytest.mark.parametrize("ending", ["fails", "is killed"])
def test_a_resumable_request_that_was_only_observed_is_not_carried_on(ending):
    store, after_a_kill, charges = MemoryStore(), MemoryStore(), []

    @step
    def charge():
        charges.append(1)
        for name, entry in store.scan(""):  # As it stands now, once its lease has run out.
            after_a_kill.insert(name, entry.value, 60)

    observed = make_app(store=store, mode="observe")
    enforced = make_app(store=store if ending == "fails" else after_a_kill)
    for app in observed, enforced:
        app.post("/")(idempotent(resumable=True)(lambda: charge() or abort(502)))
    fates = [fate(send(app.test_client())) for app in (observed, enforced)]
    assert (fates, charges) == ([502, "outcome_unknown"], [1])


@pytest.mark.parametrize("stage", [{"mode": "observe"}, {"mode": "off"}, {"required": False}])
@pytest.mark.parametrize("everything", [[], ["*"]])
def test_a_rollout_to_the_whole_app_leaves_declared_routes_protected(stage, everything):
    app = Flask(__name__)
    idem = Idempotency(app, store="memory://")
    for name, declare in ("declared", idempotent), ("named", lambda view: view), ("other", lambda view: view):
        app.add_url_rule(f"/{name}", name, declare(lambda: "ok"), methods=["POST"])
    idem.cover("named")
    idem.cover(*everything, **stage)
    fates = [fate(send(app.test_client(), path, key=None)) for path in ("/declared", "/named", "/other")]
    assert fates == ["key_missing", "key_missing", 200]
