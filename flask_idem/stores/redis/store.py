from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs

from ..base import Entry, Finding, Store, StoreError, Write
from ..lines import Lines, Then
from ..summary import TOKEN_BYTES, summarise_value
from .clients import client_from_url
from .line import NOT_A_CLUSTER_CLIENT, Command, RedisLine, ReplicaError, is_redirect
from .scan import STAGED, batches, maybe_unfinished
from .servers import Cluster, Primary, primaries_of

# Sent whole every time. They are short, and so a restart, failover or SCRIPT FLUSH needs no handling.
_EVEN_IF_FULL = "#!lua flags=allow-oom\n"
_IF_OWNED = _EVEN_IF_FULL + f"if redis.call('GETRANGE',KEYS[1],0,{TOKEN_BYTES - 1})==ARGV[1] then "
_REPLACE = (_IF_OWNED + "redis.call('SET',KEYS[1],ARGV[2],'PX',ARGV[3]) return 1 end return 0").encode()
_DELETE = (_IF_OWNED + "return redis.call('DEL',KEYS[1]) end return 0").encode()
_PROMOTE = (
    _IF_OWNED + "if redis.call('PEXPIRE',KEYS[2],ARGV[2])==1 and redis.pcall('RENAME',KEYS[2],KEYS[1]).ok"
    " then return 1 end end redis.call('DEL',KEYS[2]) return 0"
).encode()
_READ = b"local v=redis.call('GET',KEYS[1]) return v and {v,redis.call('PTTL',KEYS[1])}"

