"""The latency added to a bare view, beside the peers."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

from tests.support.servers import MariaDBServer, MemcachedServer, PostgresServer, RedisServer

from . import apps, floors, logins, peers
from .bodies import escaped_json, exponents_json, order_json, string_json
from .delay import delayed
from .tables import Table, beside
from .timing import Call, added, medians

SMALL = Call(order_json(300))
LARGER = {
    ("100 KB", "small"): Call(order_json(10**5)),
    ("1 MB", "small"): Call(order_json(10**6)),
    ("100 KB of exponents", "small"): Call(exponents_json(10**5)),
    ("1 MB in one string", "small"): Call(string_json(10**6)),
    ("1 MB of escaped text", "small"): Call(escaped_json(10**6)),
    ("300 B", "500 KiB"): Call(order_json(300), "/receipts"),
}
LOGINS = {"API key": logins.api_key, "Flask-Login": logins.session, "JWT": logins.jwt}


def caches(seconds: float) -> Iterator[Table]:
    with ExitStack() as stack:
        redis, memcached = stack.enter_context(RedisServer()), stack.enter_context(MemcachedServer("-m", "2000"))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {"Redis": redis.url, "memcached": memcached.url, "SQLite": f"sqlite:///{folder}/keys.sqlite3"}
        contenders = peers.on_redis(redis.url) | {name: apps.ours(url) for name, url in urls.items()}
        times = added(contenders | {"floor": floors.redis(redis.url)}, SMALL, seconds * 2)
        charted = {name: times[name] for name in (*urls, *peers.NAMES)}
        yield Table("small", ["", *times], list(beside(times, peers.NAMES)), charted)
        rows = []
        for case, call in LARGER.items():
            rows += beside(added(contenders, call, seconds, batch=5), peers.NAMES, *case)
            redis.flush()
            memcached.flush()
        yield Table("large", ["request", "response", "", *contenders], rows)


def callers(seconds: float) -> Iterator[Table]:
    rows = []
    with RedisServer() as redis:
        for name, make in LOGINS.items():
            login = make()
            contenders = peers.on_redis(redis.url, login) | {"Flask-Idem": apps.ours(redis.url, login=login)}
            rows += beside(added(contenders, Call(SMALL.body, headers=login.headers), seconds), peers.NAMES, name)
        contenders = peers.on_redis(redis.url) | {"Flask-Idem": apps.ours(redis.url, scope=logins.TOKEN.caller)}
        rows += beside(added(contenders, SMALL, seconds), peers.NAMES, "scope function")
    yield Table("callers", ["caller", "", *contenders], rows)


def distant(seconds: float) -> Iterator[Table]:
    with RedisServer() as redis, delayed(redis.port, 0.001) as port:
        url = redis.url.replace(str(redis.port), str(port))
        times = added(peers.on_redis(url) | {"Flask-Idem": apps.ours(url)}, SMALL, seconds)
    yield Table("distant", ["", *times], list(beside(times, peers.NAMES)))


def databases(seconds: float) -> Iterator[Table]:
    with PostgresServer() as postgres, MariaDBServer() as mariadb:
        servers, url = {"PostgreSQL": postgres, "MariaDB": mariadb}, postgres.create_database()
        contenders = {"bare": apps.bare(), "idemkit": peers.idemkit(url)}
        contenders |= {name: apps.ours(server.create_database()) for name, server in servers.items()}
        times = added(contenders | {"floor": floors.postgresql(url)}, SMALL, seconds)
        yield Table("databases", ["", *times], list(beside(times, ["idemkit"])))

        rows = []
        for name, server in servers.items():
            url = server.create_database()
            modes = {f"`transaction={mode}`": apps.writing(url, transaction=mode) for mode in (False, True)}
            times = added({"bare": apps.writing(url), **modes}, SMALL, seconds)
            first, _ = beside(times, ["`transaction=False`"], name)
            rows += first, [name, "replay", *(each.replay for each in times.values())]
        yield Table("transactions", ["database", "", *times], rows)


def uncovered(seconds: float) -> Iterator[Table]:
    rows = []
    for count in (10, 2000):
        # Several of each, since two equal apps can differ by as much as is being measured.
        contenders = {f"b{n}": apps.bare() for n in range(4)} | {f"o{n}": apps.ours("memory://") for n in range(4)}
        for app in contenders.values():
            app.protected = False
            for number in range(count - 3):
                app.add_url_rule(f"/{number}", f"e{number}", app.view_functions["covered"], methods=["POST"])
        times = medians(contenders, Call(b"", "/open"), seconds)
        bare, ours = (sum(sum(pair) for name, pair in times.items() if name[0] == kind) / 8 for kind in "bo")
        rows.append([f"{count:,}", f"{bare:.1f}", f"{ours - bare:.1f}"])
    yield Table("uncovered", ["routes", "bare", "added"], rows)
