"""Follows the primary that the Sentinels name.

After a planned failover the old primary takes writes for some ten seconds more, and then discards them. Its
connections show no sign of that, so each process keeps asking the Sentinels, in the background.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from functools import partial
from typing import Any

from redis.sentinel import MasterNotFoundError

from ..pool import Pool
from .clients import bounded_sentinel
from .connection import RedisConnection, is_gone

_POLL_SECONDS = 0.2
# Sentinels that are set up afresh count epochs from 0 again. So an answer that none repeats for this long gives way.
_TRUSTED_SECONDS = 5.0


class SentinelPool(Pool[RedisConnection]):
    """Connections to the current primary."""

    def __init__(self, client: Any, timeout: float) -> None:
        self._watches: dict[int, Watch] = {}
        super().__init__(partial(_connect, self._watches, client, timeout), is_gone)
        weakref.finalize(self, self._watches.clear).atexit = False

    def close(self) -> None:
        super().close()
        self._watches.clear()


class Watch:
    """One process's knowledge of the primary. Its threads run while it is in ``watches``, under their process id."""

    def __init__(self, watches: dict[int, Watch], pool: Any, timeout: float) -> None:
        #: Stays as it is while no Sentinel answers.
        self.primary: tuple[str, int] | None = None
        self._epoch = -1
        self._heard_at = 0.0
        self._lock = threading.Lock()
        self._watches = watches
        self._manager = pool.sentinel_manager
        self._service = pool.service_name
        self._timeout = timeout
        self._errors: dict[int, str] = {}
        #: Set once a Sentinel has named the primary, or all have failed to.
        self._has_asked = threading.Event()

    def start(self) -> None:
        # A thread for each Sentinel, so that a frozen one does not delay the news from the others.
        for sentinel in list(self._manager.sentinels):
            client = bounded_sentinel(sentinel, self._timeout)
            threading.Thread(target=self._poll, args=[client], name="flask-idem-sentinel", daemon=True).start()

    def discover_master(self, service_name: str) -> tuple[str, int]:
        """A new connection calls this in place of ``Sentinel.discover_master``, which would wait for a Sentinel."""
        self._has_asked.wait(self._timeout)
        if primary := self.primary:
            return primary
        reasons = " ".join(self._errors.copy().values()) or "No Sentinel has answered."
        raise MasterNotFoundError(f"No master found for {service_name!r}. {reasons}")

    def _poll(self, sentinel: Any) -> None:
        # Under gevent this is a greenlet, and greenlets survive a fork.
        while self._watches.get(os.getpid()) is self:
            try:
                self._hear(*self._ask(sentinel))
            except Exception as error:
                self._errors[id(sentinel)] = f"{type(error).__name__}: {error}"
            if self.primary or len(self._errors) == len(self._manager.sentinels):
                self._has_asked.set()
            time.sleep(_POLL_SECONDS)
        self.primary = None  # This retires a connection that was in use while the store closed.
        sentinel.close()

    def _ask(self, sentinel: Any) -> tuple[int, tuple[str, int]]:
        # The Sentinel that leads a failover has the new epoch in its state at once, but the old address until every
        # replica has moved. The second command has the new address at once. In this order, no address is older than
        # its epoch.
        state = sentinel.sentinel_master(self._service)
        host, port = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        if not self._manager.check_master_state(state, self._service):
            raise MasterNotFoundError("A Sentinel takes the primary to be down, or knows too few other Sentinels.")
        # redis-py has no public way to read the app's force_master_ip.
        host = getattr(self._manager, "_force_master_ip", None) or os.fsdecode(host)
        return int(state["config-epoch"]), (host, int(port))

    def _hear(self, epoch: int, primary: tuple[str, int]) -> None:
        """Sentinels learn of a failover at different times. As among themselves, the highest epoch wins."""
        with self._lock:
            now = time.monotonic()
            is_repeated = (epoch, primary) == (self._epoch, self.primary)
            if epoch > self._epoch or is_repeated or now > self._heard_at + _TRUSTED_SECONDS:
                self._epoch, self.primary, self._heard_at = epoch, primary, now


class SentinelConnection(RedisConnection):
    def __init__(self, client: Any, timeout: float, watch: Watch) -> None:
        super().__init__(client, timeout, watch)
        self._watch = watch
        self._address = self._raw.host, self._raw.port

    def require_primary(self) -> None:
        if self._watch.primary != self._address:
            raise ConnectionError("Sentinel has named another primary.")


def _connect(watches: dict[int, Watch], client: Any, timeout: float) -> SentinelConnection:
    new = Watch(watches, client.connection_pool, timeout)
    watch = watches.setdefault(os.getpid(), new)
    if watch is new:
        try:
            watch.start()
        except BaseException:  # A gevent timeout, say. The next call starts again, so that no Sentinel is left out.
            watches.clear()
            raise
    return SentinelConnection(client, timeout, watch)
