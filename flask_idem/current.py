"""What a running view or function may ask about its own claim."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, Protocol
from uuid import uuid4

import flask

from .core.claim import ClaimLostError
from .core.run import Run
from .core.steps.call import is_patched, key_for, step_of
from .errors import ConfigurationError, IdempotencyError
from .stores.base import StoreError
from .stores.database_writes import DatabaseWrites

#: A request holds its gate and its run under these names. Flask's ``g`` may outlive a request, and a copied context
#: does not share it. Each request that is really served has ``RUN``, if only as ``None``.
GATE = "_idem_gate"
RUN = "_idem_run"
#: A request has this from its first hook until it has a response.
HANDLES_HALTS = "_idem_handles_halts"

get_request: Callable[[], flask.Request] = flask.request._get_current_object  # type: ignore[attr-defined]

#: The run of the innermost view, stream or function, and the request in which it was called.
running: ContextVar[tuple[Run | None, flask.Request | None] | None] = ContextVar("flask_idem.call", default=None)


class RequestGate(Protocol):
    """What this module may ask of a covered request's gate."""

    @property
    def is_replay(self) -> bool: ...

    @property
    def is_before_claim(self) -> bool: ...


def attach_gate(request: flask.Request, gate: RequestGate | None) -> None:
    vars(request)[GATE] = gate


class Recovery(enum.Enum):
    RUN_AGAIN = "RUN_AGAIN"


#: What a ``recover`` function returns when it has found that the first attempt did nothing.
RUN_AGAIN = Recovery.RUN_AGAIN


class CurrentClaim:
    """The claim that this request, or this call of an :meth:`~flask_idem.Idempotency.once` function, holds.

    It is falsy where there is none. In a request without a claim its methods do nothing. Outside a request or such a
    call, as in a bare thread, they raise :exc:`RuntimeError`: ``flask.copy_current_request_context`` carries the claim.
    """

    def __bool__(self) -> bool:
        return current_run() is not None

    @property
    def key(self) -> str | None:
        """The caller's key, or ``None`` without a claim."""
        run = current_run()
        return run.claim.record.key if run else None

    @property
    def attempt(self) -> int:
        """1, and one more for each later attempt under the same key."""
        run = current_run()
        return run.claim.record.attempt if run else 1

    @property
    def notes(self) -> dict[str, Any]:
        """What :meth:`note` has saved, in this attempt and in earlier ones."""
        run = current_run()
        return deepcopy(run.claim.record.notes or {}) if run else {}

    def keep(self) -> None:
        """Say that something is about to happen that must not happen twice, whatever comes next, even a kill::

            current_claim.keep()
            provider.charge(amount)

        With ``transaction=True`` it is written when the run ends, so there a kill still leaves nothing.

        :raises IdempotencyError: The store is down, or the claim has been lost. Don't go on.
        """
        _require_context("keep")
        if run := run_to_protect("current_claim.keep()"):
            if step := step_of(run):
                step.is_released = False
            with _as_refusals():
                run.keep()

    def release(self) -> None:
        """Say that nothing has happened, so that the key is given back however the run ends::

            except ProviderRefusedConnection:
                current_claim.release()
                raise

        It takes back an earlier :meth:`keep`, but not a committed write or a finished step. Inside a step, it speaks of
        that step alone.
        """
        _require_context("release")
        if run := current_run():
            (step_of(run) or run).release()

    def note(self, **facts: Any) -> None:
        """Save small facts with the claim at once, for a later attempt, ``recover`` or an operator::

            current_claim.note(payment=intent.id)

        With ``transaction=True`` they are written when the run, or the step, ends.

        :param facts: Values that JSON can hold, up to 8 KiB in all.
        :raises TypeError: JSON can't hold a value.
        :raises ValueError: The notes are too large.
        :raises IdempotencyError: The store is down, or the claim has been lost.
        """
        _require_context("note")
        if run := current_run():
            with _as_refusals():
                run.note(facts)

    def derive_key(self, name: str | None = None) -> str:
        """A UUID for another service: the same on every attempt, and another for each key and caller::

            provider.charge(amount, idempotency_key=current_claim.derive_key())

        In a step it is that call's own, so each call in a loop gets another. In a request without a claim it is random.

        :param name: Tells several calls to a service apart, where they are not steps of their own.
        :raises StepError: An earlier call of the same step has used this name, or this call of the step or the view
            has asked for a key without a name before.
        """
        _require_context("derive_key")
        run = run_to_protect("current_claim.derive_key()")
        return key_for(run, name) if run else str(uuid4())

    def patched(self, name: str, *, adds: str | None = None) -> bool:
        """Whether this run takes the new way of a change to its steps::

            if current_claim.patched("fraud-check"):
                check_for_fraud(order)

        It is ``False`` only for a run that began a step beyond this place before the change was deployed. The first
        answer for a name holds throughout the run. Delete the ``if`` once the older runs are over.

        :param adds: The name of the step that the change adds, where an earlier deploy has added it without a patch.
            The runs that took that step here then get ``True`` too.
        :raises StepError: It was called inside a step, whose code may change freely.
        """
        if not isinstance(name, str):
            raise TypeError(f"patched() takes the name of a change, as text, not {name!r}.")
        run = current_run()
        return run is None or is_patched(run, name, adds)


current_claim = CurrentClaim()


def is_replay() -> bool:
    """Whether this response repeats an earlier answer, without the view having run. For ``after_request`` hooks.

    For example: ``if not is_replay(): count_order()``.
    """
    return bool((gate := _request_gate()) and gate.is_replay)


def current_run() -> Run | None:
    request = current_request()
    call = running.get()
    # A request that is only made up, as for url_for() in a task, does not hide the run around it.
    if call is not None and (request is None or request is call[1] or RUN not in vars(request)):
        return call[0]
    return None if request is None else vars(request).get(RUN)


def writes_of_request() -> DatabaseWrites | None:
    """For a thread under ``copy_current_request_context``."""
    request = current_request()
    run: Run | None = None if request is None else vars(request).get(RUN)
    return run.claim.writes if run else None


def _request_gate() -> RequestGate | None:
    return vars(get_request()).get(GATE) if flask.has_request_context() else None


def run_to_protect(what: str) -> Run | None:
    """For what is called because of an effect, which a hook or a decorator before the gate would have on every try."""
    if (run := current_run()) is None and (gate := _request_gate()) and gate.is_before_claim:
        raise ConfigurationError(
            f"{what} was called by a hook or a decorator that runs before the key is claimed, where it protects"
            " nothing. Call it from the view, or write @idempotent above that decorator."
        )
    return run


def is_halt_handled() -> bool:
    """Whether a run or a request around the caller would turn a halt into a refusal."""
    return running.get() is not None or (flask.has_request_context() and HANDLES_HALTS in vars(get_request()))


def is_stray() -> bool:
    """No view, function or served request is known to have started this thread."""
    return running.get() is None and not (flask.has_request_context() and RUN in vars(get_request()))


def current_request() -> flask.Request | None:
    return get_request() if flask.has_request_context() else None


def _require_context(method: str) -> None:
    if running.get() is None and not flask.has_request_context():
        raise RuntimeError(
            f"current_claim.{method}() was called outside a request or an @idem.once function, where it could protect"
            " nothing. To use it in a thread, wrap the thread's function in flask.copy_current_request_context."
        )


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise IdempotencyError("store_unavailable") from error
    except ClaimLostError as error:
        raise IdempotencyError("in_progress", "This attempt no longer holds its key, and was stopped.") from error