# From this size on, copying a value into Lua and out again costs more than a second command.
_LARGE = 16 * 1024
_STAGED_MILLISECONDS = 10_000
_NO_TOKEN = b"-"
_NO_SCRIPTS = "Redis can't record a response: that takes version 7 or later, and a user who may run EVAL. It says: {}"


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
            url, client = client, client_from_url(client)
            timeout = float(parse_qs(url.partition("?")[2]).get("socket_timeout", [timeout])[0])
        if inspect.iscoroutinefunction(getattr(client, "execute_command", None)):
            raise TypeError("RedisStore can't use an asyncio client. Give it a URL, or a redis.Redis.")
        self._servers = (Cluster if hasattr(client, "nodes_manager") else Primary)(client, timeout)
        self._replicas = wait_for_replicas
        self._wait = ("WAIT", wait_for_replicas, _milliseconds(timeout * 0.8))
        self.defers = not wait_for_replicas

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        return self._servers.run(name, self._insert, [_claim(name, value, ttl)])[0]

    def insert_pair(self, first: Write, second: Write) -> tuple[bytes | None, bytes | None]:
        if isinstance(self._servers, Cluster):
            return super().insert_pair(first, second)
        one, other = self._servers.run(first[0], self._insert, [_claim(*first), _claim(*second)])
        return one, other

    def insert_and_read(self, write: Write, other: str) -> tuple[bytes | None, bytes | None]:
        if isinstance(self._servers, Cluster):
            return super().insert_and_read(write, other)
        existing, value = self._servers.run(write[0], self._insert, [_claim(*write), (b"GET", other)])
        return existing, value

    def read(self, name: str) -> Entry | None:
        [reply] = self._servers.run(name, RedisLine.call, [("EVAL", _READ, 1, name)])
        return _entry(*reply) if reply else None

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        return self._servers.run(name, self._replace, name, token, value, ttl)

    def replace_soon(self, name: str, token: bytes, value: bytes, ttl: float, then: Then) -> bool:
        if self.defers:
            commands = (_staged if len(value) >= _LARGE else _direct)(name, token, value, ttl)
            self._servers.run(name, RedisLine.defer, commands, then)
        return self.defers

    def delete(self, name: str, token: bytes) -> bool:
        return bool(self._servers.run(name, RedisLine.call, [("EVAL", _DELETE, 1, name, token)])[0])

    def collect(self) -> None:
        for server in self._servers.in_use():
            server.collect()

    def scan(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        for server in self._servers.primaries():
            for names in batches(server, prefix):
                yield from self._entries(server, names)

    def scan_unfinished(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        for server in self._servers.primaries():
            for names in batches(server, prefix):
                for name, entry in self._entries(server, maybe_unfinished(server, names)):
                    if (summary := summarise_value(entry.value)) and summary.state != "done":
                        yield name, entry

    def check(self) -> list[Finding]:
        findings = []
        for server in self._servers.primaries():
            try:
                script, info, slots = server.run(
                    RedisLine.exchange, [("EVAL", _EVEN_IF_FULL + "return 1", 0), ("INFO",), ("CLUSTER", "SLOTS")]
                )
            except ReplicaError as error:
                findings.append(Finding(str(error)))
                continue
            if isinstance(script, Exception):
                findings.append(Finding(_NO_SCRIPTS.format(script)))
            if isinstance(self._servers, Primary) and isinstance(slots, list) and len(primaries_of(slots)) > 1:
                findings.append(Finding(NOT_A_CLUSTER_CLIENT))
            findings += _judge_settings(info)
        return list(dict.fromkeys(findings))

    def close(self) -> None:
        self.collect()
        for server in self._servers.in_use():
            server.close()

    def _insert(self, line: RedisLine, commands: list[Command]) -> list[bytes | None]:
        if not line.can_finish:
            _try_finishing(line, commands[0][1])
        if not self._replicas:
            return line.call(commands)
        *found, replicas = line.call([*commands, self._wait])
        if found[0] in (None, commands[0][2]):  # A replay needs no replica.
            self._require(replicas)
        return found

    def _replace(self, line: RedisLine, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        wait = [self._wait] if self._replicas else []
        # Staging fails on a full server, and while a slot moves.
        replies = line.exchange(_staged(name, token, value, ttl) + wait)[1:] if len(value) >= _LARGE else [0]
        if replies[0] != 1:
            replies = line.call(_direct(name, token, value, ttl) + wait)
        if wait:
            self._require(replies[1])
        return bool(replies[0])

    def _require(self, replicas: int | Exception) -> None:
        if isinstance(replicas, Exception):
            raise replicas
        if replicas < self._replicas:
            raise StoreError(f"Only {replicas} of {self._replicas} Redis replicas confirmed the write.")

    def _entries(self, server: Lines[RedisLine], names: list[str]) -> Iterator[tuple[str, Entry]]:
        replies = server.run(RedisLine.exchange, [(command, name) for name in names for command in ("GET", "PTTL")])
        for name, value, time_left in zip(names, replies[::2], replies[1::2], strict=True):
            has_moved = isinstance(value, Exception) or isinstance(time_left, Exception)
            if entry := self.read(name) if has_moved else _entry(value, time_left):
                yield name, entry


def _claim(name: str, value: bytes, ttl: float) -> Command:
    return b"SET", name, value, b"NX", b"GET", b"PX", _milliseconds(ttl)


def _direct(name: str, token: bytes, value: bytes, ttl: float) -> list[Command]:
    return [(b"EVAL", _REPLACE, b"1", name, token, value, _milliseconds(ttl))]


def _staged(name: str, token: bytes, value: bytes, ttl: float) -> list[Command]:
    """Write the value under a name of its own, which a script then renames. Lua never sees it."""
    # The name comes first for a user's key patterns, and again in braces to share its slot.
    stage = f"{name}{{{name}}}{os.urandom(8).hex()}{STAGED}"
    return [
        (b"SET", stage, value, b"PX", _STAGED_MILLISECONDS),
        (b"EVAL", _PROMOTE, b"2", name, stage, token, _milliseconds(ttl)),
    ]


def _try_finishing(line: RedisLine, name: str) -> None:
    """Once on each connection, so that no view runs whose response can't be recorded."""
    [reply] = line.exchange(_direct(name, _NO_TOKEN, b"", 1))
    if isinstance(reply, Exception):
        # What is no ResponseError itself is a Cluster's redirect or outage.
        is_refusal = type(reply).__name__ in ("ResponseError", "NoPermissionError") and not is_redirect(reply)
        raise StoreError(_NO_SCRIPTS.format(reply)) if is_refusal else reply
    line.can_finish = True


def _judge_settings(info: bytes | Exception) -> Iterator[Finding]:
    if isinstance(info, Exception):
        message = "Redis refuses INFO. See for yourself that it has maxmemory-policy noeviction and appendonly yes."
        yield Finding(message, at_startup=False, is_problem=False)
        return
    settings = dict(line.partition(":")[::2] for line in info.decode(errors="replace").splitlines())
    if settings.get("maxmemory", "0") != "0" and (policy := settings.get("maxmemory_policy")) != "noeviction":
        yield Finding(f"Redis evicts live keys when full ({policy}). Set maxmemory-policy noeviction.")
    if settings.get("aof_enabled") != "1":
        message = "Redis has no append-only file, so a restart forgets recent keys. Set appendonly yes."
        yield Finding(message, at_startup=False)


def _entry(value: bytes | None, milliseconds: int) -> Entry | None:
    if value is None or milliseconds == -2:
        return None
    return Entry(value, math.inf if milliseconds == -1 else (milliseconds + 1) / 1000)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
