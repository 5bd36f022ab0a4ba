"""Bodies and hang-ups as real servers hand them over."""

import json
import socket
from contextlib import closing
from hashlib import sha256
from http.client import HTTPConnection
from uuid import uuid4

import pytest

from tests.support.apps import LIMIT
from tests.support.gunicorn import Gunicorn
from tests.support.web_servers import FlaskRun

BODIES = "tests.support.apps:bodies()"
HALF_WITH_A_LENGTH = "Content-Length: 10\r\n\r\nhalf"
HALF_IN_CHUNKS = "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"


@pytest.fixture(scope="module", params=["flask run", "sync", "gthread", "gevent"])
def port(request):
    kind = request.param
    with FlaskRun(BODIES) if kind == "flask run" else Gunicorn(BODIES, "-k", kind) as server:
        yield server.port


def post(port, path, key, body=b"", headers=()):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, body, {"Idempotency-Key": key, **dict(headers)})
        response = connection.getresponse()
        return response.status, "Idempotent-Replayed" in response.headers, response.read()


@pytest.mark.parametrize("size", [0, 10, 2**20])
def test_a_chunked_body_is_the_same_as_one_with_a_length(port, size):
    chunks, key = [b"a" * size, b"b" * size], f"chunked-{size}"
    status, _, body = post(port, "/hash", key, iter(chunks))
    assert (status, json.loads(body)["hash"]) == (200, sha256(b"".join(chunks)).hexdigest())
    assert post(port, "/hash", key, b"".join(chunks)) == (200, True, body)
    assert post(port, "/hash", key, iter([*chunks, b"c"]))[0] == 422


def test_a_body_over_the_limit_is_refused_before_it_is_sent(port):
    assert post(port, "/hash", "large", headers={"Content-Length": str(LIMIT + 1)})[0] == 413


def send_and_hang_up(port, key, rest):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as link:
        link.sendall(f"POST /hash HTTP/1.1\r\nHost: 127.0.0.1\r\nIdempotency-Key: {key}\r\n{rest}".encode())
        link.shutdown(socket.SHUT_WR)
        return link.recv(100)


@pytest.mark.parametrize("rest", [HALF_WITH_A_LENGTH, HALF_IN_CHUNKS], ids=["length", "chunks"])
def test_half_a_body_claims_nothing(port, rest):
    key = str(uuid4())
    assert b" 200 " not in send_and_hang_up(port, key, rest)
    assert post(port, "/hash", key, b"half and the rest")[:2] == (200, False)


def test_a_client_that_hangs_up_on_a_stream_gets_all_of_it_on_its_retry(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as link:
        link.sendall(b"POST /drip HTTP/1.1\r\nHost: 127.0.0.1\r\nIdempotency-Key: drip\r\nContent-Length: 0\r\n\r\n")
        assert link.recv(12).endswith(b"200")
    assert post(port, "/drip", "drip") == (200, True, "".join(f"{number} " for number in range(20)).encode())
