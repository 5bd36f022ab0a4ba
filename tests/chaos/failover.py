"""What a planned Sentinel failover loses: ``python -m tests.chaos.failover [WAIT_FOR_REPLICAS]``."""

import sys
import time
from collections import Counter

from flask import Flask, request

from flask_idem import Idempotency, idempotent
from flask_idem.stores import RedisStore
from tests.support.topologies import admin, watched

KEYS, PER_SECOND = 300, 20


def measure(wait_for_replicas):
    with watched(3) as servers:
        app, runs = Flask(__name__), Counter()
        Idempotency(app, store=RedisStore(servers.url, wait_for_replicas=wait_for_replicas))

        @app.post("/")
        @idempotent
        def pay():
            runs[request.json] += 1
            return "paid"

        def send(key):
            return app.test_client().post("/", json=key, headers={"Idempotency-Key": f"{key:032}"}).status_code

        sentinel, sent_at, statuses, named_at = admin(servers.sentinel), [], [], None
        start = time.monotonic()
        for key in range(KEYS):
            time.sleep(max(0, start + key / PER_SECOND - time.monotonic()))
            if key == PER_SECOND:
                sentinel.execute_command("SENTINEL", "FAILOVER", "main")
            sent_at.append(time.monotonic())
            statuses.append(send(key))
            _, port = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
            if not named_at and int(port) == servers.replica.port:
                named_at = time.monotonic()
        for key in range(KEYS):
            send(key)

    twice = [sent_at[key] for key in range(KEYS) if runs[key] > 1]
    print(f"{len(twice)} keys ran twice, and {statuses.count(503)} got 503.")
    if twice:
        print(
            f"They span {twice[-1] - twice[0]:.2f} s, to {twice[-1] - named_at:.2f} s after the new primary is named."
        )


if __name__ == "__main__":
    measure(int(sys.argv[1]) if sys.argv[1:] else 0)
