"""The public operations. The command line and the console stand on these."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from flask import Flask

from ..errors import KeyStateError
from ..web.declaring.startup import runtime_of
from .acting import Operator
from .census import Overview, latest_count
from .crew import Crew
from .filters import Filter
from .finding import Finder
from .records import Item, KeyRecord
from .resumer import Resumer


class Search(NamedTuple):
    """What :meth:`Operations.search` has found."""

    items: list[Item]
    #: How many keys it has looked at.
    examined: int
    #: False if it stopped at its limit of time or of items, so that more may match.
    is_complete: bool


class Operations:
    """All that an operator reads and does, for tools of your own: ``Operations(app).item(id)``.

    Each method raises the store's own error while that is down. Those that go through the store raise
    :exc:`NotImplementedError` if it can't list its keys.

    :param by: Who is acting. The history of each key that is settled or released has this name.
    """

    def __init__(self, app: Flask, *, by: str | None = None) -> None:
        self._runtime = runtime_of(app)
        self._finder = Finder(self._runtime)
        self._by = by

    def key(self, id: str) -> KeyRecord | None:
        """As :meth:`Idempotency.key`."""
        found = self._finder.find(id)
        return found and self._finder.describe(found)

    def keys(
        self,
        state: str | None = None,
        *,
        stuck: bool | None = None,
        path: str | None = None,
        notes: Mapping[str, object] | None = None,
    ) -> Iterator[KeyRecord]:
        """As :meth:`Idempotency.keys`."""
        return map(self._finder.describe, self._finder.scan(Filter(state, stuck, path, notes or {})))

    def item(self, id: str) -> Item | None:
        """The item that has this key, be that its request or its workflow.

        :raises KeyStateError: That is no id, or several begin like that.
        """
        found = self._finder.find(id)
        return found and self._finder.item_of(self._finder.chain_of(found))

    def items(
        self,
        state: str | None = None,
        *,
        stuck: bool | None = None,
        path: str | None = None,
        notes: Mapping[str, object] | None = None,
        key: str | None = None,
    ) -> Iterator[Item]:
        """Each item of which one key matches, once. ``key`` is as its caller sent it."""
        filter = Filter(state, stuck, path, notes or {}, key)
        return map(self._finder.item_of, self._finder.chains(filter, self._finder.scan(filter)))

    def overview(self, patience: float = 1.0) -> Overview | None:
        """What needs a person, as of the last count. All workers share that, and counting takes 2% of the time at most.

        :param patience: If a new count is due, the seconds to wait for it. It goes on in the background after that.
        :returns: ``None`` until the first count is over.
        """
        return latest_count(self._runtime, patience)

    def search(self, text: str, *, limit: int = 50, seconds: float = 2.0) -> Search:
        """The item with this id, or else those with this text in a key, a path or a note's value.

        It looks first at the items that need a person, and then at the whole store until it reaches a limit.
        """
        with suppress(KeyStateError):
            if item := self.item(text):
                return Search([item], 1, True)
        deadline = time.monotonic() + seconds
        finder = self._finder
        filter = Filter(text=text.strip())
        everything = finder.examine(filter)
        overview = self.overview(patience=0)
        needy = (finder.find(id) for ids in (overview.oldest.values() if overview else ()) for id in ids)
        needy_matches = (
            found if found and any(map(filter.passes, finder.chain_of(found))) else None for found in needy
        )
        items: dict[str, Item] = {}
        examined = 0
        for found in chain(needy_matches, everything):
            if len(items) >= limit or time.monotonic() > deadline:
                return Search(list(items.values()), examined, False)
            examined += 1
            if found is not None:
                item = finder.item_of(finder.chain_of(found))
                items.setdefault(item.id, item)
        return Search(list(items.values()), examined, True)

    def settle(self, key: str | Item | KeyRecord, response: Any, *, step: str | None = None) -> None:
        """As :meth:`Idempotency.settle`. Given an item, it fails if that has changed since."""
        if step is None:
            self._operator.settle(key, response)
        else:
            self._operator.settle_step(key, step, response)

    def release(self, key: str | Item | KeyRecord, *, force: bool = False) -> None:
        """As :meth:`Idempotency.release`. Given an item, it fails if that has changed since.

        :param force: Release it even while it is running, or if no secret opens it.
        """
        self._operator.release(key, force=force)

    def resume(self, key: str | Item | KeyRecord) -> KeyRecord | None:
        """Make one attempt at its workflow, and return that as it then stands. ``None`` if none was safe or needed.

        :raises KeyStateError: It is missing, has no workflow, or has changed since.
        """
        found = self._operator.read(key)[-1]
        if isinstance(key, KeyRecord) and key.failure_was_seen:  # A job does not know that the caller was told no.
            return None
        records: list[KeyRecord] = []
        with Crew(1, records.append) as crew:
            crew.start(Resumer(self._runtime).named_jobs(found))
        return records[0] if records else None

    @property
    def _operator(self) -> Operator:
        return Operator(self._runtime, self._finder, self._by)
