"""gunicorn under wrk, with a fresh key on every request."""

from __future__ import annotations

import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

from tests.support.gunicorn import Gunicorn
from tests.support.programs import find
from tests.support.servers import RedisServer

from .bodies import order_json
from .tables import Table
from .timing import BEARER

SCRIPT = """
local count, run = 0
function init(arguments) run = arguments[1] end
function request()
  count = count + 1
  local headers = {["Content-Type"] = "application/json", Authorization = "%s", ["Idempotency-Key"] = run .. count}
  return wrk.format("POST", "/orders", headers, [[%s]])
end
function done(summary, latency)
  local failed = summary.errors.status + summary.errors.read + summary.errors.timeout
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000, failed)
end
"""
WORKERS = {
    "2 sync workers": ("-w", "2"),
    # Connections that are kept alive may all stay with one worker, which halves the rate by chance.
    "2 workers with 4 threads": ("-w", "2", "--threads", "4", "--keep-alive", "0"),
}


def throughput(seconds: float) -> Iterator[Table]:
    results = defaultdict(list)
    with RedisServer() as redis, tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "orders.lua")
        script.write_text(SCRIPT % (BEARER["Authorization"], order_json(300).decode()))
        factories = {
            "bare": "apps:bare()",
            "idemkit": f"peers:idemkit({redis.url!r})",
            "exactly-once": f"peers:exactly_once({redis.url!r})",
            "Flask-Idem": f"apps:ours({redis.url!r})",
        }
        for workers, arguments in [*WORKERS.items()] * 3:
            for name, factory in factories.items():
                with Gunicorn(f"benchmarks.{factory}", *arguments) as server:
                    for duration in 1, max(round(seconds * 2 / 3), 1):  # The first waits for the workers' imports.
                        load = ["-t1", "-c16", f"-d{duration}s", "-s", str(script), server.url, "--", uuid4().hex]
                        output = subprocess.check_output([find("wrk"), *load], text=True)
                redis.flush()
                rate, p99, failed = map(float, re.findall(r"RESULT(.*)", output)[0].split())
                if failed:
                    raise RuntimeError(f"{name} failed requests:\n{output}")
                results[workers, name].append((rate, p99))
    middle = {case: [*map(statistics.median, zip(*runs, strict=True))] for case, runs in results.items()}
    rows = [
        [workers, name, rate, f"{rate / middle[workers, 'idemkit'][0]:.2f}", f"{p99:.1f}"]
        for (workers, name), (rate, p99) in middle.items()
    ]
    yield Table("throughput", ["workers", "app", "requests/s", "over idemkit's", "p99 ms"], rows)
