"""What becomes of a key: one table, for views and functions alike.

A run has one *ending*, and one fact beside it: what is known of its *effect*. A key is given back only where the run
refused its request, or is known to have done nothing. Everywhere else a retry gets the stored answer or a refusal,
unless the app has said that a rerun is safe.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Ending(enum.IntEnum):
    #: It answered with a status that is stored, or a function returned.
    DONE = 0
    #: It refused the request, with another status below 500.
    DECLINED = 1
    #: An exception, a 5xx, or an error after the view had succeeded.
    FAILED = 2
    #: ``SystemExit``, a gevent timeout, or another exception that is no ``Exception``.
    INTERRUPTED = 3


class Effect(enum.IntEnum):
    #: It called ``release()``.
    DISCLAIMED = 0
    #: Its transaction was rolled back.
    UNDONE = 1
    #: Nothing was seen, which proves nothing.
    UNSEEN = 2
    #: It committed a write, or finished a step.
    WORKED = 3
    #: It called ``keep()``, or was cut off in a step that must not run twice.
    KEPT = 4


class Fate(enum.Enum):
    #: Retries get this run's answer.
    STORE = enum.auto()
    #: The key is as this run found it: free, or as an earlier attempt left it.
    GIVE_BACK = enum.auto()
    #: The outcome is unknown, and no retry runs.
    HOLD = enum.auto()
    #: As after a kill: unknown, unless the app has said that a rerun is safe.
    ABANDON = enum.auto()


class Terms(NamedTuple):
    """The options that the state machine goes by."""

    ttl: float
    lease: float
    max_result_bytes: int = 2**20
    on_error: Fate = Fate.HOLD
    on_rollback: Fate = Fate.GIVE_BACK
    #: ``HOLD`` where duplicates are only ever told of a success, so that a stored refusal would be seen by nobody.
    on_refusal: Fate = Fate.STORE
    #: A retry may take over from any killed run, resumable or not.
    rerun: bool = False
    #: Every effect is in a step, so a failure is no worse than a kill.
    resumable: bool = False
    #: The run is only observed, so its steps go unrecorded, and no retry could know where to carry on.
    hides_steps: bool = False
    #: There is a function to ask about an unknown outcome.
    recover: bool = False
    #: False where a checkpoint would be rolled back with everything else.
    allows_steps: bool = True
    #: A completion may be sent without waiting for its reply, since the process will be there to read it.
    defers: bool = True


STORE, GIVE_BACK, HOLD, ABANDON = Fate

# A word names the field of Terms that decides.
# fmt: off
_TABLE: tuple[tuple[Fate | str, ...], ...] = (
    # DISCLAIMED  UNDONE         UNSEEN      WORKED        KEPT
    (GIVE_BACK,   STORE,         STORE,      STORE,        STORE),         # DONE
    (GIVE_BACK,   GIVE_BACK,     GIVE_BACK,  "on_refusal", "on_refusal"),  # DECLINED
    (GIVE_BACK,   "on_rollback", "on_error", HOLD,         HOLD),          # FAILED
    (GIVE_BACK,   GIVE_BACK,     ABANDON,    ABANDON,      HOLD),          # INTERRUPTED
)
# fmt: on


def fate_of(
    ending: Ending, effect: Effect, terms: Terms, *, in_doubt: bool = False, stopped_short: bool = False
) -> Fate:
    """``in_doubt``: a killed run that this one took over, or a step that was cut off, may have done anything.

    ``stopped_short``: it ended before a step that an earlier attempt took, so its answer does not finish the request.
    """
    if ending is Ending.FAILED and terms.resumable:
        ending = Ending.INTERRUPTED
    elif ending is Ending.DECLINED and effect is Effect.UNSEEN and in_doubt:
        ending = Ending.INTERRUPTED if terms.resumable else Ending.FAILED  # Its refusal does not take that back.
    cell = _TABLE[ending][effect]
    fate: Fate = getattr(terms, cell) if isinstance(cell, str) else cell
    return fate_of(Ending.FAILED, max(effect, Effect.WORKED), terms) if stopped_short and fate is STORE else fate
