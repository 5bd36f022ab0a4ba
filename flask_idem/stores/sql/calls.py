"""One process's calls to the database: at most eight at a time, and each with a deadline.

Most drivers wait for ever on a frozen server, and an app's engine is not ours to configure. So connecting runs in a
thread, for which the caller stops waiting. So does every call on a driver that can't keep a deadline itself.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from ..base import StoreError, StoreFullError
from ..pool import Pool
from .connection import SQLConnection
from .failures import FULL, LATE, LOST_A_RACE, means, wants_new_connection

T = TypeVar("T")

_MAX_CALLS = 8
# Includes the threads that are still waiting for a frozen server.
_MAX_THREADS = 64
# How many timeouts a call may queue for, behind others that are being answered.
_PATIENCE = 5
# Starting a thread costs about as much as a call, so each waits this long for another job.
_LINGER_SECONDS = 1
# A connection that has been idle for longer is pinged before its next call.
_TRUSTED_SECONDS = 30


class Calls:
    _answered = 0.0

    def __init__(self, connect: Callable[[], SQLConnection], timeout: float) -> None:
        self._open = connect
        self._timeout = timeout
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # A semaphore, at a tenth of the cost.
        for _ in range(_MAX_CALLS):
            self._turns.put(None)
        self._threads = threading.Semaphore(_MAX_THREADS)
        self._idle_threads = threading.Semaphore(0)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.pool = Pool(self._connect, wants_new_connection, _MAX_CALLS)

    def run(self, operation: Callable[[SQLConnection], T], *, in_thread: bool = False) -> T:
        """``in_thread`` is for an operation that uses ``sa_connection``, which keeps no deadline."""
        deadline = self._take_turn()
        try:
            result: T = self.pool.run(self._ping_and_call, operation, deadline, in_thread, deadline=deadline)
            self._answered = time.monotonic()
            return result
        finally:
            self._turns.put(None)

    def collect(self) -> None:
        # This takes a turn, or a call might open a ninth connection. With no turn free, none is idle.
        with suppress(queue.Empty):
            self._turns.get_nowait()
            try:
                self.pool.collect()
            finally:
                self._turns.put(None)

    def _take_turn(self) -> float:
        """Wait for a free turn, and return the call's deadline.

        Each answer to another call moves the deadline on, so a burst is slow but not refused.
        """
        began = time.monotonic()
        while (left := self._deadline(began) - time.monotonic()) > 0:
            with suppress(queue.Empty):
                self._turns.get(timeout=left)
                return max(self._deadline(began), time.monotonic() + 0.05)
        raise TimeoutError(LATE)

    def _deadline(self, began: float) -> float:
        return min(max(began, self._answered) + self._timeout, began + _PATIENCE * self._timeout)

    def _connect(self, deadline: float) -> SQLConnection:
        job = self._start(self._open)
        try:
            return _result(job, deadline)
        except BaseException:
            # A process so busy that connecting is slow would never recover if it dropped each late connection.
            job.add_done_callback(self._keep_late)
            raise

    def _keep_late(self, job: Future[SQLConnection]) -> None:
        if job.exception() is None:
            self.pool.use(job.result(), SQLConnection.read_owed_replies)

    def _ping_and_call(
        self, connection: SQLConnection, operation: Callable[[SQLConnection], T], deadline: float, in_thread: bool
    ) -> T:
        """A firewall drops idle connections silently. A short ping leaves the call time to open another."""
        now = time.monotonic()
        if now - connection.last_used > _TRUSTED_SECONDS:
            try:
                self._call(connection, SQLConnection.ping, now + (deadline - now) / 4, in_thread=False)
            except TimeoutError as error:
                raise ConnectionError("An idle connection did not answer.") from error
        result = self._call(connection, operation, deadline, in_thread)
        connection.last_used = time.monotonic()
        return result

    def _call(
        self, connection: SQLConnection, operation: Callable[[SQLConnection], T], deadline: float, in_thread: bool
    ) -> T:
        connection.start(deadline)
        if connection.keeps_deadline and not in_thread:
            return _persist(operation, connection, deadline)
        connection.job = self._start(lambda: _persist(operation, connection, deadline))
        result: T = _result(connection.job, deadline)
        connection.job = None  # An idle connection should hold no response.
        return result

    def _start(self, function: Callable[[], T]) -> Future[T]:
        """Run ``function`` in a daemon thread.

        Python joins an executor's threads at exit, and one may be waiting for a frozen server.
        """
        job: Future[T] = Future()
        if self._idle_threads.acquire(blocking=False):
            self._jobs.put((job, function))
            return job
        if not self._threads.acquire(blocking=False):
            raise StoreError("Too many earlier calls are still waiting for the database.")
        try:
            threading.Thread(target=self._serve, args=(job, function), name="flask-idem-sql", daemon=True).start()
        except RuntimeError:
            self._threads.release()
            if threading.main_thread().is_alive():
                raise
            job.set_result(function())  # Python 3.12 starts no thread at exit, when the keeper has writes to finish.
        return job

    def _serve(self, *task: Any) -> None:
        while task:
            job, function = task
            try:
                job.set_result(function())
            except Exception as error:
                job.set_exception(error)
            task = self._next_task()
        self._threads.release()

    def _next_task(self) -> Any:
        """``None`` if no call needs this thread for a while."""
        self._idle_threads.release()
        while True:
            with suppress(queue.Empty):
                return self._jobs.get(timeout=_LINGER_SECONDS)
            if self._idle_threads.acquire(blocking=False):  # Otherwise a call is already counting on this thread.
                return None


def _result(job: Future[T], deadline: float) -> T:
    try:
        return job.result(deadline - time.monotonic())
    except futures.TimeoutError:  # Before Python 3.11 this is not the built-in one.
        raise TimeoutError(LATE) from None


def _persist(operation: Callable[[SQLConnection], T], connection: SQLConnection, deadline: float) -> T:
    while True:
        try:
            return operation(connection)
        except sa.exc.DBAPIError as error:
            is_late = time.monotonic() >= deadline
            if is_late and error.connection_invalidated:  # This is how PyMySQL gives up.
                raise TimeoutError(LATE) from error
            if means(error, FULL):
                raise StoreFullError("The database is out of space.") from error
            if is_late or not means(error, LOST_A_RACE):
                raise
