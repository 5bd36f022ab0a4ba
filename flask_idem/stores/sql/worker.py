"""A database connection with a deadline on every call.

Most drivers wait for ever on a frozen server, and an app's engine is not ours to configure. So each connection has a
thread of its own, and the caller stops waiting. Where the driver can keep a deadline, the hot calls skip the thread.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from ..base import StoreFullError
from .connecting import disconnect
from .direct import LATE, Direct
from .failures import FULL, LOST_A_RACE, means

T = TypeVar("T")
Connect = Callable[[], tuple[sa.Connection, Direct | None]]


class Worker:
    _connection: sa.Connection | None = None
    _direct: Direct | None = None
    _late = False

    def __init__(self, connect: Connect, living: set[Worker], rejoin: Callable[[Worker], bool]) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._turn = threading.Lock()  # collect() comes at any time.
        self._rejoin = rejoin
        self._connect = connect
        self._thread = threading.Thread(target=self._serve, args=(living,), name="flask-idem-sql", daemon=True)
        living.add(self)
        try:
            self._thread.start()
        except RuntimeError:
            living.discard(self)
            if threading.main_thread().is_alive():
                raise

    def call(self, deadline: float, is_hot: bool, operation: Callable[..., T], *args: object) -> T:
        """``operation(link, *args)``. One that ``is_hot`` may get a :class:`Direct` for a link."""
        if not self._turn.acquire(timeout=_left(deadline)):
            raise TimeoutError(LATE)
        try:
            if self._direct is not None:
                self._direct.start(deadline)
                if is_hot:
                    return _persist(self._direct, deadline, operation, args)
            return self._hand_over(deadline, operation, args)
        finally:
            self._turn.release()

    def collect(self, deadline: float) -> None:
        """Read the reply that is owed, unless a call is doing so."""
        if self._direct is not None and self._turn.acquire(blocking=False):
            try:
                self._direct.collect(deadline)
            finally:
                self._turn.release()

    def close(self) -> None:
        try:
            if self._direct is not None:
                self._direct.give_up()
        finally:  # A gevent timeout in the listener must not leave the thread and its connection for ever.
            self._jobs.put(None)

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _hand_over(self, deadline: float, operation: Callable[..., T], args: tuple[object, ...]) -> T:
        if self._thread.ident is None:  # Python 3.12 starts no thread at exit, when the keeper has writes to finish.
            with self._connect()[0] as connection:
                return _persist(connection, deadline, operation, args)
        self._jobs.put((deadline, operation, args))
        try:
            result, error = self._replies.get(timeout=_left(deadline))
        except queue.Empty:
            self._late = True
            raise TimeoutError(LATE) from None
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def _serve(self, living: set[Worker]) -> None:
        try:
            while (job := self._jobs.get()) or self._goes_on_after_timeout():
                if job:
                    try:
                        if self._connection is None:
                            self._connection, self._direct = self._connect()
                        self._replies.put((None if self._late else _persist(self._connection, *job), None))
                    except Exception as error:
                        self._replies.put((None, error))
                    del job
        finally:
            if self._connection is not None:
                with self._turn, suppress(Exception):
                    disconnect(self._connection)
            living.discard(self)

    def _goes_on_after_timeout(self) -> bool:
        """A process so busy that connecting is slow would never recover if it dropped each late connection."""
        late, self._late = self._late, False
        return late and self._replies.get()[1] is None and self._rejoin(self)


def _persist(link: object, deadline: float, operation: Callable[..., T], args: tuple[object, ...]) -> T:
    while True:
        try:
            return operation(link, *args)
        except sa.exc.DBAPIError as error:
            if means(error, FULL):
                raise StoreFullError("The database is out of space.") from error
            if not means(error, LOST_A_RACE) or time.monotonic() > deadline:
                raise


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
