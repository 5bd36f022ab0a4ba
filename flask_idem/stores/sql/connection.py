"""A connection of the store's own, and how its driver keeps a deadline."""

from __future__ import annotations

import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from ..base import Then
from ..pool import Connection
from .direct import Link, link_to
from .statements import Row

_PING = sa.text("SELECT 1")


class SQLConnection(Connection):
    #: The driver gives up at the deadline by itself, so a call on :attr:`link` needs no thread.
    keeps_deadline = False
    #: For ``flask idem check`` to print.
    note: str | None = None
    #: The last call that ran in a thread. After a timeout it may still be using the connection.
    job: Future[Any] | None = None

    def __init__(self, connection: sa.Connection, timeout: float) -> None:
        super().__init__()
        self.sa_connection = connection
        self.link: Link = link_to(connection)
        self._raw: Any = connection.connection.dbapi_connection
        self._timeout = timeout
        self.last_used = time.monotonic()

    def start(self, deadline: float) -> None:
        """Get ready for a call that must end by ``deadline``."""

    def ping(self) -> None:
        self.link.execute(_PING, {}).fetchall()

    def read_owed_replies(self) -> None:
        self.start(time.monotonic() + self._timeout)

    def defer(self, statement: Any, row: Row, then: Then) -> bool:
        """Run the statement now, and tell ``then`` later whether it committed one row. False if the driver can't."""
        return False

    def close(self) -> None:
        if self.job is None:
            disconnect(self.sa_connection)
        else:
            self.job.add_done_callback(lambda job: disconnect(self.sa_connection))
        super().close()


class PyMySQLConnection(SQLConnection):
    keeps_deadline = True

    def start(self, deadline: float) -> None:
        # These are public only as arguments of connect(), and the app's engine makes that call.
        self._raw._read_timeout = self._raw._write_timeout = max(deadline - time.monotonic(), 0.001)


def disconnect(connection: sa.Connection) -> None:
    """Close without the rollback that ``close()`` sends, which would wait behind a reply that is late."""
    with suppress(Exception):  # It may be closed already.
        if not connection.invalidated:
            connection.detach()
            raw: Any = connection.connection.dbapi_connection
            connection.invalidate()
            raw.close()
