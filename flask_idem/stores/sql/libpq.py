"""psycopg's low-level calls, which never block, and can leave the wait for a commit until later."""

from __future__ import annotations

import select
import time
from types import SimpleNamespace
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from ..base import Then
from .connection import SQLConnection
from .direct import Direct
from .failures import LATE, POOLER
from .statements import Row


class PsycopgConnection(SQLConnection):
    keeps_deadline = True
    link: _Libpq

    def __init__(self, connection: sa.Connection, timeout: float) -> None:
        super().__init__(connection, timeout)
        # A pooler makes up the process id that it greets us with. It may run each statement in another session.
        is_pooled = connection.scalar(sa.select(sa.func.pg_backend_pid())) != self._raw.pgconn.backend_pid
        may_prepare = self._raw.prepare_threshold is not None
        if is_pooled and may_prepare:
            self.note = POOLER
        self._raw.prepare_threshold = None
        self.link = _Libpq(connection, prepares=may_prepare and not is_pooled)

    def start(self, deadline: float) -> None:
        self.link.deadline = deadline
        if self.owed:
            self.link.await_commit()
            self.tell(self.owed[0][1])

    def defer(self, statement: Any, row: Row, then: Then) -> bool:
        """Waits until the row is written, but not for the commit, which is what waits for the disk and the replicas.

        Each session is a process of its own, so a retry could overtake a statement that was only sent. It can't
        overtake the row's lock: its INSERT waits for the commit.
        """
        if not psycopg.Pipeline.is_supported():
            return False
        self.owed.append((then, self.link.execute(statement, row, awaits_commit=False) == 1))
        return True


class _Libpq(Direct):
    paramstyle = "numeric_dollar"
    deadline = 0.0

    def __init__(self, connection: sa.Connection, prepares: bool) -> None:
        super().__init__(connection)
        self._pgconn: PGconn = self._raw.pgconn
        self._adapter = Transformer(self._raw)
        self._prepares = prepares
        self._prepared: dict[str, bytes] = {}

    def _execute(self, text: str, values: list[Any], awaits_commit: bool = True) -> Any:
        """Without ``awaits_commit``, this returns the row count alone, and :meth:`await_commit` must follow."""
        pgconn = self._pgconn
        adapter = self._adapter
        if self._prepares and text not in self._prepared:
            name = b"flask_idem_%d" % len(self._prepared)
            pgconn.send_prepare(name, text.encode(adapter.encoding))
            self._checked(self._receive())
            self._prepared[text] = name
        if not awaits_commit:
            pgconn.enter_pipeline_mode()
        sent = adapter.dump_sequence(values, [PyFormat.BINARY if type(v) is bytes else PyFormat.TEXT for v in values])
        if self._prepares:
            pgconn.send_query_prepared(self._prepared[text], sent, adapter.formats, Format.BINARY)
        else:
            pgconn.send_query_params(text.encode(adapter.encoding), sent, None, adapter.formats, Format.BINARY)
        if not awaits_commit:
            pgconn.send_flush_request()
            pgconn.pipeline_sync()
            return self._receive().command_tuples
        result = self._checked(self._receive())
        adapter.set_pgresult(result)
        rows = adapter.load_rows(0, result.ntuples, tuple)
        adapter.set_pgresult(None)  # An idle connection should hold no response.
        return SimpleNamespace(rowcount=result.command_tuples, fetchall=rows.copy)

    def await_commit(self) -> None:
        try:
            result = self._next_result()
            if result is None or result.status != ExecStatus.PIPELINE_SYNC:
                raise psycopg.OperationalError("The commit failed.")
            self._pgconn.exit_pipeline_mode()
        except psycopg.Error as error:
            raise sa.exc.DBAPIError(None, None, error, connection_invalidated=True) from error

    def _receive(self) -> PGresult:
        """The last result: a commit that fails comes after that of the statement."""
        while self._pgconn.flush():
            self._wait(select.POLLIN | select.POLLOUT)
        results = list(iter(self._next_result, None))
        if not results:
            raise psycopg.OperationalError("The connection was lost.")
        return results[-1]

    def _next_result(self) -> PGresult | None:
        while self._pgconn.is_busy():
            self._wait(select.POLLIN)
        return self._pgconn.get_result()

    def _wait(self, events: int) -> None:
        poll = select.poll()  # Looked up now, as gevent replaces it.
        poll.register(self._pgconn.socket, events)
        if not poll.poll(max(self.deadline - time.monotonic(), 0) * 1000):
            raise TimeoutError(LATE)
        self._pgconn.consume_input()

    def _checked(self, result: PGresult) -> PGresult:
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            raise psycopg.errors.error_from_result(result, self._adapter.encoding)
        return result
