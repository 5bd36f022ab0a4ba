"""OpenTelemetry counters, and attributes on the request's span."""

from __future__ import annotations

from functools import cache
from weakref import WeakValueDictionary

from flask import Flask

from .. import signals
from ..stores.extras import needs_extra
from .counters import BUCKETS, DURATION, METRICS, OLDEST, STUCK, UNKNOWN, Add, Metric, Recorder
from .gauges import counts_of

with needs_extra("opentelemetry"):
    from opentelemetry import metrics, trace

_SPAN_FIELDS = ("key", "id", "attempt", "outcome", "reason", "operation")
# Prometheus exporters add a unit to the metric's name, unless the unit is in braces.
_UNITS = {
    "claims": "{claim}",
    "settlements": "{claim}",
    "duplicates": "{request}",
    "rejections": "{request}",
    "unprotected": "{request}",
    "store_failures": "{failure}",
    "resumes": "{attempt}",
    "stuck": "{workflow}",
}


def instrument(app: Flask, *, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Count the app's events and unknown keys as ``flask_idem.*`` metrics, and describe each event on its span::

        opentelemetry.instrument(app)

    :param meter_provider: By default the global one.
    """
    recorders, apps = _install(meter_provider or metrics.get_meter_provider())
    apps[app.name] = app
    for recorder in recorders:
        recorder.metric.signal.connect(recorder, app)
        recorder.metric.signal.connect(_describe_on_span, app)


@cache  # A meter keeps only the first callback of a gauge, so that one serves all of its apps.
def _install(provider: metrics.MeterProvider) -> tuple[list[Recorder], WeakValueDictionary[str, Flask]]:
    meter = provider.get_meter("flask_idem")
    apps: WeakValueDictionary[str, Flask] = WeakValueDictionary()

    def create(name: str, metric: Metric) -> Add:
        if metric is not DURATION:
            return meter.create_counter(name, _UNITS[metric.name], metric.description).add
        return meter.create_histogram(name, "s", metric.description, explicit_bucket_boundaries_advisory=BUCKETS).record

    def observe(field: str) -> list[metrics.Observation]:
        return [metrics.Observation(getattr(count, field), {"app": name}) for name, count in counts_of(apps)]

    # These are gauges, not UpDownCounters: each host reports the whole store, so their values must not be added up.
    meter.create_observable_gauge("flask_idem.unknown_keys", [lambda _: observe("keys")], "{key}", UNKNOWN)
    meter.create_observable_gauge("flask_idem.oldest_unknown_key.age", [lambda _: observe("oldest_age")], "s", OLDEST)
    meter.create_observable_gauge("flask_idem.stuck_workflows", [lambda _: observe("stuck")], "{workflow}", STUCK)
    return [Recorder(metric, create) for metric in METRICS], apps


def _describe_on_span(app: Flask, event: signals.Event) -> None:
    span = trace.get_current_span()
    if not event.enforced:
        span.set_attribute("flask_idem.enforced", False)
    for field in _SPAN_FIELDS:
        if (value := getattr(event, field, None)) is not None:
            span.set_attribute(f"flask_idem.{field}", value)
