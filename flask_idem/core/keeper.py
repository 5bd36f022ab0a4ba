"""One keeper per process, in the background: it renews leases, reads late replies and repeats failed writes."""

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

from ..stores.base import Store

logger = logging.getLogger("flask_idem")

MAX_CHORES = 10_000
MAX_CHORE_BYTES = 64 * 2**20
FLUSH_SECONDS = 5.0

_RETRY_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 0.8
_COLLECT_SECONDS = 0.25
_IDLE_SECONDS = 5.0
# A store that is down or frozen must not keep the thread from the leases.
_ROUND_SECONDS = 0.5
_ROUND_FAILURES = 3


class Lease(Protocol):
    renew_at: float

    def renew(self) -> None: ...


@dataclass(slots=True)
class Chore:
    #: Raises to be tried again soon. Otherwise returns the seconds until its next run, or ``None`` when it is done.
    run: Callable[[], float | None]
    deadline: float
    size: int = 0
    give_up: Callable[[], None] = lambda: None
    not_before: float = 0.0


class Backlog:
    """A bounded queue of chores. While they fail, it tries only a few at a time, and less and less often."""

    def __init__(self) -> None:
        self._chores: deque[Chore] = deque()
        self._count = self._bytes = 0
        self._pause = self._resume_at = 0.0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._count

    def add(self, chore: Chore) -> bool:
        with self._lock:
            if self._count >= MAX_CHORES or self._bytes + chore.size > MAX_CHORE_BYTES:
                return False
            self._count, self._bytes = self._count + 1, self._bytes + chore.size
            self._chores.appendleft(chore)  # Ahead of those that keep failing, which may be for another server.
        return True

    def work(self, *, last_call: bool = False) -> None:
        if time.monotonic() < self._resume_at and not last_call:
            return
        stop, failures = time.monotonic() + _ROUND_SECONDS, 0
        for _ in range(self._count):
            if time.monotonic() > stop or failures == _ROUND_FAILURES:
                break
            chore = self._chores.popleft()
            try:
                finished = _try(chore, last_call)
            except Exception:  # The chore has reported it.
                failures, finished = failures + 1, False
            with self._lock:
                if finished:
                    self._count, self._bytes = self._count - 1, self._bytes - chore.size
                else:
                    self._chores.append(chore)
        self._pause = min(max(self._pause * 2, _RETRY_SECONDS / 2), _LONGEST_RETRY_SECONDS) if failures else 0.0
        self._resume_at = time.monotonic() + self._pause


def _try(chore: Chore, last_call: bool) -> bool:
    now = time.monotonic()
    if now > chore.deadline:
        chore.give_up()
        return True
    if now < chore.not_before and not last_call:
        return False
    delay = chore.run()
    chore.not_before = now + (delay or 0)
    return delay is None or last_call


class _Collection:
    """Reads the replies that no later call has read. It is run as a lease is renewed: when due, on its own thread."""

    def __init__(self, keeper: Keeper, store: Store) -> None:
        self.renew_at = time.monotonic() + _COLLECT_SECONDS
        self._keeper = keeper
        self._store = store

    def renew(self) -> None:
        self._keeper.collections.pop(self._store, None)
        try:
            self._store.collect()
        finally:
            self._keeper.drop(self)


