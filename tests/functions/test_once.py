"""``@idem.once``."""

import asyncio
import gc
import inspect
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import wraps
from types import SimpleNamespace
from uuid import UUID, uuid4

import pytest
from cryptography.fernet import Fernet
from flask import Flask, current_app, request
from flask_sqlalchemy import SQLAlchemy
from freezegun import freeze_time

from flask_idem import (
    RUN_AGAIN,
    ConfigurationError,
    Idempotency,
    IdempotencyError,
    ResultError,
    current_claim,
    idempotent,
    signals,
    step,
)
from flask_idem.stores import MemoryStore, SQLAlchemyStore
from flask_idem.testing import crash, race, store_down
from tests.support.processes import wait_until


class Shop:
    """``once`` and ``step`` make a plain function into a blocking or an ``async def`` one, and call it to its end."""

    def __init__(self, is_async=False, store="memory://", app=None, **options):
        self.app, self.is_async, self.runs = app or Flask(__name__), is_async, []
        self.idem = Idempotency(self.app, store=store, **options)

    def once(self, name="ship", **options):
        def decorate(function):
            if not self.is_async:
                return self.idem.once(name, **options)(function)

            @self.idem.once(name, **options)
            @wraps(function)
            async def awaiting(*args, **kwargs):
                await asyncio.sleep(0)
                return function(*args, **kwargs)

            return lambda *args, **kwargs: asyncio.run(awaiting(*args, **kwargs))

        return decorate

    def ship(self, **options):
        @self.once(**{"key": lambda order, carrier: order, **options})
        def ship(order, carrier="post"):
            self.runs.append(order)
            return f"parcel {len(self.runs)}"

        return ship


@pytest.fixture(params=["def", "async def"])
def make(request):
    return lambda *args, **options: Shop(request.param == "async def", *args, **options)


@pytest.fixture
def shop(make):
    return make()


@pytest.fixture
def events():
    seen = []

    def note(app, event):
        seen.append((type(event).__name__, getattr(event, "outcome", getattr(event, "reason", None)), event))

    every = [signal for signal in vars(signals).values() if hasattr(signal, "receivers_for")]
    for signal in every:
        signal.connect(note)
    yield seen
    for signal in every:
        signal.disconnect(note)


def reason(function, *args, **kwargs):
    with pytest.raises(IdempotencyError) as refusal:
        function(*args, **kwargs)
    return refusal.value.reason


def outcome(function, *args):
    try:
        return function(*args)
    except IdempotencyError as refusal:
        return refusal.reason


def test_a_key_runs_once_on_every_store(make, store_url):
    shop = make(store_url)
    ship = shop.ship()
    assert [ship(1), ship(order=1), ship(1, "post"), ship(2)] == ["parcel 1"] * 3 + ["parcel 2"]
    assert reason(ship, 1, "air") == "key_reused"
    assert sorted(race(shop.app, lambda: outcome(ship, 3), 3)) == ["in_progress", "in_progress", "parcel 3"]
    with crash(shop.app):
        ship(4)
    assert reason(ship, 4) == "outcome_unknown"
    assert shop.runs == [1, 2, 3, 4]


def test_a_made_up_request_does_not_hide_the_claim(shop):
    mail = step(lambda: shop.runs.append(current_claim.derive_key("mail")), name="mail")

    @shop.once(resumable=True)
    def bill(order):
        with shop.app.test_request_context():
            mail()
        return current_claim.derive_key("mail")

    with crash(shop.app):
        bill(1)
    assert [bill(1)] == shop.runs


def test_once_above_a_tasks_decorator_is_refused(shop):
    with pytest.raises(ConfigurationError, match="below the task's decorator"):
        shop.idem.once("ship")(SimpleNamespace(apply_async=print))


def test_a_function_whose_work_is_still_to_come_is_not_done():
    ship = Shop().once()(lambda order: (each for each in [order]))
    with pytest.raises(ConfigurationError, match="returned a generator"):
        ship(1)
    assert reason(ship, 1) == "outcome_unknown"


@pytest.mark.parametrize("option", ["key", "fingerprint"])
def test_a_function_that_takes_too_few_of_the_arguments_is_named(shop, option):
    with pytest.raises(ConfigurationError, match=f"'ship' was not called. Its {option}= function"):
        shop.ship(**{option: lambda order: order})(1)
    assert shop.runs == []


