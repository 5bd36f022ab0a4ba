"""Prints the tables of docs/performance.md."""

import argparse
import logging
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from .tables import publish

PARTS = {
    "versions": "versions",
    "caches": "latency",
    "callers": "latency",
    "distant": "latency",
    "databases": "latency",
    "mongodb": "mongodb",
    "workflows": "steps",
    "steps": "steps",
    "workflow_costs": "workflow_costs",
    "resuming": "resuming",
    "watching": "looking",
    "functions": "functions",
    "throughput": "throughput",
    "uncovered": "latency",
    "features": "features",
    "backlog": "backlog",
    "memory": "backlog",
    "looking": "looking",
    "console": "console",
    "scale": "scale",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but the last five")
    parser.add_argument("--seconds", type=float, default=3, help="how long to measure each case")
    parser.add_argument("--publish", action="store_true", help="also rewrite these tables in the page, and its chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    for name in arguments.parts or list(PARTS)[:-5]:
        # Each in a process of its own, since the peers' background threads outlive their apps.
        with ProcessPoolExecutor(1) as process:
            process.submit(_run, name, arguments.seconds, arguments.publish).result()


def _run(name: str, seconds: float, to_page: bool) -> None:
    logging.disable()
    for table in pkgutil.resolve_name(f"benchmarks.{PARTS[name]}:{name}")(seconds):
        print(f"\n## {table.name}\n\n{table}", flush=True)
        if to_page:
            publish(table)


if __name__ == "__main__":
    main()
