"""Claims without Flask."""

import threading
from dataclasses import dataclass, field

import msgspec

from flask_idem.core.claim import Answer, Claim
from flask_idem.core.endings import Terms
from flask_idem.core.keeper import current_keeper
from flask_idem.core.keyspace import Keyspace
from flask_idem.core.pointers import Pointer
from flask_idem.core.record import Record
from flask_idem.stores.database_writes import DatabaseWrites
from tests.support.processes import wait_until

TOKEN = b"t" * 16


@dataclass
class Listener:
    failures: list = field(default_factory=list)
    outcomes: list = field(default_factory=list)

    def store_failed(self, operation, error):
        self.failures.append((operation, error))

    def ended(self, outcome):
        self.outcomes.append(outcome)


def Request(
    store,
    name="idem:a",
    *,
    body=b"body",
    caller=b"ann",
    ttl=3600,
    lease=600,
    created=0.0,
    pointer=None,
    verifier="",
    **terms,
):
    return _Request(
        Keyspace(store),
        store,
        name,
        Record("key", "POST", "/orders", body, (caller,), created),
        matches=lambda proofs: caller in proofs,
        pointers=[Pointer(store, pointer, is_of_request=True, verifier=verifier)] if pointer else [],
        terms=Terms(ttl, lease, **terms),
        listener=Listener(),
        writes=DatabaseWrites(),
    )


class _Request(Claim):
    _crashed: bool = False
    _renewal: object = msgspec.field(default_factory=threading.Lock)

    def answer(self, response=b"created"):
        self.complete(Answer(201, response))

    def hold(self):
        self.record.state = "unknown"
        self.leave_open()

    def release(self):
        self.give_back()

    def renew(self):
        with self._renewal:
            if not self._crashed:
                super().renew()

    def crash(self):
        """No renewal lands afterwards, not even one that the keeper has already started."""
        current_keeper().leases.discard(self)
        with self._renewal:
            self._crashed = True

    def settled(self):
        return wait_until(lambda: self.listener.outcomes, "the claim to settle")


def running(store, name="idem:a", **options):
    request = Request(store, name, **options)
    assert request.acquire() == "run"
    return request


def verdict(store, name="idem:a", **options):
    return Request(store, name, **options).acquire()


def replayed(store, name="idem:a"):
    request = Request(store, name)
    # Some stores are sent a completion without a wait for its reply.
    wait_until(lambda: request.acquire() == "done", "the replay", seconds=10)
    return request.found.response


def wait_for_lapse(store, name="idem:a"):
    wait_until(lambda: verdict(store, name) == "unknown", "the lease to lapse")


def without_hanging(function):
    """What the function returns or raises. A hang fails the test instead of stopping the run."""
    results = []

    def call():
        try:
            results.append(function())
        except Exception as error:
            results.append(error)

    threading.Thread(target=call, daemon=True).start()
    return wait_until(lambda: results, "a call that hangs")[0]
