"""What the manual promises, as a model. It imports nothing from the package, and has no table and no tokens."""

from contextlib import suppress
from dataclasses import dataclass, field, replace


class NoReply(Exception):
    pass


@dataclass(frozen=True)
class Sender:
    """Whom a request seems to come from. Each has a name of its own for the key."""

    name: str
    #: How the app has verified it, if at all.
    verified_by: str = ""

    def is_known_to_differ(self, other):
        return self != other and self.verified_by == other.verified_by != ""


@dataclass(frozen=True)
class Sign:
    """A request's pointer: the last try that was let in, and whether it ever let in a second verified caller."""

    left_by: "Try"
    shared: bool


@dataclass(frozen=True)
class Failed:
    """The outcome of a step that raised, once the code has gone on from that."""

    message: str
    did_nothing: bool


@dataclass(frozen=True)
class Held:
    """What stands under a name."""

    owner: object
    body: bytes
    caller: bytes
    state: str
    leased: bool
    resumable: bool
    #: The outcome of each step that has one: its result, or a ``Failed``.
    steps: dict
    #: The steps that may have done something, finished or not.
    begun: frozenset
    response: bytes | None = None
    version: object = field(default_factory=object)


class Model:
    #: What happens to the next write.
    fault = None

    def __init__(self):
        self.held, self.signs, self.late = {}, {}, []
        #: Each try and step that did something which must happen once.
        self.effects = []
        #: The tries that have said keep(), and the bodies for which a second run is no fault.
        self.kept, self.excused = set(), set()

    def repeats(self, one, other):
        """Never twice: the same request runs once, whoever seems to send it, unless the two are known to differ."""
        is_same = one.body == other.body and not one.sender.is_known_to_differ(other.sender)
        return is_same and one.body not in self.excused

    def reach(self):
        if self.fault == "down":
            raise NoReply

    def write(self, name, new, effect=None):
        """A write lands, however late or often it comes, only on the very thing that its sender saw."""

        def version():
            return self.held[name].version if self.held.get(name) else None

        def land():
            if version() is seen:
                self.held[name] = new
                self.effects.extend([effect] if effect else [])

        seen, fault, self.fault = version(), self.fault, None
        if fault in ("delayed", "sent again later"):
            self.late.append(land)
        if fault != "delayed":
            land()
        if fault in ("delayed", "reply lost"):
            raise NoReply

    def lapse(self):
        self.held = {name: held and replace(held, leased=False) for name, held in self.held.items()}

    def expire(self, bodies):
        self.held, self.signs = {}, {}
        self.excused.update(bodies)


