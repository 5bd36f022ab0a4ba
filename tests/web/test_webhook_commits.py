"""A @webhook marks its key before it commits, so that a kill afterwards does not have it write twice."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, current_claim, idempotent, step, webhook
from flask_idem.core.claim import Claim
from flask_idem.core.run import Run
from flask_idem.stores import SQLAlchemyStore
from flask_idem.testing import crash, store_down
from tests.support.processes import wait_until

from .helpers import fate, once_then_fine

UNKNOWN = "outcome_unknown"
INSERT = sa.text("INSERT INTO event (kind) VALUES ('paid')")


class Receiver:
    """Its view calls ``work``, which by default saves a row. The store ``"own"`` is the app's database."""

    def __init__(self, url, store="own", declare=webhook, engine_options=None, **options):
        app = self.app = Flask(__name__)
        app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=engine_options or {})
        db = self.db = SQLAlchemy(app)
        db.Table("event", sa.Column("kind", sa.String(9)))
        Idempotency(app, store=SQLAlchemyStore(db) if store == "own" else store, **options)
        self.work = self.save
        app.post("/")(declare(lambda: (self.work(), ("", 204))[1]))
        with app.app_context():
            db.create_all()
            self.engine = db.engine

    def write(self):
        self.db.session.execute(INSERT)

    def save(self):
        self.write()
        self.db.session.commit()

    def deliver(self):
        return fate(self.app.test_client().post("/", headers={"Webhook-Id": "1", "Idempotency-Key": "1"}))

    def after_crash(self):
        with crash(self.app):
            self.deliver()
        return self.deliver(), self.rows()

    def rows(self):
        with self.engine.begin() as connection:  # This would commit whatever was left on a pooled connection.
            return connection.scalar(sa.text("SELECT count(*) FROM event"))

    def close(self):
        self.app.extensions["idem"].keyspace.store.close()
        self.engine.dispose()


@pytest.fixture
def receiver(database_url, patient_stores):
    with ExitStack() as stack:

        def build(*args, **options):
            stack.callback((built := Receiver(database_url, *args, **options)).close)
            return built

        yield build


@pytest.fixture(params=["own", "redis"])
def store(request, new_store_url):
    return "own" if request.param == "own" else new_store_url("redis")


def respelled(url):
    """On SQLite this gives an ``SQLiteStore`` in the app's file."""
    return url.replace("+pysqlite", "").replace("127.0.0.1", "localhost")


def be_killed(url, store, moment):
    hook = Receiver(url, store, lease=0.3)

    def kill(*args):
        os.kill(os.getpid(), signal.SIGKILL)

    def fail_to_commit():
        hook.write()
        with pytest.MonkeyPatch.context() as patch, suppress(ZeroDivisionError):
            patch.setattr(hook.engine.dialect, "do_commit", lambda connection: connection.rollback() or 1 / 0)
            hook.db.session.commit()
        hook.db.session.rollback()

    actions = {
        "before": [hook.write],
        "during": [lambda: setattr(hook.engine.dialect, "do_commit", kill), hook.save],
        "after": [hook.save],
        "after a second try": [fail_to_commit, hook.save],
    }[moment]
    hook.work = lambda: [action() for action in (*actions, kill)]
    hook.deliver()


def after_kill(hook, url, store, moment):
    code = f"import sys, {__name__} as tests; tests.be_killed(*sys.argv[1:])"
    child = subprocess.run([sys.executable, "-c", code, url, store, moment], cwd=Path(__file__).parents[2], timeout=60)
    assert child.returncode == -signal.SIGKILL
    return wait_until(lambda: (answer := hook.deliver()) != "in_progress" and answer), hook.rows()


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "expected"), [("before", 204), ("after", UNKNOWN), ("after a second try", UNKNOWN)])
def test_a_killed_process_writes_once(receiver, database_url, store, moment, expected):
    assert after_kill(receiver(store), database_url, store, moment) == (expected, 1)


@pytest.mark.slow
@pytest.mark.parametrize("spell", [lambda url: "own", respelled], ids=["own", "respelled"])
def test_in_the_apps_database_the_mark_is_part_of_the_commit(receiver, database_url, spell):
    store = spell(database_url)
    assert after_kill(receiver(store), database_url, store, "during") == (204, 1)


