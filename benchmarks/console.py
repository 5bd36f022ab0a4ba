"""The console's first page and its search, among a million keys on PostgreSQL."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from flask_idem import Operations
from flask_idem.contrib.console import blueprint
from flask_idem.stores.summary import TOKEN_BYTES
from flask_idem.web.declaring.startup import runtime_of
from tests.support.processes import wait_until

from .looking import Shop
from .scale import SIZES, fill, sample_record, start
from .tables import Table
from .timing import seconds_of

STUCK = 1000
LOADS = 30
SEARCHES = 3


def console(seconds: float) -> Iterator[Table]:
    with ExitStack() as stack:
        url = start("PostgreSQL", stack)
        fill(url, sample_record(), SIZES[-1])
        shop = Shop(url)
        shop.app.register_blueprint(blueprint(authorize=lambda: "operator"))
        for number in range(STUCK):
            shop.cut_off(f"stuck-{number}")
        client, operations, keyspace = shop.app.test_client(), Operations(shop.app), runtime_of(shop.app).keyspace

        def load(path: str, expected: str) -> float:
            def get() -> None:
                if expected not in (page := client.get(path).text):
                    raise RuntimeError(f"{path} does not say {expected!r}: {page}")

            return seconds_of(get)

        def load_while_counting() -> float:
            """As when the rest after the last count is over."""
            last, name = operations.overview(0).counted_at, keyspace.side_name("census")
            entry = keyspace.store.read(name)
            keyspace.store.replace(name, entry.value[:TOKEN_BYTES], entry.value, 600)
            took = first_page()
            wait_until(lambda: operations.overview(0).counted_at > last, "the count", 120)
            return took

        first_page = partial(load, "/", f"{STUCK:,} need a person")
        count = operations.overview(patience=120)
        start_of_id = count.oldest["cut_off"][0][:13]
        times = {
            "first page": [first_page() for _ in range(LOADS)],
            "first page, when a count is due": [load_while_counting() for _ in range(SEARCHES)],
            "the count, in the background": [count.took],
            "search by the start of an id": [load(f"/search?q={start_of_id}", "1 found") for _ in range(SEARCHES)],
            "search with 50 matches": [load("/search?q=stuck-", "50 found") for _ in range(SEARCHES)],
            "search with no match": [load("/search?q=absent", "The search stopped") for _ in range(SEARCHES)],
        }
        examined = operations.search("absent").examined
    rows = [[name, statistics.median(each) * 1000, max(each) * 1000] for name, each in times.items()]
    yield Table("console", ["ms", "median", "most"], [*rows, ["keys that it examines", f"{examined:,}", ""]])
