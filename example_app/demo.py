"""Runs the shop under gunicorn, and shows and checks what a retrying client sees."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import IO, Any, NamedTuple
from uuid import uuid4

from flask import Response, request

from . import provider

RACERS = 50
# Both short, so that the demo need not wait long.
LEASE_SECONDS = TIMEOUT_SECONDS = 2
TEA = {"item": "tea", "quantity": 1}
CONFIG = Path(__file__).with_name("gunicorn.conf.py")


class Reply(NamedTuple):
    status: int
    replayed: bool
    body: Any


#: Each happens once, when the provider has made a charge and has yet to answer.
mishaps: list[Callable[[], None]] = []


@contextmanager
def providing() -> Iterator[int]:
    with tempfile.TemporaryDirectory() as home:
        app = provider.create_app(home)

        @app.after_request
        def go_wrong(response: Response) -> Response:
            if request.path == "/charges" and mishaps:
                mishaps.pop()()
            return response

        server = provider.serve(app)
        try:
            yield server.port
        finally:
            server.shutdown()


@contextmanager
def environment(**config: object) -> Iterator[dict[str, str]]:
    """For the processes of a new, empty shop."""
    settings = {f"FLASK_{name}": str(value) for name, value in config.items()}
    with tempfile.TemporaryDirectory() as home:
        yield {**os.environ, **settings, "SHOP_HOME": home, "SHOP_ADMIN_TOKEN": "admin-token"}


@contextmanager
def logging_aside() -> Iterator[IO[str]]:
    """The shop logs each mishap with a traceback. That log is shown only if the demo fails."""
    with tempfile.TemporaryFile("a+") as log:
        try:
            yield log
        except (Exception, SystemExit):
            log.seek(0)
            print(f"\nThe shop's log:\n{log.read()}", file=sys.stderr)
            raise


@contextmanager
def serving(env: dict[str, str], log: IO[str] | None = None) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0), backlog=RACERS * 2) as listener:
        port = listener.getsockname()[1]
        options = ["-c", str(CONFIG), "--preload", "--log-level", "warning", "-b", f"fd://{listener.fileno()}"]
        command = [sys.executable, "-m", "gunicorn", *options, "example_app:create_app()"]
        server = subprocess.Popen(command, env=env, stderr=log, pass_fds=[listener.fileno()])
    try:
        yield port
    finally:
        server.terminate()
        server.wait()


def call(port: int, path: str, order: object = None, key: str | None = None, account: str = "alice") -> Reply:
    headers = {"Authorization": f"Bearer {account}-token", "Content-Type": "application/json"}
    if key:
        headers["Idempotency-Key"] = key
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST" if order else "GET", path, json.dumps(order) if order else None, headers)
        response = connection.getresponse()
        body = json.load(response) if "json" in response.headers["Content-Type"] else response.reason
        return Reply(response.status, "Idempotent-Replayed" in response.headers, body)


def call_until_answered(port: int, key: str) -> Reply:
    """As a client would: a dead worker's key stays ``in_progress`` until its lease has run out."""
    for _ in range(300):
        reply = call(port, "/orders", TEA, key)
        if reply.status != 409 or reply.body["reason"] != "in_progress":
            break
        time.sleep(0.1)
    return reply


def show(title: str, seen: object, as_expected: bool) -> None:
    if isinstance(seen, Reply):
        seen = f"{seen.status}{' Idempotent-Replayed' * seen.replayed} {json.dumps(seen.body)}"
    print(f"\n{title}\n  {seen}", flush=True)
    if not as_expected:
        sys.exit("That is not what should have happened.")


def show_duplicates(port: int) -> None:
    key = str(uuid4())
    first = call(port, "/orders", TEA, key)
    show("A first request places the order.", first, first.status == 201 and not first.replayed)
    again = call(port, "/orders", TEA, key)
    show("Its retry gets the same answer.", again, again == first._replace(replayed=True))
    other = call(port, "/orders", {**TEA, "quantity": 2}, key)
    show("The same key with another order is refused.", other, other.status == 422)
    keyless = call(port, "/orders", TEA)
    show("So is a request without a key.", keyless, keyless.status == 400)


