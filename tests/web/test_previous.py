"""Three deploys share their stores: the old settings, the new ones with previous=, and the new ones alone."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from flask import Flask, abort, request, session
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from flask_idem import (
    RUN_AGAIN,
    ConfigurationError,
    Idempotency,
    current_claim,
    idempotent,
    step,
    webhook,
)
from flask_idem.stores import MemoryStore, SQLAlchemyStore
from flask_idem.testing import crash
from tests.support.processes import free_port

from .helpers import UUID_KEY, fate, make_app, send

#: Each pair in which the second can carry on from the first. An old worker leaves a newer one's request alone.
NEIGHBOURS = [("old", "both"), ("both", "both"), ("both", "new"), ("new", "both")]
neighbours = pytest.mark.parametrize(("first", "second"), NEIGHBOURS)


def tenant():
    return request.args.get("tenant", "acme")


@pytest.fixture(params=["store", "prefix", "namespace", "scope", "no scope", "scope_by", "all"])
def deploy(request):
    """``deploy("old", view, **options)`` gives an app and its ``idem``."""
    store = MemoryStore()
    changes = {
        "store": {"store": (store, MemoryStore())},
        "prefix": {"prefix": ("idem", "shop")},
        "namespace": {"namespace": (None, "v2")},
        "scope": {"scope": (None, tenant)},
        "no scope": {"scope": (tenant, None)},
        "scope_by": {"scope_by": (["caller", "endpoint"], ["caller", "endpoint", "host"])},
    }
    changes["all"] = {name: pair for each in changes.values() for name, pair in each.items()}
    old, new = ({name: pair[side] for name, pair in changes[request.param].items()} for side in (0, 1))

    def deploy(stage, view, **options):
        app = Flask("shop")
        app.secret_key = "s" * 32
        settings = {"old": old, "both": {**new, "previous": old}, "new": new}[stage]
        app.idem = Idempotency(app, **{"store": store, **settings})
        app.add_url_rule("/", "pay", idempotent(**options)(view), methods=["POST"])
        return app

    return deploy


def post(app, key="k", **details):
    return send(app.test_client(), key=key, **details)


def fail():
    raise TimeoutError


@neighbours
def test_a_retry_is_replayed_and_a_reused_key_refused(deploy, runs, first, second):
    answer, later = post(deploy(first, runs)), deploy(second, runs)
    assert (fate(again := post(later)), again.data) == ("replayed", answer.data)
    assert (fate(post(later, json="other")), runs.count) == ("key_reused", 1)


@pytest.mark.parametrize("view", [lambda: "done", fail, lambda: session.update(user_id=7) or ""])
def test_an_old_worker_tells_a_newer_ones_retry_to_try_again(deploy, runs, view):
    client, later = deploy("both", view).test_client(), deploy("old", runs, recover=lambda: RUN_AGAIN).test_client()
    send(client)
    if cookie := client.get_cookie("session"):
        later.set_cookie("session", cookie.value)
    assert (fate(send(later)), runs.count) == ("in_progress", 0)


@pytest.mark.parametrize("deploy", ["store", "prefix", "namespace", "scope_by", "all"], indirect=True)
def test_without_previous_the_change_would_run_it_again(deploy, runs):
    assert [fate(post(deploy(stage, runs))) for stage in ("old", "new")] == [201, 201]


@pytest.mark.parametrize("stages", [("old", "new"), ("new", "old")])
@pytest.mark.parametrize("deploy", ["no scope"], indirect=True)
def test_adding_or_removing_a_scope_function_runs_nothing_twice(deploy, runs, stages):
    assert [fate(post(deploy(stage, runs))) for stage in stages] == [201, "response_unavailable"]


@neighbours
def test_a_running_key_is_in_progress(deploy, runs, first, second):
    later = deploy(second, runs)
    app = deploy(first, lambda: fate(post(later)))
    assert post(app).text == post(later).text == "in_progress"
    assert runs.count == 0


@pytest.mark.parametrize(("first", "second"), [*NEIGHBOURS, ("both", "old")])
def test_a_refused_request_frees_both_names(deploy, runs, first, second):
    assert fate(post(deploy(first, lambda: abort(400)))) == 400
    assert fate(post(deploy(second, runs), json="corrected")) == 201


@neighbours
@pytest.mark.parametrize("how", ["error", "kill"])
def test_an_unknown_key_stays_so_until_it_is_recovered(deploy, runs, first, second, how):
    derived, app = [], deploy(first, lambda: derived.append(current_claim.derive_key("pay")) or how == "kill" or fail())
    with crash(app) if how == "kill" else nullcontext():
        post(app)
    assert fate(post(deploy(second, runs))) == "outcome_unknown"
    assert fate(post(deploy(second, runs, recover=lambda: None))) == "outcome_unknown"
    assert post(deploy(second, runs, recover=lambda: current_claim.derive_key("pay"))).text == derived[0]
    assert (post(deploy(first, runs)).text, runs.count) == (derived[0], 0)


@neighbours
def test_a_rerun_happens_once_for_both(deploy, runs, first, second):
    post(deploy(first, fail))
    assert fate(post(deploy(second, runs, recover=lambda: RUN_AGAIN))) == 201
    assert (fate(post(deploy(first, runs, recover=lambda: RUN_AGAIN))), runs.count) == ("replayed", 1)


@pytest.mark.parametrize("stages", [*NEIGHBOURS, ("old", "both", "old"), ("both", "new", "both")])
def test_steps_notes_and_derived_keys_carry_over(deploy, stages):
    done, derived = [], set()

    @step
    def work(number) -> int:
        done.append(number)
        return number

    def view():
        derived.add(current_claim.derive_key("pay"))
        attempt = current_claim.notes.get("attempts", 0) + 1
        current_claim.note(attempts=attempt)
        results = [work(number) for number in range(attempt)]
        return results if attempt == len(stages) else fail()

    answers = [post(deploy(stage, view, resumable=True)) for stage in stages]
    assert answers[-1].json == done == list(range(len(stages)))
    assert len(derived) == 1


@neighbours
@pytest.mark.parametrize("action", ["settle", "release"])
def test_an_operator_acts_on_both_names(deploy, runs, first, second, action):
    post(deploy(first, fail))
    idem = (app := deploy("both", runs)).idem
    with app.app_context():
        key = next(idem.keys("unknown"))
        idem.settle(key.id, ("Paid", 201)) if action == "settle" else idem.release(key.id)
        assert list(idem.keys("unknown")) == []
    fates = [fate(post(deploy(stage, runs))) for stage in (second, "both")]
    assert (fates, runs.count) == ((["replayed"] * 2, 0) if action == "settle" else ([201, "replayed"], 1))


@neighbours
def test_a_view_that_logs_its_caller_in_does_not_run_again_for_the_new_cookie(deploy, runs, first, second):
    def sign_up():
        session["user_id"] = 7
        return runs()

    client, later = (deploy(stage, sign_up).test_client() for stage in (first, second))
    send(client)
    later.set_cookie("session", client.get_cookie("session").value)
    assert (fate(send(later)), runs.count) == ("replayed", 1)


@neighbours
@pytest.mark.parametrize("order", [1, -1], ids=["with addresses", "without"])
def test_a_tokens_pointer_does_not_stop_its_own_run_under_the_other_name(runs, first, second, order):
    old, new = ({"scope_by": ["caller", "endpoint", *more]} for more in ([], ["ip"])[::order])
    settings, store = {"old": old, "both": {**new, "previous": old}, "new": new}, MemoryStore()

    def post_to(stage, view, headers):
        app = make_app(store=store, resumable=True, **settings[stage])
        app.add_url_rule("/", "pay", idempotent(view), methods=["POST"])
        return fate(post(app, UUID_KEY, headers=headers))

    token = {"Authorization": "Bearer one"}
    assert [post_to(first, fail, token), post_to(second, runs, token)] == [500, 201]
    assert {post_to(stage, runs, {"X-API-Key": "two"}) for stage in settings} == {"response_unavailable"}


def test_a_key_is_listed_once_and_reported_once(deploy, events):
    post(app := deploy("both", fail))
    assert [type(event).__name__ for event in events] == ["KeyClaimed", "KeySettled"]
    assert len(list(app.idem.keys())) == 1
    assert app.idem.key(events[0].id).state == "unknown"


@pytest.mark.parametrize("stage", ["both", "new"])
def test_a_new_scope_function_tells_apart_callers_whom_the_old_naming_did_not(stage):
    store = MemoryStore()

    def app_for(**options):
        app = make_app(store=store, **options)
        app.post("/")(idempotent(lambda: request.environ["tenant"]))
        return app

    def ask(app, name):
        answer = post(app, environ_overrides={"tenant": name})
        return answer.text if answer.status_code == 200 else fate(answer)

    scope = {"scope": lambda: request.environ["tenant"]}
    assert ask(app_for(**scope, previous={"scope": None}), "acme") == "acme"
    later = app_for(**scope, previous={"scope": None} if stage == "both" else None)
    assert ask(later, "zeta") == ("response_unavailable" if stage == "both" else "zeta")
    assert ask(later, "acme") == "acme"


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgresql"])
def test_one_store_under_two_spellings(new_store_url, runs, kind):
    url = new_store_url(kind)
    other = url.replace("/keys", "/./keys") if kind == "sqlite" else url.replace("127.0.0.1", "localhost")
    assert other != url
    outcomes = iter([lambda: abort(400), runs, fail, runs])
    app = make_app(store=url, previous={"store": other}, recover=lambda: RUN_AGAIN)
    app.post("/")(idempotent(lambda: next(outcomes)()))
    assert [fate(post(app, key)) for key in "aaabbb"] == [400, 201, "replayed", 500, 201, "replayed"]
    for keyspace in app.extensions["idem"].keyspaces.values():
        keyspace.store.close()


@pytest.fixture
def with_database(database_url):
    dbs = []

    def deploy(view, transaction=True, **options):
        app = Flask("shop")
        app.config["SQLALCHEMY_DATABASE_URI"] = database_url
        dbs.append((app, db := SQLAlchemy(app)))
        Idempotency(app, **{"store": SQLAlchemyStore(db), **options})

        @app.post("/")
        @idempotent(transaction=transaction)
        def order():
            db.session.execute(text("INSERT INTO orders VALUES (1)"))
            db.session.commit()
            return view()

        return app

    def execute(statement):
        with dbs[0][0].app_context(), dbs[0][1].engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.scalar() if result.returns_rows else None

    deploy(fail)
    execute("CREATE TABLE orders (id INTEGER)")
    yield SimpleNamespace(deploy=deploy, orders=lambda: execute("SELECT count(*) FROM orders"), url=database_url)
    for app, db in dbs:
        with app.app_context():
            db.engine.dispose()
        for keyspace in app.extensions["idem"].keyspaces.values():
            keyspace.store.close()


@pytest.mark.parametrize("change", ["prefix", "store", "spelling"])
def test_a_transaction_commits_or_frees_both_names(with_database, runs, change):
    old, new = {
        "prefix": ({"prefix": "idem"}, {"prefix": "shop"}),
        "store": ({"store": MemoryStore()}, {}),
        "spelling": ({"store": with_database.url}, {}),
    }[change]
    settings = {"old": {**old, "transaction": change == "prefix"}, "both": {**new, "previous": old}, "new": new}
    apps = {stage: with_database.deploy(runs, **options) for stage, options in settings.items()}
    failing = with_database.deploy(fail, **settings["both"])
    for number, (first, second) in enumerate(NEIGHBOURS, 1):
        assert [fate(post(app, str(number))) for app in (failing, apps[first], apps[second])] == [500, 201, "replayed"]
        assert with_database.orders() == number


def test_a_previous_store_that_is_down_stops_requests_and_is_named(runs, caplog):
    app = make_app(previous={"store": f"redis://:hunter2@127.0.0.1:{free_port()}"})
    app.post("/", endpoint="pay")(idempotent(runs))
    assert (fate(post(app)), runs.count) == ("store_unavailable", 0)
    assert "The store in previous= can't be reached" in caplog.text
    listing = app.test_cli_runner().invoke(args=["idem", "routes"]).output
    assert "previous={'store': 'another'} (constructor)" in listing
    assert "hunter2" not in caplog.text + listing


def test_routes_shows_what_was_before():
    app = make_app(scope=tenant)
    app.config["IDEM_PREVIOUS"] = {"scope": None, "scope_by": "endpoint"}
    app.post("/")(idempotent(lambda: "ok"))
    (row,) = json.loads(app.test_cli_runner().invoke(args=["idem", "routes", "--json"]).output)
    assert row["options"]["previous"] == {"value": {"scope": None, "scope_by": ["endpoint"]}, "from": "config"}


def test_a_setting_that_a_view_makes_for_itself_has_not_changed_with_the_apps(runs):
    old = {"store": MemoryStore(), "namespace": "v1", "scope_by": ["caller"]}
    apps = make_app(**old), make_app(namespace="v2", previous=old)
    for app in apps:
        app.add_url_rule("/own", "own", idempotent(namespace="own")(runs), methods=["POST"])
        app.add_url_rule("/hook", "hook", webhook(key="Idempotency-Key")(runs), methods=["POST"])
    assert [fate(send(app.test_client(), "/own")) for app in apps] == [201, "replayed"]
    assert [fate(send(app.test_client(), "/hook")) for app in apps] == [201, 200]


@pytest.mark.parametrize(
    ("for_app", "for_view", "message"),
    [
        ({"previous": {"prefix": "idem"}}, {}, "changes nothing for the app"),
        ({"previous": {"store": "memory://"}}, {}, "changes nothing for the app"),
        ({"previous": {"scope": None}}, {}, "changes nothing for the app"),
        ({}, {"previous": {"scope_by": "endpoint, caller"}}, "changes nothing for POST /"),
        (
            {"previous": {"scope": None, "prefix": "old"}},
            {"scope": tenant},
            "changes nothing for the app with its 'scope'",
        ),
        ({"previous": {"ttl": 5}}, {}, "previous must be a dict with the old values of some of store, prefix"),
        ({"previous": {}}, {}, "previous must be a dict"),
        ({"previous": "redis://:hunter2@host"}, {}, "previous must be a dict"),
        ({"previous": {"store": "couchdb://:hunter2@host"}}, {}, "The store in previous has the unknown scheme"),
        ({"previous": {"prefix": "a b"}}, {}, "The prefix in previous must be"),
        ({"previous": {"scope_by": ["user"]}}, {}, "previous must be a dict"),
    ],
)
def test_a_bad_previous_fails_at_start_up(runs, for_app, for_view, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        app = make_app(**for_app)
        app.post("/", endpoint="pay")(idempotent(**for_view)(runs))
        app.extensions["idem"].resolve()
    assert "hunter2" not in str(caught.value)


def test_a_functions_own_previous_does_not_judge_the_apps():
    idem = Idempotency(app := Flask("shop"), store="memory://", scope=tenant, previous={"scope": None})
    ship = idem.once("ship", namespace="v2", previous={"namespace": None})(lambda order: order)
    with app.app_context():
        assert ship(7) == 7
