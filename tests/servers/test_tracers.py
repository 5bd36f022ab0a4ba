"""Datadog, Sentry and OpenTelemetry, which wrap Flask's methods and views. None sends anywhere but to the test."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from threading import Thread

import pytest

from tests.support.gunicorn import ROOT
from tests.support.programs import in_ci


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(self.path.encode() + self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_PUT = do_POST


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.received = []
        Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("tracer", "module", "sign"),
    [
        # Datadog names its span around a view after the endpoint, so this shows that its wrapper still runs.
        ("datadog", "ddtrace", b"\xb0orders.blueprint\xa8resource"),
        ("sentry", "sentry_sdk", b"/api/1/envelope/"),
        ("opentelemetry", "opentelemetry", b"POST /blueprint"),
    ],
    ids=["datadog", "sentry", "opentelemetry"],
)
def test_every_way_to_declare_works_under_a_tracer(collector, tracer, module, sign):
    if not in_ci() and not find_spec(module):
        pytest.skip(f"{module} is not installed")
    url = f"http://127.0.0.1:{collector.server_port}"
    command = [sys.executable, "-m", "tests.servers.traced", tracer, url]
    if tracer == "datadog":
        command.insert(0, Path(sys.executable).with_name("ddtrace-run"))
    # Nothing is inherited, so no proxy or real account of the machine's is used.
    environment = {
        "DD_TRACE_AGENT_URL": url,
        "DD_DOGSTATSD_URL": url.replace("http", "udp"),
        "DD_TRACE_API_VERSION": "v0.4",
        "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
        "DD_REMOTE_CONFIGURATION_ENABLED": "false",
        "DD_CRASHTRACKING_ENABLED": "false",
    }
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=120)

    assert done.returncode == 0, done.stderr.decode()
    # The first try, its retry, a retry after the caller has lost a role, and the number of runs.
    assert json.loads(done.stdout) == {
        "/health": [200],
        "/blueprint": [201, "replayed", 403, 1],
        "/cover": [201, "replayed", 403, 1],
        "/observed": [201, 201, 403, 2],
        "/class": [201, "replayed", 403, 1],
        "/below": [201, "replayed", 403, 1],
        "/above": [201, "replayed", 403, 1],
        "/outer": [201, "duplicate", "duplicate", 1],
    }
    assert sign in b"".join([*collector.received, done.stderr])
