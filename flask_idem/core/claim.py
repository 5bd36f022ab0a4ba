"""The life of a claim, written once for every store: it is won, renewed, saved and ended.

A claim ends in one of three ways, by its fate in ``endings.py``: ``complete`` stores an answer, ``give_back`` leaves
the name as it was found, and ``leave_open`` keeps a record that has no answer.

It replaces or deletes its record only through its ``Fence``. ``Pointing`` has its pointers, and ``OwnPages`` the older
steps that are stored outside the record.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from msgspec import field
from msgspec.structs import replace

from ..stores.base import Entry, KeyBusyError, Store, StoreError, StoreFullError, ValueTooLargeError, Write
from ..stores.database_writes import Commit, DatabaseWrites
from ..stores.summary import TOKEN_BYTES, StoredProof
from .endings import Terms
from .fence import Fence
from .history import history_with
from .keeper import PendingWrite, current_keeper
from .keyspace import Keyspace
from .no_repr import SET_LATER, NoRepr
from .packing import LockedError, LockedRecord
from .pointers import Pointer, Target, unpack_pointer
from .pointing import Inserted, Pointing
from .record import Record, Step
from .steps import pages
from .store_calls import MAX_RACES, StoreCalls
from .verdicts import WINS, Listener, Outcome, Verdict

COOKIE_SECONDS = 60.0

# After a longer run the connection may have been dropped, and a wait for the reply adds nothing to speak of.
_QUICK_SECONDS = 0.25
# An insert that timed out may still be on its way, and land after the write that gives the name back. So that write is
# repeated after each of these pauses.
_STRAY_PAUSES = (0.5, 2.0, 8.0)


class Answer(NoRepr):
    """What a run leaves for its retries."""

    status: int | None
    response: bytes | None
    #: There should have been a response, but it is too large or was cut short.
    is_missing: bool = False
    correctable: bool = False
    #: The response's cookies, and the context with which they are sealed.
    cookies: tuple[bytes, bytes] | None = None


class Takeover(NamedTuple):
    """What an earlier attempt left, for the claim that took its record over."""

    entry: Entry
    record: Record
    steps: list[Step]


class ClaimLostError(Exception):
    """Another request has taken the key over, or the store has lost it."""


def needs_no_proof(proofs: tuple[StoredProof, ...]) -> bool:
    """A claim's ``matches``, where there is no caller to prove."""
    return True


