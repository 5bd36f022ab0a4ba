"""Prometheus and OpenTelemetry."""

import gc
import itertools
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import requests
from flask import Flask, abort, request
from freezegun import freeze_time
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.instrumentation.wsgi import OpenTelemetryMiddleware
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from flask_idem import ConfigurationError, Idempotency, WorkflowPending, idempotent, step
from flask_idem.contrib import gauges as counting
from flask_idem.contrib import opentelemetry, prometheus
from flask_idem.operations import census
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash, store_down
from tests.integrations.apps import make_app, post
from tests.support.gunicorn import ROOT, Gunicorn
from tests.support.processes import wait_until

FOLDER = "PROMETHEUS_MULTIPROC_DIR"
ROUTE = {"endpoint": "create", "method": "POST"}
COUNTS = {
    ("claims",): 2,
    ("settlements", "stored"): 1,
    ("settlements", "released"): 1,
    ("duplicates", "replayed"): 2,
    ("duplicates", "key_reused"): 1,
    ("rejections", "key_missing"): 1,
    ("unprotected", "fail_open"): 1,
    ("store_failures", "insert"): 1,
}


def shop(**options):
    app = make_app(**options)

    @app.post("/orders")
    @idempotent(fail_open=True, scope=lambda: "alice")
    def create():
        return abort(404) if request.data == b"gin" else "ordered"

    return app


def do_everything(app):
    gc.collect()  # Signals hold their receivers weakly.
    for key, item in [("k1", "tea"), ("k1", "tea"), ("k1", "tea"), ("k1", "cocoa"), ("k2", "gin"), (None, "tea")]:
        post(app, key=key, data=item)
    with store_down(app):
        post(app, key="k3")


def counts_in(samples):
    """Every label besides the route's goes into the name, so a label for a key or a caller would show."""
    counts = {}
    for name, labels, value in samples:
        assert {label: labels[label] for label in ROUTE} == ROUTE
        name = (name, *(labels[label] for label in labels if label not in ROUTE))
        counts[name] = value
    for operation in "read", "delete":  # In the background, if they were tried before the store came back.
        counts.pop(("store_failures", operation), None)
    return counts


def scraped(page):
    return counts_in(
        (sample.name.removeprefix("flask_idem_").removesuffix("_total"), sample.labels, sample.value)
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name.endswith(("_total", "_count"))
    )


def test_prometheus_counts_each_event_once():
    app, registry = shop(), CollectorRegistry()
    prometheus.instrument(app, registry=registry)
    prometheus.instrument(app, registry=registry, path="/metrics")
    do_everything(app)
    assert scraped(app.test_client().get("/metrics").text) == {**COUNTS, ("claim_duration_seconds_count",): 2}


def test_prometheus_counts_the_apps_that_it_was_given():
    apps, registry = [shop() for _ in range(3)], CollectorRegistry()
    for app in apps[:2]:
        prometheus.instrument(app, registry=registry)
    for app in apps:
        post(app)
    assert registry.get_sample_value("flask_idem_claims_total", ROUTE) == 2


