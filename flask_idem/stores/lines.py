"""Connections that carry writes which nobody waits for."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from .pool import Pool

Then = Callable[[bool], None]


class Line(ABC):
    """One connection. It is never reopened, so what was learnt on it is true of one server process."""

    def __init__(self) -> None:
        #: Who has yet to hear of a write, oldest first, and what it takes to tell whether that write landed.
        self.owed: deque[tuple[Then, Any]] = deque()

    @abstractmethod
    def settle(self) -> None:
        """Find out what became of the owed writes, and tell."""

    def close(self) -> None:
        # A gevent timeout in one listener must not keep the news from the rest, who have their writes to repeat.
        with ExitStack() as telling:
            for _ in range(len(self.owed)):
                telling.callback(self.tell, False)

    def tell(self, landed: bool) -> None:
        self.owed.popleft()[0](landed)


L = TypeVar("L", bound=Line)


class Lines(Pool[L]):
    """The idle lines to one server."""

    def __init__(self, connect: Callable[[], L], **rules: Any) -> None:
        super().__init__(connect, lambda line: line.close(), **rules)
        self._finalizer.atexit = False  # Other exit handlers still collect.

    def collect(self) -> None:
        idle = self._idle.get(os.getpid(), [])
        for line in [line for line in idle.copy() if line.owed]:
            try:
                idle.remove(line)
            except ValueError:  # A call has taken it meanwhile.
                continue
            with suppress(Exception):
                self._settle(line, idle)

    def _settle(self, line: L, idle: list[L]) -> None:
        try:
            line.settle()
        except BaseException:
            line.close()
            self.close()  # Each of the others might take a whole timeout to fail.
            raise
        self._keep(line, idle)

    def _keep(self, connection: L, idle: list[L]) -> None:
        # One that is owed a reply stays even in a full pool, until it is collected.
        if connection.owed or len(idle) < self._max_idle:
            idle.append(connection)
        else:
            connection.close()
