"""The store's operations as MongoDB commands. ``$$NOW`` is the server's clock."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ..base import (
    HORIZON,
    Appointment,
    Entry,
    Finding,
    Found,
    Store,
    StoreError,
    ValueTooLargeError,
    Write,
    appointments_in,
)
from ..summary import TOKEN_BYTES, is_unfinished
from .indexes import create_indexes, missing_indexes
from .server import Document, Server

# A document holds 16 MiB, and so does the command that brings it.
_MAX_VALUE_BYTES = 15 * 2**20
_PAGE = 200
_MAX_RACES = 8
_MILLISECONDS_LEFT = {"$subtract": ["$expires", "$$NOW"]}
# The TTL monitor runs once a minute, so every command passes over expired documents itself. As a difference, this test
# does not tempt the planner away from the index on _id.
_IS_LIVE = {"$gt": [_MILLISECONDS_LEFT, 0]}


class MongoStore(Store):
    """Keys in a MongoDB collection: ``MongoStore("mongodb://localhost/shop")``. Needs ``Flask-Idem[mongodb]``.

    :param client: A URL, or the app's own ``MongoClient`` or ``Database``. If it names no database, that is ``idem``.
        Whatever its settings, the store reads from the primary, and waits for a majority to have each write.
    :param collection: It is created on first use, with its indexes.
    :param timeout: Seconds that each command may take, including the search for the primary.
    :raises TypeError: The client is for asyncio.
    """

    def __init__(self, client: Any, *, collection: str = "idem_records", timeout: float = 2.0) -> None:
        self._server = Server(client, timeout)
        self._collection = collection
        self._has_tried_indexes = False

    def insert(self, name: str, value: bytes, ttl: float) -> bytes | None:
        write = Write(name, value, ttl)
        return None if self._upsert(write) else self._rival_of(write)

    def insert_pair(self, first: Write, second: Write) -> Found:
        added = self._upsert(first, second)
        if first.name not in added and (existing := self._rival_of(first)) is not None:
            return existing, None
        return None, None if second.name in added else self._rival_of(second)

    def read(self, name: str) -> Entry | None:
        return next((entry for _, entry in self._find({"_id": name}, limit=1) if entry.time_left > 0), None)

    def replace(self, name: str, token: bytes, value: bytes, ttl: float) -> bool:
        update = {"q": _owned(name, token), "u": [{"$replaceWith": _document(Write(name, value, ttl))}]}
        return bool(self._write("update", updates=[update])["n"])

    def delete(self, name: str, token: bytes) -> bool:
        return bool(self._write("delete", deletes=[{"q": _owned(name, token), "limit": 1}])["n"])

    def scan(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        return self._scan("_id", prefix)

    def scan_unfinished(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        return self._scan("unfinished", prefix)

    def appointments(self, agenda: str, start: float, end: float, limit: int | None = None) -> list[Appointment]:
        conditions = [
            {"$gte": ["$expires", _from_now(HORIZON + start)]},
            {"$lte": ["$expires", _from_now(HORIZON + end)]},
            # As a range of names, this would let the planner read the whole agenda, and not only what is due.
            {"$eq": [{"$indexOfBytes": ["$_id", {"$literal": agenda}]}, 0]},
        ]
        found = self._find({"$expr": {"$and": conditions}}, sort={"expires": 1}, limit=limit or 0)
        return list(appointments_in(agenda, found))

    def check(self) -> list[Finding]:
        if not self._server.run({"hello": 1})["isWritablePrimary"]:
            return [Finding("This MongoDB is not a primary. Name the replica set, and leave out directConnection.")]
        super().check()
        create_indexes(self._server, self._collection)
        self._has_tried_indexes = True
        return list(missing_indexes(self._server, self._collection))

    def close(self) -> None:
        self._server.close()

    def _upsert(self, *writes: Write) -> set[str]:
        """Write each value, in order, unless a live one has its name. Returns the names that had no document."""
        if not self._has_tried_indexes:
            create_indexes(self._server, self._collection)
            self._has_tried_indexes = True
        updates = [
            # An upsert may have no $expr in its query, so the update decides.
            {
                "q": {"_id": write.name},
                "u": [{"$replaceWith": {"$cond": [_IS_LIVE, "$$ROOT", _document(write)]}}],
                "upsert": True,
            }
            for write in writes
        ]
        return {each["_id"] for each in self._write("update", updates=updates).get("upserted", ())}

    def _rival_of(self, write: Write) -> bytes | None:
        """After an upsert that met a document: the value in the way, or ``None`` if the name now has ours."""
        for _ in range(_MAX_RACES):
            if entry := self.read(write.name):
                return None if entry.value == write.value else entry.value
            if self._upsert(write):
                return None
        raise StoreError("MongoDB neither takes the value nor shows another.")

    def _scan(self, field: str, prefix: str) -> Iterator[tuple[str, Entry]]:
        """A page at a time, since a cursor would time out under a slow reader. ``field`` holds the name."""
        after = {"$gte": prefix}
        while True:
            query = {field: {**after, "$lt": f"{prefix}\U0010ffff"}, "$expr": _IS_LIVE}
            if not (page := list(self._find(query, sort={field: 1}, limit=_PAGE))):
                return
            after = {"$gt": page[-1][0]}
            yield from page

    def _find(self, query: Document, **options: object) -> Iterator[tuple[str, Entry]]:
        command = {
            "find": self._collection,
            "filter": query,
            "projection": {"value": 1, "left": _MILLISECONDS_LEFT},
            # What a failover could still undo is no ground for a decision.
            "readConcern": {"level": "majority"},
            # A reply holds 16 MiB, or about 80,000 appointments. No cursor stays open for the rest.
            "singleBatch": True,
            "batchSize": 2**31 - 1,
            **options,
        }
        for document in self._server.run(command)["cursor"]["firstBatch"]:
            yield document["_id"], Entry(document["value"], document["left"] / 1000)

    def _write(self, verb: str, **statements: list[Document]) -> Document:
        return self._server.run({verb: self._collection, **statements, "writeConcern": {"w": "majority"}})


def _document(write: Write) -> Document:
    _, value, ttl = write
    if len(value) > _MAX_VALUE_BYTES:
        raise ValueTooLargeError(f"MongoStore takes values of up to {_MAX_VALUE_BYTES} bytes.")
    document = {"_id": "$_id", "token": value[:TOKEN_BYTES], "expires": _from_now(ttl), "value": value}
    return {**document, "unfinished": "$_id"} if is_unfinished(value) else document


def _owned(name: str, token: bytes) -> Document:
    return {"_id": name, "token": token, "$expr": _IS_LIVE}


def _from_now(seconds: float) -> Document:
    return {"$add": ["$$NOW", math.ceil(seconds * 1000)]}