class Try:
    """One request, from its arrival to its end."""

    kept = released = committed = stepped = cut_off = lost = halted = recovering = False
    taken = confirmed = None
    #: How its latest step has failed, until it begins another.
    failure = None
    #: Its latest step gave it a saved failure. An earlier try went on from that, so this one must too.
    owes_a_step = False
    position = tried = 0
    begun = raised = frozenset()

    def __init__(self, model, sender, body, caller, policy):
        self.model, self.sender, self.body, self.caller, self.policy = model, sender, body, caller, policy
        self.name = sender.name
        self.resumable = policy == "resumable"
        self.owner, self.state, self.steps = object(), "running", {}

    @property
    def held(self):
        return self.model.held.get(self.name)

    @property
    def owns(self):
        return self.held is not None and self.held.owner is self.owner

    def write(self, *, leased=True, response=None):
        steps = dict(self.steps)
        new = Held(self.owner, self.body, self.caller, self.state, leased, self.resumable, steps, self.begun, response)
        self.model.write(self.name, new)
        self.confirmed = new.version

    def refusal(self):
        held = self.held
        if held is None:
            return None
        if held.body != self.body:
            return "REUSED"
        if held.leased:
            return "IN_PROGRESS"
        if held.caller != self.caller:
            return "UNPROVEN"
        if held.state == "done":
            return "DONE"
        # Steps make a rerun safe only if the earlier try kept its effects in steps too.
        may_rerun = self.policy in ("rerun", "webhook") or (self.resumable and held.resumable)
        return None if self.policy == "recover" or (may_rerun and held.state == "running") else "UNKNOWN"

    def refusal_at(self, sign):
        """What it means that somebody has sent this very request before."""
        earlier = sign.left_by.sender
        if earlier == self.sender or earlier.is_known_to_differ(self.sender):
            return None
        held = self.model.held.get(earlier.name)
        if held and held.body == self.body:
            return "IN_PROGRESS" if held.leased else "ELSEWHERE"
        # That record has gone, but this may be the retry of another caller who was let in.
        return "ELSEWHERE" if sign.shared else None

    def arrive(self):
        model = self.model
        model.reach()
        if refusal := self.refusal():
            return refusal
        self.taken = self.held
        if self.taken:
            self.steps, self.recovering = dict(self.taken.steps), self.policy == "recover"
            self.begun = self.taken.begun
        self.state = "unknown" if self.recovering else "running"
        self.write()
        shared = False
        if sign := model.signs.get(self.body):
            if refusal := self.refusal_at(sign):
                self.give_back()
                return refusal
            shared = sign.shared or sign.left_by.sender.is_known_to_differ(self.sender)
        model.signs[self.body] = Sign(self, shared)
        if self.recovering:
            model.excused.add(self.body)
        return "RECOVER" if self.recovering else "RUN"

    def renew(self):
        with suppress(NoReply):
            self.model.reach()
            if self.owns:
                return self.write()
            self.lost = True
            if self.held is None:  # A store that has forgotten it must not let a duplicate run.
                self.write()
                self.confirmed = None

    def checkpoint(self):
        """Whether the store has said that it knows what this try knows."""
        self.state = "unknown" if self.kept or self.cut_off or self.recovering else "running"
        with suppress(NoReply):
            if not self.lost:
                self.model.reach()
                self.lost = not self.owns
            if not self.lost:
                self.write()
                return True
        return False

    def keep(self):
        self.kept, self.released = True, False
        if saved := self.checkpoint():
            self.model.kept.add(self)
        return saved

    def release(self):
        self.kept, self.released = False, True
        self.model.kept.discard(self)

    def begin_step(self, kind):
        if self.failure and self.tried == self.position:  # It has gone on, so this write saves that failure for good.
            self.steps[self.position - 1] = self.failure
            self.begun |= {self.position - 1}
            self.stepped |= not self.failure.did_nothing
        self.failure, self.owes_a_step = None, False
        self.cut_off, before = kind == "once", self.begun
        self.begun, self.tried = before | {self.position}, self.position + 1
        if not self.checkpoint():
            self.cut_off, self.halted, self.begun = False, True, before
        return not self.halted

    def end_step(self, result):
        """``None`` if it says that it did nothing."""
        self.cut_off = False
        if result is None:
            self.undo_step()
        else:
            self.steps[self.position] = result
            self.pass_step()
        self.checkpoint()

    def fail_step(self, failure):
        self.failure = failure
        self.raised |= {self.position}

    def go_on(self):
        """The code catches the step's exception, and its next step is another."""
        self.position += 1

    def undo_step(self):
        self.begun -= {self.position}

    def commit_step(self, result):
        steps, self.halted = {**self.steps, self.position: result}, True
        with suppress(NoReply):
            self.model.reach()
            if not self.owns or self.held.version is not self.confirmed:
                self.lost = True
                return False
            # Unless it hears that this has committed, it must never write over it.
            new = Held(object(), self.body, self.caller, self.state, True, self.resumable, steps, self.begun)
            self.model.write(self.name, new, (self, self.position))
            self.owner, self.steps, self.halted, self.confirmed = new.owner, dict(steps), False, new.version
            self.pass_step()
        return not self.halted

    def pass_step(self):
        outcome = self.steps[self.position]
        self.owes_a_step = isinstance(outcome, Failed)
        self.stepped |= not (self.owes_a_step and outcome.did_nothing)
        self.position += 1

    def fate(self, ending):
        if self.halted and ending in ("DONE", "DECLINED"):
            ending = "FAILED"
        must_not_repeat = self.kept or self.cut_off
        worked = must_not_repeat or self.committed or self.stepped
        if self.policy.startswith("transaction") and ending in ("FAILED", "INTERRUPTED") and not must_not_repeat:
            holds = self.policy == "transaction that holds" and ending == "FAILED" and not self.released
            return "unknown" if holds else "given back"
        if self.released and not worked:
            return "given back"
        if ending == "DONE" or (ending == "DECLINED" and worked):
            has_caught_up = max(self.begun, default=-1) < max(self.position, self.tried) and not self.owes_a_step
            if self.recovering or has_caught_up:
                return "stored"
            # It never came to a step that an earlier try took, so the request is not finished.
            return "as if killed" if self.policy == "resumable" and not must_not_repeat else "unknown"
        # A killed run, or a step that raised, may have done anything, so then a refusal proves nothing.
        in_doubt = (self.taken and self.taken.state == "running") or (self.begun & self.raised) - self.steps.keys()
        if ending == "DECLINED" and not in_doubt:
            return "given back"
        if must_not_repeat:
            return "unknown"
        if ending == "INTERRUPTED" or self.policy == "resumable":
            return "unknown" if self.recovering else "as if killed"
        return "given back" if self.policy == "webhook" and not worked else "unknown"

    def end(self, fate, response):
        if fate == "given back":
            return self.give_back()
        self.model.reach()
        self.state = {"stored": "done", "unknown": "unknown", "as if killed": "running"}[fate]
        if self.owns or self.held is None:
            self.write(leased=False, response=response if fate == "stored" else None)

    def give_back(self):
        self.model.reach()
        if not self.owns:
            return
        hears_of_it = self.model.fault != "sent twice"  # The reply to the second says that nothing was there.
        self.model.write(self.name, self.taken)
        if hears_of_it and not self.taken and self.model.signs.get(self.body) == Sign(self, shared=False):
            del self.model.signs[self.body]