class Keeper:
    def __init__(self) -> None:
        self.collections: dict[Store, _Collection] = {}
        self._leases: set[Lease] = set()
        # Apart, so that an outage's flood of refused claims never crowds out a response.
        self._endings = Backlog()
        self._tidying = Backlog()
        self._wake = threading.Event()
        self._wake_at = math.inf
        self._renewing: set[Lease] = set()
        self._flushing = False
        self._pid: int | None = os.getpid()
        self._owners: list[bytes] = []

    def new_owner(self) -> bytes:
        """Twelve random bytes. They are drawn in bulk, and here, where a forked child does not inherit them."""
        while True:
            try:
                return self._owners.pop()
            except IndexError:
                drawn = os.urandom(12 * 64)
                self._owners = [drawn[start : start + 12] for start in range(0, len(drawn), 12)]

    def start(self) -> None:
        threading.Thread(target=self._run, name="flask-idem-keeper", daemon=True).start()

    def stop(self) -> None:
        """End the thread, and leave its work undone."""
        self._pid = None
        self._wake.set()

    def hold(self, lease: Lease) -> None:
        self._leases.add(lease)
        if lease.renew_at < self._wake_at:
            self._wake.set()

    def drop(self, lease: Lease) -> None:
        self._leases.discard(lease)

    def expect(self, store: Store) -> None:
        """A write has been sent to this store, and its reply not read."""
        if store not in self.collections:
            self.hold(self.collections.setdefault(store, _Collection(self, store)))

    def finish(self, chore: Chore) -> bool:
        """Queue the last write of a claim. False if there is no room."""
        return self._queue(self._endings, chore)

    def tidy(self, chore: Chore) -> bool:
        """Queue a write that no response depends on. False if there is no room."""
        return self._queue(self._tidying, chore)

    def flush(self, seconds: float = FLUSH_SECONDS) -> None:
        """Have every chore done now, on the keeper's thread, so that a frozen store can't hold up the caller."""
        self._flushing = True
        for collection in list(self.collections.values()):
            collection.renew_at = 0.0
        self._wake.set()
        for _ in range(math.ceil(seconds / 0.01)):
            if not (self._is_collecting() or self._endings or self._tidying):
                break
            time.sleep(0.01)
        self._flushing = False
        if self._endings:
            logger.error("%d finished requests could not be written to the store.", len(self._endings))
        elif self._is_collecting():
            logger.error("The store has not confirmed that it has the last finished requests.")

    def _is_collecting(self) -> bool:
        return any(isinstance(lease, _Collection) for lease in self._leases.copy())

    def _queue(self, backlog: Backlog, chore: Chore) -> bool:
        added = backlog.add(chore)
        if self._wake_at > time.monotonic() + _RETRY_SECONDS:
            self._wake.set()
        return added

    def _run(self) -> None:
        # Under gevent this is a greenlet, and greenlets survive a fork.
        while os.getpid() == self._pid:
            self._wake_at = math.inf
            self._wake.clear()
            self._start_due_renewals()
            self._endings.work(last_call=self._flushing)
            self._tidying.work(last_call=self._flushing)
            pause = _RETRY_SECONDS if self._endings or self._tidying else _IDLE_SECONDS
            self._wake_at = min([time.monotonic() + pause, *(lease.renew_at for lease in self._waiting())])
            self._wake.wait(self._wake_at - time.monotonic())

    def _waiting(self) -> set[Lease]:
        return self._leases.copy() - self._renewing

    def _start_due_renewals(self) -> None:
        # Not inline: the loop's last lease, and its request, would stay in memory while the thread sleeps.
        for lease in self._waiting():
            if lease.renew_at <= time.monotonic():
                self._start_renewal(lease)

    def _start_renewal(self, lease: Lease) -> None:
        # Each on a thread of its own: one after another, those for a frozen server would make the rest lapse.
        self._renewing.add(lease)
        try:
            threading.Thread(target=self._renew, args=(lease,), name="flask-idem-renewal", daemon=True).start()
        except RuntimeError:
            self._renew(lease)

    def _renew(self, lease: Lease) -> None:
        try:
            lease.renew()
        finally:
            self._renewing.discard(lease)
            if lease.renew_at < self._wake_at:
                self._wake.set()


_keepers: dict[int, Keeper] = {}


def current_keeper() -> Keeper:
    """This process's keeper, started on first use. A forked child gets its own, without the parent's work."""
    pid = os.getpid()
    keeper = _keepers.get(pid)
    if keeper is None:
        new = Keeper()
        keeper = _keepers.setdefault(pid, new)
        if keeper is new:
            try:
                keeper.start()
            except RuntimeError:
                del _keepers[pid]
                raise
    return keeper


@atexit.register
def flush_at_exit() -> None:
    if keeper := _keepers.get(os.getpid()):
        keeper.flush()
