"""What is stored under a key. docs/format.md describes the bytes."""

from __future__ import annotations

import math
import os
from typing import Any, Literal

import msgspec

from ..stores.summary import TOKEN_BYTES, StoredProof, Summary

#: In the place of the byte that names a record's format, in a value that stands beside a record.
SIDE_VALUE = b"A"


class Step(msgspec.Struct, array_like=True, frozen=True, gc=False):
    index: int
    name: str
    #: ``undone``: it began, and is known to have done nothing. ``failed``: it raised, and the code went on from that.
    #: ``skipped``: it began and has not finished, and later attempts go on without it.
    state: Literal["started", "undone", "finished", "failed", "skipped"]
    #: A finished step's result, or a failed one's exception. ``None`` where that could not be kept.
    result: bytes | None = None
    #: Up to format 3, a result was encrypted by itself.
    encrypted: bool = False
    # Format 2 ends here.
    #: Hashes of the function's qualified name, and of the call's arguments. An empty one matches anything.
    function: bytes = b""
    arguments: bytes | None = None
    #: A hash of each name that a finished step gave to ``derive_key``.
    derived: tuple[bytes, ...] = ()
    # Format 3 ends here.
    #: When it first began, in Unix time.
    began: float | None = None
    #: It has an outcome, but no effect: it was rolled back, or it called ``release()``.
    did_nothing: bool = False
    #: It changed an argument in place, so no later attempt can get past it.
    changed_arguments: bool = False

    @property
    def call(self) -> tuple[object, ...]:
        """What two calls of one step with the same arguments have in common."""
        return self.name, self.function, self.arguments


class Progress(msgspec.Struct, array_like=True, gc=False):
    """What resumers go by in a workflow's record."""

    #: How many more of their attempts may fail.
    attempts_left: int
    #: How many they have made. The pause grows with this.
    resumes: int = 0
    #: The pause is over once the store says that this little of the record's life is left.
    due_below: float = math.inf
    #: A caller has seen the workflow fail, so no resumer carries on.
    is_seen: bool = False
    #: The reason for which a resumer has reported it as stuck.
    reported: str | None = None
    #: The attempt under way has lasted too long.
    is_slow: bool = False


Kind = Literal["attempt", "failed", "settled", "released"]


class Happening(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One line of a record's history."""

    #: The writer's wall clock, for people to read.
    time: float
    kind: Kind
    attempt: int
    #: An error's message, or the name of the step that was settled.
    detail: str | None = None
    #: The operator.
    by: str | None = None


class Record(Summary):
    response: bytes | None = None
    #: Up to format 3, a response was encrypted by itself.
    encrypted: bool = False
    # Format 1 ends here.
    #: The name that derived keys come from, where that is not the record's own.
    root: str | None = None
    #: The latest checkpoints, and the name of the page that holds those before them.
    steps: tuple[Step, ...] = ()
    page: str | None = None
    notes: dict[str, Any] | None = None
    #: The class of the exception that ended the last attempt.
    failure: str | None = None
    #: The answer asked for a correction, so another request may follow under this key.
    correctable: bool = False
    #: Only format 2 used these two.
    postscript: str | None = None
    successor: str | None = None
    # Format 2 ends here.
    #: Whether every effect of the run that wrote this was in a step. ``None`` in the older formats.
    resumable: bool | None = None
    #: The run's own ``ttl``, which starts again when an operator settles the key.
    ttl: float | None = None
    #: The name of the request's pointer, which must then live longer too.
    pointer: str | None = None
    #: If the response logged its caller in: the proofs for a retry that comes under that user's name.
    later_proofs: dict[str, tuple[StoredProof, ...]] | None = None
    #: The name under which the response's cookies stay for a minute.
    cookies: str | None = None
    #: A hash of the request's credentials, where a decorator may check those ahead of a scope function.
    sender: bytes | None = None
    #: An open workflow's arguments, and whether format 3 encrypted them.
    arguments: tuple[bytes, bool] | None = None
    #: Only format 3 used this.
    is_reported: bool = False
    #: The name of the claim that this workflow belongs to.
    owner: str | None = None
    # Format 3 ends here.
    progress: Progress | None = None
    #: What stopped the last attempt, in a sentence. In a record that is not unknown, it is code that does not fit.
    obstacle: str | None = None
    #: The answer of ``patched()`` for each name.
    patches: dict[str, bool] | None = None
    #: Whoever knows the key learns nothing by it, as with a webhook's, so a sealed record leaves all of it readable.
    is_key_public: bool = False
    #: What has happened since the first attempt began, oldest first. ``history.py`` keeps it short.
    history: tuple[Happening, ...] = ()
    #: The name of the latest workflow that this run has called.
    workflow: str | None = None

    @property
    def is_workflow(self) -> bool:
        return self.progress is not None or self.arguments is not None

    @property
    def is_resumable(self) -> bool:
        return bool(self.steps or self.page) if self.resumable is None else self.resumable

    @property
    def is_format_1(self) -> bool:
        return any(isinstance(proof, bytes) for proof in self.proofs)

    def is_leased(self, time_left: float) -> bool:
        return time_left > self.lapses_at


encode = msgspec.msgpack.Encoder().encode


def side_value(data: bytes) -> bytes:
    return os.urandom(TOKEN_BYTES) + SIDE_VALUE + data


def data_of(value: bytes) -> bytes:
    return value[TOKEN_BYTES + 1 :]
