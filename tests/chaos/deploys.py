"""Replaces the code of all workers and resumers while sales are open. Old and new processes overlap."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tests.support.gunicorn import Gunicorn

from .evidence import Journal
from .releases import BAD, Deploy
from .resumers import Resumers

_PATIENCE = 60


class Deploys:
    def __init__(self, releases: tuple[str, ...], folder: Path, journal: Journal) -> None:
        self.count = 0
        self._releases = releases
        self._folder = folder
        self._journal = journal
        Deploy(is_last=not releases).install(folder)

    def run(
        self,
        fleet: Iterable[Gunicorn],
        resumers: Resumers,
        after_rollback: Callable[[], object],
        progress: Callable[[], float],
        stop: threading.Event,
    ) -> None:
        """The deploys are spread over the run, but a bad one is rolled back as soon as it has done its harm."""
        for number, release in enumerate(self._releases, 1):
            is_rollback = Deploy.current(self._folder).release == BAD
            while not is_rollback and progress() < number / (len(self._releases) + 1):
                if stop.wait(0.05):
                    return
            self._wait_until_it_has_mattered(stop)
            if stop.is_set():
                return
            Deploy(number, release, is_last=number == len(self._releases)).install(self._folder)
            for gunicorn in fleet:
                gunicorn.process.send_signal(signal.SIGHUP)
            resumers.restart()
            if is_rollback:
                after_rollback()
            self.count += 1
        self._wait_until_it_has_mattered(stop)

    def _wait_until_it_has_mattered(self, stop: threading.Event) -> None:
        """Until a sale is left open for the next deploy, and bad code has met one that it does not fit."""
        deploy = Deploy.current(self._folder)
        kinds = ["misfit"] * (deploy.release == BAD) + ["held"] * (not deploy.is_last)
        deadline = time.monotonic() + _PATIENCE
        while kinds and not stop.wait(0.3):
            entries = self._journal.read()
            kinds = [kind for kind in kinds if not any(entry[-1] == deploy.number for entry in entries[kind])]
            if kinds and time.monotonic() > deadline:
                stop.set()  # The run then fails, for having ended early.
