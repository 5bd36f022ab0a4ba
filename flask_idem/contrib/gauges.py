"""The counts behind the gauges of both integrations."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from flask import Flask

from ..operations.census import Overview, latest_count, logging_failure
from ..web.declaring.startup import runtime_of

#: How long a scrape waits for the count that it has started.
PATIENCE_SECONDS = 1.0


def counts_of(apps: Mapping[str, Flask]) -> list[tuple[str, Overview]]:
    return [(name, count) for name, app in list(apps.items()) if (count := count_unknown(app))]


def count_unknown(app: Flask) -> Overview | None:
    """``None`` before the first count, and where the store is down or can't list its keys."""
    with logging_failure(), suppress(NotImplementedError):
        return latest_count(runtime_of(app), PATIENCE_SECONDS)
    return None
