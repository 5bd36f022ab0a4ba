"""A request body that is too large for memory, or of unknown length."""

from __future__ import annotations

import io
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO, Any

from werkzeug.exceptions import ClientDisconnected

IN_MEMORY_BYTES = 2**20
#: As in Werkzeug's form parser.
CHUNK_BYTES = 2**16


class Spool(io.RawIOBase):
    """The app's view of a stream that the gate may have read ahead. It keeps nothing past its limit."""

    #: Why the temporary file took no more. The app can still read the whole body, but the gate can't.
    failure: OSError | None = None
    _file: io.FileIO | None = None
    _size = _position = _in_file = 0
    _broken = False

    def __init__(self, source: IO[bytes], limit: int) -> None:
        self.limit = limit
        self._source = source
        # The bytes that are not in the file yet. A SpooledTemporaryFile would lose them on a full disk.
        self._tail = bytearray()

    def fill(self, limit: int) -> int:
        while self._size <= limit and not self.failure and self._pull(min(CHUNK_BYTES, limit + 1)):
            pass
        return self._size

    def chunks(self) -> Iterator[bytes]:
        """What is kept, from its start."""
        position = 0
        while chunk := self._kept(position, CHUNK_BYTES):
            yield chunk
            position += len(chunk)

    def _kept(self, position: int, size: int) -> bytes:
        if self._file is not None and position < self._in_file:
            self._file.seek(position)
            return self._file.read(size)
        start = position - self._in_file
        return bytes(self._tail[start : start + size])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._kept(self._position, len(buffer)) or self._pull(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def _pull(self, size: int) -> bytes:
        # A server's stream may look finished after an error, and half a body must never pass for a whole one.
        if self._broken:
            raise ClientDisconnected
        self._broken = True
        try:
            data = self._source.read(size)
        except (OSError, ValueError) as error:
            raise ClientDisconnected from error
        if self._size <= self.limit and not self.failure:
            self._tail += data
            if self._size + len(data) > IN_MEMORY_BYTES:
                self._write_out()
        self._size += len(data)
        self._broken = False
        return data

    def _write_out(self) -> None:
        try:
            self._file = self._file or TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.seek(self._in_file)
            while self._tail:
                count = self._file.write(self._tail)
                self._in_file += count
                del self._tail[:count]
        except OSError as error:
            self.failure = error.with_traceback(None)
