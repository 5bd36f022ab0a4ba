"""The example shop."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import requests
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from example_app import create_app, database, demo, provider, provider_client
from example_app.extension import idem
from flask_idem.testing import crash, race, store_down
from tests.contrib.documents import assert_described
from tests.integrations.apps import REPLAYED, refusal
from tests.support.gunicorn import ROOT

from .shop import charged

TEA = {"item": "tea", "quantity": 2}
STEPS = ["write_order", "charge", "record_charge", "send_receipt", "record_email"]


@pytest.fixture(autouse=True)
def default_store(monkeypatch):
    monkeypatch.setattr(database, "OTHER_STORE", None)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setattr(provider, "CHARGE_SECONDS", 0)
    return create_app(tmp_path)


def headers_for(account, key):
    return {"Authorization": f"Bearer {account}-token", **({"Idempotency-Key": key} if key else {})}


def call(shop, method="POST", path="/orders", account="alice", key="k1", json=TEA):
    return shop.test_client().open(path, method=method, headers=headers_for(account, key), json=json)


def stats(shop):
    return call(shop, "GET", "/admin/stats", "admin").json


@contextmanager
def losing_answers(lost_path):
    """The provider does the work, and its answer never comes."""
    post = provider_client.post

    def post_and_lose(path, *details):
        answer = post(path, *details)
        if path == lost_path:
            raise provider_client.ProviderError(f"{path} did not answer.")
        return answer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provider_client, "post", post_and_lose)
        yield


def test_a_retry_gets_the_first_order(shop):
    first, again = call(shop), call(shop)
    assert (again.status_code, again.json, again.headers[REPLAYED]) == (201, first.json, "true")
    assert call(shop, "GET", again.location).json == first.json
    assert call(shop, "GET", key=None).json == [first.json]


def test_each_account_has_its_own_keys_and_orders(shop):
    assert [call(shop, account=name).json["account"] for name in ("alice", "bob")] == ["alice", "bob"]
    assert call(shop, account="nobody").status_code == 401
    assert call(shop, "GET", "/orders/1", "bob").status_code == 404


@pytest.mark.parametrize("mistake", [[], {"item": "gin"}, {"item": ["tea"]}, {**TEA, "quantity": True}])
def test_a_bad_order_can_be_corrected_under_its_key(shop, mistake):
    assert call(shop, json=mistake).status_code == 400
    assert call(shop).status_code == 201


def test_keys_outlive_a_restart(shop, tmp_path):
    call(shop)
    assert call(create_app(tmp_path)).headers[REPLAYED] == "true"


@pytest.mark.parametrize(
    ("method", "path", "status", "column"),
    [("POST", "/admin/orders/1/refunds", 201, "refunds"), ("DELETE", "/admin/orders/1", 204, "cancelled")],
)
def test_the_admin_acts_once(shop, method, path, status, column):
    call(shop)
    send = partial(call, shop, method, path)
    assert refusal(send("admin", None)) == (400, "key_missing")
    assert [send(account).status_code for account in ("admin", "admin", "alice")] == [status, status, 403]
    assert [order[column] for order in call(shop, "GET").json] == [1]


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("step", ["fill_cart", *STEPS])
def test_a_purchase_that_was_cut_off_does_nothing_twice(shop, tmp_path, step, when):
    with crash(shop, when, step):
        call(shop)
    retry = call(shop)
    assert (retry.status_code, retry.json["emailed"]) == (201, (when, step) != ("inside", "send_receipt"))
    assert [(order["id"], order["charge"]) for order in call(shop, "GET").json] == [(1, "ch_1")]
    assert provider.create_app(tmp_path).test_client().get("/totals").json == {"charges": 1, "emails": 1}


def test_a_purchase_is_pending_while_the_provider_fails(shop):
    with losing_answers("/charges"):
        assert refusal(call(shop)) == (409, "in_progress")
    assert call(shop).json["charge"] == "ch_1"
    assert charged(shop) == [600]


def test_a_failed_email_does_not_hold_up_a_purchase(shop):
    with losing_answers("/emails"):
        answer = call(shop)
    assert (answer.status_code, answer.json["emailed"]) == (201, 0)


def test_the_counters_count(shop):
    assert stats(shop) == {"orders": 0, "duplicates": 0, "cache_failures": 0}
    race(shop, partial(call, shop), 4)
    assert stats(shop) == {"orders": 1, "duplicates": 3, "cache_failures": 0}
    with store_down(shop):
        assert refusal(call(shop, key="k2")) == (503, "store_unavailable")
    assert stats(shop)["cache_failures"] >= 1  # Taking the claim back may have failed too.


def filled_cart(shop):
    """A visitor, and the address of a cart that costs 950 cents."""
    visitor = shop.test_client()
    cart = visitor.get("/").location
    for number, item in enumerate(["tea", "tea", "cocoa"]):
        add(visitor, cart, item, 1, f"add-{number}")
    return visitor, cart


def add(visitor, cart, item, quantity, key):
    return visitor.post(f"{cart}/items", data={"item": item, "quantity": quantity, "idempotency_key": key})


def order(visitor, cart, key="k1", cents=950, card="accepted"):
    return visitor.post(f"{cart}/order", data={"cents": cents, "card": card, "idempotency_key": key})


@pytest.mark.parametrize("finisher", ["retry", "resumer"])
@pytest.mark.parametrize("step", STEPS)
def test_a_cart_that_was_cut_off_is_charged_once(shop, step, finisher):
    visitor, cart = filled_cart(shop)
    with crash(shop, "inside", step):
        order(visitor, cart)
    if finisher == "retry":
        assert order(visitor, cart).location == "/receipts/1"
    else:
        with shop.app_context():
            idem.resume(now=True)
    receipt = visitor.get("/receipts/1").text
    assert ("You have paid" in receipt, "We have emailed" in receipt) == (True, step != "send_receipt")
    assert order(visitor, cart, "another-tab").location == "/receipts/1"
    assert charged(shop) == [950]


def test_a_pending_cart_leads_to_a_receipt_that_the_resumer_completes(shop):
    visitor, cart = filled_cart(shop)
    with losing_answers("/charges"):
        assert order(visitor, cart).location == "/receipts/1"
    assert "Your payment is not confirmed yet" in visitor.get("/receipts/1").text
    with shop.app_context():
        idem.resume(now=True)
    assert "You have paid" in visitor.get("/receipts/1").text
    assert charged(shop) == [950]


@pytest.mark.parametrize("mishap", ["failure", "kill"])
def test_an_order_whose_mail_goes_wrong_needs_no_person(shop, mishap):
    visitor, cart = filled_cart(shop)
    with losing_answers("/emails") if mishap == "failure" else crash(shop, "inside", "send_receipt"):
        order(visitor, cart)
    with shop.app_context():
        idem.resume(now=True)
        assert [key.state for key in idem.keys(notes={"order": "Order 1"})] == ["done"]
    assert "You have paid" in visitor.get("/receipts/1").text


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("step", ["charge", "record_decline"])
def test_a_decline_that_was_cut_off_gives_the_cart_back(shop, step, when):
    visitor, cart = filled_cart(shop)
    with crash(shop, when, step):
        order(visitor, cart, card="declined")
    visitor.get("/")  # While the payment is pending, this begins another cart.
    with shop.app_context():
        assert [key.state for key in idem.resume(now=True)] == ["done"]
    assert f'href="{cart}"' in visitor.get("/receipts/1").text
    assert order(visitor, cart, "k2").location == "/receipts/2"
    assert order(visitor, cart, card="declined").location == "/receipts/1"
    assert "Your card was declined" in visitor.get("/receipts/1").text
    assert charged(shop) == [950]


@pytest.mark.parametrize(("quantity", "status"), [(-5, 303), (0, 400), ("x", 400), (100, 400), (-(10**30), 400)])
def test_no_quantity_makes_a_discount(shop, quantity, status):
    visitor, cart = filled_cart(shop)
    assert {add(visitor, cart, "coffee", quantity, key).status_code for key in ("k1", "k2")} == {status}
    assert order(visitor, cart).location == "/receipts/1"


def test_the_console_is_linked_and_finds_a_pending_order_for_the_admin_alone(shop):
    visitor, cart = filled_cart(shop)
    assert 'href="/admin/idem/"' in visitor.get(order(visitor, cart, card="slow").location).text
    search = partial(visitor.get, "/admin/idem/search?q=Order+1")
    assert [search(auth=login).status_code for login in (None, ("admin", ""), ("admin", "bob-token"))] == [401] * 3
    assert "answered with 504" in search(auth=("admin", "admin-token")).text


def test_tabs_that_order_one_cart_at_once_make_one_order(shop):
    visitor, cart = filled_cart(shop)

    def order_in_a_tab(number):
        tab = shop.test_client()
        tab.set_cookie("session", visitor.get_cookie("session").value)
        return order(tab, cart, f"tab-{number}").location

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(order_in_a_tab, range(4))) == {"/receipts/1"}
    assert charged(shop) == [950]


@pytest.mark.parametrize(("cents", "status"), [(1, 303), (0, 400), ("x", 400), (10**30, 400)])
def test_the_form_does_not_set_the_price(shop, cents, status):
    visitor, cart = filled_cart(shop)
    assert order(visitor, cart, cents=cents).status_code == status
    assert stats(shop)["orders"] == 0


def test_a_cart_and_its_receipt_are_only_for_their_visitor(shop):
    visitor, cart = filled_cart(shop)
    other = shop.test_client()
    assert order(other, cart).status_code == 403
    other.get("/")
    answers = [other.get(cart), add(other, cart, "tea", 1, "k1")]
    answers += [order(other, cart), other.get(order(visitor, cart).location), other.get("/nowhere")]
    assert [(answer.status_code, 'href="/"' in answer.text) for answer in answers] == [(404, True)] * 5
    assert charged(shop) == [950]


def test_the_document_describes_the_answers_under_faults(shop):
    document = shop.test_client().get("/openapi.json").json
    answers = race(shop, partial(call, shop), 2)
    with losing_answers("/charges"):
        answers.append(call(shop, key="k2"))
    with store_down(shop):
        answers.append(call(shop, key="k3"))
    assert sorted(answer.status_code for answer in answers) == [201, 409, 409, 503]
    for answer in answers:
        assert_described(document, "/orders", "post", answer.status_code, answer.headers, answer.json)


@pytest.fixture(scope="module")
def url():
    """The shop as ``make run`` serves it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.delenv("SHOP_STORE", raising=False)
        with demo.environment() as env, demo.serving(env) as port:
            yield f"http://127.0.0.1:{port}"


