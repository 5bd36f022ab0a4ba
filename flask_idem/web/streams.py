"""A response body that is recorded while it goes out."""

from __future__ import annotations

import time
from collections.abc import Callable

from flask import Response

from ..core.run import Run
from ..current import current_request, refusal_in, running


class Recording:
    """Replaces a response's iterable. ``on_end`` gets the whole body, if there is one to keep, and any error."""

    ended = False
    #: What the app's iterable raised, or what cut it short.
    error: BaseException | None = None

    def __init__(
        self,
        response: Response,
        *,
        run: Run | None,
        note_reads: Callable[[bool], object],
        limit: int,
        patience: float,
        on_end: Callable[[bytes | None, BaseException | None], None],
    ) -> None:
        self._chunks = response.iter_encoded()
        self._run = run
        self._is_file = response.direct_passthrough
        self._note_reads = note_reads
        self._close: Callable[[], object] | None = getattr(response.response, "close", None)
        self._length = response.content_length
        self._limit = limit
        self._patience = patience
        self._on_end = on_end
        self._body = bytearray()
        self._size = 0

    def __iter__(self) -> Recording:
        return self

    def __next__(self) -> bytes:
        self._note_reads(True)
        token = running.set((self._run, current_request()))  # Flask's contexts have gone by now.
        try:
            chunk = next(self._chunks)
        except BaseException as error:
            if not isinstance(error, StopIteration) and not self.ended:
                self.error = error
            self._end(whole=self.error is None and self._length in (None, self._size))
            if refusal := refusal_in(error):  # A halt would end the server's worker.
                raise refusal from error
            raise
        finally:
            running.reset(token)
        self._note_reads(False)
        self._size += len(chunk)
        if self._size <= self._limit:
            self._body += chunk
        # With its last byte the client may retry at once, so the record has to be there first.
        if self._size == self._length:
            self._end(whole=True)
        return chunk

    def close(self, *, drain: bool = True) -> None:
        """A client that hung up will retry, so the rest is recorded for it, unless it is too long or too slow."""
        stop = time.monotonic() + self._patience
        try:
            while drain and not self.ended and self._size <= self._limit and time.monotonic() < stop:
                next(self, None)
        finally:
            if not (self.ended or self._is_file) and self._run and (self._run.terms.resumable or self._run.position):
                self.error = GeneratorExit()  # It may have had more steps to take.
            close, self._close = self._close, None
            try:
                if close is not None:
                    close()
            finally:
                self._end(whole=False)

    def _end(self, *, whole: bool) -> None:
        if not self.ended:
            self.ended = True
            body = self._body
            self._body = bytearray()
            self._limit = -1
            # The attempt holds this recording, and a cycle through its methods would keep the body in memory.
            on_end = vars(self).pop("_on_end")
            self._note_reads = bool
            on_end(bytes(body) if whole and len(body) == self._size else None, vars(self).pop("error", None))
