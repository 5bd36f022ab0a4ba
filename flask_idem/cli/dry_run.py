"""The report of ``flask idem resume --dry-run``."""

from __future__ import annotations

from collections import defaultdict

import click

from ..operations.finding import Finder
from ..operations.rehearsal import open_workflows, rehearse
from ..web.declaring.startup import WebRuntime
from .output import printable, report

_NAMED_IDS = 5


def dry_run(runtime: WebRuntime, workflow: str | None, as_json: bool) -> None:
    count = 0
    ids_by_cause: dict[tuple[str, str | None, str], list[str]] = defaultdict(list)
    for keyspace in Finder(runtime).listable_keyspaces(""):
        for found in open_workflows(keyspace):
            if workflow in (None, found.record.path):
                count += 1
                if misfit := rehearse(runtime, found):
                    ids_by_cause[found.record.path, misfit.detail, misfit.fix].append(found.name)

    if workflow is not None and not count and workflow not in runtime.functions:
        raise click.ClickException(printable(f"No workflow is named {workflow!r}, in the code or in the store."))

    misfits = []
    lines = []
    for (name, reason, fix), ids in ids_by_cause.items():
        misfits.append({"workflow": name, "reason": reason, "fix": fix, "ids": ids})
        lines += [f"{name}: {len(ids)} would not fit. {reason}", f"  What to do: {fix}"]
        lines += [f"  {id}" for id in ids[:_NAMED_IDS]]
        if len(ids) > _NAMED_IDS:
            lines.append(f"  and {len(ids) - _NAMED_IDS} more, which --json lists")
    unfit = sum(map(len, ids_by_cause.values()))
    lines.append(f"This code fits {count - unfit} of the {count} open workflows.")
    report({"open": count, "misfits": misfits}, "\n".join(map(printable, lines)), as_json)
    if misfits:
        raise SystemExit(1)
