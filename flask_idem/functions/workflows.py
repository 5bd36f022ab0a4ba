"""A workflow: a resumable function whose arguments are stored, so that any process can finish it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import msgspec

from ..core.claim import Claim
from ..core.digests import digest
from ..core.flows import Flow, around
from ..core.keyspace import Keyspace
from ..core.pointers import Pointer
from ..core.run import Run
from ..core.steps.arguments import Identity
from ..core.steps.results import Codec
from ..core.steps.taking import key_for
from ..current import current_request, current_run, run_to_protect, running
from ..errors import ConfigurationError
from ..plans import Naming, Plan
from ..stores.base import StoreError
from ..web.runtime import Runtime
from .keys import Stored
from .once import Call, Once
from .steps import step

#: Each unfinished workflow has a pointer whose name has this after the app's prefix. A resumer lists only those names.
OPEN = "w:"


class Workflow(Once):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        key: Callable[..., object] | None,
        options: Mapping[str, Any],
        find_runtime: Callable[[], Runtime],
        max_attempts: int,
    ) -> None:
        if type(max_attempts) is not int or max_attempts < 1 or not options.get("resumable", True):
            raise ConfigurationError("A workflow is always resumable, and its max_attempts is a whole number from 1.")
        super().__init__(function, name, key, {**options, "resumable": True}, find_runtime)
        self.max_attempts = max_attempts
        self._has_key = key is not None
        self._codecs: dict[str, Codec] = {}
        for parameter in self.arguments.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ConfigurationError(f"The workflow {name!r} can't store {parameter}. Take a list or a dict.")
            self._codecs[parameter.name] = Codec(function, f"the workflow {name!r}", parameter.name)
        self._as_step = step(around(function, self._start_as_step), name=name, repeatable=True, fingerprint=self.spell)

    def spell(self, *args: Any, **kwargs: Any) -> bytes:
        fingerprint = self.options.get("fingerprint")
        return (
            b"" if fingerprint is False else self.arguments.spell(partial(self.function, *args, **kwargs), fingerprint)
        )

    def flow(self, call: partial[Any]) -> Flow:
        """Under a claim, a workflow with no key of its own belongs to that claim, as a repeatable step does."""
        if self._has_key:
            return (yield from self._start(call, None, current_run()))
        if run_to_protect(f"The workflow {self.name!r}"):
            return (yield partial(self._as_step, *call.args, **call.keywords))
        # A covered request may have no claim, as under mode="observe". It gets a random key, or two orders with the
        # same arguments would be taken for one.
        return (yield from self._start(call, str(uuid4()) if self._is_under_a_declaration() else None))

    def _is_under_a_declaration(self) -> bool:
        request = current_request()
        route = request and self._find_runtime().coverage.routes.get((request.endpoint or "", request.method))
        return bool(running.get() or (route and route.policy))

    def _start_as_step(self, call: partial[Any]) -> Flow:
        run = current_run()
        assert run is not None
        return self._start(call, key_for(run, None), run)

    def _start(self, call: partial[Any], step_key: str | None, owner: Run | None = None) -> Flow:
        runtime, plan = self.prepare()
        if owner is not None:  # The owner's late retry must still find the result.
            ttl = max(plan.terms.ttl, owner.claim.terms.ttl + owner.claim.terms.lease)
            plan = replace(plan, terms=replace(plan.terms, ttl=ttl))
        return (yield self.without_request(runtime, plan, partial(AppCall, step_key=step_key, owner=owner), call))

    def without_request(
        self, runtime: Runtime, plan: Plan, make_call: Callable[..., Call], call: partial[Any]
    ) -> Callable[[], Any]:
        """The call, in an app context alone. A resumer has no request, so the first attempt must not count on one."""
        function = around(self.function, partial(self.flow_in, runtime.app, plan, make_call))
        blocking = partial(Context().run, function, *call.args, **call.keywords)

        async def awaiting() -> Any:
            return await Context().run(asyncio.ensure_future, blocking())

        return awaiting if self.is_async else blocking

    def pack_arguments(self, call: partial[Any], room: int) -> bytes:
        """Raises ``ResultError`` for one that can't be stored."""
        bound = self.arguments.signature.bind(*call.args, **call.keywords)
        bound.apply_defaults()  # A deploy may change a default before the workflow is resumed.
        packed = {}
        for name, value in bound.arguments.items():
            packed[name], _ = self._codecs[name].round_trip(value, room)
            room -= len(packed[name])
        return msgspec.msgpack.encode(packed)

    def unpack_arguments(self, data: bytes) -> dict[str, Any]:
        """Raises one of ``UNFIT`` where they no longer fit."""
        return {name: self._codecs[name].decode(each) for name, each in msgspec.msgpack.decode(data).items()}

    def call_with(self, data: bytes) -> partial[Any]:
        bound = self.arguments.signature.bind_partial()
        bound.arguments.update(self.unpack_arguments(data))
        bound.apply_defaults()
        self.arguments.signature.bind(*bound.args, **bound.kwargs)  # Raises if a deploy has added a parameter.
        return partial(self.function, *bound.args, **bound.kwargs)


class WorkflowCall(Call):
    once: Workflow

    def finish(self, run: Run, result: object) -> Any:
        result = super().finish(run, result)
        # A workflow whose last write is in doubt stays listed, until a resumer has seen that it is done.
        if self.reporter.outcome == "stored":
            with suppress(StoreError):
                for pointer in run.claim.pointers:
                    if pointer.is_of_request:
                        run.claim.remove(pointer)
        return result


class AppCall(WorkflowCall):
    """A call that the app makes, and not a resumer. It may be a retry, which takes over from an earlier attempt."""

    step_key: str | None = None
    owner: Run | None = None
    _packed: bytes = b""

    def identify(self) -> Identity:
        if self.step_key is None:
            identity = super().identify()
        else:
            identity = Identity(b"", self.step_key, digest(self.once.spell(*self.call.args, **self.call.keywords)))
        if self.plan.is_enforced:
            self._packed = self.once.pack_arguments(self.call, self.plan.terms.max_result_bytes)
            self.call = self.once.call_with(self._packed)  # Every attempt sees the arguments as they were read back.
        return identity

    def name_in(self, naming: Naming) -> str:
        return super().name_in(naming) if self.step_key is None else name_under_step(naming.keyspace, self.step_key)

    def make_claim(self, naming: Naming) -> Claim:
        claim = super().make_claim(naming)
        if self.plan.is_enforced:
            keyspace = claim.keyspace
            claim.record.arguments = keyspace.seal(self._packed, "arguments", claim.name), keyspace.cipher is not None
            claim.record.owner = self.owner.claim.name if self.owner else None
            list_as_open(claim)
        return claim


def list_as_open(claim: Claim) -> None:
    claim.record.pointer = claim.keyspace.prefix + OPEN + claim.name[-62:]
    claim.pointers.append(Pointer(claim.keyspace.store, claim.record.pointer, is_of_request=True))


def name_under_step(keyspace: Keyspace, step_key: str) -> str:
    """The name needs only the step's derived key, so anyone who has the claim's record can find the workflow."""
    return keyspace.name("workflow", step_key)


def stored_arguments(found: Stored) -> bytes | None:
    arguments = found.record.arguments
    return arguments and found.keyspace.unseal(*arguments, "arguments", found.name)
