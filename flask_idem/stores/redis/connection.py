"""A connection of the store's own to one Redis server."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from hiredis import pack_command

from ..base import StoreFullError, Then
from ..pool import Connection, Pool, is_a
from .checks import refusal
from .clients import connect

Command = tuple[Any, ...]


class RedisConnection(Connection):
    """One connection of redis-py or valkey-py."""

    def __init__(self, client: Any, timeout: float, sentinels: object = None) -> None:
        super().__init__()
        #: True once the server has let this connection run the Lua script that ends a claim.
        self.can_finish = False
        self._raw = connect(client, timeout, sentinels)

    def require_primary(self) -> None:
        """Raise ``ConnectionError`` if the server is known to have been replaced. The pool then connects afresh."""

    def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """Send the commands in one round trip, and return the replies. A refusal is returned as its exception."""
        self.require_primary()
        self._raw.send_packed_command([b"".join(map(pack_command, commands))], False)
        return self.read_owed_replies(len(commands))

    def defer(self, commands: list[Command], then: Then) -> None:
        """Send a write without waiting. ``then`` later hears that it landed if the last command answers 1."""
        self.require_primary()
        self._raw.send_packed_command(list(map(pack_command, commands)), False)
        if len(commands) > 1:
            # A large value may still be in the socket's send buffer. If the worker died with an earlier reply unread,
            # the kernel would reset the connection and drop that buffer.
            self.read_owed_replies()
            self.owed.append((lambda landed: None, None))  # Nobody needs the reply to the SET that stages it.
        self.owed.append((then, None))

    def read_owed_replies(self, expected: int = 0) -> list[Any]:
        """Read the replies to the owed writes, which come first, and then return the ``expected`` ones."""
        self.require_primary()  # A write that only the old primary has confirmed must be repeated.
        replies = []
        for _ in range(len(self.owed) + expected):
            try:
                reply = self._raw.read_response(True)
            except Exception as error:
                reply = refusal(error)
                # Any refusal but a full server's may mean that the Redis user has lost the right to run scripts.
                self.can_finish &= isinstance(reply, StoreFullError)
            if self.owed:
                self.tell(reply == 1)
            else:
                replies.append(reply)
        return replies

    def close(self) -> None:
        self._raw.disconnect()
        super().close()


def pool_to(client: Any, timeout: float) -> Pool[RedisConnection]:
    return Pool(partial(RedisConnection, client, timeout), is_gone)


def is_gone(error: BaseException) -> bool:
    return is_a(error, "ConnectionError", "TimeoutError", "ReplicaError")
