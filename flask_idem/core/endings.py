"""What becomes of a key: one table, for views and functions alike.

Two things are known when a run is over: how it ended, and what is known of its effect. The table turns them into one
of four fates:

- ``STORE``: retries get this run's answer.
- ``GIVE_BACK``: the key is as this run found it. That is free, or as an earlier attempt left it.
- ``HOLD``: the outcome is unknown. No retry runs, until an operator or the app's ``recover`` function says so.
- ``ABANDON``: the key is left as a killed worker would leave it. That is unknown too, but a retry carries on if the
  view is resumable or has ``on_crash="rerun"``. A webhook that has marked its key for a commit stays unknown.

"Never twice" holds because only ``GIVE_BACK`` and ``ABANDON`` let a retry run. Check each such cell: the run did
nothing, its writes were rolled back, it refused the request, or an option says that a rerun is safe.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property, lru_cache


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
    #: It called ``release()``, which says that it did nothing.
    RELEASED = 0
    #: Its transaction was rolled back. Only a run that failed or was interrupted has this.
    UNDONE = 1
    #: Nothing was seen. That proves nothing, since a call to a payment provider can't be seen.
    UNSEEN = 2
    #: It committed a write, or finished a step.
    WORKED = 3
    #: It called ``keep()``, or was cut off in a step that must not run twice.
    KEPT = 4


class Fate(enum.Enum):
    STORE = enum.auto()
    GIVE_BACK = enum.auto()
    HOLD = enum.auto()
    ABANDON = enum.auto()


STORE, GIVE_BACK, HOLD, ABANDON = Fate

# A word in quotes names the field of Terms that decides.
# fmt: off
_TABLE: tuple[tuple[Fate | str, ...], ...] = (
    # RELEASED    UNDONE         UNSEEN      WORKED        KEPT
    (GIVE_BACK,   STORE,         STORE,      STORE,        STORE),         # DONE
    (GIVE_BACK,   GIVE_BACK,     GIVE_BACK,  "on_refusal", "on_refusal"),  # DECLINED
    (GIVE_BACK,   "on_rollback", "on_error", HOLD,         HOLD),          # FAILED
    (GIVE_BACK,   GIVE_BACK,     ABANDON,    ABANDON,      HOLD),          # INTERRUPTED
)
# fmt: on


@dataclass(frozen=True, eq=False)
class Terms:
    """The options that the core goes by."""

    ttl: float
    lease: float
    max_result_bytes: int = 2**20
    #: ``GIVE_BACK`` with ``on_error="release"``.
    on_error: Fate = HOLD
    #: ``HOLD`` only where the app has stated ``on_error="hold"`` itself.
    on_rollback: Fate = GIVE_BACK
    #: ``HOLD`` where duplicates are only ever told of a success, as a webhook's are. Nobody would see a stored refusal.
    on_refusal: Fate = STORE
    #: A retry may take over from any killed run.
    rerun: bool = False
    #: But not once that run has committed a write: its record becomes unknown before the commit.
    marks_commits: bool = False
    #: Every effect is in a step, so a retry may take over from a killed run that was resumable too.
    resumable: bool = False
    #: The app has a function to ask about an unknown outcome.
    recover: bool = False
    #: False with ``transaction=True``, which would roll a checkpoint back with everything else.
    allows_steps: bool = True
    #: The last write may be sent without waiting for its reply. A task's process may exit before that comes.
    defers: bool = True
    #: How long an unfinished record lasts, where that is longer than ``ttl``. An open workflow must not expire.
    open_ttl: float = 0.0

    @cached_property
    def life(self) -> float:
        """How long each write of a running claim lasts."""
        return max(self.ttl, self.open_ttl, self.lease)

    @cached_property
    def page_life(self) -> float:
        """The same for its pages, which must outlive it."""
        return self.life + max(2 * self.lease, self.life / 24)

    @cached_property
    def pointer_life(self) -> float:
        """Its pointers must outlive it too, but only for as long as a finished record would stay."""
        return max(self.ttl, self.lease) + self.margin

    @cached_property
    def margin(self) -> float:
        """The least by which a page or a pointer outlives the record."""
        return max(2 * self.lease, self.ttl / 24)


@lru_cache(1024)  # Nearly all of a route's requests ask for the same cell.
def fate_of(ending: Ending, effect: Effect, terms: Terms, in_doubt: bool = False, stopped_short: bool = False) -> Fate:
    """The table's cell, with three corrections.

    :param in_doubt: This run took over from a killed one, or caught a step's exception and went on.
    :param stopped_short: It ended before a step that an earlier attempt took.
    """
    if ending is Ending.DECLINED and effect is Effect.UNSEEN and in_doubt:
        ending = Ending.FAILED  # A refusal now does not take back what may have happened before.
    if ending is Ending.FAILED and terms.resumable:
        ending = Ending.INTERRUPTED  # The steps say where to carry on, so a failure is no worse than a kill.
    cell = _TABLE[ending][effect]
    fate: Fate = getattr(terms, cell) if isinstance(cell, str) else cell
    if stopped_short and fate is STORE:  # Its answer does not finish the request.
        return fate_of(Ending.FAILED, max(effect, Effect.WORKED), terms)
    return fate
