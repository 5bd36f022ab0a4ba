"""Kills workers and takes the store away, in a seeded order, spread over the run."""

from __future__ import annotations

import os
import random
import signal
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import Server

from .evidence import Journal, Moment

Outages = dict[str, Callable[[], AbstractContextManager[None]]]

# Longer than every store's timeout.
_LONG_OUTAGE = 2.3


def server_outages(server: Server, proxy: Proxy, *, has_timeouts: bool) -> Outages:
    """A client without timeouts would wait for a lost reply for ever, so it loses its connection too."""

    @contextmanager
    def frozen() -> Iterator[None]:
        try:
            server.freeze()
            yield
        finally:
            server.thaw()

    @contextmanager
    def cut_off() -> Iterator[None]:
        proxy.refuse()
        try:
            yield
        finally:
            proxy.accept()

    @contextmanager
    def reply_lost() -> Iterator[None]:
        proxy.drop_next_reply(b"" if has_timeouts else b"COMMIT", cut=not has_timeouts)
        yield

    return {"frozen": frozen, "cut off": cut_off, "reply lost": reply_lost}


def file_outages(path: Path) -> Outages:
    @contextmanager
    def locked() -> Iterator[None]:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    return {"locked": locked}


class Faults:
    def __init__(self, outages: Outages, victims: Callable[[], list[int]], journal: Journal, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.kills: list[Moment] = []
        self.stop = threading.Event()
        self._outages = outages
        self._victims = victims
        self._journal = journal
        self._dice = random.Random(seed)

    def run(self, kills: int, outages: int, progress: Callable[[], float]) -> None:
        """``progress`` goes from 0 to 1. The first outage of each kind is long, and every fourth after it."""
        kinds = list(self._outages)
        plan = ["killed"] * kills + [kinds[number % len(kinds)] for number in range(outages)]
        self._dice.shuffle(plan)
        total = len(plan)
        while plan:
            while not self.stop.wait(0.05) and progress() < (total - len(plan) + 1) / (total + 1):
                pass
            if self.stop.is_set():
                return
            if (kind := plan.pop()) == "killed":
                self._kill()
                continue
            seconds = _LONG_OUTAGE if self.counts[kind] % 4 == 0 else self._dice.uniform(0.05, 0.4)
            with self._outages[kind]():
                time.sleep(seconds / 2)
                # The worst moment to die: the worker may owe the store a write.
                if plan[-1:] == ["killed"] and self._dice.random() < 0.5 and self._victims():
                    plan.pop()
                    self._kill()
                time.sleep(seconds / 2)
            self.counts[kind] += 1
            # Outages that ran together could outlast a lease, which is a limit and no fault.
            self.stop.wait(seconds / 2)

    def _kill(self) -> None:
        while True:
            with suppress(ProcessLookupError):  # A deploy has ended it meanwhile.
                os.kill(pid := self._choose_victim(), signal.SIGKILL)
                break
        self.kills.append(Moment(pid, time.time()))
        self.counts["killed"] += 1

    def _choose_victim(self) -> int:
        victims = wait_until(self._victims, "a worker to serve")
        # Most kills wait a little for a view to be running. The rest fall anywhere.
        for _ in range(100 if self._dice.random() < 0.75 else 0):
            if busy := list(filter(self._journal.is_in_a_view, victims)):
                victims = busy
                break
            time.sleep(0.002)
        return victims[int(self._dice.random() * len(victims))]