def test_steps_carry_on_after_a_crash_on_every_store(make, store_url):
    shop = make(store_url)
    pack = step(lambda: shop.runs.append("pack") or "box", name="pack")
    pay = step(lambda: shop.runs.append(current_claim.derive_key("pay")), name="pay", repeatable=True)

    @shop.once(resumable=True)
    def ship(order):
        box = pack()
        pay()
        return box, current_claim.attempt

    with crash(shop.app, "inside", "pay"):
        ship(1)
    assert ship(1) == ship(1) == ("box", 2)
    assert shop.runs == ["pack", shop.runs[1], shop.runs[1]]


def test_async_steps_work_and_a_changed_order_stops_as_unknown():
    shop = Shop()

    async def work() -> int:
        shop.runs.append("work")
        return 7

    def deploy(name):
        @shop.idem.once("ship", resumable=True)
        async def ship(order):
            with suppress(Exception):
                return await step(work, name=name)()

        return lambda: asyncio.run(ship(1))

    with crash(shop.app, "after", "old"):
        deploy("old")()
    assert reason(deploy("new")) == "outcome_unknown"
    assert shop.runs == ["work"]


def test_the_name_and_not_the_function_makes_the_key(shop):
    assert [shop.once(name)(lambda order, n=n: n)(1) for n, name in enumerate(["a", "b", "a"])] == [0, 1, 0]


@pytest.mark.parametrize("fingerprint", [False, lambda order, carrier: carrier.lower()])
def test_fingerprint_says_what_must_be_the_same(shop, fingerprint):
    ship = shop.ship(fingerprint=fingerprint)
    assert ship(1, "air") == ship(1, "AIR")
    assert outcome(ship, 1, "sea") == ("key_reused" if fingerprint else "parcel 1")


def test_a_call_that_cannot_be_compared_touches_nothing(shop, events):
    with pytest.raises(ConfigurationError, match="Its argument 'carrier' can't be compared"):
        shop.ship()(1, object())
    assert (shop.runs, list(shop.idem.keys())) == ([], [])
    assert [event[:2] for event in events] == [("RequestRejected", "key_invalid")]


def test_a_method_says_what_of_its_object_counts(shop):
    class Account:
        def __init__(self, number):
            self.number = number

        @shop.once("close", key=lambda self, why: self.number, fingerprint=lambda self, why: why)
        def close(self, why):
            return str(uuid4())

        @shop.once("open")
        def open(self, why): ...

    assert Account(1).close("moved") == Account(1).close(why="moved") != Account(2).close("moved")
    with pytest.raises(ConfigurationError, match="'self' can't be compared"):
        Account(1).open("new")


@dataclass
class Parcel:
    id: UUID
    price: Decimal


def test_a_result_has_its_type_every_time(shop):
    @shop.once()
    def ship(order) -> list[Parcel]:
        return [Parcel(uuid4(), Decimal("1.50"))]

    [first], [again] = ship(1), ship(1)
    assert (first, type(again.id), str(again.price)) == (again, UUID, "1.50")


@pytest.mark.parametrize("result", [None, False, 0, "", b""])
def test_an_empty_result_is_a_result(shop, result):
    ship = shop.once()(lambda order: shop.runs.append(order) or result)
    assert (ship(1), ship(1), shop.runs) == (result, result, [1])


def test_a_result_is_encrypted(make):
    store = MemoryStore()
    ship = make(store, encryption_keys=[Fernet.generate_key()]).ship()
    assert ship(1) == ship(1)
    assert [b"parcel" in entry.value for _, entry in store.scan("")] == [False]
    assert reason(make(store).ship(), 1) == "response_unavailable"


def test_a_result_that_cannot_be_encoded_counts_as_run(shop):
    ship = shop.once(on_error="release")(lambda order: shop.runs.append(order) or object())
    with pytest.raises(ResultError, match="the function 'ship'"):
        ship(1)
    assert (reason(ship, 1), shop.runs) == ("response_unavailable", [1])


def test_an_annotation_that_cannot_be_used_stops_the_call(shop):
    @shop.once()
    def ship(order) -> "Missing":  # noqa: F821
        shop.runs.append(order)

    with pytest.raises(ResultError, match="Missing"):
        ship(1)
    assert (shop.runs, list(shop.idem.keys())) == ([], [])


def test_a_result_that_is_too_large_goes_to_the_first_caller_alone(shop):
    ship = shop.once(max_response_bytes=100)(lambda order: "x" * 200)
    assert (ship(1), reason(ship, 1)) == ("x" * 200, "response_unavailable")


