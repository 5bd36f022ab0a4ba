"""One call of a function that runs once: run it, give the first result, or refuse."""

from __future__ import annotations

import asyncio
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

from ..admission import Reporter, refuse, refuse_for, win
from ..core.claim import WINS, Answer, Claim
from ..core.endings import Ending, Terms
from ..core.errors import ResultError
from ..core.flows import Flow, then_commit
from ..core.keeper import current_keeper
from ..core.keyspace import Keyspace
from ..core.opaque import Opaque
from ..core.outages import summarise
from ..core.record import Record
from ..core.run import Run
from ..core.steps.arguments import Arguments, Identity
from ..core.steps.results import UNFIT, Codec
from ..current import RUN_AGAIN, current_request, current_run, refusal_in, running
from ..errors import ConfigurationError, IdempotencyError
from ..layers import around_innermost
from ..options import SHARED_OPTIONS, parse_options
from ..plans import UNSET_STORE, Naming, Plan
from ..stores.base import StoreError, Work
from ..stores.work import watch_work
from ..web.request.addresses import is_local
from ..web.runtime import Runtime

#: In the place of a request's method.
METHOD = "CALL"

_PAUSE = 0.01
# Of Celery, Dramatiq and Huey, whose workers find a task in a registry of their own.
_TASK_METHODS = ("apply_async", "send_with_options", "call_local")
# In the place of a result: the function is to run, or its key is busy and worth another try.
RUNS = object()
_BUSY = object()

_declared: WeakSet[Once] = WeakSet()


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
        self.function = around_innermost(function, self._watch)
        self.codec = Codec(function, f"the function {name!r}")
        self.arguments = Arguments(function, name, key)
        self.is_async = inspect.iscoroutinefunction(function)
        self.options = parse_options(options)
        self._find_runtime = find_runtime
        self.arguments.check_order("key", key)
        for option, given in options.items():
            if option in ("fingerprint", "recover"):
                self.arguments.check_order(option, given)
            elif option not in SHARED_OPTIONS:
                raise ConfigurationError(f"{option} is an option for views, and means nothing to @idem.once.")
        if not {"store", "prefix", "namespace"}.issuperset(self.options.get("previous") or ()):
            raise ConfigurationError("For @idem.once, previous= takes store, prefix and namespace.")
        _declared.add(self)

    def serves(self, runtime: Runtime) -> bool:
        """Ask inside the context of its app. The runtime then also knows this function's previous store."""
        try:
            if self._find_runtime() is not runtime:
                return False
        except ConfigurationError:
            return False
        if self.options.get("previous"):
            self.plan_in(runtime)
        return True

    def plan_in(self, runtime: Runtime) -> Plan:
        return runtime.plan_for(self, self.name, self.options)

    def prepare(self) -> tuple[Runtime, Plan]:
        runtime = self._find_runtime()
        plan = self.plan_in(runtime)
        if plan.local_only and not ((request := current_request()) and is_local(request)):
            raise ConfigurationError(UNSET_STORE)
        return runtime, plan

    def flow(self, call: partial[Any]) -> Flow:
        runtime, plan = self.prepare()
        return self.flow_in(runtime.app, plan, Call, call)

    def flow_in(self, app: Flask, plan: Plan, make_call: Callable[..., Call], call: partial[Any]) -> Flow:
        is_current = has_app_context() and current_app.extensions is app.extensions
        with nullcontext() if is_current else app.app_context(), closing(watch_work()) as work:
            reporter = Reporter(app, self.name, METHOD, plan.is_enforced)
            return (yield from make_call(self, call, plan, work, reporter).flow())

    def _watch(self, call: partial[Any]) -> Flow:
        """Stands inside the function's own decorators, which may call it more than once."""
        if (run := current_run()) and run.claim.record.path == self.name:
            run.begin_call()
        return (yield call)


