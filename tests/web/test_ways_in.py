"""Requests that come past our ``wsgi_app``, and observed ones that can have no gate."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest
from flask import Flask, request, send_file, stream_with_context
from flask.sessions import SecureCookieSession
from flask_sqlalchemy import SQLAlchemy
from werkzeug.test import Client

from flask_idem import ConfigurationError, Idempotency, idempotent
from flask_idem.stores import SQLAlchemyStore

KEY = {"Idempotency-Key": "k1"}


def build(view=lambda: "paid", **options):
    """``app.saved`` is a client of the ``wsgi_app`` that a framework has kept."""
    app = Flask(__name__)
    app.secret_key = "secret"
    app.saved = Client(app.wsgi_app)
    Idempotency(app, **{"store": "memory://", **options}).cover()
    app.add_url_rule("/", "pay", view, methods=["POST"])
    return app


def post(client, **details):
    return client.post("/", headers=KEY, buffered=True, **details)


@pytest.mark.parametrize("size", [0, 2**21])
@pytest.mark.parametrize(
    "view",
    [lambda: "paid", lambda: stream_with_context(iter(["pa", "id"])), lambda: send_file(io.BytesIO(b"paid"), "a/b")],
)
def test_a_saved_wsgi_app_replays(view, size):
    app = build(view)
    first, again = (post(app.saved, data=b"x" * size) for _ in range(2))
    assert (first.text, again.text, again.headers["Idempotent-Replayed"]) == ("paid", "paid", "true")


@pytest.mark.parametrize("hook", ["teardown_request", "teardown_appcontext"])
def test_a_failed_teardown_is_not_replayed_as_a_success(hook):
    app, failures = build(), [OSError("disk")]

    @getattr(app, hook)
    def commit(error):
        if failures:
            raise failures.pop()

    with pytest.raises(OSError, match="disk"):
        post(app.saved)
    assert post(app.saved).json["reason"] == "outcome_unknown"


def test_a_direct_dispatch_is_protected():
    app = build()
    for replayed in (None, "true"):
        with app.test_request_context(method="POST", headers=KEY):
            assert app.full_dispatch_request().headers.get("Idempotent-Replayed") == replayed


def test_a_transaction_needs_our_wsgi_app(tmp_path):
    app = Flask(__name__)
    app.config.update(TESTING=True, SECRET_KEY="secret", SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/db")
    saved = Client(app.wsgi_app)
    Idempotency(app, store=SQLAlchemyStore(SQLAlchemy(app))).cover(transaction=True)
    app.post("/")(lambda: "paid")
    with pytest.raises(ConfigurationError, match="transaction=False"):
        post(saved)


@pytest.mark.parametrize("entry", ["full_dispatch_request", "dispatch_request"])
def test_observing_a_request_that_is_dispatched_by_hand_twice(entry, caplog):
    app = build(mode="observe")
    with app.test_request_context(method="POST", headers=KEY):
        assert [app.make_response(getattr(app, entry)()).data for _ in range(2)] == [b"paid", b"paid"]
    assert caplog.text.count("would have failed") == 1


@pytest.mark.parametrize("option", ["scope", "key", "fingerprint", "required"])
def test_observing_with_a_function_that_raises(option, caplog):
    app = build(mode="observe", **{option: lambda *args: 1 / 0})
    assert app.saved.post("/", headers={} if option == "required" else KEY).text == "paid"
    assert "would have failed" in caplog.text


def test_observing_a_body_that_was_read_early(caplog):
    app = build(mode="observe")
    with app.test_request_context(method="POST", headers=KEY, data="tea"):
        request.get_data()
        assert app.full_dispatch_request().data == b"paid"
    assert "would have failed" in caplog.text


def test_observing_a_session_that_cannot_be_described(caplog):
    app, loop = build(mode="observe"), []
    loop.append(loop)
    app.session_interface = type(app.session_interface)()
    app.session_interface.open_session = lambda app, request: SecureCookieSession({"loop": loop})
    assert post(app.test_client()).text == "paid"
    assert caplog.text.count("would have failed") == 1


def test_observing_a_declared_view_in_another_thread():
    view = idempotent(lambda: "paid")
    with ThreadPoolExecutor(1) as pool:
        assert post(build(wraps(view)(lambda: pool.submit(view).result()), mode="observe").saved).text == "paid"


@pytest.mark.parametrize("secret", ["secret", None])
def test_observing_with_no_store_and_no_place_for_one(tmp_path, secret):
    (tmp_path / "file").touch()
    app = Flask(__name__, instance_path=str(tmp_path / "file" / "instance"))
    app.secret_key = secret
    Idempotency(app).cover(mode="observe")
    app.post("/")(lambda: "paid")
    assert post(app.test_client(), base_url="http://shop.example").text == "paid"
