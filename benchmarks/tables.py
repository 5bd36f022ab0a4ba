"""Results as Markdown, and their places in the performance page."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .timing import Times

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


class Table(NamedTuple):
    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    #: What the chart shows, if this table has it.
    chart: Mapping[str, Times] | None = None

    def __str__(self) -> str:
        header, *rows = (f"| {' | '.join(map(_cell, line))} |" for line in (self.header, *self.rows))
        return "\n".join([header, "|---" * len(self.header) + "|", *rows])


def _cell(value: object) -> str:
    return f"{value:,.0f}" if isinstance(value, float) else str(value)


def beside(times: Mapping[str, Times], peers: Collection[str], *labels: str) -> Iterator[list[object]]:
    """A row for first calls and one for replays, with each contender's ratio to the fastest of ``peers``."""
    for index, kind in enumerate(Times._fields):
        best = min(times[peer][index] for peer in peers)
        row: list[object] = [*labels, kind]
        for name, pair in times.items():
            has_ratio = best > 0 and name != "bare" and name not in peers
            row.append(f"{pair[index]:,.0f} ({pair[index] / best:.2f})" if has_ratio else pair[index])
        yield row


def publish(table: Table) -> None:
    """Replace what stands between ``<!-- name -->`` and ``<!-- /name -->``, if the page has this table."""
    place = re.compile(f"(?<=<!-- {table.name} -->\n).*(?=<!-- /{table.name} -->)", re.DOTALL)
    page = place.sub(lambda _: f"\n{table}\n\n", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")
    if table.chart is not None:
        from .chart import draw

        draw(table.chart, PAGE.with_name("latency.svg"))