@pytest.mark.parametrize("variable", [FOLDER, FOLDER.lower()])
def test_prometheus_refuses_a_folder_that_came_too_late_to_be_used(variable, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(ConfigurationError, match=f"{FOLDER} was set after"):
        prometheus.instrument(shop(), registry=CollectorRegistry(), path="/metrics")


@pytest.mark.parametrize(
    ("variable", "flags"),
    [(FOLDER, []), (FOLDER, ["--preload"]), (FOLDER.lower(), ["--preload"])],
    ids=["plain", "preload", "lower case"],
)
def test_prometheus_adds_up_gunicorns_workers_past_and_present(variable, flags, tmp_path, new_store_url):
    env = {"STORE": new_store_url("sqlite"), variable: str(tmp_path)}
    with Gunicorn("tests.contrib.metered_app:app", "-w", "2", "--max-requests", "3", *flags, env=env) as server:
        workers = {
            requests.post(f"{server.url}/orders", headers={"Idempotency-Key": key}, timeout=60).text for key in "abcdaa"
        }
        counts = scraped(requests.get(f"{server.url}/metrics", timeout=60).text)
        other = shop(store=env["STORE"])
        with crash(other):
            post(other)
        gauge = 'flask_idem_unknown_keys{app="tests.contrib.metered_app"} 1.0'
        wait_until(lambda: gauge in requests.get(f"{server.url}/metrics", timeout=60).text)
    assert len(workers) > 1
    assert counts == {
        ("claims",): 4,
        ("settlements", "stored"): 4,
        ("claim_duration_seconds_count",): 4,
        ("duplicates", "replayed"): 2,
    }


def test_opentelemetry_counts_each_event_once():
    app, reader = shop(), InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    for _ in range(2):
        opentelemetry.instrument(app, meter_provider=provider)
    do_everything(app)
    samples = (
        (metric.name.removeprefix("flask_idem."), point.attributes, point.count if metric.unit == "s" else point.value)
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points
        if "unknown" not in metric.name and "stuck" not in metric.name
    )
    assert counts_in(samples) == {**COUNTS, ("claim.duration",): 2}


def test_opentelemetry_counts_have_units_that_stay_out_of_prometheus_names():
    app, reader = shop(), InMemoryMetricReader()
    opentelemetry.instrument(app, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    do_everything(app)
    for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
        assert re.fullmatch("s" if metric.name.endswith((".duration", ".age")) else r"\{[a-z]+\}", metric.unit)


@pytest.mark.parametrize("tracing", ["flask", "wsgi"])
def test_opentelemetry_describes_each_request_on_its_span(tracing):
    app, exporter, provider = shop(), InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    if tracing == "flask":
        FlaskInstrumentor().instrument_app(app, tracer_provider=provider)
    else:
        app.wsgi_app = OpenTelemetryMiddleware(app.wsgi_app, tracer_provider=provider)
    opentelemetry.instrument(app)
    do_everything(app)
    first, replay, _, reused, _, keyless, unprotected = (
        {name.removeprefix("flask_idem."): value for name, value in span.attributes.items() if "flask_idem" in name}
        for span in exporter.get_finished_spans()
    )
    known = {"key": "k1", "id": first["id"]}
    # Flask's instrumentation ends its span in a teardown, before the claim is settled.
    assert first == {**known, "attempt": 1, **({"outcome": "stored"} if tracing == "wsgi" else {})}
    assert (replay, reused) == ({**known, "outcome": "replayed"}, {**known, "outcome": "key_reused"})
    assert keyless == {"reason": "key_missing"}
    assert (unprotected["reason"], unprotected["operation"]) == ("fail_open", "insert")


@pytest.fixture(params=["prometheus", "opentelemetry"])
def watch(request):
    """``watch(*apps)`` returns a function that scrapes: the values of each metric, under Prometheus's name for it."""
    registry, reader = CollectorRegistry(), InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def scrape():
        found = {family.name: [sample.value for sample in family.samples] for family in registry.collect()}
        if data := reader.get_metrics_data():
            for metric in data.resource_metrics[0].scope_metrics[0].metrics:
                name = metric.name.replace(".", "_") + "_seconds" * (metric.unit == "s")
                found[name] = [getattr(point, "value", None) for point in metric.data.data_points]
        return {name.removeprefix("flask_idem_"): values for name, values in found.items() if values}

    def watch(*apps):
        for app in apps:
            if request.param == "prometheus":
                prometheus.instrument(app, registry=registry)
            else:
                opentelemetry.instrument(app, meter_provider=provider)
        return scrape

    return watch


def test_what_is_only_observed_has_metrics_of_its_own(watch):
    scrape = watch(app := shop(mode="observe"))
    post(app)
    post(app)
    found = {name: values for name, values in scrape().items() if "unknown" not in name and "stuck" not in name}
    assert set(found) == {
        f"observed_{name}" for name in ("claims", "settlements", "duplicates", "claim_duration_seconds")
    }
    assert found["observed_duplicates"][0] == 1


def test_resumed_workflows_and_those_that_wait_for_a_person_are_counted(watch):
    idem = Idempotency(app := Flask("shop"), store="memory://")
    scrape = watch(app)

    @idem.workflow("job", max_attempts=1)
    def job(number: int) -> None:
        step(lambda: 1 / 0, name="fail", repeatable=True)()

    with pytest.raises(WorkflowPending):
        job(1)
    idem.resume(now=True)
    found = wait_until(lambda: (found := scrape()).get("stuck_workflows") == [1] and found)
    assert (found["resumes"][0], found["stuck"][0]) == (1, 1)


def test_the_gauge_counts_killed_requests_that_nobody_retried(watch, store_url):
    scrape = watch(app := shop(store=store_url))
    post(app, key="done")
    for key in ("k1", "k2"):
        with crash(app):
            post(app, key=key)
    if store_url.startswith("memcached"):
        assert [name for name in scrape() if "unknown" in name] == []
    else:
        wait_until(lambda: scrape().get("unknown_keys") == [2])


def test_the_gauges_follow_the_oldest_key(watch, monkeypatch):
    monkeypatch.setattr(counting, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(census, "REST", 0)
    scrape = watch(app := shop())

    def gauges():
        found = scrape()
        return [*found["unknown_keys"], *map(round, found["oldest_unknown_key_age_seconds"])]

    with freeze_time() as clock:
        assert gauges() == [0, 0]
        for key in ("old", "new"):
            with crash(app):
                post(app, key=key)
            clock.tick(100)
        assert gauges() == [2, 200]
        clock.tick(24 * 3600 - 150)
        assert gauges() == [1, 24 * 3600 - 50]


def test_each_app_has_its_gauge_and_one_without_a_store_has_none(watch, caplog):
    apps = [shop(), shop()]
    apps[1].name = "other"
    scrape = watch(*apps)
    wait_until(lambda: scrape().get("unknown_keys") == [0, 0])
    with store_down(apps[0]):
        assert scrape()["unknown_keys"] == [0]
    assert "could not be counted" in caplog.text


def test_a_registry_of_the_apps_own_can_have_the_gauges():
    app, registry = shop(), CollectorRegistry(auto_describe=True)
    registry.register(prometheus.UnknownKeys(app))
    assert list(app.extensions["idem"].keyspace.store.scan("")) == []
    wait_until(lambda: registry.get_sample_value("flask_idem_unknown_keys", {"app": app.name}) == 0)


def test_a_key_under_two_names_counts_once():
    app = shop(prefix="new", previous={"prefix": "old"})
    with crash(app):
        post(app)
    assert wait_until(lambda: counting.count_unknown(app)).keys == 1


def test_one_worker_of_a_fleet_counts_and_no_scrape_waits_for_a_slow_count(monkeypatch):
    monkeypatch.setattr(counting, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(
        census, "time", SimpleNamespace(time=lambda: 0, monotonic=itertools.count(0, 10).__next__)
    )  # 10 s a count
    scans, go_on = [], threading.Event()

    class Huge(MemoryStore):
        def scan(self, prefix):
            scans.append(prefix)
            go_on.wait(60)
            return super().scan(prefix)

    store = Huge()
    fleet = [shop(store=store) for _ in range(3)]
    with freeze_time() as clock:
        assert [counting.count_unknown(app) for app in fleet] == [None] * 3
        wait_until(lambda: scans)
        go_on.set()
        assert wait_until(lambda: counting.count_unknown(fleet[1]))[1:5] == (10, 0, None, 0)
        with crash(fleet[0]):
            post(fleet[0])
        clock.tick(499)
        assert ([counting.count_unknown(app).keys for app in fleet], len(scans)) == ([0] * 3, 1)
        clock.tick(2)
        wait_until(lambda: counting.count_unknown(fleet[2]).keys == 1)


@pytest.mark.parametrize(
    ("extra", "library"),
    [("prometheus", "prometheus_client"), ("opentelemetry", "opentelemetry"), ("openapi", "apispec")],
)
def test_a_missing_library_names_its_extra(extra, library):
    code = f"import sys; sys.modules[{library!r}] = None; import flask_idem.contrib.{extra}"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert f"pip install 'Flask-Idem[{extra}]'" in result.stderr
