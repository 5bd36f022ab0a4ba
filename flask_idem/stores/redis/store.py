"""The store's operations as Redis commands."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any
from urllib.parse import parse_qs

from ..base import Appointment, Entry, Finding, Found, Store, StoreError, Then, Write
from ..pool import Pool
from ..summary import TOKEN_BYTES, is_unfinished
from .agenda import appointments_of, listing, scheduling, unscheduling
from .checks import NO_SCRIPTS, QUESTIONS, ReplicaError, judge
from .clients import client_from_url
from .cluster import Cluster
from .connection import Command, RedisConnection, pool_to
from .scan import STAGED, batches, may_be_unfinished
from .sentinel import SentinelPool

# Scripts are sent whole every time. They are short, and so a restart, failover or SCRIPT FLUSH needs no handling.
_IF_OWNED = f"#!lua flags=allow-oom\nif redis.call('GETRANGE',KEYS[1],0,{TOKEN_BYTES - 1})==ARGV[1] then "
_REPLACE = _IF_OWNED + "redis.call('SET',KEYS[1],ARGV[2],'PX',ARGV[3]) return 1 end return 0"
_DELETE = _IF_OWNED + "return redis.call('DEL',KEYS[1]) end return 0"
_PROMOTE = (
    _IF_OWNED + "if redis.call('PEXPIRE',KEYS[2],ARGV[2])==1 and redis.pcall('RENAME',KEYS[2],KEYS[1]).ok"
    " then return 1 end end redis.call('DEL',KEYS[2]) return 0"
)
_READ = "local v=redis.call('GET',KEYS[1]) return v and {v,redis.call('PTTL',KEYS[1])}"

# From this size on, copying a value into Lua and out again costs more than a second command.
_LARGE = 16 * 1024
_STAGED_MILLISECONDS = 10_000
_HEAD_BYTES = 1024


class RedisStore(Store):
    """Keys on Redis 7 or later, or Valkey: ``RedisStore("redis://localhost:6379/0", timeout=0.5)``.

    :param client: A URL, or the app's own ``Redis``, ``RedisCluster`` or Sentinel client, of redis-py or valkey-py. The
        store opens connections of its own with the client's address, login and TLS settings.
    :param timeout: Seconds to wait for a connection, for a reply, and for replicas.
    :param wait_for_replicas: A write counts only once this many replicas have it.
    :raises TypeError: The client is for asyncio.
    """

    def __init__(self, client: Any, *, timeout: float = 1.0, wait_for_replicas: int = 0) -> None:
        if isinstance(client, str):
            timeout = float(parse_qs(client.partition("?")[2]).get("socket_timeout", [timeout])[0])
            client = client_from_url(client)
        if inspect.iscoroutinefunction(getattr(client, "execute_command", None)):
            raise TypeError("RedisStore can't use an asyncio client. Give it a URL, or a redis.Redis.")
        self._is_cluster = hasattr(client, "nodes_manager")
        self._server: Cluster | Pool[RedisConnection]
        if self._is_cluster:
            self._server = Cluster(client, timeout)
        elif hasattr(getattr(client, "connection_pool", None), "sentinel_manager"):
            self._server = SentinelPool(client, timeout)
        else:
            self._server = pool_to(client, timeout)
        self._replicas = wait_for_replicas
        #: What follows each write that the replicas must confirm.
        self._wait = [("WAIT", wait_for_replicas, math.ceil(timeout * 800))] if wait_for_replicas else []
        self.defers = not (wait_for_replicas or self._is_cluster)

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        return self._insert([(name, value, ttl)])[0]

    def insert_pair(self, first: Write, second: Write) -> Found:
        return super().insert_pair(first, second) if self._is_cluster else self._insert([first, second])

    def read(self, name: str) -> Entry | None:
        return _entry(self._send(("EVAL", _READ, 1, name))[0])

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        # Staging fails on a full server, where the plain script still works.
        if len(value) >= _LARGE and self.defers:
            _, promoted = self._server.run(RedisConnection.exchange, _staged(name, token, value, ttl))
            if promoted == 1:
                return True
        replies = self._send(_replacement(name, token, value, ttl), *self._wait)
        self._require_replicas(replies)
        return bool(replies[0])

    def replace_soon(self, name: str, token: bytes, value: bytes, ttl: float, then: Then) -> bool:
        if self.defers:
            write = name, token, value, ttl
            self._server.run(
                RedisConnection.defer, [_replacement(*write)] if len(value) < _LARGE else _staged(*write), then
            )
        return self.defers

    def delete(self, name: str, token: bytes) -> bool:
        return bool(self._send(("EVAL", _DELETE, 1, name, token))[0])

    def collect(self) -> None:
        if isinstance(self._server, Pool):
            self._server.collect()

    def scan(self, prefix: str, *, unfinished: bool = False) -> Iterator[tuple[str, Entry]]:
        for primary in self._primaries():
            exchange = partial(primary.run, RedisConnection.exchange)
            for names in batches(partial(primary.run, _call), prefix):
                if unfinished:  # The first bytes show most records to be done, so their responses are not fetched.
                    heads = exchange([("GETRANGE", name, 0, _HEAD_BYTES) for name in names])
                    names = list(compress(names, map(may_be_unfinished, heads)))
                for name, reply in zip(names, exchange([("EVAL", _READ, 1, name) for name in names]), strict=True):
                    # An error means that the name has just moved to another node of a Cluster.
                    entry = self.read(name) if isinstance(reply, Exception) else _entry(reply)
                    if entry and (not unfinished or is_unfinished(entry.value)):
                        yield name, entry

    def scan_unfinished(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        return self.scan(prefix, unfinished=True)

    def schedule(self, agenda: str, name: str, delay: float) -> bytes:
        token: bytes = self._send(scheduling(agenda, name, delay))[0]
        return token

    def unschedule(self, agenda: str, name: str, token: bytes | None = None) -> None:
        self._send(unscheduling(agenda, name, token))

    def appointments(self, agenda: str, start: float, end: float, limit: int | None = None) -> list[Appointment]:
        return appointments_of(self._send(listing(agenda, start, end, limit))[0])

    def check(self) -> list[Finding]:
        findings: list[Finding] = []
        for primary in self._primaries():
            try:
                findings += judge(primary.run(RedisConnection.exchange, QUESTIONS), self._is_cluster)
            except ReplicaError as error:
                findings.append(Finding(str(error)))
        return list(dict.fromkeys(findings))

    def close(self) -> None:
        self._server.close()

    def _send(self, *commands: Command) -> list[Any]:
        replies: list[Any] = self._server.run(_call, commands)
        return replies

    def _insert(self, writes: Sequence[tuple[str, bytes, float]]) -> Found:
        commands = []
        for name, value, ttl in writes:
            commands.append(("SET", name, value, b"NX", b"GET", b"PX", math.ceil(ttl * 1000)))
        replies = self._server.run(_call, [*commands, *self._wait], name)
        if self._wait and replies[0] in (None, writes[0][1]):  # A replay needs no replica.
            self._require_replicas(replies)
        return tuple(replies[:2])

    def _require_replicas(self, replies: list[Any]) -> None:
        if self._wait and replies[-1] < self._replicas:
            raise StoreError(f"Only {replies[-1]} of {self._replicas} Redis replicas confirmed the write.")

    def _primaries(self) -> list[Pool[RedisConnection]]:
        return self._server.primaries() if isinstance(self._server, Cluster) else [self._server]


def _call(connection: RedisConnection | Cluster, commands: Sequence[Command], claimed: str = "") -> list[Any]:
    """The replies. A refusal is raised. ``claimed`` is a name that the commands claim."""
    if claimed and not connection.can_finish:
        # No view may run whose response could not be recorded. No value has this token, so nothing is written.
        [reply] = connection.exchange([_replacement(claimed, b"-", b"", 1)])
        if type(reply).__name__ in ("ResponseError", "NoPermissionError"):
            raise StoreError(NO_SCRIPTS.format(reply))
        if isinstance(reply, Exception):
            raise reply
        connection.can_finish = True
    replies = connection.exchange(commands)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _replacement(name: str, token: bytes, value: bytes, ttl: float) -> Command:
    return "EVAL", _REPLACE, 1, name, token, value, math.ceil(ttl * 1000)


def _staged(name: str, token: bytes, value: bytes, ttl: float) -> list[Command]:
    """Write the value under a name of its own, which a script then renames. Lua never sees it."""
    # The name comes first for a user's key patterns, and again in braces to share its slot behind a proxy.
    stage = f"{name}{{{name}}}{os.urandom(8).hex()}{STAGED}"
    return [
        ("SET", stage, value, "PX", _STAGED_MILLISECONDS),
        ("EVAL", _PROMOTE, 2, name, stage, token, math.ceil(ttl * 1000)),
    ]


def _entry(reply: list[Any] | None) -> Entry | None:
    if reply is None:
        return None
    value, milliseconds = reply
    return Entry(value, math.inf if milliseconds == -1 else (milliseconds + 1) / 1000)
