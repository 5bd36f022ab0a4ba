"""A step whose SQL writes commit with its checkpoint."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from flask_idem import ConfigurationError, ResultError, StepError, current_claim, step
from flask_idem.core.sweeper import Sweeper
from flask_idem.stores import StoreError
from flask_idem.testing import crash
from tests.support.processes import wait_until
from tests.support.proxy import Proxy

from .helpers import fate, send, twice
from .test_transactions import fail, open_shop

__all__ = ["open_shop"]


@pytest.fixture
def shop(open_shop, database_url):
    return open_shop(database_url, resumable=True)


def placing(shop, then=lambda: None, commits=True):
    @step(transaction=True)
    def place() -> int:
        shop.db.session.scalar(sa.select(sa.func.count(shop.Order.id)))
        shop.db.session.add(order := shop.Order())
        shop.db.session.commit() if commits else shop.db.session.flush()
        then()
        return order.id

    return place


@pytest.mark.parametrize("when", ["before", "inside", "after"])
@pytest.mark.parametrize("commits", [False, True])
def test_exactly_once_whenever_the_worker_dies(shop, when, commits):
    place = placing(shop, commits=commits)
    shop.cover(lambda: [place(), place()])
    with crash(shop.app, when, "place"):
        send(shop.client)
    assert shop.rows() == (when == "after")
    assert (twice(shop.client), shop.rows()) == ([200, "replayed"], 2)


def test_a_step_that_raises_after_its_commit_leaves_nothing_and_runs_again(shop):
    troubles = [fail]
    shop.cover(lambda: [placing(shop, lambda: troubles and troubles.pop()())()])
    assert (fate(send(shop.client)), shop.rows()) == (500, 0)
    assert (fate(send(shop.client)), shop.rows()) == (200, 1)


def test_its_rows_are_there_for_the_next_step_and_the_session_goes_on(shop):
    shop.app.before_request(lambda: shop.db.session.execute(sa.select(1)).close())
    shop.cover(lambda: [placing(shop)(), step(shop.rows)(), shop.place()[0]["id"], shop.rows()])
    assert send(shop.client).json == [1, 1, 2, 2]


def test_a_result_that_cannot_be_stored_is_rolled_back(shop):
    shop.app.testing = True
    shop.cover(lambda: step(lambda: shop.place() and object(), name="place", transaction=True)())
    with pytest.raises(ResultError, match="'place'"):
        send(shop.client)
    assert shop.rows() == 0


def test_a_second_database_is_refused_before_it_commits(shop):
    shop.cover(lambda: step(lambda: shop.place(shop.Copy)[0], name="copy", transaction=True)())
    assert (fate(send(shop.client)), shop.rows("copy", "archive")) == (500, 0)


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_worker_that_lost_its_claim_commits_nothing(open_shop, new_store_url, kind):
    def take_over():
        store = shop.app.extensions["idem"].keyspace.store
        [(name, entry)] = store.scan_unfinished("idem:")
        assert store.replace(name, entry.value[:16], bytes(16) + entry.value[16:], 60)

    shop = open_shop(new_store_url(kind), resumable=True)
    with ThreadPoolExecutor(1) as pool:
        shop.cover(lambda: [placing(shop, lambda: pool.submit(take_over).result())()])
        assert (fate(send(shop.client)), shop.rows()) == ("in_progress", 0)


def test_a_commit_whose_reply_is_lost_does_not_run_again(open_shop, new_store_url, postgres_server, monkeypatch):
    monkeypatch.setattr(Sweeper, "nudge", lambda self: None)  # Its commit would spring the trap.
    with Proxy(postgres_server.port) as proxy:
        shop = open_shop(proxy.reroute(new_store_url("postgresql")), resumable=True, lease=0.5)
        shop.cover(lambda: [placing(shop, lambda: proxy.drop_next_reply(b"\x0bCOMMIT\0", cut=True))()])
        assert fate(send(shop.client)) == "store_unavailable"
        wait_until(lambda: fate(send(shop.client)) == 200)
        assert shop.rows() == 1


def test_under_repeatable_read_after_a_hook_has_read(open_shop, new_store_url):
    shop = open_shop(new_store_url("postgresql"), engine_options={"isolation_level": "REPEATABLE READ"}, resumable=True)
    shop.app.before_request(lambda: shop.db.session.execute(sa.select(shop.Order)).close())
    shop.cover(lambda: [placing(shop)(), placing(shop)()])
    assert send(shop.client).json == [1, 2]


@pytest.mark.parametrize("options", [{"mode": "off"}, {"mode": "observe"}, {"required": False}])
def test_without_a_claim_its_writes_are_committed_too(shop, options):
    shop.cover(lambda: [placing(shop, commits=False)()], **options)
    assert (fate(send(shop.client, key=None)), shop.rows()) == (200, 1)


@pytest.mark.parametrize("key", ["k", None])
def test_a_step_that_raised_leaves_nothing_for_its_next_try_to_commit(shop, key):
    troubles = [fail]
    place = placing(shop, lambda: troubles and troubles.pop()(), commits=False)

    def view():
        with suppress(RuntimeError):
            place()
        return [place()]

    shop.cover(view, required=False)
    assert (fate(send(shop.client, key=key)), shop.rows()) == (200, 1)


def test_inside_another_step_its_writes_are_committed_too(shop):
    shop.cover(lambda: [step(lambda: placing(shop, commits=False)(), name="outer")()])
    assert (twice(shop.client), shop.rows()) == ([200, "replayed"], 1)


def test_inside_another_transaction_step_they_share_its_fate(shop):
    shop.cover(lambda: step(lambda: placing(shop, commits=False)() and fail(), name="outer", transaction=True)())
    assert (twice(shop.client), shop.rows()) == ([500, 500], 0)


def test_a_commit_that_escapes_a_step_which_then_fails_is_not_repeated(open_shop, new_store_url):
    def escape():
        with shop.db.engine.begin() as connection:
            connection.execute(sa.insert(shop.Order))
        fail()

    shop = open_shop(new_store_url("postgresql"), resumable=True)
    shop.cover(lambda: [placing(shop, escape)()])
    assert (twice(shop.client), shop.rows()) == ([500, "outcome_unknown"], 1)


@pytest.mark.parametrize(("kind", "level"), [("postgresql", "REPEATABLE READ"), ("sqlalchemy-sqlite", "SERIALIZABLE")])
def test_a_note_commits_with_its_step(open_shop, new_store_url, kind, level):
    shop = open_shop(new_store_url(kind), engine_options={"isolation_level": level}, resumable=True)
    shop.cover(lambda: [placing(shop, lambda: current_claim.note(ride=7))(), current_claim.notes])
    with crash(shop.app, "after", "place"):
        send(shop.client)
    assert send(shop.client).json == [1, {"ride": 7}]


class TestBesideTheViewsOwnTransaction:
    @pytest.fixture
    def shop(self, open_shop, new_store_url):
        shop = open_shop(new_store_url("sqlalchemy-sqlite"), transaction=True)
        shop.app.testing = True
        return shop

    def test_a_step_in_it_is_an_error(self, shop):
        shop.cover(lambda: [placing(shop)()])
        with pytest.raises(StepError, match="Use resumable=True"):
            send(shop.client)

    def test_resumable_leaves_an_inherited_one(self, shop):
        shop.cover(lambda: [placing(shop)()], resumable=True)
        assert twice(shop.client) == [200, "replayed"]

    def test_both_at_once_are_an_error(self, shop):
        shop.cover(shop.place, resumable=True, transaction=True)
        with pytest.raises(ConfigurationError, match="also resumable=True"):
            send(shop.client)


def test_a_step_that_had_a_fallback_fails_again_without_running(shop):
    troubles, later = [lambda: None, fail], [fail]

    def view():
        with suppress(RuntimeError):
            return [placing(shop, troubles.pop())()]
        return [step(lambda: "by card", name="fallback")(), later and later.pop()()]

    shop.cover(view)
    assert (twice(shop.client), shop.rows()) == ([500, 200], 0)


@pytest.mark.parametrize("when", ["inside", "after"])
@pytest.mark.parametrize("previous", [{"prefix": "old"}, {"store": "memory://"}])
def test_under_a_previous_name_it_never_runs_twice(open_shop, database_url, previous, when):
    shop = open_shop(database_url, resumable=True, previous=previous)
    shop.cover(lambda: [placing(shop)()])
    with crash(shop.app, when, "place"):
        send(shop.client)
    assert (fate(send(shop.client)), shop.rows()) == (200, 1)


def test_a_function_that_runs_once_cannot_commit_inside_a_transaction(open_shop, new_store_url):
    shop = open_shop(new_store_url("postgresql"), transaction=True)
    shop.app.testing = True
    writes, only_sends = (shop.idem.once(name, transaction=False) for name in ("writes", "sends"))
    shop.cover(lambda: [shop.place()[0], only_sends(lambda n: n)(1), writes(lambda n: shop.place()[0])(1)])
    with pytest.raises(StoreError, match="can't commit inside transaction=True"):
        send(shop.client)
    assert {key.path: key.state for key in shop.idem.keys(None)} == {"sends": "done", "writes": "unknown"}
