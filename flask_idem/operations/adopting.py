"""The open workflows that version 0.3.0 left. They have a pointer and no appointment, and would expire."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ..core.keyspace import Keyspace
from ..core.pointers import unpack_pointer
from ..core.record import side_value
from ..errors import KeyStateError
from ..functions.stored import Stored
from ..stores.summary import TOKEN_BYTES

# After the app's prefix, in the name of each such pointer.
_OPEN = "w:"
# On Redis a search goes through every name, so all resumers together make one in this many seconds.
_SEARCH_SECONDS = 600


def older_workflows(keyspace: Keyspace) -> Iterator[tuple[str, Callable[[], object]]]:
    """The name of each one's record, and what deletes its pointer."""
    store = keyspace.store
    for name, entry in store.scan(keyspace.prefix + _OPEN):
        if (target := unpack_pointer(entry.value)) and not target.is_foreign:
            yield target.name, partial(store.delete, name, entry.value[:TOKEN_BYTES])


def adopt_older_workflows(keyspace: Keyspace, max_attempts_of: Callable[[Stored], int], *, now: bool) -> None:
    has_turn = keyspace.store.insert(keyspace.side_name("adopting"), side_value(b""), _SEARCH_SECONDS) is None
    for name, delete_pointer in older_workflows(keyspace) if has_turn or now else ():
        found = Stored.read(keyspace, name)
        if found and found.is_open_workflow:
            keyspace.due.add(name)
            if found.state == "running":  # Its worker counts on the pointer, and will write over the record.
                continue
            if found.record.progress is None:
                with suppress(KeyStateError):
                    found.change_progress(attempts_left=max_attempts_of(found))
        delete_pointer()
