"""Logic that stands around a user's function is written once, as a generator, and driven with or without ``await``.

The generator yields the calls that it wants made. It is sent each one's result, or thrown its exception.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any

from ..stores.base import Store

Flow = Generator[Callable[[], Any], Any, Any]


def around(function: Callable[..., Any], plan: Callable[[partial[Any]], Flow]) -> Callable[..., Any]:
    """A function like this one, which runs the flow that ``plan`` makes of each call."""

    @wraps(function)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return run_flow(plan(partial(function, *args, **kwargs)))

    @wraps(function)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        flow = plan(partial(function, *args, **kwargs))
        resume: Callable[[Any], Any] = flow.send
        value = None
        while True:
            try:
                call = resume(value)
            except StopIteration as end:
                return end.value
            try:
                value = await (call() if inspect.iscoroutinefunction(call) else _off_the_loop(call))
                resume = flow.send
            except BaseException as error:
                value = error
                resume = flow.throw

    return awaiting if inspect.iscoroutinefunction(function) else blocking


def run_flow(flow: Flow) -> Any:
    """Make each of the flow's calls on this thread, and return its result."""
    resume: Callable[[Any], Any] = flow.send
    value = None
    while True:
        try:
            call = resume(value)
        except StopIteration as end:
            return end.value
        except RuntimeError as error:  # What a generator makes of the function's own StopIteration.
            if isinstance(value, StopIteration) and error.__cause__ is value:
                raise value from None
            raise
        try:
            value = call()
            resume = flow.send
        except BaseException as error:
            value = error
            resume = flow.throw


def is_flow(function: object) -> bool:
    """Whether :func:`around` made it."""
    return getattr(function, "__globals__", None) is globals()


def then_commit(flow: Flow, store: Store) -> Flow:
    """The flow, and then a commit of the app's session, or a rollback if it raised."""
    try:
        result = yield from flow
    except BaseException:
        store.end_session(commit=False)
        raise
    store.end_session(commit=True)
    return result


async def _off_the_loop(call: Callable[[], Any]) -> Any:
    # The loop's own threads end with it. Those of a shared pool would carry thread-local sessions between requests.
    task = asyncio.get_running_loop().run_in_executor(None, copy_context().run, call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        # A thread can't be stopped, and the flow must not clean up beside it.
        while not task.done():
            with suppress(BaseException):
                await asyncio.shield(task)
        raise
