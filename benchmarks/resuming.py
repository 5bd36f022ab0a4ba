"""A workflow of three steps outside any request, and a thousand that died at their second step, beside DBOS."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from flask_idem import Idempotency, step
from flask_idem.stores import SQLiteStore
from flask_idem.testing import crash
from tests.support.processes import wait_until
from tests.support.servers import PostgresServer

from .apps import worker_app
from .steps import launched_dbos, sqlite_like_ours
from .tables import Table, beside
from .timing import added, seconds_of

BACKLOG = 1000


class Died(BaseException):
    """DBOS records no outcome for it, so the workflow stays pending, as after a kill."""


class Checkout:
    """Without decorators, the bare function."""

    runs = 0
    protected = False
    #: The seconds that its second step waits.
    wait = 0.0
    is_dying = False

    def __init__(self, as_workflow: Any = lambda function: function, as_step: Any = lambda function: function) -> None:
        self.receipts: list[str] = []
        #: Those on which that step has waited.
        self.threads: set[int] = set()

        @as_step
        def reserve(order_id: str) -> str:
            return "res_8f3kd92jf"

        @as_step
        def charge(order_id: str) -> str:
            if self.is_dying:
                raise Died
            if self.wait:
                self.threads.add(threading.get_ident())
                time.sleep(self.wait)
            return "pay_8f3kd92jf"

        @as_step
        def send_receipt(payment: str) -> str:
            self.receipts.append(payment)
            return "msg_8f3kd92jf"

        def checkout(order_id: str) -> str:
            self.runs += 1
            reserve(order_id)
            return send_receipt(charge(order_id))

        self.workflow: Callable[[str], str] = as_workflow(checkout)

    def call(self, order_id: str) -> None:
        self.workflow(order_id)


class Ours(Checkout):
    protected = True

    def __init__(self, store: Any, concurrency: int = 1) -> None:
        self.concurrency = concurrency
        self.app = worker_app()
        self.idem = Idempotency(self.app, store=store)
        super().__init__(self.idem.workflow("checkout", key=lambda order_id: order_id), step(repeatable=True))

    def die(self) -> None:
        with crash(self.app, "inside", step="charge"):
            self.call(str(uuid4()))

    def resume(self) -> None:
        self.idem.resume(now=True, concurrency=self.concurrency)


class Theirs(Checkout):
    protected = True

    def __init__(self) -> None:
        import dbos

        self.dbos = dbos
        super().__init__(dbos.DBOS.workflow(), dbos.DBOS.step())

    def call(self, order_id: str) -> None:
        with self.dbos.SetWorkflowID(order_id):
            self.workflow(order_id)

    def die(self) -> None:
        self.is_dying = True
        with suppress(Died):
            self.call(str(uuid4()))
        self.is_dying = False

    def resume(self) -> None:
        """DBOS puts them on a queue, which its own threads work off."""
        DBOS = self.dbos.DBOS
        DBOS.recover_workflows([DBOS.executor_id])
        wait_until(lambda: len(self.receipts) >= BACKLOG, "DBOS to run the last steps", seconds=300)
        wait_until(lambda: not DBOS.list_workflows(status=["PENDING", "ENQUEUED"], limit=1), "DBOS to finish")


def resuming(seconds: float) -> Iterator[Table]:
    calls, backlogs = [], []
    for database, place in PLACES.items():
        with place() as (our_store, their_url), launched_dbos(their_url, Theirs) as theirs:
            ours = Ours(our_store)
            times = added({"bare": Checkout(), "DBOS": theirs, "Flask-Idem": ours}, _time_call, seconds)
            calls.extend(beside(times, ["DBOS"], database))
            their_time = time_backlog(theirs)
            our_time = time_backlog(ours)
            backlogs.append([database, f"{their_time:.2f}", f"{our_time:.2f} ({our_time / their_time:.2f})"])
    yield Table("workflow-calls", ["database", "", "bare", "DBOS", "Flask-Idem"], calls)
    yield Table("resuming", [f"seconds to resume {BACKLOG:,}", "DBOS", "Flask-Idem"], backlogs)


def _time_call(checkout: Checkout, key: str) -> float:
    return seconds_of(lambda: checkout.call(key)) * 1e6


def time_backlog(checkout: Ours | Theirs, wait: float = 0.0) -> float:
    checkout.receipts.clear()
    for _ in range(BACKLOG):
        checkout.die()
    before = len(checkout.receipts)
    checkout.wait = wait
    seconds = seconds_of(checkout.resume)
    if before or len(checkout.receipts) != BACKLOG:
        raise RuntimeError(f"Of {BACKLOG} workflows, {before} had finished before and {len(checkout.receipts)} after.")
    return seconds


@contextmanager
def _sqlite() -> Iterator[tuple[Any, str]]:
    with tempfile.TemporaryDirectory() as folder, sqlite_like_ours(flush=False):
        yield SQLiteStore(f"{folder}/keys"), f"sqlite:///{folder}/dbos"


@contextmanager
def _postgres() -> Iterator[tuple[Any, str]]:
    with PostgresServer() as postgres:
        yield postgres.create_database(), postgres.create_database()


#: Each gives a store for Flask-Idem and a URL for DBOS.
PLACES = {"SQLite": _sqlite, "PostgreSQL": _postgres}
