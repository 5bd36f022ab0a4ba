"""What ``flask idem check`` says of the app's secrets."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from ..core.halts import RESTORE_KEY
from ..core.keyspace import Keyspace
from ..functions.stored import Stored
from ..stores.base import Finding
from ..stores.summary import label_of

# Names are hashes, so the first records of a scan are a fair sample, and its newest is among the store's newest.
_SAMPLE = 5000


def examine_sealing(keyspace: Keyspace) -> Iterator[Finding]:
    can_seal = keyspace.secrets.keyring.can_seal
    if not can_seal:
        yield Finding("Records are stored in clear, since the app has no secret. Set SECRET_KEY.", is_problem=False)
    try:
        kinds = [kind for _, kind in sorted(islice(_records_in(keyspace), _SAMPLE))]
    except Exception:  # The store can't list its keys, or its user may not.
        return
    if "locked" in kinds:
        is_newest = kinds[-1] == "locked"
        which = (
            "the newest records" if is_newest else f"{kinds.count('locked')} older records of the {len(kinds)} tried"
        )
        yield Finding(f"No secret of this app opens {which}. {RESTORE_KEY}", is_problem=is_newest)
    if "sealed" in kinds and "plain" in kinds[kinds.index("sealed") :]:
        yield Finding("Some process still stores records in clear. Give each the app's secret.", is_problem=False)


def _records_in(keyspace: Keyspace) -> Iterator[tuple[float, str]]:
    """When each was created, and whether it is plain, sealed or locked."""
    for name, entry in keyspace.store.scan(keyspace.prefix):
        if ":" not in name.removeprefix(keyspace.prefix) and (found := Stored.of(keyspace, name, entry)):
            yield found.record.created, "locked" if found.is_locked else "sealed" if label_of(entry.value) else "plain"
