"""``transaction=True`` on each driver: its guard, its lock, its savepoints and its round trips."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, current_claim, idempotent, step
from flask_idem.stores import SQLAlchemyStore
from flask_idem.stores.base import KeyBusyError
from flask_idem.stores.watching import watch_writes
from tests.stores.records import TOKEN
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.web.helpers import fate, send, twice

from .test_engines import DRIVERS, url_for  # noqa: F401

on_every_driver = pytest.mark.parametrize("url", DRIVERS, indirect=True)


@pytest.fixture
def url(request, url_for):  # noqa: F811
    return url_for(request.param)


@pytest.fixture
def open_shop():
    """A shop runs its ``view``, which by default saves one order."""
    engines = []

    def open_shop(url, **engine_options):
        app, db = Flask(__name__), SQLAlchemy()
        app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=engine_options)
        orders = db.Table("orders", db.Column("id", db.Integer, primary_key=True, autoincrement=False))
        db.init_app(app)
        Idempotency(app, store=SQLAlchemyStore(db), transaction=True)
        outside = sa.create_engine(url, poolclass=sa.NullPool)
        orders.create(outside, checkfirst=True)
        app.add_url_rule("/", "view", idempotent(lambda: shop.view() or ("", 201)), methods=["POST"])

        def add(number):
            db.session.execute(orders.insert(), {"id": number})

        def saved(table="orders"):
            with outside.connect() as connection:
                return connection.exec_driver_sql(f"SELECT id FROM {table} ORDER BY id").scalars().all()

        with app.app_context():
            engines.append(db.engine)
        shop = SimpleNamespace(app=app, db=db, engine=engines[-1], client=app.test_client(), add=add, saved=saved)
        shop.view = lambda: add(len(saved())) or db.session.commit()
        return shop

    yield open_shop
    for engine in engines:
        assert engine.pool.checkedout() == 0
        engine.dispose()


@on_every_driver
@pytest.mark.parametrize(
    "options",
    [
        {"isolation_level": "AUTOCOMMIT"},
        {"execution_options": {"isolation_level": "AUTOCOMMIT"}},
        {"connect_args": {"autocommit": True}},
    ],
    ids=["engine", "option", "driver"],
)
def test_a_session_in_autocommit_is_refused_before_anything_is_written(open_shop, url, options, caplog):
    if "connect_args" in options and ("psycopg2" in url or (url.startswith("sqlite") and sys.version_info < (3, 12))):
        pytest.skip("the driver has no such argument")
    shop = open_shop(url, **options)
    assert twice(shop.client) == ["store_unavailable"] * 2
    assert shop.saved() == shop.saved("idem_keys") == []
    assert "autocommit" in caplog.text


@pytest.mark.parametrize("url", ["pysqlite"], indirect=True)
def test_sqlalchemys_recipe_for_sqlite_is_not_taken_for_autocommit(open_shop, url):
    shop = open_shop(url)
    sa.event.listen(shop.engine, "connect", lambda raw, record: setattr(raw, "isolation_level", None))
    sa.event.listen(shop.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    assert (twice(shop.client), shop.saved()) == ([201, "replayed"], [0])


# How release 0.3.0 locks the name "idem:a".
NUMBER = -7754326273412679147
OLD_LOCKS = {
    "postgresql": f"SELECT pg_try_advisory_xact_lock({NUMBER})",
    "mysql": f"SELECT GET_LOCK(CONCAT('idem', MD5(DATABASE()), {NUMBER}), 0)",
}


@pytest.mark.parametrize("url", ["psycopg", "psycopg2", "pymysql"], indirect=True)
def test_old_and_new_workers_exclude_each_other(open_shop, url):
    shop = open_shop(url)
    old_workers, old_lock = sa.create_engine(url, poolclass=sa.NullPool), OLD_LOCKS[shop.engine.name]
    with shop.app.app_context(), closing(SQLAlchemyStore(shop.engine, session=shop.db.session)) as store:

        def claim(work):
            work.join(store, pytest.fail)
            return work.store_for(store).insert("idem:a", TOKEN, 60)

        with old_workers.connect() as old:
            with closing(watch_writes()) as work:
                assert claim(work) is None
                assert not old.exec_driver_sql(old_lock).scalar()
            assert old.exec_driver_sql(old_lock).scalar()
            with closing(watch_writes()) as work, pytest.raises(KeyBusyError):
                claim(work)


@pytest.mark.parametrize("url", ["pymysql"], indirect=True)
def test_the_locks_on_both_names_are_freed_and_the_apps_own_is_not(open_shop, url):
    shop = open_shop(url, pool_size=1)
    shop.view = lambda: shop.db.session.execute(sa.text("DO GET_LOCK(DATABASE(), 0)")).close()
    assert fate(send(shop.client)) == 201
    assert len(shop.saved("idem_keys")) == 2
    with shop.engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT RELEASE_LOCK(DATABASE())").scalar() == 1
        assert connection.exec_driver_sql("SELECT RELEASE_ALL_LOCKS()").scalar() == 0


@on_every_driver
@pytest.mark.parametrize("hook_reads", [False, True], ids=["idle", "begun"])
@pytest.mark.parametrize("first", ["commit", "rollback", "close", "failure"])
def test_only_what_the_view_commits_is_saved_and_a_failure_undoes_it_all(open_shop, url, hook_reads, first):
    shop = open_shop(url)
    session, base = shop.db.session, 0
    if hook_reads:
        shop.app.before_request(lambda: session.execute(sa.select(1)).close())

    def view():
        shop.add(base + 1)
        with session.begin_nested():  # Its commit is not the session's.
            shop.add(base + 2)
        if first == "failure":
            with pytest.raises(sa.exc.IntegrityError):
                shop.add(base + 1)
        getattr(session, first.replace("failure", "rollback"))()
        for number, ending in enumerate([session.commit, session.close, session.commit, session.flush], 3):
            shop.add(base + number)
            ending()
        if base:
            current_claim.keep()
            raise RuntimeError

    shop.view, expected = view, [1, 2, 3, 5] if first == "commit" else [3, 5]
    assert (twice(shop.client), shop.saved()) == ([201, "replayed"], expected)
    base = 10
    assert (twice(shop.client, key="fails"), shop.saved()) == ([500, "outcome_unknown"], expected)


@pytest.mark.parametrize("url", ["psycopg"], indirect=True)
def test_a_commit_stands_though_the_apps_listener_raises(open_shop, url):
    shop = open_shop(url)
    sa.event.listen(shop.db.session, "after_commit", lambda session: 1 / 0)

    def view():
        shop.add(1)
        with suppress(ZeroDivisionError):
            shop.db.session.commit()
        shop.db.session.close()

    shop.view = view
    assert (fate(send(shop.client)), shop.saved()) == (201, [1])


@pytest.mark.parametrize("url", ["psycopg", "psycopg2", "pymysql"], indirect=True)
def test_a_connection_that_is_cut_in_the_view_saves_nothing(open_shop, url):
    with Proxy(sa.make_url(url).port) as proxy:
        shop = open_shop(proxy.reroute(url))
        ordinary, shop.view = shop.view, lambda: shop.add(7) or proxy.cut() or shop.db.session.commit()
        assert (fate(send(shop.client)), shop.saved()) == ("store_unavailable", [])
        shop.view = ordinary
        wait_until(lambda: fate(send(shop.client)) == 201, "the server to notice")
        assert shop.saved() == [0]


@pytest.mark.parametrize("url", ["psycopg", "psycopg2"], indirect=True)
def test_under_repeatable_read_the_loser_of_a_race_gets_the_replay(open_shop, url, monkeypatch):
    winner, loser = open_shop(url), open_shop(url, isolation_level="REPEATABLE READ")
    loser.app.before_request(lambda: loser.db.session.execute(sa.select(1)).close())
    read, races = SQLAlchemyStore.read_pair, [True]

    def read_and_be_overtaken(store, *names):
        found = read(store, *names)
        if races and races.pop():
            with ThreadPoolExecutor(1) as elsewhere:
                assert fate(elsewhere.submit(send, winner.client).result()) == 201
        return found

    monkeypatch.setattr(SQLAlchemyStore, "read_pair", read_and_be_overtaken)
    assert (fate(send(loser.client)), races, loser.saved()) == ("replayed", [], [0])


@pytest.mark.parametrize(("url", "added"), [("psycopg", 5), ("pymysql", 8)], indirect=["url"])
def test_the_round_trips_that_it_adds(open_shop, url, added):
    with Proxy(sa.make_url(url).port) as proxy:
        shop, numbers, trips = open_shop(proxy.reroute(url)), iter(range(100)), {}
        shop.view = lambda: shop.add(next(numbers)) or shop.db.session.commit()
        shop.app.add_url_rule("/bare", "bare", lambda: shop.view() or ("", 201), methods=["POST"])
        for path in "/", "/bare":
            for key in range(12):  # The least leaves out connecting, preparing and sweeping.
                proxy.round_trips = 0
                assert fate(send(shop.client, path, str(key))) == 201
                trips[path] = min(trips.get(path, 100), proxy.round_trips)
        assert trips["/"] - trips["/bare"] == added


@on_every_driver
def test_a_step_commits_with_its_checkpoint_or_not_at_all(open_shop, url):
    shop, failures = open_shop(url), [True]

    @step(transaction=True)
    def save(number):
        shop.add(number)
        shop.db.session.commit()
        if number == 2 and failures and failures.pop():
            raise RuntimeError

    @shop.app.post("/steps")
    @idempotent(transaction=False, resumable=True)
    def steps():
        return [save(1), save(2)], 201

    assert (fate(send(shop.client, "/steps")), shop.saved()) == (500, [1])
    assert (twice(shop.client, "/steps"), shop.saved()) == ([201, "replayed"], [1, 2])
