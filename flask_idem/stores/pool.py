"""Idle connections, kept for the next call, and the writes on them that nobody has waited for.

The clients' own pools won't do: pymemcache's reuses a connection after a fork or an interrupted read, which crosses
replies, redis-py's doubles the cost of a call, and sqlite3 has none.
"""

from __future__ import annotations

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Generic, TypeVar

from .base import StoreFullError, Then, ValueTooLargeError


class Connection:
    """One connection to a server. It is never reopened, so it only ever talks to one server process."""

    def __init__(self) -> None:
        #: The deferred writes whose replies are unread, oldest first. Each has its callback, and whatever the subclass
        #: needs to tell whether the write landed.
        self.owed: deque[tuple[Then, Any]] = deque()

    def read_owed_replies(self) -> object:
        """Find out whether each write in :attr:`owed` landed, and :meth:`tell` its callback."""

    def tell(self, landed: bool) -> None:
        self.owed.popleft()[0](landed)

    def close(self) -> None:
        # A gevent timeout in one callback must not skip the other callbacks, which have to repeat their writes.
        with ExitStack() as telling:
            for _ in self.owed:
                telling.callback(self.tell, False)


C = TypeVar("C", bound=Connection)

# A child of fork must neither use nor close its parent's connections, so this keeps them from being collected.
_inherited: list[Connection] = []


class Pool(Generic[C]):
    """The idle connections to one server, by process id.

    :param is_gone: Whether an error shows that the server has restarted, failed over or vanished. All idle connections
        are then dropped, since each would cost a request.
    """

    def __init__(self, connect: Callable[..., C], is_gone: Callable[[BaseException], bool], max_idle: int = 32) -> None:
        self._connect = connect
        self._is_gone = is_gone
        self._max_idle = max_idle
        self._idle: dict[int, list[C]] = defaultdict(list)
        # Don't close the connections at exit, when the keeper still has replies to collect.
        weakref.finalize(self, _abandon, self._idle).atexit = False

    def run(self, operation: Callable[..., Any], *args: object, **connect_options: object) -> Any:
        """Call ``operation(connection, *args)``. If an idle connection proves dead, repeat the call on a new one."""
        try:
            connection = self._idle[os.getpid()].pop()
        except IndexError:
            pass
        else:
            try:
                return self.use(connection, operation, args)
            except Exception as error:
                if is_a(error, "TimeoutError") or not self._is_gone(error):
                    raise
        return self.use(self._connect(**connect_options), operation, args)

    def use(self, connection: C, operation: Callable[..., Any], args: tuple[object, ...] = ()) -> Any:
        """Call ``operation(connection, *args)``, and then keep the connection or close it."""
        is_sound = True
        try:
            return operation(connection, *args)
        except BaseException as error:
            # After any other error a reply may be on its way, which the next call would take for its own.
            is_sound = isinstance(error, (StoreFullError, ValueTooLargeError))
            if self._is_gone(error):
                _close_idle(self._idle)
            raise
        finally:
            idle = self._idle[os.getpid()]
            # A connection that is owed a reply stays even in a full pool, until the reply is collected.
            if is_sound and (connection.owed or len(idle) < self._max_idle):
                idle.append(connection)
            else:
                connection.close()

    def collect(self) -> None:
        idle = self._idle[os.getpid()]
        for connection in idle.copy():
            if connection.owed:
                with suppress(Exception):
                    idle.remove(connection)  # This raises if a call has taken the connection meanwhile.
                    self.use(connection, type(connection).read_owed_replies)

    def close(self) -> None:
        self.collect()
        _close_idle(self._idle)


def _close_idle(by_process: dict[int, list[C]]) -> None:
    with suppress(IndexError):
        while True:
            by_process[os.getpid()].pop().close()


def _abandon(by_process: dict[int, list[C]]) -> None:
    _close_idle(by_process)
    for connections in by_process.values():
        _inherited.extend(connections)


def is_a(error: BaseException, *names: str) -> bool:
    """By name, since Python, redis-py and valkey-py each have their own ``TimeoutError`` and ``ConnectionError``."""
    return any(kind.__name__ in names for kind in type(error).__mro__)
