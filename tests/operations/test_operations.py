"""Notes, and looking at, settling and releasing keys."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timezone
from decimal import Decimal
from unittest.mock import ANY

import pytest
from cryptography.fernet import Fernet
from flask import Flask, Response, redirect, send_file
from freezegun import freeze_time

from flask_idem import (
    RUN_AGAIN,
    Idempotency,
    IdempotencyError,
    KeyStateError,
    ResultError,
    StepRecord,
    current_claim,
    idempotent,
    signals,
    step,
)
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash, store_down
from tests.support.processes import wait_until

NO_SUCH_ID = f"idem:{'0' * 64}"


class Shop:
    """Its view books, and then charges. ``mishap`` is called inside the charge."""

    def __init__(self, store="memory://", **options):
        self.app, self.effects, self.ids, self.mishap = Flask(__name__), [], {}, lambda: None
        self.idem = Idempotency(self.app, store=store, **options)
        signals.key_claimed.connect(self._note_id, self.app)

        @step
        def book() -> str:
            self.effects.append("book")
            return "booking"

        @step
        def charge():
            current_claim.note(reference=current_claim.derive_key("charge"))
            self.effects.append("charge")
            self.mishap()

        @self.app.post("/<path:what>")
        @idempotent
        def order(what):
            booking = book()
            charge()
            return {"booking": booking, "attempt": current_claim.attempt}, 201

    def _note_id(self, app, event):
        self.ids[event.key] = event.id

    def post(self, key="k1", path="/orders"):
        return self.app.test_client().post(path, headers={"Idempotency-Key": key})

    def killed(self, key="k1", **details):
        with crash(self.app, "inside", "charge"):
            self.post(key, **details)
        return self.ids[key]

    @contextmanager
    def running(self, key="k1"):
        go_on, charges = threading.Event(), self.effects.count("charge")
        self.mishap = lambda: go_on.wait(60)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.post, key)
            try:
                wait_until(lambda: self.effects.count("charge") > charges)
                yield self.ids[key]
            finally:
                go_on.set()


@pytest.fixture
def shop():
    return Shop()


def test_a_record_says_what_happened_on_every_store(store_url):
    shop, before = Shop(store_url), datetime.now(timezone.utc)
    shop.mishap = lambda: 1 / 0
    assert shop.post().status_code == 500
    key = shop.idem.key(shop.ids["k1"])
    assert (key.key, key.method, key.path, key.state, key.attempt) == ("k1", "POST", "/orders", "unknown", 1)
    assert (key.failure, key.notes) == ("ZeroDivisionError", {"reference": key.derive_key("charge")})
    assert key.steps == (StepRecord("book", "finished", ANY, "booking"), StepRecord("charge", "cut_off", ANY))
    assert before <= key.created <= datetime.now(timezone.utc)
    assert shop.idem.key(NO_SUCH_ID) is None


def test_settle_and_release_on_every_store(store_url):
    shop = Shop(store_url)
    shop.idem.settle(shop.killed("paid"), ({"paid": True}, 201, {"Location": "/orders/1"}))
    retry = shop.post("paid")
    assert (retry.status_code, retry.json, retry.location) == (201, {"paid": True}, "/orders/1")
    assert retry.headers["Idempotent-Replayed"] == "true"

    shop.idem.release(shop.killed("unpaid"))
    assert shop.idem.key(shop.ids["unpaid"]).state == "released"
    assert shop.post("unpaid").json == shop.post("unpaid").json == {"booking": "booking", "attempt": 2}
    assert shop.effects == ["book", "charge", "book", "charge", "charge"]


def test_keys_lists_by_state_on_every_store(store_url):
    shop = Shop(store_url)
    if store_url.startswith("memcached"):
        with pytest.raises(NotImplementedError, match="can't list its keys"):
            shop.idem.keys()
        return
    shop.post("done")
    shop.killed("unknown")
    shop.idem.release(shop.killed("released"))
    with shop.running("running") as id:
        assert {key.state: key.id for key in shop.idem.keys(None)} == shop.ids
        assert [[key.key for key in shop.idem.keys(state)] for state in shop.ids] == [[state] for state in shop.ids]
        assert shop.idem.key(id).steps[-1] == StepRecord("charge", "running", ANY)


def test_a_wrong_state_is_refused_at_once(shop):
    with pytest.raises(ValueError, match="one of running, unknown"):
        shop.idem.keys("stuck")


@pytest.mark.parametrize(
    ("answer", "status", "body"),
    [
        (lambda: "text", 200, b"text"),
        (lambda: ([1], 402), 402, b"[1]\n"),
        (lambda: ("", 204), 204, b""),
        (lambda: (part for part in "ab"), 200, b"ab"),
        (lambda: Response(b"\xff", 503), 503, b"\xff"),
        (lambda: send_file(io.BytesIO(b"file"), "text/plain"), 200, b"file"),
        (lambda: redirect("/"), 302, redirect("/").data),
    ],
)
def test_settle_takes_what_a_view_may_return(shop, answer, status, body):
    id = shop.killed()
    with shop.app.test_request_context():
        shop.idem.settle(id, answer())
    assert (shop.post().status_code, shop.post().data, shop.idem.key(id).status) == (status, body, status)


def test_a_settled_response_is_encrypted_and_sets_no_cookie():
    shop = Shop(store := MemoryStore(), encryption_keys=[Fernet.generate_key()])
    shop.idem.settle(shop.killed(), ("card 4242", {"Set-Cookie": "a=b"}))
    assert (shop.post().text, shop.post().headers.get("Set-Cookie")) == ("card 4242", None)
    assert "card 4242" not in repr(list(store.scan("")))


def test_a_settled_response_goes_to_no_other_request(shop):
    shop.idem.settle(shop.killed(), "settled")
    other = shop.app.test_client().post("/orders", headers={"Idempotency-Key": "k1"}, data="more")
    assert other.json["reason"] == "key_reused"


@pytest.mark.parametrize(("response", "error"), [(None, TypeError), (("", {"A": "b" * 20_000}), ValueError)])
def test_a_bad_response_leaves_the_key_unknown(shop, response, error):
    with pytest.raises(error):
        shop.idem.settle(shop.killed(), response)
    assert shop.post().json["reason"] == "outcome_unknown"


def test_a_response_that_the_store_cannot_hold_leaves_the_key_unknown(new_store_url):
    shop = Shop(new_store_url("memcached"))
    with pytest.raises(ValueError, match="larger than the store can hold"):
        shop.idem.settle(shop.killed(), bytes(2**21))
    assert shop.post().json["reason"] == "outcome_unknown"


@pytest.fixture(params=["settle", "release"])
def change(request, shop):
    return shop.idem.release if request.param == "release" else lambda key: shop.idem.settle(key, "settled")


def test_only_an_unknown_key_is_changed(shop, change):
    with shop.running() as id, pytest.raises(KeyStateError, match="still running"):
        change(id)
    for bad, words in [(id, "is done"), (NO_SUCH_ID, "No live key"), ("k1", "An id is"), (None, "An id is")]:
        with pytest.raises(KeyStateError, match=words):
            change(bad)
    assert (shop.post().json["attempt"], shop.effects) == (1, ["book", "charge"])


def test_a_record_is_acted_on_only_as_it_was_seen(shop, change):
    seen = shop.idem.key(shop.killed())
    shop.idem.release(seen)
    shop.killed()
    with pytest.raises(KeyStateError, match="changed meanwhile"):
        change(seen)
    assert shop.post().json["reason"] == "outcome_unknown"


def test_a_done_key_is_released_by_its_record(shop):
    shop.post()
    shop.idem.release(shop.idem.key(shop.ids["k1"]))
    shop.post()
    assert shop.effects == ["book", "charge"] * 2


def test_a_change_between_the_look_and_the_write_wins(shop, change, monkeypatch):
    id, read = shop.killed(), MemoryStore.read

    def read_and_lose_the_race(store, name):
        entry = read(store, name)
        monkeypatch.undo()
        shop.idem.settle(id, "the other job's")
        return entry

    monkeypatch.setattr(MemoryStore, "read", read_and_lose_the_race)
    with pytest.raises(KeyStateError, match="changed meanwhile"):
        change(id)
    assert shop.post().text == "the other job's"


def test_a_stalled_worker_cannot_write_over_a_settlement():
    shop = Shop(lease=3600)
    with freeze_time() as clock:
        shop.mishap = lambda: [clock.tick(3601), shop.idem.settle(shop.ids["k1"], "settled")]
        shop.post()
        assert shop.post().text == "settled"


def test_a_store_that_is_down_changes_nothing(shop, change):
    id = shop.killed()
    with store_down(shop.app), pytest.raises(ConnectionError):
        change(id)
    assert shop.idem.key(id).state == "unknown"


@pytest.mark.parametrize("setting", ["store", "prefix", "namespace"])
@pytest.mark.parametrize("began", ["before the deploy", "after it"])
def test_a_key_is_settled_and_released_under_previous(setting, began):
    before = {"store": MemoryStore(), "prefix": "old", "namespace": "old"}
    after = {**before, setting: MemoryStore() if setting == "store" else "new"}
    old, both = Shop(**before), Shop(**after, previous={setting: before[setting]})
    first = old if began == "before the deploy" else both
    both.idem.settle(first.killed("paid"), "settled")
    both.idem.release(first.killed("unpaid"))
    assert list(both.idem.keys("unknown")) == []
    assert (both.post("paid").text, both.post("unpaid").json["attempt"]) == ("settled", 2)
    assert old.post("unpaid").status_code == (201 if first is old else 409)


def test_keys_can_be_listed_after_a_move_from_memcached(new_store_url):
    shop = Shop(previous={"store": new_store_url("memcached")})
    id = shop.killed()
    assert [key.id for key in shop.idem.keys("unknown")] == [id]


def test_a_functions_key_is_settled_with_a_result_of_its_type(shop):
    @shop.idem.once("refund", key=lambda order: order)
    def refund(order) -> Decimal: ...

    with crash(shop.app):
        refund(7)
    [key] = shop.idem.keys("unknown")
    assert (key.method, key.path, key.key) == ("CALL", "refund", "7")
    for wrong in (object(), ["1.50"]):
        with pytest.raises(ResultError, match="the function 'refund'"):
            shop.idem.settle(key, wrong)
    shop.idem.settle(key, "1.50")
    assert refund(7) == Decimal("1.50")


def test_a_functions_previous_store_is_known_before_its_first_call():
    old, new = Shop(store := MemoryStore()), Shop()
    with crash(old.app):
        old.idem.once("ship")(lambda order: None)(7)
    ship = new.idem.once("ship", previous={"store": store})(lambda order: "shipped")
    new.idem.release(*new.idem.keys("unknown"))
    assert ship(7) == "shipped"


def test_notes_add_up_and_reach_recover_and_later_attempts(shop):
    seen = []

    @shop.idem.once("ship", recover=lambda order: seen.append(current_claim.notes) or RUN_AGAIN)
    def ship(order):
        current_claim.note(last=current_claim.attempt, **{f"price {current_claim.attempt}": Decimal("1.50")})
        return current_claim.notes

    with crash(shop.app):
        ship(1)
    assert ship(1) == {"last": 2, "price 1": "1.50", "price 2": "1.50"}
    assert seen == [{"last": 1, "price 1": "1.50"}]


@pytest.mark.parametrize(
    ("fact", "error"), [(object(), TypeError), (2**70, TypeError), ("x" * 9000, ValueError)], ids=type
)
def test_a_bad_note_is_refused_and_loses_no_other(shop, fact, error):
    @shop.idem.once("ship")
    def ship(order):
        current_claim.note(good=1)
        with pytest.raises(error, match="note"):
            current_claim.note(bad=fact)

    ship(1)
    assert [key.notes for key in shop.idem.keys("done")] == [{"good": 1}]


def test_a_note_that_cannot_be_saved_raises(shop):
    @shop.idem.once("ship")
    def ship(order):
        with store_down(shop.app), pytest.raises(IdempotencyError) as refusal:
            current_claim.note(label=1)
        return refusal.value.reason

    assert ship(1) == "store_unavailable"
