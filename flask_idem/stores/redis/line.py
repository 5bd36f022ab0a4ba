"""A connection of the store's own to one server."""

from __future__ import annotations

from functools import partial
from typing import Any

from hiredis import pack_command

from ..base import StoreFullError, Then
from ..pool import Line, Pool, is_a
from .checks import refusal
from .clients import connect

Command = tuple[Any, ...]


class RedisLine(Line):
    """One connection of redis-py or valkey-py."""

    #: This connection has been seen to run the script that ends a claim.
    can_finish = False

    def __init__(self, client: Any, timeout: float) -> None:
        super().__init__()
        self._connection = connect(client, timeout)

    def exchange(self, *commands: Command) -> list[Any]:
        """The replies, after one wait. A refusal is returned as its exception."""
        self._connection.send_packed_command([b"".join(map(pack_command, commands))], False)
        return self.settle(len(commands))

    def defer(self, then: Then, *commands: Command) -> None:
        """The write has landed if the last command answers 1."""
        self._connection.send_packed_command(list(map(pack_command, commands)), False)
        if len(commands) > 1:
            # A large value is still leaving. If the worker died with a reply unread, the system would drop the rest.
            self.settle()
        self.owed.append((then, len(commands)))

    def settle(self, expected: int = 0) -> list[Any]:
        """Read the replies to the owed writes, which come first, and then return the ``expected`` ones."""
        replies: list[Any] = []
        while self.owed or len(replies) < expected:
            try:
                replies.append(self._connection.read_response(True))
            except Exception as error:
                replies.append(refusal(error))
                if not isinstance(replies[-1], StoreFullError):
                    self.can_finish = False  # The user's rights may have changed.
            if self.owed and len(replies) == self.owed[0][1]:
                self.tell(replies[-1] == 1)
                replies.clear()
        return replies

    def close(self) -> None:
        self._connection.disconnect()
        super().close()


def pool_to(client: Any, timeout: float) -> Pool[RedisLine]:
    return Pool(
        partial(RedisLine, client, timeout),
        lambda error: is_a(error, "ConnectionError", "TimeoutError", "ReplicaError"),
    )


def call(line: RedisLine, *commands: Command) -> list[Any]:
    """The replies. A refusal is raised."""
    replies = line.exchange(*commands)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
