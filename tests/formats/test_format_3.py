"""What format 3 stores must be understood for ever. Each golden store is what its scenario's first half left."""

import json
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import wraps

import pytest
from flask import make_response, session
from pydantic import BaseModel

from flask_idem import current_claim, idempotent, step
from flask_idem.stores import MemoryStore
from tests.web.helpers import UUID_KEY, fate, send

from .test_format_1 import CASES, GOLDEN, RECORDS, call
from .test_format_2 import FERNET_KEY, corrected_form, never, on_the_day_of, shop
from .test_format_2 import SCENARIOS as EARLIER_SCENARIOS


def golden_store(name):
    store = MemoryStore()
    for stored_name, value in json.loads((GOLDEN / "format-3.json").read_text())[name].items():
        store.insert(stored_name, bytes.fromhex(value), 60)
    return store


@pytest.mark.parametrize("case", CASES)
def test_a_golden_record_has_format_1s_name_and_answers_its_retry(case):
    store = golden_store(case)
    assert store.read(RECORDS[case]["name"])
    assert fate(call(store, **CASES[case])) == CASES[case].get("expected", "replayed")


class Item(BaseModel):
    name: str


@dataclass
class Paid:
    key: str


@dataclass
class Declined:
    key: str


def workflow(store, first):
    app = shop(store, lambda: checkout(Item(name="tea")), resumable=True, encryption_keys=FERNET_KEY)

    @step(name="pay")
    def pay(amount) -> Paid | Declined:
        return Declined(current_claim.derive_key()) if first else never()

    @step(name="mail", repeatable=True)
    def mail(name) -> str:
        return 1 / 0 if first else current_claim.derive_key()

    @app.idem.workflow("checkout")
    def checkout(item: Item, amount: Decimal = Decimal("1.50")) -> list[str]:
        return [item.name, type(pay(amount)).__name__, mail(item.name)]

    resumed = [] if first else [resume_by_name(app, key) for key in app.idem.keys("unknown") if key.arguments]
    return resumed, send(app.test_client()).json


def resume_by_name(app, key):
    """Its caller saw it fail, so no resumer would take it unasked."""
    [after] = app.idem.resume(key.id)
    return after.state, key.arguments


def stuck_workflow(store, first):
    app = shop(store, never)

    @app.idem.workflow("job", max_attempts=1)
    def job(number: int) -> None:
        return 1 / 0 if first else never()

    if first:
        with suppress(ZeroDivisionError):
            job(7)
    return app.idem.resume(now=True), [(key.is_stuck, key.arguments) for key in app.idem.keys(None)]


def sign_up(store, first):
    def view():
        session["user_id"] = "ann" if first else never()
        response = make_response("Welcome")
        response.set_cookie("plan", "gold")
        return response

    client = shop(store, view).test_client()
    client.environ_base["HTTP_USER_AGENT"] = "golden"  # The default one has the version of Werkzeug in it.
    without_cookies = send(client, key=UUID_KEY)
    if first:
        return None
    with_cookies = send(client, key=UUID_KEY)
    with client.session_transaction() as kept:
        kept["user_id"] = "bob"
    return fate(without_cookies), client.get_cookie("plan").value, fate(with_cookies), fate(send(client, key=UUID_KEY))


def shared_pointer(store, first):
    app = shop(store, (lambda: "ran") if first else never)
    users = ["ann", "bob"] if first else ["ann", "bob", ""]
    return [fate(send(app.test_client(), environ_base={"REMOTE_USER": user})) for user in users]


def validator(store, first):
    app = shop(store, never, scope=lambda: "ann")
    view = idempotent(lambda: "made")
    app.add_url_rule("/new", "new", wraps(view)(lambda: view() if first else ("Taken", 422)), methods=["POST"])
    tokens = ["good"] if first else ["good", "forged"]
    return [fate(send(app.test_client(), "/new", UUID_KEY, headers={"Authorization": token})) for token in tokens]


SCENARIOS = {
    **EARLIER_SCENARIOS,
    workflow: (
        [("done", {"item": Item(name="tea"), "amount": Decimal("1.50")})],
        ["tea", "Declined", "d3235e04-b947-47f2-8346-23ebf003ddaf"],
    ),
    stuck_workflow: ([], [(True, {"number": 7})]),
    sign_up: ("replayed", "gold", "replayed", "response_unavailable"),
    shared_pointer: ["replayed", "replayed", "response_unavailable"],
    validator: ["replayed", 422],
}
# Format 2 kept a response's changes to the session in a way that is no longer read.
SCENARIOS[corrected_form] = ["replayed", "replayed"], {"basket": [1]}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_format_3_stores(scenario):
    store = golden_store(scenario.__name__)
    with on_the_day_of(store):
        assert scenario(store, first=False) == SCENARIOS[scenario]
