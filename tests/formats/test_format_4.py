"""What format 4 stores must be understood for ever. Each golden store is what its scenario's first half left."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest
import redis
from flask import Flask, abort
from freezegun import freeze_time
from pydantic import BaseModel
from werkzeug.exceptions import Forbidden

from flask_idem import GUEST, Idempotency, WorkflowPending, current_claim, idempotent, step
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash
from tests.web.helpers import UUID_KEY, fate, send

from .test_format_1 import CASES, GOLDEN, RECORDS, call
from .test_format_2 import never, shop
from .test_format_3 import SCENARIOS as EARLIER_SCENARIOS
from .test_format_3 import stuck_workflow

STORED = json.loads((GOLDEN / "format-4.json").read_text())


@pytest.fixture
def clock():
    with freeze_time(STORED["written at"]) as frozen:
        yield frozen


def golden_store(name):
    store = MemoryStore()
    for stored_name, (value, time_left) in STORED["stores"][name].items():
        store.insert(stored_name, bytes.fromhex(value), time_left)
    return store


@pytest.mark.parametrize("case", CASES)
def test_a_golden_record_is_sealed_has_format_1s_name_and_answers_its_retry(case, clock):
    store = golden_store(case)
    assert store.read(RECORDS[case]["name"]).value[16] == 3
    clock.tick(timedelta(hours=2))  # By then another key seals.
    response = call(store, **CASES[case])
    assert fate(response) == CASES[case].get("expected", "replayed")
    if "expected" not in CASES[case]:
        assert (response.status, response.data) == ("201 Made", b"\x00golden\xff")


def without_a_secret(store, first):
    app = Flask(__name__)
    Idempotency(app, store=store)
    app.add_url_rule("/", "view", idempotent(lambda: "plain" if first else never()), methods=["POST"])
    return send(app.test_client()).text


def guest_of_a_tenant(store, first):
    app = shop(store, lambda: "ran" if first else never(), scope=lambda: ("acme", GUEST))
    return fate(send(app.test_client(), key=UUID_KEY))


class DeclinedError(Exception):
    def __init__(self, code):
        super().__init__(f"Declined: {code}")
        self.code = code


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


@dataclass
class Parcel:
    grams: int
    is_fragile: bool = False


def open_sale(store, first):
    """A resumer finds it by its appointment. It has a saved failure, a page, a call and a step that was cut off."""
    app, seen = shop(store, never), []

    @step(name="pay")
    def pay():
        raise DeclinedError(51) if first else never()

    @app.idem.once("book")
    def book(parcel: Parcel) -> Parcel:
        return parcel if first else never()

    large = step(lambda: "x" * 2100 if first else never(), name="large")
    mail = step(lambda: None if first else never(), name="mail", if_cut_off="skip")

    @app.idem.workflow("sale")
    def sale(change: Patch) -> None:
        try:
            pay()
        except DeclinedError as error:
            seen.append((str(error), error.code))
        seen.extend([len(large()), book(Parcel(250)), mail(), change.model_dump(exclude_unset=True)])
        seen.append(current_claim.derive_key("refund"))

    if first:
        with crash(app, "inside", step="mail"):
            sale(Patch(email=None))
        return None
    return [key.state for key in app.idem.resume(now=True)], seen


def stuck_sale(store, first):
    app = shop(store, never)

    @step(name="ship", repeatable=True)
    def ship():
        raise ConnectionError("The carrier is down.") if first else never()

    @app.idem.workflow("job", max_attempts=1)
    def job(number: int) -> None:
        ship()

    if first:
        with suppress(WorkflowPending):
            job(7)
    resumed = app.idem.resume(now=True)
    [key] = app.idem.keys(None, stuck=True)
    return resumed, key.arguments, sum("The carrier is down." in str(each) for each in key.history)


def aborted_sale(store, first):
    app = shop(store, never)

    @app.idem.workflow("sale")
    def sale(number: int) -> None:
        abort(403, "No funds.") if first else never()

    with pytest.raises(Forbidden) as caught:
        sale(7)
    return caught.value.description


SCENARIOS = {
    **EARLIER_SCENARIOS,
    without_a_secret: "plain",
    guest_of_a_tenant: "replayed",
    open_sale: (
        ["done"],
        [("Declined: 51", 51), 2100, Parcel(250), None, {"email": None}, "f98528d4-0f29-46e9-9258-9d7e3e601c49"],
    ),
    stuck_sale: ([], {"number": 7}, 2),
    aborted_sale: "No funds.",
}
# A workflow that fails before any step is no longer kept.
del SCENARIOS[stuck_workflow]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_format_4_stores(scenario, clock):
    assert scenario(golden_store(scenario.__name__), first=False) == SCENARIOS[scenario]


def test_a_resumer_finds_a_workflow_in_a_golden_redis(new_store_url):
    url = new_store_url("redis")
    with redis.from_url(url) as client:
        for name, (value, milliseconds_left) in STORED["redis"]["strings"].items():
            client.set(name, bytes.fromhex(value), px=milliseconds_left)
        for name, members in STORED["redis"]["sorted sets"].items():
            client.zadd(name, members)
    assert open_sale(url, first=False) == SCENARIOS[open_sale]
