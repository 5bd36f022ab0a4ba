"""The rows of the lists. The shared count may be minutes old, so each row is read afresh."""

from __future__ import annotations

from typing import NamedTuple

from flask_idem import Item, Operations, Overview

_ROWS_FOR_ONE_CAUSE = 10
# With many causes, each gets fewer rows, or the first page would be long and slow.
_ROWS_IN_ALL = 32
_ROWS_ON_A_PAGE = 25
# To fill one row, this many items may be read. The others no longer need a person.
_READS_FOR_A_ROW = 3


class Group(NamedTuple):
    """Some of the items that were counted for one cause."""

    cause: str
    items: list[Item]
    #: As counted, less those that were just found to need nobody.
    total: int
    #: Where the next page begins among the counted ids, or ``None`` after the last of those.
    next_start: int | None
    #: How many were counted and are too new to be listed.
    unlisted: int


def first_groups(operations: Operations, count: Overview) -> list[Group]:
    rows = min(_ROWS_FOR_ONE_CAUSE, _ROWS_IN_ALL // max(len(count.causes), 1))
    groups = (read_group(operations, count, cause, 0, rows) for cause in count.causes)
    return [group for group in groups if group.total]


def read_group(operations: Operations, count: Overview, cause: str, start: int, rows: int = _ROWS_ON_A_PAGE) -> Group:
    ids, counted = count.oldest.get(cause, []), count.causes.get(cause, 0)
    items: list[Item] = []
    read = 0
    for id in ids[start : start + rows * _READS_FOR_A_ROW]:
        read += 1
        if (item := operations.item(id)) and item.cause:
            items.append(item)
        if len(items) == rows:
            break
    next_start = start + read if start + read < len(ids) else None
    return Group(cause, items, counted - (read - len(items)), next_start, counted - len(ids))
