"""Races and outages, under an app's own routes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

from flask import Flask

from .. import signals
from ..errors import IdempotencyError
from ..functions.calls import METHOD
from ..functions.registry import functions_of
from ..options import Policy
from ..web.declaring.startup import runtime_of
from ..web.request.key import wait_for

T = TypeVar("T")

_SHORT_HOLD = 0.5
_LONG_HOLD = 5.0
_STORE_CALLS = (
    *("insert", "insert_pair", "read", "read_pair", "replace", "replace_soon", "delete"),
    *("schedule", "unschedule", "appointments"),
)


def race(app: Flask, send: Callable[[], T], times: int = 8) -> list[T]:
    """Call ``send`` from several threads at once, and return its results.

    A request that wins a key is held back until the others have met it, so even an instant view is raced::

        answers = race(app, lambda: app.test_client().post("/orders", headers=key))

    :param send: Sends one request, with a client of its own, or calls a ``once`` function. A refusal that it raises
        takes the place of its result.
    :param times: How many threads call it.
    """
    start = threading.Barrier(times)
    all_arrived = threading.Event()
    arrivals = itertools.count(1)

    def arrive() -> None:
        if next(arrivals) >= times:
            all_arrived.set()

    def hold(app: Flask, event: signals.KeyClaimed) -> None:
        arrive()
        policy = _policy_of(app, event)
        wait = max(wait_for(policy, source) for source in policy.key) if policy else 2 * _SHORT_HOLD
        # A duplicate that waits, or that is stuck behind a database lock, answers only after the winner.
        patience = _SHORT_HOLD if wait or (policy and policy.transaction) else _LONG_HOLD
        all_arrived.wait(min(patience, wait / 2 or patience))

    def run(_: int) -> Any:
        start.wait()
        try:
            return send()
        except IdempotencyError as refusal:
            return refusal
        finally:
            arrive()

    with signals.key_claimed.connected_to(hold, app), ThreadPoolExecutor(times) as pool:
        return list(pool.map(run, range(times)))


def _policy_of(app: Flask, event: signals.KeyClaimed) -> Policy | None:
    runtime = runtime_of(app)
    if event.method == METHOD:
        return functions_of(runtime)[event.endpoint].plan_in(runtime).policy
    return runtime.policy_at_gate(event.endpoint, event.method)


@contextmanager
def store_down(app: Flask) -> Iterator[None]:
    """Every call to the app's store fails during the block. Writes that were owed are made soon after it.

    For example: ``with store_down(app): assert client.post("/orders", headers=key).status_code == 503``.
    """

    def refuse(*args: object) -> NoReturn:
        raise ConnectionError("The test has cut the store off.")

    runtime = runtime_of(app)
    runtime.resolve()
    with patch.multiple(runtime.keyspace.store, create=True, **dict.fromkeys(_STORE_CALLS, refuse)):  # type: ignore[call-overload]
        yield
