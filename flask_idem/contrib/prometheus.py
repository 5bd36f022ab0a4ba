"""Prometheus metrics."""

from __future__ import annotations

from functools import cache
from weakref import WeakValueDictionary

from flask import Flask

from ..errors import ConfigurationError
from ..stores.extras import needs_extra
from .counters import BUCKETS, DURATION, METRICS, OLDEST, STUCK, UNKNOWN, Add, Metric, Recorder
from .gauges import counts_of

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, make_wsgi_app, multiprocess, values
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector


class UnknownKeys(Collector):
    """The gauges of unknown keys, for a registry that :func:`instrument` is not given::

        registry.register(UnknownKeys(app))

    :param apps: The apps whose stores are counted.
    """

    def __init__(self, *apps: Flask) -> None:
        self._apps = WeakValueDictionary({app.name: app for app in apps})

    def describe(self) -> tuple[GaugeMetricFamily, ...]:
        """The gauges without values, so that registering them makes no store call."""
        return (
            GaugeMetricFamily("flask_idem_unknown_keys", UNKNOWN, labels=["app"]),
            GaugeMetricFamily("flask_idem_oldest_unknown_key_age_seconds", OLDEST, labels=["app"]),
            GaugeMetricFamily("flask_idem_stuck_workflows", STUCK, labels=["app"]),
        )

    def collect(self) -> list[GaugeMetricFamily]:
        """The gauges, with a value for each app whose keys have been counted."""
        keys, age, stuck = self.describe()
        for name, count in counts_of(self._apps):
            keys.add_metric([name], count.keys)
            age.add_metric([name], count.oldest_age)
            stuck.add_metric([name], count.stuck)
        return [keys, age, stuck]


def instrument(app: Flask, *, path: str | None = None, registry: CollectorRegistry = REGISTRY) -> None:
    """Count the app's events, and its unknown keys, as ``flask_idem_*`` metrics::

        prometheus.instrument(app, path="/metrics")

    :param path: Also serve the registry here, summed over the workers if ``PROMETHEUS_MULTIPROC_DIR`` is set.
    :param registry: Where to report. Several apps can share one.
    :raises ConfigurationError: if ``path`` is given, and that variable was set too late to take effect.
    """
    recorders, gauges = _install(registry)
    gauges._apps[app.name] = app
    for recorder in recorders:
        recorder.metric.signal.connect(recorder, app)
    if path is not None:
        page = make_wsgi_app(_over_all_workers(registry, gauges))
        app.add_url_rule(path, "idem_metrics", lambda: page)


def _over_all_workers(registry: CollectorRegistry, gauges: UnknownKeys) -> CollectorRegistry:
    # prometheus_client chose where counts go when it was imported, whatever the environment says now.
    if values.ValueClass is not values.MutexValue:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        registry.register(gauges)
    elif values.get_value_class() is not values.MutexValue:  # type: ignore[no-untyped-call]
        raise ConfigurationError(
            "PROMETHEUS_MULTIPROC_DIR was set after prometheus_client was imported, so no worker writes its counts"
            " there. Set it before the server starts."
        )
    return registry


@cache  # A registry takes each metric once, however many apps report to it.
def _install(registry: CollectorRegistry) -> tuple[list[Recorder], UnknownKeys]:
    def create(name: str, metric: Metric) -> Add:
        name = name.replace(".", "_")
        if metric is DURATION:
            times = Histogram(f"{name}_seconds", metric.description, metric.labels, registry=registry, buckets=BUCKETS)
            return lambda value, labels: times.labels(**labels).observe(value)
        counter = Counter(name, metric.description, metric.labels, registry=registry)
        return lambda value, labels: counter.labels(**labels).inc(value)

    gauges = UnknownKeys()
    registry.register(gauges)
    return [Recorder(metric, create) for metric in METRICS], gauges
