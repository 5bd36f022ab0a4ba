"""The same view behind each peer, which scopes the key by caller and path, and compares the JSON body."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from flask import Response, current_app, request

from .apps import Shop, View, bare
from .logins import TOKEN, Login

NAMES = ("idemkit", "Powertools", "exactly-once")


def on_redis(url: str, login: Login = TOKEN) -> dict[str, Shop]:
    apps = (make(url, login) for make in (idemkit, powertools, exactly_once))
    return {"bare": bare(login=login), **dict(zip(NAMES, apps, strict=True))}


def idemkit(url: str, login: Login = TOKEN) -> Shop:
    from idemkit import HttpConfig
    from idemkit.adapters.wsgi import WSGIIdempotencyMiddleware
    from idemkit.backends import mongo, postgres, redis

    if url.startswith("postgresql"):
        url = url.replace("+psycopg", "")
        asyncio.run(postgres.init_pg(url))
    backends = {"redis": redis.RedisBackend, "postgresql": postgres.PostgresBackend, "mongodb": mongo.MongoBackend}
    backend = backends[url.partition(":")[0]].from_url(url)
    credential = next(iter(login.headers)).lower()
    config = HttpConfig(scope=lambda request: request.headers[credential])
    if login is TOKEN:
        app = bare(protect=lambda view: view)
        app.wsgi_app = WSGIIdempotencyMiddleware(app.wsgi_app, backend=backend, config=config)
        return app

    # Around the whole app, its replays would skip the check of the caller that the others make.
    def protect(view: View) -> View:
        def inner(environ: dict[str, Any], start_response: Any) -> Any:
            request.environ["wsgi.input"] = environ["wsgi.input"]
            return current_app.make_response(view())(environ, start_response)

        middleware = WSGIIdempotencyMiddleware(inner, backend=backend, config=config)
        return lambda: Response.from_app(middleware, request.environ)

    return bare(protect=protect, login=login)


def powertools_decorator(url: str) -> Callable[[Any], Any]:
    """For a function of ``call={"key": ..., "body": ...}``."""
    import redis
    from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
    from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

    config = IdempotencyConfig(event_key_jmespath="key", payload_validation_jmespath="body")
    config.register_lambda_context(SimpleNamespace(get_remaining_time_in_millis=lambda: 30_000))
    layer = CachePersistenceLayer(client=redis.from_url(url, decode_responses=True))
    return idempotent_function(data_keyword_argument="call", persistence_store=layer, config=config)


def powertools(url: str, login: Login = TOKEN) -> Shop:
    def protect(view: View) -> View:
        once = powertools_decorator(url)(lambda call: view())
        return lambda: tuple(once(call={"key": scoped_key(login), "body": request.get_json()}))

    return bare(protect=protect, login=login)


def exactly_once(url: str, login: Login = TOKEN) -> Shop:
    from exactly_once import Store, once

    def protect(view: View) -> View:
        guarded = once(Store.redis(url), key=lambda: scoped_key(login), fingerprint=lambda: request.get_json())(view)
        return lambda: tuple(guarded())

    return bare(protect=protect, login=login)


def scoped_key(login: Login) -> str:
    return f"{login.caller()}:{request.path}:{request.headers['Idempotency-Key']}"
