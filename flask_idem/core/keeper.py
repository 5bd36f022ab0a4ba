"""One keeper per process, in the background: it renews leases, reads late replies and repeats failed writes.

A request only leaves its work in one of the keeper's collections. The keeper looks at those five times a second.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

logger = logging.getLogger("flask_idem")

MAX_PENDING_WRITES = 10_000
MAX_PENDING_BYTES = 64 * 2**20
FLUSH_SECONDS = 5.0
_ROUND_SECONDS = 0.2
# After this many failures in one round the store is taken to be down, and the other writes are not tried.
_ROUND_FAILURES = 3
_LONGEST_PAUSE = 0.7

Job = Callable[[], None]


class Lease(Protocol):
    renew_at: float

    def renew(self) -> None: ...


@dataclass(slots=True)
class PendingWrite:
    #: Raises to be tried again soon. Otherwise returns the seconds until its next run, or ``None`` when it is done.
    run: Callable[[], float | None]
    deadline: float
    size: int = 0
    give_up: Job = lambda: None
    not_before: float = 0.0


class Backlog:
    """A bounded queue of writes."""

    #: Somebody waits for a flush, as at exit. No write then waits for its time, and none is put off.
    is_last_call = False
    count = 0
    _bytes = 0
    _pause = 0.0
    _resume_at = 0.0

    def __init__(self) -> None:
        self._writes: deque[PendingWrite] = deque()
        self._lock = threading.Lock()

    def add(self, write: PendingWrite) -> bool:
        """False if there is no room."""
        with self._lock:
            if self.count >= MAX_PENDING_WRITES or self._bytes + write.size > MAX_PENDING_BYTES:
                return False
            self.count += 1
            self._bytes += write.size
            self._writes.appendleft(write)  # Ahead of those that keep failing, which may be for another server.
        return True

    def work(self) -> None:
        """One round. While writes fail, the rounds come less and less often."""
        if time.monotonic() < self._resume_at and not self.is_last_call:
            return
        failures = 0
        for _ in range(self.count):
            write = self._writes.popleft()
            try:
                is_finished = self._try(write)
            except Exception:  # The write has reported it.
                is_finished = False
                failures += 1
            with self._lock:
                if is_finished:
                    self.count -= 1
                    self._bytes -= write.size
                else:
                    self._writes.append(write)
            if failures == _ROUND_FAILURES:
                break
        self._pause = min(self._pause * 2 or 0.1, _LONGEST_PAUSE) if failures else 0.0
        self._resume_at = time.monotonic() + self._pause

    def _try(self, write: PendingWrite) -> bool:
        now = time.monotonic()
        if now > write.deadline:
            write.give_up()
            return True
        if now < write.not_before and not self.is_last_call:
            return False
        delay = write.run()
        write.not_before = now + (delay or 0)
        return delay is None or self.is_last_call


class Keeper:
    def __init__(self) -> None:
        self.leases: set[Lease] = set()
        #: The ``collect`` method of each store to which a write has been sent, and its reply not read.
        self.unread: set[Job] = set()
        #: The last writes of claims. They have a queue of their own, so that an outage's flood of refused claims
        #: never crowds out a response.
        self.endings = Backlog()
        #: The writes that no response depends on.
        self.tidying = Backlog()
        self._wake_at = math.inf
        self._alarm = threading.Event()
        #: The renewals and the rounds of writes that are running. A flush does not wait for a renewal.
        self._jobs: set[Job] = set()
        #: The jobs from ``unread`` that are running. A flush waits for these.
        self._collecting: set[Job] = set()

    def keep(self, lease: Lease) -> None:
        """Renew this lease until it is taken out of ``leases``."""
        self.leases.add(lease)
        if lease.renew_at < self._wake_at:
            self._alarm.set()

    def start(self) -> None:
        threading.Thread(target=self._run, name="flask-idem-keeper", daemon=True).start()

    def flush(self, seconds: float = FLUSH_SECONDS) -> None:
        """Have every write done now, in the background, so that a frozen store can't hold up the caller."""
        self.endings.is_last_call = self.tidying.is_last_call = True
        self._alarm.set()
        for _ in range(math.ceil(seconds / 0.01)):
            if not (self.unread or self._collecting or self.endings.count or self.tidying.count):
                break
            time.sleep(0.01)
        self.endings.is_last_call = self.tidying.is_last_call = False
        if self.endings.count:
            logger.error("%d finished requests could not be written to the store.", self.endings.count)
        elif self.unread or self._collecting:
            logger.error("The store has not confirmed that it has the last finished requests.")

    def _run(self) -> None:
        # Under gevent this is a greenlet, and greenlets survive a fork.
        while keepers.get(os.getpid()) is self:
            self._wake_at = math.inf
            self._alarm.clear()
            self._wake_at = self._start_what_is_due()
            self._alarm.wait(self._wake_at - time.monotonic())

    def _start_what_is_due(self) -> float:
        """Returns when to look again."""
        now = time.monotonic()
        later = now + _ROUND_SECONDS
        for lease in self.leases.copy():
            if lease.renew_at <= now:
                self._start(lease.renew, self._jobs)
            if lease.renew_at > now:  # Not an else: a renewal that has just begun may have set its next time.
                later = min(later, lease.renew_at)
        for backlog in self.endings, self.tidying:
            if backlog.count:
                self._start(backlog.work, self._jobs)
        for collect in self.unread.copy():
            self._start(collect, self._collecting)
        return later

    def _start(self, job: Job, running: set[Job]) -> None:
        """Each job has a thread of its own. One after another, those for a frozen server would make leases lapse."""

        def run() -> None:
            try:
                job()
            finally:
                running.discard(job)

        if job not in running:
            running.add(job)
            # A job leaves ``unread`` only once it counts as running. In the other order, a flush could miss it.
            self.unread.discard(job)
            try:
                threading.Thread(target=run, name="flask-idem-job", daemon=True).start()
            except RuntimeError:  # Python 3.12 starts no thread at exit.
                run()


class _Keepers(dict[int, Keeper]):
    def __missing__(self, pid: int) -> Keeper:
        new = Keeper()
        if self.setdefault(pid, new) is new:
            try:
                new.start()
            except RuntimeError:
                del self[pid]
                raise
        return self[pid]


#: By process id, each started on first use. A forked child gets its own, without the parent's work.
keepers = _Keepers()


def current_keeper() -> Keeper:
    return keepers[os.getpid()]


@atexit.register
def flush_at_exit() -> None:
    if keeper := keepers.get(os.getpid()):
        keeper.flush()
