"""The resumers that race to finish the sales."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flask import Flask

from tests.support.gunicorn import ROOT

_PATIENCE = 60


def wait_for_resumers(app: Flask, *, stuck_is_final: bool) -> list[str]:
    """The ids of the sales that are still open once none has finished for a minute.

    That a sale is stuck is no reason to stop, since a resumer with other code may fit it. A control has none,
    so with ``stuck_is_final`` the wait ends once each open sale has been stuck. A sale whose caller has seen it fail is
    rightly left, and is not among them.
    """
    with app.app_context():
        fewest, deadline, given_up = math.inf, math.inf, set()
        while True:
            sales = list(app.extensions["chaos"].keys(path="sale"))
            if not sales:
                raise RuntimeError("The store lists no sale, so this wait would prove nothing.")
            left = [sale for sale in sales if sale.state != "done" and not sale.failure_was_seen]
            if stuck_is_final:  # A misfit is tried again and again, and is not stuck while that lasts.
                given_up |= {sale.id for sale in left if sale.stuck_reason and sale.state != "running"}
            awaited = sum(sale.id not in given_up for sale in left)
            if awaited < fewest:
                fewest, deadline = awaited, time.monotonic() + _PATIENCE
            if not awaited or time.monotonic() > deadline:
                return [sale.id for sale in left]
            time.sleep(0.3)  # Each look reads the whole store.


class Resumers:
    """Some of ``flask idem resume --watch``. One that ends is started again, as a service manager would do."""

    def __init__(self, app: str, env: dict[str, str], log: Path, count: int = 2) -> None:
        #: Every one that was started. The log has their output.
        self.processes: list[subprocess.Popen[bytes]] = []
        self._command = [sys.executable, "-m", "flask", "--app", app, "idem", "resume", "--watch"]
        self._command += ["--now", "--interval", "0.1"]
        self._env = {**os.environ, **env}
        self._log = log
        self._stop = threading.Event()
        self._count = count
        self._pool = ThreadPoolExecutor(count)

    def __enter__(self) -> Resumers:
        self._keepers = [self._pool.submit(self._keep_one_running) for _ in range(self._count)]
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        for keeper in self._keepers:
            keeper.result()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes if process.returncode is None]

    def restart(self) -> None:
        for process in list(self.processes):
            process.terminate()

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
