"""What the manual promises of one workflow, as a model. It imports nothing from the package.

``model.py`` predicts each write. This one is told only what the app's code and its callers see, and keeps every state
that the workflow may then be in. While the store answers, that is exactly one.
"""

from dataclasses import dataclass


@dataclass(eq=False)
class Attempt:
    by_resumer: bool
    #: The workflow's code has run.
    has_begun: bool = False
    #: The states that the workflow may have been in before it.
    found: frozenset = frozenset()
    #: The store has failed it, so any of its writes may have landed or not.
    is_troubled: bool = False
    has_lapsed: bool = False
    #: How its code ended. A store that stops it is a setback.
    ending: str = "setback"


class Workflow:
    def __init__(self, max_attempts):
        self.max_attempts = max_attempts
        #: Each is "absent", "open", "waiting" or "done".
        self.states = {"absent"}
        self.latest = None
        #: An attempt may still hold its lease.
        self.may_be_leased = False
        #: The least and the most that the resumers' attempts can have counted.
        self.least = self.most = 0
        #: Code that does not fit is tried however many attempts are spent.
        self.may_be_misfit = False
        self.has_stepped = self.may_have_stepped = self.has_refunded = False

    @property
    def is_owed_a_resumer(self):
        return self.states <= {"open", "done"} and self.most < self.max_attempts

    def must_begin(self, attempt, *, after_every_pause=False):
        if self.may_be_leased or "done" in self.states:
            return False
        return after_every_pause and self.is_owed_a_resumer if attempt.by_resumer else True

    def begin(self, attempt):
        assert self.states != {"done"}, "A workflow that was done ran again."
        if attempt.by_resumer:
            assert "open" in self.states, "A resumer carried on though the caller has seen it fail."
            assert self.least < self.max_attempts or self.may_be_misfit, "A resumer made too many attempts."
            self.least, self.most = self.least + 1, self.most + 1
        attempt.has_begun, attempt.found = True, frozenset(self.states)
        self.states, self.latest, self.may_be_leased, self.may_be_misfit = {"open"}, attempt, True, False

    def step_runs(self, name):
        assert not (name == "pay_out" and self.has_refunded), "A step ran again after the code acted on its failure."
        self.has_refunded |= name == "refund"
        self.has_stepped = self.may_have_stepped = True

    def end(self, attempt, told):
        """``told`` is "answer", "failure", "pending" or "unavailable". ``None`` after a kill, and for a resumer."""
        if not attempt.has_begun:
            self._end_unbegun(attempt, told)
        elif attempt is self.latest:
            self._end_latest(attempt, told)
        else:
            assert told in ("pending", None), "An attempt that was overtaken spoke for the workflow."

    def _end_unbegun(self, attempt, told):
        assert told != "failure"
        if attempt.by_resumer and self.latest and self.latest.has_lapsed:
            self.latest.is_troubled = True  # A resumer that reports it as stuck takes its lease away.
        if told == "answer":
            assert "done" in self.states
            self.states = {"done"}
        elif attempt.is_troubled and self.states != {"done"}:  # Its first write may have landed, or may yet.
            self.may_be_leased = True
            self.most += attempt.by_resumer
            if not attempt.by_resumer:
                self.states |= {"open"}
            if self.latest:
                self.latest.is_troubled = True

    def _end_latest(self, attempt, told):
        endings = self._meanings_of(attempt.ending)
        states = set().union(*(self._states_after(ending, attempt) for ending in endings))
        if attempt.is_troubled:
            states |= {"open", "waiting"} if "absent" in states else {"open"}  # It waits before it is forgotten.
            self.may_have_stepped = True
        if told == "answer":
            states &= {"done"}
        elif told == "failure":
            states &= {"waiting", "absent"}
        elif told is not None:
            assert told == "pending" and "open" in states, "The caller was not told how it ended."
        if told == "pending" and not attempt.is_troubled:
            states = {"open"}
        assert states, f"The caller was told {told!r} after this ending: {attempt.ending}."
        self.states, self.may_be_leased, self.may_be_misfit = states, attempt.is_troubled, "misfit" in endings
        if attempt.by_resumer:
            uncounted = endings & {"postponed", "misfit"}
            self.least -= bool(uncounted)
            self.most -= uncounted == endings and not attempt.is_troubled

    def _meanings_of(self, ending):
        """Code that ends before a saved step does not fit."""
        if not ending.startswith("early "):
            return {ending}
        usual = set() if self.has_stepped else {ending.removeprefix("early ")}
        return usual | ({"misfit"} if self.may_have_stepped else set())

    def _states_after(self, ending, attempt):
        if ending in ("result", "abort"):
            return {"done"}
        if ending != "failure" or attempt.by_resumer:
            return {"open"}
        if self.has_stepped or "absent" not in attempt.found:
            return {"waiting"}
        return {"absent"} if attempt.found == {"absent"} else {"absent", "waiting"}

    def leases_lapse(self, *, writes_are_on_their_way):
        self.may_be_leased = writes_are_on_their_way
        if self.latest:
            self.latest.has_lapsed = True

    def first_write_arrives_late(self):
        """Once a workflow is forgotten, no fence stands in the way of a first write."""
        if "absent" in self.states:
            self.states |= {"open"}
            self.may_be_leased = True
