"""A thousand workflows whose step waits, resumed beside DBOS, and the memory that a backlog takes."""

from __future__ import annotations

import atexit
import random
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from flask import Flask

from .resuming import BACKLOG, PLACES, Ours, Theirs, time_backlog
from .scale import LISTING_STORES, start
from .steps import launched_dbos
from .tables import Table

WAIT = 0.05
#: How often each concurrency is measured. The command's default is slow, and its time is mostly the waits.
ROUNDS = {4: 1, 32: 3}
UNLIMITED = "DBOS, no limit"
SIZES = (BACKLOG, 10 * BACKLOG)


def backlog(seconds: float) -> Iterator[Table]:
    header = ["at once", "store", "the waits alone", "DBOS", UNLIMITED, "Flask-Idem", "over DBOS's"]
    yield Table("backlog", header, [row for concurrency in ROUNDS for row in _rows(concurrency)])


def _rows(concurrency: int) -> Iterator[list[object]]:
    peers = ["DBOS", UNLIMITED] if concurrency == max(ROUNDS) else ["DBOS"]
    cases = [(kind, "Flask-Idem") for kind in LISTING_STORES] + [(kind, peer) for kind in PLACES for peer in peers]
    times = defaultdict(list)
    for turn in range(ROUNDS[concurrency]):
        random.Random(turn).shuffle(cases)
        for case in cases:
            with ProcessPoolExecutor(1) as process:  # DBOS's threads would go on polling beside the next contender.
                times[case].append(process.submit(_time, *case, concurrency).result())
            print(f"{', '.join(case)}, {concurrency} at once: {times[case][-1]:.2f} s", file=sys.stderr)
    for kind in LISTING_STORES:
        theirs, unlimited, ours = (times[kind, name] for name in ("DBOS", UNLIMITED, "Flask-Idem"))
        ratio = f"{statistics.median(ours) / statistics.median(theirs):.2f}" if theirs else "-"
        floor = f"{BACKLOG * WAIT / concurrency:.1f}"
        yield [concurrency, kind, floor, *map(_spread, (theirs, unlimited, ours)), ratio]


def _spread(times: list[float]) -> str:
    if len(times) < 2:
        return f"{times[0]:.1f}" if times else "-"
    return f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"


def _time(kind: str, contender: str, concurrency: int) -> float:
    with ExitStack() as stack:
        checkout: Ours | Theirs
        if contender == "Flask-Idem":
            checkout = Ours(start(kind, stack), concurrency)
        else:
            _, url = stack.enter_context(PLACES[kind]())
            limit = {} if contender == UNLIMITED else {"max_executor_threads": concurrency}
            checkout = stack.enter_context(launched_dbos(url, Theirs, **limit))
        seconds = time_backlog(checkout, WAIT)
        if contender != UNLIMITED and len(checkout.threads) > concurrency:
            raise RuntimeError(f"{contender} ran its steps on {len(checkout.threads)} threads, not {concurrency}.")
        return seconds


def memory(seconds: float) -> Iterator[Table]:
    rows = []
    for kind in LISTING_STORES:
        with ExitStack() as stack:
            url = start(kind, stack)
            rows.append([kind, *(f"{_peak_mib(url, size):.1f}" for size in SIZES)])
    yield Table("memory", ["peak MiB", *(f"{size:,} workflows" for size in SIZES)], rows)


def _peak_mib(url: str, size: int) -> float:
    checkout = Ours(url)
    for _ in range(size):
        checkout.die()
    command = [sys.executable, "-m", "flask", "--app", f"{__name__}:measured_app({url!r})", "idem", "resume", "--now"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    if (finished := output.count(" finished\n")) != size:
        raise RuntimeError(f"Of {size} workflows, {finished} were finished.")
    return int(re.findall(r"VmHWM:\s*(\d+) kB", output)[0]) / 1024


def measured_app(url: str) -> Flask:
    """It reports its own peak, since ``getrusage`` would count that of the process which started it."""
    atexit.register(lambda: print(Path("/proc/self/status").read_text()))
    return Ours(url).app
