"""The ``once`` decorator: it finds a call its app and its plan, and hands on what the call raises."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from flask import Flask, current_app, has_app_context, has_request_context

from ..core.errors import OwnError
from ..core.flows import Flow
from ..core.steps.call import step_around
from ..current import current_request, current_run, is_halt_handled
from ..errors import ConfigurationError, WorkflowHalt
from ..runtime.plans import UNSET_STORE, Plan
from ..runtime.reporter import Reporter
from ..runtime.runtime import Runtime
from ..stores.watching import watch_writes
from ..web.declaring.startup import WebRuntime
from ..web.request.addresses import is_local
from .calls import METHOD, Call
from .function import Function


class Once(Function):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        key: Callable[..., object] | None,
        options: Mapping[str, Any],
        find_runtime: Callable[[], WebRuntime],
    ) -> None:
        super().__init__(function, name, key, options)
        self._find_runtime = find_runtime

    def plan_in(self, runtime: Runtime) -> Plan:
        return runtime.plan_for(self, self.name, self.options)

    def prepare(self) -> tuple[WebRuntime, Plan]:
        runtime = self._find_runtime()
        plan = self.plan_in(runtime)
        if plan.local_only and not ((request := current_request()) and is_local(request)):
            raise ConfigurationError(UNSET_STORE)
        return runtime, plan

    def flow(self, call: partial[Any]) -> Flow:
        outer = current_run()
        try:
            return (yield from self.start(call))
        except WorkflowHalt as halt:
            if outer is not None:
                outer.bar_steps(halt)
            if is_halt_handled():
                raise
            raise halt.as_error() from halt.__cause__
        except OwnError as error:
            if outer is not None and not step_around(outer):  # A step may deal with a refusal in its own way.
                outer.bar_steps(error)
            raise

    def start(self, call: partial[Any]) -> Flow:
        runtime, plan = self.prepare()
        make_call = partial(Call, outer=current_run(), is_in_request=has_request_context())
        return self.flow_in(runtime.app, plan, make_call, call)

    def flow_in(self, app: Flask, plan: Plan, make_call: Callable[..., Call], call: partial[Any]) -> Flow:
        is_current = has_app_context() and current_app.extensions is app.extensions
        with nullcontext() if is_current else app.app_context(), closing(watch_writes()) as writes:
            reporter = Reporter(app, self.name, METHOD, plan.is_enforced)
            return (yield from make_call(self, call, plan, writes, reporter).flow())
