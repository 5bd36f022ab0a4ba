"""The values that pass between a claim and the request or call that makes it."""

from __future__ import annotations

import enum
from typing import Literal, Protocol

from msgspec import Struct

from ..stores.summary import Proof
from .keyspace import Keyspace

Outcome = Literal["stored", "kept", "released", "lost"]


class Verdict(enum.Enum):
    RUN = enum.auto()
    RECOVER = enum.auto()
    DONE = enum.auto()
    IN_PROGRESS = enum.auto()
    REUSED = enum.auto()
    UNPROVEN = enum.auto()
    #: The same request was made under another name.
    TWIN = enum.auto()
    UNREADABLE = enum.auto()
    UNKNOWN = enum.auto()


WINS = (Verdict.RUN, Verdict.RECOVER)


class Credentials(Protocol):
    def proofs(self) -> tuple[Proof, ...]: ...

    def match(self, proofs: tuple[Proof, ...]) -> bool: ...


class FixedProofs(Struct, frozen=True):
    given: tuple[Proof, ...]

    def proofs(self) -> tuple[Proof, ...]:
        return self.given

    def match(self, proofs: tuple[Proof, ...]) -> bool:
        return any(proof in proofs for proof in self.given)


class Place(Struct, frozen=True):
    """Where a request's record goes, and how the request shows that a record there is its own."""

    keyspace: Keyspace
    name: str
    credentials: Credentials
    #: For a caller whose name may change between tries: a second name that won't. It points to the record.
    twin: str | None = None
    #: The name that an earlier try had, if the caller's credential has lapsed since, or that try logged it in.
    former: str | None = None
    #: Two verified users are known to differ, so neither's twin stops the other.
    is_user: bool = False
    #: Under a previous name: the present one, where the same run has its other record.
    successor: str | None = None


class Answer(Struct, frozen=True):
    """What a run leaves for its retries."""

    status: int | None
    response: bytes | None
    #: False if there should have been a response.
    whole: bool = True
    correctable: bool = False
    postscript: bytes | None = None


class Call(Struct):
    """One call of the app's own function, inside its decorators."""

    arguments: tuple[object, ...]
    #: The run's own, when the call began.
    position: int
    result_bytes: int
    failed: bool = False
