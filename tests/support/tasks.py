"""Tasks for real Celery and RQ workers. Each effect is an entry in a list on the queue's Redis."""

import os
import signal
import sys
import time

import redis
from flask import Flask

from flask_idem import Idempotency, step

app = Flask(__name__)
idem = Idempotency(app, store=os.environ["STORE"], lease=2)
queue = redis.Redis.from_url(os.environ["QUEUE"])


@step
def pack(order):
    queue.rpush(f"effects:{order}", "pack")


@step(repeatable=True)
def label(order):
    if queue.rpush(f"effects:{order}", "label") == 2 and order.startswith("slow"):
        queue.set(f"pid:{order}", os.getpid())
        time.sleep(60)


def work(order, size):
    pack(order)
    label(order)
    if order == "stalled":  # For longer than the store's timeout, so that the first try to finish fails.
        redis.Redis.from_url(os.environ["STORE"]).client_pause(1500)
    return "x" * size


@idem.once("ship", key=lambda order, size: order, resumable=True)
def ship(order, size) -> str:
    return work(order, size)


@idem.once("ship-at-most-once", key=lambda order, size: order)
def ship_at_most_once(order, size) -> str:
    return work(order, size)


@idem.workflow("deliver", key=lambda order, size: order)
def deliver(order: str, size: int) -> str:
    return work(order, size)


@idem.once("flaky", key=lambda order, failures: order, on_error="release")
def flaky(order, failures) -> int:
    tries = queue.rpush(f"effects:{order}", "try")
    if tries <= failures:
        raise ConnectionError
    return tries


@step(repeatable=True)
def die(order):
    queue.rpush(f"effects:{order}", "die")
    if not queue.exists(f"cured:{order}"):
        sys.exit(1) if "exit" in order else os.kill(os.getpid(), signal.SIGKILL)


@idem.once("poison", key=lambda order: order, resumable=True, lease=1)
def poison(order) -> str:
    pack(order)
    die(order)
    return "cured"


@idem.workflow("poison-workflow", key=lambda order: order, lease=1)
def poison_workflow(order: str) -> str:
    pack(order)
    die(order)
    return "cured"


def follow(result, order):
    queue.rpush(f"effects:{order}", f"follow {result}")
    return result


@idem.once("end-with", key=lambda task, order, ending: order, fingerprint=False)
def end_with(task, order, ending) -> str:
    from celery.exceptions import Ignore, Reject

    queue.rpush(f"effects:{order}", ending)
    if ending == "replace":
        return task.replace(task.app.signature("follow", ("replacement", order)))
    if ending == "retry":
        raise task.retry(countdown=0)
    raise Ignore if ending == "ignore" else Reject(requeue=True)


def make_celery():
    from celery import Celery, signals

    from flask_idem.contrib.celery import OnceTask

    celery = Celery(broker=os.environ["QUEUE"], backend=os.environ["QUEUE"])
    for task in (ship, ship_at_most_once, deliver, poison, poison_workflow):
        celery.task(task, name=task.__name__, base=OnceTask, default_retry_delay=0.3)
    celery.task(flaky, name="flaky", base=OnceTask, default_retry_delay=0.05, autoretry_for=[Exception], max_retries=3)
    celery.task(follow, name="follow")
    celery.task(end_with, name="end_with", base=OnceTask, bind=True)
    signals.task_postrun.connect(lambda args, state, **_: queue.rpush(f"states:{args[0]}", state or ""), weak=False)
    signals.task_retry.connect(lambda request, **_: queue.incr(f"retried:{request.args[0]}"), weak=False)
    return celery
