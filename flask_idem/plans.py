"""A route's or a function's options, made ready to use, and what both do with them to win a key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .core.claim import Claim
from .core.contention import contend
from .core.endings import Fate, Terms
from .core.keyspace import Keyspace
from .core.places import Place, Verdict
from .core.record import Record
from .errors import IdempotencyError
from .options import Policy
from .reporter import Reporter
from .stores.base import StoreError, Work

UNSET_STORE = (
    "IDEM_STORE is not set, so another host would not know this one's keys, and a retry there would run again."
    " Set it to a store that all hosts share, such as redis://host:6379/0, or, if one host serves the app,"
    " set IDEM_STORE=sqlite:///idem.sqlite3."
)

_REFUSALS = {
    Verdict.IN_PROGRESS: ("in_progress", None),
    Verdict.REUSED: ("key_reused", None),
    Verdict.UNKNOWN: ("outcome_unknown", None),
    Verdict.UNREADABLE: ("response_unavailable", "This key has been used, and its record can't be read."),
    Verdict.UNPROVEN: ("response_unavailable", None),
    Verdict.TWIN: (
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

    @property
    def infers_caller(self) -> bool:
        """Callers are kept apart, and no scope function says who they are."""
        return self.scope is None and "caller" in self.scope_by


@dataclass(frozen=True, slots=True)
class Plan:
    policy: Policy
    #: Where each stated option came from.
    origins: Mapping[str, str]
    terms: Terms
    #: The previous naming, if there is one, then the present one.
    namings: tuple[Naming, ...]
    #: No store is set, and the app is neither in debug mode nor under test.
    local_only: bool
    #: Hears why a transaction can't work. It raises where one was asked for, and warns where one was inherited.
    on_obstacle: Callable[[str], None]
    infers_caller: bool
    #: The WSGI names of the headers that may hold the key.
    key_variables: tuple[str, ...]

    def claims(self, places: list[Place], record: Record, reporter: Reporter, work: Work) -> list[Claim]:
        if len(places) > 1 and (places[0].keyspace.store, places[0].name) == (places[1].keyspace.store, places[1].name):
            del places[0]
        if self.policy.transaction:
            work.join(places[-1].keyspace.store, self.on_obstacle)
        reporter.id = places[-1].name
        return [Claim(place, record, self.terms, reporter, work) for place in places]

    def contend(self, claims: list[Claim], wait: float, reporter: Reporter) -> tuple[Verdict, Claim] | None:
        """``None`` where the store is down and ``fail_open`` lets the run go ahead."""
        try:
            return contend(claims, wait if self.policy.mode == "enforce" else 0)
        except StoreError:
            if not self.policy.fail_open:
                raise IdempotencyError("store_unavailable") from None
        if any(claim.found_token for claim in claims):  # It has seen its key taken, so it is a duplicate.
            raise refuse(reporter, "in_progress")
        reporter.unprotected("fail_open")
        return None


def terms_of(policy: Policy, origins: Mapping[str, str]) -> Terms:
    on_error = Fate.HOLD if policy.on_error == "hold" else Fate.GIVE_BACK
    return Terms(
        policy.ttl,
        policy.lease,
        policy.max_response_bytes,
        on_error=on_error,
        on_rollback=on_error if "on_error" in origins else Fate.GIVE_BACK,
        on_refusal=Fate.HOLD if policy.on_duplicate in range(200, 300) else Fate.STORE,
        rerun=policy.on_crash == "rerun",
        resumable=policy.resumable,
        hides_steps=policy.resumable and policy.mode != "enforce",
        recover=policy.recover is not None and policy.mode == "enforce",
        allows_steps=not policy.transaction,
    )


def refuse(reporter: Reporter, reason: str, detail: str | None = None, status: int | None = None) -> IdempotencyError:
    """The refusal of a duplicate, reported."""
    reporter.duplicate(reason, detail)
    return IdempotencyError(reason, detail, status)


def refuse_for(verdict: Verdict, claim: Claim, reporter: Reporter, detail: str | None = None) -> IdempotencyError:
    reporter.id = claim.slot.name
    reason, usual = _REFUSALS[verdict]
    if verdict is Verdict.UNKNOWN and claim.found and (cut := [s for s in claim.found.steps if s.state == "started"]):
        usual = (
            f"The first request with this key was cut off in the step {cut[-1].name!r}, which may have taken effect."
        )
    return refuse(reporter, reason, detail or usual)
