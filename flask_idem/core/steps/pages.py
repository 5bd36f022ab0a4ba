"""Older checkpoints move out of the record into pages, so that a write is no larger for the steps before it."""

from __future__ import annotations

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ...stores.base import ValueTooLargeError
from ..record import Record, Step, encode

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
    """The latest word on each step, in order. ``None`` if a page is missing or damaged."""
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
