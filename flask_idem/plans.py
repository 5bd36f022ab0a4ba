"""A route's or a function's options, made ready at start-up, and how both win a key with them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from time import monotonic, sleep
from typing import NamedTuple

from .core.claim import WINS, Claim, Verdict
from .core.endings import Fate, Terms
from .core.keyspace import Keyspace
from .core.renaming import acquire_either, link_names
from .errors import IdempotencyError
from .options import Policy
from .reporter import Reporter
from .stores.base import StoreError
from .stores.summary import TOKEN_BYTES

UNSET_STORE = (
    "IDEM_STORE is not set, so another host would not know this one's keys, and a retry there would run again."
    " Set it to a store that all hosts share, such as redis://host:6379/0, or, if one host serves the app,"
    " set IDEM_STORE=sqlite:///idem.sqlite3."
)

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.02
# A completion that was sent without waiting may be overtaken by the retry that its response prompts.
_IN_FLIGHT_SECONDS = 0.05

_REFUSALS = {
    Verdict.IN_PROGRESS: ("in_progress", None),
    Verdict.REUSED: ("key_reused", None),
    Verdict.UNKNOWN: ("outcome_unknown", None),
    Verdict.UNREADABLE: ("response_unavailable", "This key has been used, and its record can't be read."),
    Verdict.UNPROVEN: ("response_unavailable", None),
    Verdict.ELSEWHERE: (
        "response_unavailable",
        "This same request was made under this key with other credentials, so it is not carried out again. Retry with"
        " the first ones, or look the result up. The app's owner can say who is calling with @idem.scope.",
    ),
}


class Naming(NamedTuple):
    """The settings from which a stored name comes."""

    keyspace: Keyspace
    namespace: str | None
    scope: Callable[[], object] | None
    scope_by: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    policy: Policy
    #: Where each stated option came from.
    origins: Mapping[str, str]
    terms: Terms
    naming: Naming
    #: The naming from before this deploy, under ``previous=``.
    previous: Naming | None
    #: No store is set, and the app is neither in debug mode nor under test.
    local_only: bool
    #: Hears why a transaction can't work. It raises where one was asked for, and warns where one was inherited.
    on_obstacle: Callable[[str], None]

    @cached_property
    def is_enforced(self) -> bool:
        return self.policy.mode == "enforce"

    @cached_property
    def guesses_caller(self) -> bool:
        """Callers are kept apart, and no scope function says who they are."""
        return any(each and each.scope is None and "caller" in each.scope_by for each in (self.naming, self.previous))

    @cached_property
    def key_variables(self) -> tuple[str, ...]:
        """The WSGI names of the headers that may hold the key."""
        return tuple(variable for source in self.policy.key for variable in source.variables)

    def win(
        self, make_claim: Callable[[Naming], Claim], wait: float, reporter: Reporter
    ) -> tuple[Verdict, Claim] | None:
        """Try for the key, for up to ``wait`` seconds while another run has it.

        Returns ``None`` where the store is down and ``fail_open`` lets the run go ahead.
        """
        claim = make_claim(self.naming)
        try:
            old = None
            if self.previous is not None:
                old = link_names(claim, make_claim(claim.call("read", lambda: self._previous_in_its_store)))
            reporter.id = claim.name
            verdict, winner = acquire_either(claim, old) if old else (claim.acquire(), claim)
            if verdict is Verdict.IN_PROGRESS:
                wait = max(wait, _IN_FLIGHT_SECONDS * (claim.store.defers and self.terms.defers))
                verdict, winner = _keep_trying(claim, old, wait)
        except StoreError:
            reporter.id = claim.name
            if not self.policy.fail_open:
                raise IdempotencyError("store_unavailable") from None
            if claim.found_name:  # It has seen its key taken, so it is a duplicate.
                raise refuse(reporter, "in_progress") from None
            reporter.unprotected("fail_open")
            return None
        reporter.id = winner.name if verdict in WINS else winner.found_name or winner.name
        return verdict, winner

    @cached_property
    def _previous_in_its_store(self) -> Naming:
        """One database may have two spellings, such as a URL and ``SQLAlchemyStore(db)``. Only a write can tell."""
        assert self.previous is not None
        old = self.previous.keyspace
        new = self.naming.keyspace
        probe = new.side_name(os.urandom(16))
        if old.store is new.store or new.store.insert(probe, os.urandom(TOKEN_BYTES), 10) or not old.store.read(probe):
            return self.previous
        return self.previous._replace(keyspace=Keyspace(new.store, old.prefix[:-1], new.secret, new.cipher))


def _keep_trying(claim: Claim, old: Claim | None, wait: float) -> tuple[Verdict, Claim]:
    outcome: tuple[Verdict, Claim] = Verdict.IN_PROGRESS, claim
    deadline = monotonic() + wait
    pause = _FIRST_PAUSE
    # The pauses are counted as well as the clock, which a test may have frozen.
    while outcome[0] is Verdict.IN_PROGRESS and (time_left := min(deadline - monotonic(), wait)) > 0:
        sleep(min(pause, time_left))
        wait -= pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)
        outcome = acquire_either(claim, old) if old else (claim.acquire(), claim)
    return outcome


def terms_of(policy: Policy, origins: Mapping[str, str]) -> Terms:
    on_error = Fate.HOLD if policy.on_error == "hold" else Fate.GIVE_BACK
    return Terms(
        ttl=policy.ttl,
        lease=policy.lease,
        max_result_bytes=policy.max_response_bytes,
        on_error=on_error,
        on_rollback=on_error if "on_error" in origins else Fate.GIVE_BACK,
        on_refusal=Fate.HOLD if policy.on_duplicate in range(200, 300) else Fate.STORE,
        rerun=policy.on_crash == "rerun",
        resumable=policy.resumable,
        recover=policy.recover is not None,
        allows_steps=not policy.transaction,
    )


def refuse(reporter: Reporter, reason: str, detail: str | None = None, status: int | None = None) -> IdempotencyError:
    """The refusal of a duplicate, reported."""
    reporter.duplicate(reason, detail)
    return IdempotencyError(reason, detail, status)


def refuse_for(verdict: Verdict, claim: Claim, reporter: Reporter, detail: str | None = None) -> IdempotencyError:
    reason, usual = _REFUSALS[verdict]
    cut_off = [step.name for step in claim.found.steps if step.state == "started"] if claim.found else []
    if verdict is Verdict.UNKNOWN and cut_off:
        usual = f"The first request with this key was cut off in the step {cut_off[-1]!r}, which may have taken effect."
    return refuse(reporter, reason, detail or usual)
