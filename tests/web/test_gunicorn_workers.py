"""Claims across real gunicorn workers: races, slow views, kills and shutdowns."""

import os
import signal
import time

import pytest

from tests.support import orders
from tests.support.gunicorn import Gunicorn
from tests.support.orders import LEASE, Reply, final_reply, orders_app, post, runs
from tests.support.processes import wait_until
from tests.support.proxy import Proxy


def serve(url, folder, *arguments, **options):
    return Gunicorn(orders_app(url, folder, **options), "-t", "120", *arguments)


def test_200_keys_sent_8_times_at_once_run_200_times(shared_store_url, tmp_path):
    with serve(shared_store_url, tmp_path, "-w", "4", "--threads", "4", "--preload") as server:
        orders.assert_that_8_at_once_run_once(server, tmp_path, 200)
    assert len({run["pid"] for run in runs(tmp_path)}) > 1


@pytest.mark.parametrize(
    ("worker", "store"), [("sync", "sqlite"), ("sync", "memcached"), ("gevent", "redis"), ("gevent", "postgresql")]
)
def test_a_view_slower_than_its_lease_is_not_taken_over(worker, store, new_store_url, tmp_path):
    with serve(new_store_url(store), tmp_path, "-w", "2", "-k", worker, lease=LEASE, on_crash="rerun") as server:
        orders.assert_that_a_slow_view_keeps_its_key(server, tmp_path)


@pytest.fixture
def after_a_kill(new_store_url, tmp_path):
    """Kills a worker in its view, and returns the first final reply to a retry, and the next."""

    def kill_and_retry(store, **options):
        with serve(new_store_url(store), tmp_path, "-w", "2", "--preload", lease=LEASE, **options) as server:
            first = orders.start_waiting_view(server, tmp_path)
            os.kill(runs(tmp_path)[0]["pid"], signal.SIGKILL)
            with pytest.raises(ConnectionError):
                first.result()
            return final_reply(server), final_reply(server)

    return kill_and_retry


@pytest.mark.parametrize("store", ["sqlite", "memcached"])
def test_a_killed_worker_leaves_the_outcome_unknown(store, after_a_kill, tmp_path):
    retry, later = after_a_kill(store)
    assert (retry.status, retry.body["reason"]) == (409, "outcome_unknown")
    assert later == retry
    assert len(runs(tmp_path)) == 1


@pytest.mark.parametrize(
    ("store", "options"), [("redis", {"on_crash": "rerun"}), ("mariadb", {"recover": "run again"})]
)
def test_a_killed_workers_request_runs_again_where_the_app_says_so(store, options, after_a_kill, tmp_path):
    retry, later = after_a_kill(store, **options)
    assert [run["attempt"] for run in runs(tmp_path)] == [1, 2]
    assert retry == Reply(201, runs(tmp_path)[1], replayed=False)
    assert later == retry._replace(replayed=True)


def test_recover_answers_for_a_killed_worker(after_a_kill, tmp_path):
    retry, later = after_a_kill("postgresql", recover="found")
    assert retry == later == Reply(201, {"recovered": "k"}, replayed=True)
    assert len(runs(tmp_path)) == 1


@pytest.mark.parametrize(
    ("worker", "store"), [("sync", "redis"), ("gevent", "redis"), ("gthread", "postgres"), ("gevent", "postgres")]
)
def test_a_clean_shutdown_writes_what_it_owes_the_store(worker, store, request, new_store_url, tmp_path):
    url = new_store_url("postgresql" if store == "postgres" else store)
    port = request.getfixturevalue(f"{store}_server").port
    with Proxy(port) as proxy, serve(proxy.reroute(url), tmp_path, "-k", worker) as server:
        first = orders.answer_in_an_outage(server, tmp_path, proxy)
        # The store comes back only once the worker is on its way out, so nothing but the flush can write.
        server.process.terminate()
        wait_until(lambda: "Worker exiting" in server.log, "the worker to stop serving")
        time.sleep(0.5)
        proxy.accept()
        server.process.wait(60)

    with serve(url, tmp_path) as server:
        assert post(server) == first._replace(replayed=True)
    assert len(runs(tmp_path)) == 1
