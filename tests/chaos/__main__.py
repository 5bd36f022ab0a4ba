"""Retrying clients against gunicorn, while its workers are killed and its store fails."""

from __future__ import annotations

import argparse
import shutil
import signal
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from .releases import WITH_A_ROLLBACK
from .run import SERVERS, Plan, Result, run

STORES = ("sqlite", *SERVERS)
LISTING_STORES = [store for store in STORES if store != "memcached"]
RUNS = {
    **{store: Plan("claim", store, 3000, kills=40, outages=12) for store in STORES},
    **{f"{store}-retries": Plan("claim", store, 3000, kills=10, outages=0) for store in STORES},
    **{f"{store}-steps": Plan("steps", store, 3000, kills=200, outages=9) for store in STORES},
    **{f"{store}-transaction": Plan("transaction", store, 3000, kills=40, outages=9) for store in STORES[-2:]},
    **{f"{store}-workflows": Plan("workflows", store, 3000, kills=40, outages=6) for store in LISTING_STORES},
    **{
        f"{store}-deploys": Plan("workflows", store, 3000, kills=20, outages=3, deploys=WITH_A_ROLLBACK)
        for store in LISTING_STORES
    },
    "off": Plan("off", "redis", 3000, kills=40, outages=12),
}
#: Only when they are named, after `make test-servers` has installed their server.
OTHER_RUNS = {
    "mongodb": Plan("claim", "mongodb", 3000, kills=40, outages=12),
    "mongodb-workflows": Plan("workflows", "mongodb", 1000, kills=20, outages=6),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    known = RUNS | OTHER_RUNS
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(known)}; by default all but MongoDB's")
    parser.add_argument("--requests", type=int, help="at least so many in each run")
    parser.add_argument("--kills", type=int, help="in each run")
    parser.add_argument("--outages", type=int, help="in each run")
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults and the orders, but not their timing")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    if options.requests is not None and options.requests < 1:
        parser.error("--requests must be 1 or more.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    chosen = {name: value for name, value in vars(options).items() if name != "runs" and value is not None}
    results = {}
    for name in options.runs or RUNS:
        plan = replace(known[name], **chosen)
        folder = Path(tempfile.mkdtemp(prefix="idem-chaos-"))
        print(f"{name}, seed {options.seed}", flush=True)
        result = results[name] = run(plan, folder)
        print(f"  faults: {_listed(result.faults)}\n  answers: {_listed(result.answers)}", flush=True)
        print("  " + ", ".join(f"{column} {cell}" for column, cell in _row(name, result).items()), flush=True)
        if result.problems:
            print(*(f"  FAILED, {problem}" for problem in result.problems), f"  The logs are in {folder}.", sep="\n")
        else:
            shutil.rmtree(folder)
    _print_table([_row(name, result) for name, result in results.items()])
    return int(any(result.problems for result in results.values()))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {'broken' if name == '0' else name}" for name, count in counts.most_common())


def _row(name: str, result: Result) -> dict[str, object]:
    findings = result.findings
    return {
        "run": name,
        "requests": result.answers.total(),
        "keys": findings.keys,
        "effects": result.effects,
        "undone": result.undone,
        "kills": result.faults["killed"],
        "runs killed": result.killed_runs,
        "outages": result.faults.total() - result.faults["killed"],
        "doubles": len(findings.doubles),
        "mispaid": len(findings.mispaid),
        "wrong": len(findings.wrong),
        "unknown by a kill": len(findings.unknown_by_kill),
        "by a failure": len(findings.unknown_by_failure),
        "otherwise": len(findings.unknown_otherwise),
        "unanswered": len(findings.unanswered),
        "resumers killed": result.killed_resumers,
        "resumed": result.resumed,
        "paid": findings.paid,
        "refunded": findings.refunded,
        "seen to fail": findings.seen_to_fail,
        "both": len(findings.paid_and_refunded),
        "neither": len(findings.charged_for_nothing),
        "charged after a failure": len(findings.charged_after_failure),
        "deploys": result.deploys,
        "kept the old way": result.kept_old_way,
        "misfits": result.misfits,
        "misfits after the rollback": result.misfits_after_rollback,
        "mispatched": len(findings.mispatched),
        "unfinished": len(findings.unfinished),
        "prompt retries": findings.prompt,
        "not replayed": len(findings.not_replayed),
        "seconds": round(result.seconds),
        "result": "FAILED" if result.problems else "ok",
    }


def _print_table(rows: list[dict[str, object]]) -> None:
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
