"""A response body that is recorded while it goes out."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from msgspec import field

from ...core.no_repr import NoRepr
from ...core.run import Run
from ...current import current_request, running
from ...errors import refusal_in
from ..request.reads import Reads, ignore


class Recording(NoRepr):
    """Replaces a response's iterable."""

    chunks: Iterator[bytes]
    close_chunks: Callable[[], object] | None
    length: int | None
    is_file: bool
    run: Run | None
    #: What the stream looks up in its request counts too, so it goes to ``note``.
    reads: Reads
    note: Callable[[str], object]
    limit: int
    patience: float
    #: Gets the whole body, if there is one to keep, and any error.
    on_end: Callable[[bytes | None, BaseException | None], None]
    ended: bool = False
    _body: bytearray = field(default_factory=bytearray)
    _size: int = 0

    def __iter__(self) -> Recording:
        return self

    def __next__(self) -> bytes:
        self.reads.note = self.note
        token = running.set((self.run, current_request()))  # Flask's contexts have gone by now.
        try:
            chunk = next(self.chunks)
        except StopIteration:
            self._end(whole=self.length in (None, self._size))
            raise
        except BaseException as error:
            self._end(error)
            if refusal := refusal_in(error):  # A halt would end the server's worker.
                raise refusal from error
            raise
        finally:
            running.reset(token)
            self.reads.note = ignore
        self._size += len(chunk)
        if self._size <= self.limit:
            self._body += chunk
        # With its last byte the client may retry at once, so the record has to be there first.
        if self._size == self.length:
            self._end(whole=True)
        return chunk

    def close(self, *, drain: bool = True) -> None:
        """A client that hung up will retry, so the rest is recorded for it, unless it is too long or too slow."""
        stop = time.monotonic() + self.patience
        try:
            while drain and not self.ended and self._size <= self.limit and time.monotonic() < stop:
                next(self, None)
        finally:
            may_have_more_steps = (
                not self.is_file and self.run and (self.run.claim.terms.resumable or self.run.has_taken_steps)
            )
            close = self.close_chunks
            self.close_chunks = None
            try:
                if close is not None:
                    close()
            finally:
                self._end(GeneratorExit() if may_have_more_steps else None)

    def _end(self, error: BaseException | None = None, *, whole: bool = False) -> None:
        if not self.ended:
            self.ended = True
            body = bytes(self._body) if whole and len(self._body) == self._size else None
            self._body = bytearray()
            self.limit = -1
            self.note = ignore
            on_end = self.on_end
            del self.on_end  # The attempt holds this recording, and a cycle would keep the body in memory.
            on_end(body, error)
