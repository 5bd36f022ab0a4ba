"""The two recipes that wait in Celery. The tests deliver the messages, so they can lose or repeat them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from flask_login import LoginManager, UserMixin

from flask_idem import IdempotencyError
from flask_idem.testing import crash, race

HOUR, DAY = 3600, 24 * 3600


class User(UserMixin):
    def __init__(self, id):
        self.id = int(id)


class Provider:
    """It honours idempotency keys, and never changes a final state."""

    def __init__(self, refusal):
        self.refusal, self.ids, self.states, self.confirmed = refusal, {}, {}, set()
        self.on_confirm = self.on_cancel = lambda: None

    def create(self, cents, confirm, idempotency_key):
        payment = self.ids.setdefault(idempotency_key, f"pay_{len(self.ids) + 1}")
        self.states.setdefault(payment, "open")
        return payment

    def confirm(self, payment, card, idempotency_key):
        self.confirmed.add(idempotency_key)
        self.on_confirm()
        return {"visit": "the bank"}

    def cancel(self, payment):
        self.on_cancel()
        if self.states[payment] != "open":
            raise self.refusal
        self.states[payment] = "canceled"

    def state_of(self, payment):
        return self.states[payment]

    def is_genuine(self, body, headers):
        return headers.get("Signature") == "genuine"


@pytest.fixture
def page(load):
    page = load("recipes.md")
    page.app.secret_key = "secret"
    LoginManager(page.app).request_loader(lambda request: (id := request.headers.get("User")) and User(id))
    page.provider, page.queue = Provider(page.CannotCancel), []
    page.reports.build.side_effect = lambda user_id: f"rows of {user_id}"
    for task in (page.give_up, page.build_export):
        task.delay = lambda argument, task=task: page.queue.append((task, argument))
    with page.app.app_context():
        page.db.create_all()
    return page


def post(page, path, user=1, **body):
    return page.app.test_client().post(path, json=body, headers={"Idempotency-Key": "key-1", "User": user})


def column(page, attribute):
    with page.app.app_context():
        return page.db.session.scalars(page.db.select(attribute)).all()


def age(page, model, seconds):
    with page.app.app_context():
        page.db.session.execute(page.db.update(model).values(created=model.created - seconds))
        page.db.session.commit()


def beat(page):
    for entry in page.celery.conf.beat_schedule.values():
        page.celery.tasks[entry["task"]]()


def work(page):
    while page.queue:
        task, argument = page.queue.pop(0)
        task(argument)


def elsewhere(function, *args):
    """As another worker would run it, outside this one's request or task."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def top_up(page):
    return post(page, "/top-ups", cents=500, card="card_1")


def notify(page, state="succeeded", event=None, signature="genuine"):
    body = {"id": event or uuid4().hex, "payment": "pay_1", "state": state}
    return page.app.test_client().post("/webhooks/payments", json=body, headers={"Signature": signature}).status_code


def succeed(page):
    page.provider.states["pay_1"] = "succeeded"
    assert notify(page) == 204


def books(page):
    return column(page, page.Payment.state), column(page, page.Credit.cents)


def test_duplicate_requests_and_events_give_one_credit(page):
    race(page.app, lambda: top_up(page), times=4)
    assert top_up(page).json == {"id": "pay_1", "next": {"visit": "the bank"}}
    assert notify(page, event="e1", signature="forged") == 401
    assert (notify(page, "processing"), books(page)) == (204, (["waiting"], []))
    assert [notify(page, event=event) for event in ("e1", "e1", "e2")] == [204, 200, 204]
    assert (notify(page, "processing"), books(page)) == (204, (["succeeded"], [500]))


@pytest.mark.parametrize("body", [{}, {"cents": -500, "card": "card_1"}, {"cents": "500", "card": "card_1"}])
def test_a_bad_top_up_can_be_corrected(page, body):
    assert (post(page, "/top-ups", **body).status_code, top_up(page).status_code) == (422, 202)


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("step", ["create_payment", "save_payment", "confirm_payment"])
def test_a_killed_top_up_is_made_once(page, step, when):
    with crash(page.app, when, step=step):
        top_up(page)
    assert top_up(page).status_code == 202
    succeed(page)
    assert (len(page.provider.ids), len(page.provider.confirmed), books(page)) == (1, 1, (["succeeded"], [500]))


def test_the_webhook_may_come_before_a_request_that_never_finishes(page):
    page.provider.on_confirm = lambda: elsewhere(succeed, page)
    with crash(page.app, "inside", step="confirm_payment"):
        top_up(page)
    assert books(page) == (["succeeded"], [500])


