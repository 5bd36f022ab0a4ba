"""A workflow: a resumable function whose arguments are stored, so that any process can finish it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from flask import has_request_context

from ..core.flows import Flow, around
from ..core.run import Run
from ..current import current_request, current_run, run_to_protect, running
from ..errors import ConfigurationError
from ..runtime.plans import Plan
from ..web.declaring.startup import WebRuntime
from .attempts import CallersAttempt
from .calls import Call
from .contexts import own_context
from .once import Once
from .parameters import Parameters

MAX_ATTEMPTS = 10


class Workflow(Once):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        key: Callable[..., object] | None,
        options: Mapping[str, Any],
        find_runtime: Callable[[], WebRuntime],
        max_attempts: int,
    ) -> None:
        if type(max_attempts) is not int or max_attempts < 1 or not options.get("resumable", True):
            raise ConfigurationError("A workflow is always resumable, and its max_attempts is a whole number from 1.")
        super().__init__(function, name, key, {**options, "resumable": True}, find_runtime)
        self.max_attempts = max_attempts
        self._has_key = key is not None
        self.parameters = Parameters(function, name, self.arguments.signature)

    def start(self, call: partial[Any]) -> Flow:
        """Under a claim, a workflow with no key of its own belongs to that claim, and has a place among its steps."""
        outer = current_run() if self._has_key else run_to_protect(f"The workflow {self.name!r}")
        belongs_to_caller = not self._has_key and (outer is not None or self._is_under_a_declaration())
        if belongs_to_caller and outer is None:  # The caller has no claim, as under mode="observe".
            return (yield call)
        runtime, plan = self.prepare()
        if belongs_to_caller and not plan.is_enforced:
            return (yield call)
        attempt = partial(
            CallersAttempt, max_attempts=self.max_attempts, parameters=self.parameters, has_place=belongs_to_caller
        )
        make_call = partial(attempt if plan.is_enforced else Call, outer=outer, is_in_request=has_request_context())
        flow = partial(self.flow_in, runtime.app, _outliving(outer, plan), make_call)
        with own_context(runtime.app) as context:
            blocking = partial(context.run, around(self.function, flow), *call.args, **call.keywords)

            async def awaiting() -> Any:
                return await context.run(asyncio.ensure_future, blocking())

            return (yield awaiting if self.is_async else blocking)

    def _is_under_a_declaration(self) -> bool:
        request = current_request()
        route = request and self._find_runtime().coverage.routes.get((request.endpoint or "", request.method))
        return bool(running.get() or (route and route.policy))


def _outliving(outer: Run | None, plan: Plan) -> Plan:
    """The outer run's late retry must still find the result."""
    if outer is None:
        return plan
    ttl = max(plan.terms.ttl, outer.claim.terms.ttl + outer.claim.terms.lease)
    return replace(plan, terms=replace(plan.terms, ttl=ttl))