def test_the_running_shop_answers_as_its_document_says(url):
    document = requests.get(f"{url}/openapi.json", timeout=60).json()
    validate(document)

    def check(status, method, path, account="alice", key="k1", json=None, order_id=None):
        address = url + path.format(order_id=order_id)
        answer = requests.request(method, address, headers=headers_for(account, key), json=json, timeout=60)
        body = answer.json() if "json" in answer.headers["Content-Type"] else None
        assert answer.status_code == status
        assert_described(document, path, method, status, answer.headers, body)
        return body

    order_id = check(201, "post", "/orders", json=TEA)["id"]
    check(201, "post", "/orders", json=TEA)
    check(422, "post", "/orders", json={"item": "cocoa"})
    check(400, "post", "/orders", key=None, json=TEA)
    check(400, "post", "/orders", key="two words", json=TEA)
    check(400, "post", "/orders", key="k2", json={"item": "gin"})
    check(402, "post", "/orders", key="k3", json={**TEA, "card": "declined"})
    check(400, "post", "/orders", key="k4", json={**TEA, "card": ["slow"]})
    check(401, "post", "/orders", "nobody", json=TEA)
    check(200, "get", "/orders")
    check(200, "get", "/orders/{order_id}", order_id=order_id)
    check(200, "get", "/admin/stats", "admin")
    for _ in range(2):
        check(201, "post", "/admin/orders/{order_id}/refunds", "admin", order_id=order_id)
    for status, key in [(204, "k1"), (204, "k1"), (404, "k2")]:
        check(status, "delete", "/admin/orders/{order_id}", "admin", key, order_id=order_id)


def test_the_metrics_add_up_over_the_workers(url):
    def claims(_=None):
        families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
        return sum(s.value for family in families for s in family.samples if s.name == "flask_idem_claims_total")

    def order(number):
        return requests.post(f"{url}/orders", headers=headers_for("bob", f"k{number}"), json=TEA, timeout=60).ok

    before = claims()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(order, range(8)))
        assert set(pool.map(claims, range(8))) == {before + 16}  # Each order's request and workflow.


@pytest.mark.parametrize("kind", [None, "redis", "memcached"])
def test_the_demo_passes(new_store_url, kind):
    env = {**os.environ, "SHOP_STORE": new_store_url(kind) if kind else ""}
    command = [sys.executable, "-m", "example_app.demo"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    count = 4 if kind == "memcached" else 5
    assert result.stdout.endswith(f"{dict.fromkeys(['orders', 'charges', 'emails'], count)}\n")
