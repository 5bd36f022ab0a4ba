"""What a server's refusals and settings mean."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..base import Finding, StoreError, StoreFullError
from ..pool import is_a

NO_SCRIPTS = "Redis can't record a response: that takes version 7 or later, and a user who may run EVAL. It says: {}"
_CLUSTER = "RedisStore(RedisCluster(host, port))"

#: :func:`judge` takes the replies to these.
QUESTIONS = ("EVAL", "#!lua flags=allow-oom\nreturn 1", 0), ("INFO",), ("CLUSTER", "SLOTS")


class ReplicaError(StoreError):
    """After a failover, open connections stay on the old primary."""


def refusal(error: Exception) -> Exception:
    """The exception to return as a refused command's reply. Raises if the connection is of no more use."""
    if is_a(error, "ReadOnlyError"):
        raise ReplicaError("This Redis is a read-only replica. Use the primary's address.") from error
    if not is_a(error, "ResponseError"):
        raise error
    if is_a(error, "OutOfMemoryError"):
        return StoreFullError(f"Redis is full: {error}")
    # MovedError is a kind of AskError. Before redis-py 6, only a Cluster client knows either.
    if is_a(error, "AskError") or str(error).startswith(("MOVED ", "ASK ")):
        return StoreError(f"The key is on another node of a Redis Cluster. Unless its slot is moving, use {_CLUSTER}.")
    return error


def judge(replies: list[Any], knows_cluster: bool) -> Iterator[Finding]:
    script, info, slots = replies
    # ElastiCache Serverless runs the store's scripts, but not one that has no key. We can't name a key here, since the
    # user may have only those under the app's prefix.
    if isinstance(script, Exception) and "without any input keys" not in str(script):
        yield Finding(NO_SCRIPTS.format(script))
    # Each range of slots names its primary's host and port. Some hosted servers show all slots at one address.
    if not knows_cluster and isinstance(slots, list) and len({tuple(each[2][:2]) for each in slots}) > 1:
        yield Finding(f"This Redis is one node of a Cluster. Use {_CLUSTER}.")
    if isinstance(info, Exception):
        message = "Redis refuses INFO. See for yourself that it has maxmemory-policy noeviction and appendonly yes."
        yield Finding(message, at_startup=False, is_problem=False)
        return
    settings = dict(line.partition(":")[::2] for line in info.decode(errors="replace").splitlines())
    if settings.get("maxmemory", "0") != "0" and (policy := settings.get("maxmemory_policy")) != "noeviction":
        yield Finding(f"Redis evicts live keys when full ({policy}). Set maxmemory-policy noeviction.")
    if settings.get("aof_enabled") != "1":
        # ElastiCache has no such setting, and a server that hides the field is unlikely to have one.
        can_be_set = "aof_enabled" in settings and "Amazon" not in settings.get("os", "")
        message = "Redis has no append-only file, so a restart forgets recent keys. Set appendonly yes."
        yield Finding(f"{message} If your host has no such setting, keep a replica.", False, is_problem=can_be_set)
