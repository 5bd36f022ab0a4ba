"""``flask_idem.testing``, used as an app's own suite would use it."""

import subprocess
import sys
from datetime import timedelta
from functools import partial
from io import BytesIO
from uuid import uuid4

import pytest
from flask import request
from flask_login import FlaskLoginClient, LoginManager, UserMixin, current_user
from flask_sqlalchemy import SQLAlchemy
from freezegun import freeze_time

from flask_idem import RUN_AGAIN, current_claim, from_form, from_header, from_json, idempotent
from flask_idem.stores import SQLAlchemyStore
from flask_idem.testing import KeyedClient, crash, race, store_down
from tests.integrations.apps import REPLAYED, make_app, post, refusal
from tests.support.gunicorn import ROOT


def shop(**options):
    app = make_app(**options)
    app.config["PROPAGATE_EXCEPTIONS"] = None

    @app.route("/orders", methods=["GET", "POST"])
    @idempotent
    def create():
        if "keep" in request.args:
            current_claim.keep()
        app.runs.append(current_claim.key)
        files = [(name, file.filename, file.mimetype, file.read().hex()) for name, file in request.files.items(True)]
        return {"form": request.form.to_dict(False), "files": files, "headers": dict(request.headers)}, 201

    return app


def keyed(app):
    app.test_client_class = KeyedClient
    return app.test_client()


def outcomes(answers):
    return sorted(
        answer.json.get("reason") or ("replayed" if REPLAYED in answer.headers else "ran") for answer in answers
    )


@pytest.mark.parametrize("options", [{}, {"key": from_header("Ref")}, {"key": from_form()}, {"key": from_form("ref")}])
def test_the_client_gives_each_request_a_fresh_key(options):
    app = shop(**options)
    assert outcomes(keyed(app).post("/orders") for _ in range(2)) == ["ran", "ran"]
    assert len(set(app.runs)) == 2


@pytest.mark.parametrize(
    ("options", "details"),
    [
        ({}, {"headers": {"Idempotency-Key": "k1"}}),
        ({}, {"headers": {"X-Idempotency-Key": "k1"}}),
        ({"key": from_form()}, {"data": {"idempotency_key": "k1"}}),
        ({"key": from_json("ref")}, {"json": {"ref": "k1"}}),
    ],
)
def test_the_client_keeps_a_key_that_the_test_gave(options, details):
    app = shop(**options)
    assert outcomes(keyed(app).post("/orders", **details) for _ in range(2)) == ["ran", "replayed"]
    assert app.runs == ["k1"]


def test_the_client_leaves_other_requests_alone():
    client = keyed(shop())
    assert "Idempotency-Key" not in client.get("/orders").json["headers"]
    assert [client.post("/nowhere").status_code, client.put("/orders").status_code] == [404, 405]
    assert refusal(keyed(shop(key=from_form())).post("/orders", json={"item": "tea"})) == (400, "key_missing")


@pytest.mark.parametrize("with_files", [False, True])
def test_the_client_keeps_the_rest_of_a_form(with_files):
    def sent(app):
        files = {"scan": [(BytesIO(b"\x00\r\n"), "é.png", "image/x-mine"), (BytesIO(), "")]} if with_files else {}
        answer = keyed(app).post("/orders", data={"item": ["thé", ""], "note": "a&b\r\n", **files}).json
        answer["form"].pop("idempotency_key", None)
        return answer["form"], answer["files"], answer["headers"]["Content-Type"].partition(";")[0]

    assert sent(shop(key=from_form())) == sent(shop())


@pytest.mark.parametrize("options", [{}, {"key": from_form()}])
def test_the_client_follows_a_redirect_to_a_covered_view(options):
    app = shop(**options)
    app.post("/old")(lambda: app.redirect("/orders", 307))
    assert keyed(app).post("/old", data={"item": "tea"}, follow_redirects=True).json["form"]["item"] == ["tea"]


def test_the_client_mixes_with_flask_logins():
    class User(UserMixin):
        id = "alice"

    class Client(KeyedClient, FlaskLoginClient):
        pass

    app = shop()
    app.test_client_class = Client
    LoginManager(app).user_loader(lambda _: User())
    with app.test_client(user=User()) as client:
        assert (client.post("/orders").status_code, current_user.id) == (201, "alice")


@pytest.mark.parametrize("end", ["get_data", "close"])
def test_a_test_ends_a_stream_by_reading_or_closing_it(end):
    app = make_app()
    app.add_url_rule("/orders", "create", idempotent(lambda: iter(["tea", "cup"])), methods=["POST"])
    stream = app.test_client().post("/orders", headers={"Idempotency-Key": "k1"})
    assert refusal(post(app)) == (409, "in_progress")
    getattr(stream, end)()
    assert post(app).text == "teacup"


