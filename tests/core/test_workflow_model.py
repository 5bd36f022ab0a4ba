"""A workflow, its callers and its resumers against a model, with kills, stalled workers and a bad network."""

import logging
import os
import random
import time
from contextlib import contextmanager, suppress
from contextvars import Context
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from flask import Flask, abort
from werkzeug.exceptions import UnprocessableEntity

from flask_idem import Idempotency, IdempotencyError, WorkflowPending, step
from flask_idem.core import workflows
from flask_idem.core.keeper import Keeper, keepers
from flask_idem.core.keyspace import Keyspace
from flask_idem.core.steps.log import StepLog
from flask_idem.core.workflows import OPEN, TABLE, WAITING, Ending, WorkflowClaim
from flask_idem.stores import MemoryStore, Store, StoreError, memory

from .workflow_model import Attempt, Workflow

HISTORIES = int(os.environ.get("IDEM_TEST_HISTORIES", 1000))
EVENTS, MAX_ATTEMPTS = 20, 2
LEASE, TTL, RETRY_FOR = 100, 3600, timedelta(hours=3)
#: Longer than the ttl, and than any pause between a resumer's attempts.
LONG_WAIT = 2 * TTL
FAULTS = [None] * 12 + ["down", "killed", "reply lost", "sent twice", "delayed", "sent again later"]


class Fault:
    """It befalls one write of an attempt. After "down" or "killed", nothing more reaches the store."""

    def __init__(self, kind=None, writes_before=0, attempt=None):
        self.kind, self.writes_before, self.attempt = kind, writes_before, attempt

    @property
    def is_cut_off(self):
        return self.kind in ("down", "killed") and self.writes_before < 0


class Network(Store):
    """The agenda is built on these methods, so faults befall its writes too."""

    def __init__(self):
        self.store, self.fault, self.late = MemoryStore(), Fault(), []

    def read(self, name):
        if self.fault.is_cut_off:
            raise StoreError
        return self.store.read(name)

    def scan(self, prefix):
        return self.store.scan(prefix)

    def insert(self, *args):
        return self.send(partial(self.store.insert, *args))

    def replace(self, *args):
        return self.send(partial(self.store.replace, *args))

    def delete(self, *args):
        return self.send(partial(self.store.delete, *args))

    def send(self, write):
        fault = self.fault
        fault.writes_before -= 1
        if not (fault.is_cut_off or (fault.kind and fault.writes_before == -1)):
            return write()
        fault.attempt.is_troubled = True
        if fault.kind in ("delayed", "sent again later"):
            self.late.append(write)
        if fault.is_cut_off or fault.kind == "delayed":
            raise StoreError
        reply = write()
        if fault.kind == "reply lost":
            raise StoreError
        return write() if fault.kind == "sent twice" else reply


class ProviderError(Exception):
    pass


class OwnFailure(Exception):
    pass