def test_a_killed_webhook_is_delivered_again(page):
    top_up(page)
    with crash(page.app):
        notify(page, event="e1")
    assert (notify(page, event="e1"), books(page)) == (204, (["succeeded"], [500]))


def test_it_gives_up_after_a_day_despite_a_lost_message(page):
    top_up(page)
    age(page, page.Payment, DAY - HOUR)
    beat(page)
    assert page.queue == []
    age(page, page.Payment, 2 * HOUR)
    beat(page)
    page.queue.clear()
    beat(page)
    beat(page)
    work(page)
    assert (page.provider.states, books(page)) == ({"pay_1": "canceled"}, (["canceled"], []))
    beat(page)
    assert page.queue == []


@pytest.mark.parametrize(("found", "expected"), [("succeeded", [500]), ("canceled", []), ("processing", [])])
def test_the_give_up_takes_the_providers_word(page, found, expected):
    """After a lost webhook, after a give-up that was killed half-way, and while the money moves."""
    top_up(page)
    page.provider.states["pay_1"] = found
    page.give_up("pay_1")
    assert books(page) == (["waiting" if found == "processing" else found], expected)


def test_the_webhook_may_overtake_the_give_up(page):
    top_up(page)
    page.provider.on_cancel = lambda: elsewhere(succeed, page)
    page.give_up("pay_1")
    assert books(page) == (["succeeded"], [500])


def test_webhooks_and_give_ups_at_once_give_one_credit(page):
    top_up(page)
    page.provider.states["pay_1"] = "succeeded"
    start = threading.Barrier(4)

    def together(call):
        start.wait(30)
        return call()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(together, [lambda: notify(page), lambda: page.give_up("pay_1")] * 2))
    assert books(page) == (["succeeded"], [500])


def poll(page, started, user=1):
    return page.app.test_client().get(started.location, headers={"User": user} if user else {})


DONE = {"state": "done", "csv": "rows of 1"}


def test_duplicate_requests_and_messages_build_one_export(page):
    race(page.app, lambda: post(page, "/exports"), times=4)
    started = post(page, "/exports")
    assert (started.status_code, poll(page, started).json["state"], len(page.queue)) == (202, "waiting", 1)
    beat(page)
    work(page)
    assert (poll(page, post(page, "/exports")).json, page.reports.build.call_count) == (DONE, 1)


def test_a_message_that_comes_during_the_build_waits(page):
    def build(user_id):
        with pytest.raises(IdempotencyError) as refusal:
            elsewhere(page.build_export, started.json["id"])
        return refusal.value.reason

    started = post(page, "/exports")
    page.reports.build.side_effect = build
    work(page)
    assert poll(page, started).json["csv"] == "in_progress"


def test_only_its_owner_sees_an_export(page):
    first, second = post(page, "/exports"), post(page, "/exports", user=2)
    work(page)
    assert [poll(page, first, user).status_code for user in (1, 2, None)] == [200, 404, 401]
    assert poll(page, second, user=2).json["csv"] == "rows of 2"


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("step", ["save_export", "queue_export"])
def test_a_killed_request_makes_one_export(page, step, when):
    with crash(page.app, when, step=step):
        post(page, "/exports")
    started = post(page, "/exports")
    beat(page)
    work(page)
    assert (poll(page, started).json, column(page, page.Export.state)) == (DONE, ["done"])


def test_the_sweep_makes_up_for_a_broker_that_was_down(page, monkeypatch):
    def refuse(export_id):
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(page.build_export, "delay", refuse)
        started = post(page, "/exports")
    assert (started.status_code, page.queue) == (202, [])
    beat(page)
    work(page)
    assert poll(page, started).json == DONE


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_killed_build_is_finished(page, when):
    started = post(page, "/exports")
    page.queue *= 2
    with crash(page.app, when):
        work(page)
    work(page)
    assert (poll(page, started).json, page.reports.build.call_count) == (DONE, 1)


def test_a_failing_build_is_tried_for_an_hour(page):
    started = post(page, "/exports")
    page.reports.build.side_effect = TimeoutError
    for _ in range(2):
        with pytest.raises(TimeoutError):
            work(page)
        beat(page)
    age(page, page.Export, 2 * HOUR)
    beat(page)
    work(page)
    assert (poll(page, started).json["state"], page.reports.build.call_count) == ("failed", 2)


def test_a_late_build_leaves_a_failed_export_failed(page):
    started = post(page, "/exports")
    age(page, page.Export, 2 * HOUR)
    page.reports.build.side_effect = lambda user_id: elsewhere(beat, page) or "rows"
    work(page)
    assert poll(page, started).json == {"state": "failed", "csv": None}
