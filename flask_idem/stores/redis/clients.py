"""Makes connections with the address and login of a URL or of the app's client, and with the store's timeout."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel

_SENTINEL_PORT = 26379
# Retries, pings and timeouts that the server may relax would outlast the store's timeout. Caching needs protocol 3.
_LEFT_OUT = ("retry", "health_check", "maint", "oss_cluster_maint", "orig_", "cache", "client_cache")


def client_from_url(url: str) -> Any:
    """Connects to nothing. No error quotes the URL."""
    with suppress(ValueError, TypeError, redis.RedisError):
        # urlsplit refuses brackets in a list of hosts.
        parts = urlsplit(url.replace("[", "%5B").replace("]", "%5D"))
        scheme = parts.scheme.replace("valkey", "redis")
        # A password that is not encoded spills into the port or host, which errors quote.
        if scheme == "unix" or "@" not in parts.path + parts.query + parts.fragment:
            if scheme == "redis+sentinel":
                client = _sentinel_client(parts)
            else:
                client = redis.Redis.from_url(scheme + url[len(parts.scheme) :])
            client.connection_pool.make_connection()  # Opens nothing, but refuses an unknown option now.
            return client
    raise ValueError(
        "The Redis URL must be like redis://user:password@host:6379/0 or redis+sentinel://host:26379,host/service/0."
        " Check its port and options, and %-encode its password."
    )


def _sentinel_client(parts: SplitResult) -> Any:
    login, _, hosts = parts.netloc.rpartition("@")
    service, _, db = parts.path.strip("/").partition("/")
    sentinels = [urlsplit(f"//{unquote(host)}") for host in hosts.split(",")]
    addresses = [(each.hostname, each.port or _SENTINEL_PORT) for each in sentinels]
    if not service or not all(host for host, _ in addresses):
        raise ValueError
    options = parse_url(f"redis://{login}@/{int(db or 0)}?{parts.query}")  # type: ignore[no-untyped-call]
    own = {name.removeprefix("sentinel_"): options.pop(name) for name in list(options) if name.startswith("sentinel_")}
    sentinel: Any = Sentinel
    return sentinel(addresses, sentinel_kwargs=own).master_for(unquote(service), **options)


def connect(client: Any, timeout: float, sentinels: object = None) -> Any:
    """A connection with the client's address, login and TLS settings. The client itself is left as it is.

    :param sentinels: For a Sentinel client, what finds the primary in place of the client's own ``Sentinel``.
    """
    pool = client.connection_pool
    settings = _bounded(pool.connection_kwargs, timeout)
    if sentinels:
        settings["connection_pool"] = type(pool)(pool.service_name, sentinels).proxy
    connection = pool.connection_class(**settings)
    connection.connect()
    return connection


def bounded_cluster(client: Any, timeout: float) -> Any:
    """A client for the same Cluster, with the store's timeout. It connects at once."""
    manager = client.nodes_manager
    nodes = [type(node)(node.host, node.port) for node in client.get_nodes()]
    settings = _bounded(client.get_connection_kwargs(), timeout)
    settings.update(decode_responses=False, max_connections=2**31)
    if manager.from_url:  # Its settings are then those of a pool, which the client takes only beside a URL.
        host = f"[{nodes[0].host}]" if ":" in nodes[0].host else nodes[0].host
        settings["url"] = f"redis://{host}:{nodes[0].port}"
    # A map with a gap is refused, since the client would never refresh it for the keys in that gap.
    return type(client)(
        startup_nodes=nodes, address_remap=manager.address_remap, require_full_coverage=True, **settings
    )


def bounded_sentinel(client: Any, timeout: float) -> Any:
    """A client for the same Sentinel, with the store's timeout."""
    pool = client.connection_pool
    settings = _bounded(pool.connection_kwargs, timeout)
    return type(client).from_pool(type(pool)(connection_class=pool.connection_class, **settings))


def _bounded(settings: dict[str, Any], timeout: float) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if not name.startswith(_LEFT_OUT)}
    return {**kept, "socket_timeout": timeout, "socket_connect_timeout": timeout, "protocol": 2}
