"""The two resumers that race to finish the sales."""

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

from flask import Flask

from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until


def wait_for_resumers(app: Flask) -> list[str]:
    """The ids of the sales that are left when the resumers have nothing to try, or after two minutes.

    A sale whose caller has seen it fail is rightly left, and is not among them.
    """

    def open_sales():
        return [key for key in app.extensions["chaos"].keys() if key.path == "sale" and key.state != "done"]  # noqa: SIM118

    def is_over():
        time.sleep(0.3)  # Each look reads the whole store.
        return all(key.is_stuck for key in open_sales())

    with app.app_context():
        with suppress(TimeoutError):
            wait_until(is_over, seconds=120)
        return [key.id for key in open_sales() if not key.failure_was_seen]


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
