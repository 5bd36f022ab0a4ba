from __future__ import annotations

import itertools
import math
import socket
import ssl
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from pymemcache.client.base import Client, normalize_server_spec
from pymemcache.exceptions import MemcacheClientError, MemcacheServerError, MemcacheUnexpectedCloseError

from .base import Entry, Finding, Found, Store, StoreError, StoreFullError, Then, ValueTooLargeError, Write
from .pool import Connection, Pool
from .summary import TOKEN_BYTES

T = TypeVar("T")
Address = tuple[str, int] | str
#: By name, for the claims that this process has won: the token, the CAS id, and when that id was asked for.
Claims = dict[str, tuple[bytes, bytes, int]]

_MAX_RELATIVE_TTL = 30 * 24 * 3600
_MAX_TIMESTAMP = 2**31 - 1
_MAX_CLAIMS = 10_000
# A deferred write is confirmed by reading it back. A larger value would make that costly, and takes the
# server several reads, between which a retry can overtake it.
_MAX_DEFERRED_BYTES = 8 * 1024
_NO_CAS = "has CAS off, so no response can be recorded. Start it without -C."

_moments = itertools.count()


class MemcachedStore(Store):
    """Keys on one or more memcached servers, version 1.6 or later: ``MemcachedStore("cache-1:11211")``.

    A key always belongs to the same server, and is refused while that one is down: another would grant it again.

    :param servers: ``"host:port"``, or several. Every worker needs the same ones, written alike, in any order.
    :param timeout: Seconds to wait for a connection, and for a reply.
    :param tls: ``True`` to verify the servers against the system's certificates, or a context of your own.
    :raises ValueError: A server is not written as an address.
    """

    defers = True

    def __init__(
        self, servers: str | Sequence[str], *, timeout: float = 1.0, tls: bool | ssl.SSLContext = False
    ) -> None:
        specs = servers.split(",") if isinstance(servers, str) else servers
        addresses = sorted({_address(spec.strip()) for spec in specs or [""]}, key=str)
        # A value that outlasts memcached's timestamps never expires, and so could not say when its lease is over.
        self.longest_ttl = min(Store.longest_ttl, (_MAX_TIMESTAMP - time.time()) / 2)
        context = ssl.create_default_context() if tls is True else tls or None
        self._pools = [Pool(partial(_Connection, address, timeout, context, {}), _is_gone) for address in addresses]

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        return self._run(name, _Connection.insert, [(name, value, ttl)])[0]

    def insert_pair(self, first: Write, second: Write) -> Found:
        if self._pool(first.name) is not self._pool(second.name):
            return super().insert_pair(first, second)
        one, other = self._run(first.name, _Connection.insert, [first, second])
        return one, other

    def read(self, name: str) -> Entry | None:
        return self._run(name, _Connection.read, name)

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        return self._run(name, _Connection.swap, name, token, value, ttl)

    def replace_soon(self, name: str, token: bytes, value: bytes, ttl: float, then: Then) -> bool:
        return len(value) <= _MAX_DEFERRED_BYTES and self._run(name, _Connection.defer, name, token, value, ttl, then)

    def delete(self, name: str, token: bytes) -> bool:
        return self._run(name, _Connection.swap, name, token, b"", None)

    def collect(self) -> None:
        for pool in self._pools:
            pool.collect()

    def check(self) -> list[Finding]:
        findings = [Finding("memcached keeps nothing over a restart: a retry after one runs again.", at_startup=False)]
        for pool in self._pools:
            pool.run(_Connection.read, "idem-check")
            address = pool.run(lambda connection: connection.client.server)
            try:
                settings = pool.run(lambda connection: connection.client.stats("settings"))
            except (MemcacheClientError, MemcacheServerError):
                settings = {}
            server = f"memcached at {address[0]}:{address[1]}" if isinstance(address, tuple) else address
            findings += _judge_settings(server, settings)
        return findings

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _pool(self, name: str) -> Pool[_Connection]:
        return self._pools[zlib.crc32(name.encode()) % len(self._pools)]

    def _run(self, name: str, operation: Callable[..., T], *args: object) -> T:
        try:
            return self._pool(name).run(operation, *args)  # type: ignore[no-any-return]
        except MemcacheServerError as error:
            if "too large" in str(error):
                raise ValueTooLargeError(str(error)) from error
            if "out of memory" in str(error):
                raise StoreFullError(str(error)) from error
            raise


class _GatheringSocket:
    """Holds commands back until a reply is wanted. pymemcache sends each by itself, and each send wakes the server."""

    def __init__(self, raw: socket.socket) -> None:
        self._raw = raw
        self._unsent: list[bytes] = []
        self.sendall = self._unsent.append
        self.close = raw.close

    def flush(self) -> None:
        if self._unsent:
            self._raw.sendall(b"".join(self._unsent))
            self._unsent.clear()

    def recv(self, size: int) -> bytes:
        self.flush()
        return self._raw.recv(size)