class Call(Opaque):
    """One call and its key. For an ``async def`` function, what its flow yields runs on other threads."""

    once: Once
    call: partial[Any]
    plan: Plan
    work: Work
    reporter: Reporter
    #: Set once the key is won.
    run: Run | None = None
    _identity: Identity = Identity(b"", "", b"")
    #: The key is won, and none of the app's code has run under it yet.
    _is_untouched: bool = False

    def flow(self) -> Flow:
        policy = self.plan.policy
        try:
            if policy.mode == "observe":
                yield self._observe
            elif policy.mode == "enforce" and (result := (yield from self._win())) is not RUNS:
                return result
            flow = self._run()
            if self.once.options.get("transaction"):  # Its writes count without a commit, as a step's do.
                flow = then_commit(flow, self.plan.naming.keyspace.store)
            result = yield from flow
            return result if self.run is None else (yield partial(self.finish, self.run, result))
        except BaseException as error:
            if self.run is not None:
                yield partial(self._fail, self.run, error)
                if refusal := refusal_in(error):
                    raise refusal from error
            raise
        finally:
            if self.run is not None:  # Also where its event loop has gone, and nothing could end it.
                self.run.abandon()
            # The keeper would repeat a failed write, but a queue's worker may leave as soon as its task returns.
            is_protected = self.plan.is_enforced and (self.run is not None or not policy.fail_open)
            if self.reporter.store_has_failed and is_protected and not has_request_context():
                yield current_keeper().flush
            self.reporter.detached = True

    def _win(self) -> Flow:
        """It waits here, and not on a thread: waiting duplicates would take all those that the first call needs."""
        wait = self.plan.policy.wait or 0
        deadline = time.monotonic() + wait
        # The pauses are counted as well as the clock, which a test may have frozen.
        pauses = math.ceil(wait / _PAUSE)
        while (result := (yield partial(self.decide, pauses > 0 and time.monotonic() < deadline))) is _BUSY:
            pauses -= 1
            yield partial(asyncio.sleep if self.once.is_async else time.sleep, _PAUSE)
        return result

    def _observe(self) -> None:
        """Report what would have happened. The function runs in any case."""
        try:
            self.decide(False)
        except Exception as error:
            if not isinstance(error, IdempotencyError):
                self.reporter.warn(f"would have failed: {summarise(error)}")

    def decide(self, may_wait: bool) -> Any:
        """The first call's result, ``RUNS`` or ``_BUSY``. A refusal is raised."""
        once = self.once
        reporter = self.reporter
        if reporter.id is None:
            self._begin()
        if (outcome := win(self.plan, self.make_claim, 0, reporter)) is None:
            return RUNS
        verdict, claim = outcome
        if verdict == "done":
            try:
                result = once.codec.decode(claim.response() or b"")
            except UNFIT:
                detail = f"{once.name!r} has run under this key, but its result was not kept, or can't be read."
                raise refuse(reporter, "response_unavailable", detail) from None
            reporter.duplicate("replayed")
            return result
        if verdict == "in_progress" and may_wait:
            return _BUSY
        if verdict not in WINS:
            reused = f"{once.name!r} was called with other arguments under this key."
            raise refuse_for(verdict, claim, reporter, reused if verdict == "reused" else None)
        self.run = Run(claim, is_recovering=verdict == "recover")
        reporter.claimed(claim.record.attempt)
        self._is_untouched = True
        return RUNS

    def identify(self) -> Identity:
        return self.once.arguments.identify(self.call, self.plan.policy.fingerprint)

    def _begin(self) -> None:
        try:
            self.once.codec.classes  # noqa: B018
            self._identity = self.identify()
        except Exception:
            self.reporter.rejected("key_invalid")
            raise
        self.reporter.key = self._identity.shown
        if self.plan.policy.transaction:
            self.work.join(self.plan.naming.keyspace.store, self.plan.on_obstacle)

    def name_in(self, naming: Naming) -> str:
        return naming.keyspace.name("once", naming.namespace, self.once.name, self._identity.key)

    def make_claim(self, naming: Naming) -> Claim:
        _, shown, fingerprint = self._identity
        # A function has no caller, so its one proof is empty, and any call matches it.
        record = Record(shown, METHOD, self.once.name, fingerprint, ({},), time.time())
        return self.claim_of(naming.keyspace, self.name_in(naming), record, self.plan.terms)

    def claim_of(self, keyspace: Keyspace, name: str, record: Record, terms: Terms) -> Claim:
        store = self.work.store_for(keyspace.store)
        return Claim(keyspace, store, name, record, bool, [], terms, self.reporter, self.work)

    def _run(self) -> Flow:
        run = self.run
        self._is_untouched = False
        token = running.set((run if self.plan.is_enforced else None, current_request()))
        try:
            result = (yield from self._recover(run)) if run is not None and run.is_recovering else RUNS
            return (yield self.call) if result is RUNS else result
        finally:
            running.reset(token)

    def _recover(self, run: Run) -> Flow:
        once = self.once
        recover = self.plan.policy.recover
        assert recover is not None
        recover = recover if once.is_async else current_app.ensure_sync(recover)
        try:
            result = yield once.arguments.passed_to(partial(partial, recover), self.call)
            if result is None:
                raise IdempotencyError("outcome_unknown")
            if result is RUN_AGAIN:
                run.run_again()
                return RUNS
            if once.arguments.signature.return_annotation in (None, "None"):  # From recover, None means "can't tell".
                result = None
            once.codec.round_trip(result, sys.maxsize)  # A result that does not fit leaves the key unknown.
        except BaseException:
            yield run.give_up_recovery
            yield partial(self.reporter.duplicate, "outcome_unknown")
            raise
        run.is_kept = True
        yield partial(self.reporter.duplicate, "replayed")
        return result

    def finish(self, run: Run, result: object) -> Any:
        is_enforced = self.plan.is_enforced
        if run.halt is not None:  # The function has swallowed it.
            raise run.halt
        if is_enforced and isinstance(result, (CoroutineType, GeneratorType, AsyncGeneratorType)):
            if self.once.codec.has_not_begun(result):
                run.release()
            raise ConfigurationError(
                f"The function {self.once.name!r} returned a {type(result).__name__}, so its work has not been done."
                " Put @idem.once directly above an async def, and not on a generator."
            )
        run.claim.work.leave()
        try:
            data, as_stored = self.once.codec.round_trip(result, sys.maxsize)
        except ResultError:
            if not self.plan.policy.transaction:  # With a transaction, it is all rolled back.
                _complete(run, None)
            if is_enforced:
                raise
            return result
        _complete(run, data if len(data) <= run.claim.terms.max_result_bytes else None)
        return as_stored if is_enforced else result

    def _fail(self, run: Run, error: BaseException) -> None:
        if self._is_untouched:  # Its task was cancelled while the key was being won.
            run.release()
        run.claim.work.leave()
        with suppress(StoreError):
            run.end(Ending.FAILED if isinstance(error, Exception) else Ending.INTERRUPTED, Answer(None, None), error)


def _complete(run: Run, data: bytes | None) -> None:
    try:
        run.end(Ending.DONE, Answer(None, data, is_missing=data is None))
    except StoreError as error:
        raise IdempotencyError("store_unavailable", "The call's changes may not have been saved.") from error


def functions_of(runtime: Runtime) -> list[Once]:
    with runtime.app.app_context():
        return [once for once in list(_declared) if once.serves(runtime)]
