"""What Flask-Idem reports. The sender is the app, and the one keyword is ``event``."""

from __future__ import annotations

from dataclasses import dataclass, field

from blinker import Namespace

_signals = Namespace()

#: A request won its key. Sends :class:`KeyClaimed`.
key_claimed = _signals.signal("key-claimed")
#: A claim ended. Sends :class:`KeySettled`.
key_settled = _signals.signal("key-settled")
#: A request met an existing key. Sends :class:`DuplicateDetected`.
duplicate_detected = _signals.signal("duplicate-detected")
#: A request was refused before the store was asked. Sends :class:`RequestRejected`.
request_rejected = _signals.signal("request-rejected")
#: A covered request ran without a claim. Sends :class:`RequestUnprotected`.
request_unprotected = _signals.signal("request-unprotected")
#: A store call failed. Sends :class:`CacheFailed`.
cache_failed = _signals.signal("cache-failed")
#: A resumer has made an attempt at a workflow. Sends :class:`WorkflowResumed`.
workflow_resumed = _signals.signal("workflow-resumed")
#: A resumer has found that a workflow waits for a person. Sends :class:`WorkflowStuck`.
workflow_stuck = _signals.signal("workflow-stuck")


@dataclass(frozen=True)
class Event:
    """What every event has."""

    #: The view's endpoint, or the name of a function that runs once.
    endpoint: str
    #: The request's method, or ``CALL`` for a function.
    method: str
    #: Printable and of bounded length, or ``None`` if the request had no valid key.
    key: str | None
    #: What ``flask idem show`` takes, or ``None`` if the request did not get that far.
    id: str | None
    #: False under ``mode="observe"``: the request ran as if uncovered, whatever the event says.
    enforced: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class KeyClaimed(Event):
    """A request won its key, and is about to run."""

    #: 1, and one more for each later attempt.
    attempt: int


@dataclass(frozen=True)
class KeySettled(Event):
    """A claim ended, or was found to be lost."""

    #: ``stored``, ``kept``, ``released`` or ``lost``.
    outcome: str
    #: Seconds since the claim.
    duration: float


@dataclass(frozen=True)
class DuplicateDetected(Event):
    """A request met a key that had been used."""

    #: ``replayed``, or the refusal's reason.
    outcome: str


@dataclass(frozen=True)
class RequestRejected(Event):
    """A request was refused before the store was asked."""

    #: The refusal's reason.
    reason: str


@dataclass(frozen=True)
class RequestUnprotected(Event):
    """A covered request ran without a claim."""

    #: ``key_missing``, ``fail_open``, or ``not_reached`` where a decorator succeeded without calling the view.
    reason: str


@dataclass(frozen=True)
class CacheFailed(Event):
    """A call to the store failed."""

    #: ``insert``, ``read``, ``replace`` or ``delete``.
    operation: str
    #: What the store raised.
    error: Exception


@dataclass(frozen=True)
class WorkflowResumed(Event):
    """A resumer has made an attempt at a workflow."""

    #: The number of that attempt.
    attempt: int
    #: ``finished`` or ``failed``.
    outcome: str


@dataclass(frozen=True)
class WorkflowStuck(Event):
    """A workflow waits for a person. Only one resumer sends this."""

    #: ``max_attempts``, ``cut_off`` at something that must not run twice, ``failed`` where its caller has seen it
    #: fail, or ``misfit`` where the code does not fit its saved steps.
    reason: str
