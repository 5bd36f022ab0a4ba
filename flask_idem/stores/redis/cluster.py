"""Redis Cluster, through the library's own client, which finds each key's node and follows redirects."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..pool import Pool
from .checks import refusal
from .clients import bounded_cluster
from .connection import Command, RedisConnection, pool_to


class Cluster:
    """Stands in for both a ``Pool`` (:meth:`run`) and a ``RedisConnection`` (:meth:`exchange`)."""

    can_finish = False

    def __init__(self, client: Any, timeout: float) -> None:
        # A client connects as it is made, and has locks that a fork could leave taken. So each process makes its own.
        self._client_of = cache(lambda pid: bounded_cluster(client, timeout))
        self._pools: dict[str, Pool[RedisConnection]] = {}
        self._timeout = timeout

    def run(self, operation: Callable[..., Any], *args: object) -> Any:
        return operation(self, *args)

    def exchange(self, commands: Sequence[Command]) -> list[Any]:
        command, *wait = commands
        client = self._client_of(os.getpid())
        name = command[3] if command[0] == "EVAL" else command[1]
        if wait:
            # WAIT counts the writes of its own connection, so the write and WAIT share a RedisConnection. That
            # follows no redirect, so a cheap read first brings the client's map of slots up to date.
            self.exchange([("PTTL", name)])
            pool = self._pool(client.get_node_from_key(name))
            return list(pool.run(RedisConnection.exchange, commands))
        try:
            # A client that is told the node does not send the command again after a timeout. Without get=True, it
            # would turn the reply to SET into a bool.
            return [client.execute_command(*command, target_nodes=client.get_node_from_key(name), get=True)]
        except Exception as error:
            self.can_finish = False
            return [refusal(error)]

    def primaries(self) -> list[Pool[RedisConnection]]:
        client = self._client_of(os.getpid())
        client.nodes_manager.initialize()  # A node may have joined since the last redirect.
        return [self._pool(node) for node in client.get_primaries()]

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()
        self._client_of.cache_clear()  # A client closes its connections when it is collected.

    def _pool(self, node: Any) -> Pool[RedisConnection]:
        if node.name not in self._pools:
            client = self._client_of(os.getpid())
            client_to = getattr(client, "get_valkey_connection", None) or client.get_redis_connection
            self._pools[node.name] = pool_to(client_to(node), self._timeout)
        return self._pools[node.name]
