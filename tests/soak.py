"""Requests with expiring keys, straight into the WSGI app. Fails if memory, threads, leases or files grow."""

from __future__ import annotations

import argparse
import io
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from flask import Flask, request
from werkzeug.test import create_environ

from flask_idem import Idempotency, idempotent, step
from flask_idem.core.keeper import current_keeper
from tests.support.servers import MariaDBServer, MemcachedServer, PostgresServer, RedisServer

SERVERS = {"redis": RedisServer, "memcached": MemcachedServer, "postgresql": PostgresServer, "mariadb": MariaDBServer}
URLS = {"memory": "memory://", "sqlite": "sqlite:///idem.sqlite3"}
STORES = [*URLS, *SERVERS]
ROUNDS, WARM_UP_ROUNDS, THREADS = 20, 4, 4
TTL = 1
MIB = 2**20

_ENVIRON = create_environ("/orders", method="POST", content_type="application/json")
_SPOOLED = b'"%s"' % (b"x" * MIB)
_EXPECTED = {"201", "201 replayed", "409", "422", "500"}


class Sample(NamedTuple):
    per_second: float
    memory: int
    threads: int
    descriptors: int
    file: int
    wal: int
    leases: int


def create_app(url: str, folder: str) -> Flask:
    app = Flask(__name__, instance_path=folder)
    app.secret_key = "soak"
    logging.getLogger("flask_idem").setLevel(logging.ERROR)  # Each planned failure is worth a warning.
    app.register_error_handler(LookupError, lambda error: ({"error": "failed"}, 500))
    Idempotency(app, store=url, ttl=TTL, lease=TTL)

    @step
    def fill_a_page() -> bytes:
        return bytes(3000)

    @app.post("/orders")
    @idempotent
    def place_order():
        wish = request.get_json()
        if wish == "fail":
            raise LookupError
        if wish == "steps":
            fill_a_page(), fill_a_page()
        if wish == "stream":
            return iter([b"one", b"two"]), 201
        if wish == "dawdle":
            time.sleep(TTL / 2)  # Long enough for a renewal.
        return {"receipt": os.urandom(8).hex()}, 201

    return app


def _bodies(number: int) -> list[bytes]:
    """What is sent with one key."""
    if number % 5000 < 2:
        return [(b'"dawdle"', _SPOOLED)[number % 5000]] * 2
    unusual = {0: [b'"fail"'] * 2, 1: [b'"stream"'] * 2, 2: [b"1", b"2"], 3: [b'"steps"'] * 2}
    return unusual.get(number % 20, [b'{"amount": 5}'] * 2)


def _post(app: Flask, number: int, body: bytes) -> str:
    started = []
    headers = {"HTTP_IDEMPOTENCY_KEY": f"order-{number}", "HTTP_X_API_KEY": f"caller-{number}"}
    environ = {**_ENVIRON, **headers, "CONTENT_LENGTH": str(len(body)), "wsgi.input": io.BytesIO(body)}
    chunks = app(environ, lambda *call: started.extend(call))
    list(chunks)
    chunks.close()
    return started[0][:3] + (" replayed" if ("Idempotent-Replayed", "true") in started[1] else "")


def _memory() -> int:
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS gives the peak, in bytes.


def _size(folder: str, pattern: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).glob(pattern))


def measure(url: str, requests: int) -> tuple[list[Sample], Counter[str]]:
    samples, answers, keys = [], Counter(), -(-requests // (2 * ROUNDS))
    with tempfile.TemporaryDirectory(prefix="idem-soak-") as folder, ThreadPoolExecutor(THREADS) as pool:
        app = create_app(url, folder)

        def send(numbers: range) -> Counter[str]:
            return Counter(_post(app, number, body) for number in numbers for body in _bodies(number))

        for first in range(0, keys * ROUNDS, keys):
            start = time.monotonic()
            for counts in pool.map(send, [range(first + lane, first + keys, THREADS) for lane in range(THREADS)]):
                answers += counts
            rate = 2 * keys / (time.monotonic() - start)
            file, wal = _size(folder, "*.sqlite3"), _size(folder, "*-wal")
            descriptors, leases = len(os.listdir("/dev/fd")), len(current_keeper().leases)
            sample = Sample(rate, _memory(), threading.active_count(), descriptors, file, wal, leases)
            samples.append(sample)
            print(
                f"{answers.total():>10} {rate:>10.0f} {sample.memory / MIB:>10.1f} {sample.threads:>8}"
                f" {sample.descriptors:>11} {file / MIB:>8.1f} {wal / MIB:>8.1f} {leases:>7}",
                flush=True,
            )
    return samples, answers


def growth(samples: list[Sample], store: str) -> list[str]:
    """What is larger at some time after the warm-up than it may be."""
    early = Sample(*map(max, zip(*samples[:WARM_UP_ROUNDS], strict=True)))
    peak = Sample(*map(max, zip(*samples, strict=True)))
    limits = {
        # The memory store's live records are in this process.
        "memory": early.memory + (16 if store == "memory" else 6) * MIB,
        # A pool gets its last connections only when every thread happens to need one.
        "threads": early.threads + THREADS,
        "descriptors": early.descriptors + THREADS,
        # The live records are as many as arrive within a ttl, so a faster round needs more room.
        "file": 1.5 * early.file * peak.per_second / early.per_second,
        # SQLite starts its log over only when a checkpoint meets no writer. If it never did, this would be gigabytes.
        "wal": 128 * MIB,
        # Between rounds no view is running. The one that may be left reads the store's late replies.
        "leases": 1,
    }
    return [
        f"{name} grew from {getattr(early, name):,} to {getattr(peak, name):,}"
        for name, limit in limits.items()
        if getattr(peak, name) > limit
    ]


def soak(store: str, requests: int) -> list[str]:
    print(f"{store}\n  requests per second memory MiB  threads descriptors file MiB  WAL MiB  leases", flush=True)
    with ExitStack() as stack:
        url = stack.enter_context(SERVERS[store]()).url if store in SERVERS else URLS[store]
        # In a new process, where no earlier run has left free memory for a leak to hide in.
        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        start = time.monotonic()
        samples, answers = process.submit(measure, url, requests).result()
    print(f"  {time.monotonic() - start:.0f} s, answers: {dict(answers.most_common())}")
    return growth(samples, store) + ([] if set(answers) == _EXPECTED else [f"the answers should be {_EXPECTED}"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("stores", nargs="*", help=f"any of {', '.join(STORES)}; by default sqlite and redis")
    parser.add_argument("--requests", type=int, default=200_000, help="for each store")
    options = parser.parse_args()
    if unknown := set(options.stores) - set(STORES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(STORES)}.")
    if options.requests < 100_000:
        parser.error("--requests must be 100000 or more, or the warm-up ends before the first keys have expired.")
    failed = False
    for store in options.stores or ["sqlite", "redis"]:
        problems = soak(store, options.requests)
        print(f"  FAILED: {'; '.join(problems)}" if problems else "  ok", flush=True)
        failed = failed or bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
