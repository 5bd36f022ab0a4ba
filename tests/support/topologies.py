"""Redis on several real servers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import redis
from redis.sentinel import Sentinel

from .fixtures import running
from .processes import free_port, wait_until
from .servers import RedisServer

SLOTS = 16384
_SYNC_AT_ONCE = ("--repl-diskless-sync-delay", "0")


def admin(server: RedisServer) -> redis.Redis:
    return redis.Redis.from_url(server.url, socket_timeout=30, decode_responses=True, protocol=2)


@contextmanager
def cluster(*args: str, spare: bool = False) -> Iterator[list[RedisServer]]:
    """Three primaries that share the slots. With ``spare``, a fourth node is a replica of the first."""
    with ExitStack() as stack:
        buses = [str(free_port()) for _ in range(3 + spare)]
        settings = ("--cluster-enabled", "yes", *_SYNC_AT_ONCE, *args)
        nodes = [stack.enter_context(running(RedisServer(*settings, "--cluster-port", bus))) for bus in buses]
        for index, node in enumerate(nodes[:3]):
            send = admin(node).execute_command
            send("CLUSTER", "ADDSLOTSRANGE", SLOTS * index // 3, SLOTS * (index + 1) // 3 - 1)
            send("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in nodes[1:]:
            admin(node).execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        # Where full coverage is not required, a node calls itself ok before it has heard of every slot.
        formed = {"cluster_state:ok", f"cluster_slots_ok:{SLOTS}", f"cluster_known_nodes:{len(nodes)}"}
        wait_until(
            lambda: all(formed <= set(admin(node).execute_command("CLUSTER", "INFO").split()) for node in nodes),
            "the cluster to form",
        )
        if spare:
            admin(nodes[3]).execute_command("CLUSTER", "REPLICATE", admin(nodes[0]).execute_command("CLUSTER", "MYID"))
            wait_until(lambda: admin(nodes[3]).info().get("master_link_status") == "up", "the replica")
            wait_until(
                lambda: all("slave" in admin(node).execute_command("CLUSTER", "NODES") for node in nodes),
                "every node to know the replica",
            )
        yield nodes


@contextmanager
def replicated() -> Iterator[tuple[RedisServer, RedisServer]]:
    """A primary and its replica."""
    with (
        running(RedisServer(*_SYNC_AT_ONCE)) as primary,
        running(RedisServer("--replicaof", "127.0.0.1", str(primary.port))) as replica,
    ):
        wait_until(lambda: admin(primary).pipeline(False).incr("ready").wait(1, 100).execute()[1], "the replica")
        yield primary, replica


class Watched(NamedTuple):
    primary: RedisServer
    replica: RedisServer
    sentinels: list[RedisServer]

    @property
    def sentinel(self) -> RedisServer:
        return self.sentinels[0]

    @property
    def url(self) -> str:
        return f"redis+sentinel://{','.join(f'127.0.0.1:{each.port}' for each in self.sentinels)}/main"

    def client(self, **options: Any) -> redis.Redis:
        return Sentinel([("127.0.0.1", self.sentinel.port)], socket_timeout=1).master_for("main", **options)

    def hurry(self) -> None:
        """From now on, a second of silence starts a failover."""
        admin(self.sentinel).sentinel_set("main", "down-after-milliseconds", 1000)


@contextmanager
def watched(count: int = 1) -> Iterator[Watched]:
    """The same under Sentinels, which take no stall for a failure until told to :meth:`~Watched.hurry`."""

    def is_ready(sentinel: RedisServer) -> bool:
        with suppress(IndexError):
            knows_the_others = len(admin(sentinel).sentinel_sentinels("main")) == count - 1
            return knows_the_others and admin(sentinel).sentinel_slaves("main")[0]["master-link-status"] == "ok"
        return False

    with replicated() as (primary, replica), ExitStack() as stack:
        sentinels = []
        for _ in range(count):
            sentinel = RedisServer("--sentinel")
            (sentinel.folder / "redis.conf").write_text(
                f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
                "sentinel down-after-milliseconds main 120000\n"
                "sentinel failover-timeout main 3000\n"
            )
            sentinels.append(stack.enter_context(running(sentinel)))
        wait_until(lambda: all(map(is_ready, sentinels)), "each Sentinel to find the replica and the others")
        yield Watched(primary, replica, sentinels)
