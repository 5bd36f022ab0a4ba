"""One attempt's view of a run's steps: those that earlier attempts saved, and how far this one has come.

A step has a place in the order, from 0. A keyed call has none, and is filed under a negative index instead.

What the code has acted on stays so. A step's exception, or the result of a step that did nothing, is at first only
noted here, since a later attempt may well do better. Once the code goes on to begin another step, it has acted on that
outcome, and the write that begins the step saves the outcome for good.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ..claim import Claim
from ..no_repr import NoRepr
from ..record import Step
from . import pages

logger = logging.getLogger("flask_idem")

_GOES_ON = "%s goes on after the step %r raised. That step may have taken effect, and will not run again."
_DROPPED = "%s saved the failure of the step %r without its %s, which a later attempt's handler will not find."


class Failure(NoRepr):
    """The exception of the latest step."""

    error: BaseException
    index: int
    #: The step's name and arguments, where the very same call would keep its place. Otherwise ``None``.
    call: tuple[object, ...] | None
    #: A later attempt would run the step again, and may succeed.
    is_transient: bool = False
    #: An earlier attempt has saved this failure.
    is_saved: bool = False


class StepLog:
    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._steps = {step.index: step for step in (claim.takeover.steps if claim.takeover else ())}
        #: The place of this attempt's next step, and the size of the results so far.
        self.position = 0
        self.result_bytes = 0
        #: A step has had its effect, in this attempt or in one whose outcome this attempt has used.
        self.has_worked = False
        #: This attempt's steps that began, have no outcome, and must not run twice.
        self.cut_off: set[int] = set()
        self.last_failure: Failure | None = None
        #: Held while a step that has a place runs.
        self.turn = threading.Lock()
        #: Held while a checkpoint is logged and written, since keyed calls may run side by side.
        self.writing = threading.Lock()

        #: The steps of earlier attempts that this one has not come to.
        self._ahead = dict(self._steps)
        self._last_taken = max((step.index for step in self._steps.values() if step.state != "undone"), default=-1)
        #: The class of what each of this attempt's steps first raised.
        self._raised: dict[int, type] = {}
        #: The outcomes that no step has followed yet, and those that the next first write of a step saves. Each comes
        #: with the attributes that it has dropped.
        self._unsaved: dict[int, tuple[Step, Sequence[str]]] = {}
        self._acted_on: dict[int, tuple[Step, Sequence[str]]] = {}
        #: The step that gave each name to ``derive_key``, by the name's hash.
        self._derived: dict[bytes, Step] = {}
        self._patches = dict(claim.record.patches or {})
        self._failed_calls: set[tuple[object, ...]] = set()
        self._indexes_by_key: dict[bytes, list[int]] = defaultdict(list)
        for index in sorted((index for index in self._steps if index < 0), reverse=True):
            self._indexes_by_key[self._steps[index].function].append(index)
        self._free_indexes = itertools.count(min(self._steps, default=0) - 1, -1)

    def __getitem__(self, index: int) -> Step | None:
        return self._steps.get(index)

    # Finding a call's index

    def take_place(self, call: tuple[object, ...]) -> int:
        """A loop that tries a step again keeps its place, or a later attempt would try once more than this one did."""
        index = self.position - self._repeats_failure(call)
        self.position = index + 1
        return self._arrive_at(index)

    def take_index(self, call: tuple[object, ...], key: bytes) -> int:
        """For a keyed call. It has one index for each of its saved failures, and one for its result."""
        failure = self.last_failure
        if failure and self._repeats_failure(call):
            return self._arrive_at(failure.index)
        indexes = self._indexes_by_key[key]
        if not indexes or all(map(self._has_failed_here, indexes)):
            indexes.append(next(self._free_indexes))
        return self._arrive_at(next(itertools.filterfalse(self._has_failed_here, indexes)))

    def _repeats_failure(self, call: tuple[object, ...]) -> bool:
        with suppress(Exception):  # Arrays, for one, refuse to say whether they are equal.
            return bool(self.last_failure and self.last_failure.call == call)
        return False

    def _has_failed_here(self, index: int) -> bool:
        return index in self._raised and self._steps[index].state != "finished"

    def _arrive_at(self, index: int) -> int:
        self.last_failure = None
        self._ahead.pop(index, None)
        self._unsaved.pop(index, None)
        # A keyed call that fails later, beside this one, has not been acted on.
        self._acted_on.update(self._unsaved)
        self._unsaved.clear()
        return index

    def start_over(self) -> None:
        self.position = 0

    # What happens to a step

    def put(self, step: Step) -> None:
        """The claim's next write carries this checkpoint."""
        self._steps[step.index] = step
        self._claim.record = pages.with_step(self._claim.record, step)
        self.use(step)

    def use(self, step: Step) -> None:
        """The attempt goes on from this checkpoint."""
        self._derived.update(dict.fromkeys(step.derived, step))
        if step.state not in ("started", "undone") and not step.did_nothing:
            self.has_worked = True
            if step.state == "failed":
                self._failed_calls.add(step.call)

    def note_failure(self, failure: Failure) -> None:
        self.last_failure = failure
        self._raised.setdefault(failure.index, type(failure.error))

    def save_with_next(self, outcome: Step, dropped: Sequence[str] = ()) -> None:
        self._unsaved[outcome.index] = outcome, dropped

    def note_interruption(self) -> None:
        """The next step only cleans up after a cancellation. A later attempt must not take that for a timeout."""
        for index, (outcome, _) in list(self._unsaved.items()):
            if outcome.state == "failed":
                self._unsaved[index] = replace(outcome, result=None), ()

    def put_outcomes(self) -> None:
        """Another step begins, so the code has acted on the outcomes and the patches before it."""
        self._claim.record.patches = dict(self._patches) or None
        while self._acted_on:
            index, (outcome, dropped) = self._acted_on.popitem()
            self.cut_off.discard(index)
            self.put(outcome)
            if outcome.state == "failed" and not outcome.did_nothing:
                logger.warning(_GOES_ON, str(self._claim.listener), outcome.name)
            if dropped:
                logger.warning(_DROPPED, str(self._claim.listener), outcome.name, ", ".join(map(repr, dropped)))

    # Questions

    def is_patched(self, name: str, adds: str | None) -> bool:
        """False where an earlier attempt went on from here without asking, and began a step other than ``adds``."""
        saved = self.next_saved_step
        return self._patches.setdefault(name, not self._ahead or (saved is not None and saved.name == adds))

    def has_spent(self, name: bytes, step: Step) -> bool:
        """Whether an earlier call has used this name for a key. A failed call's own next try may use it again."""
        earlier = self._derived.get(name)
        return earlier is not None and (earlier.state, earlier.call) != ("failed", step.call)

    @property
    def has_left_a_saved_failure(self) -> bool:
        """Whether the last step raised a saved failure, and saved steps are still ahead.

        A failure is saved only as the next step begins, so the code that handles it must come to one of those steps.
        """
        return self.last_failure is not None and self.last_failure.is_saved and bool(self._ahead)

    @property
    def next_saved_step(self) -> Step | None:
        """The first step with a place that an earlier attempt began, and that this one has not come to."""
        step = self._ahead.get(self.position)
        return step if step and step.state != "undone" else None

    @property
    def has_format_3_steps_ahead(self) -> bool:
        return any(step.began is None and step.state != "undone" for step in list(self._ahead.values()))

    def has_saved_failure(self, step: Step) -> bool:
        """Whether an earlier call of this step, with the same arguments, has failed and may have taken effect."""
        return step.call in self._failed_calls

    def is_passed_over(self, step: Step) -> bool:
        """Version 0.3.0 saved no failures. A step that it went on from is known only by the steps after it."""
        return 0 <= step.index < self._last_taken

    @property
    def is_untouched(self) -> bool:
        return all(step.state == "undone" for step in self._steps.values())

    @property
    def missed_step(self) -> Step | None:
        """A step that an earlier attempt took and this one has not come to, or a keyed call that may be unfinished."""
        ahead = list(self._ahead.values())
        if self.has_left_a_saved_failure:
            return ahead[0]
        missed = (step for step in ahead if step.state == "started" or (step.index >= 0 and step.state != "undone"))
        return max(missed, key=lambda step: step.index, default=None)

    def has_hidden_a_failure(self, error: BaseException | None) -> bool:
        """Whether a step that may have taken effect raised, and the run ends with something else than that."""
        return any(
            self._steps[index].state == "started" and kind is not type(error) for index, kind in self._raised.items()
        )
