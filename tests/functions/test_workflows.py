"""``@idem.workflow``, and what resumes and settles one."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet
from flask import Flask, request
from freezegun import freeze_time
from pydantic import BaseModel, SecretStr

from flask_idem import (
    ConfigurationError,
    Idempotency,
    IdempotencyError,
    KeyStateError,
    ResultError,
    WorkflowPending,
    current_claim,
    idempotent,
    signals,
    step,
)
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.servers import RedisServer

KEY = {"Idempotency-Key": "8e03978e-40d5-43e8-bc93-6894a57f9324", "Authorization": "Bearer ann"}
STEPS = ["order", "charge", "mail"]


@dataclass
class Payment:
    id: str
    amount: Decimal


class Item(BaseModel):
    name: str


class Shop:
    """A checkout of three steps. A step in ``failing`` raises before its effect."""

    def __init__(self, store="memory://", repeatable=True, workflow=None, **options):
        self.app = Flask("shop")
        self.idem = Idempotency(self.app, store=store, **options)
        self.effects, self.failing, self.derived = [], set(), {}
        self.ids = []
        signals.key_claimed.connect(self._note_id, self.app)

        def do(name):
            if name in self.failing:
                raise ConnectionError(name)
            key = current_claim.derive_key()
            if key not in self.derived:  # As a provider that takes an idempotency key does.
                self.derived[key] = name
                self.effects.append(name)

        @step(name="order", repeatable=True)
        def order(account):
            do("order")

        @step(name="charge", repeatable=repeatable)
        def charge(amount) -> Payment:
            do("charge")
            return Payment("ch_1", amount)

        @step(name="mail", repeatable=True)
        def mail(account):
            do("mail")

        @self.idem.workflow("checkout", **(workflow or {}))
        def checkout(account: str, amount: Decimal = Decimal("1.50")) -> Payment:
            order(account)
            payment = charge(amount)
            mail(account)
            return payment

        @self.app.post("/orders")
        @idempotent(resumable=True)
        def create():
            return {"payment": checkout("ann", Decimal(request.json["amount"])).id}, 201

        self.checkout = checkout

    def _note_id(self, app, event):
        if event.method == "CALL" and event.attempt == 1:
            self.ids.append(event.id)

    def post(self, key=KEY):
        return self.app.test_client().post("/orders", json={"amount": "9.90"}, headers=key)

    def crash(self, when="inside", at="charge"):
        with crash(self.app, when, step=at):
            self.checkout("ann")

    def cli(self, *words, **options):
        return self.app.test_cli_runner().invoke(args=["idem", *words], **options)


def test_a_resumer_finishes_a_request_and_its_late_retry_gets_the_result(store_url):
    shop = Shop(store_url)
    with crash(shop.app, "inside", step="charge"):
        shop.post()
    assert shop.effects == ["order", "charge"]

    can_list = not store_url.startswith("memcached")
    [key] = shop.idem.resume(now=True) if can_list else shop.idem.resume(shop.ids[0])
    assert (key.state, key.attempt, key.path) == ("done", 2, "checkout")
    assert shop.effects == STEPS
    if can_list:
        assert list(shop.idem.keys("unknown")) == []
        assert shop.idem.resume(now=True) == []

    retry = shop.post()
    assert (retry.status_code, retry.json) == (201, {"payment": "ch_1"})
    assert shop.effects == STEPS
    assert len(shop.ids) == 1


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("at", STEPS)
def test_a_workflow_is_finished_after_a_crash_at_any_step(when, at):
    shop = Shop()
    shop.crash(when, at)
    assert [key.state for key in shop.idem.resume(now=True)] == ["done"]
    assert shop.checkout("ann") == Payment("ch_1", Decimal("1.50"))
    assert shop.effects == STEPS


def test_a_retry_that_comes_first_leaves_the_resumer_nothing():
    shop = Shop()
    shop.failing.add("mail")
    assert shop.post().status_code == 409
    shop.failing.clear()
    assert shop.post().status_code == 201
    assert shop.idem.resume(now=True) == []
    assert shop.effects == STEPS


def test_two_requests_with_the_same_arguments_are_two_runs():
    shop = Shop()
    shop.post()
    shop.post({**KEY, "Idempotency-Key": "1e03978e-40d5-43e8-bc93-6894a57f9324"})
    assert shop.effects == STEPS * 2


def test_a_key_of_its_own_makes_two_requests_one_run():
    shop = Shop(workflow={"key": lambda account, amount: account})
    shop.post()
    assert shop.post({**KEY, "Idempotency-Key": "1e03978e-40d5-43e8-bc93-6894a57f9324"}).status_code == 201
    assert shop.effects == STEPS


def test_racing_resumers_make_one_attempt(shared_store_url, patient_stores):
    shop = Shop(shared_store_url)
    shop.crash()
    with ThreadPoolExecutor(6) as pool:
        attempts = [key for keys in pool.map(shop.idem.resume, [shop.ids[0]] * 6) for key in keys]
    assert [(key.state, key.attempt) for key in attempts] == [("done", 2)]
    assert shop.effects == STEPS


def test_the_pause_doubles_and_then_the_workflow_waits_for_a_person(caplog):
    stuck, resumed = [], []
    with (
        freeze_time() as clock,
        signals.workflow_stuck.connected_to(lambda app, event: stuck.append(event.reason)),
        signals.workflow_resumed.connected_to(lambda app, event: resumed.append((event.attempt, event.outcome))),
    ):
        shop = Shop(workflow={"max_attempts": 2})
        shop.failing.add("mail")
        with pytest.raises(WorkflowPending):
            shop.checkout("ann")
        for pause in 10, 20:
            clock.tick(pause - 1)
            assert shop.idem.resume() == []
            clock.tick(2)
            [key] = shop.idem.resume()
        assert (key.is_stuck, key.failure, key.attempt) == (True, "ConnectionError", 3)

        clock.tick(timedelta(hours=2))
        assert shop.idem.resume(now=True) == []
        result = shop.cli("resume")
        assert (result.exit_code, key.id in result.output) == (1, True)
        assert stuck == ["max_attempts"]
        assert len([each for each in caplog.messages if "waits for a person" in each]) == 1

        shop.failing.clear()
        shop.idem.release(key.id)
        assert [key.state for key in shop.idem.resume()] == ["done"]
    assert resumed == [(2, "failed"), (3, "failed"), (4, "finished")]
    assert shop.effects == STEPS


def test_one_failing_workflow_does_not_stop_the_others():
    app, calls = Flask("shop"), []
    idem = Idempotency(app, store="memory://")

    @idem.workflow("job")
    @step(repeatable=True)
    def job(number: int) -> None:
        calls.append(number)
        if number == 1 or calls.count(number) == 1:
            raise ConnectionError

    for number in range(3):
        with pytest.raises(WorkflowPending):
            job(number)
    assert [key.state for key in idem.resume(now=True)] == ["done", "unknown", "done"]


@pytest.mark.parametrize("encrypted", [False, True])
def test_settling_the_step_that_was_cut_off_lets_the_rest_run(encrypted):
    shop = Shop(repeatable=False, **({"encryption_keys": [Fernet.generate_key()]} if encrypted else {}))
    with crash(shop.app, "inside", step="charge"):
        shop.post()
    assert shop.idem.resume(now=True) == []
    key = shop.idem.key(shop.ids[0])
    assert key.is_stuck
    assert key.arguments == {"account": "ann", "amount": Decimal("9.90")}
    assert [(each.name, each.state) for each in key.steps] == [("order", "finished"), ("charge", "cut_off")]
    assert shop.derived[key.steps[1].derived_key] == "charge"

    with pytest.raises(KeyStateError, match="charge"):
        shop.idem.settle(key, None, step="mail")
    with pytest.raises(ResultError):
        shop.idem.settle(key, "no payment", step="charge")
    shop.idem.settle(key, Payment("ch_found", Decimal("9.90")), step="charge")
    assert shop.idem.key(key.id).steps[1].result == Payment("ch_found", Decimal("9.90"))

    assert [key.state for key in shop.idem.resume()] == ["done"]
    assert shop.post().json == {"payment": "ch_found"}
    assert shop.effects == STEPS


def test_the_commands_settle_a_step_and_resume():
    shop = Shop(repeatable=False)
    shop.crash()
    [id] = shop.ids
    assert json.loads(shop.cli("show", id, "--json").output)["arguments"] == {"account": "ann", "amount": "1.50"}
    settled = shop.cli("settle", id, "--step", "charge", "--body", "-", input='{"id": "ch_2", "amount": "1.50"}')
    assert settled.exit_code == 0, settled.output
    resumed = shop.cli("resume")
    assert (resumed.exit_code, resumed.output) == (0, f"checkout {id}: attempt 2 finished\n")
    assert shop.checkout("ann").id == "ch_2"


def test_a_step_of_a_view_can_be_settled_too():
    app = Flask("shop")
    idem = Idempotency(app, store="memory://")

    @step
    def pick() -> Item:
        return Item(name="tea")

    @app.post("/")
    @idempotent(resumable=True)
    def view():
        return pick().name

    with crash(app, "inside", step="pick"):
        app.test_client().post("/", headers=KEY)
    [key] = idem.keys("unknown")
    with pytest.raises(KeyStateError, match="Only a workflow"):
        idem.resume(key)
    idem.settle(key, {"name": "coffee"}, step="pick")
    assert app.test_client().post("/", headers=KEY).text == "coffee"


def test_on_memcached_the_command_asks_for_an_id(new_store_url):
    shop = Shop(new_store_url("memcached"))
    shop.crash()
    refused = shop.cli("resume")
    assert (refused.exit_code, "flask idem resume ID" in refused.output) == (1, True)
    assert shop.cli("resume", shop.ids[0]).exit_code == 0
    assert shop.effects == STEPS


def test_arguments_are_encrypted_if_responses_are():
    store = MemoryStore()
    shop = Shop(store, encryption_keys=[Fernet.generate_key()])
    with crash(shop.app, "before", step="order"):
        shop.checkout("a-secret-account")
    assert [name for name, entry in store.scan("") if b"a-secret-account" in entry.value] == []
    assert [key.state for key in shop.idem.resume(now=True)] == ["done"]


def test_an_argument_that_cannot_be_stored_is_refused_before_anything_runs():
    shop = Shop()
    with pytest.raises(ResultError, match="argument account"):
        shop.checkout(7)
    assert (shop.effects, list(shop.idem.keys())) == ([], [])


class Card(BaseModel):
    number: SecretStr


def test_a_secret_argument_is_refused_even_as_plain_data():
    shop = Shop()

    @shop.idem.workflow("pay", key=lambda order, card: order)
    def pay(order: int, card: Card) -> None:
        shop.effects.append("paid")

    with pytest.raises(ResultError, match="secret field"):
        pay(1, {"number": "4242"})
    assert (shop.effects, list(shop.idem.keys())) == ([], [])


def test_an_async_workflow_is_resumed():
    app, effects = Flask("shop"), []
    idem = Idempotency(app, store="memory://")

    @step(repeatable=True)
    async def do(name: str) -> str:
        await asyncio.sleep(0)
        effects.append(name)
        if effects == ["charge", "mail"]:
            raise ConnectionError
        return name

    @idem.workflow("checkout")
    async def checkout(item: Item) -> list[str]:
        return [item.name, await do("charge"), await do("mail")]

    @app.post("/")
    @idempotent(resumable=True)
    async def view():
        return await checkout(Item(name="tea"))

    assert app.test_client().post("/", headers=KEY).status_code == 409
    assert [key.state for key in idem.resume(now=True)] == ["done"]
    assert app.test_client().post("/", headers=KEY).json == ["tea", "charge", "mail"]
    assert effects == ["charge", "mail", "mail"]


def test_a_retry_that_meets_a_resumer_is_told_to_wait():
    app, answers = Flask("shop"), []
    idem = Idempotency(app, store="memory://")

    @idem.workflow("job")
    @step(repeatable=True)
    def job() -> str:
        if current_claim.attempt == 1:
            raise ConnectionError
        with ThreadPoolExecutor() as pool:
            answers.append(pool.submit(app.test_client().post, "/", headers=KEY).result())
        return "finished"

    @app.post("/")
    @idempotent(resumable=True)
    def view():
        return job()

    app.test_client().post("/", headers=KEY)
    idem.resume(now=True)
    assert (answers[0].status_code, answers[0].json["reason"]) == (409, "in_progress")
    assert app.test_client().post("/", headers=KEY).text == "finished"


def test_a_stuck_workflow_refuses_its_caller():
    shop = Shop(repeatable=False)
    shop.crash()
    with pytest.raises(IdempotencyError) as refusal:
        shop.checkout("ann")
    assert refusal.value.reason == "outcome_unknown"


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"max_attempts": "3"}, {"resumable": False}])
def test_options_that_make_no_workflow_are_refused(options):
    with pytest.raises(ConfigurationError, match="max_attempts"):
        Shop(workflow=options)


def test_arguments_without_names_are_refused():
    idem = Idempotency(Flask("shop"), store="memory://")
    with pytest.raises(ConfigurationError, match=r"\*items"):
        idem.workflow("job")(lambda *items: None)


def test_the_watcher_rides_out_an_outage_and_ends_on_sigterm(start_server, tmp_path):
    server = start_server(RedisServer())
    log = tmp_path / "log"
    command = [sys.executable, "-m", "flask", "--app", f"tests.functions.test_workflows:watched_app({server.url!r})"]
    with log.open("w") as output:
        words = ["idem", "resume", "--watch", "--now", "--interval", "0.05"]
        watcher = subprocess.Popen([*command, *words], cwd=ROOT, stdout=output, stderr=output)
    try:
        server.stop()
        wait_until(lambda: "will be tried again" in log.read_text())
        server.start()
        shop = Shop(server.url)
        shop.crash()
        wait_until(lambda: f"checkout {shop.ids[0]}: attempt 2 finished" in log.read_text())
        watcher.terminate()
        assert watcher.wait(60) == 0
    finally:
        watcher.kill()
        watcher.wait()
    assert log.read_text().count("will be tried again") == 1


def watched_app(store):
    return Shop(store).app


@pytest.mark.parametrize("options", [{"mode": "observe"}, {"mode": "off"}, {"required": False}], ids=str)
def test_two_requests_without_a_claim_are_two_runs(options):
    shop = Shop()
    shop.app.post("/loose")(idempotent(**options)(lambda: shop.checkout("ann").id))
    for _ in range(2):
        assert shop.app.test_client().post("/loose", headers=KEY if "mode" in options else {}).text == "ch_1"
    assert shop.effects == STEPS * 2


def test_a_request_cannot_be_settled_while_its_workflow_could_still_run():
    shop = Shop()
    shop.failing.add("charge")
    shop.post()
    [key] = (each for each in shop.idem.keys("unknown") if each.method == "POST")
    assert [each.workflow for each in key.steps] == shop.ids
    with pytest.raises(KeyStateError, match=shop.ids[0]):
        shop.idem.settle(key, "by hand")
    shop.idem.settle(shop.ids[0], Payment("by hand", Decimal(1)))
    assert shop.idem.resume(now=True) == []
    assert (shop.post().json, shop.effects) == ({"payment": "by hand"}, ["order"])


def test_release_does_not_escape_max_attempts():
    idem = Idempotency(app := Flask("shop"), store="memory://")

    @idem.workflow("job", max_attempts=3)
    def job(number: int) -> None:
        if current_claim.attempt > 1:
            current_claim.release()
        raise ConnectionError

    with crash(app, "before"):
        job(1)
    assert [key.attempt for _ in range(5) for key in idem.resume(now=True)] == [2, 3, 4]


@pytest.mark.parametrize("earlier_steps", range(19, 24))
def test_a_requests_workflow_is_found_after_its_step_has_moved_to_a_page(earlier_steps):
    shop = Shop()
    earlier = step(lambda number: None, name="earlier")

    @shop.app.post("/long")
    @idempotent(resumable=True)
    def long():
        for number in range(earlier_steps):
            earlier(number)
        return shop.checkout("ann").id

    shop.failing.add("charge")
    shop.app.test_client().post("/long", headers=KEY)
    [key] = (each for each in shop.idem.keys("unknown") if each.method == "POST")
    with pytest.raises(KeyStateError, match=shop.ids[0]):
        shop.idem.settle(key, "by hand")
    shop.failing.clear()
    shop.idem.resume(now=True)
    assert shop.idem.key(key.id).state == "released"
