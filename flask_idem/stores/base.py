"""What every store does, and how it fails."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .summary import TOKEN_BYTES, is_unfinished

YEAR = 366 * 24 * 3600.0
#: An appointment is a value that expires this long after it is due. So the store's own clock says when that is, and
#: an index on expiry has the appointments in order, behind all other values.
HORIZON = 25 * YEAR

#: The callback of a deferred write. It gets ``True`` if the write is known to have landed.
Then = Callable[[bool], None]
#: The values that were already under two names, with ``None`` for a name that was free.
Found = tuple[bytes | None, bytes | None]


class StoreError(Exception):
    """The store did not do what was asked, or did not say so."""


class StoreFullError(StoreError):
    """The store refuses writes for lack of space, but can still be read."""


class ValueTooLargeError(StoreError):
    """The store will never take a value this large. What was there is unchanged."""


class KeyBusyError(StoreError):
    """Another transaction holds the name, and its record can't be seen yet."""


class Entry(NamedTuple):
    """A stored value, as it was read."""

    #: The whole value, token included.
    value: bytes
    #: Seconds until the value expires, by the store's clock. It may be rounded up, never down.
    time_left: float


class Write(NamedTuple):
    """The arguments of one :meth:`Store.insert`."""

    name: str
    value: bytes
    ttl: float


class Appointment(NamedTuple):
    """A record's name in an agenda, as it was read."""

    name: str
    #: Changes each time that the name is scheduled.
    token: bytes
    #: Seconds until it is due. Negative once it is.
    delay: float


class Finding(NamedTuple):
    """A setting that would break a promise, and how to change it."""

    message: str
    #: Also worth a warning whenever the app starts.
    at_startup: bool = True
    #: False for a note about something that could not be checked. ``flask idem check`` prints it, and still passes.
    is_problem: bool = True


class Store(ABC):
    """A map of names to byte strings that expire. Subclass it to bring your own.

    A value begins with its owner's 16-byte token; the rest is opaque. An expired value counts as absent. Each method is
    atomic, safe across threads and ``fork``, and raises any exception, within a timeout, when it can't be sure.
    """

    #: False if expired values take up space until :meth:`purge` is called.
    expires_records = True
    #: True if :meth:`replace_soon` can send a write without waiting for its reply.
    defers = False
    #: How long an open workflow is kept after each write, in seconds.
    longest_ttl = 10 * YEAR

    @abstractmethod
    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        """Store the value for ``ttl`` seconds and return ``None``, or, if the name is taken, return what is there.

        If this very value is there already, either answer will do.
        """

    @abstractmethod
    def read(self, name: str) -> Entry | None:
        """The value and the time it has left."""

    @abstractmethod
    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        """Store the value for ``ttl`` seconds, only if the present one begins with ``token``."""

    @abstractmethod
    def delete(self, name: str, token: bytes) -> bool:
        """Remove the value, only if it begins with ``token``."""

    def insert_pair(self, first: Write, second: Write) -> Found:
        """:meth:`insert` both, in this order. If the first name is taken, the second may be skipped. Optional."""
        existing = self.insert(*first)
        return existing, self.insert(*second) if existing is None else None

    def replace_soon(self, name: str, token: bytes, value: bytes, ttl: float, then: Then) -> bool:
        """Send a :meth:`replace`, and return ``True`` without waiting for its reply. Optional.

        ``then`` is called once, by a later call or by :meth:`collect`, with whether the write is known to have landed.
        It is quick, and calls no store. If this returns ``False`` or raises, ``then`` is never called, and the caller
        uses :meth:`replace`.
        """
        return False

    def collect(self) -> None:  # noqa: B027
        """Read the replies that :meth:`replace_soon` left on this process's idle connections. Never raises."""

    def scan(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        """Every live name that begins with ``prefix``, for ``flask idem list``. Optional."""
        raise NotImplementedError

    def scan_unfinished(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        """Those of :meth:`scan` that hold a record which is not done. Override it to filter on the server."""
        for name, entry in self.scan(prefix):
            if is_unfinished(entry.value):
                yield name, entry

    def schedule(self, agenda: str, name: str, delay: float) -> bytes:
        """Make the name due after ``delay`` seconds, in the place of any earlier appointment. Returns the new token.

        An agenda is a prefix. This and the next two methods work on any store that has :meth:`scan`. Override them
        where a scan costs more than what it finds.
        """
        place = _place_in(agenda, name)
        value = os.urandom(TOKEN_BYTES) + b"A" + name.encode()
        while (earlier := self.insert(place, value, HORIZON + delay)) not in (None, value):
            assert earlier is not None
            if self.replace(place, earlier[:TOKEN_BYTES], value, HORIZON + delay):
                break
        return value[:TOKEN_BYTES]

    def unschedule(self, agenda: str, name: str, token: bytes | None = None) -> None:
        """Remove the name's appointment. With a token, only if it has that one."""
        place = _place_in(agenda, name)
        if token is None and (entry := self.read(place)):
            token = entry.value[:TOKEN_BYTES]
        if token is not None:
            self.delete(place, token)

    def appointments(self, agenda: str, start: float, end: float, limit: int | None = None) -> list[Appointment]:
        """Those that are due between ``start`` and ``end`` seconds from now, the longest due first."""
        found = sorted(appointments_in(agenda, self.scan(agenda)), key=lambda each: each.delay)
        return [each for each in found if start <= each.delay <= end][:limit]

    def purge(self, limit: int) -> int:
        """Remove up to ``limit`` expired values and say how many. Optional."""
        return 0

    def check(self) -> list[Finding]:
        """Reach the store and report the settings that would break a promise. Optional."""
        self.read("idem-check")
        return []

    def for_app(self, app: Any) -> Store:
        """The store that one app should use, where that depends on the app's configuration. Optional."""
        return self

    def close(self) -> None:  # noqa: B027
        """Drop idle connections. The store stays usable. Optional."""

    def transaction_obstacle(self) -> str | None:
        """Why claims in this store can't join the app's transactions, if they can't. Needs the app's context.

        :meta private:
        """
        return "its store is not an SQLAlchemyStore"

    def end_session(self, *, commit: bool) -> None:  # noqa: B027
        """Commit or roll back the app's session, if this store knows one. Needs the app's context.

        :meta private:
        """


def can_list(store: Store) -> bool:
    return type(store).scan is not Store.scan


def _place_in(agenda: str, name: str) -> str:
    """As long as a record's name, which ends with 64 digits."""
    return agenda + name[-62:]


def appointments_in(agenda: str, entries: Iterable[tuple[str, Entry]]) -> Iterator[Appointment]:
    """Passes over other values, such as those of an app whose prefix begins like the agenda."""
    for place, (value, time_left) in entries:
        name = value[TOKEN_BYTES + 1 :].decode(errors="replace")
        if place == _place_in(agenda, name):
            yield Appointment(name, value[:TOKEN_BYTES], time_left - HORIZON)