class World:
    """One app for all histories, with a clock of its own. A stalled attempt has other events happen inside its code."""

    def __init__(self, monkeypatch):
        self.now, self.network = time.time(), Network()
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(memory, "_now", lambda: self.now)
        monkeypatch.setattr(logging.getLogger("flask_idem"), "disabled", True)
        # The events play the keeper's part, so that its work comes at any moment.
        keeper = Keeper()
        keeper.endings = keeper.tidying = SimpleNamespace(add=self.queue)
        keeper.flush = lambda: None
        monkeypatch.setitem(keepers, os.getpid(), keeper)
        self.app = Flask(__name__)
        self.idem = Idempotency(self.app, store=self.network)
        self.sell = self.declare()

    def declare(self):
        repeatable = partial(step, repeatable=timedelta(days=365))

        @repeatable
        def call_provider(name: str) -> None:
            with self.keeping_assertions():
                self.model.step_runs(name)
                self.may_stall()
            self.may_end({"setback": 0.3, "kill": 0.08})

        @partial(repeatable, retry_for=RETRY_FOR)
        def pay_out() -> None:
            with self.keeping_assertions():
                self.model.step_runs("pay_out")
            if self.dice.random() < 0.8:
                self.attempt.ending = "postponed"
                raise ProviderError("refused")

        @self.idem.workflow("sale", key=lambda: "sale", lease=LEASE, ttl=TTL, max_attempts=MAX_ATTEMPTS)
        @self.keeping_assertions()
        def sell() -> str:
            self.model.begin(self.attempt)
            self.may_stall()
            self.may_end({"early failure": 0.2, "early abort": 0.03, "kill": 0.05})
            call_provider("charge")
            try:
                pay_out()
            except ProviderError as error:
                assert error.args == ("refused",)
                self.attempt.ending = "setback"
                call_provider("refund")
            else:
                assert not self.model.has_refunded
            self.may_stall()
            self.may_end({"failure": 0.55, "abort": 0.1})
            self.attempt.ending = "result"
            return "sold"

        return sell

    @contextmanager
    def keeping_assertions(self):
        """A resumer would take a failed assertion for the workflow's own exception, and only log it."""
        try:
            yield
        except AssertionError as error:
            self.broken = self.broken or error
            raise

    def may_end(self, chances):
        [ending] = self.dice.choices([*chances, None], [*chances.values(), 1 - sum(chances.values())])
        if ending is not None:
            self.attempt.ending = ending
            if ending.endswith("abort"):
                abort(422)
            raise {"setback": ProviderError, "kill": SystemExit}.get(ending, OwnFailure)

    def may_stall(self):
        if not self.is_stalled and self.dice.random() < 0.05:
            self.is_stalled = True
            for _ in range(3):
                self.something_happens()
            self.is_stalled = False
            self.model.may_be_leased = True  # Its next checkpoint renews its lease.

    def queue(self, chore):
        if not (self.network.fault.kind == "killed" and self.network.fault.is_cut_off):
            self.chores.append(chore)
        return True

    def history(self, seed):
        self.dice, self.model = random.Random(seed), Workflow(MAX_ATTEMPTS)
        self.network.store, self.network.late = MemoryStore(), []
        self.chores, self.story = [], []
        self.attempt, self.is_stalled, self.broken = None, False, None
        for _ in range(EVENTS):
            self.something_happens()
            if self.model.states == {"done"} and self.dice.random() < 0.5:
                return

    def something_happens(self):
        weights = {self.call: 3, self.look: 3, self.leases_lapse: 2}
        if not self.is_stalled and "done" not in self.model.states:  # A workflow that is done would expire.
            weights[self.long_wait] = 3
        if self.chores:
            weights[self.repair] = 2
        if self.network.late:
            weights[self.late_write_arrives] = 2
        [event] = self.dice.choices(list(weights), list(weights.values()))
        self.story.append(event.__name__)
        outer = self.attempt, self.network.fault
        self.network.fault = Fault()
        try:
            Context().run(self.in_app, event)
        finally:
            self.attempt, self.network.fault = outer

    def in_app(self, event):
        with self.app.app_context():
            event()
            self.network.fault = Fault()
            self.check()

    def call(self):
        self.make(Attempt(by_resumer=False), self.what_a_caller_is_told)

    def look(self, **when):
        self.make(Attempt(by_resumer=True), self.resume, **when)

    def make(self, attempt, action, **when):
        must_begin = self.model.must_begin(attempt, **when)
        self.attempt = attempt
        fault = self.network.fault = Fault(self.dice.choice(FAULTS), self.dice.randrange(7), attempt)
        told = action()
        self.story.append(f"  {attempt}, fault: {fault.kind}, told: {told}")
        if self.broken:
            raise self.broken
        assert attempt.has_begun or attempt.is_troubled or not must_begin, "An attempt that was owed was not made."
        self.model.end(attempt, None if fault.kind == "killed" and fault.is_cut_off else told)

    def what_a_caller_is_told(self):
        try:
            assert self.sell() == "sold"
        except UnprocessableEntity:
            pass
        except WorkflowPending:
            return "pending"
        except IdempotencyError as refusal:
            return "unavailable" if refusal.reason == "store_unavailable" else "failure"
        except (OwnFailure, ProviderError):
            return "failure"
        except SystemExit:
            return None
        return "answer"

    def resume(self):
        with suppress(StoreError):
            self.idem.resume()

    def leases_lapse(self, seconds=1.5 * LEASE):
        self.now += seconds
        self.model.leases_lapse(writes_are_on_their_way=bool(self.chores or self.network.late))

    def long_wait(self):
        self.leases_lapse(LONG_WAIT)
        if self.dice.random() < 0.7:
            self.look(after_every_pause=True)

    def repair(self):
        chore = self.chores.pop(self.dice.randrange(len(self.chores)))
        if chore.run() is not None:
            self.chores.append(chore)

    def late_write_arrives(self):
        write = self.network.late.pop(self.dice.randrange(len(self.network.late)))
        write()
        if write.func.__name__ == "insert":
            self.model.first_write_arrives_late()

    def check(self):
        key = next(iter(self.idem.keys()), None)
        if key is None or key.state == "done":
            state = "done" if key else "absent"
        else:
            state = "waiting" if key.failure_was_seen else "open"
        assert state in self.model.states
        if state == "open" and self.model.is_owed_a_resumer:
            assert key.id in [appointment.name for appointment in Keyspace(self.network).due.within()]


