"""What holds under gunicorn holds under uWSGI, waitress and granian."""

import time

import pytest

from tests.support import orders
from tests.support.fixtures import running
from tests.support.orders import LEASE, orders_app, post, runs
from tests.support.proxy import Proxy
from tests.support.web_servers import Granian, Uwsgi, Waitress
from tests.web import test_bodies_and_hang_ups as bodies

SERVERS = {
    "waitress": lambda app: Waitress(app),
    "uwsgi": lambda app: Uwsgi(app, "--processes", "2"),
    # One process each, since a second might still be starting, and would then miss the signal to stop.
    "granian": lambda app: Granian(app),
    "uwsgi-threads": lambda app: Uwsgi(app, "--lazy-apps", "--threads", "4"),
}


@pytest.fixture(params=SERVERS)
def serve(request, start_server, tmp_path):
    return lambda url, **options: start_server(SERVERS[request.param](orders_app(url, tmp_path, **options)))


def test_duplicates_at_once_run_once_and_get_the_replay(serve, new_store_url, tmp_path):
    orders.assert_that_8_at_once_run_once(serve(new_store_url("redis")), tmp_path, 40)


def test_a_view_slower_than_its_lease_is_not_taken_over(serve, new_store_url, tmp_path):
    server = serve(new_store_url("redis"), lease=LEASE, on_crash="rerun")
    orders.assert_that_a_slow_view_keeps_its_key(server, tmp_path)


def test_sigterm_writes_what_is_owed_to_the_store(serve, new_store_url, redis_server, tmp_path):
    url = new_store_url("redis")
    with Proxy(redis_server.port) as proxy:
        server = serve(proxy.reroute(url))
        first = orders.answer_in_an_outage(server, tmp_path, proxy)
        server.terminate()
        time.sleep(1.5)  # A server that does not wait for the write is gone by then.
        proxy.accept()
        server.wait()
    assert post(serve(url)) == first._replace(replayed=True)
    assert len(runs(tmp_path)) == 1


@pytest.mark.parametrize("serve", ["uwsgi", "uwsgi-threads", "granian"], indirect=True)  # waitress does not wait.
def test_a_view_that_sigterm_finds_running_is_finished_and_stored(serve, new_store_url, tmp_path):
    url = new_store_url("redis")
    server = serve(url)
    first = orders.start_waiting_view(server, tmp_path)
    server.terminate()
    time.sleep(1.5)
    (tmp_path / "wait").unlink()
    server.wait()
    assert post(serve(url)) == first.result()._replace(replayed=True)


def test_sigterm_logs_a_write_that_is_lost(serve, new_store_url, redis_server, tmp_path):
    with Proxy(redis_server.port) as proxy:
        server = serve(proxy.reroute(new_store_url("redis")))
        orders.answer_in_an_outage(server, tmp_path, proxy)
        server.terminate()
        server.wait()
    assert "could not be written to the store" in server.log


@pytest.fixture(scope="module", params=[Waitress, Granian, Uwsgi])
def port(request):
    with running(request.param(bodies.BODIES)) as server:
        yield server.port


def only(*servers):
    return pytest.mark.parametrize("port", servers, indirect=True)


def test_a_stream_is_replayed_whole_after_a_hang_up(port):
    bodies.test_a_client_that_hangs_up_on_a_stream_gets_all_of_it_on_its_retry(port)


@only(Waitress, Granian)
@pytest.mark.parametrize("size", [0, 10, 2**20])
def test_a_chunked_body_is_the_same_as_one_with_a_length(port, size):
    bodies.test_a_chunked_body_is_the_same_as_one_with_a_length(port, size)


@only(Uwsgi)
def test_a_chunked_body_that_the_server_hides_is_refused_and_claims_nothing(port):
    # In one piece, since uWSGI hangs up without waiting for a body that it does not read.
    status, _, page = bodies.post(port, "/hash", "hidden", b"3\r\ntea\r\n0\r\n\r\n", {"Transfer-Encoding": "chunked"})
    assert status == 411
    assert b"Content-Length" in page
    assert bodies.post(port, "/hash", "hidden", b"tea")[:2] == (200, False)


def test_half_a_body_with_a_length_claims_nothing(port):
    bodies.test_half_a_body_claims_nothing(port, bodies.HALF_WITH_A_LENGTH)


@only(Waitress, Uwsgi)
def test_half_a_chunked_body_claims_nothing(port):
    bodies.test_half_a_body_claims_nothing(port, bodies.HALF_IN_CHUNKS)


@only(Granian)
def test_half_a_chunked_body_that_the_server_passes_as_whole_never_answers_for_the_whole(port):
    assert b" 200 " in bodies.send_and_hang_up(port, "cut", bodies.HALF_IN_CHUNKS)
    assert bodies.post(port, "/hash", "cut", b"half and the rest")[0] == 422


@only(Granian, Uwsgi)  # waitress takes in the whole body before it calls the app.
def test_a_body_over_the_limit_is_refused_before_it_is_sent(port):
    bodies.test_a_body_over_the_limit_is_refused_before_it_is_sent(port)
