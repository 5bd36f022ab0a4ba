"""One call of a function that runs once: run it, give the first result, or refuse."""

from __future__ import annotations

import inspect
import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any
from weakref import WeakSet

from flask import Flask, current_app, has_app_context, has_request_context

from ..core.calls import begin_call
from ..core.claim import Claim
from ..core.endings import Ending
from ..core.flows import Flow, then_commit
from ..core.keeper import current_keeper
from ..core.outages import summarise
from ..core.places import WINS, Answer, FixedProofs, Place, Verdict
from ..core.record import Record
from ..core.results import UNFIT, Codec, ResultError
from ..core.run import Run
from ..current import RUN_AGAIN, current_run, enter_run, get_request, leave_run, refusal_in
from ..errors import ConfigurationError, IdempotencyError
from ..options import OPTIONS, parse_options
from ..plans import UNSET_STORE, Plan, refuse, refuse_for
from ..reporter import Reporter
from ..runtime import Runtime
from ..stores.base import StoreError, Work
from ..stores.work import watch_work
from ..web.request.addresses import is_local
from .arguments import Arguments

#: In the place of a request's method.
METHOD = "CALL"

_ANYONE = FixedProofs(({},))
_PAUSE = 0.01
# Of Celery, Dramatiq and Huey, whose workers find a task in a registry of their own.
_TASK_METHODS = ("apply_async", "send_with_options", "call_local")
# In the place of a result: the function is to run, or its key is busy and worth another try.
_RUNS, _BUSY = object(), object()

_declared: WeakSet[Once] = WeakSet()


class _Reporter(Reporter):
    store_has_failed: bool = False

    def store_failed(self, operation: str, error: Exception) -> None:
        self.store_has_failed = True
        super().store_failed(operation, error)


class _Turn:
    """One call's hold on its key. For an ``async def`` function, these methods run on other threads."""

    #: Set once the key is won.
    run: Run | None = None
    #: The key is won, and none of the app's code has run under it yet.
    is_untouched = False

    def __init__(self, app: Flask, name: str, plan: Plan, codec: Codec, work: Work) -> None:
        self.plan = plan
        self.is_enforced = plan.policy.mode == "enforce"
        self.reporter = _Reporter(app, name, METHOD, self.is_enforced)
        self._name, self._codec, self._work = name, codec, work
        self._claims: list[Claim] = []

    def apply(self, arguments: Arguments, call: partial[Any], may_wait: bool) -> Any:
        """The first call's result, ``_RUNS`` or ``_BUSY``."""
        try:
            self._claims = self._claims or self._prepare(arguments, call)
            result = self._contend(may_wait and self.is_enforced)
        except Exception as error:
            if self.reporter.id is None:
                self.reporter.rejected("key_invalid")
            if self.is_enforced:
                raise
            if not isinstance(error, IdempotencyError):
                self.reporter.warn(f"would have failed: {summarise(error)}")
        return result if self.is_enforced else _RUNS

    def _prepare(self, arguments: Arguments, call: partial[Any]) -> list[Claim]:
        self._codec.classes  # noqa: B018
        key, self.reporter.key, fingerprint = arguments.identify(call, self.plan.policy.fingerprint)
        places = [
            Place(keyspace, keyspace.name("once", namespace, self._name, key), _ANYONE)
            for keyspace, namespace, *_ in self.plan.namings
        ]
        record = Record(self.reporter.key, METHOD, self._name, fingerprint, (), time.time())
        return self.plan.claims(places, record, self.reporter, self._work)

    def _contend(self, may_wait: bool) -> Any:
        plan, reporter = self.plan, self.reporter
        if (decision := plan.contend(self._claims, 0, reporter)) is None:
            return _RUNS
        verdict, claim = decision
        if verdict is Verdict.DONE:
            return self._first_result(claim)
        if verdict is Verdict.IN_PROGRESS and may_wait:
            return _BUSY
        if verdict not in WINS:
            reused = f"{self._name!r} was called with other arguments under this key."
            raise refuse_for(verdict, claim, reporter, reused if verdict is Verdict.REUSED else None)
        self.run = Run(self._claims, verdict, claim, plan.terms, self._work, reporter.settled)
        reporter.claimed(self.run.claim.record.attempt)
        self.is_untouched = True
        return _RUNS

    def _first_result(self, claim: Claim) -> Any:
        try:
            result = self._codec.decode(claim.response() or b"")
        except UNFIT:
            detail = f"{self._name!r} has run under this key, but its result was not kept, or can't be read."
            raise refuse(self.reporter, "response_unavailable", detail) from None
        self.reporter.duplicate("replayed")
        return result

    def fail(self, run: Run, error: BaseException) -> None:
        if self.is_untouched:  # Its task was cancelled while the key was being won.
            run.release()
        run.work.leave()
        with suppress(StoreError):
            run.end(Ending.FAILED if isinstance(error, Exception) else Ending.INTERRUPTED, None, error)

    @property
    def owes_writes(self) -> bool:
        """The keeper would repeat them, but a queue's worker may leave by ``os._exit`` as soon as its task returns."""
        is_protected = self.run is not None or not self.plan.policy.fail_open
        return self.reporter.store_has_failed and self.is_enforced and is_protected and not has_request_context()


