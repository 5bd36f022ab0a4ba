"""A route's or a function's options, made ready at start-up."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..core.endings import Fate, Terms
from ..core.keyspace import Keyspace
from ..options import Policy
from ..stores.summary import TOKEN_BYTES

UNSET_STORE = (
    "IDEM_STORE is not set, so another host would not know this one's keys, and a retry there would run again."
    " Set it to a store that all hosts share, such as redis://host:6379/0, or, if one host serves the app,"
    " set IDEM_STORE=sqlite:///idem.sqlite3."
)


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
    def free_headers(self) -> frozenset[str]:
        """The WSGI names of the headers that a retry need not match, because they are ignored or may hold the key."""
        return self.policy.ignore_headers.union(*(source.variables for source in self.policy.key))

    @cached_property
    def previous_in_its_store(self) -> Naming:
        """One database may have two spellings, such as a URL and ``SQLAlchemyStore(db)``. Only a write can tell."""
        assert self.previous is not None
        old = self.previous.keyspace
        new = self.naming.keyspace
        probe = new.side_name(os.urandom(16))
        if old.store is new.store or new.store.insert(probe, os.urandom(TOKEN_BYTES), 10) or not old.store.read(probe):
            return self.previous
        return self.previous._replace(keyspace=Keyspace(new.store, old.prefix[:-1], new.secrets))


def terms_of(policy: Policy, origins: Mapping[str, str], guards_rerun: bool = False) -> Terms:
    on_error = Fate.HOLD if policy.on_error == "hold" else Fate.GIVE_BACK
    return Terms(
        ttl=policy.ttl,
        lease=policy.lease,
        max_result_bytes=policy.max_response_bytes,
        on_error=on_error,
        on_rollback=on_error if "on_error" in origins else Fate.GIVE_BACK,
        on_refusal=Fate.HOLD if policy.on_duplicate in range(200, 300) else Fate.STORE,
        rerun=policy.on_crash == "rerun",
        marks_commits=guards_rerun and policy.mode == "enforce" and not (policy.transaction or policy.resumable),
        resumable=policy.resumable,
        recover=policy.recover is not None,
        allows_steps=not policy.transaction,
    )
