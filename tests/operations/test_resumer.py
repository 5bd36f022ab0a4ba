"""A resumer that nothing holds up."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from flask_idem import WorkflowPending, current_claim, step
from flask_idem.core.keeper import current_keeper
from flask_idem.operations import resumer as resuming
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash
from tests.functions.market import DeclinedError, Market
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.servers import RedisServer


def jobs(market, work, count=0, **options):
    """A workflow whose step fails at first, and then does ``work(number)``."""

    @step(repeatable=True, name="work")
    def do(number):
        if current_claim.attempt == 1:
            raise ConnectionError
        return work(number)

    job = market.idem.workflow("job", **options)(lambda number: do(number))
    for number in range(count):
        with suppress(WorkflowPending):
            job(number)
    return job


def test_the_longest_due_goes_first_on_every_store(store_url):
    market = Market(store_url)
    jobs(market, lambda number: number, 5)
    if not store_url.startswith("memcached"):
        assert market.idem.resume() == []
        assert [key.result for key in market.idem.resume(now=True)] == [0, 1, 2, 3, 4]
        assert market.app.extensions["idem"].keyspace.due.within() == []


def test_it_makes_as_many_attempts_at_once_as_it_may(market):
    together, running, most = threading.Barrier(3, timeout=60), set(), []

    def work(number):
        running.add(number)
        together.wait()
        most.append(len(running))
        running.discard(number)

    jobs(market, work, 9)
    assert [key.state for key in market.idem.resume(now=True, concurrency=3)] == ["done"] * 9
    assert max(most) == 3


def test_one_that_hangs_holds_up_no_other(market):
    others = threading.Semaphore(0)
    jobs(market, lambda number: others.release() if number else all(others.acquire(timeout=60) for _ in range(20)), 21)
    assert market.cli("resume", "--now").exit_code == 0
    assert [key.result for key in market.idem.keys("done") if key.result] == [True]


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
def test_nothing_that_one_raises_stops_the_others(market, error):
    def work(number):
        if number == 0:
            raise error

    jobs(market, work, 2)
    assert market.resume() == ["unknown", "done"]


def test_a_look_reads_no_record_that_is_finished_stuck_or_in_a_pause(market, clock):
    charge = market.step("charge")
    stuck = market.idem.workflow("stuck")(lambda number: charge())
    for number in range(20):
        stuck(-number - 1)
        with crash(market.app, "inside", step="charge"):
            stuck(number)
    market.idem.resume()
    job = jobs(market, lambda number: 1 / 0, 20)
    clock.tick(11)
    assert len(market.idem.resume()) == 20
    with suppress(WorkflowPending):
        job(99)
    clock.tick(11)
    names, read = set(), MemoryStore.read
    with patch.object(MemoryStore, "read", lambda store, name: names.add(name) or read(store, name)):
        [key] = market.idem.resume()
    assert names & {each.id for each in market.idem.keys(None)} == {key.id}


def test_stuck_makes_one_more_attempt_only_where_that_is_safe(market):
    charge, mail = market.step("charge", repeatable=True), market.step("mail")

    def declining(order):
        charge()
        raise DeclinedError

    tired = [market.idem.workflow(name, max_attempts=1)(lambda order: charge()) for name in ("tired", "tired too")]
    with suppress(DeclinedError):
        market.idem.workflow("seen")(declining)(1)
    with crash(market.app, "inside", step="mail"):
        market.idem.workflow("cut off")(lambda order: mail())(1)
    market.down = {"charge"}
    for workflow in tired:
        with suppress(WorkflowPending):
            workflow(1)
    market.resume()
    market.down.clear()

    def attempted(*words):
        return [line.partition(" idem:")[0] for line in market.cli("resume", *words).stdout.splitlines()]

    assert attempted("--now") == []
    assert attempted("--stuck", "--workflow", "tired") == ["tired"]
    assert attempted("--stuck") == ["tired too"]
    assert attempted(market.key("seen").id) == ["seen"]
    refused = market.cli("resume", market.key("cut off").id)
    assert (refused.exit_code, "'mail' was cut off" in refused.output, market.calls["mail"]) == (1, True, 1)
    assert market.cli("resume", market.key("tired").id).exit_code == 0


@pytest.mark.parametrize("words", [["--stuck", "--watch"], ["--workflow", "job"], ["--concurrency", "0"]])
def test_options_that_make_no_sense_are_refused(market, words):
    assert market.cli("resume", *words).exit_code == 2


def test_an_attempt_that_lasts_ten_leases_is_logged_and_counted(market, caplog):
    def hang(number):
        [key] = wait_until(lambda: [key for key in market.idem.keys(stuck=True) if key.state == "running"])
        return key.stuck_reason

    jobs(market, hang, 1, lease=0.05)
    [key] = market.idem.resume(now=True)
    assert ("may be hanging" in key.result, key.is_stuck, caplog.text.count("may be hanging")) == (True, False, 1)


def test_after_a_stop_and_its_grace_no_new_step_begins(market, monkeypatch):
    monkeypatch.setattr(resuming, "GRACE_SECONDS", -1)
    resumer = resuming.Resumer(market.app.extensions["idem"])
    first, second = step(resumer.stop, name="first"), market.step("second")
    with crash(market.app, "before"):
        market.idem.workflow("job", max_attempts=1)(lambda number: first() or second())(1)
    [key] = (work() for _, work in resumer.due_jobs(now=True))
    assert ([step.state for step in key.steps], key.is_stuck) == (["finished"], False)
    assert [key.state for key in wait_until(market.idem.resume)] == ["done"]


@pytest.mark.parametrize("noticed_by", ["a renewal", "the ending"])
def test_a_workflow_is_found_after_redis_has_restarted_empty(start_server, noticed_by):
    server = start_server(RedisServer())
    market = Market(server.url, lease=0.3 if noticed_by == "a renewal" else 30)
    large, mail = step(lambda: market.calls.update(["large"]) or "x" * 5000, name="large"), market.step("mail")

    @step(repeatable=True)
    def restart():
        if current_claim.attempt == 1:
            server.flush()
            if noticed_by == "a renewal":
                wait_until(market.app.extensions["idem"].keyspace.due.within)

    with pytest.raises(WorkflowPending):
        market.idem.workflow("job")(lambda number: [large(), restart(), mail()][-1])(1)
    current_keeper().flush()
    assert (market.resume(), market.calls) == (["done"], {"large": 1, "mail": 1})


def waiting_app(folder):
    """Its step says that it has begun, and then waits for a file."""
    market = Market(f"sqlite:///{folder}/keys.sqlite3")

    @step
    def wait():
        Path(folder, "began").touch()
        deadline = time.monotonic() + 60
        while not Path(folder, "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    market.app.market = market
    market.job = market.idem.workflow("job")(lambda number: wait())
    return market.app


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--watch"]], ids=["one look", "watching"])
@pytest.mark.parametrize(("number", "times"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_lets_the_running_step_finish_and_a_second_does_not(tmp_path, words, number, times):
    market = waiting_app(tmp_path).market
    for job in 1, 2:
        with crash(market.app, "before"):
            market.job(job)
    app = f"tests.operations.test_resumer:waiting_app({str(tmp_path)!r})"
    command = [sys.executable, "-m", "flask", "--app", app, "idem", "resume", "--now", "--concurrency", "1", *words]
    with subprocess.Popen(command, cwd=ROOT) as resumer:
        try:
            wait_until((tmp_path / "began").exists)
            resumer.send_signal(number)
            if times == 2:
                assert wait_until(lambda: resumer.send_signal(number) or resumer.poll()) == -number
                return
            time.sleep(0.3)  # A process that the signal would end has ended by now.
            (tmp_path / "go").touch()
            assert resumer.wait(60) == 0
        finally:
            resumer.kill()
    assert sorted((key.state, key.attempt) for key in market.idem.keys(None)) == [("done", 2), ("unknown", 1)]
