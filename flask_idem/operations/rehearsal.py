"""The dry run: take an open workflow through its saved steps with the present code, and stop before any new one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from ..core.claim import Claim, Takeover, needs_no_proof
from ..core.flows import Flow
from ..core.halts import Halt, Misfit
from ..core.keyspace import Keyspace
from ..core.run import Run
from ..core.steps import pages
from ..current import running
from ..functions.stored import Stored
from ..runtime.runtime import Runtime
from ..stores.watching import UNWATCHED
from .adopting import older_workflows
from .resumption import drive, load_call, reporter_for


class _UnsavedClaim(Claim):
    def save(self) -> None:
        """``note()`` and ``keep()`` write nothing."""


def open_workflows(keyspace: Keyspace) -> Iterator[Stored]:
    names = [appointment.name for appointment in (*keyspace.due, *keyspace.stuck)]
    names += [name for name, _ in older_workflows(keyspace)]
    for name in dict.fromkeys(names):
        if (found := Stored.read(keyspace, name)) and found.is_open_workflow:
            yield found


def rehearse(runtime: Runtime, found: Stored) -> Misfit | None:
    with runtime.app.app_context():
        try:
            _, plan, call = load_call(runtime, found)
        except Misfit as misfit:
            return misfit
        keyspace = found.keyspace
        record = replace(found.record)
        reporter = reporter_for(runtime, found)
        claim = _UnsavedClaim(
            keyspace, keyspace.store, found.name, record, needs_no_proof, [], plan.terms, reporter, UNWATCHED
        )
        claim.takeover = Takeover(found.entry, found.record, pages.history(record, found.read_page) or [])
        run = Run(claim, before_step=_stop)
        error = None
        try:
            drive(call, partial(_as_run, run))
        except (Halt, Exception, SystemExit) as raised:  # However the code ends, the run knows whether it has fitted.
            error = raised
        verdict = run.halt if isinstance(run.halt, Halt) else run.ended_short(error)
        run.abandon()
    return verdict if isinstance(verdict, Misfit) else None


def _as_run(run: Run, call: partial[Any]) -> Flow:
    token = running.set((run, None))
    try:
        yield call
    finally:
        running.reset(token)


def _stop(run: Run) -> NoReturn:
    run.stop(Halt("in_progress", "A dry run begins no step."))
