"""Wrappers for a WSGI response whose start must wait, or whose end must be heard of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from werkzeug.wsgi import ClosingIterator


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

    def __init__(self, body: Iterable[bytes], on_close: Callable[[], None], on_drop: Callable[[], None]) -> None:
        self._body = body
        self._chunks = iter(body)
        self._on_close = on_close
        self._on_drop = on_drop

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        try:
            close_body(self._body)
        finally:
            self._on_close()

    def __del__(self) -> None:
        self._on_drop()


def close_body(body: Iterable[bytes]) -> None:
    if hasattr(body, "close"):
        body.close()


def started(body: Any) -> Iterable[bytes]:
    """A middleware that is a generator calls the app only when it is asked for a chunk."""
    return ClosingIterator(chain(list(islice(body, 1)), body), body.close)