@pytest.mark.parametrize(
    ("options", "says", "then"),
    [
        ({}, None, "outcome_unknown"),
        ({}, "release", "done"),
        ({"on_error": "release"}, None, "done"),
        ({"on_error": "release"}, "keep", "outcome_unknown"),
        ({"resumable": True}, None, "done"),
        ({"on_crash": "rerun"}, None, "outcome_unknown"),
    ],
)
def test_an_exception_ends_as_for_a_view(shop, options, says, then):
    @shop.once(**options)
    def ship(order):
        shop.runs.append(order)
        if len(shop.runs) > 1:
            return "done"
        if says:
            getattr(current_claim, says)()
        raise TimeoutError

    with pytest.raises(TimeoutError):
        ship(1)
    assert outcome(ship, 1) == then


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("on_crash", ["hold", "rerun"])
def test_a_crash_ends_as_for_a_view(shop, when, on_crash):
    ship = shop.ship(on_crash=on_crash)
    with crash(shop.app, when):
        ship(1)
    assert outcome(ship, 1) == ("outcome_unknown" if on_crash == "hold" else f"parcel {1 + (when == 'after')}")


def test_a_key_lasts_for_its_ttl():
    ship = Shop().ship(ttl=60)
    with freeze_time() as clock:
        assert [clock.tick(40) and ship(1) for _ in range(3)] == ["parcel 1", "parcel 1", "parcel 2"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("found", "result"), [("found", "found"), (RUN_AGAIN, "parcel 2"), (None, "outcome_unknown")])
def test_recover_is_asked_about_an_unknown_call(shop, is_async, found, result):
    asked = []

    def recover(order, by):
        asked.append((order, by, current_claim.key, current_claim.attempt))
        return found

    async def awaiting(*args):
        return recover(*args)

    ship = shop.ship(recover=awaiting if is_async else recover)
    with crash(shop.app):
        ship(1)
    assert [outcome(lambda: ship(order=1, carrier="post")) for _ in range(2)] == [result] * 2
    assert asked == [(1, "post", "1", 2)] * (1 if found else 2)


def test_recover_can_finish_a_function_that_returns_nothing(shop):
    @shop.once(recover=lambda order: True)
    def ship(order) -> None:
        shop.runs.append(order)

    with crash(shop.app):
        ship(1)
    assert (ship(1), ship(1), shop.runs) == (None, None, [1])


def test_a_recovered_result_of_the_wrong_type_leaves_the_key_unknown(shop):
    answers = [7, "seven"]

    @shop.once(recover=lambda order: answers.pop())
    def ship(order) -> int: ...

    with crash(shop.app):
        ship(1)
    with pytest.raises(ResultError):
        ship(1)
    assert ship(1) == 7


def test_a_views_options_do_not_reach_a_function(make):
    shop = make(recover=lambda: "a response", fingerprint=False, scope=lambda: request.remote_addr, on_duplicate=409)
    ship = shop.ship()
    with crash(shop.app):
        ship(2)
    assert [ship(1), ship(1), outcome(ship, 1, "air"), outcome(ship, 2)] == [
        *["parcel 2"] * 2,
        "key_reused",
        "outcome_unknown",
    ]


def test_duplicates_can_wait(shop, events):
    ship = shop.ship(wait=60)
    assert race(shop.app, lambda: ship(1), 4) == ["parcel 1"] * 4
    assert [event[1] for event in events if event[0] == "DuplicateDetected"] == ["replayed"] * 3


def test_a_wait_ends(shop):
    @shop.once(wait=0.05)
    def ship(order):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(reason, ship, order).result()

    assert ship(1) == "in_progress"


def test_waiting_tasks_leave_threads_for_the_first():
    shop = Shop()

    @shop.idem.once("ship", wait=30)
    async def ship(order):
        await asyncio.sleep(0.05)
        return str(uuid4())

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        return await asyncio.gather(*(ship(1) for _ in range(10)))

    assert len(set(asyncio.run(main()))) == 1