class _Connection(Connection):
    def __init__(self, address: Address, timeout: float, tls: ssl.SSLContext | None, claims: Claims) -> None:
        super().__init__()
        self.client = _connect(address, timeout, tls)
        self.client.version()  # The client connects only now, and CAS ids are judged by the moment at which it did.
        self._socket = self.client.sock = _GatheringSocket(self.client.sock)
        self._opened = next(_moments)
        self._claims = claims

    def insert(self, writes: list[Write]) -> list[bytes | None]:
        """Add the values, and return what others have under their names. As a rule that takes one wait."""
        names = [write[0] for write in writes]
        asked = next(_moments)
        for attempt in range(20):
            # If a name is still absent, its noreply add was refused, or a rival's value has just gone. So later
            # attempts wait for the reply to add, which raises on a refusal.
            for name, value, ttl in writes:
                self.client.add(name, value, self._expiry(ttl), noreply=attempt == 0)
            found = self._fetch(names)
            if all(name in found for name in names):
                break
        else:
            raise StoreError("memcached neither takes the key nor has it.")
        if len(self._claims) >= _MAX_CLAIMS:  # Most entries are pointers, or claims that this process never ended.
            self._claims.clear()
        for name, value, _ in writes:
            current, cas_id = found[name]
            if current == value:
                if cas_id == b"0":
                    self.client.delete(name)
                    raise StoreError(f"memcached {_NO_CAS}")
                self._claims[name] = value[:TOKEN_BYTES], cas_id, asked
                del found[name]
        return [found[name][0] if name in found else None for name in names]

    def read(self, name: str) -> Entry | None:
        if (item := self._fetch([name]).get(name)) is None:
            return None
        # The meta command is the only one that tells the time left: "HD t<seconds>", or "EN" for a miss.
        _, found, seconds = self.client.raw_command(f"mg {name} t").partition(b" t")
        if not found:
            return None
        return Entry(item[0], math.inf if int(seconds) < 0 else int(seconds))

    def swap(self, name: str, token: bytes, value: bytes, ttl: float | None) -> bool:
        self.read_owed_replies()
        # The loop is for a write under the same token, which may land between the two commands.
        for _ in range(5):
            if (cas_id := self._cas_id(name, token)) is None:
                return False
            if ttl is None:
                # Unlike a cas that expires at once, this needs no free memory. Early 1.6 releases reply OK.
                if self.client.raw_command(f"md {name} C{int(cas_id)}") in (b"HD", b"OK"):
                    return True
            elif self.client.cas(name, value, cas_id, self._expiry(ttl)):
                return True
        raise StoreError("memcached refuses every cas command. Was it started with -C?")

    def defer(self, name: str, token: bytes, value: bytes, ttl: float, then: Then) -> bool:
        if (cas_id := self._cas_id(name, token)) is None:
            return False
        self.client.cas(name, value, cas_id, self._expiry(ttl), noreply=True)
        self._socket.flush()
        self.owed.append((then, (name, value)))
        return True

    def read_owed_replies(self) -> None:
        self._fetch([])  # With nothing owed, this sends nothing.

    def close(self) -> None:
        self.client.close()
        super().close()

    def _cas_id(self, name: str, token: bytes) -> bytes | None:
        """The id of the present value, or of an earlier one, that begins with ``token``."""
        owner, cas_id, asked = self._claims.pop(name, (None, b"", 0))
        # CAS ids start again when the server restarts. If this connection was opened before the id was read, the server
        # has not restarted since.
        if owner == token and asked > self._opened:
            return cas_id
        current, cas_id = self._fetch([name]).get(name, (b"", b""))
        return cas_id if current.startswith(token) else None

    def _fetch(self, names: list[str]) -> dict[str, tuple[bytes, bytes]]:
        """Values and their CAS ids. The owed writes are read back in the same round trip."""
        try:
            found: dict[str, tuple[bytes, bytes]] = self.client.gets_many(names + [owed[1][0] for owed in self.owed])
        except MemcacheServerError as error:
            if self.owed:  # The protocol allows an error under noreply, and this one may be about an owed write.
                raise ConnectionError("memcached refused a write.") from error
            raise
        while self.owed:
            name, value = self.owed[0][1]
            self.tell(name in found and found[name][0] == value)
        return found

    def _expiry(self, ttl: float) -> int:
        # The server counts whole seconds, and the first may be almost over.
        seconds = math.ceil(ttl) + 1
        if seconds <= _MAX_RELATIVE_TTL:
            return seconds
        moment = int(self.client.stats()[b"time"]) + seconds
        # Past 2038 it never expires. Expiring early would make a live lease look lapsed.
        return moment if moment <= _MAX_TIMESTAMP else 0


def _address(spec: str) -> Address:
    host, colon, port = spec.rpartition(":")
    is_path = spec.startswith(("/", "unix:"))
    has_port = colon and not spec.endswith("]")
    if not is_path and (not spec or set(spec) & set("@/?#") or (has_port and not (host and port.isdecimal()))):
        raise ValueError("Each memcached server must be host:port or a socket's path, with no user or password.")
    address: Address = normalize_server_spec(spec)
    return address


def _connect(address: Address, timeout: float, tls: ssl.SSLContext | None) -> Client:
    if isinstance(address, tuple) and tls is None:
        # pymemcache tries only a name's first address. For localhost that is often ::1, where nothing listens.
        with socket.create_connection(address, timeout) as probe:
            address = probe.getpeername()[:2]
    return Client(
        address, connect_timeout=timeout, timeout=timeout, no_delay=True, default_noreply=False, tls_context=tls
    )


def _is_gone(error: BaseException) -> bool:
    return isinstance(error, (MemcacheUnexpectedCloseError, OSError))


def _judge_settings(server: str, settings: dict[bytes, Any]) -> Iterator[Finding]:
    if b"evictions" not in settings:
        message = f"{server} does not show its settings. See for yourself that it runs with -M."
        yield Finding(message, at_startup=False, is_problem=False)
    if settings.get(b"evictions") == b"on":
        yield Finding(f"{server} evicts live keys when it is full. Start it with -M.")
    if settings.get(b"cas_enabled") == b"no":
        yield Finding(f"{server} {_NO_CAS}")
    if (size := settings.get(b"item_size_max", math.inf)) <= 2**20:
        message = f"{server} can't keep a response of {size} bytes or just under. Start it with -I 2m."
        yield Finding(message, at_startup=False)
