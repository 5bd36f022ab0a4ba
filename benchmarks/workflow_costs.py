"""Workflows by their length, a saved failure, and the tools that go through a workflow's steps."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from uuid import uuid4

from flask_idem import Idempotency, WorkflowPending, step
from flask_idem.testing import every_crash
from tests.support.servers import PostgresServer, RedisServer

from .apps import worker_app
from .tables import Table
from .timing import seconds_of

OPEN_WORKFLOWS = 200


@step(repeatable=True)
def pay(seller: int) -> str:
    return f"pay_{seller:08}"


@step(repeatable=True)
def decline() -> None:
    raise LookupError("No such account")


class Payroll:
    def __init__(self, url: str) -> None:
        self.app = worker_app()
        idem = Idempotency(self.app, store=url, prefix=uuid4().hex[:8])

        @idem.workflow("payroll")
        def run(month: str, sellers: int, failure: str = "") -> None:
            if failure == "caught":
                with suppress(LookupError):
                    decline()
            for seller in range(sellers):
                pay(seller)
            if failure == "uncaught":
                decline()

        self.workflow = run

    def run(self, sellers: int, failure: str = "") -> None:
        with suppress(WorkflowPending):
            self.workflow(str(uuid4()), sellers, failure)

    def dry_run(self) -> None:
        result = self.app.test_cli_runner().invoke(args="idem resume --dry-run")
        if result.exit_code or str(OPEN_WORKFLOWS) not in result.output:
            raise RuntimeError(result.output)


def workflow_costs(seconds: float) -> Iterator[Table]:
    with ExitStack() as stack:
        redis, postgres = stack.enter_context(RedisServer()), stack.enter_context(PostgresServer())
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {"Redis": redis.url, "SQLite": f"sqlite:///{folder}/keys", "PostgreSQL": postgres.url}
        columns = [_milliseconds(url) for url in urls.values()]
    rows = [[case, *(f"{column[case]:,.1f}" for column in columns)] for case in columns[0]]
    yield Table("workflow-costs", ["ms", *urls], rows)


def _milliseconds(url: str) -> dict[str, float]:
    payroll = Payroll(url)
    times = {
        "a workflow of 10 steps": _median(lambda: payroll.run(10), 50),
        "the same, with one step a saved failure": _median(lambda: payroll.run(9, "caught"), 50),
        "a workflow of 1,000 steps": _median(lambda: payroll.run(1000), 3),
        "`every_crash` over 10 steps": _median(
            lambda: every_crash(payroll.app, lambda: payroll.workflow("May", 10)), 3
        ),
    }
    for _ in range(OPEN_WORKFLOWS):
        payroll.run(9, "uncaught")
    return times | {f"a dry run of {OPEN_WORKFLOWS} workflows of 10 steps": _median(payroll.dry_run, 3)}


def _median(work: Callable[[], object], rounds: int) -> float:
    return statistics.median(seconds_of(work) for _ in range(rounds)) * 1000
