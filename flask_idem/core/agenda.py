"""The workflows that resumers look at, and those that they have found stuck: two lists in the store, in time order."""

from __future__ import annotations

from collections.abc import Iterator

from ..stores.base import YEAR, Appointment, Store, can_list

#: A delay that has passed by any store's clock, however it rounds.
AT_ONCE = -1.0
#: The appointments of stuck workflows lie this far ahead. A store with one index for both lists then passes over
#: none of them when it looks for what is due.
STUCK_OFFSET = 12 * YEAR

_LONGEST_OVERDUE = 10 * YEAR
_FIRST_PAGE = 32


class Agenda:
    """On a store that can't list its keys, it keeps nothing."""

    def __init__(self, store: Store, name: str, offset: float = 0.0) -> None:
        self._store = store
        self._name = name
        self._offset = offset

    @property
    def _is_kept(self) -> bool:
        return can_list(self._store)

    def add(self, name: str, delay: float = AT_ONCE) -> bytes | None:
        """In the place of any earlier appointment for this record. Returns the token of the new one."""
        return self._store.schedule(self._name, name, self._offset + delay) if self._is_kept else None

    def remove(self, name: str, token: bytes | None = None) -> None:
        if self._is_kept:
            self._store.unschedule(self._name, name, token)

    def within(self, seconds: float = YEAR, limit: int | None = None) -> list[Appointment]:
        """Those that are due by then, the longest due first."""
        start = self._offset - _LONGEST_OVERDUE
        return self._store.appointments(self._name, start, self._offset + seconds, limit) if self._is_kept else []

    def __iter__(self) -> Iterator[Appointment]:
        """All of them. A reader who stops after a few pays only for those."""
        first = self.within(limit=_FIRST_PAGE)
        yield from first
        if len(first) == _FIRST_PAGE:
            names = {appointment.name for appointment in first}
            yield from (appointment for appointment in self.within() if appointment.name not in names)
