"""Sends a command to the primary, within the store's timeout, and says what a refusal means."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from contextvars import Context
from typing import Any

import pymongo
from pymongo.database import Database
from pymongo.errors import AutoReconnect, InvalidOperation, OperationFailure, PyMongoError

from ..base import StoreFullError

Document = dict[str, Any]

_DEFAULT_DATABASE = "idem"
# OutOfDiskSpace, and UserWritesBlocked, with which a host protects a disk that is nearly full.
_FULL_CODES = (14031, 371)


class Server:
    """Plain commands take none of the client's read preference, read concern, write concern or codecs."""

    def __init__(self, client: object, timeout: float) -> None:
        self._timeout = timeout
        self._url = ""
        #: A URL gives each process a client of its own, under its id. PyMongo warns of a client that crosses a fork.
        self._own: dict[int, Database[Any]] = {}
        self._borrowed: Database[Any] | None = None
        if isinstance(client, str):
            _refuse_if_malformed(client)
            self._url = client
        elif isinstance(client, pymongo.MongoClient):
            self._borrowed = client.get_default_database(_DEFAULT_DATABASE)
        elif isinstance(client, Database):
            self._borrowed = client
        else:
            raise TypeError(f"MongoStore takes a URL, a MongoClient or a Database, not {type(client).__name__}.")

    def run(self, command: Document) -> Document:
        """The reply. A refusal is raised."""
        try:
            # In an empty context, neither the app's own pymongo.timeout() nor a session that it bound applies.
            return Context().run(self._send, command)
        except OperationFailure as error:
            if error.code in _FULL_CODES or "space quota" in str(error):  # Atlas has one code for all its refusals.
                raise StoreFullError(f"MongoDB takes no writes: {error}") from error
            raise

    def close(self) -> None:
        if (database := self._own.pop(os.getpid(), None)) is not None:
            with pymongo.timeout(self._timeout):
                database.client.close()

    def _send(self, command: Document) -> Document:
        with pymongo.timeout(self._timeout):
            try:
                reply: Document = self._database().command(command)
            except (AutoReconnect, InvalidOperation) as error:
                # The server has restarted or stepped down, or another thread has closed the client. PyMongo repeats no
                # plain command, and each of the store's is safe to send twice.
                if error.timeout:
                    raise
                reply = self._database().command(command)
        # A write that failed, or that no majority confirmed, still comes with "ok".
        if failure := reply.get("writeErrors", [None])[0] or reply.get("writeConcernError"):
            raise OperationFailure(failure["errmsg"], failure["code"])
        return reply

    def _database(self) -> Database[Any]:
        if self._borrowed is not None:
            return self._borrowed
        if (database := self._own.get(pid := os.getpid())) is None:
            database = self._own.setdefault(pid, _database_at(self._url))
        return database


def _database_at(url: str) -> Database[Any]:
    return pymongo.MongoClient[Any](url, connect=False).get_default_database(_DEFAULT_DATABASE)


def _refuse_if_malformed(url: str) -> None:
    """Connects to nothing. No error quotes the URL."""
    _, _, rest = url.partition("://")
    # A password that is not encoded spills into the host or the options, which errors quote.
    is_spilled = "@" in rest and any(mark in rest.rpartition("@")[0] for mark in "/?")
    if rest and not is_spilled:
        with suppress(ValueError, TypeError, OSError, PyMongoError, UserWarning), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # PyMongo only warns of an unknown option.
            _database_at(url)
            return
    raise ValueError(
        "The MongoDB URL must be like mongodb://user:password@host:27017/database or mongodb+srv://host/database."
        " Check its port and options, and %-encode its password."
    )
