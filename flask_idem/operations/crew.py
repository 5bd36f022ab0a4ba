"""A few threads that make a resumer's attempts. There is no queue here: the store's agenda is the only one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from .records import KeyRecord

#: A workflow's id, and what deals with it. That returns the workflow's record if it has made an attempt.
Job = tuple[str, Callable[[], KeyRecord | None]]


class Crew:
    """Leaving its ``with`` block waits for the jobs that are under way."""

    def __init__(self, size: int, on_attempt: Callable[[KeyRecord], object]) -> None:
        if type(size) is not int or size < 1:
            raise ValueError(f"concurrency must be a whole number from 1, not {size!r}.")
        self._on_attempt = on_attempt
        self._threads = ThreadPoolExecutor(size, "flask-idem-resumer")
        self._free = threading.Semaphore(size)
        self._busy_with: set[str] = set()
        self._errors: list[BaseException] = []

    def __enter__(self) -> Crew:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._threads.shutdown()
        if error is None:
            self._raise_an_error()

    def start(self, jobs: Iterable[Job]) -> None:
        """Start each as soon as a thread is free. Raises what an earlier job has raised, such as the store's error."""
        self._raise_an_error()
        for id, work in jobs:
            if id not in self._busy_with:
                self._free.acquire()
                self._busy_with.add(id)
                self._threads.submit(self._do, id, work)
            self._raise_an_error()

    def _do(self, id: str, work: Callable[[], KeyRecord | None]) -> None:
        try:
            if record := work():
                self._on_attempt(record)
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._busy_with.discard(id)
            self._free.release()

    def _raise_an_error(self) -> None:
        if self._errors:
            error = self._errors[0]
            self._errors.clear()
            raise error
