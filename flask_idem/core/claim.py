"""The life of a claim, written once for every store: it is won, renewed, saved and ended.

Each stored value begins with a token: twelve bytes that name its owner, then the number of the write. Each write names
the token that it expects to find. So a stalled owner can't touch its successor's record, and a write that was delayed
on its way can't undo a later one.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, Protocol

from msgspec import field
from msgspec.structs import replace

from ..stores.base import Entry, KeyBusyError, Store, StoreError, StoreFullError, ValueTooLargeError, Work, Write
from ..stores.summary import TOKEN_BYTES, Proof
from .endings import Terms
from .keeper import Chore, current_keeper, keepers
from .keyspace import Keyspace
from .older import is_older_copy
from .opaque import Opaque
from .pointers import Pointer, Target, pointer_format, unpack_pointer
from .record import FORMAT, Record, Step, data_of, encode, pack, side_value, unpack
from .steps import pages

COOKIE_SECONDS = 60.0

_MAX_RACES = 8
# After a longer run the connection may have been dropped, and a wait for the reply adds nothing to speak of.
_QUICK_SECONDS = 0.25
# A claim that timed out may still be on its way, and land after the write that takes it back.
_STRAY_PAUSES = (0.5, 2.0, 8.0)

_new_owner = partial(os.urandom, 12)

Outcome = Literal["stored", "kept", "released", "lost"]
Verdict = Literal[
    "run",
    "recover",  # The claim is won, and the app's recover function is to say what the first attempt did.
    "done",
    "in_progress",
    "unknown",
    "reused",  # The key was used for another request.
    "unproven",  # The request differs from the first in something that a retry must match.
    "elsewhere",  # The same request was made under another name.
    "unreadable",
    "absent",  # For a claim that takes nothing: there is no record.
]
WINS = ("run", "recover")


class Answer(Opaque):
    """What a run leaves for its retries."""

    status: int | None
    response: bytes | None
    #: There should have been a response, but it is too large or was cut short.
    is_missing: bool = False
    correctable: bool = False
    cookies: bytes | None = None


class Listener(Protocol):
    """Hears of a claim, perhaps after its request and on another thread. Its ``str()`` names that request."""

    def settled(self, outcome: Outcome) -> None: ...

    def store_failed(self, operation: str, error: Exception) -> None: ...


class ClaimLostError(Exception):
    """Another request has taken the key over, or the store has lost it."""


class Claim(Opaque):
    keyspace: Keyspace
    #: The keyspace's store, or the run's transaction in it.
    store: Store
    name: str
    record: Record
    #: Whether this request fits any of the proofs in another's record.
    matches: Callable[[tuple[Proof, ...]], bool]
    pointers: list[Pointer]
    terms: Terms
    listener: Listener
    work: Work
    #: If set, it takes over from this very value, and from nothing else.
    expected: bytes | None = None
    #: It says what the store has, and takes nothing.
    takes_nothing: bool = False

    #: Another request's record that this claim has met, and its name.
    found: Record | None = None
    found_name: str = ""
    #: The entry that this claim took over, and the state and the steps in it.
    taken: Entry | None = None
    taken_state: str = ""
    history: list[Step] | None = None
    #: The token that we believe is in the store.
    token: bytes = b""
    is_lost: bool = False
    #: What the listener has last heard.
    outcome: Outcome | None = None
    has_ended: bool = False
    renew_at: float = math.inf
    _won_at: float = 0.0
    #: When its pointers and pages were last written.
    _prolonged_at: float = 0.0
    _owner: bytes = field(default_factory=_new_owner)
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    # The lambda looks the lock's class up late, since gevent may replace it after this import.
    _saving: threading.Lock = field(default_factory=lambda: threading.Lock())
    #: The value of each of the record's pages, by name.
    _pages: dict[str, bytes] = field(default_factory=dict)

    # Winning

    def acquire(self) -> Verdict:
        """Win the key, or say what stands in the way. Raises ``StoreError``."""
        if self.takes_nothing:
            entry = self.read(self.name)
            return (entry and self._meet(entry.value)) or "absent"
        terms = self.terms
        record = self.record
        record.lapses_at = terms.life - terms.lease
        record.resumable = terms.resumable
        record.ttl = terms.ttl
        keeper = keepers[os.getpid()]
        try:
            for _ in range(_MAX_RACES):
                if verdict := self._try_to_acquire():
                    break
            if verdict not in WINS:
                self.record = record  # A takeover that was withdrawn has left the earlier attempt's record there.
                return verdict or "in_progress"
            if self.work.is_watched:
                self.call("insert", self.work.begin)
        except KeyBusyError:
            self.work.abort()
            self._withdraw()
            self.record = record
            return "in_progress"
        except BaseException:
            self._take_back_later()
            raise
        self.matches = bool  # A write that is repeated later must not keep the whole request in memory.
        self._won_at = self._prolonged_at = time.monotonic()
        self.renew_at = self._won_at + terms.lease / 3
        keeper.leases.add(self)
        if self.renew_at < keeper.wake_at:
            keeper.alarm.set()
        if not self.keyspace.store.expires_records:
            self.keyspace.sweeper.nudge()
        return verdict

    def _try_to_acquire(self) -> Verdict | None:
        """``None`` means that the record changed under us."""
        value = self._stamp(self.record)
        # Nearly always there is only the request's pointer, and it goes in with the record.
        is_usual = len(self.pointers) == 1 and self.pointers[0].is_of_request
        existing = self.expected
        rival = None
        if existing is None:
            existing, rival = self._insert(value, self.pointers[0] if is_usual else None)
        verdict: Verdict | None = "run"
        if existing is None or existing == value:  # The client library may have sent it twice.
            self.token = value[:TOKEN_BYTES]
        elif (verdict := self._meet(existing)) not in WINS:
            return verdict
        if is_usual and existing is None and rival is None:
            return verdict
        for pointer in self.pointers:
            if refusal := self._point(pointer, rival):
                self._withdraw()
                return refusal
        return verdict

    def _insert(self, value: bytes, pointer: Pointer | None) -> tuple[bytes | None, bytes | None]:
        """The record and its pointer in one round trip. Returns what stood in the way of each."""
        write = Write(self.name, value, self.terms.life)
        try:
            if pointer is None:
                existing = self.call("insert", self.store.insert, *write)
                rival = None
            elif pointer.only_looks:
                existing, rival = self.call("insert", self.store.insert_and_read, write, pointer.name)
            else:
                pointer.value = pointer_format(pointer.verifier) % (value[:TOKEN_BYTES], self.name.encode())
                second = Write(pointer.name, pointer.value, self.terms.pointer_life)
                existing, rival = self.call("insert", self.store.insert_pair, write, second)
                if existing is not None or rival is not None:
                    pointer.value = b""
        except StoreFullError:  # A full store can still say what it has.
            if (entry := self.read(self.name)) is None or entry.value == value:
                raise
            return entry.value, None
        if existing is None and self.keyspace.outages.open:
            self.keyspace.outages.recovered()
        return existing, rival

    def _meet(self, existing: bytes) -> Verdict | None:
        """What another request's value under our name means. If it is safe to run, take the name over."""
        self.found_name = self.name
        found = self.found = unpack(existing)
        if found is None:
            return self._meet_pointer(existing)
        if found.fingerprint != self.record.fingerprint:
            return "reused"
        if found.state == "done":
            return "done" if self.matches(found.proofs) else "unproven"
        entry = self.read(self.name)  # Only the store's clock says whether the lease holds.
        if entry is None or entry.value != existing:
            return None
        if found.is_leased(entry.time_left):
            return "in_progress"
        if not self.matches(found.proofs):
            return "unproven"
        return "unknown" if self.takes_nothing else self._take_over(found, entry)

    def _take_over(self, found: Record, entry: Entry) -> Verdict | None:
        terms = self.terms
        is_safe = terms.rerun or (terms.resumable and found.is_resumable)
        may_run = found.state == "released" or (is_safe and found.state == "running")
        if not (may_run or terms.recover) or (history := pages.history(found, self._adopt_page)) is None:
            return "unknown"
        successor = self.successor_of(found)
        # A recovery stays "unknown", so that dying in the middle of one never qualifies for a rerun.
        successor.state = "running" if may_run else "unknown"
        self.taken = entry
        if not self._write(self._stamp(successor), self.terms.life, over=entry.value[:TOKEN_BYTES]):
            self.taken = None
            return None
        self.record = successor
        self.taken_state = found.state
        self.history = history
        return "run" if may_run else "recover"

    def successor_of(self, found: Record) -> Record:
        """The record with which this attempt takes over from an earlier one."""
        return replace(
            found,
            attempt=found.attempt + 1,
            proofs=self.record.proofs,
            pointer=self.record.pointer,
            owner=self.record.owner,
            lapses_at=self.record.lapses_at,
            resumable=self.terms.resumable,
            ttl=self.terms.ttl,
            obstacle=None,
        )

    def _adopt_page(self, name: str) -> bytes | None:
        """A page of an earlier attempt, which must now live as long as this attempt's record."""
        if (entry := self.read(name)) is None:
            return None
        terms = self.terms
        if entry.time_left < terms.life + terms.margin / 2:
            self.call("replace", self.store.replace, name, entry.value[:TOKEN_BYTES], entry.value, terms.page_life)
        self._pages[name] = entry.value
        return data_of(entry.value)

    def _withdraw(self) -> None:
        """Give back a name that was won, before anything has run. It may be acquired again."""
        if self.token:
            try:
                self._undo()
            except BaseException:
                self._take_back_later()
                raise
            self.work.commit()
            self.token = b""
            self.taken_state = ""
            self.taken = self.history = None

    def _take_back_later(self) -> None:
        self.work.abort()
        pauses = iter(_STRAY_PAUSES)
        current_keeper().tidying.add(Chore(lambda: None if self._undo() else next(pauses, None), self._deadline()))

    def _deadline(self) -> float:
        """Once the key would have expired, no write is of use any more."""
        return time.monotonic() + self.terms.life

    def _undo(self) -> bool:
        """Leave the name as it was found. True if our record was there."""
        if self.taken is not None:
            # With the earlier owner's token back in its place, that owner can still finish if it was only stalled.
            value, time_left = self.taken
            earlier = unpack(value)
            if earlier and self.history is not None and earlier.notes != self.record.notes:
                value = pack(value[:TOKEN_BYTES], replace(earlier, notes=self.record.notes))
            return self._fenced(self.token, "replace", value, max(time_left, 0.001))
        was_there = self._fenced(self.token, "delete")
        # If the record is another request's by now, that request may count on the pointers.
        for pointer in self.pointers if was_there else ():
            self.remove(pointer)
        return was_there

    def remove(self, pointer: Pointer) -> None:
        if (target := unpack_pointer(pointer.value)) and not target.is_shared:
            self.call("delete", self._store_of(pointer).delete, pointer.name, pointer.value[:TOKEN_BYTES])

    # Pointers

    def _meet_pointer(self, existing: bytes) -> Verdict | None:
        """Our name points to another run's record, as after a sign-up that logged us in."""
        if (target := unpack_pointer(existing)) is None:
            return "unreadable"
        if verdict := self._follow(target, Pointer(self.keyspace.store, self.name)):
            return verdict
        self.call("delete", self.keyspace.store.delete, self.name, existing[:TOKEN_BYTES])
        return None

    def _follow(self, target: Target, pointer: Pointer) -> Verdict | None:
        """What the record behind another's pointer means for our request. ``None`` if it has gone."""
        if target.is_foreign and not pointer.is_foreign:
            return "in_progress"  # The next try may reach a worker that has both settings.
        entry = self.read(target.name, self.store if target.is_foreign else pointer.store)
        if entry is None or unpack_pointer(entry.value):
            return None
        if (record := unpack(entry.value)) is None:
            return "elsewhere"
        self.found = record
        self.found_name = target.name
        if record.fingerprint != self.record.fingerprint:
            return "reused"
        if record.is_leased(entry.time_left):
            return "in_progress"
        proofs = (record.later_proofs or {}).get(self.name, ())
        return "done" if record.state == "done" and self.matches(proofs) else "elsewhere"

    def _point(self, pointer: Pointer, existing: bytes | None, *, insists: bool = False) -> Verdict | None:
        """Make the pointer lead to our record, or say why this request must not run. ``existing`` saves a call."""
        # A pointer that is new after the view can't join the view's transaction any more.
        store = pointer.store if insists and not pointer.value else self._store_of(pointer)
        own = Target(self.name, pointer.verifier, is_foreign=pointer.is_foreign)
        ttl = self.terms.pointer_life
        # A new claim's pointer is likely to be free, so its first try is an insert. Any other try reads first, since a
        # full store refuses an insert without saying what is there.
        reads_first = bool(pointer.only_looks or self.taken or insists)
        for _ in range(_MAX_RACES):
            if reads_first and not existing and (entry := self.read(pointer.name, store)):
                existing = entry.value
            successor = self._in_place_of(existing, own, pointer, insists) if existing else own
            if isinstance(successor, str):
                return successor
            if pointer.only_looks:
                return None
            value = pointer_format(*successor[1:]) % (os.urandom(TOKEN_BYTES), self.name.encode())
            if existing:
                is_written = self.call("replace", store.replace, pointer.name, existing[:TOKEN_BYTES], value, ttl)
            else:
                is_written = self.call("insert", store.insert, pointer.name, value, ttl) in (None, value)
            if is_written:
                pointer.value = value
                return None
            existing = None
            reads_first = True
        raise KeyBusyError

    def _in_place_of(self, existing: bytes, own: Target, pointer: Pointer, insists: bool) -> Target | Verdict:
        """What to write over the value that is in a pointer's way, or the reason to leave it."""
        if (other := unpack_pointer(existing)) is None:
            return own if is_older_copy(existing, self.record) else "elsewhere"
        if (other.name, other.is_foreign) == (own.name, own.is_foreign):
            # An earlier attempt left it. Rewrite it all the same: another request may have seen our record missing,
            # and our new token makes its takeover of the pointer fail.
            return own._replace(verifier=other.verifier and own.verifier, is_shared=other.is_shared)
        if insists or other.lets_pass(own.verifier):
            return own._replace(is_shared=True)
        verdict = self._follow(other, pointer)
        # A request's pointer to a record of another request is left over from a reused key.
        if verdict and not (verdict == "reused" and pointer.is_of_request):
            return verdict
        return "elsewhere" if other.is_shared else own

    def _store_of(self, pointer: Pointer) -> Store:
        """Beside the record, a pointer is part of the record's transaction, if there is one."""
        return self.store if pointer.store is self.keyspace.store else pointer.store

    def insist_on(self, pointer: Pointer) -> None:
        """The run has changed its caller, so its retry may look like anybody's. This pointer then stops them all."""
        if pointer.value and not pointer.verifier:
            return
        pointer.verifier = ""
        pointer.only_looks = False
        if pointer not in self.pointers:
            self.pointers.append(pointer)

        def write() -> None:
            self._point(pointer, pointer.value, insists=True)

        try:
            write()
        except StoreError:
            current_keeper().endings.add(Chore(write, self._deadline()))

    # Running

    def renew(self) -> None:
        now = time.monotonic()
        self.renew_at = now + self.terms.lease / 3
        try:
            with self._saving:
                value = self._stamp(self.record)
                if not self.has_ended and not self._write(value, self.terms.life) and not self.has_ended:
                    self.lose()
                    # A store that has forgotten the claim must not let a duplicate run.
                    self._write_back(value, self.terms.life)
            if now > self._prolonged_at + self.terms.margin / 4:
                self.rewrite_pages(self.terms.page_life)
                self._prolong_pointers()
                self._prolonged_at = now
        except StoreError:
            self.renew_at = time.monotonic() + min(self.terms.lease / 10, 1.0)

    def rewrite_pages(self, ttl: float) -> None:
        for name, value in list(self._pages.items()):
            self.call("replace", self.store.replace, name, value[:TOKEN_BYTES], value, ttl)

    def _prolong_pointers(self) -> None:
        for pointer in self.pointers:
            if value := pointer.value:
                store = self._store_of(pointer)
                self.call("replace", store.replace, pointer.name, value[:TOKEN_BYTES], value, self.terms.pointer_life)

    def save(self) -> None:
        """Have the record in the store, as it is now. Raises ``ClaimLostError`` or ``StoreError``."""
        with self._saving:
            if self.is_lost or self.has_ended or not self._write(self._stamp(self._paged()), self.terms.life):
                raise self.lose()

    @contextmanager
    def saving_elsewhere(self, step: Step) -> Iterator[tuple[str, bytes, bytes, float]]:
        """The write of a checkpoint that the block commits along with the step's own writes.

        It goes under a new owner. If the commit's reply is lost, our later writes then land only where it did not.
        """
        with self._saving:
            record = pages.with_step(self.record, step)
            owner = _new_owner()
            value = owner + self._stamp(record)[len(owner) :]
            yield self.name, self.token, value, self.terms.life
            self._owner = owner
            self.token = value[:TOKEN_BYTES]
            self.record = record

    def _paged(self) -> Record:
        with suppress(StoreFullError):  # A full store takes no new name, but may still let the record grow.
            self.record = pages.spill(self.record, self._put_page)
        return self.record

    def _put_page(self, data: bytes) -> str:
        value = side_value(data)
        name = self._put_side_value(value, self.terms.page_life)
        self._pages[name] = value
        return name

    @property
    def has_confirmed_its_end(self) -> bool:
        return self.outcome not in (None, "lost")

    def lose(self) -> ClaimLostError:
        if not self.has_ended:
            self._report("lost")
            self.is_lost = True
        return ClaimLostError()

    def _report(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if not (self.is_lost and outcome == "lost"):
            self.listener.settled(outcome)

    # Ending

    def complete(self, answer: Answer) -> None:
        """End with an answer for retries, and start the ``ttl`` again."""
        self.stop()
        record = replace(
            self.record,
            state="done",
            status=answer.status,
            lapses_at=math.inf,
            response=answer.response,
            failure=None,
            correctable=answer.correctable,
        )
        if record.steps:
            record.steps = tuple(replace(step, result=None) for step in record.steps)
        if answer.response and self.keyspace.cipher:
            record.response = self.keyspace.seal(answer.response, self.name, record.fingerprint)
            record.encrypted = True
        if answer.cookies:
            with suppress(StoreError):
                record.cookies = self._put_side_value(side_value(answer.cookies), COOKIE_SECONDS)
        value = self._stamp(record)
        # The way to a corrected form's record leads through this one, which must therefore outlive it.
        ttl = self.terms.ttl * (2 if answer.correctable else 1)
        outcome: Outcome = "kept" if answer.is_missing else "stored"

        def write() -> Outcome:
            try:
                return outcome if self._put(record, value, ttl) else "lost"
            except ValueTooLargeError:
                return "kept" if self._put(record, self._stamp(replace(record, response=None)), ttl) else "lost"

        def confirm(has_landed: bool) -> None:
            if has_landed:
                self.listener.settled(outcome)
            else:
                self._write_later(write, len(value))
                self.listener.store_failed("replace", StoreError("The store did not confirm the response."))

        is_quick = time.monotonic() < self._won_at + _QUICK_SECONDS
        if is_quick and self.store.defers and self.terms.defers and not self.is_lost:
            try:
                if self.call("replace", self.store.replace_soon, self.name, self.token, value, ttl, confirm):
                    return keepers[os.getpid()].unread.add(self.store.collect)
            except StoreError:
                pass  # It has been reported, and the ordinary write tries again.
            except BaseException:  # Such as a gevent timeout. The response may not have reached the store.
                self._write_later(write, len(value))
                raise
        self._end(write, len(value))

    def leave_open(self) -> None:
        """End without an answer. The record's state says whether a retry may take over."""
        self.stop()
        terms = self.terms

        def write() -> Outcome:
            record = replace(self._paged(), lapses_at=math.inf)
            return "kept" if self._put(record, self._stamp(record), max(terms.ttl, terms.open_ttl)) else "lost"

        self._end(write, sum(len(step.result or b"") for step in self.record.steps))

    def give_back(self) -> None:
        self.stop()

        def write() -> Outcome:
            if self._undo():
                self.after_last_write(self.record if self.taken else None)
                return "kept" if self.taken else "released"
            return "released" if self.read(self.name) is None else "lost"

        self._end(write, 0)

    def stop(self) -> None:
        """Write no more, and let the lease run out."""
        self.has_ended = True
        keepers[os.getpid()].leases.discard(self)

    def _put(self, record: Record, value: bytes, ttl: float) -> bool:
        # Where the write is refused, either there is a successor, or the store has lost the claim and can relearn it.
        if is_written := self._write(value, ttl) or self._write_back(value, ttl):
            self.after_last_write(record)
        return is_written

    def _write_back(self, value: bytes, ttl: float) -> bool:
        """Teach the record and its pages to a store that has lost them. False if the name is another's."""
        if self.call("insert", self.store.insert, self.name, value, ttl) not in (None, value):
            return False
        for name, page in list(self._pages.items()):
            self.call("insert", self.store.insert, name, page, self.terms.page_life)
        return True

    def after_last_write(self, record: Record | None) -> None:
        """For a subclass. The store now has this record, or none. If this raises, the write is repeated."""

    def _end(self, write: Callable[[], Outcome], size: int) -> None:
        try:
            outcome = write()
        except BaseException as error:
            self._write_later(write, size)
            if isinstance(error, StoreError):
                return
            raise
        try:
            self.call("replace", self.work.commit)
        except BaseException:
            self._report("lost")
            raise
        self._report(outcome)

    def _write_later(self, write: Callable[[], Outcome], size: int) -> None:
        give_up = partial(self._report, "lost")
        if not current_keeper().endings.add(Chore(lambda: self._report(write()), self._deadline(), size, give_up)):
            give_up()

    # The store

    def response(self) -> bytes | None:
        """The response in the record that was found."""
        found = self.found
        assert found is not None
        return self.keyspace.unseal(found.response, found.encrypted, self.found_name, found.fingerprint)

    def read(self, name: str, store: Store | None = None) -> Entry | None:
        entry: Entry | None = self.call("read", (store or self.store).read, name)
        return entry

    def read_side_value(self, name: str) -> bytes | None:
        entry = self.read(name)
        return entry and data_of(entry.value)

    def _put_side_value(self, value: bytes, ttl: float) -> str:
        name = self.keyspace.side_name(os.urandom(16))
        self.call("insert", self.store.insert, name, value, ttl)
        return name

    def _stamp(self, record: Record) -> bytes:
        return self._owner + next(self._numbers).to_bytes(4, "big") + FORMAT + encode(record)

    def _write(self, value: bytes, ttl: float, over: bytes = b"") -> bool:
        """False if the name is neither ours nor held under the token ``over``."""
        token = value[:TOKEN_BYTES]
        if is_written := self._fenced(over or self.token, "replace", value, ttl, landed=token):
            self.token = token
        return is_written

    def _fenced(self, token: bytes, operation: str, *args: object, landed: bytes = b"") -> bool:
        # One of our writes may have landed though its reply was lost, or the client library may have sent it twice.
        for _ in range(_MAX_RACES):
            if token and self.call(operation, getattr(self.store, operation), self.name, token, *args):
                return True
            entry = self.read(self.name)
            if entry is None or not entry.value.startswith(self._owner):
                return False
            token = entry.value[:TOKEN_BYTES]
            if landed and token >= landed:
                return True
        raise StoreError("The store neither takes the write nor has another owner's.")

    def call(self, operation: str, method: Callable[..., Any], *args: object) -> Any:
        """Call a store. Whatever it raises is reported, and becomes a ``StoreError``."""
        try:
            return method(*args)
        except (KeyBusyError, ValueTooLargeError):
            raise
        except Exception as error:
            self.keyspace.outages.failed(str(self.listener), operation, error)
            self.listener.store_failed(operation, error)
            kind = StoreFullError if isinstance(error, StoreFullError) else StoreError
            raise kind(f"The store's {operation} failed.") from error