class Claim(NoRepr):
    keyspace: Keyspace
    #: The keyspace's store, or the run's transaction in it.
    store: Store
    name: str
    record: Record
    #: Whether this request fits any of the proofs in another's record.
    matches: Callable[[tuple[StoredProof, ...]], bool]
    pointers: list[Pointer]
    terms: Terms
    listener: Listener
    writes: DatabaseWrites
    #: For a look-up: ``acquire`` says what the store has, and writes nothing.
    takes_nothing: bool = False
    #: For a resumer: the stored value that it read. The takeover fails if that has changed.
    expected: bytes | None = None

    #: Another request's record that this claim has met, and its name.
    found: Record | None = None
    found_name: str = ""
    takeover: Takeover | None = None
    #: What the listener has last heard.
    outcome: Outcome | None = None
    is_lost: bool = False
    has_ended: bool = False
    renew_at: float = math.inf
    _won_at: float = 0.0
    #: When its pointers and pages were last written.
    _prolonged_at: float = 0.0
    # The lambda looks the lock's class up late, since gevent may replace it after this import.
    _saving: threading.Lock = field(default_factory=lambda: threading.Lock())

    calls: StoreCalls = SET_LATER
    own_pages: pages.OwnPages = SET_LATER
    _fence: Fence = SET_LATER
    _pointing: Pointing = SET_LATER

    def __post_init__(self) -> None:
        calls = self.calls = StoreCalls(self.keyspace, self.store, self.listener)
        self.own_pages = pages.OwnPages(calls, self.terms)
        self._fence = Fence(calls, self.name)
        self._pointing = Pointing(calls, self.name, self.pointers, self.terms.pointer_life)

    # Winning

    def acquire(self) -> Verdict:
        """Win the key, or say what stands in the way. Raises ``StoreError``."""
        if self.takes_nothing:
            entry = self.calls.read(self.name)
            return (entry and self._meet(entry.value)) or "absent"
        terms = self.terms
        record = self.record
        record.lapses_at = terms.life - terms.lease
        record.resumable = terms.resumable
        record.ttl = terms.ttl
        keeper = current_keeper()
        try:
            for _ in range(MAX_RACES):
                if verdict := self._try_to_acquire():
                    break
            if verdict not in WINS:
                self.record = record  # A takeover that was given back has left the earlier attempt's record there.
                return verdict or "in_progress"
            if self.writes.is_watched:
                self.calls.call("insert", self.writes.begin)
        except KeyBusyError:
            self.writes.roll_back()
            self._give_back_unused()
            self.record = record
            return "in_progress"
        except BaseException:
            self._give_back_later()
            raise
        # Nothing calls matches after a win, and it would keep the whole request in memory for a write that is repeated.
        self.matches = needs_no_proof
        self._won_at = self._prolonged_at = time.monotonic()
        self.renew_at = self._won_at + terms.lease / 3
        keeper.keep(self)
        if not self.keyspace.store.expires_records:
            self.keyspace.sweeper.nudge()
        return verdict

    def look_elsewhere(self) -> None:
        """After a look-up that found nothing: set ``found`` to the same request's record under another caller."""
        for pointer in self.pointers:
            if (entry := self.calls.read(pointer.name, pointer.store)) and (target := unpack_pointer(entry.value)):
                self._follow(target, pointer)

    def _try_to_acquire(self) -> Verdict | None:
        """``None`` means that the record changed under us."""
        value = self._fence.stamp(self.record)
        inserted = self._insert(value) if self.expected is None else Inserted(self.expected)
        existing = inserted.existing_record
        verdict: Verdict | None = "run"
        if existing is None or existing == value:  # The client library may have sent the insert twice.
            self._fence.note_landed(value)
        elif (verdict := self._meet(existing)) not in WINS:
            return verdict
        if inserted.has_placed_all:
            return verdict
        rival = inserted.existing_pointer
        if refusal := self._pointing.place_all(rival, self.record, self._follow, is_takeover=bool(self.takeover)):
            self._give_back_unused()
        return refusal or verdict

    def _insert(self, value: bytes) -> Inserted:
        try:
            inserted = self._pointing.insert_record(Write(self.name, value, self.terms.life))
        except StoreFullError:  # A full store can still say what it has.
            if (entry := self.calls.read(self.name)) is None or entry.value == value:
                raise
            return Inserted(entry.value)
        if inserted.existing_record is None and self.keyspace.outages.open:
            self.keyspace.outages.recovered()
        return inserted

    def _meet(self, existing: bytes) -> Verdict | None:
        """What another request's value under our name means. If it is safe to run, take the name over."""
        self.found_name = self.name
        found = self.found = self.keyspace.unpack(self.name, existing)
        if found is None:
            return self._meet_pointer(existing)
        if isinstance(found, LockedRecord):
            entry = self.calls.read(self.name)
            return entry and _verdict_on_locked(found, entry)
        if found.fingerprint != self.record.fingerprint:
            return "reused"
        if found.state == "done":
            return "done" if self.matches(found.proofs) else "unproven"
        entry = self.calls.read(self.name)  # Only the store's clock says whether the lease holds.
        if entry is None or entry.value != existing:
            return None
        if found.is_leased(entry.time_left):
            return "in_progress"
        if not self.matches(found.proofs):
            return "unproven"
        return "unknown" if self.takes_nothing else self._take_over(found, entry)

    def _meet_pointer(self, existing: bytes) -> Verdict | None:
        """Our name points to another run's record, as after a sign-up that logged us in."""
        if (target := unpack_pointer(existing)) is None:
            return "unreadable"
        if verdict := self._follow(target, Pointer(self.keyspace.store, self.name)):
            return verdict
        self.calls.call("delete", self.keyspace.store.delete, self.name, existing[:TOKEN_BYTES])
        return None

    def _follow(self, target: Target, pointer: Pointer) -> Verdict | None:
        """What the record behind another's pointer means for our request. ``None`` if it has gone."""
        if target.is_foreign and not pointer.is_foreign:
            return "in_progress"  # The next try may reach a worker that has both settings.
        entry = self.calls.read(target.name, self.store if target.is_foreign else pointer.store)
        if entry is None or unpack_pointer(entry.value):
            return None
        if (record := self.keyspace.unpack(target.name, entry.value)) is None:
            return "elsewhere"
        self.found = record
        self.found_name = target.name
        if isinstance(record, LockedRecord):
            return _verdict_on_locked(record, entry)
        if record.fingerprint != self.record.fingerprint:
            return "reused"
        if record.is_leased(entry.time_left):
            return "in_progress"
        proofs = (record.later_proofs or {}).get(self.name, ())
        return "done" if record.state == "done" and self.matches(proofs) else "elsewhere"

    def _take_over(self, found: Record, entry: Entry) -> Verdict | None:
        terms = self.terms
        is_safe = terms.rerun or (terms.resumable and found.is_resumable)
        may_run = found.state == "released" or (is_safe and found.state == "running")
        try:
            steps = pages.history(found, self.own_pages.adopt) if may_run or terms.recover else None
        except LockedError:
            return "locked"
        if steps is None:
            return "unknown"
        own = self.record
        # Both are set before the write, so that the name can be given back if the reply is lost.
        self.takeover = Takeover(entry, found, steps)
        self.record = self.successor_of(found)
        self.record.history = history_with(self.record, "attempt")
        # A recovery stays "unknown", so that dying in the middle of one never qualifies for a rerun.
        self.record.state = "running" if may_run else "unknown"
        if self._fence.write(self._fence.stamp(self.record), terms.life, over=entry.value[:TOKEN_BYTES]):
            return "run" if may_run else "recover"
        self.takeover = None
        self.record = own
        return None

    def successor_of(self, found: Record) -> Record:
        """The record with which this attempt takes over from an earlier one."""
        return replace(
            found,
            attempt=found.attempt + 1,
            proofs=self.record.proofs,
            pointer=self.record.pointer,
            owner=self.record.owner,
            is_key_public=self.record.is_key_public,
            lapses_at=self.record.lapses_at,
            resumable=self.terms.resumable,
            ttl=self.terms.ttl,
            obstacle=None,
        )

    def response(self) -> bytes | None:
        """The response in the record that was found."""
        found = self.found
        assert found is not None
        return self.keyspace.secrets.older.value(found.response, found.encrypted, self.found_name, found.fingerprint)

    # Running

    def renew(self) -> None:
        now = time.monotonic()
        self.renew_at = now + self.terms.lease / 3
        try:
            with self._saving:
                value = self._fence.stamp(self.record)
                if not self.has_ended and not self._fence.write(value, self.terms.life) and not self.has_ended:
                    self.lose()
                    # A store that has forgotten the claim must not let a duplicate run.
                    self._write_back(value, self.terms.life)
            if now > self._prolonged_at + self.terms.margin / 4:
                self.own_pages.keep_for(self.terms.page_life)
                self._pointing.prolong()
                self._prolonged_at = now
        except StoreError:
            self.renew_at = time.monotonic() + min(self.terms.lease / 10, 1.0)

    def save(self) -> None:
        """Have the record in the store, as it is now. Raises ``ClaimLostError`` or ``StoreError``."""
        fence = self._fence
        with self._saving:
            if self.is_lost or self.has_ended or not fence.write(fence.stamp(self._paged()), self.terms.life):
                raise self.lose()

    def save_step_with(self, step: Step, commit: Callable[[tuple[str, bytes, bytes, float]], bool]) -> None:
        """Have ``commit`` write a checkpoint together with the step's own writes. It raises as :meth:`save` does."""
        with self._saving:
            record = pages.with_step(self.record, step)
            value = self._fence.stamp_as_new_owner(record)
            if not self.calls.call("replace", commit, (self.name, self._fence.token, value, self.terms.life)):
                raise self.lose()
            self._fence.note_landed(value)
            self.record = record

    def save_in(self, commit: Commit) -> bytes | None:
        """Add the record to a commit of the app's, and return its token. ``None`` if that commit can't take it."""
        fence = self._fence
        # On SQLite a renewal may hold the lock while it waits for this very commit. It will find a later token.
        with nullcontext() if commit.is_only_writer else self._saving:
            write = Write(self.name, fence.stamp(self.record), self.terms.life)
            prefix = fence.owner if commit.is_only_writer else fence.token
            if not self.calls.call("replace", commit.add, self.store, prefix, write):
                if commit.is_only_writer and not self.has_landed(fence.owner):
                    raise self.lose()  # A separate write might wait for this commit, only to find the same.
                return None
            fence.note_landed(write.value)  # If the commit fails, the fence finds our earlier token by its owner.
            return write.value[:TOKEN_BYTES]

    def has_landed(self, token: bytes) -> bool:
        """Whether the store has this write of ours, or a later one."""
        entry = self.calls.read(self.name)
        owner = self._fence.owner
        return entry is not None and entry.value.startswith(owner) and token.startswith(owner) and entry.value >= token

    def insist_on(self, pointer: Pointer) -> None:
        self._pointing.insist_on(pointer, self.record, self._deadline())

    def _paged(self) -> Record:
        with suppress(StoreFullError):  # A full store takes no new name, but may still let the record grow.
            self.record = pages.spill(self.record, self.own_pages.put)
        return self.record

    def lose(self) -> ClaimLostError:
        if not self.has_ended:
            self._report("lost")
            self.is_lost = True
        return ClaimLostError()

    # Ending

    def complete(self, answer: Answer) -> None:
        """End with an answer for retries, and start the ``ttl`` again."""
        self.stop()
        record = self._record_with(answer)
        value = self._fence.stamp(record)
        # The way to a corrected form's record leads through this one, which must therefore outlive it.
        ttl = self.terms.ttl * (2 if answer.correctable else 1)
        outcome: Outcome = "kept" if answer.is_missing else "stored"

        def write() -> Outcome:
            try:
                return outcome if self._write_last(record, value, ttl) else "lost"
            except ValueTooLargeError:
                smaller = self._fence.stamp(replace(record, response=None))
                return "kept" if self._write_last(record, smaller, ttl) else "lost"

        def confirm(has_landed: bool) -> None:
            if has_landed:
                self.listener.ended(outcome)
            else:
                self._write_later(write, len(value))
                self.listener.store_failed("replace", StoreError("The store did not confirm the response."))

        is_quick = time.monotonic() < self._won_at + _QUICK_SECONDS
        if is_quick and self.store.defers and self.terms.defers and not self.is_lost:
            try:
                if self._fence.write_soon(value, ttl, confirm):
                    return current_keeper().unread.add(self.store.collect)
            except StoreError:
                pass  # The failure has been reported, and the ordinary write tries again.
            except BaseException:  # Such as a gevent timeout. The response may not have reached the store.
                self._write_later(write, len(value))
                raise
        self._end(write, len(value))

    def _record_with(self, answer: Answer) -> Record:
        record = replace(
            self.record,
            state="done",
            status=answer.status,
            lapses_at=math.inf,
            response=answer.response,
            encrypted=False,
            failure=None,
            correctable=answer.correctable,
        )
        if record.steps:
            record.steps = tuple(replace(step, result=None) for step in record.steps)
        if answer.cookies:
            with suppress(StoreError):
                record.cookies, _ = self.calls.put_side_value(*answer.cookies, COOKIE_SECONDS)
        return record

    def leave_open(self) -> None:
        """End without an answer. The record's state says whether a retry may take over."""
        self.stop()
        ttl = max(self.terms.ttl, self.terms.open_ttl)

        def write() -> Outcome:
            record = replace(self._paged(), lapses_at=math.inf)
            return "kept" if self._write_last(record, self._fence.stamp(record), ttl) else "lost"

        self._end(write, sum(len(step.result or b"") for step in self.record.steps))

    def give_back(self) -> None:
        """End with the name as it was found: free, or as an earlier attempt left it."""
        self.stop()

        def write() -> Outcome:
            if self._write_as_found():
                self.after_last_write(self.record if self.takeover else None)
                return "kept" if self.takeover else "released"
            return "released" if self.calls.read(self.name) is None else "lost"

        self._end(write, 0)

    def _give_back_unused(self) -> None:
        """The name was won, but nothing has run and nothing is reported. It may be acquired again."""
        if self._fence.token:
            try:
                self._write_as_found()
            except BaseException:
                self._give_back_later()
                raise
            self.writes.commit()
            self._fence.note_given_back()
        self.takeover = None

    def _give_back_later(self) -> None:
        """The name may have been won, though the store did not say so."""
        self.writes.roll_back()
        pauses = iter(_STRAY_PAUSES)
        write = PendingWrite(lambda: None if self._write_as_found() else next(pauses, None), self._deadline())
        current_keeper().tidying.add(write)

    def _write_as_found(self) -> bool:
        """True if our record was there."""
        if self.takeover is not None:
            # With the earlier owner's token back in its place, that owner can still finish if it was only stalled.
            (value, time_left), earlier, _ = self.takeover
            if earlier.notes != self.record.notes:
                value = self.keyspace.pack(self.name, value[:TOKEN_BYTES], replace(earlier, notes=self.record.notes))
            return self._fence.restore(value, max(time_left, 0.001))
        # If the record is another request's by now, that request may count on the pointers.
        if was_there := self._fence.delete():
            self._pointing.remove()
        return was_there

    def stop(self) -> None:
        """Renew the lease no more."""
        self.has_ended = True
        current_keeper().leases.discard(self)

    @property
    def has_confirmed_its_end(self) -> bool:
        return self.outcome not in (None, "lost")

    def after_last_write(self, record: Record | None) -> None:
        """For a subclass. The store now has this record, or none. If this raises, the write is repeated."""

    def _write_last(self, record: Record, value: bytes, ttl: float) -> bool:
        # Where the write is refused, either there is a successor, or the store has lost the record.
        if is_written := self._fence.write(value, ttl) or self._write_back(value, ttl):
            self.after_last_write(record)
        return is_written

    def _write_back(self, value: bytes, ttl: float) -> bool:
        """Insert the record and its pages again, into a store that has lost them. False if the name is another's."""
        if is_written := self.calls.insert(self.name, value, ttl):
            self.own_pages.write_back()
        return is_written

    def _end(self, write: Callable[[], Outcome], size: int) -> None:
        try:
            outcome = write()
        except BaseException as error:
            self._write_later(write, size)
            if isinstance(error, StoreError):
                return
            raise
        try:
            self.calls.call("replace", self.writes.commit)
        except BaseException:
            self._report("lost")
            raise
        self._report(outcome)

    def _write_later(self, write: Callable[[], Outcome], size: int) -> None:
        give_up = partial(self._report, "lost")
        pending = PendingWrite(lambda: self._report(write()), self._deadline(), size, give_up)
        if not current_keeper().endings.add(pending):
            give_up()

    def _deadline(self) -> float:
        """Once the key would have expired, no write is of use any more."""
        return time.monotonic() + self.terms.life

    def _report(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if not (self.is_lost and outcome == "lost"):
            self.listener.ended(outcome)


def _verdict_on_locked(record: LockedRecord, entry: Entry) -> Verdict:
    """Its fingerprint can't be compared, so it is never taken for another request's."""
    return "in_progress" if record.is_leased(entry.time_left) else "locked"
