"""An app whose view calls a workflow, and the two resumers that finish it, since no client retries."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from flask import Flask, g, request

from flask_idem import Idempotency, current_claim, idempotent, step
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until

from .app import PlannedFailure, failed, has_database, order_of_request, use_database
from .evidence import Journal, Order, payments_due

LEASE = 3
#: The step whose work is done when it raises, for each wish. Three of them fail a resumer's attempt as well.
_FAILURES = {
    "refuse": ("create", 1),
    "release": ("charge", 1),
    "keep and refuse": ("record", 1),
    "raise early": ("create", 2),
    "raise late": ("charge", 2),
    "raise in the loop": ("pay", 2),
    "502": ("pay", 1),
}


def create_app(mode, url, folder, careless=False):
    """A careless app charges under a new key in each attempt, and gives up too soon."""
    app = Flask(__name__)
    app.secret_key = "chaos"
    app.config["MAX_ATTEMPTS"] = 2 if careless else 10
    app.register_error_handler(PlannedFailure, failed)
    journal = Journal(Path(folder))
    idem = Idempotency()
    insert_row = None
    if has_database(mode, url):
        insert_row = use_database(app, url, journal, idem)
    else:
        idem.init_app(app, store=url)

    def ask_provider(name):
        key = os.urandom(8).hex() if careless else current_claim.derive_key()
        journal.write("provider", *g.order, name, key)
        return key

    def end_step(name):
        time.sleep(0.005)
        if name == g.fails_at and current_claim.attempt <= g.failures:
            raise PlannedFailure

    @step(transaction=bool(insert_row), repeatable=not insert_row)
    def save(name: str) -> str:
        receipt = (insert_row or ask_provider)(name)
        end_step(name)
        return receipt

    @step(repeatable=True)
    def charge() -> str:
        receipt = ask_provider("charge")
        end_step("charge")
        return receipt

    @step(repeatable=True)
    def pay(recipient: str, cents: int) -> str:
        key = current_claim.derive_key()
        journal.write("payment", time.time(), key, *g.order, recipient, cents)
        end_step("pay")
        return key

    @idem.workflow("checkout", lease=LEASE, max_attempts=app.config["MAX_ATTEMPTS"])
    def checkout(caller: str, key: str, wish: str) -> str:
        g.order = Order(caller, key)
        g.fails_at, g.failures = _FAILURES.get(wish, (None, 0))
        journal.write("begin")
        journal.write("attempt", *g.order, current_claim.attempt, os.getpid())
        try:
            receipts = [save("create"), charge()]
            receipts += [pay(due.recipient, due.cents) for due in payments_due(g.order)]
            return "+".join([*receipts, save("record")])
        finally:
            journal.write("end")

    def place_order():
        receipt = checkout(*order_of_request(), request.headers["Chaos-Wish"])
        return {"receipt": receipt, "by": request.headers["X-API-Key"]}, 201, {"Location": f"/orders/{receipt}"}

    for name, caller in {"orders": {}, "scoped": {"scope": lambda: request.headers["X-API-Key"]}}.items():
        app.post(f"/{name}", endpoint=name)(idempotent(resumable=True, **caller)(place_order))
    app.extensions["idem"].resolve()
    app.extensions["chaos"] = idem
    return app


def wait_for_resumers(app: Flask) -> list[str]:
    """The ids of the workflows that are not done when the resumers have nothing left to try, or after two minutes."""

    def unfinished():
        return [key for key in app.extensions["chaos"].keys() if key.path == "checkout" and key.state != "done"]  # noqa: SIM118

    def is_over():
        time.sleep(0.3)  # Each look reads the whole store.
        return all(key.state != "running" and key.attempt >= app.config["MAX_ATTEMPTS"] for key in unfinished())

    with app.app_context():
        with suppress(TimeoutError):
            wait_until(is_over, seconds=120)
        return [key.id for key in unfinished()]


class Resumers:
    """Two of ``flask idem resume --watch``. One that ends is started again, as a service manager would do."""

    def __init__(self, app: str, env: dict[str, str], log: Path) -> None:
        #: Every one that was started. The log has their output.
        self.processes: list[subprocess.Popen[bytes]] = []
        self._command = [sys.executable, "-m", "flask", "--app", app, "idem", "resume", "--watch"]
        self._command += ["--now", "--interval", "0.1"]
        self._env = {**os.environ, **env}
        self._log = log
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(2)

    def __enter__(self) -> Resumers:
        self._keepers = [self._pool.submit(self._keep_one_running) for _ in range(2)]
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        for keeper in self._keepers:
            keeper.result()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes if process.returncode is None]

    def _keep_one_running(self) -> None:
        while not self._stop.is_set():
            with self._log.open("ab") as log:
                process = subprocess.Popen(self._command, cwd=ROOT, env=self._env, stdout=log, stderr=log)
            self.processes.append(process)
            try:
                while process.poll() is None and not self._stop.wait(0.05):
                    pass
                process.terminate()
                process.wait(60)
            finally:
                process.kill()
            # SIGTERM ends one that is still starting. Any other end is a crash, which a restart would hide.
            if process.returncode not in (0, -signal.SIGKILL, -signal.SIGTERM):
                raise RuntimeError(f"A resumer ended with {process.returncode}. See {self._log}.")
