"""A client of workers that differ."""

import http.client
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

from tests.support.gunicorn import Gunicorn
from tests.support.orders import Reply, runs
from tests.support.processes import wait_until

ALICE = {"X-API-Key": "alice"}


def workers(app, *arguments, **options):
    call = f"tests.formats.fleet_apps:{app}({', '.join(repr(str(each)) for each in arguments)})"
    return Gunicorn(call, "--preload", "-w", "2", "--threads", "4", **options)


def new_key(start="key"):
    return f"{start}-{uuid4().hex[:8]}"


def exchange(server, path, key, headers):
    """The reply, and the headers that would send its cookies back."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=90)) as connection:
        connection.request(
            "POST", path, '{"tea": 1}', {"Idempotency-Key": key, "Content-Type": "application/json", **headers}
        )
        response = connection.getresponse()
        reply = Reply(response.status, json.load(response), response.getheader("Idempotent-Replayed") == "true")
    cookies = [cookie.partition(";")[0] for cookie in response.headers.get_all("Set-Cookie", [])]
    return reply, {"Cookie": "; ".join(cookies)} if cookies else {}


def post(server, path, key, headers=ALICE):
    return exchange(server, path, key, headers)[0]


def final_reply(server, *request):
    return final_reply_of_any([server], *request)


def final_reply_of_any(servers, *request):
    """Each try goes to the next server, as behind a load balancer."""
    turns = itertools.cycle(servers)

    def try_once():
        reply = post(next(turns), *request)
        return reply.body.get("reason") not in ("in_progress", "store_unavailable") and reply

    return wait_until(try_once, "a final answer")


def runs_of(folder, key):
    return [run for run in runs(folder) if run["key"] == key]


def race(servers, path, keys, *, balanced=False):
    """Sends each key to each server twice, all at once, and gives each key's replies.

    If ``balanced``, a client that is told to try again goes to another server.
    """
    together = threading.Barrier(2 * len(servers))

    def send_all(server):
        others = [other for other in servers if balanced and other is not server]
        replies = []
        for key in keys:
            together.wait(90)
            replies.append(final_reply_of_any([server, *others], path, key))
        return replies

    with ThreadPoolExecutor(together.parties) as pool:
        return dict(zip(keys, zip(*pool.map(send_all, servers * 2), strict=True), strict=True))
