"""The rare ways out of the WSGI app: an exception, a commit that fails, and a body that must be closed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from werkzeug.wsgi import ClosingIterator

from ..errors import IdempotencyError
from ..stores.base import StoreError
from .cors import is_cors
from .gate import Gate

_NOT_COMMITTED = "The request's changes may not have been saved. Retry shortly, with the same key."


def abort(gate: Gate, error: BaseException) -> None:
    if gate.attempt is not None:
        gate.attempt.fail(error)
    try:
        with suppress(StoreError):
            gate.finish()
    finally:
        _let_go(gate, drain=False)


def take_back(gate: Gate, body: Iterable[bytes], error: BaseException, held: HeldStart | None) -> Any:
    """The claim could not be ended. Returns the refusal that takes the response's place, if a commit has failed."""
    _let_go(gate, drain=False)
    _close(body)
    if not isinstance(error, StoreError):
        raise error
    refusal = IdempotencyError("store_unavailable", _NOT_COMMITTED)
    refusal.docs_url = gate.runtime.docs_url
    response = refusal.get_response(gate.environ)
    response.headers.extend(filter(is_cors, held.headers) if held else ())
    return response


def _let_go(gate: Gate, *, drain: bool) -> None:
    """The response has gone out, or never will."""
    try:
        if gate.attempt is not None:
            gate.attempt.close(drain=drain)
    finally:
        if gate.body.spool:
            gate.body.spool.close()


class HeldStart:
    """Keeps the status and headers from the server, which could not take them back."""

    headers: Iterable[tuple[str, str]] = ()
    _write: Any = None

    def __init__(self, start_response: Callable[..., Any]) -> None:
        self._start_response = start_response
        self._calls: list[tuple[Any, ...]] | None = []

    def __call__(self, status: str, headers: list[tuple[str, str]], exc_info: object = None) -> Any:
        self.headers = headers
        call = (status, headers, exc_info) if exc_info else (status, headers)
        if self._calls is None:
            return self._start_response(*call)
        self._calls.append(call)
        return lambda data: self.release()(data)

    def release(self) -> Any:
        calls = self._calls
        self._calls = None
        for call in calls or ():
            self._write = self._start_response(*call)
        return self._write


class Closing:
    """Werkzeug's ``ClosingIterator`` skips its callbacks if the body's own ``close`` raises."""

    def __init__(self, body: Iterable[bytes], gate: Gate) -> None:
        self._body = body
        self._chunks = iter(body)
        self._gate = gate

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        try:
            _close(self._body)
        finally:
            _let_go(self._gate, drain=True)

    def __del__(self) -> None:
        # Where a middleware outside drops the stream unclosed, its lease must not be renewed for ever.
        if self._gate.attempt is not None:
            self._gate.attempt.run.abandon()


def _close(body: Iterable[bytes]) -> None:
    if hasattr(body, "close"):
        body.close()


def started(body: Any) -> Iterable[bytes]:
    """A middleware that is a generator calls the app only when it is asked for a chunk."""
    return ClosingIterator(chain(list(islice(body, 1)), body), body.close)
