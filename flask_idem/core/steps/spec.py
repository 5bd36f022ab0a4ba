"""A step, as it was declared."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..digests import digest
from .results import Codec

#: Providers forget their idempotency keys after 24 hours.
REPEAT_SECONDS = 23 * 3600.0

HASH_BYTES = 12


class CallEncoder(Protocol):
    def __call__(self, call: partial[Any], *, older: bool = False) -> bytes:
        """A call's arguments as canonical JSON, that of 0.3.0 if ``older``. Empty where they are not compared."""


class Spec(NamedTuple):
    name: str
    codec: Codec
    #: What tells the step from others of its name: its function's qualified name, or a keyed call's key. May be empty.
    function: str | bytes
    canonical_json: CallEncoder
    #: For how many seconds after the step first began it may run again. ``None`` unless it is repeatable.
    repeat_for: float | None = None
    #: For how many seconds after the step first began its exceptions only postpone the run.
    retry_for: float = 0.0
    transaction: bool = False
    #: A step that is cut off or fails is skipped, and gives ``None``.
    skips: bool = False
    #: The step is a call of a workflow or of a ``once`` function, which has a claim and steps of its own.
    has_own_claim: bool = False
    #: False for a workflow or ``once`` call that has a key. The run knows the call by that key, wherever it comes in
    #: the order.
    has_place: bool = True
    #: The names that the step's function may have in other processes, such as under ``__main__``.
    other_names: Sequence[str] = ()

    @property
    def may_run_again(self) -> bool:
        return self.transaction or self.repeat_for is not None


def hash_in(root: str, text: str | bytes) -> bytes:
    """What a checkpoint keeps of a function's name, or of its arguments."""
    return digest(root, text)[:HASH_BYTES] if text else b""
