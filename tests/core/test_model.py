"""Runs and their steps on each store, against a model of the promises, with stalled workers and a bad network."""

import os
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from flask_idem.core import endings, outages, pointers
from flask_idem.core.claim import Answer, Claim, ClaimLostError
from flask_idem.core.endings import Effect, Ending, Fate, Terms
from flask_idem.core.halts import Halt
from flask_idem.core.keeper import Keeper, keepers
from flask_idem.core.keyspace import Keyspace
from flask_idem.core.pointers import Pointer
from flask_idem.core.record import Record, data_of
from flask_idem.core.run import Run
from flask_idem.core.steps import pages, recalling
from flask_idem.core.steps import taking as steps
from flask_idem.core.steps.log import StepLog
from flask_idem.core.steps.results import Codec
from flask_idem.core.steps.spec import REPEAT_SECONDS, Spec
from flask_idem.stores import MemoryStore, Store, StoreError
from flask_idem.stores.database_writes import DatabaseWrites
from flask_idem.stores.summary import TOKEN_BYTES
from tests.support.records import unpack

from .claims import Listener
from .model import Failed, Model, NoReply, Sender, Try

# No run takes a lease of real time, or has a ttl of leases.
LEASE, TTL = 1000, 1_000_000
POLICIES = {
    "default": {},
    "rerun": {"rerun": True},
    "webhook": {"rerun": True, "on_error": Fate.GIVE_BACK},
    "resumable": {"resumable": True},
    "recover": {"recover": True},
    "transaction": {"allows_steps": False},
    "transaction that holds": {"allows_steps": False, "on_rollback": Fate.HOLD},
}
# A history has one of these casts. Each member has a name for the key, and is verified in some way or not at all.
CASTS = [
    {"api key": "", "rotated api key": ""},
    {"ann": "login", "bob": "login", "guest": ""},
    {"ann": "login", "ann with a token": "jwt", "guest": ""},
]
BODIES = (b"a", b"b")
CODEC = Codec(lambda: None, "a step")
STEPS, HISTORIES = 4, int(os.environ.get("IDEM_TEST_HISTORIES", 1000))
OWN_FUNCTION = partial(id)
STEP_KINDS = ("once", "repeatable", "transaction")
FAULTS = [None] * 10 + ["down", "reply lost", "sent twice", "delayed", "sent again later"]
SETTINGS = settings(
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


class Network(Store):
    """Stands before a store. ``fault`` befalls the next write that would change a record."""

    fault = None

    def __init__(self, store, records):
        self.store, self.records, self.late = store, records, []

    def transaction_obstacle(self):
        return None

    def read(self, name):
        if self.fault == "down":
            raise ConnectionError
        return self.store.read(name)

    def insert(self, name, *rest):
        return self.send(name, None, partial(self.store.insert, name, *rest))

    def replace(self, name, token, *rest):
        return self.send(name, token, partial(self.store.replace, name, token, *rest))

    def delete(self, name, token):
        return self.send(name, token, partial(self.store.delete, name, token))

    def send(self, name, token, write):
        entry = self.fault and self.read(name)
        if not self.fault or name not in self.records or (entry and entry.value[:TOKEN_BYTES]) != token:
            return write()
        fault, self.fault = self.fault, None
        if fault in ("delayed", "sent again later"):
            self.late.append(write)
        reply = None if fault == "delayed" else write()
        if fault in ("delayed", "reply lost"):
            raise TimeoutError
        return write() if fault == "sent twice" else reply


class Database(DatabaseWrites):
    def __init__(self, rolls_back):
        self.rolls_back = rolls_back

    def mark_for_rollback(self):
        self.commits *= not self.rolls_back
        return self.rolls_back

    @contextmanager
    def transaction(self, store):
        yield (lambda: None), lambda write: store.replace(*write)


class Worker:
    """A run, and the model's idea of it. A step's flow is driven by hand, so that it can stall inside the step."""

    flow, does_nothing = None, False

    def __init__(self, run, expected):
        self.run, self.expected, self.context = run, expected, copy_context()
        if run.is_recovering:
            run.run_again()

    def drive(self, resume, value):
        """Up to the step's own function, or to its end."""
        while True:
            call = self.context.run(resume, value)
            if call is OWN_FUNCTION:
                return
            try:
                resume, value = self.flow.send, call()
            except Halt as halt:
                resume, value = self.flow.throw, halt

    def outcome(self, resume, value=None):
        try:
            self.drive(resume, value)
        except StopIteration as end:
            result = end.value
        except Halt:
            result = "halted"
        except LookupError as error:
            result = f"raised {error}"
        else:
            return "inside"
        self.flow = None
        return result

    def die(self):
        if self.flow:
            self.context.run(self.flow.close)


class Promises:
    def __init__(self, store, monkeypatch, dice):
        self.policy, self.kinds = dice.choice(list(POLICIES)), dice.choices(STEP_KINDS, k=STEPS)
        prefix = f"idem:{os.urandom(8).hex()}"
        self.senders = [Sender(f"{prefix}-{name.replace(' ', '-')}", how) for name, how in dice.choice(CASTS).items()]
        self.names = [sender.name for sender in self.senders]
        self.pointers = {body: f"{prefix}-pointer-{body.hex()}" for body in BODIES}
        self.store, self.network, self.model = store, Network(store, self.names), Model()
        self.keyspace = Keyspace(self.network)
        self.workers, self.chores, self.repairs = [], [], []
        # The rules play the keeper's part, so that its work comes at any moment.
        keepers[os.getpid()] = keeper = Keeper()
        keeper.endings = keeper.tidying = SimpleNamespace(add=self.queue)
        monkeypatch.setattr(outages.logger, "disabled", True)

    def queue(self, chore):
        self.chores.append(chore)
        return True

    def set_fault(self, fault):
        self.network.fault = self.model.fault = fault

    def something_happens(self, dice):
        weights = {self.request: 5, self.leases_lapse: 2, self.keys_expire: 0.3}
        if self.workers:
            weights |= {self.act: 3, self.step: 7, self.renew: 1, self.finish: 3, self.kill: 0.5}
        if self.repairs:
            weights[self.repair] = 2
        if self.network.late:
            weights[self.late_write_arrives] = 2
        [event] = dice.choices(list(weights), list(weights.values()))
        self.set_fault(dice.choice(FAULTS))
        note(f"{event.__name__}, fault: {self.model.fault}")
        event(dice)
        self.check()

    def request(self, dice):
        sender = dice.choice(self.senders) if dice.random() < 0.6 else self.senders[0]
        body = BODIES[dice.random() < 0.1]
        caller = b"bob" if dice.random() < 0.1 else b"ann"
        policy = dice.choice(list(POLICIES)) if dice.random() < 0.3 else self.policy
        expected = Try(self.model, sender, body, caller, policy)
        terms = Terms(TTL, LEASE, **POLICIES[policy])
        own = Claim(
            self.keyspace,
            self.network,
            sender.name,
            Record("key", "POST", "/", body, (caller,), 0.0),
            matches=lambda proofs: caller in proofs,
            pointers=[Pointer(self.network, self.pointers[body], is_of_request=True, verifier=sender.verified_by)],
            terms=terms,
            listener=Listener(),
            writes=Database(not terms.allows_steps),
        )
        try:
            verdict = own.acquire()
        except StoreError:
            with suppress(NoReply):
                raise AssertionError(f"An error, where the model has {expected.arrive()}.") from None
            self.repairs.append((self.chores.pop(), expected.give_back))
            return
        assert verdict.upper() == expected.arrive()
        if verdict == "done":
            assert own.response() == expected.held.response
        elif verdict in ("run", "recover"):
            assert not any(self.model.repeats(expected, earlier) for earlier in self.model.kept)
            self.workers.append(Worker(Run(own, verdict == "recover"), expected))

    def act(self, dice):
        worker, action = dice.choice(self.workers), dice.choice(["keep", "release", "commit"])
        run, expected = worker.run, worker.expected
        if worker.flow or expected.halted:
            return
        if action == "keep":
            try:
                run.keep()
            except (StoreError, ClaimLostError):
                assert not expected.keep()
            else:
                assert expected.keep()
        elif action == "release":
            run.release()
            expected.release()
        else:
            run.claim.writes.commits += 1
            expected.committed = True

    def step(self, dice):
        worker = dice.choice(self.workers)
        expected = worker.expected
        if worker.flow:
            self.leave_step(worker, dice)
        elif worker.run.claim.terms.allows_steps and not (expected.halted or expected.position == STEPS):
            self.enter_step(worker, dice)

    def enter_step(self, worker, dice):
        expected = worker.expected
        kind = self.kinds[expected.position]
        spec = Spec(
            f"step {expected.position}",
            CODEC,
            function="",
            canonical_json=lambda call: b"",
            repeat_for=REPEAT_SECONDS if kind == "repeatable" else None,
            transaction=kind == "transaction",
        )
        worker.flow = steps.take_step(worker.run, spec, OWN_FUNCTION)
        outcome = worker.outcome(worker.flow.send)
        if expected.position in expected.steps:
            saved = expected.steps[expected.position]
            assert outcome == (f"raised {saved.message}" if isinstance(saved, Failed) else saved)
            expected.pass_step()
        else:
            assert outcome == ("inside" if expected.begin_step(kind) else "halted")
        worker.does_nothing = dice.random() < 0.15
        if outcome == "inside" and kind == "once" and not worker.does_nothing:
            self.model.effects.append((expected, expected.position))

    def leave_step(self, worker, dice):
        """After an exception the view goes on to the next step, or tries this one again if that is safe."""
        expected = worker.expected
        kind = self.kinds[expected.position]
        if worker.does_nothing or dice.random() < 0.2:
            worker.context.run(steps.step_of, worker.run).is_released = worker.does_nothing
            failure = Failed(dice.randbytes(4).hex(), did_nothing=worker.does_nothing or kind == "transaction")
            assert worker.outcome(worker.flow.throw, LookupError(failure.message)) == f"raised {failure.message}"
            expected.fail_step(failure)
            if kind == "transaction":
                expected.undo_step()
            elif worker.does_nothing:
                expected.end_step(None)
            if expected.cut_off or dice.random() < 0.5:
                expected.go_on()
            return
        result = dice.randbytes(dice.choice([1, 1500]))  # Two long ones make a page.
        if kind == "transaction":
            if self.model.fault in ("sent twice", "sent again later"):  # No library repeats a COMMIT.
                self.set_fault(None)
            assert worker.outcome(worker.flow.send, result) == (result if expected.commit_step(result) else "halted")
        else:
            assert worker.outcome(worker.flow.send, result) == result
            expected.end_step(result)

    def renew(self, dice):
        worker = dice.choice(self.workers)
        if not worker.expected.halted:
            worker.run.claim.renew()
            worker.expected.renew()

    def finish(self, dice):
        worker = self.workers.pop(dice.randrange(len(self.workers)))
        ending, response = Ending.INTERRUPTED if worker.flow else dice.choice(list(Ending)), dice.randbytes(8)
        worker.die()
        worker.run.end(ending, Answer(201, response))
        end = partial(worker.expected.end, worker.expected.fate(ending.name), response)
        try:
            end()
        except NoReply:
            assert self.chores
            self.repairs.append((self.chores.pop(), end))

    def kill(self, dice):
        self.workers.pop(dice.randrange(len(self.workers))).die()

    def repair(self, dice):
        chore, expected = self.repairs.pop(dice.randrange(len(self.repairs)))
        self.set_fault(None)
        if chore.run() is not None:
            self.repairs.append((chore, expected))
        expected()

    def late_write_arrives(self, dice):
        index = dice.randrange(len(self.network.late))
        self.network.late.pop(index)()
        self.model.late.pop(index)()

    def leases_lapse(self, dice):
        # A real server's clock can't be moved, so its records are aged instead.
        for name in self.names:
            if entry := self.store.read(name):
                self.store.replace(name, entry.value[:TOKEN_BYTES], entry.value, entry.time_left - 1.5 * LEASE)
        self.model.lapse()

    def keys_expire(self, dice):
        for name in (*self.names, *self.pointers.values()):
            if entry := self.store.read(name):
                self.store.delete(name, entry.value[:TOKEN_BYTES])
        self.model.expire(BODIES)

    def check(self):
        model = self.model
        for (one, step), (other, other_step) in combinations(model.effects, 2):
            assert not (step == other_step and model.repeats(one, other))
        assert {body for body, name in self.pointers.items() if self.store.read(name)} == model.signs.keys()
        assert not self.chores and len(self.network.late) == len(model.late)
        for name in self.names:
            entry, held = self.store.read(name), model.held.get(name)
            assert (entry is None) == (held is None)
            if held:
                record = unpack(entry.value)
                assert (record.fingerprint, record.proofs, record.state) == (held.body, (held.caller,), held.state)
                assert (record.response, record.is_leased(entry.time_left)) == (held.response, held.leased)
                history = pages.history(record, lambda page: data_of(self.store.read(page).value))
                outcomes = {step.index: step.state for step in history if step.state in ("finished", "failed")}
                assert outcomes == {
                    index: "failed" if isinstance(outcome, Failed) else "finished"
                    for index, outcome in held.steps.items()
                }


def drive(store, monkeypatch, examples):
    # A seeded die: Hypothesis's own choices have no weights, and seldom get a run past its first step.
    @given(st.randoms(use_true_random=True))
    @settings(SETTINGS, max_examples=examples)
    def history(dice):
        promises = Promises(store, monkeypatch, dice)
        try:
            for _ in range(40):
                promises.something_happens(dice)
        finally:
            for worker in promises.workers:
                worker.die()

    history()


def test_runs_keep_the_promises(store, monkeypatch):
    drive(store, monkeypatch, HISTORIES if isinstance(store, MemoryStore) else 20)


def assert_noticed(monkeypatch):
    with pytest.raises((AssertionError, NoReply)):
        drive(MemoryStore(), monkeypatch, HISTORIES)


@pytest.mark.parametrize("operation", ["replace", "delete"])
@pytest.mark.parametrize("compared", [0, 12], ids=["no fence", "a fence on the owner alone"])
def test_the_model_notices_a_broken_fence(monkeypatch, operation, compared):
    fenced = getattr(MemoryStore, operation)
    monkeypatch.setattr(MemoryStore, operation, lambda self, name, token, *a: fenced(self, name, token[:compared], *a))
    assert_noticed(monkeypatch)


def test_the_model_notices_a_pointer_that_is_not_followed(monkeypatch):
    monkeypatch.setattr(Claim, "_follow", lambda *args: None)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_pointer_that_stays_when_its_key_is_given_back(monkeypatch):
    delete = Network.delete
    monkeypatch.setattr(Network, "delete", lambda self, name, token: name in self.records and delete(self, name, token))
    assert_noticed(monkeypatch)


@pytest.mark.parametrize("passes", [False, True], ids=["nobody", "everybody"])
def test_the_model_notices_a_pointer_that_lets_the_wrong_callers_pass(monkeypatch, passes):
    monkeypatch.setattr(pointers.Target, "lets_pass", lambda *args: passes)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_broken_shared_mark(monkeypatch):
    monkeypatch.setattr(pointers, "_SHARED", 0)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_plain_run_that_is_resumed(monkeypatch):
    monkeypatch.setattr(Record, "is_resumable", True)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_failure_that_is_not_saved(monkeypatch):
    monkeypatch.setattr(StepLog, "put_outcomes", lambda self: None)
    assert_noticed(monkeypatch)


def test_the_model_notices_a_failure_that_is_saved_before_the_code_has_gone_on(monkeypatch):
    monkeypatch.setattr(StepLog, "save_with_next", lambda self, outcome, dropped=(): self.put(outcome))
    assert_noticed(monkeypatch)


def test_the_model_notices_a_saved_failure_that_comes_back_as_another(monkeypatch):
    monkeypatch.setattr(recalling, "unpack_failure", lambda data: LookupError())
    assert_noticed(monkeypatch)


# Only a failure or an interruption is rolled back.
CELLS = [(end, effect) for end in Ending for effect in Effect if effect is not Effect.UNDONE or end >= Ending.FAILED]


@pytest.mark.parametrize(("ending", "effect"), CELLS, ids=lambda value: value.name)
def test_the_model_notices_a_wrong_cell_in_the_table(monkeypatch, ending, effect):
    table = [list(row) for row in endings._TABLE]
    table[ending][effect] = Fate.HOLD if table[ending][effect] is Fate.GIVE_BACK else Fate.GIVE_BACK
    monkeypatch.setattr(endings, "_TABLE", table)
    assert_noticed(monkeypatch)
