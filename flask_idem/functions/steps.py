"""The ``step`` decorator."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar, overload
from weakref import WeakKeyDictionary

from flask import current_app, has_app_context
from typing_extensions import Unpack

from ..core.flows import Flow, around, then_commit
from ..core.record import Step
from ..core.steps.arguments import Arguments
from ..core.steps.call import refuse_stray, step_of
from ..core.steps.names import other_names, qualified_name
from ..core.steps.results import Codec
from ..core.steps.spec import REPEAT_SECONDS, CallEncoder, Spec, hash_in
from ..core.steps.taking import take_step
from ..current import current_run, is_stray, run_to_protect
from ..errors import ConfigurationError
from ..runtime.decorators import around_innermost

F = TypeVar("F", bound=Callable[..., Any])

_MAX_NAME = 200

# By the function that the app calls, so that an operator's result for a step gets that step's type.
_declared: WeakKeyDictionary[Any, Spec] = WeakKeyDictionary()


class StepOptions(TypedDict, total=False):
    name: str | None
    repeatable: bool | timedelta
    transaction: bool
    retry_for: float | timedelta | None
    if_cut_off: Literal["hold", "skip"]
    fingerprint: Callable[..., object] | bool


@overload
def step(function: F, /, **options: Unpack[StepOptions]) -> F: ...
@overload
def step(**options: Unpack[StepOptions]) -> Callable[[F], F]: ...
def step(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    repeatable: bool | timedelta = False,
    transaction: bool = False,
    retry_for: float | timedelta | None = None,
    if_cut_off: Literal["hold", "skip"] = "hold",
    fingerprint: Callable[..., object] | bool = True,
) -> Any:
    """Make a function, ``async def`` or not, a step: once it has finished, later attempts get its stored result::

        @step(repeatable=True)
        def charge(amount) -> str:
            return provider.charge(amount, idempotency_key=current_claim.derive_key()).id

    By default a step runs at most once. If it is cut off, the key's outcome is unknown. Its result is stored with
    msgspec, and typed by its return annotation. Without a claim, or inside another step, it is simply called, and
    with ``transaction=True`` the session is then committed.

    :param name: What the step is known by, with its place in the order. By default the function's name.
    :param repeatable: It is safe to run again if it was cut off: for 23 hours after it first began, or for this long.
    :param transaction: Its SQL writes commit together with its checkpoint, so exactly once. Needs the SQL store.
    :param retry_for: For this long after it first began, its exception only stops the attempt, and a later attempt
        tries it again. It must be repeatable or a transaction.
    :param if_cut_off: With ``"skip"``, a plain step that raises or is killed gives ``None``, and the run goes on.
    :param fingerprint: A later attempt must call the step with the same arguments. Give a function of them to compare
        only what it returns, or ``False`` to compare nothing.
    :raises StepError: From a call that can't be protected, as beside another step. The step did not start.
    :raises ResultError: From a call whose result can't be stored. The step counts as run.
    """
    repeat_for, retry_seconds = _durations(repeatable, transaction, retry_for)
    if if_cut_off not in ("hold", "skip") or (if_cut_off == "skip" and (repeatable or transaction)):
        raise ConfigurationError("A step's if_cut_off= is 'hold', or 'skip' unless it is repeatable or a transaction.")
    if not (isinstance(fingerprint, bool) or callable(fingerprint)):
        raise ConfigurationError("A step's fingerprint= must be a function or False.")
    if function is None:
        return partial(
            step,
            name=name,
            repeatable=repeatable,
            transaction=transaction,
            retry_for=retry_for,
            if_cut_off=if_cut_off,
            fingerprint=fingerprint,
        )
    known_as = getattr(function, "__name__", None) if name is None else name
    if not callable(function) or not isinstance(known_as, str) or not 0 < len(known_as) <= _MAX_NAME:
        raise ConfigurationError(
            f"step applies to a function, with a name of up to {_MAX_NAME} characters: name='...'."
        )
    arguments = Arguments(function, known_as, strict=False)
    arguments.check_order("fingerprint", fingerprint)
    spec = Spec(
        name=known_as,
        codec=Codec(function, f"the step {known_as!r}"),
        function="" if name else qualified_name(function),
        canonical_json=call_encoder_of(arguments, fingerprint),
        repeat_for=repeat_for,
        retry_for=retry_seconds,
        transaction=transaction,
        skips=if_cut_off == "skip",
        other_names=() if name else other_names(function),
    )

    def take(call: partial[Any]) -> Flow:
        if is_stray():
            refuse_stray(spec)
        run = run_to_protect(f"The step {known_as!r}")
        flow = take_step(run, spec, call)
        is_plain_call = run is None or (step_of(run) and not run.in_transaction)
        # The step counts on its writes being committed or rolled back, also where it has no checkpoint.
        if transaction and is_plain_call and has_app_context() and (runtime := current_app.extensions.get("idem")):
            return then_commit(flow, runtime.keyspace.store)
        return flow

    wrapper = around(around_innermost(function, _watch), take)
    vars(wrapper)["step_name"] = known_as  # For crash().
    _declared[wrapper] = spec
    return wrapper


def _durations(repeatable: object, transaction: object, retry_for: object) -> tuple[float | None, float]:
    """The seconds for which a step may be repeated, if at all, and those for which its exceptions are hidden."""
    if not (isinstance(repeatable, (bool, timedelta)) and isinstance(transaction, bool)):
        raise ConfigurationError(
            "A step's repeatable= and transaction= must be True or False. repeatable= may also be a timedelta."
        )
    repeat_for = REPEAT_SECONDS if repeatable is True else None
    if isinstance(repeatable, timedelta):
        repeat_for = _seconds(repeatable, "repeatable")
    if retry_for is None:
        return repeat_for, 0.0
    retry_seconds = _seconds(retry_for, "retry_for")
    if not (repeatable or transaction):
        raise ConfigurationError("retry_for= runs a step again, so it needs repeatable=True or transaction=True.")
    if repeat_for is not None and retry_seconds >= repeat_for:
        raise ConfigurationError(
            f"retry_for= must be shorter than the {timedelta(seconds=repeat_for)} for which the step is repeatable."
            " If the other service remembers its keys for longer, say so: repeatable=timedelta(days=7)."
        )
    return repeat_for, retry_seconds


def _seconds(duration: object, option: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds > 0:
        raise ConfigurationError(f"A step's {option}= must be a positive duration, not {duration!r}.")
    return seconds


def call_encoder_of(arguments: Arguments, fingerprint: object) -> CallEncoder:
    def canonical_json(call: partial[Any], *, older: bool = False) -> bytes:
        return b"" if fingerprint is False else arguments.canonical_json(call, fingerprint, older=older)

    return canonical_json


def spec_of(root: str, step: Step) -> Spec | None:
    """The declaration behind a checkpoint, if this process has it."""
    specs = [spec for spec in list(_declared.values()) if spec.name == step.name]
    for spec in reversed(specs):
        if any(hash_in(root, name) == step.function for name in [spec.function, *spec.other_names]):
            return spec
    return None


def _watch(call: partial[Any]) -> Flow:
    """Stands inside the step's own decorators, which may call its function more than once."""
    if (run := current_run()) and (inside := step_of(run)):
        inside.begin_call()
    return (yield call)
