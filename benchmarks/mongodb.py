"""The latency added on MongoDB, beside idemkit's. On a replica set, both wait for a majority."""

from __future__ import annotations

from collections.abc import Iterator

from tests.support.servers import MongoServer

from . import apps, peers
from .latency import SMALL
from .tables import Table, beside
from .timing import added


def mongodb(seconds: float) -> Iterator[Table]:
    with MongoServer() as server:
        contenders = {"bare": apps.bare(), "idemkit": peers.idemkit(server.url), "Flask-Idem": apps.ours(server.url)}
        times = added(contenders, SMALL, seconds)
    yield Table("mongodb", ["", *times], list(beside(times, ["idemkit"])))
