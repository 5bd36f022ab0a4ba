"""Finding records, by an id or a filter, and the request and the workflow that belong together."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from ..core.keyspace import Keyspace
from ..errors import KeyStateError
from ..functions.registry import functions_of
from ..functions.stored import Stored
from ..stores.base import can_list
from ..web.declaring.startup import WebRuntime
from .describing import Describer
from .filters import Filter
from .records import Item, KeyRecord

MISSING = "No live key has this id. It has expired, or was given back."
#: Among a million keys, a mistyped start that is shorter would often be another key's.
SHORTEST_ID = 8

_ID_DIGITS = 64
# Workflows may call workflows. This also ends a loop of links that are out of date.
_MAX_DEPTH = 10


class Finder:
    def __init__(self, runtime: WebRuntime) -> None:
        # Routes and functions may name previous stores.
        if not hasattr(runtime, "coverage"):
            runtime.resolve(warn=False)
        self.describer = Describer(functions_of(runtime))
        self._keyspaces = list(dict.fromkeys([runtime.keyspace, *runtime.keyspaces.values()]))

    def describe(self, found: Stored) -> KeyRecord:
        return self.describer.describe(found)

    def item_of(self, chain: list[Stored]) -> Item:
        return Item(tuple(map(self.describe, chain)))

    # By a filter

    def listable_keyspaces(self, advice: str) -> list[Keyspace]:
        """A previous store that can't list its keys is passed over. If the present one can't, this raises."""
        if not can_list(self._keyspaces[0].store):
            raise NotImplementedError(f"This store can't list its keys. {advice}")
        return [keyspace for keyspace in self._keyspaces if can_list(keyspace.store)]

    def scan(self, filter: Filter) -> Iterator[Stored]:
        """Raises ``NotImplementedError`` at once, and not as it is read."""
        return (found for found in self.examine(filter) if found is not None)

    def examine(self, filter: Filter) -> Iterator[Stored | None]:
        """One answer for each stored name: its record if that passes. So a reader can stop when time is up."""
        keyspaces = self.listable_keyspaces("Take an id from a log line or an event.")
        return (found for keyspace in keyspaces for found in self._examine(keyspace, filter))

    def _examine(self, keyspace: Keyspace, filter: Filter) -> Iterator[Stored | None]:
        store = keyspace.store
        for name, entry in (store.scan_unfinished if filter.is_for_unfinished else store.scan)(keyspace.prefix):
            if _may_be_record(keyspace, name):
                found = Stored.of(keyspace, name, entry) if filter.may_pass(entry.value) else None
                # One store may be known under two spellings, and its keys are listed once.
                yield found if found and filter.passes(found) and not self._read(name, before=keyspace) else None

    def chains(self, filter: Filter, matches: Iterable[Stored]) -> Iterator[list[Stored]]:
        """The chain of each match, once, though several of its records may match."""
        for found in matches:
            chain = self.chain_of(found)
            before = chain[: [each.name for each in chain].index(found.name)]
            if not any(map(filter.passes, before)):
                yield chain

    # By an id

    def find(self, key: str | KeyRecord) -> Stored | None:
        """An id may be typed without its prefix, in capitals, or only its start."""
        id = str(key.id if isinstance(key, KeyRecord) else key).strip()
        parts = re.fullmatch(rf"(.*:)?([0-9a-fA-F]{{{SHORTEST_ID},{_ID_DIGITS}}})", id)
        prefixes = [keyspace.prefix for keyspace in self._keyspaces]
        if parts is None or parts[1] not in (None, *prefixes):
            raise KeyStateError(
                f"An id is {prefixes[0]} and {_ID_DIGITS} hex digits, of which the first {SHORTEST_ID} will do."
                " To find a key's: flask idem list --key KEY"
            )
        start = (parts[1] or prefixes[0]) + parts[2].lower()
        return self._read(start) if len(parts[2]) == _ID_DIGITS else self._find_by_start(start)

    def require(self, key: str | KeyRecord) -> Stored:
        if (found := self.find(key)) is None:
            raise KeyStateError(MISSING)
        return found

    def _find_by_start(self, start: str) -> Stored | None:
        if not can_list(self._keyspaces[0].store):
            raise KeyStateError(f"This store can't list its keys, so it needs all {_ID_DIGITS} digits of an id.")
        matches = {
            name: found
            for keyspace in reversed(self.listable_keyspaces(""))
            if start.startswith(keyspace.prefix)
            for name, entry in keyspace.store.scan(start)
            if _may_be_record(keyspace, name) and (found := Stored.of(keyspace, name, entry))
        }
        if len(matches) > 1:
            raise KeyStateError(f"Several ids begin like that. Give more digits of one: {', '.join(sorted(matches))}")
        return next(iter(matches.values()), None)

    def _read(self, name: str, before: Keyspace | None = None) -> Stored | None:
        """From the first store that has a record of this name."""
        for keyspace in takewhile(lambda each: each is not before, self._keyspaces):
            if keyspace.prefix == name[:-_ID_DIGITS] and (found := Stored.read(keyspace, name)):
                return found
        return None

    # A request and its workflow

    def chain_of(self, found: Stored) -> list[Stored]:
        """The record, between the runs that have called it and the workflows that it has called."""
        chain = [found]
        while len(chain) < _MAX_DEPTH and (caller := self._caller_of(chain[0])):
            chain.insert(0, caller)
        while len(chain) < _MAX_DEPTH and (workflow := self._workflow_of(chain[-1])):
            chain.append(workflow)
        return chain

    def open_workflow_in(self, found: Stored) -> Stored | None:
        workflow = self._workflow_of(found)
        return workflow if workflow and workflow.state != "done" else None

    def _caller_of(self, found: Stored) -> Stored | None:
        """A run that has since gone on to another workflow is no longer this one's caller."""
        caller = self._read(found.record.owner) if found.record.owner else None
        workflow = caller and self._workflow_of(caller)
        return caller if workflow and workflow.name == found.name else None

    def _workflow_of(self, found: Stored) -> Stored | None:
        # A run that is killed in a workflow's call has saved that step, and not yet the workflow's name.
        steps = found.read_steps() if found.record.state != "done" else []
        if steps and (workflow := found.workflow_behind(steps[-1])):
            return workflow
        return self._read(found.record.workflow) if found.record.workflow else None


def _may_be_record(keyspace: Keyspace, name: str) -> bool:
    """A colon marks a value beside a record, or the key of another app whose prefix begins with ours."""
    return ":" not in name.removeprefix(keyspace.prefix)
