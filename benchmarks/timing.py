"""Direct calls, interleaved so that the machine's moods hit every contender alike."""

from __future__ import annotations

import io
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from uuid import uuid4

from werkzeug.test import EnvironBuilder

BEARER = {"Authorization": "Bearer " + "k7" * 60}


class Contender(Protocol):
    #: How often its view or function has run.
    runs: int
    #: Whether a repeated key should be spared a run.
    protected: bool


class Times(NamedTuple):
    first: float
    replay: float


@dataclass
class Call:
    body: bytes
    path: str = "/orders"
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=BEARER.copy)
    key_variable: str = "HTTP_IDEMPOTENCY_KEY"

    def __post_init__(self) -> None:
        headers = {"User-Agent": "bench", "Accept": "*/*", **self.headers}
        builder = EnvironBuilder(self.path, method="POST", headers=headers, data=self.body)
        self._environ = {**builder.get_environ(), "CONTENT_TYPE": self.content_type}

    def __call__(self, app: Any, key: str) -> float:
        """Microseconds until the response is closed."""
        environ = {**self._environ, self.key_variable: key, "wsgi.input": io.BytesIO(self.body_for(key))}
        statuses = []
        start = time.perf_counter()
        body = app(environ, lambda status, headers, exc_info=None: statuses.append(status))
        for _ in body:
            pass
        if hasattr(body, "close"):
            body.close()
        elapsed = time.perf_counter() - start
        if not statuses[0].startswith("2"):
            raise RuntimeError(f"The app answered {statuses[0]}.")
        return elapsed * 1e6

    def body_for(self, key: str) -> bytes:
        return self.body


def medians(
    contenders: Mapping[str, Contender], call: Callable[[Any, str], float], seconds: float, batch: int = 10
) -> dict[str, Times]:
    """Fails unless every view ran as often as it should have.

    Flask-Idem leaves a completion's reply for its next call to read. So a batch begins with a call that is not counted:
    each first request that counts then pays for the one before it. The last reply is read by the uncounted replay,
    so nothing is in flight when the next contender begins.
    """
    firsts, replays = defaultdict(list), defaultdict(list)
    order, stop, rounds = list(contenders), time.monotonic() + seconds, 0
    while rounds < 4 or time.monotonic() < stop:
        random.Random(rounds).shuffle(order)
        for name in order:
            contender, keys = contenders[name], [str(uuid4()) for _ in range(batch + 1)]
            contender.runs = 0
            first, replay = ([call(contender, key) for key in keys][1:] for _ in range(2))
            if contender.runs != len(keys) * (1 if contender.protected else 2):
                raise RuntimeError(f"{name} ran {contender.runs} times for {len(keys)} keys.")
            if rounds:  # The first round warms up.
                firsts[name] += first
                replays[name] += replay
        rounds += 1
    return {name: Times(statistics.median(firsts[name]), statistics.median(replays[name])) for name in contenders}


def added(
    contenders: Mapping[str, Contender], call: Callable[[Any, str], float], seconds: float, batch: int = 10
) -> dict[str, Times]:
    """Microseconds over the contender named ``bare``, whose own time is given whole."""
    times = medians(contenders, call, seconds, batch)
    bare = statistics.mean(times["bare"])
    return {name: Times(*(t - bare * (name != "bare") for t in pair)) for name, pair in times.items()}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