def test_a_race_has_one_winner(store_url):
    app = shop(store=store_url)
    assert outcomes(race(app, partial(post, app))) == ["in_progress"] * 7 + ["ran"]


@pytest.mark.parametrize("wait", [0.4, 5])
def test_a_race_lets_duplicates_that_wait_have_the_answer(wait):
    app = shop(wait=wait)
    assert outcomes(race(app, partial(post, app), 2)) == ["ran", "replayed"]


def test_a_race_shows_a_client_that_changes_its_key():
    app = shop()
    assert outcomes(race(app, lambda: post(app, key=str(uuid4())), 3)) == ["ran"] * 3


def test_a_race_raises_what_its_function_raises():
    with pytest.raises(ZeroDivisionError):
        race(shop(), lambda: 1 / 0)


@pytest.mark.parametrize(("when", "runs"), [("before", 0), ("after", 1)])
def test_a_crash_leaves_the_outcome_unknown(store_url, when, runs):
    app = shop(store=store_url)
    with crash(app, when):
        post(app)
    assert (outcomes([post(app)]), len(app.runs)) == (["outcome_unknown"], runs)


def test_keep_outlives_a_crash():
    app = shop(on_crash="rerun")
    with crash(app):
        post(app, "/orders?keep")
    assert (outcomes([post(app, "/orders?keep")]), len(app.runs)) == (["outcome_unknown"], 1)


@pytest.mark.parametrize(
    ("options", "path"),
    [({"on_crash": "rerun"}, "/orders"), *[({"recover": lambda: RUN_AGAIN}, p) for p in ("/orders", "/orders?keep")]],
)
def test_a_crash_is_handled_as_the_options_say(options, path):
    app = shop(**options)
    with crash(app):
        post(app, path)
    assert (outcomes([post(app, path), post(app, path)]), len(app.runs)) == (["ran", "replayed"], 2)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_async_view_can_crash(when):
    app = make_app()

    @app.post("/orders")
    @idempotent
    async def create():
        return {}

    with crash(app, when):
        post(app)
    assert outcomes([post(app)]) == ["outcome_unknown"]


def test_a_crash_that_cannot_happen_fails_the_test():
    app = shop()
    with pytest.raises(AssertionError, match="Nothing crashed"), crash(app):
        post(app, key=None)
    with pytest.raises(ValueError, match="'before' or 'after'"), crash(app, "during"):
        post(app)


def test_the_store_is_down_for_the_block_alone(store_url):
    app = shop(store=store_url)
    with store_down(app):
        assert outcomes([post(app)]) == ["store_unavailable"]
        assert app.test_client().get("/orders").status_code == 201
    assert outcomes([post(app)]) == ["ran"]


@pytest.fixture
def bank(database_url):
    db, app = SQLAlchemy(), make_app()
    payments = db.Table("payments", db.Column("amount", db.Integer))
    app.config.update(SQLALCHEMY_DATABASE_URI=database_url, IDEM_STORE=SQLAlchemyStore(db))
    db.init_app(app)

    @app.post("/orders")
    @idempotent(transaction=True)
    def pay():
        db.session.execute(payments.insert().values(amount=5))
        db.session.commit()
        return {}, 201

    def count():
        with app.app_context():
            return len(db.session.execute(payments.select()).all())

    app.payments = count
    with app.app_context():
        db.create_all()
        engine = db.engine
    yield app
    engine.dispose()


def test_a_race_for_a_transaction_pays_once(bank):
    seen = outcomes(race(bank, partial(post, bank), 4))
    assert (seen.count("ran"), bank.payments()) == (1, 1)
    assert set(seen) <= {"ran", "replayed", "in_progress"}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("on_error", ["release", "hold"])
def test_a_crash_rolls_a_transaction_back(bank, when, on_error):
    bank.config["IDEM_ON_ERROR"] = on_error
    with crash(bank, when):
        post(bank)
    assert (bank.payments(), outcomes([post(bank)]), bank.payments()) == (0, ["ran"], 1)


def test_the_store_can_be_down_for_a_transaction(bank):
    with store_down(bank):
        assert (outcomes([post(bank)]), bank.payments()) == (["store_unavailable"], 0)
    assert (outcomes([post(bank)]), bank.payments()) == (["ran"], 1)


def test_the_memory_store_follows_freezegun():
    app = shop(ttl=timedelta(hours=1))
    with freeze_time("2001-02-03") as clock:
        assert outcomes(race(app, partial(post, app), 2)) == ["in_progress", "ran"]
        clock.tick(timedelta(minutes=59))
        assert outcomes([post(app)]) == ["replayed"]
        clock.tick(timedelta(minutes=2))
        assert outcomes([post(app)]) == ["ran"]


def test_only_the_contract_needs_pytest():
    code = "import sys, flask_idem.testing as kit; print('pytest' in sys.modules, kit.StoreContract.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False StoreContract\n"
