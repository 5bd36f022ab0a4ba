"""Where keys are kept. A store's client library is imported only when that store is used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .base import Appointment, Entry, Finding, Store, StoreError, StoreFullError, ValueTooLargeError, Write

if TYPE_CHECKING:
    from .memcached import MemcachedStore
    from .memory import MemoryStore
    from .mongodb import MongoStore
    from .redis import RedisStore
    from .sql.store import SQLAlchemyStore
    from .sqlite import SQLiteStore

__all__ = [
    "Appointment",
    "Entry",
    "Finding",
    "MemcachedStore",
    "MemoryStore",
    "MongoStore",
    "RedisStore",
    "SQLAlchemyStore",
    "SQLiteStore",
    "Store",
    "StoreError",
    "StoreFullError",
    "ValueTooLargeError",
    "Write",
]

_MODULES = {
    "MemcachedStore": ".memcached",
    "MemoryStore": ".memory",
    "MongoStore": ".mongodb",
    "RedisStore": ".redis",
    "SQLAlchemyStore": ".sql.store",
    "SQLiteStore": ".sqlite",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
