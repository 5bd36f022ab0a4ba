"""A gevent timeout that falls while a finished response is on its way to the store must not lose it."""

import subprocess
import sys

import pytest

from tests.support.gunicorn import ROOT

SERVERS = {"postgresql": "postgres_server", "redis": "redis_server", "memcached": "memcached_server"}


@pytest.mark.parametrize(
    ("store", "scene"),
    [
        ("postgresql", "while_writing"),
        *((store, "while_connecting") for store in SERVERS),
        *((store, scene) for store in ("redis", "memcached") for scene in ("in_the_next_request", "in_a_receiver")),
    ],
)
def test_a_response_outlives_a_gevent_timeout(store, scene, new_store_url, request):
    url, port = new_store_url(store), request.getfixturevalue(SERVERS[store]).port
    # gevent must patch the standard library before anything else is imported.
    program = "from gevent import monkey; monkey.patch_all(); from tests.support import timeouts; timeouts.main()"
    command = [sys.executable, "-c", program, scene, url, str(port)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