class Once:
    """A function and its declaration."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        key: Callable[..., object] | None,
        options: Mapping[str, Any],
        find_runtime: Callable[[], Runtime],
    ) -> None:
        if any(hasattr(function, method) for method in _TASK_METHODS):
            raise ConfigurationError(
                f"The queue would call {name!r} past @idem.once. Put it below the task's decorator."
            )
        self.name = name
        self.codec = Codec(function, f"the function {name!r}")
        self._arguments = Arguments(function, name, key)
        self._is_async = inspect.iscoroutinefunction(function)
        self._options = parse_options(options)
        self._find_runtime = find_runtime
        self._arguments.check_order("key", key)
        for option, given in options.items():
            if option in ("fingerprint", "recover"):
                self._arguments.check_order(option, given)
            elif not OPTIONS[option].for_functions:
                raise ConfigurationError(f"{option} is an option for views, and means nothing to @idem.once.")
        if not {"store", "prefix", "namespace"}.issuperset(self._options.get("previous") or ()):
            raise ConfigurationError("For @idem.once, previous= takes store, prefix and namespace.")
        _declared.add(self)

    def serves(self, runtime: Runtime) -> bool:
        """Ask inside the context of its app. The runtime then also knows this function's previous store."""
        try:
            if self._find_runtime() is not runtime:
                return False
        except ConfigurationError:
            return False
        if self._options.get("previous"):
            self.plan_in(runtime)
        return True

    def plan_in(self, runtime: Runtime) -> Plan:
        return runtime.plan_for(self, self.name, self._options)

    def flow(self, call: partial[Any]) -> Flow:
        runtime = self._find_runtime()
        app, plan = runtime.app, self.plan_in(runtime)
        if (
            plan.local_only
            and plan.policy.mode == "enforce"
            and not (has_request_context() and is_local(get_request()))
        ):
            raise ConfigurationError(UNSET_STORE)
        is_current = has_app_context() and current_app.extensions is app.extensions
        with nullcontext() if is_current else app.app_context(), closing(watch_work()) as work:
            turn = _Turn(app, self.name, plan, self.codec, work)
            try:
                result = _RUNS if plan.policy.mode == "off" else (yield from self._win(turn, call))
                return (yield from self._run(turn, call)) if result is _RUNS else result
            except BaseException as error:
                if turn.run is not None:
                    yield partial(turn.fail, turn.run, error)
                    if refusal := refusal_in(error):
                        raise refusal from error
                raise
            finally:
                if turn.run is not None:  # Also where its event loop has gone, and nothing could end it.
                    turn.run.stop_renewing()
                if turn.owes_writes:
                    yield current_keeper().flush
                turn.reporter.detached = True

    def _win(self, turn: _Turn, call: partial[Any]) -> Flow:
        """It waits here, and not on a thread: waiting duplicates would take all those that the first call needs."""
        wait = turn.plan.policy.wait or 0
        # The pauses are counted as well as the clock, which a test may have frozen.
        deadline, pauses = time.monotonic() + wait, math.ceil(wait / _PAUSE)
        while True:
            result = yield partial(turn.apply, self._arguments, call, pauses > 0 and time.monotonic() < deadline)
            if result is not _BUSY:
                return result
            pauses -= 1
            yield partial(_sleep if self._is_async else time.sleep, _PAUSE)

    def _run(self, turn: _Turn, call: partial[Any]) -> Flow:
        run, flow = turn.run, self._call(turn, call)
        if self._options.get("transaction"):  # Its writes count without a commit, as a step's do. In every mode.
            flow = then_commit(flow, turn.plan.namings[-1].keyspace.store)
        result = yield from flow
        return result if run is None else (yield partial(self._finish, run, turn, result))

    def _call(self, turn: _Turn, call: partial[Any]) -> Flow:
        run, turn.is_untouched = turn.run, False
        token = enter_run(run if turn.is_enforced else None)
        try:
            result = (yield from self._recover(run, turn, call)) if run is not None and run.recovering else _RUNS
            return (yield call) if result is _RUNS else result
        finally:
            leave_run(token)

    def watch(self, call: partial[Any]) -> Flow:
        """Stands inside the function's own decorators, which may call it more than once."""
        if (run := current_run()) is None or run.claim.record.path != self.name:
            return (yield call)
        this = begin_call(run, (*call.args, *call.keywords.values()))
        try:
            return (yield call)
        except BaseException:
            this.failed = True
            raise
        finally:
            run.last_call = this

    def _recover(self, run: Run, turn: _Turn, call: partial[Any]) -> Flow:
        recover = turn.plan.policy.recover
        assert recover is not None
        recover = recover if self._is_async else current_app.ensure_sync(recover)
        try:
            result = yield self._arguments.passed_to(partial(partial, recover), call)
            if result is None:
                raise IdempotencyError("outcome_unknown")
            if result is RUN_AGAIN:
                run.run_again()
                return _RUNS
            if self._arguments.signature.return_annotation in (None, "None"):  # From recover, None means "can't tell".
                result = None
            self.codec.round_trip(result, sys.maxsize)  # One that does not fit leaves the key unknown.
        except BaseException:
            yield run.give_up_recovery
            yield partial(turn.reporter.duplicate, "outcome_unknown")
            raise
        run.kept = True
        yield partial(turn.reporter.duplicate, "replayed")
        return result

    def _finish(self, run: Run, turn: _Turn, result: object) -> Any:
        if run.halt is not None:  # The function has swallowed it.
            raise run.halt
        if turn.is_enforced and isinstance(result, (CoroutineType, GeneratorType, AsyncGeneratorType)):
            if self.codec.has_not_begun(result):
                run.release()
            raise ConfigurationError(
                f"The function {self.name!r} returned a {type(result).__name__}, so its work has not been done."
                " Put @idem.once directly above an async def, and not on a generator."
            )
        run.work.leave()
        try:
            data, as_stored = self.codec.round_trip(result, sys.maxsize)
        except ResultError:
            if not turn.plan.policy.transaction:  # Or else it is all rolled back.
                _complete(run, None)
            if turn.is_enforced:
                raise
            return result
        _complete(run, data if len(data) <= run.terms.max_result_bytes else None)
        return as_stored if turn.is_enforced else result


async def _sleep(seconds: float) -> None:
    import asyncio

    await asyncio.sleep(seconds)


def _complete(run: Run, data: bytes | None) -> None:
    try:
        run.end(Ending.DONE, Answer(None, data, whole=data is not None))
    except StoreError as error:
        raise IdempotencyError("store_unavailable", "The call's changes may not have been saved.") from error


def functions_of(runtime: Runtime) -> list[Once]:
    with runtime.app.app_context():
        return [once for once in list(_declared) if once.serves(runtime)]
