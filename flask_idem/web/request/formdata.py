"""The fields of a form or a query, and the parts of an upload, in little more memory than they take to send."""

from __future__ import annotations

import re
from collections.abc import Iterable
from hashlib import sha256
from itertools import chain
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from msgspec import Raw
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from ...core.digests import frame
from ...errors import IdempotencyError

MAX_FIELDS = 100_000
MAX_PARTS = 10_000
#: The most bytes that a key may take as it is sent, in a header or a form.
MAX_KEY_BYTES = 2**14

# Werkzeug takes up to 100 times the size of a part's headers to parse them.
_MAX_HEADER_BYTES = 2**16
# The standard library takes up to 200 bytes for each that it unquotes, so it is given a slice at a time.
_SLICE = re.compile(rb".{1,8192}[^%]*", re.DOTALL)
_FIELD = re.compile(r"(?=[^&])([^&=]*)=?([^&]*)")
_ESCAPED_SEPARATOR = re.compile("%(?:26|3[dD])")
# Werkzeug decodes a field as UTF-8 unless it names one of these.
_CHARSETS = ("ascii", "us-ascii", "iso-8859-1")

Media = tuple[str, tuple[tuple[str, str], ...]]


class Part(NamedTuple):
    name: str
    #: All that the fingerprint takes from it. Packed, since as objects its headers take 40 times their size.
    packed: Raw
    #: The start of a field's text. ``None`` for a file.
    text: str | None


def parse_media(content_type: str) -> tuple[Media, str]:
    """The type with its parameters, and the boundary."""
    media_type, parameters = parse_options_header(content_type)
    boundary = parameters.pop("boundary", "")
    if (charset := parameters.pop("charset", "utf-8").lower()) not in ("utf-8", "utf8"):
        parameters["charset"] = charset
    return (media_type.lower(), tuple(sorted(parameters.items()))), boundary


def sorted_fields(data: bytes) -> list[tuple[str, str]]:
    """What ``parse_qsl`` gives for Latin-1, which keeps every byte apart. Repeats keep their order."""
    if data.count(b"&") >= MAX_FIELDS:
        raise IdempotencyError("request_too_large", f"A query or a form may have up to {MAX_FIELDS:,} fields.")
    text = data.replace(b"+", b" ").decode("latin-1")
    if _ESCAPED_SEPARATOR.search(text):
        fields = [(_unquote(field[1]), _unquote(field[2])) for field in _FIELD.finditer(text)]
    else:  # Unquoting then makes no new field, so it can be done for all of them at once.
        fields = _FIELD.findall(_unquote(text))
    return sorted(fields, key=itemgetter(0))


def _unquote(text: str) -> str:
    if "%" not in text:
        return text
    return b"".join(map(unquote_to_bytes, _SLICE.findall(text.encode("latin-1")))).decode("latin-1")


def read_parts(chunks: Iterable[bytes], boundary: str, max_parts: int) -> list[Part]:
    """Raises ``ValueError`` for a malformed body, and a 413 for one that is past a limit."""
    if not boundary:
        raise ValueError("The upload has no boundary.")
    decoder = multipart.MultipartDecoder(boundary.encode("ascii"), 2**20, max_parts=max_parts)
    parts = []
    for chunk in chain(chunks, [None]):
        decoder.receive_data(chunk)
        while not isinstance(event := decoder.next_event(), (multipart.NeedData, multipart.Epilogue)):
            if isinstance(event, (multipart.Field, multipart.File)):
                head = event
                content = sha256()
                start = b""
            elif isinstance(event, multipart.Data):
                content.update(event.data)
                start += event.data[: MAX_KEY_BYTES + 1 - len(start)]
                if not event.more_data:
                    parts.append(_part(head, content.digest(), start))
        if decoder.state is multipart.State.PART and len(decoder.buffer) > _MAX_HEADER_BYTES:
            raise IdempotencyError("request_too_large", "A part of the upload has too many headers.")
    return parts


def _part(head: multipart.Field | multipart.File, content: bytes, start: bytes) -> Part:
    name = head.name or ""
    filename = getattr(head, "filename", None)
    media, _ = parse_media(head.headers.get("Content-Type", "text/plain"))
    others = sorted(
        (header.lower(), value)
        for header, value in head.headers
        if header.lower() not in ("content-disposition", "content-type", "content-length")
    )
    charset = dict(media[1]).get("charset", "")
    text = start.decode(charset if charset in _CHARSETS else "utf-8", "replace") if filename is None else None
    return Part(name, Raw(frame((name, filename, media, others, content))), text)