def drive(monkeypatch):
    world = World(monkeypatch)
    for seed in range(HISTORIES):
        try:
            world.history(seed)
        except AssertionError as error:
            raise AssertionError("\n".join([f"In the history with the seed {seed}:", *world.story])) from error


def test_workflows_keep_the_promises(monkeypatch):
    drive(monkeypatch)


def assert_noticed(monkeypatch):
    with pytest.raises(AssertionError, match="In the history"):
        drive(monkeypatch)


# Nothing is postponed, and no code is a misfit, before a step has begun. After an answer, nothing is left to count.
UNREACHABLE = [(Ending.POSTPONED, "untouched"), (Ending.MISFIT, "untouched"), (Ending.ANSWER, "counts")]
CELLS = [(ending, column) for ending in Ending for column in workflows.Row._fields]


@pytest.mark.parametrize(
    ("ending", "column"),
    [cell for cell in CELLS if cell not in UNREACHABLE],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_model_notices_a_wrong_cell_in_the_table(monkeypatch, ending, column):
    wrong = {True: False, False: True, OPEN: WAITING}.get(getattr(TABLE[ending], column), OPEN)
    monkeypatch.setitem(TABLE, ending, TABLE[ending]._replace(**{column: wrong}))
    assert_noticed(monkeypatch)


def test_the_model_notices_a_failure_that_is_told_before_the_store_knows(monkeypatch):
    save_as_seen = workflows._save_as_seen
    monkeypatch.setattr(workflows, "_save_as_seen", lambda run, claim: save_as_seen(run, claim) or True)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_resumer_that_goes_on_after_a_seen_failure(monkeypatch):
    monkeypatch.setattr("flask_idem.functions.keys.why_stuck", lambda record: None)
    assert_noticed(monkeypatch)


def test_the_model_notices_an_appointment_that_is_made_only_at_the_end(monkeypatch):
    schedule = WorkflowClaim._schedule
    monkeypatch.setattr(WorkflowClaim, "_schedule", lambda self, delay: self.has_ended and schedule(self, delay))
    assert_noticed(monkeypatch)


def test_the_model_notices_an_open_workflow_that_expires(monkeypatch):
    monkeypatch.setattr(Network, "longest_ttl", TTL)
    assert_noticed(monkeypatch)


def test_the_model_notices_that_a_callers_attempts_are_counted(monkeypatch):
    successor_of = WorkflowClaim.successor_of

    def counting(self, found):
        successor = successor_of(self, found)
        successor.progress.attempts_left -= not self.by_resumer
        return successor

    monkeypatch.setattr(WorkflowClaim, "successor_of", counting)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_payout_after_a_refund(monkeypatch):
    monkeypatch.setattr(StepLog, "put_outcomes", lambda self: None)
    monkeypatch.setattr(StepLog, "is_passed_over", lambda self, step: False)
    assert_noticed(monkeypatch)
