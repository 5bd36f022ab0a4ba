"""The WSGI layer: it settles a request's claim on every way out, before the first byte of a buffered response."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import GeneratorType
from typing import Any

from werkzeug.wsgi import ClosingIterator

from ..errors import IdempotencyError
from ..stores.base import StoreError
from .cors import is_cors
from .gate import Gate
from .runtime import Runtime

#: A list in the environ, where dispatch leaves the request's gate. Unlike a plain value, it survives a copy of the
#: environ by a middleware inside this one.
SLOT = "flask_idem.gate"

_NOT_COMMITTED = "The request's changes may not have been saved. Retry shortly, with the same key."


def wrap_wsgi(app: Callable[..., Iterable[bytes]], runtime: Runtime) -> Callable[..., Iterable[bytes]]:
    def middleware(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        slot: list[Any] = []
        environ[SLOT] = slot
        held = _HeldStart(start_response) if runtime.may_commit else None
        try:
            body = app(environ, held or start_response)
            if not slot and type(body) is GeneratorType:
                body = _started(body)
        except BaseException as error:
            if slot:
                _abort(slot.pop(), error)
            raise
        finally:
            slot.append(None)  # A dispatch after this would never be settled, and is refused.

        if len(slot) > 1:
            gate = slot.pop(0)
            try:
                _finish(gate)
            except BaseException as error:
                _let_go(gate, drain=False)
                _close(body)
                if not isinstance(error, StoreError):
                    raise
                refusal = IdempotencyError("store_unavailable", _NOT_COMMITTED)
                refusal.docs_url = runtime.docs_url
                response = refusal.get_response(environ)
                response.headers.extend(filter(is_cors, held.headers) if held else ())
                return response(environ, start_response)
            if gate.body.spool or (gate.attempt and gate.attempt.recording):
                body = _Closing(body, gate)
        if held is not None:
            held.release()
        return body

    return middleware


def _finish(gate: Gate) -> None:
    """Flask has returned or raised. Raises ``StoreError`` if the view's transaction did not commit."""
    gate.is_over = True
    del gate.request  # The request holds its gate. In a cycle, its body would stay in memory until a collection.
    try:
        if gate.attempt is not None:
            gate.attempt.finish()
    finally:
        gate.work.close()


def _abort(gate: Gate, error: BaseException) -> None:
    if gate.attempt is not None:
        gate.attempt.fail(error)
    try:
        with suppress(StoreError):
            _finish(gate)
    finally:
        _let_go(gate, drain=False)


def _let_go(gate: Gate, *, drain: bool) -> None:
    """The response has gone out, or never will."""
    try:
        if gate.attempt is not None:
            gate.attempt.close(drain=drain)
    finally:
        if gate.body.spool:
            gate.body.spool.close()


class _HeldStart:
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
        calls, self._calls = self._calls, None
        for call in calls or ():
            self._write = self._start_response(*call)
        return self._write


class _Closing:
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


def _started(body: Any) -> Iterable[bytes]:
    """A middleware that is a generator calls the app only when it is asked for a chunk."""
    return ClosingIterator(chain(list(islice(body, 1)), body), body.close)
