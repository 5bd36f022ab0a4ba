"""Older checkpoints move out of the record into pages, so that a write is no larger for the steps before it."""

from __future__ import annotations

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ...stores.base import ValueTooLargeError
from ..endings import Terms
from ..no_repr import NoRepr
from ..record import Record, Step, data_of, encode
from ..store_calls import StoreCalls

#: What a page is sealed with, so that no other value beside a record passes for one.
CONTEXT = b"page"

_TAIL_BYTES = 2048
_STEP_BYTES = 96

_decode = msgspec.msgpack.Decoder(tuple[str | None, list[Step]]).decode


def with_step(record: Record, step: Step) -> Record:
    others = [each for each in record.steps if each.index != step.index]
    return replace(record, steps=(*others, step))


def spill(record: Record, put_page: Callable[[bytes], str]) -> Record:
    """The same record with a short tail. Each page names the one before it."""
    page = record.page
    size = 0
    tail: list[Step] = []
    for step in record.steps:
        tail.append(step)
        size += _STEP_BYTES + len(step.result or b"") + sum(map(len, step.derived))
        if size > _TAIL_BYTES:
            try:
                page = put_page(encode((page, tail)))
            except ValueTooLargeError:
                page = put_page(encode((page, [*tail[:-1], replace(step, result=None)])))
            tail = []
            size = 0
    return record if page == record.page else replace(record, steps=tuple(tail), page=page)


def history(record: Record, read_page: Callable[[str], bytes | None]) -> list[Step] | None:
    """The latest checkpoint of each step, in order. ``None`` if a page is missing or damaged."""
    steps = {step.index: step for step in record.steps}
    page = record.page
    while page is not None:
        try:
            page, earlier = _decode(read_page(page) or b"")
        except msgspec.DecodeError:
            return None
        for step in earlier:
            steps.setdefault(step.index, step)
    return [steps[index] for index in sorted(steps)]


class OwnPages(NoRepr):
    """The pages of a claim's record, which must live for as long as the claim keeps that record alive."""

    calls: StoreCalls
    terms: Terms
    #: The stored value of each page, by name.
    _values: dict[str, bytes] = msgspec.field(default_factory=dict)

    def adopt(self, name: str) -> bytes | None:
        """Read a page of an earlier attempt. Raises ``LockedError``."""
        if (entry := self.calls.read(name)) is None:
            return None
        terms = self.terms
        if entry.time_left < terms.life + terms.margin / 2:
            self.calls.prolong(name, entry.value, terms.page_life)
        self._values[name] = entry.value
        return self.calls.keyspace.open_data(name, data_of(entry.value), CONTEXT)

    def put(self, data: bytes) -> str:
        name, value = self.calls.put_side_value(data, CONTEXT, self.terms.page_life)
        self._values[name] = value
        return name

    def keep_for(self, seconds: float) -> None:
        for name, value in list(self._values.items()):
            self.calls.prolong(name, value, seconds)

    def write_back(self) -> None:
        """Write the pages again, for a store that has lost them."""
        for name, value in list(self._values.items()):
            self.calls.insert(name, value, self.terms.page_life)
