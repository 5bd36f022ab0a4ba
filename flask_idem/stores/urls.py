"""A store from its URL. Only that store's client library is imported."""

from __future__ import annotations

import re
from pathlib import Path

from .. import stores
from .base import Store

_EXAMPLES = (
    "memory://, sqlite:///path, memcached://host:port, redis://host:port/0, mongodb://host/db or an SQLAlchemy URL"
)
_REDIS = ("redis", "rediss", "valkey", "valkeys", "unix")
#: By the part of the scheme before any "+".
_FAMILIES = ("memory", "sqlite", "memcached", "mongodb", *_REDIS, "postgresql", "postgres", "mysql", "mariadb", "mssql")
_TLS_OPTIONS = {"": False, "tls=false": False, "tls=0": False, "tls=true": True, "tls=1": True}


def _build(scheme: str, rest: str, instance_path: str) -> Store:
    family = scheme.partition("+")[0]
    if family == "memory":
        return stores.MemoryStore()
    if family in _REDIS:
        return stores.RedisStore(f"{scheme}://{rest}")
    if family == "mongodb":
        return stores.MongoStore(f"{scheme}://{rest}")
    if family == "memcached":
        servers, _, query = rest.partition("?")
        if scheme != family or query.lower() not in _TLS_OPTIONS:
            raise ValueError("It must be like memcached://host:port,host:port, and its only option is ?tls=true")
        return stores.MemcachedStore(servers.rstrip("/"), tls=_TLS_OPTIONS[query.lower()])
    if scheme == "sqlite":  # With a driver's name, it is SQLAlchemy's.
        if not rest.startswith("/") or rest in ("/", "/:memory:") or "?" in rest:
            raise ValueError(
                "It must name a file, with no options: sqlite:///in-the-instance-folder or sqlite:////absolute"
            )
        return stores.SQLiteStore(Path(instance_path, rest[1:]))
    return stores.SQLAlchemyStore(f"{scheme}://{rest}")


def store_from_url(url: str, instance_path: str) -> Store:
    """Connects to nothing. No error repeats the URL, which may hold a password."""
    match = re.fullmatch(r"([A-Za-z][\w+]*)://(.*)", url.strip())
    if match is None:
        raise ValueError(f"must be a Store or a URL: {_EXAMPLES}")
    scheme = match[1].lower()
    if scheme.partition("+")[0] not in _FAMILIES:
        raise ValueError(f"has the unknown scheme {scheme!r}: use {_EXAMPLES}")
    try:
        return _build(scheme, match[2], instance_path)
    except ImportError:
        raise
    except ValueError as error:  # The stores word these themselves.
        problem = str(error).rstrip(".")
    except Exception as error:
        problem = f"Check its host, port and options, and %-encode its password ({type(error).__name__})"
    # Raised out here so that a parser's error, which may quote the password, is not even its context.
    raise ValueError(f"is not a usable {scheme} URL. {problem}")
