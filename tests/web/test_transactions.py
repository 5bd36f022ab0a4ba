"""Views that write to a database, with an ordinary claim and with ``transaction=True``."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import Flask, abort, g, request
from flask_cors import CORS
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import orm

from flask_idem import RUN_AGAIN, ConfigurationError, Idempotency, IdempotencyError, current_claim, idempotent
from flask_idem.stores import SQLAlchemyStore
from flask_idem.testing import crash, race

from .helpers import fate, make_app, send, twice

UNKNOWN = "outcome_unknown"


def fail():
    raise RuntimeError


@pytest.fixture
def open_shop(tmp_path, patient_stores):
    shops = []

    def open_shop(url, *, engine_options=None, **options):
        app, db = Flask(__name__), SQLAlchemy()
        app.config["SQLALCHEMY_DATABASE_URI"] = url
        app.config["SQLALCHEMY_BINDS"] = {"archive": f"sqlite:///{tmp_path / 'archive.sqlite3'}"}
        app.config["SQLALCHEMY_ENGINE_OPTIONS"] = engine_options or {}

        class Order(db.Model):
            id = db.Column(db.Integer, primary_key=True)

        class Copy(db.Model):
            __bind_key__ = "archive"
            id = db.Column(db.Integer, primary_key=True)

        db.init_app(app)
        idem = Idempotency(app, **{"store": SQLAlchemyStore(db), **options})
        with app.app_context():
            db.create_all()
            engines = dict(db.engines)

        def place(model=Order):
            db.session.add(order := model())
            db.session.commit()
            return {"id": order.id}, 201, {"X-Order": order.id}

        def rows(table="order", bind=None):
            outside = sa.create_engine(engines[bind].url, poolclass=sa.NullPool)
            with outside.connect() as connection:
                return connection.scalar(sa.select(sa.func.count()).select_from(sa.table(table)))

        def cover(view, **options):
            app.add_url_rule("/", "view", idempotent(**options)(lambda: view()), methods=["POST"])

        shop = SimpleNamespace(app=app, db=db, Order=Order, Copy=Copy, place=place, rows=rows, cover=cover)
        shop.client, shop.engines, shop.idem = app.test_client(), engines, idem
        shops.append(shop)
        return shop

    yield open_shop
    for shop in shops:
        shop.app.extensions["idem"].keyspace.store.close() if hasattr(shop.app.extensions["idem"], "coverage") else None
        for engine in shop.engines.values():
            assert engine.pool.checkedout() == 0
            engine.dispose()


@pytest.fixture
def shop(open_shop, database_url):
    return open_shop(database_url, transaction=True)


@pytest.fixture
def cached(open_shop, new_store_url):
    """A shop whose keys are not in its database."""
    return open_shop(new_store_url("sqlalchemy-sqlite"), store="memory://", on_error="release")


def test_a_failure_after_a_commit_keeps_the_key(cached):
    endings = {"raise": fail, "5xx": lambda: ("no", 503), "abort": lambda: abort(500), "4xx": lambda: ("no", 403)}
    cached.cover(lambda: cached.place() and endings[current_claim.key]())
    assert [twice(cached.client, key=key)[1] for key in endings] == [UNKNOWN, UNKNOWN, UNKNOWN, "replayed"]


@pytest.mark.parametrize(
    ("statement", "ending", "expected"),
    [
        ('/* note */ INSERT INTO "order" VALUES (NULL)', "commit", UNKNOWN),
        ('WITH one AS (SELECT 1) INSERT INTO "order" SELECT * FROM one', "commit", UNKNOWN),
        ('INSERT INTO "order" VALUES (NULL)', "autocommit", UNKNOWN),
        ('INSERT INTO "order" VALUES (NULL)', "rollback", 500),
        ('-- note\n select * from "order"', "commit", 500),
        ("WITH one AS (SELECT 1) SELECT * FROM one", "commit", 500),
    ],
)
def test_only_committed_writes_count(cached, statement, ending, expected):
    def view():
        with cached.db.engine.connect() as connection:
            if ending == "autocommit":
                connection.execution_options(isolation_level="AUTOCOMMIT")
            connection.exec_driver_sql(statement)
            connection.commit() if ending == "commit" else connection.rollback()
        fail()

    cached.cover(view)
    assert twice(cached.client) == [500, expected]


def test_commits_by_hooks_and_handlers_do_not_count(cached):
    cached.app.before_request(lambda: cached.place() and None)
    cached.app.register_error_handler(RuntimeError, lambda error: (cached.place()[0], 500))
    cached.cover(fail)
    assert twice(cached.client) == [500, 500]


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_hook_that_commits_what_the_view_left_pending(cached, rolls_back):
    def handler(error):
        if rolls_back:
            cached.db.session.rollback()
        return cached.place()[0], 502

    cached.app.register_error_handler(RuntimeError, handler)
    cached.cover(lambda: cached.db.session.add(cached.Order()) or fail())
    assert twice(cached.client) == [502, 502 if rolls_back else UNKNOWN]


def test_a_view_may_begin_its_own_transaction(shop):
    def view():
        with shop.db.session.begin():
            shop.db.session.add(shop.Order())
        return str(shop.rows())

    shop.cover(view)
    assert (send(shop.client).text, shop.rows()) == ("0", 1)


def test_an_isolation_level_is_never_silently_ignored(open_shop, new_store_url):
    shop = open_shop(new_store_url("postgresql"), transaction=True)
    shop.app.testing = True
    shop.cover(lambda: shop.db.session.connection(execution_options={"isolation_level": "SERIALIZABLE"}))
    with pytest.raises(sa.exc.InvalidRequestError, match="isolation_level"):
        send(shop.client)


def test_a_hooks_write_that_nobody_commits_is_not_saved_by_a_4xx(shop):
    shop.app.before_request(lambda: shop.db.session.execute(sa.insert(shop.Order)).close())
    shop.cover(lambda: abort(403))
    assert (fate(send(shop.client)), shop.rows()) == (403, 0)


def test_writes_claim_and_response_commit_together(shop):
    def view():
        shop.place()
        answer = shop.place()
        shop.db.session.add(shop.Order())
        shop.db.session.flush()
        assert (shop.rows(), shop.rows("idem_keys")) == (0, 0)
        return answer

    shop.cover(view)
    assert twice(shop.client) == [201, "replayed"]
    assert (shop.rows(), shop.rows("idem_keys")) == (2, 2)  # The record, and its pointer.


def test_the_client_hears_nothing_before_the_commit(shop):
    shop.cover(shop.place)
    seen = []
    with shop.app.test_request_context(method="POST", headers={"Idempotency-Key": "k"}) as context:
        environ = context.request.environ
    shop.app(environ, lambda status, headers: seen.append((status, shop.rows()))).close()
    assert seen == [("201 CREATED", 1)]


@pytest.mark.parametrize(("ending", "status"), [(fail, 500), (lambda: ("no", 503), 503), (lambda: None, 500)])
def test_a_failure_leaves_no_claim_and_no_write(shop, ending, status):
    shop.cover(lambda: shop.place() and ending())
    assert twice(shop.client) == [status, status]
    assert (shop.rows(), shop.rows("idem_keys")) == (0, 0)


@pytest.mark.parametrize("transaction", [False, True])
@pytest.mark.parametrize("ending", [lambda: ("declined", 402), lambda: current_claim.release() or abort(409)])
def test_a_4xx_after_a_commit_is_replayed(shop, ending, transaction):
    shop.cover(lambda: shop.place() and ending(), transaction=transaction)
    assert [fate(send(shop.client)) for _ in range(3)][1:] == ["replayed"] * 2
    assert shop.rows() == 1


@pytest.mark.parametrize("transaction", [False, True])
def test_a_4xx_after_a_write_that_was_rolled_back_gives_the_key_back(shop, transaction):
    def view():
        shop.db.session.execute(sa.insert(shop.Order))
        shop.db.session.rollback()
        shop.db.session.commit()
        abort(409)

    shop.cover(view, transaction=transaction)
    assert twice(shop.client) == [409, 409]


def test_an_exception_rolls_back_even_if_its_own_handler_answers_with_a_4xx(shop):
    shop.app.register_error_handler(RuntimeError, lambda error: ("no", 422))
    shop.cover(lambda: shop.place() and fail())
    assert (twice(shop.client), shop.rows()) == ([422, 422], 0)


def test_a_failure_in_a_transaction_is_held_only_where_that_is_stated(shop):
    shop.cover(lambda: shop.place() and fail(), on_error="hold")
    assert (twice(shop.client), shop.rows()) == ([500, UNKNOWN], 0)


def test_a_rotated_api_key_in_a_transaction(shop):
    endings = iter([fail, lambda: "ok"])
    shop.cover(lambda: shop.place() and next(endings)())
    fates = [fate(send(shop.client, headers={"X-API-Key": api_key})) for api_key in "abcb"]
    assert (fates, shop.rows()) == ([500, 200, "response_unavailable", "replayed"], 1)


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
@pytest.mark.parametrize(("has_hook", "expected"), [(False, 201), (True, "in_progress")])
def test_no_view_runs_once_a_wait_for_a_pointer_has_undone_its_hooks(
    open_shop, new_store_url, monkeypatch, kind, has_hook, expected
):
    shop, waiting, rivals = open_shop(new_store_url(kind), transaction=True), threading.Event(), []
    shop.app.before_request(lambda: shop.db.session.execute(sa.insert(shop.Order)).close() if has_hook else None)
    # The rival's first pause lasts until the first request is over.
    clock = SimpleNamespace(time=time.time, sleep=lambda seconds: waiting.set() or first_is_over.wait(30))
    monkeypatch.setattr("flask_idem.web.claimant.time", clock)
    first_is_over = threading.Event()

    def post(api_key):
        return fate(send(shop.app.test_client(), headers={"X-API-Key": api_key}))

    def view():
        if rivals:
            return shop.place()
        rivals.append(pool.submit(post, "two"))
        assert waiting.wait(30)
        abort(403)

    shop.cover(view, wait=2)
    with ThreadPoolExecutor(1) as pool:
        assert post("one") == 403
        first_is_over.set()
    assert rivals[0].result() == expected
    assert (post("two"), shop.rows()) == ((201, 2) if has_hook else ("replayed", 1))


def test_a_crash_or_a_late_failure_leaves_nothing(shop):
    failures = [True]
    shop.app.after_request(lambda response: fail() if failures and failures.pop() else response)
    shop.cover(shop.place)
    assert fate(send(shop.client)) == 500
    with crash(shop.app):
        send(shop.client)
    assert twice(shop.client) == [201, "replayed"]
    assert shop.rows() == 1


def test_a_view_may_roll_back_and_go_on(shop):
    def view():
        taken = shop.place()[0]["id"]
        with pytest.raises(sa.exc.IntegrityError):
            shop.db.session.execute(sa.insert(shop.Order), {"id": taken})
        shop.db.session.rollback()
        shop.db.session.close()
        with shop.db.session.begin(), shop.db.session.begin_nested():
            shop.db.session.add(shop.Order())
        return shop.place()

    shop.cover(view)
    assert twice(shop.client) == [201, "replayed"]
    assert shop.rows() == 3


def test_objects_from_before_the_gate_stay_usable(shop):
    shop.app.before_request(lambda: setattr(g, "order", shop.db.session.get(shop.Order, 1)))
    shop.cover(lambda: shop.db.session.delete(g.order) or shop.db.session.commit() or "gone")
    with shop.app.app_context():
        shop.place()
    assert twice(shop.client) == [200, "replayed"]
    assert shop.rows() == 0


@pytest.mark.parametrize("wait", [0, 30])
def test_simultaneous_duplicates_run_once(shop, wait):
    shop.cover(shop.place, wait=wait)
    fates = [fate(response) for response in race(shop.app, lambda: send(shop.app.test_client()), 5)]
    assert fates.count(201) == shop.rows() == 1
    assert set(fates) <= ({201, "replayed"} if wait else {201, "replayed", "in_progress"})


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_duplicate_is_refused_while_the_transaction_is_open(open_shop, new_store_url, kind):
    shop = open_shop(new_store_url(kind), transaction=True)
    with ThreadPoolExecutor(1) as pool:
        shop.cover(lambda: fate(pool.submit(send, shop.app.test_client()).result()))
        assert send(shop.client).text == "in_progress"


@pytest.mark.parametrize("transaction", [False, True])
def test_requests_that_hold_the_whole_pool_do_not_deadlock(open_shop, new_store_url, transaction):
    pool = {"pool_size": 2, "max_overflow": 0, "pool_timeout": 5}
    shop, both = open_shop(new_store_url("postgresql"), engine_options=pool), threading.Barrier(2, timeout=30)
    shop.app.before_request(lambda: shop.db.session.execute(sa.select(1)).close())
    shop.app.before_request(lambda: None if both.wait() in (0, 1) else fail())
    shop.cover(shop.place, transaction=transaction)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda key: fate(send(shop.app.test_client(), key=key)), "ab")) == [201, 201]


def test_a_commit_that_fails_is_an_error_without_the_views_headers(open_shop, new_store_url):
    shop = open_shop(new_store_url("postgresql"), transaction=True)
    with shop.engines[None].begin() as connection:
        connection.exec_driver_sql("CREATE TABLE seats (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    seats = iter(["(1), (1)", "(1), (2)"])
    shop.cover(lambda: shop.db.session.execute(sa.text(f"INSERT INTO seats VALUES {next(seats)}")) and shop.place())
    CORS(shop.app)
    response = send(shop.client, headers={"Origin": "https://page.example"})
    assert (fate(response), "X-Order" in response.headers, shop.rows()) == ("store_unavailable", False, 0)
    assert response.access_control_allow_origin == "https://page.example"
    assert "Retry-After" in response.access_control_expose_headers
    assert twice(shop.client) == [201, "replayed"]


@pytest.mark.parametrize(("end", "retry", "rows"), [("commit", "replayed", 1), ("rollback", 402, 0)])
def test_a_two_phase_commit_is_work(open_shop, new_store_url, end, retry, rows):
    def view():
        with sa.orm.Session(shop.db.engine, twophase=True) as session:
            session.execute(sa.insert(shop.Order))
            getattr(session, end)()
        return "", 402

    shop = open_shop(new_store_url("mariadb"), store="memory://")
    shop.cover(view)
    assert (twice(shop.client), shop.rows()) == ([402, retry], rows)


def test_a_commit_that_escapes_keeps_the_key_when_the_view_fails(open_shop, new_store_url):
    shop = open_shop(new_store_url("postgresql"), transaction=True)

    def view():
        shop.place()
        with shop.db.engine.begin() as connection:
            connection.execute(sa.insert(shop.Order))
        fail()

    shop.cover(view)
    assert twice(shop.client) == [500, UNKNOWN]
    assert shop.rows() == 1


def test_after_commit_hooks_fire_before_the_real_commit(shop):
    seen = []
    sa.event.listen(shop.db.session, "after_commit", lambda session: seen.append(shop.rows()))
    shop.cover(shop.place)
    send(shop.client)
    assert (seen, shop.rows()) == ([0], 1)


def test_keep_and_recover(shop):
    answers = iter([None, RUN_AGAIN])

    def view():
        answer = shop.place()
        return answer if current_claim.attempt > 1 else current_claim.keep() or fail()

    shop.cover(view, recover=lambda: next(answers))
    assert [fate(send(shop.client)) for _ in range(4)] == [500, UNKNOWN, 201, "replayed"]
    assert shop.rows() == 1


def test_a_plain_scoped_session(database_url):
    engine = sa.create_engine(database_url)
    session = orm.scoped_session(orm.sessionmaker(engine))
    orders = sa.Table("orders", sa.MetaData(), sa.Column("n", sa.Integer))
    orders.create(engine)
    app, endings = make_app(store=SQLAlchemyStore(engine, session=session)), iter([fail, lambda: "ok"])

    @app.post("/")
    @idempotent(transaction=True)
    def view():
        session.execute(orders.insert().values(n=1))
        session.commit()
        return next(endings)()

    assert [fate(send(app.test_client())) for _ in range(3)] == [500, 200, "replayed"]
    assert session.execute(orders.select()).all() == [(1,)]
    session.remove()
    engine.dispose()


OBSTACLES = {
    "store": "not an SQLAlchemyStore",
    "database": "in another database",
    "stream": "is streamed",
    "bind": "writes to another database",
}


@pytest.fixture(params=OBSTACLES)
def obstacle(request, open_shop, database_url, tmp_path):
    stores = {"store": "memory://", "database": f"sqlite+pysqlite:///{tmp_path / 'other.sqlite3'}"}
    shop = open_shop(
        database_url, transaction=True, **{"store": stores[request.param]} if request.param in stores else {}
    )

    def view():
        if request.param == "bind":
            shop.db.session.add(shop.Copy())
        answer = shop.place()
        return (iter("ok"), 201) if request.param == "stream" else answer

    return shop, view, OBSTACLES[request.param]


def test_a_transaction_that_was_asked_for_and_cannot_work_is_an_error(obstacle):
    shop, view, message = obstacle
    shop.app.testing = True
    shop.cover(view, transaction=True)
    with pytest.raises(ConfigurationError, match=message):
        send(shop.client)
    assert shop.rows() == shop.rows("copy", "archive") == 0


def test_an_inherited_one_falls_back_and_says_so(obstacle, caplog):
    shop, view, message = obstacle
    shop.cover(view)
    assert twice(shop.client) == twice(shop.client, key="other") == [201, "replayed"]
    assert shop.rows() == 2
    assert caplog.text.count(message) == 1


def test_a_model_in_the_environ_counts_though_its_commit_has_expired_it(cached):
    def middleware(environ, start_response, inner=cached.app.wsgi_app):
        with cached.app.app_context():
            environ["shop.order"] = cached.db.session.get(cached.Order, int(environ["HTTP_X_N"]))
        return inner(environ, start_response)

    with cached.app.app_context():
        cached.place(), cached.place()
    cached.app.wsgi_app = middleware
    cached.cover(lambda: cached.db.session.add(request.environ["shop.order"]) or cached.place())
    assert [fate(send(cached.client, headers={"X-N": n})) for n in "121"] == [201, "response_unavailable", "replayed"]


def test_what_the_handler_of_a_refusal_commits_is_not_the_views_work(cached):
    def view():
        raise IdempotencyError("in_progress")

    cached.app.register_error_handler(IdempotencyError, lambda error: (cached.place()[0], 409))
    cached.cover(view)
    assert (twice(cached.client), [key.state for key in cached.idem.keys(None)]) == ([409, 409], [])
