"""A function that runs once for each order, outside any request, beside the peers' decorators on Redis."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import redis.asyncio

from flask_idem import Idempotency
from tests.support.servers import RedisServer

from . import peers
from .apps import worker_app
from .bodies import order_json
from .tables import Table, beside
from .timing import added, seconds_of

ORDER = json.loads(order_json(300))
LARGE_ORDER = json.loads(order_json(10**5))
PARCEL = {"order": "ord_8f3kd92jf", "parcel": "pcl_8f3kd92jf"}
#: Each function's argument and result.
CASES = {"small": (ORDER, PARCEL), "100 KB argument": (LARGE_ORDER, PARCEL), "100 KB result": (ORDER, LARGE_ORDER)}

Ship = Callable[..., Any]


class Task:
    runs = 0

    def __init__(self, protect: Callable[[Ship], Ship] | None, case: str = "small", *, is_async: bool = False) -> None:
        self.order, result = CASES[case]

        def ship(order_id: str, order: dict[str, Any]) -> dict[str, Any]:
            self.runs += 1
            return result

        async def ship_async(order_id: str, order: dict[str, Any]) -> dict[str, Any]:
            return ship(order_id, order)

        function = ship_async if is_async else ship
        self.protected = protect is not None
        self.ship = protect(function) if protect else function


class BlockingClient:
    """pyidempotent runs each call of a plain function in a new event loop, which an async connection can't outlive."""

    def __init__(self, url: str) -> None:
        self._client = redis.from_url(url)

    async def get(self, name: str) -> Any:
        return self._client.get(name)

    async def set(self, name: str, value: str, **options: Any) -> Any:
        return self._client.set(name, value, **options)


def functions(seconds: float) -> Iterator[Table]:
    with RedisServer() as server:
        app = worker_app()
        idem = Idempotency(app, store=server.url)
        rows = []
        for case in CASES:
            tasks = {name: Task(each, case) for name, each in _decorators(idem, server.url, is_async=False).items()}
            rows += _compare(tasks, _time, seconds, case)
            server.flush()
        yield Table("functions", ["", "", *tasks], rows)
        tasks = {name: Task(each, is_async=True) for name, each in _decorators(idem, server.url, is_async=True).items()}
        loop = asyncio.new_event_loop()  # It stays open, since the peers' connections belong to it.
        rows = _compare(tasks, lambda *call: loop.run_until_complete(_time_async(*call)), seconds)
        yield Table("async-functions", ["", *tasks], rows)
        yield _beside_smaller_peers(server.url, seconds)


def _beside_smaller_peers(redis_url: str, seconds: float) -> Table:
    """These two promise less than the others, so they have a table of their own."""
    import kasper_idempotent
    from once import Once
    from once.sqlite import SqliteStore

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        kernel = Once(SqliteStore(f"{folder}/once"))

        def once_kernel(ship: Ship) -> Ship:
            return lambda order_id, order: kernel.run(order_id, order, lambda: ship(order_id, order))

        kasper = kasper_idempotent.idempotent(kasper_idempotent.RedisStore(redis_url), _key, ttl=3600)
        cases = {
            "once-kernel on SQLite": (once_kernel, f"sqlite:///{folder}/keys"),
            "kasper-idempotent on Redis": (kasper, redis_url),
        }
        for name, (theirs, url) in cases.items():
            app = worker_app()
            ours = Idempotency(app, store=url).once("ship", key=_key)
            rows += _compare({"bare": Task(None), "peer": Task(theirs), "Flask-Idem": Task(ours)}, _time, seconds, name)
    return Table("smaller-peers", ["peer", "", "bare", "peer", "Flask-Idem"], rows)


def _compare(tasks: dict[str, Task], time: Callable[[Task, str], float], seconds: float, *labels: str) -> list[Any]:
    added(tasks, time, 1)  # To warm up.
    times = added(tasks, time, seconds)
    return list(beside(times, set(times) - {"bare", "Flask-Idem"}, *labels))


def _decorators(idem: Idempotency, url: str, is_async: bool) -> dict[str, Any]:
    import idemkit
    import pyidempotent
    from exactly_once import Store, once
    from pyidempotent.backends.redis import RedisBackend

    def powertools(ship: Ship) -> Ship:
        guarded = peers.powertools_decorator(url)(lambda call: ship(call["key"], call["body"]))
        return lambda order_id, order: guarded(call={"key": order_id, "body": order})

    config = idemkit.MethodConfig(
        key_fields=["order_id"],
        scope=lambda call: "shop",
        validation_fingerprint=lambda call: json.dumps(call, sort_keys=True).encode(),
    )
    with_idemkit = idemkit.idempotent if is_async else idemkit.idempotent_sync
    client = redis.asyncio.from_url(url) if is_async else BlockingClient(url)
    decorators = {
        "bare": None,
        "idemkit": with_idemkit(backend=idemkit.RedisBackend.from_url(url), config=config),
        "Powertools": powertools,
        "exactly-once": once(Store.redis(url), key=_key, fingerprint=lambda order_id, order: order),
        "pyidempotent": pyidempotent.idempotent(RedisBackend(client), key_extractor=lambda order_id, **_: order_id),
        "Flask-Idem": idem.once("ship_async" if is_async else "ship", key=_key),
    }
    if is_async:
        del decorators["Powertools"]  # It takes no async function.
    return decorators


def _key(order_id: str, order: object) -> str:
    return order_id


def _time(task: Task, key: str) -> float:
    return seconds_of(lambda: task.ship(order_id=key, order=task.order)) * 1e6


async def _time_async(task: Task, key: str) -> float:
    start = perf_counter()
    await task.ship(order_id=key, order=task.order)
    return (perf_counter() - start) * 1e6
