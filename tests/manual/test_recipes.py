"""The manual's recipes do what their pages say. Each test runs the page's own code."""

from datetime import timedelta

import pytest
from flask import Flask
from freezegun import freeze_time

from flask_idem import Idempotency, idempotent
from flask_idem.testing import StoreContract, crash


def post(app, path, **body):
    return app.test_client().post(path, json=body, headers={"Idempotency-Key": "key-1"})


def test_a_retry_finishes_the_booking(load):
    page = load("steps.md")
    with crash(page.app, "inside", step="charge"):
        post(page.app, "/rides", cents=2000)
    assert post(page.app, "/rides", cents=2000).json == {"payment": "ch_1"}
    assert (len(page.charges), page.receipts) == (1, ["ch_1"])


def test_a_resumer_finishes_the_order(load):
    page = load("workflows.md")
    with crash(page.app, "inside", step="charge"):
        post(page.app, "/orders", item="tea")
    assert [key.state for key in page.idem.resume(now=True)] == ["done"]
    assert (post(page.app, "/orders", item="tea").json, len(page.charges)) == ({"state": "shipped"}, 1)


def test_a_transaction_saves_one_order_despite_a_crash(load):
    page = load("transactions.md")
    with page.app.app_context():
        page.db.create_all()
    with crash(page.app):
        post(page.app, "/orders")
    assert [post(page.app, "/orders").json for _ in range(2)] == [{"id": 1}] * 2
    with page.app.app_context():
        page.db.engine.dispose()


def test_a_double_click_gets_the_redirect_and_the_flash(load):
    app = load("forms.md").app
    form = {"item": "tea", "idempotency_key": "a-key-of-twenty-characters"}
    app.test_client().post("/checkout", data=form)
    browser = app.test_client()  # It has dropped the first response, and its cookie.
    second = browser.post("/checkout", data=form)
    assert (second.location, second.headers["Idempotent-Replayed"]) == ("/receipt", "true")
    with browser.session_transaction() as session:
        assert session["_flashes"] == [("message", "Thank you")]


def test_only_a_transfer_that_never_left_is_made_again(load):
    page = load("recipes.md")
    page.bank.send.side_effect = [ConnectionRefusedError, TimeoutError]
    assert [post(page.app, "/transfers", amount=500).status_code for _ in range(3)] == [503, 500, 409]
    assert page.bank.send.call_count == 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_recovered_payout_is_made_once(load, when):
    page = load("recipes.md")
    with crash(page.app, when):
        post(page.app, "/payouts")
    assert post(page.app, "/payouts").json == {"id": 1}
    assert list(page.payouts.values()) == [{"id": 1}]


def test_a_corrected_request_runs(load):
    app = load("recipes.md").app
    assert post(app, "/orders").status_code == 422
    assert post(app, "/orders", item="tea").status_code == 201


def test_the_custom_store_replays(load):
    app = Flask(__name__)
    Idempotency(app, store=load("recipes.md").DictStore())
    answers = iter(["first", "second"])
    app.post("/")(idempotent(lambda: next(answers)))
    assert [post(app, "/").text for _ in range(2)] == ["first", "first"]


class TestTheCustomStore(StoreContract):
    @pytest.fixture
    def store(self, load):
        return load("recipes.md").DictStore()


def test_the_job_settles_a_payment_that_went_through(load):
    page = load("settling.md")
    with freeze_time(timedelta(minutes=-11)), crash(page.app, "inside", step="charge"):
        post(page.app, "/payments")
    page.idem.resume(now=True)
    assert page.receipts == []
    page.app.test_cli_runner().invoke(args=["reconcile"])
    page.idem.resume()
    assert page.receipts == ["ch_1"]
    assert post(page.app, "/payments").json == {"charge": "ch_1"}
