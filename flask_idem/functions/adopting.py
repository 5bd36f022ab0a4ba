"""The open workflows that version 0.3.0 left. They have a pointer and no appointment, and would expire."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ..core.keyspace import Keyspace
from ..core.pointers import unpack_pointer
from ..core.record import side_value
from ..errors import KeyStateError
from ..stores.summary import TOKEN_BYTES
from .keys import Stored

# After the app's prefix, in the name of each such pointer.
_OPEN = "w:"
# On Redis a search goes through every name, so all resumers together make one in this many seconds.
_SEARCH_SECONDS = 600


def adopt_older_workflows(keyspace: Keyspace, max_attempts_of: Callable[[Stored], int], *, now: bool) -> None:
    store = keyspace.store
    has_turn = store.insert(keyspace.side_name("adopting"), side_value(b""), _SEARCH_SECONDS) is None
    if not (has_turn or now):
        return
    for name, entry in store.scan(keyspace.prefix + _OPEN):
        if (target := unpack_pointer(entry.value)) is None or target.is_foreign:
            continue
        found = Stored.read(keyspace, target.name)
        if found and found.is_open_workflow:
            found.schedule()
            if found.state == "running":  # Its worker counts on the pointer, and will write over the record.
                continue
            with suppress(KeyStateError):
                if found.record.progress is None:
                    found.change_progress(attempts_left=max_attempts_of(found))
        store.delete(name, entry.value[:TOKEN_BYTES])