def test_a_crash_after_a_commit_holds_the_key(receiver, store):
    assert receiver(store).after_crash() == (UNKNOWN, 1)


def test_a_store_may_be_the_apps_database_under_another_spelling(receiver, database_url):
    assert receiver(respelled(database_url)).after_crash() == (UNKNOWN, 1)


@pytest.mark.parametrize("scheme", ["sqlite", "sqlite+pysqlite"])
def test_a_store_may_be_another_database(receiver, tmp_path, scheme):
    assert receiver(f"{scheme}:///{tmp_path / 'other.sqlite3'}").after_crash() == (UNKNOWN, 1)


def test_a_crash_without_a_committed_write_runs_again(receiver, store):
    hook = receiver(store)
    hook.work = lambda: (hook.write(), hook.db.session.rollback(), hook.rows())
    assert hook.after_crash() == (204, 0)


def test_a_success_with_many_commits_is_confirmed(receiver, store):
    hook = receiver(store)
    hook.work = lambda: [hook.save() for _ in range(3)]
    assert (hook.deliver(), hook.deliver(), hook.rows()) == (204, 200, 3)


@pytest.mark.parametrize("way", ["autocommit", "text", "hook", "note"])
def test_other_ways_to_commit(receiver, way):
    hook = receiver(engine_options={"isolation_level": "AUTOCOMMIT"} if way == "autocommit" else {})
    session = hook.db.session
    if way == "hook":
        hook.app.after_request(lambda response: session.commit() or response)
    then = {
        "text": lambda: session.execute(sa.text("COMMIT")),
        "note": lambda: session.commit() or current_claim.note(saved=True),
    }
    hook.work = lambda: (hook.write(), then.get(way, bool)())
    assert hook.after_crash() == (UNKNOWN, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"declare": webhook(on_crash="rerun")},
        {"declare": idempotent(on_crash="rerun")},
        {"on_crash": "rerun"},
        {"declare": webhook(on_crash="hold")},
        {"declare": webhook(resumable=True)},
        {"declare": webhook(transaction=True)},
        {"mode": "observe"},
    ],
)
def test_nothing_is_marked_where_the_app_has_chosen(receiver, options, monkeypatch):
    monkeypatch.setattr(Run, "_mark", lambda *args: 1 / 0)
    hook = receiver(**options)
    assert (hook.deliver(), hook.rows()) == (204, 1)


def test_an_app_wide_hold_does_not_turn_the_mark_off(receiver):
    assert receiver(on_crash="hold").after_crash() == (UNKNOWN, 1)


@pytest.mark.parametrize("transaction", [False, True])
def test_a_steps_commit_is_left_to_its_checkpoint(receiver, transaction):
    hook = receiver()
    hook.work = step(lambda: hook.save(), name="save", transaction=transaction)
    assert hook.after_crash() == (204, 1)


@pytest.mark.parametrize("way", ["session", "engine", "autocommit"])
def test_without_the_mark_there_is_no_commit(receiver, new_store_url, way):
    autocommit = {"isolation_level": "AUTOCOMMIT"} if way == "autocommit" else {}
    hook = receiver(new_store_url("redis"), engine_options=autocommit)

    def save_in_an_outage():
        with store_down(hook.app), suppress(Exception), hook.engine.connect() as connection:
            (connection.execute(INSERT), connection.commit()) if way == "engine" else hook.save()

    hook.work = save_in_an_outage
    assert (hook.deliver(), hook.rows(), hook.rows(), hook.rows()) == ("store_unavailable", 0, 0, 0)
    hook.work = hook.save
    assert (hook.deliver(), hook.rows()) == (204, 1)


def test_a_hooks_commit_without_the_mark_is_an_ordinary_error(receiver, new_store_url):
    hook = receiver(new_store_url("redis"))

    def commit_in_an_outage():
        with store_down(hook.app):
            hook.db.session.commit()

    trouble = once_then_fine(commit_in_an_outage)
    hook.app.after_request(lambda response: trouble() or response)
    hook.work = hook.write
    assert (hook.deliver(), hook.rows()) == (500, 0)