@pytest.mark.parametrize(("where", "then"), [("insert", 1), ("function", "outcome_unknown"), ("replace", 1)])
def test_a_cancelled_call_leaves_its_key_as_far_as_it_got(where, then):
    arrived, go_on = threading.Event(), threading.Event()

    def pause(place):
        if place == where:
            arrived.set()
            go_on.wait(60)

    class Slow(MemoryStore):
        def insert(self, *args):
            return pause("insert") or super().insert(*args)

        def replace(self, *args):
            return pause("replace") or super().replace(*args)

    shop = Shop(store=Slow())

    @shop.idem.once("ship")
    async def ship(order):
        shop.runs.append(order)
        await asyncio.to_thread(pause, "function")
        return len(shop.runs)

    async def cancel():
        task = asyncio.ensure_future(ship(1))
        await asyncio.to_thread(arrived.wait, 60)
        task.cancel()
        await asyncio.sleep(0)
        go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert (outcome(lambda: asyncio.run(ship(1))), shop.runs) == (then, [1])


def test_no_thread_of_an_async_call_outlives_its_event_loop():
    """A thread-local session would keep its snapshot, and a later ``recover`` would miss the first attempt's rows."""
    shop, threads = Shop(), []

    @shop.idem.once("ship", key=lambda order: threads.append(threading.current_thread()) or order)
    async def ship(order):
        return order

    assert asyncio.run(ship(1)) == 1
    assert [thread.is_alive() for thread in threads] == [False]


def test_tasks_side_by_side_each_have_their_own_claim():
    shop = Shop()

    @shop.idem.once("ship", key=lambda order: order)
    async def ship(order):
        await asyncio.sleep(0.01)
        return current_claim.key

    async def main():
        return await asyncio.gather(*map(ship, "abc")), bool(current_claim)

    assert inspect.iscoroutinefunction(ship)
    assert asyncio.run(main()) == (["a", "b", "c"], False)


def test_a_long_call_keeps_its_lease(shop):
    @shop.once(lease=0.3)
    def ship(order):
        time.sleep(0.4)
        return wait_until(lambda: [key.state for key in shop.idem.keys("running")], seconds=10)

    assert ship(1) == ["running"]


@pytest.fixture
def in_database(make, database_url):
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = database_url
    db = SQLAlchemy(app)
    parcels = db.Table("parcels", db.Column("number", db.Integer))
    shop = make(SQLAlchemyStore(db), app)

    def write(commit=True):
        db.session.execute(parcels.insert().values(number=1))
        if commit:
            db.session.commit()

    def rows():
        with app.app_context():
            return len(db.session.execute(parcels.select()).all())

    shop.write, shop.rows = write, rows
    with app.app_context():
        db.create_all()
    yield shop
    with app.app_context():
        db.engine.dispose()


def test_a_transaction_commits_with_the_result_or_not_at_all(in_database):
    shop, results = in_database, iter([lambda: 1 / 0, object, lambda: "lost", lambda: "done"])
    ship = shop.once(transaction=True)(lambda order: shop.write() or next(results)())
    for error in (ZeroDivisionError, ResultError):
        with pytest.raises(error):
            ship(1)
    with crash(shop.app):
        ship(1)
    assert shop.rows() == 0
    assert (ship(1), ship(1), shop.rows()) == ("done", "done", 1)


@pytest.mark.parametrize("mode", ["enforce", "observe", "off"])
def test_a_function_with_a_transaction_need_not_commit(in_database, mode):
    in_database.once(transaction=True, mode=mode)(lambda order: in_database.write(commit=False))(1)
    assert in_database.rows() == 1


@pytest.mark.parametrize("mode", ["enforce", "off"])
def test_a_function_with_a_transaction_that_raises_leaves_its_caller_nothing_to_commit(in_database, mode):
    ship = in_database.once(transaction=True, mode=mode)(lambda order: in_database.write(commit=False) or 1 / 0)
    with in_database.app.app_context():
        with pytest.raises(ZeroDivisionError):
            ship(1)
        in_database.write()
    assert in_database.rows() == 1


def test_a_function_does_not_inherit_the_apps_transaction(make, database_url):
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = database_url
    shop = make(SQLAlchemyStore(SQLAlchemy(app)), app, transaction=True)
    ship = shop.ship()
    with crash(app):
        ship(1)
    assert (reason(ship, 1), shop.runs) == ("outcome_unknown", [1])


def test_race_and_crash_work_on_a_function_as_it_is(shop):
    pay = step(lambda: shop.runs.append("pay"), name="charge")
    ship = shop.once()(lambda order: pay() or "sent")
    answers = race(shop.app, lambda: ship(1), 3)
    assert sorted(getattr(each, "reason", each) for each in answers) == ["in_progress", "in_progress", "sent"]
    with shop.app.test_request_context(), crash(shop.app):
        ship(2)
    with crash(shop.app, "inside", pay):
        ship(3)
    assert [reason(ship, 2), reason(ship, 3)] == ["outcome_unknown"] * 2


