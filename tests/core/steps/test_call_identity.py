"""What tells one call of a step from another: its arguments, its function and its derived key."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import wraps
from uuid import uuid4

import pydantic
import pytest
import sqlalchemy as sa
from flask import copy_current_request_context
from freezegun import freeze_time
from sqlalchemy import orm

from flask_idem import ConfigurationError, StepError, current_claim, step
from flask_idem.testing import crash
from tests.web.helpers import fail, fate, once_then_fine, send, twice

UNKNOWN = "outcome_unknown"


class Provider(dict):
    """Like a real one, it takes a key that it has seen for a retry."""

    def pay(self, what, key):
        return self.setdefault(key, what)

    @property
    def paid(self):
        return list(self.values())


@pytest.fixture
def provider():
    return Provider()


def test_each_call_in_a_loop_has_its_own_key_on_every_attempt(shop, provider):
    trouble = once_then_fine()

    @step(repeatable=True)
    def charge(item):
        provider.pay(item, current_claim.derive_key())
        if item == "cocoa":
            trouble()

    def charge_all():
        return [charge(item) for item in ("tea", "tea", "cocoa", "tea")]

    app = shop(charge_all)
    assert (twice(app.client), provider.paid) == ([500, 200], ["tea", "tea", "cocoa", "tea"])
    assert [each.derived_key for each in app.idem.key(shop.id).steps] == list(provider)


def test_a_loop_that_tries_a_step_again_keeps_its_key(shop, provider):
    trouble = once_then_fine()
    charge = step(lambda: [provider.pay("tea", current_claim.derive_key()), trouble()], name="charge", repeatable=True)

    def persist():
        with suppress(TimeoutError):
            charge()
        return charge()

    assert (fate(send(shop(persist).client)), provider.paid) == (200, ["tea"])


@pytest.mark.parametrize("doubt", ["a fresh client", "inside another step"])
def test_a_call_that_may_be_a_repeat_gets_no_new_key(shop, provider, doubt):
    trouble = once_then_fine()

    @step(repeatable=True)
    def charge(client):
        provider.pay("tea", current_claim.derive_key())
        trouble()

    def persist():
        with suppress(TimeoutError):
            charge(Row())
        return charge(Row())

    shop.propagate = True
    with pytest.raises(StepError, match=r"the step 'charge'|The step 'charge'"):
        send(shop(persist if doubt == "a fresh client" else step(persist)).client)
    assert len(provider) == (doubt == "a fresh client")


@pytest.mark.parametrize("query", ["models", "columns"])
@pytest.mark.parametrize(("order", "retry"), [(1, 200), (-1, UNKNOWN)])
def test_rows_count_by_their_keys_and_not_by_what_a_step_changed(shop, query, order, retry):
    class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
        pass

    class Person(Base):
        __tablename__ = "people"
        name: orm.Mapped[str] = orm.mapped_column(primary_key=True)
        paid: orm.Mapped[bool] = False

    @step
    def pay(person):
        shop.ran.append(person.name)
        db.get(Person, person.name).paid = True

    def view():
        rows = db.scalars(sa.select(Person)) if query == "models" else db.execute(sa.select(Person.name))
        return [(pay(person), trouble()) for person in rows.all()[:: orders.pop()]]

    orders, trouble = [order, 1], once_then_fine()
    with orm.Session(sa.create_engine("sqlite://")) as db:
        Base.metadata.create_all(db.get_bind())
        db.add_all([Person("ann"), Person("bob")])
        assert twice(shop(view).client) == [500, retry]
    assert shop.ran == (["ann", "bob"] if retry == 200 else ["ann"])


def test_what_a_fingerprint_function_returns_must_be_comparable(shop):
    shop.propagate = True
    with pytest.raises(ConfigurationError, match="can't be compared"):
        send(shop(lambda: step(lambda row: shop.ran.append(1), fingerprint=lambda row: row)(Row())).client)
    assert shop.ran == []


def test_comparing_does_not_use_up_an_iterable(shop):
    class Batch(pydantic.BaseModel):
        names: Iterable[str]

    assert send(shop(lambda: step(lambda batch: list(batch.names))(Batch(names=["ann"]))).client).json == ["ann"]


def test_a_thread_in_a_step_gets_that_calls_key(shop, provider):
    @step
    def charge(item):
        work = copy_current_request_context(lambda: provider.pay(item, current_claim.derive_key()))
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    send(shop(lambda: [charge("tea"), charge("cocoa")]).client)
    assert provider.paid == ["tea", "cocoa"]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("nesting", ["none", "each call", "the loop"])
def test_a_name_serves_one_call_of_a_step(shop, provider, killed, nesting):
    charge = step(lambda item: provider.pay(item, current_claim.derive_key("charge")), name="charge", repeatable=True)
    one = step(lambda item: charge(item), name="outer") if nesting == "each call" else charge

    def charge_all():
        return [one("tea"), one("cocoa")]

    shop.propagate = True
    app = shop(step(charge_all) if nesting == "the loop" else charge_all)
    if killed and nesting != "the loop":
        with crash(app, "after", one):
            send(app.client)
    with pytest.raises(StepError, match=r"step 'charge'.*Leave the name out, or derive the key in the view"):
        send(app.client)


def test_two_steps_may_share_a_name_and_a_call_may_repeat_it(shop):
    charge = step(lambda: [current_claim.derive_key("charge") for _ in "12"], name="charge")
    look_up = step(lambda: current_claim.derive_key("charge"), name="look_up")
    keys = send(shop(lambda: [*charge(), look_up(), current_claim.derive_key("charge")]).client).json
    assert (len(keys), len(set(keys))) == (4, 1)


@pytest.mark.parametrize("when", ["inside", "after"])
def test_a_retry_in_another_order_pays_nobody(shop, caplog, when):
    orders = [["bob", "ann"], ["bob", "ann"], ["ann", "bob"]]
    pay = step(lambda who: shop.ran.append(who), name="pay", repeatable=True)
    app = shop(lambda: [pay(who) for who in orders.pop()])
    with crash(app, when, pay):
        send(app.client)
    assert (twice(app.client), shop.ran) == ([UNKNOWN, UNKNOWN], ["ann"])
    assert "the step 'pay' with other arguments" in caplog.text


class Row:
    pass


class Order(pydantic.BaseModel):
    item: str
    url: pydantic.HttpUrl = pydantic.HttpUrl("https://example.com/")
    card: pydantic.SecretStr = pydantic.SecretStr("4242")


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("first", "second", "options", "retry"),
    [
        (lambda f: f(1, 2), lambda f: f(b=2.0, a=1), {}, 200),
        (lambda f: f(1), lambda f: f(1, None), {}, 200),
        (lambda f: f(Row()), lambda f: f(Row()), {}, 200),
        (lambda f: f(cyclic()), lambda f: f(cyclic()), {}, 200),
        (lambda f: f(Row()), lambda f: f(Provider), {}, UNKNOWN),
        (lambda f: f([Row(), "ann"]), lambda f: f([Row(), "bob"]), {}, UNKNOWN),
        (lambda f: f(Order(item="tea")), lambda f: f(Order(item="tea")), {}, 200),
        (lambda f: f(Order(item="tea")), lambda f: f(Order(item="cocoa")), {}, UNKNOWN),
        (lambda f: f(Order(item="tea")), lambda f: f(Order(item="tea", card="1111")), {}, UNKNOWN),
        (lambda f: f(Order(item="tea")), lambda f: f(Order(item="tea", url="https://example.org")), {}, UNKNOWN),
        (lambda f: f(uuid4()), lambda f: f(uuid4()), {"fingerprint": False}, 200),
        (lambda f: f(1, uuid4()), lambda f: f(1, uuid4()), {"fingerprint": lambda a, b: a}, 200),
        (lambda f: f(1, 0), lambda f: f(2, 0), {"fingerprint": lambda a, b: a}, UNKNOWN),
    ],
)
def test_which_arguments_are_the_same(shop, first, second, options, retry):
    pay = step(lambda a, b=None: shop.ran.append(1), **options)
    calls, trouble = [second, first], once_then_fine()
    app = shop(lambda: [calls.pop()(pay), trouble()])
    assert (twice(app.client), shop.ran) == ([500, retry], [1])


def test_a_decorator_may_fill_in_arguments(shop):
    def with_connection(function):
        return wraps(function)(lambda *args: function(Row(), *args))

    pay, people = step(with_connection(lambda connection, who: who)), ["bob", "ann", "ann"]
    app = shop(lambda: pay(people.pop()) and fail())
    assert [fate(send(app.client)) for _ in range(3)] == [500, 500, UNKNOWN]


def test_a_fingerprint_that_is_no_function_is_refused():
    with pytest.raises(ConfigurationError, match="fingerprint="):
        step(fingerprint="amount")


def test_two_steps_of_one_name_cannot_change_places(shop):
    class Mail:
        @step
        @staticmethod
        def send():
            shop.ran.append("mail")

    class Sms:
        @step
        @staticmethod
        def send():
            shop.ran.append("sms")

    old, new = shop(lambda: [Mail.send(), Sms.send()]), shop(lambda: [Sms.send(), Mail.send()])
    with crash(old, "after", "send"):
        send(old.client)
    assert (fate(send(new.client)), shop.ran) == (UNKNOWN, ["mail"])


def test_a_function_that_moved_keeps_its_place_by_its_name(shop):
    def charge():
        shop.ran.append("old")

    moved = step(lambda: shop.ran.append("new"), name="charge")
    send(shop(lambda: [step(charge)(), fail()]).client)
    assert (fate(send(shop(lambda: [moved()]).client)), shop.ran) == (200, ["old"])


@pytest.mark.parametrize(("options", "retry"), [({}, UNKNOWN), ({"on_crash": "rerun"}, 200)])
def test_a_plain_view_that_was_killed_is_not_carried_on_as_steps(shop, options, retry):
    plain = shop(lambda: shop.ran.append("charge") or "ok", resumable=False)
    with crash(plain):
        send(plain.client)
    assert fate(send(shop(lambda: shop.step("charge")(), **options).client)) == retry
    assert len(shop.ran) == (1 if retry == UNKNOWN else 2)


def test_a_function_gets_the_same_protection(shop, provider):
    app, trouble = shop(lambda: "ok"), once_then_fine()
    pay = step(lambda who: provider.pay(who, current_claim.derive_key()), name="pay", repeatable=True)
    orders = [["bob", "ann"], ["ann", "bob"]]
    payroll = app.idem.once("payroll", resumable=True)(lambda month: [*map(pay, orders.pop()), trouble()])
    with pytest.raises(TimeoutError):
        payroll(1)
    with pytest.raises(Exception, match="with other arguments"):
        payroll(1)
    assert provider.paid == ["ann", "bob"]


@pytest.mark.parametrize("as_step", [False, True])
def test_an_async_def_behind_a_plain_decorator_has_not_run(shop, as_step):
    async def charge(cents):
        shop.ran.append(cents)

    hidden = wraps(charge)(lambda cents: charge(cents))
    app = shop(lambda: "ok")
    once = app.idem.once("pay", resumable=as_step)
    with pytest.raises(StepError if as_step else ConfigurationError, match="directly above"):
        once(lambda cents: step(hidden)(cents))(1) if as_step else once(hidden)(1)
    asyncio.run(shop(lambda: "ok").idem.once("pay", resumable=as_step)(step(charge))(1))
    assert shop.ran == [1]


@pytest.mark.parametrize("action", ["settle", "release"])
def test_settling_late_starts_the_ttl_again(shop, action):
    large = step(lambda: shop.ran.append("large") or "x" * 5000, name="large")
    cut_off = shop.step("b", once_then_fine())
    app = shop(lambda: large() and cut_off(), ttl=1000)
    with freeze_time() as clock:
        send(app.client)
        clock.tick(990)
        app.idem.settle(shop.id, "settled") if action == "settle" else app.idem.release(shop.id)
        clock.tick(990)
        assert send(app.client).text == ("settled" if action == "settle" else "b3")
    assert shop.ran.count("large") == 1
