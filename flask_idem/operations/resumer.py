"""Finishing the workflows whose callers have gone: which of them get an attempt, and which wait for a person."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial

from ..core.halts import Postponed, WorkerDied
from ..core.keyspace import Keyspace
from ..core.run import Run
from ..core.workflows import FIRST_PAUSE
from ..errors import KeyStateError, WorkflowPending
from ..functions.aborts import status_of_abort
from ..functions.queues import means_done
from ..functions.stored import Stored
from ..functions.workflows import MAX_ATTEMPTS
from ..stores.base import Appointment
from ..web.declaring.startup import WebRuntime
from .adopting import adopt_older_workflows
from .crew import Job
from .finding import Finder
from .records import KeyRecord
from .resumption import TakenError, make_attempt, reporter_for

logger = logging.getLogger("flask_idem")

#: After a stop, the attempts under way may begin new steps for this long. Most then finish, and a long one does not
#: run into the kill that follows a SIGTERM.
GRACE_SECONDS = 5.0

_NO_LISTING = "Give the id of the workflow to resume."


class Resumer:
    def __init__(self, runtime: WebRuntime) -> None:
        self._runtime = runtime
        self._finder = Finder(runtime)
        self._stopped_at = math.inf
        self._reported_as_locked: set[str] = set()

    @property
    def is_stopping(self) -> bool:
        return self._stopped_at < math.inf

    def stop(self) -> None:
        """Begin no further attempt. This is safe in a signal handler."""
        self._stopped_at = min(self._stopped_at, time.monotonic())

    # What there is to do

    def due_jobs(self, *, now: bool = False) -> Iterator[Job]:
        """A look that stands alone. With ``now`` it also takes the workflows that are in a pause."""
        self._adopt(now)
        yield from self._appointed_jobs(now)

    def watched_jobs(self, *, now: bool = False) -> Iterator[Job]:
        """One look of many. The search for 0.3.0's workflows may be slow, so it is a job, and a later look has them."""
        yield from self._appointed_jobs(now)
        yield "adopting", partial(self._adopt, now)

    def _adopt(self, now: bool) -> None:
        for keyspace in self._finder.listable_keyspaces(_NO_LISTING):
            adopt_older_workflows(keyspace, self._max_attempts_of, now=now)

    def _appointed_jobs(self, now: bool) -> Iterator[Job]:
        for keyspace in self._finder.listable_keyspaces(_NO_LISTING):
            for appointment in keyspace.due.within() if now else keyspace.due.within(0):
                if self.is_stopping:
                    return
                yield appointment.name, partial(self._keep, keyspace, appointment, now)

    def stuck_jobs(self, workflow: str | None) -> Iterator[Job]:
        """One more attempt for each that needs nobody's word: no step was cut off, and no caller saw it fail."""
        for found in self._stuck():
            if found.why_stuck in ("max_attempts", "misfit") and workflow in (None, found.record.path):
                yield found.name, partial(self._attempt, found)

    def named_jobs(self, found: Stored) -> Iterator[Job]:
        """A person has named this one, so it gets one more attempt even if its caller has seen it fail."""
        if not found.record.is_workflow:
            raise KeyStateError("Only a workflow can be resumed. A request is finished by its retry.")
        if found.why_stuck in ("cut_off", "locked"):
            self._report_if_stuck(found)
        elif found.state not in ("running", "done"):
            yield found.name, partial(self._attempt, found)

    def stuck_keys(self) -> Iterator[KeyRecord]:
        return map(self._finder.describe, self._stuck())

    def _stuck(self) -> Iterator[Stored]:
        """The workflows that resumers have found stuck, and that still are. The longest stuck comes first."""
        for keyspace in self._finder.listable_keyspaces(_NO_LISTING):
            for appointment in keyspace.stuck:
                found = Stored.read(keyspace, appointment.name)
                if found and found.why_stuck:
                    yield found
                elif found is None or found.state in ("unknown", "released", "done"):
                    keyspace.stuck.remove(appointment.name, appointment.token)

    # Doing it

    def _keep(self, keyspace: Keyspace, appointment: Appointment, now: bool) -> KeyRecord | None:
        """An appointment only says when to look. The record says what to do."""
        found = Stored.read(keyspace, appointment.name)
        is_for_resumers = (
            found and found.record.state != "done" and found.why_stuck in (None, "misfit", "slow", "locked")
        )
        if (
            found
            and is_for_resumers
            and found.state in ("unknown", "released")
            and (now or found.seconds_until_due <= 0)
        ):
            return self._attempt(found)
        if found and found.state == "done":  # Its worker died before it could tidy up.
            found.keep_pages_for(found.entry.time_left)
        elif found:
            self._report_if_stuck(found)
        # An appointment that is not yet due may be that of a call which is about to write its record, so it stays.
        if appointment.delay <= 0:
            if found and is_for_resumers:
                keyspace.due.add(found.name, found.seconds_until_due)
            else:
                keyspace.due.remove(appointment.name, appointment.token)
        return None

    def _attempt(self, found: Stored) -> KeyRecord | None:
        """The record afterwards, or ``None`` if no attempt was made."""
        if self.is_stopping:
            return None
        reporter = reporter_for(self._runtime, found)
        try:
            Context().run(make_attempt, self._runtime, found, self._before_step)
        except TakenError:
            return None
        except WorkerDied:
            raise
        except BaseException as error:  # Whatever one workflow raises, the others go on.
            is_answer = status_of_abort(error) or means_done(error)
            if not (is_answer or isinstance(error, WorkflowPending)):  # The attempt has logged why it is pending.
                logger.warning("%s failed again.", str(reporter), exc_info=True)
        after = Stored.read(found.keyspace, found.name) or found
        if after.entry.value == found.entry.value:  # It failed before its takeover, and would be due again at once.
            found.keyspace.due.add(found.name, FIRST_PAUSE)
        reporter.resumed(found.record.attempt + 1, "finished" if after.state == "done" else "failed")
        self._report_if_stuck(after)
        return self._finder.describe(after)

    def _before_step(self, run: Run) -> None:
        if time.monotonic() > self._stopped_at + GRACE_SECONDS and run.may_be_resumed:
            run.stop(Postponed("Its resumer is stopping, so it is left to the next one.", 0))

    def _report_if_stuck(self, found: Stored) -> None:
        """The record notes that it has been reported, so that only one of many resumers does so."""
        if (reason := found.why_stuck) in (None, "slow"):  # A slow attempt reports itself, and its record is its own.
            return
        assert reason is not None
        if reason == "locked":  # Nothing can be noted in such a record.
            found.keyspace.stuck.add(found.name)
            if found.name not in self._reported_as_locked:
                self._reported_as_locked.add(found.name)
                reporter_for(self._runtime, found).stuck(reason, self._finder.describe(found).stuck_reason)
        elif found.progress.reported != reason:
            found.keyspace.stuck.add(found.name)
            with suppress(KeyStateError):
                found.change_progress(reported=reason)
                reporter_for(self._runtime, found).stuck(reason, self._finder.describe(found).stuck_reason)

    def _max_attempts_of(self, found: Stored) -> int:
        return getattr(self._runtime.functions.get(found.record.path), "max_attempts", MAX_ATTEMPTS)