def test_a_transaction_step_happens_exactly_once(in_database):
    shop = in_database
    write = step(shop.write, transaction=True)
    ship = shop.once(resumable=True)(lambda order: write())
    for when in ("inside", "after"):
        with crash(shop.app, when, "write"):
            ship(1)
    assert (ship(1), shop.rows()) == (None, 1)


def test_a_committed_write_outranks_on_error(in_database):
    ship = in_database.once(on_error="release")(lambda order: in_database.write() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ship(1)
    assert reason(ship, 1) == "outcome_unknown"


@pytest.mark.parametrize("fail_open", [False, True])
def test_a_transaction_inside_another_is_a_mistake_and_no_outage(in_database, fail_open):
    credit = in_database.idem.once("credit", transaction=True, fail_open=fail_open)(lambda order: in_database.write())
    ship = in_database.once(transaction=True)(lambda order: credit(order))
    with pytest.raises(ConfigurationError, match="'credit' has transaction=True, but it is called inside another"):
        ship(1)
    assert in_database.rows() == 0
    credit(1)
    assert in_database.rows() == 1


def test_a_transaction_needs_the_sql_store(shop):
    with pytest.raises(ConfigurationError, match="'ship' has transaction=True, but"):
        shop.ship(transaction=True)(1)
    assert shop.runs == []


def test_inside_a_view_each_has_its_own_claim(shop):
    ship = shop.once(key=lambda order, carrier: order)(lambda order, carrier: [current_claim.key, str(uuid4())])

    @shop.app.post("/<carrier>")
    @idempotent
    def view(carrier):
        return [*ship(7, carrier), current_claim.key]

    def post(key, carrier="air"):
        return shop.app.test_client().post(f"/{carrier}", headers={"Idempotency-Key": key})

    first, second = post("a").json, post("b").json
    assert (first, second) == (["7", first[1], "a"], ["7", first[1], "b"])
    assert post("c", "sea").json["reason"] == "key_reused"


def test_a_view_that_a_function_calls_has_its_own_claim():
    shop = Shop()
    shop.app.post("/")(idempotent(lambda: current_claim.key))
    ask = shop.once(key=str)(
        lambda n: [shop.app.test_client().post(headers={"Idempotency-Key": "a"}).text, current_claim.key]
    )
    assert ask(7) == ["a", "7"]


def test_signals_and_the_log_name_the_function(shop, events, caplog):
    ship = shop.ship()
    for carrier in ("air", "air", "sea"):
        outcome(ship, 7, carrier)
    assert [event[:2] for event in events] == [
        ("KeyClaimed", None),
        ("KeySettled", "stored"),
        ("DuplicateDetected", "replayed"),
        ("DuplicateDetected", "key_reused"),
    ]
    [key] = shop.idem.keys()
    assert {(event.endpoint, event.method, event.key, event.id) for *_, event in events} == {
        ("ship", "CALL", "7", key.id)
    }


def test_arguments_reach_neither_the_store_nor_the_log(make, caplog):
    shop = make(store := MemoryStore())
    register = shop.once()(lambda user, password: None)
    with crash(shop.app):
        register("alice", "hunter2")
    assert reason(register, "alice", "hunter2") == "outcome_unknown"
    assert "outcome_unknown" in caplog.text
    assert "hunter2" not in caplog.text + repr(list(store.scan("")))


def test_observing_runs_every_call_as_it_is(shop, events):
    ship = shop.once(key=lambda order, how: 1 // order, mode="observe")(lambda order, how: (how, bool(current_claim)))
    calls = [(1, "air"), (1, "air"), (1, "sea"), (0, "air"), (1, object), (-1, "air")]
    assert [ship(*call) for call in calls] == [(how, False) for _, how in calls]
    assert [event[1] for event in events][:6] == [None, "stored", "replayed", "key_reused", *["key_invalid"] * 2]
    assert not any(event.enforced for *_, event in events)
    with store_down(shop.app):
        assert ship(1, "air") == ("air", False)


def test_off_makes_no_store_call(shop, events, caplog):
    ship = shop.ship(mode="off")
    with store_down(shop.app):
        assert (ship(1), ship(1), events) == ("parcel 1", "parcel 2", [])
    assert caplog.text.count("duplicates of the function 'ship' run again") == 1


@pytest.mark.parametrize("fail_open", [False, True])
def test_a_store_that_is_down_stops_the_call(shop, fail_open):
    ship = shop.ship(fail_open=fail_open)
    with shop.app.test_request_context(), store_down(shop.app):
        assert outcome(ship, 1) == ("parcel 1" if fail_open else "store_unavailable")
    assert len(shop.runs) == fail_open


def test_a_call_returns_only_once_a_failed_write_has_been_repeated(make):
    failures = [ConnectionError] * 2

    class Flaky(MemoryStore):
        def replace(self, *args):
            if failures:
                raise failures.pop()
            return super().replace(*args)

    shop = make(Flaky())
    assert shop.ship()(1) == "parcel 1"
    assert [key.state for key in shop.idem.keys(None)] == ["done"]


@pytest.mark.parametrize("kind", ["redis", "memcached", "postgresql"])
def test_a_call_returns_only_once_the_store_has_its_result(make, new_store_url, kind, events):
    make(new_store_url(kind)).ship()(1)
    assert events[-1][:2] == ("KeySettled", "stored")


@pytest.mark.parametrize("setting", ["store", "prefix", "namespace"])
def test_previous_keeps_old_and_new_workers_in_step(make, setting):
    before = {"store": MemoryStore(), "prefix": "old", "namespace": "old"}
    after = {**before, setting: MemoryStore() if setting == "store" else "new"}
    old, new = make(**before).ship(), make(**after).ship()
    both = make(**after).ship(previous={setting: before[setting]})
    assert [old(0), old(1), both(1)] == ["parcel 1", "parcel 2", "parcel 2"]
    assert [both(2), outcome(old, 2), new(2)] == ["parcel 1", "in_progress", "parcel 1"]


@pytest.mark.parametrize("allowed", [None, "DEBUG", "TESTING"])
def test_an_unset_store_serves_only_development(make, tmp_path, allowed):
    app = Flask(__name__, instance_path=str(tmp_path))
    app.config.update({allowed: True} if allowed else {})
    ship = make(None, app).ship()
    with app.test_request_context(environ_base={"REMOTE_ADDR": "127.0.0.1"}):
        assert ship(1) == "parcel 1"
    if allowed:
        assert ship(1) == "parcel 1"
    else:
        with pytest.raises(ConfigurationError, match="IDEM_STORE is not set"):
            ship(1)


def test_it_uses_an_app_that_the_worker_made_and_did_not_keep():
    idem = Idempotency(store="memory://")
    ship = idem.once("ship")(lambda order: current_app.name)
    idem.init_app(Flask("worker"))
    gc.collect()
    assert ship(1) == "worker"
    assert [key.state for key in idem.keys(None)] == ["done"]


def test_with_several_apps_it_uses_the_current_one():
    idem, apps = Idempotency(store="memory://"), [Flask("a"), Flask("b")]
    ship = idem.once("ship")(lambda order: current_app.name)
    with pytest.raises(ConfigurationError, match="init_app"):
        ship(1)
    idem.init_app(apps[0])
    with Flask("stranger").app_context():
        assert ship(1) == "a"
    idem.init_app(apps[1])
    gc.collect()
    with pytest.raises(ConfigurationError, match="app_context"):
        ship(1)
    for app in apps:
        with app.app_context():
            assert ship(1) == app.name


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (lambda: None, {}, "takes a name"),
        ("", {}, "takes a name"),
        ("ship", {"key": "order"}, "key function"),
        ("ship", {"on_duplicate": 200}, "an option for views"),
        ("ship", {"tll": 60}, "Did you mean ttl"),
        ("ship", {"previous": {"scope": None}}, "store, prefix and namespace"),
    ],
)
def test_a_bad_declaration_fails_at_once(name, options, words):
    with pytest.raises(ConfigurationError, match=words):
        Idempotency().once(name, **options)(lambda order: None)


def test_a_refusal_survives_pickle(shop):
    ship = shop.ship()
    ship(1)
    with pytest.raises(IdempotencyError) as refusal:
        ship(1, "air")
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (copy.reason, copy.retry_after, str(copy)) == ("key_reused", None, str(refusal.value))
    assert "'ship' was called with other arguments" in str(copy)


def test_race_holds_a_function_for_a_duplicate_that_is_slow_to_arrive(shop):
    ship, delays = shop.ship(), [0, 1]
    answers = race(shop.app, lambda: time.sleep(delays.pop()) or outcome(ship, 1), 2)
    assert sorted(answers) == ["in_progress", "parcel 1"]
