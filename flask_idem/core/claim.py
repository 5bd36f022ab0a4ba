"""The life of a claim on one name, written once for every store: it is won, renewed, saved and ended."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ..stores.base import Entry, KeyBusyError, StoreError, StoreFullError, ValueTooLargeError, Work, Write
from ..stores.summary import TOKEN_BYTES
from . import pages
from .endings import Terms
from .keeper import Chore, current_keeper
from .places import Answer, FixedProofs, Outcome, Place, Verdict
from .record import Record, Step, pack, unpack
from .slot import MAX_RACES, Observer, Slot
from .twins import pointer_to, was_made_under, win_twin

POSTSCRIPT_SECONDS = 60.0
# After a longer run the connection may have been dropped, and a wait for the reply adds nothing to speak of.
_QUICK_SECONDS = 0.25
# A claim that timed out may still be on its way, and land after the write that takes it back.
_STRAY_PAUSES = (0.5, 2.0, 8.0)


class ClaimLostError(Exception):
    """Another request has taken the key over, or the store has lost it."""


class Claim:
    #: The record that another request left under the name, once one has been seen, and that request's token.
    found: Record | None = None
    found_token = b""
    #: The entry that this claim took over, and the steps in it.
    taken: Entry | None = None
    history: list[Step] | None = None
    lost = ended = False
    renew_at = math.inf
    _won_at = -math.inf
    #: Hears how the claim ended, perhaps later and on another thread.
    on_settled: Callable[[Outcome], None] | None = None

    def __init__(self, place: Place, record: Record, terms: Terms, observer: Observer, work: Work) -> None:
        self.place = place
        self._keeper = keeper = current_keeper()
        self.slot = Slot(place.keyspace, work.store_for(place.keyspace.store), place.name, observer, keeper.new_owner())
        self._terms = terms
        self._work = work
        self._life = life = terms.ttl if terms.ttl > terms.lease else terms.lease
        self.record = replace(record, proofs=place.credentials.proofs(), lapses_at=life - terms.lease)
        self.record.resumable = terms.resumable
        self.record.ttl = terms.ttl
        if terms.hides_steps:
            self.record.state = "unknown"

    @property
    def defers(self) -> bool:
        return self.slot.store.defers and self._terms.defers

    # Winning

    def acquire(self) -> Verdict:
        """Win the key, or say what stands in the way. Raises ``StoreError``."""
        try:
            for _ in range(MAX_RACES):
                if verdict := self._try_to_acquire():
                    return verdict
        except KeyBusyError:
            self._work.abort()
            self.withdraw()
        except BaseException:
            self.take_back_stray()
            raise
        return Verdict.IN_PROGRESS

    def _try_to_acquire(self) -> Verdict | None:
        """``None`` means that the record changed under us."""
        slot, terms = self.slot, self._terms
        value, pointer = slot.stamp(self.record), pointer_to(self.place, self._annex_life)
        existing, rival = slot.insert(slot.name, value, self._life, pointer)
        if existing is None or existing == value:  # The client library may have sent it twice.
            slot.token = value[:TOKEN_BYTES]
            return self._hold(Verdict.RUN, pointer, rival, paired=existing is None)

        if verdict := self.judge(existing):
            return verdict
        found, entry = self.found, slot.read()
        if found is None or entry is None or entry.value != existing:
            return None
        if found.is_leased(entry.time_left):
            return Verdict.IN_PROGRESS
        if not self.place.credentials.match(found.proofs):
            return Verdict.UNPROVEN
        is_safe = terms.rerun or (terms.resumable and found.is_resumable)
        rerun = found.state == "released" or (is_safe and found.state == "running")
        if not (rerun or terms.recover) or (history := pages.history(found, slot.read_annex)) is None:
            return Verdict.UNKNOWN
        # A recovery stays "unknown", so that dying in the middle of one never qualifies for a rerun.
        successor = replace(found, attempt=found.attempt + 1, state="running" if rerun else "unknown")
        successor.lapses_at, self.taken = self.record.lapses_at, entry
        successor.resumable = terms.resumable
        successor.ttl = terms.ttl
        if not slot.write(slot.stamp(successor), self._life, over=self.found_token):
            self.taken = None
            return None
        self._fresh, self.record, self.history = self.record, successor, history
        return self._hold(Verdict.RUN if rerun else Verdict.RECOVER, pointer, rival, paired=False)

    def judge(self, value: bytes) -> Verdict | None:
        """What another request's record means for this one, unless that depends on its lease."""
        found = self.found = unpack(value)
        self.found_token = value[:TOKEN_BYTES]
        if found is None:
            return Verdict.UNREADABLE
        if found.fingerprint != self.record.fingerprint:
            return Verdict.REUSED
        if found.state == "done":
            return Verdict.DONE if self.place.credentials.match(found.proofs) else Verdict.UNPROVEN
        return None

    def _hold(self, verdict: Verdict, pointer: Write | None, rival: bytes | None, *, paired: bool) -> Verdict:
        slot, place, fingerprint = self.slot, self.place, self.record.fingerprint
        if pointer and not paired:
            rival = slot.insert(*pointer)[0]
        alone = not pointer or win_twin(slot, place, fingerprint, pointer, rival)
        if not alone or (place.former and was_made_under(slot, fingerprint, place.former)):
            self.withdraw()
            return Verdict.TWIN
        self._won_at = now = time.monotonic()
        self.renew_at, self._saving = now + self._terms.lease / 3, threading.Lock()
        self._keeper.hold(self)
        return verdict

    def withdraw(self) -> None:
        """Give back a name that was won, before anything has run. It may be acquired again."""
        self._keeper.drop(self)
        if self.slot.token:
            try:
                self._undo()
            except BaseException:
                self.take_back_stray()
                raise
            self._work.commit()
            if self.history is not None:
                self.record = self._fresh
            self.slot.token, self.taken, self.history = b"", None, None

    def take_back_stray(self) -> None:
        self._keeper.drop(self)
        self._work.abort()
        pauses = iter(_STRAY_PAUSES)
        self._keeper.tidy(Chore(lambda: None if self._undo() else next(pauses, None), time.monotonic() + self._life))

    def _undo(self) -> bool:
        """True if our record was there. An earlier owner that was only stalled can then still finish."""
        if self.taken is None:
            return self.slot.delete()
        value, time_left = self.taken
        if self.found and self.history is not None and self.found.notes != self.record.notes:
            value = pack(value[:TOKEN_BYTES], replace(self.found, notes=self.record.notes))
        return self.slot.restore(value, max(time_left, 0.001))

    # Running

    @property
    def _annex_life(self) -> float:
        # Annexes are written again once half of the margin has passed, so they outlive the record whenever it ends.
        return self._life + self._margin

    @property
    def _margin(self) -> float:
        return max(2 * self._terms.lease, self._life / 24)

    def renew(self) -> None:
        slot, lease = self.slot, self._terms.lease
        self.renew_at = time.monotonic() + lease / 3
        try:
            with self._saving:
                value = slot.stamp(self.record)
                if not self.ended and not slot.write(value, self._life) and not self.ended:
                    self.lose()
                    slot.insert(slot.name, value, self._life)  # A store that forgot must not let a duplicate run.
            slot.keep_annexes(self._annex_life, self._margin / 2)
        except StoreError:
            self.renew_at = time.monotonic() + min(lease / 10, 1.0)

    def save(self) -> None:
        """Have the record in the store, as it is now. Raises ``ClaimLostError`` or ``StoreError``."""
        with self._saving:
            if self.lost or self.ended or not self.slot.write(self.slot.stamp(self._spilled()), self._life):
                raise self.lose()

    @contextmanager
    def saving_elsewhere(self, step: Step) -> Iterator[tuple[str, bytes, bytes, float]]:
        """The write of a checkpoint that the block commits along with the step's own.

        It goes under a new owner. If the commit's reply is lost, our later writes then land only where it did not.
        """
        with self._saving:
            slot, owner = self.slot, self._keeper.new_owner()
            record = pages.with_steps(self.record, [step])
            record.proofs = self.place.credentials.proofs()
            value = slot.stamp(record, owner)
            yield slot.name, slot.token, value, self._life
            slot.owner, slot.token, self.record = owner, value[:TOKEN_BYTES], record

    def _spilled(self) -> Record:
        if self.record.steps:
            with suppress(StoreFullError):  # It may take no new name, and still let the record grow.
                self.record = pages.spill(self.record, self._put_page)
        self.record.proofs = self.place.credentials.proofs()
        return self.record

    def _put_page(self, data: bytes) -> str:
        name, value = self.slot.put_annex(data, self._annex_life)
        self.slot.annexes[name] = value, time.monotonic()
        return name

    def lose(self) -> ClaimLostError:
        if not self.ended:
            self._report("lost")
            self.lost = True
        return ClaimLostError()

    def _report(self, outcome: Outcome) -> None:
        if self.on_settled is not None and not (self.lost and outcome == "lost"):
            self.on_settled(outcome)

    # Ending

    def complete(self, answer: Answer) -> None:
        """End with an answer for retries, and start the ``ttl`` again."""
        slot, keyspace, name = self.slot, self.place.keyspace, self.place.name
        self.stop()
        record = replace(self.record, state="done", status=answer.status, lapses_at=math.inf, failure=None)
        record.proofs, record.correctable = self.place.credentials.proofs(), answer.correctable
        if record.steps:
            record.steps = tuple(replace(step, result=None) for step in record.steps)
        if answer.response is not None and record.proofs:
            record.response, record.encrypted = (
                keyspace.seal(answer.response, name, record.fingerprint),
                keyspace.encrypts,
            )
            if answer.postscript and (postscript := keyspace.seal(answer.postscript, name)):
                with suppress(StoreError):
                    record.postscript, _ = slot.put_annex(postscript, POSTSCRIPT_SECONDS)
        # The way to a correction's record leads through this one, which must therefore outlive it.
        value, ttl = slot.stamp(record), self._terms.ttl * (2 if answer.correctable else 1)
        outcome: Outcome = "stored" if answer.whole else "kept"

        def write() -> Outcome:
            try:
                return outcome if self._put(value, ttl) else "lost"
            except ValueTooLargeError:
                return "kept" if self._put(slot.stamp(replace(record, response=None)), ttl) else "lost"

        def confirm(landed: bool) -> None:
            if landed:
                self._report(outcome)
            else:
                self._write_later(write, len(value))
                slot.observer.store_failed("replace", StoreError("The store did not confirm the response."))

        may_defer = self.defers and not self.lost and time.monotonic() < self._won_at + _QUICK_SECONDS
        try:
            sent = may_defer and slot.call("replace", slot.store.replace_soon, name, slot.token, value, ttl, confirm)
        except Exception:  # It has been reported. The ordinary write tries again.
            sent = False
        except BaseException:  # Such as a gevent timeout. The response may not have reached the store.
            self._write_later(write, len(value))
            raise
        self._keeper.expect(slot.store) if sent else self._end(write, len(value))

    def response(self) -> bytes | None:
        """The response in the record that was found."""
        found, keyspace, name = self.found, self.place.keyspace, self.place.name
        return None if found is None else keyspace.unseal(found.response, found.encrypted, name, found.fingerprint)

    def postscript(self) -> bytes | None:
        found, keyspace, name = self.found, self.place.keyspace, self.place.name
        if found is None or found.postscript is None:
            return None
        return keyspace.unseal(self.slot.read_annex(found.postscript), found.encrypted, name)

    def leave_open(self) -> None:
        """End without an answer. The record's state says whether a retry may take over."""
        self.stop()
        self.record.proofs = self.place.credentials.proofs()

        def write() -> Outcome:
            value = self.slot.stamp(replace(self._spilled(), lapses_at=math.inf))
            return "kept" if self._put(value, self._terms.ttl) else "lost"

        self._end(write, sum(len(step.result or b"") for step in self.record.steps))

    def give_back(self) -> None:
        self.stop()

        def write() -> Outcome:
            if self._undo():
                return "kept" if self.taken else "released"
            return "released" if self.slot.read() is None else "lost"

        self._end(write, 0)

    def stop(self) -> None:
        """Write no more, and let the lease run out."""
        self.ended = True
        self._keeper.drop(self)

    def _put(self, value: bytes, ttl: float) -> bool:
        slot = self.slot
        # Where the write is refused, either there is a successor, or the store lost the claim and can relearn it.
        return bool(slot.token and slot.write(value, ttl)) or slot.insert(slot.name, value, ttl)[0] in (
            None,
            value,
        )

    def _end(self, write: Callable[[], Outcome], size: int) -> None:
        try:
            outcome = write()
        except BaseException as error:
            self._write_later(write, size)
            if not isinstance(error, StoreError):
                raise
            return
        try:
            self.slot.call("replace", self._work.commit)
        except BaseException:
            outcome = "lost"
            raise
        finally:
            self._report(outcome)

    def _write_later(self, write: Callable[[], Outcome], size: int) -> None:
        self.place = replace(self.place, credentials=FixedProofs(self.record.proofs))  # Lets go of the request.
        chore = Chore(lambda: self._report(write()), time.monotonic() + self._life, size, lambda: self._report("lost"))
        if not self._keeper.finish(chore):
            self._report("lost")
