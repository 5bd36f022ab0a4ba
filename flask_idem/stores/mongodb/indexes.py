"""The collection's two indexes. The store is correct without them, but grows for ever and lists slowly."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress

from pymongo.errors import OperationFailure

from ..base import Finding, StoreFullError
from .server import Document, Server

_NAMESPACE_NOT_FOUND = 26
#: By field: the index's options, and what happens without it.
_INDEXES: dict[str, tuple[Document, str]] = {
    "expires": ({"expireAfterSeconds": 0}, "expired keys are never removed"),
    "unfinished": ({"sparse": True}, "listing unfinished keys reads every key"),
}


def create_indexes(server: Server, collection: str) -> None:
    """A refusal must not stop requests. :func:`missing_indexes` reports what it left undone."""
    for field, (options, _) in _INDEXES.items():
        with suppress(OperationFailure, StoreFullError):
            index = {"key": {field: 1}, "name": f"{field}_1", **options}
            server.run({"createIndexes": collection, "indexes": [index]})


def missing_indexes(server: Server, collection: str) -> Iterator[Finding]:
    try:
        present = server.run({"listIndexes": collection})["cursor"]["firstBatch"]
    except OperationFailure as error:
        if error.code != _NAMESPACE_NOT_FOUND:
            message = f"MongoDB won't list the indexes of {collection}. See for yourself that expires has a TTL index."
            yield Finding(message, at_startup=False, is_problem=False)
            return
        present = []
    for field, (options, harm) in _INDEXES.items():
        if not any(list(index["key"]) == [field] and options.keys() <= index.keys() for index in present):
            command = f'db.getCollection("{collection}").createIndex({{"{field}": 1}}, {json.dumps(options)})'
            yield Finding(
                f"MongoDB lacks an index that the store could not create, so {harm}."
                f" Drop any other index on {field} alone, and run: {command}"
            )