def show_race(port: int) -> None:
    key, start = str(uuid4()), threading.Barrier(RACERS)

    def race(_: int) -> str:
        start.wait()
        reply = call(port, "/orders", TEA, key)
        return f"{reply.status} {reply.body.get('reason') or ('replayed' if reply.replayed else 'ran')}"

    with ThreadPoolExecutor(RACERS) as pool:
        answers = Counter(pool.map(race, range(RACERS)))
    expected = answers["201 ran"] == 1 and answers["201 replayed"] + answers["409 in_progress"] == RACERS - 1
    show(f"{RACERS} duplicates at once: one runs.", dict(answers), expected)
    stats = call(port, "/admin/stats", account="admin").body
    expected = stats == {"orders": 2, "duplicates": RACERS + 1, "cache_failures": 0}
    show("The shop has two orders: the first, and one from the race.", stats, expected)


def show_timeout(port: int) -> None:
    key = str(uuid4())
    mishaps.append(lambda: time.sleep(TIMEOUT_SECONDS * 10))
    first = call(port, "/orders", TEA, key)
    is_pending = first.status == 409 and first.body["reason"] == "in_progress"
    show("The provider charges the card, but answers too late. The checkout is pending, not failed.", first, is_pending)
    again = call(port, "/orders", TEA, key)
    show("The retry carries on, and gets that same charge.", again, is_order(again, 3))


def show_killed_order(port: int, key: str, title: str) -> None:
    mishaps.append(lambda: os.kill(int(request.headers["Shop-Worker"]), signal.SIGKILL))
    try:
        answer: object = call(port, "/orders", TEA, key)
    except ConnectionError as error:
        answer = error
    show(title, answer, isinstance(answer, ConnectionError))


def show_kill(port: int) -> None:
    key = str(uuid4())
    show_killed_order(port, key, "A worker is killed in mid-checkout, just after the charge.")
    again = call_until_answered(port, key)
    show("Another worker finishes the checkout for the retry.", again, is_order(again, 4))


def show_resumer(port: int, env: dict[str, str]) -> None:
    show_killed_order(port, str(uuid4()), "Another is killed, and this time the client never comes back.")
    left = call(port, "/orders/5")
    show("The card is charged, but the order does not say so.", left, left.body["charge"] is None)
    time.sleep(LEASE_SECONDS)  # Until then, the worker might only be slow.
    command = [sys.executable, "-m", "flask", "--app", "example_app", "idem", "resume", "--now"]
    printed = subprocess.check_output(command, env=env, text=True).strip()
    show("`flask idem resume` finishes the checkout.", printed, printed.endswith("attempt 2 finished"))
    order = call(port, "/orders/5")
    show("The order has that charge, and its receipt is sent.", order, order.body["charge"] == "ch_5")


def is_order(reply: Reply, number: int) -> bool:
    return reply.status == 201 and (reply.body["id"], reply.body["charge"]) == (number, f"ch_{number}")


def main() -> None:
    with (
        providing() as provider_port,
        environment(PROVIDER_PORT=provider_port, PROVIDER_TIMEOUT=TIMEOUT_SECONDS, IDEM_LEASE=LEASE_SECONDS) as env,
        logging_aside() as log,
        serving(env, log) as port,
    ):
        for scene in (show_duplicates, show_race, show_timeout, show_kill):
            scene(port)
        if env.get("SHOP_STORE", "").startswith("memcached"):
            print("\nmemcached can't list its keys, so the scene with a resumer is left out.")
        else:
            show_resumer(port, env)
        totals = {"orders": len(call(port, "/orders").body), **call(provider_port, "/totals").body}
        show("Each order has one charge and one email.", totals, len(set(totals.values())) == 1)


if __name__ == "__main__":
    main()
