from flask import Flask

from flask_idem import Idempotency

UUID_KEY = "5d6f2c1e-8a34-4b7f-9c0d-1e2f3a4b5c6d"


class Counter:
    """A view that says how often it has run."""

    def __init__(self):
        self.count = 0

    def __call__(self, **view_args):
        self.count += 1
        return {"run": self.count}, 201


def make_app(**options):
    app = Flask("shop")
    app.secret_key = "s" * 32
    Idempotency(app, **{"store": "memory://", **options})
    return app


def send(client, path="/", key="k", *, method="POST", headers=(), **request):
    headers = [*dict(headers).items(), *([] if key is None else [("Idempotency-Key", key)])]
    return client.open(path, method=method, headers=headers, **{"buffered": True, **request})


def fate(response):
    """``replayed``, a refusal's reason, or the status of any other answer."""
    if response.headers.get("Idempotent-Replayed") == "true":
        return "replayed"
    return response.json["reason"] if response.mimetype == "application/problem+json" else response.status_code


def twice(client, *args, **kwargs):
    return [fate(send(client, *args, **kwargs)) for _ in range(2)]


def fail():
    raise TimeoutError


def once_then_fine(trouble=fail):
    troubles = [trouble]
    return lambda: troubles and troubles.pop()()
