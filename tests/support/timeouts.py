"""Requests that a gevent timeout interrupts while the store is stalled, for a process that gevent has patched."""

import sys
from contextlib import contextmanager, suppress

import gevent
from flask import Flask, request

from flask_idem import Idempotency, idempotent, signals
from flask_idem.stores.urls import store_from_url

from .processes import wait_until
from .proxy import Proxy


class Shop:
    def __init__(self, url, proxy):
        self.proxy, self.runs = proxy, []
        self.app = app = Flask(__name__)
        app.secret_key = "timeouts"
        self.store = store_from_url(proxy.reroute(url), app.instance_path)
        Idempotency(app, store=self.store)

        @app.post("/orders")
        @idempotent(lease=5)
        def order():
            self.runs.append(key := request.headers["Idempotency-Key"])
            request.environ["shop.in_view"]()
            return {"order": key}, 201

    def post(self, key, in_view=lambda: None):
        headers = {"Idempotency-Key": key, "X-API-Key": "ann"}
        return self.app.test_client().post("/orders", headers=headers, environ_base={"shop.in_view": in_view})

    def final_answer(self, key):
        def ask():
            answer = self.post(key)
            return answer.json.get("reason") not in ("in_progress", "store_unavailable") and answer

        return wait_until(ask, "a final answer")


@contextmanager
def timing_out():
    """Gives a timeout for the block to start. It is due at once, so it falls in the very next wait."""
    timeout = gevent.Timeout(0.001)
    try:
        yield timeout
    except gevent.Timeout as error:
        assert error is timeout
    else:
        raise AssertionError("Nothing was interrupted.")
    finally:
        timeout.close()


def while_writing(shop, key):
    with timing_out() as timeout:
        shop.post(key, lambda: (shop.proxy.stall(), timeout.start()))


def while_connecting(shop, key):
    """Redis and memcached wait for nothing on an open connection."""
    with timing_out() as timeout:
        shop.post(key, lambda: (shop.store.close(), shop.proxy.stall(), timeout.start()))


def in_the_next_request(shop, key):
    """The next request on the connection is the one to learn what became of the write."""
    assert shop.post(key, shop.proxy.stall).status_code == 201
    with timing_out() as timeout:
        timeout.start()
        shop.post(f"after-{key}")


def in_a_receiver(shop, key):
    """The app hears that the write was not confirmed, and its receiver is slow."""
    assert shop.post(key, shop.proxy.stall).status_code == 201
    caller = gevent.getcurrent()

    def report(sender, event):
        # Now and then a background greenlet hears first. No request's timeout can fall there.
        if gevent.getcurrent() is caller:
            with gevent.Timeout(0.001):
                gevent.sleep(30)

    with signals.cache_failed.connected_to(report), suppress(gevent.Timeout):
        shop.proxy.cut()
        shop.post(f"after-{key}")


def main():
    scene, url, port = sys.argv[1:]
    with Proxy(int(port)) as proxy:
        shop = Shop(url, proxy)
        for key in "abc":
            assert shop.final_answer(f"before-{key}").status_code == 201  # So that a connection is open.
            shop.store.collect()
            globals()[scene](shop, key)
            proxy.resume()
            answer = shop.final_answer(key)
            assert (answer.status_code, answer.json) == (201, {"order": key}), answer.json
            assert shop.runs.count(key) == 1
