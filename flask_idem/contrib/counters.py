"""The metrics of both integrations. No label holds a key or a caller, since those have no bound."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from blinker import Signal
from flask import Flask

from .. import signals

#: Adds a value to a counter or a histogram, under these labels.
Add = Callable[[float, dict[str, str]], None]


class Metric(NamedTuple):
    signal: Signal
    name: str
    description: str
    #: The fields of the event that become labels.
    labels: tuple[str, ...]


_ROUTE = ("endpoint", "method")

#: The one histogram. The other metrics are counters.
DURATION = Metric(signals.key_settled, "claim.duration", "How long keys were held, from claim to settlement.", _ROUTE)
METRICS = (
    Metric(signals.key_claimed, "claims", "Requests that won their key.", _ROUTE),
    Metric(signals.key_settled, "settlements", "Claims that ended.", (*_ROUTE, "outcome")),
    Metric(signals.duplicate_detected, "duplicates", "Requests that met an existing key.", (*_ROUTE, "outcome")),
    Metric(signals.request_rejected, "rejections", "Requests refused before any claim.", (*_ROUTE, "reason")),
    Metric(signals.request_unprotected, "unprotected", "Covered requests run without a claim.", (*_ROUTE, "reason")),
    Metric(signals.cache_failed, "store_failures", "Store calls that failed.", (*_ROUTE, "operation")),
    Metric(signals.workflow_resumed, "resumes", "Attempts that resumers made at workflows.", (*_ROUTE, "outcome")),
    Metric(signals.workflow_stuck, "stuck", "Workflows that came to wait for a person.", (*_ROUTE, "reason")),
    DURATION,
)
UNKNOWN = "Keys whose first attempt did not finish, and may have taken effect."
OLDEST = "How long ago the oldest unknown key was first used."
STUCK = "Workflows that wait for a person."
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Recorder:
    """Turns a signal's events into one metric. ``create`` makes the library's counter or histogram of a name."""

    def __init__(self, metric: Metric, create: Callable[[str, Metric], Add]) -> None:
        self.metric = metric
        self._enforced = create(f"flask_idem.{metric.name}", metric)
        # What was only observed has a name of its own, so that it sets off no alert.
        self._observed = create(f"flask_idem.observed.{metric.name}", metric)

    def __call__(self, app: Flask, event: signals.Event) -> None:
        add = self._enforced if event.enforced else self._observed
        fields = vars(event)
        value = fields["duration"] if self.metric is DURATION else 1
        add(value, {label: fields[label] for label in self.metric.labels})
