"""What an operator sees of a key. None of these holds a response."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ..core.digests import digest
from ..core.keyspace import derive_key

STATES = ("running", "unknown", "released", "done", "unreadable")

#: Each cause for which a key needs a person, with a heading for it.
CAUSES = {
    "cut_off": "A step was cut off",
    "unknown": "The outcome is unknown",
    "failed": "The caller saw it fail",
    "max_attempts": "Out of attempts",
    "misfit": "The code does not fit",
    "overdue": "No resumer has come",
    "slow": "May be hanging",
    "locked": "No secret opens it",
}


@dataclass(frozen=True)
class HistoryEntry:
    """One line of a :class:`KeyRecord`'s history."""

    time: datetime
    #: ``attempt`` where a later attempt began, ``failed``, ``settled`` or ``released``.
    kind: str
    #: The number of the attempt that it is about.
    attempt: int
    #: The first line of an error's message, or the name of the step that was settled.
    detail: str | None = None
    #: The operator.
    by: str | None = None


@dataclass(frozen=True)
class StepRecord:
    """A step of a :class:`KeyRecord`: ``[step.name for step in key.steps if step.state == "cut_off"]``."""

    #: Its ``name=``, or else its function's name.
    name: str
    #: ``finished``, ``running``, or ``cut_off`` where it began and did not finish. ``failed`` or ``skipped`` where the
    #: run has gone on without its result.
    state: str
    #: What ``current_claim.derive_key()``, with no name, gives this call of the step.
    derived_key: str
    #: What it returned, until the key is done. Otherwise ``None``.
    result: Any = None
    #: If it is a workflow that did not return: that workflow's id. Its steps have the keys that other services saw.
    workflow: str | None = None


@dataclass(frozen=True)
class KeyRecord:
    """What is known of one key, as ``idem.key(id)`` returns it. It never holds the response."""

    #: What :meth:`~Idempotency.key`, :meth:`~Idempotency.settle` and :meth:`~Idempotency.release` take.
    id: str
    #: As the caller sent it. Where no secret opens the record, a long one is cut to eight characters.
    key: str | None = None
    #: The request's method, or ``CALL`` for a function.
    method: str | None = None
    #: The request's path, or the function's name.
    path: str | None = None
    #: ``running``, ``unknown``, ``released``, ``done`` or ``unreadable``.
    state: str = "unreadable"
    #: The status of its answer.
    status: int | None = None
    #: 1, and one more for each later attempt.
    attempt: int | None = None
    #: When the first attempt began.
    created: datetime | None = None
    #: The class of the exception that ended the last attempt. ``None`` after a kill.
    failure: str | None = None
    #: What ``current_claim.note()`` has saved.
    notes: dict[str, Any] = field(default_factory=dict)
    #: The steps that began, in order.
    steps: tuple[StepRecord, ...] = ()
    #: The size of the stored response, or ``None`` if there is none.
    response_bytes: int | None = None
    #: Whether the record is sealed, or else its response encrypted.
    encrypted: bool = False
    #: Seconds until the key is forgotten. ``None`` for an open workflow, which does not expire.
    expires_in: int | None = None
    #: It is the record of a workflow, open or done.
    is_workflow: bool = False
    #: An open workflow's arguments, by name.
    arguments: dict[str, Any] | None = None
    #: A finished workflow's result.
    result: Any = None
    #: It is a workflow that waits for a person or may be hanging, or its saved steps do not fit the code.
    is_stuck: bool = False
    #: Why it is stuck, in a sentence.
    stuck_reason: str | None = None
    #: It is a workflow whose caller has seen it fail, and may have told a customer so. Only that caller, or
    #: an action that is given its id, starts it again.
    failure_was_seen: bool = False
    #: Why a person must look at it, as one of :data:`CAUSES`. ``None`` if nobody need.
    cause: str | None = None
    #: Its later attempts, its failures and what operators have done, oldest first. It has the first and the last few.
    history: tuple[HistoryEntry, ...] = ()
    _root: str = field(default="", repr=False)

    def derive_key(self, name: str | None = None) -> str:
        """What ``current_claim.derive_key(name)`` gave the view. Each step has its own ``derived_key``."""
        return derive_key(self._root or self.id, name)


@dataclass(frozen=True)
class Item:
    """A request or a call, with the workflow that it has called. To a person, they are one thing."""

    #: The outermost first. A key that has called no workflow is alone here.
    keys: tuple[KeyRecord, ...]

    @property
    def id(self) -> str:
        """The outermost key's id."""
        return self.keys[0].id

    @property
    def subject(self) -> KeyRecord:
        """The key that an action is about: the innermost that is not done, or else the outermost."""
        return next((key for key in reversed(self.keys) if key.state != "done"), self.keys[0])

    @property
    def cause(self) -> str | None:
        """Why it needs a person, or ``None``."""
        return self.subject.cause

    @property
    def actions(self) -> tuple[str, ...]:
        """Those of ``resume``, ``settle_step``, ``settle`` and ``release`` that fit it now."""
        key = self.subject
        if key.state not in ("unknown", "released"):
            return ()
        is_in_doubt = key.cause == "cut_off" or (key.state == "unknown" and not key.is_workflow)
        fits = {
            "resume": key.is_workflow and not is_in_doubt,
            "settle_step": key.state == "unknown" and any(step.state == "cut_off" for step in key.steps),
            "settle": True,
            "release": is_in_doubt,
        }
        return tuple(action for action, does_fit in fits.items() if does_fit)

    @property
    def version(self) -> str:
        """Changes when one of its keys gets another state, attempt or line of history, or is seen to fail."""
        return digest(*(f"{version_of(key)} {key.failure_was_seen}" for key in self.keys)).hex()[:16]


def version_of(key: KeyRecord) -> str:
    return repr((key.id, key.state, key.attempt, key.created, key.history[-1:]))