@pytest.fixture
def claims(monkeypatch):
    seen, acquire = [], Claim.acquire
    monkeypatch.setattr(Claim, "acquire", lambda claim: seen.append(claim) or acquire(claim))
    return seen


def test_a_stalled_delivery_that_was_taken_over_does_not_commit(receiver, store, idle_keeper):
    hook = receiver(store, lease=0.05)

    def stall():
        hook.work = hook.save
        other = threading.Thread(target=wait_until, args=[lambda: hook.deliver() == 204])
        other.start()
        other.join()
        hook.save()

    hook.work = stall
    assert (hook.deliver(), hook.rows()) == ("in_progress", 1)


@pytest.mark.parametrize("isolation", [None, "SERIALIZABLE"])
def test_a_renewal_during_the_transaction_neither_blocks_nor_undoes_the_mark(receiver, claims, isolation):
    hook = receiver(engine_options={"isolation_level": isolation} if isolation else {})
    states = []

    def work():
        renewal = threading.Thread(target=claims[0].renew)
        hook.write()
        renewal.start()
        time.sleep(0.1)  # On SQLite the renewal is now waiting for this transaction.
        hook.db.session.commit()
        renewal.join()
        with hook.engine.connect() as connection:
            states.extend(connection.scalars(sa.text("SELECT state FROM idem_keys WHERE state IS NOT NULL")))

    hook.work = work
    assert (hook.deliver(), states, claims[0].is_lost, hook.deliver()) == (204, ["unknown"], False, 200)


def test_a_snapshot_from_before_the_claim_does_not_stop_the_commit(receiver, database_url):
    hook = receiver(engine_options={} if "sqlite" in database_url else {"isolation_level": "REPEATABLE READ"})
    hook.app.before_request(lambda: hook.db.session.execute(sa.text("SELECT * FROM event")).close())
    assert hook.after_crash() == (UNKNOWN, 1)


def test_a_transaction_that_cannot_see_the_stores_table_still_commits(new_store_url):
    hook = Receiver(new_store_url("postgresql"))
    session = hook.db.session
    hook.work = lambda: (hook.write(), session.execute(sa.text("SET LOCAL search_path = tenant")), session.commit())
    assert hook.after_crash() == (UNKNOWN, 1)
    hook.close()


@pytest.mark.parametrize("is_down", [False, True])
def test_a_two_phase_commit_is_marked_before_it_is_prepared(new_store_url, is_down):
    hook = Receiver(new_store_url("mariadb"))

    def work():
        with store_down(hook.app) if is_down else ExitStack(), sa.orm.Session(hook.engine, twophase=True) as session:
            session.execute(INSERT)
            session.commit()

    hook.work = work
    if is_down:
        # SQLAlchemy 2.0.30 replaces any exception from a prepare with an error of its own.
        assert hook.deliver() in ("store_unavailable", 500)
        assert hook.rows() == 0
    else:
        assert hook.after_crash() == (UNKNOWN, 1)
    hook.close()


@pytest.mark.parametrize(("store_first", "expected"), [(True, (204, 1, 1)), (False, ("store_unavailable", 0, 0))])
def test_a_second_database_commits_after_the_stores_sqlite_file(new_store_url, tmp_path, store_first, expected):
    hook = Receiver(new_store_url("sqlalchemy-sqlite"), engine_options={"connect_args": {"timeout": 0.5}})
    other = Receiver(f"sqlite:///{tmp_path / 'other.sqlite3'}")

    def work():
        hook.save() if store_first else hook.write()
        with other.engine.begin() as connection:
            connection.execute(INSERT)

    hook.work = work
    assert (hook.deliver(), hook.rows(), other.rows()) == expected
    hook.close()
    other.engine.dispose()


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_autocommit_may_be_set_on_the_driver(new_store_url, kind):
    hook = Receiver(new_store_url(kind), engine_options={"connect_args": {"autocommit": True}})
    assert hook.after_crash() == (UNKNOWN, 1)
    hook.close()
