"""``@idem.once`` under real Celery and RQ workers. In both, a task's process ends by ``os._exit`` right after it."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import redis
import rq
from celery import Celery
from celery.exceptions import Ignore
from flask import Flask

from flask_idem import Idempotency, IdempotencyError, WorkflowPending, step
from flask_idem.contrib.celery import OnceTask
from tests.support.fixtures import running
from tests.support.gunicorn import ROOT
from tests.support.processes import children, wait_until
from tests.support.servers import RedisServer

CELERY = "worker -c 2 --max-tasks-per-child 1 --without-mingle --without-gossip --without-heartbeat"


class OnCelery:
    def __init__(self, url, command=CELERY):
        self.command = ["-c", f"from tests.support.tasks import *; make_celery().worker_main({command.split()})"]
        self.client = Celery(broker=url, backend=url, set_as_current=False)

    def send(self, task, *args):
        """Returns a function that waits for the result, or for the reason of the refusal."""
        result = self.client.send_task(task, args)

        def outcome():
            try:
                return result.get(60)
            except IdempotencyError as refusal:
                return refusal.reason

        return outcome


class OnRQ:
    def __init__(self, url):
        self.command = ["-m", "rq.cli", "worker", "--with-scheduler", "--url", url]
        self._queue = rq.Queue(connection=redis.Redis.from_url(url))

    def send(self, task, *args):
        job = self._queue.enqueue(f"tests.support.tasks.{task}", *args, retry=rq.Retry(max=2, interval=[0, 3]))

        def outcome():
            wait_until(lambda: job.get_status() in ("finished", "failed"), "the job to end")
            if job.is_finished:
                return job.return_value()
            reasons = {"with other arguments": "key_reused", "may have taken effect": "outcome_unknown"}
            last_line = job.latest_result().exc_string.splitlines()[-1]
            return next((reason for words, reason in reasons.items() if words in last_line), last_line)

        return outcome


@contextmanager
def working(command, **env):
    process = subprocess.Popen([sys.executable, *command], cwd=ROOT, env={**os.environ, **env})
    try:
        yield
    finally:
        # Killed, since RQ does not always stop on a SIGTERM that comes just as a job ends.
        process.send_signal(signal.SIGSTOP)
        for pid in [*children(process.pid), process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


only_on_celery = pytest.mark.parametrize("queue", [OnCelery], indirect=True)


@pytest.fixture(scope="module", params=[OnCelery, OnRQ])
def queue(request):
    with running(RedisServer()) as broker, running(RedisServer()) as store:
        queue, app, client = request.param(broker.url), Flask(__name__), redis.Redis.from_url(broker.url)
        idem = Idempotency(app, store=store.url)

        def key(order):
            with app.app_context():
                return next(key for key in idem.keys(None) if key.key == order)

        queue.key, queue.idem, queue.redis = key, idem, client
        queue.effects = lambda order: [each.decode() for each in client.lrange(f"effects:{order}", 0, -1)]
        queue.kill = lambda order: os.kill(int(wait_until(lambda: client.get(f"pid:{order}"))), signal.SIGKILL)
        with working(queue.command, STORE=store.url, QUEUE=broker.url):
            yield queue


@pytest.mark.parametrize("size", [1, 900_000])
def test_a_message_that_is_delivered_again_runs_once(queue, size):
    deliveries = [queue.send("ship", f"order-{size}", size) for _ in range(3)]
    assert [outcome() for outcome in deliveries] == ["x" * size] * 3
    assert queue.effects(f"order-{size}") == ["pack", "label"]


def test_a_refusal_reaches_the_sender(queue):
    assert [queue.send("ship", "reused", size)() for size in (1, 2)] == ["x", "key_reused"]


def test_a_task_that_is_killed_is_finished_by_its_retry(queue):
    outcome = queue.send("ship", "slow", 1)
    queue.kill("slow")
    assert (outcome(), queue.effects("slow"), queue.key("slow").attempt) == ("x", ["pack", "label", "label"], 2)


def test_a_task_may_be_a_workflow(queue):
    outcome = queue.send("deliver", "slow workflow", 1)
    queue.kill("slow workflow")
    assert (outcome(), queue.effects("slow workflow")) == ("x", ["pack", "label", "label"])


def test_a_killed_task_that_is_not_resumable_waits_for_an_operator(queue):
    outcome = queue.send("ship_at_most_once", "slow too", 1)
    queue.kill("slow too")
    assert (outcome(), queue.effects("slow too")) == ("outcome_unknown", ["pack", "label"])
    queue.idem.settle(queue.key("slow too"), "by hand")
    assert queue.send("ship_at_most_once", "slow too", 1)() == "by hand"


def test_a_result_that_the_store_was_slow_to_take_is_not_lost(queue):
    assert queue.send("ship_at_most_once", "stalled", 1)() == "x"
    assert queue.key("stalled").state == "done"


@only_on_celery
@pytest.mark.parametrize(("ending", "sent"), [("ignore", []), ("replace", ["follow replacement"] * 2)])
def test_a_task_that_is_ignored_or_replaced_is_done(queue, ending, sent):
    chain = queue.client.signature("end_with", (ending, ending)) | queue.client.signature("follow", (ending,))
    chain.freeze()
    for deliveries in (1, 2):
        chain.delay()
        wait_until(lambda count=deliveries: queue.redis.llen(f"states:{ending}") == count, "the task to end", 60)
    assert queue.send("follow", "last", ending)() == "last"
    wait_until(lambda: len(queue.effects(ending)) >= len(sent) + 2)
    assert sorted(queue.effects(ending)) == sorted([ending, *sent, "follow last"])
    assert (queue.redis.lrange(f"states:{ending}", 0, -1), queue.key(ending).state) == ([b"IGNORED"] * 2, "done")


@only_on_celery
@pytest.mark.parametrize("ending", ["retry", "reject"])
def test_a_task_that_asks_for_its_message_again_has_failed(queue, ending):
    assert queue.send("end_with", ending, ending)() == "outcome_unknown"
    assert (queue.effects(ending), queue.key(ending).state) == ([ending], "unknown")


@only_on_celery
@pytest.mark.parametrize(("task", "how"), [("poison", "kill"), ("poison", "exit"), ("poison_workflow", "kill")])
def test_a_task_that_always_kills_its_worker_waits_for_an_operator(queue, task, how):
    order = f"{task} {how}"
    assert [queue.send(task, order)() for _ in range(2)] == ["outcome_unknown"] * 2
    assert (queue.effects(order), queue.key(order).state) == (["pack", *["die"] * 5], "unknown")
    assert task == "poison" or "killed in each of the last 5" in queue.key(order).stuck_reason
    queue.redis.set(f"cured:{order}", 1)
    queue.idem.release(queue.key(order))
    assert (queue.send(task, order)(), queue.effects(order).count("pack")) == ("cured", 1)


def test_ordinary_failures_end_a_row_of_kills():
    idem = Idempotency(Flask(__name__), store="memory://")
    errors = [*[SystemExit] * 4, *[ConnectionError] * 8, *[SystemExit] * 4]

    @Celery(broker="memory://", set_as_current=False).task(base=OnceTask, shared=False)
    @idem.once("unlucky", key=lambda: "one", resumable=True)
    def task() -> str:
        if errors:
            raise errors.pop()
        return "done"

    while errors:
        with pytest.raises(errors[-1]):
            task()
    assert task() == "done"


def test_a_resumer_may_end_a_workflow_with_ignore(caplog):
    idem = Idempotency(Flask(__name__), store="memory://")
    errors = [Ignore("Not needed."), ConnectionError()]

    @step(repeatable=True)
    def ask() -> None:
        raise errors.pop()

    @idem.workflow("ignored", key=lambda: "one")
    def workflow() -> None:
        ask()

    with pytest.raises(WorkflowPending):
        workflow()
    assert [key.state for key in idem.resume(now=True)] == ["done"]
    assert "failed again" not in caplog.text
    with pytest.raises(Ignore, match="Not needed"):
        workflow()


@pytest.mark.parametrize("waits", [1, 6])
def test_waiting_for_a_key_leaves_celery_all_its_retries_in_this_call_and_the_next(waits):
    with running(RedisServer()) as server:
        # One process runs every call, as a lowered max_retries would stay in that process.
        queue = OnCelery(server.url, CELERY.replace("-c 2 --max-tasks-per-child 1", "--pool solo"))
        client = redis.Redis.from_url(server.url)
        idem = Idempotency(app := Flask(__name__), store=server.url)

        @idem.once("flaky", key=lambda order, failures: order, on_error="release")
        def hold_the_key(order, failures) -> int:
            outcomes.append(queue.send("flaky", order, failures))
            wait_until(lambda: int(client.get(f"retried:{order}") or 0) >= waits, "the task to wait", 60)
            raise InterruptedError

        outcomes = []
        with working(queue.command, STORE=server.url, QUEUE=server.url), app.app_context():
            with pytest.raises(InterruptedError):
                hold_the_key("busy", 3)
            assert (outcomes[0](), queue.send("flaky", "later", 3)()) == (4, 4)
            with pytest.raises(ConnectionError):
                queue.send("flaky", "hopeless", 4)()


@pytest.mark.parametrize("call", [lambda task: task(), lambda task: task.apply().get()], ids=["directly", "eagerly"])
def test_outside_a_worker_a_busy_key_is_raised(call):
    idem = Idempotency(app := Flask(__name__), store="memory://")

    @Celery(broker="memory://", set_as_current=False).task(base=OnceTask, shared=False)
    @idem.once("itself", key=lambda: "one")
    def task() -> None:
        task()

    with app.app_context(), pytest.raises(IdempotencyError) as raised:
        call(task)
    assert raised.value.reason == "in_progress"
