"""A resumer's look for work, in a full store and beside a workflow that hangs."""

from __future__ import annotations

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

from flask import Flask

from flask_idem import Idempotency, WorkflowPending, step
from flask_idem.core.workflows import FIRST_PAUSE, LONGEST_PAUSE
from flask_idem.stores.summary import TOKEN_BYTES
from flask_idem.testing import crash
from flask_idem.web.declaring.startup import runtime_of
from tests.support.processes import wait_until

from .apps import worker_app
from .scale import LISTING_STORES, SIZES, fill, sample_record, start
from .tables import Table
from .timing import seconds_of

STUCK = PAUSED = 5000
LOOKS = 200
SEARCHES = 3
FAILURES = 40
HANGS = "hangs"
HANG_SECONDS = 120


class Shop:
    """Its deliveries fail unless it has a log, where it then notes when each began."""

    def __init__(self, url: str, log: Path | None = None) -> None:
        self.app = worker_app()
        self.idem = Idempotency(self.app, store=url)

        @step
        def charge(order_id: str) -> None:
            pass

        @step(repeatable=True)
        def deliver(order_id: str) -> None:
            if log is None:
                raise ConnectionError
            with log.open("a") as file:
                file.write(f"{order_id} {time.time()}\n")
            if order_id == HANGS:
                time.sleep(HANG_SECONDS)

        @self.idem.workflow("order", key=lambda order_id: order_id)
        def order(order_id: str) -> None:
            charge(order_id)
            deliver(order_id)

        self._order = order

    def fail(self, order_id: str) -> None:
        with suppress(WorkflowPending):
            self._order(order_id)

    def cut_off(self, order_id: str) -> None:
        with crash(self.app, "inside", step="charge"):
            self._order(order_id)


def looking(seconds: float) -> Iterator[Table]:
    header = ["ms", "`idem.resume()`", "`flask idem resume`", "with the search"]
    yield Table("looking", header, [[kind, *_look_in(kind)] for kind in LISTING_STORES])


def _look_in(kind: str) -> list[str]:
    with ExitStack() as stack:
        url = start(kind, stack)
        fill(url, sample_record(), SIZES[-1])
        shop = Shop(url)
        with mock.patch("flask_idem.core.workflows.FIRST_PAUSE", LONGEST_PAUSE):  # None may fall due meanwhile.
            for number in range(PAUSED):
                shop.fail(f"paused-{number}")
        for number in range(STUCK):
            shop.cut_off(f"stuck-{number}")
        shop.idem.resume()  # It reports each stuck one, once.
        keyspace = runtime_of(shop.app).keyspace
        if (counts := (len(keyspace.stuck.within()), len(keyspace.due.within()))) != (STUCK, PAUSED):
            raise RuntimeError(f"On {kind}, the numbers of stuck and paused workflows are {counts}.")
        runner = shop.app.test_cli_runner()

        def call() -> None:
            if shop.idem.resume():
                raise RuntimeError(f"A workflow was due on {kind}.")

        def command() -> None:
            if "Waiting for a person" not in (output := runner.invoke(args=["idem", "resume"]).output):
                raise RuntimeError(f"The command missed the stuck workflows on {kind}: {output}")

        def search() -> float:
            """As when ten minutes have passed since the last one."""
            turn = keyspace.side_name("adopting")
            keyspace.store.delete(turn, keyspace.store.read(turn).value[:TOKEN_BYTES])
            return seconds_of(call)

        calls, commands = zip(*((seconds_of(call), seconds_of(command)) for _ in range(LOOKS)), strict=True)
        return [_spread(calls), _spread(commands), _spread([search() for _ in range(SEARCHES)])]


def _spread(times: Sequence[float]) -> str:
    return f"{statistics.median(times) * 1000:,.1f} ({max(times) * 1000:,.1f})"


def watching(seconds: float) -> Iterator[Table]:
    """A failure is timed from just before its call, so the delay is a little overstated."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shops = {kind: _watched_shop(start(kind, stack), folder / kind, stack) for kind in LISTING_STORES}
        for shop in shops.values():
            shop.fail(HANGS)
        time.sleep(1)
        due, generator = {}, random.Random(0)
        for number in range(FAILURES):
            time.sleep(generator.uniform(0, 0.4))
            for kind, shop in shops.items():
                due[kind, str(number)] = time.time() + FIRST_PAUSE
                shop.fail(str(number))
        rows = []
        for kind in shops:
            delays = [moment - due[kind, order_id] for order_id, moment in _deliveries(folder / kind)]
            rows.append([kind, *(each(delays) * 1000 for each in (min, statistics.median, max))])
    yield Table("watching", ["ms after it is due", "least", "median", "most"], rows)


def _watched_shop(url: str, log: Path, stack: ExitStack) -> Shop:
    log.touch()
    app = f"{__name__}:delivering_app({url!r}, {str(log)!r})"
    command = [sys.executable, "-m", "flask", "--app", app, "idem", "resume", "--watch"]
    resumer = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    stack.callback(resumer.kill)  # After a SIGTERM it would wait for the step that hangs.
    return Shop(url)


def delivering_app(url: str, log: str) -> Flask:
    return Shop(url, Path(log)).app


def _deliveries(log: Path) -> list[tuple[str, float]]:
    """All but the one that hangs, which must have begun before them."""
    wait_until(lambda: log.read_text().count("\n") > FAILURES, "the failures to be resumed")
    (first, _), *others = map(str.split, log.read_text().splitlines())
    if first != HANGS or len(others) != FAILURES:
        raise RuntimeError(f"{first} was resumed first, and {len(others)} attempts followed.")
    return [(order_id, float(moment)) for order_id, moment in others]
