"""What format 2 stored must be understood for ever. Each golden store is what its scenario's first half left."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from uuid import UUID

import flask_login
import pytest
from flask import Flask, redirect, request, session
from freezegun import freeze_time

from flask_idem import Idempotency, IdempotencyError, current_claim, from_form, idempotent, step
from flask_idem.stores import MemoryStore
from tests.support.records import unpack
from tests.web.helpers import UUID_KEY, fate, send

from .test_format_1 import CASES, GOLDEN, RECORDS, call

PATH = GOLDEN / "format-2.json"
FERNET_KEY = "A" * 43 + "="


def golden_store(name):
    store = MemoryStore()
    for stored_name, value in json.loads(PATH.read_text())[name].items():
        store.insert(stored_name, bytes.fromhex(value), 60)
    return store


def shop(store, view, **options):
    app = Flask(__name__)
    app.secret_key = "golden" * 6
    app.idem = Idempotency(app, store=store, **options)
    app.add_url_rule("/", "view", idempotent(view), methods=["POST"])
    return app


def never():
    pytest.fail("It ran again.")


@pytest.mark.parametrize("case", CASES)
def test_a_golden_record_has_format_1s_name_and_answers_its_retry(case):
    store = golden_store(case)
    assert store.read(RECORDS[case]["name"]).value[16] == 2
    response = call(store, **CASES[case])
    assert fate(response) == CASES[case].get("expected", "replayed")
    if "expected" not in CASES[case]:
        assert (response.status, response.data) == ("201 Made", b"\x00golden\xff")


def headers(store, first):
    client = shop(store, (lambda: request.headers["X-Mode"]) if first else never).test_client()
    tries = [("a", "one")] if first else [("a", "one"), ("b", "one"), ("a", "rotated")]
    return [fate(send(client, headers={"X-Mode": mode, "X-API-Key": api_key})) for mode, api_key in tries]


def user_token(store, first):
    app = shop(store, lambda: "ran")
    users = {name: type("User", (flask_login.UserMixin,), {"id": name})() for name in ("ann", "bob")}
    flask_login.LoginManager(app).request_loader(lambda request: users.get(request.headers.get("Authorization")))
    tries = [{"Authorization": "ann"}] + ([] if first else [{"X-API-Key": "one"}, {"Authorization": "bob"}])
    return [fate(send(app.test_client(), headers=headers)) for headers in tries]


@dataclass
class Payment:
    id: UUID
    amount: Decimal


def on_the_day_of(store):
    """A step that was cut off is repeated only for 23 hours."""
    created = max(record.created for _, entry in store.scan("") if (record := unpack(entry.value)))
    return freeze_time(datetime.fromtimestamp(created, timezone.utc))


def steps(store, first):
    def pay() -> Payment:
        return Payment(UUID(current_claim.derive_key("pay")), Decimal("10.50")) if first else never()

    # A step's default name includes its module, and this is the one in format-3.json.
    pay.__module__ = "tests.test_format_2"
    pay = step(pay)
    large = step(lambda: "x" * 2100 if first else never(), name="large")
    last = step(lambda: 1 / 0 if first else "done", name="last", repeatable=True)

    def view():
        current_claim.note(first=True) if first else None
        payment = pay()
        is_derived = str(payment.id) == current_claim.derive_key("pay")
        return [str(payment.amount), is_derived, len(large()), last(), current_claim.notes, current_claim.attempt]

    previous = {"previous": {"prefix": "old"}} if first else {}
    return send(shop(store, view, resumable=True, encryption_keys=FERNET_KEY, **previous).test_client()).json


def released(store, first):
    a, b = step(lambda: 1 if first else never(), name="a"), step(lambda: 1 / 0 if first else 2, name="b")
    app = shop(store, lambda: [a(), b()])
    answer = send(app.test_client()).json
    for key in app.idem.keys("unknown"):
        app.idem.release(key.id)
    return answer


def corrected_form(store, first):
    def view():
        if not first:
            never()
        if request.form["password"] == "wrong":
            return f'<input name="idempotency_key" value="{UUID_KEY}">'
        session["basket"] = [1]
        return redirect("/welcome")

    client = shop(store, view, key=from_form()).test_client()
    tries = ({"idempotency_key": UUID_KEY, "password": password} for password in ("wrong", "right"))
    fates = [fate(send(client, key=None, data=data, headers={"User-Agent": "golden"})) for data in tries]
    with client.session_transaction() as kept:
        return fates, dict(kept)


def functions(store, first):
    app, results = shop(store, never), []

    @app.idem.once("ship", key=lambda order, *rest: order)
    def ship(order, lines, carrier="post") -> Payment:
        return Payment(UUID(int=order), Decimal(1)) if first else never()

    @app.idem.once("greet")
    def greet(name, amount):
        return name if first else never()

    for lines in ({"tea": Decimal("1.50")}, {}):
        with suppress(IdempotencyError):
            results.append(ship(7, lines))
    return [*results, greet("é", amount=2.0)]


SCENARIOS = {
    headers: ["replayed", "response_unavailable", "response_unavailable"],
    user_token: ["replayed", "response_unavailable", 200],
    steps: ["10.50", True, 2100, "done", {"first": True}, 2],
    released: [1, 2],
    corrected_form: (["replayed", "replayed"], {}),
    functions: [Payment(UUID(int=7), Decimal(1)), "é"],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_is_new_in_format_2(scenario):
    store = golden_store(scenario.__name__)
    with on_the_day_of(store):
        assert scenario(store, first=False) == SCENARIOS[scenario]
