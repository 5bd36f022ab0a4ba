"""The fields of a form or a query, and the parts of an upload, in little more memory than they take to send."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from msgspec import Raw
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from ...core.digests import frame

MAX_FIELDS = 100_000
MAX_PARTS = 10_000
#: Of a key as it is sent, in a header or a form.
MAX_KEY_BYTES = 2**14

# Of one part. Werkzeug takes up to 100 times their size to parse them.
_MAX_HEADER_BYTES = 2**16
# The standard library takes up to 200 bytes for each that it unquotes, so it is given a slice at a time.
_SLICE = re.compile(rb".{1,8192}[^%]*", re.DOTALL)
_ESCAPED_SEPARATOR = re.compile(rb"%(?:26|3[dD])")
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
        raise ValueError(f"more than {MAX_FIELDS:,} fields")
    fields: list[Any]
    # Each field takes the place of its text, so that both are never in memory.
    if _ESCAPED_SEPARATOR.search(data):
        fields = list(filter(None, data.split(b"&")))
        for index, field in enumerate(fields):
            name, _, value = field.partition(b"=")
            fields[index] = _unquote(name), _unquote(value)
    else:  # It can be unquoted before it is split, which is three times as fast.
        fields = list(filter(None, _unquote(data).split("&")))
        for index, field in enumerate(fields):
            fields[index] = field.partition("=")[::2]
    fields.sort(key=itemgetter(0))
    return fields


def _unquote(data: bytes) -> str:
    if b"%" not in data:
        return data.replace(b"+", b" ").decode("latin-1")
    return b"".join(map(unquote_to_bytes, _SLICE.findall(data.replace(b"+", b" ")))).decode("latin-1")


def fields_named(name: str, data: bytes) -> Iterator[bytes]:
    """Those fields of a form as they were sent, each after an ampersand. The others are not parsed."""
    return map(itemgetter(0), _spellings(name).finditer(b"&" + data))


@lru_cache(64)
def _spellings(name: str) -> re.Pattern[bytes]:
    special = {ord(" "): b"[ +]", ord("%"): b"%(?![0-9a-fA-F]{2})"} | dict.fromkeys(b"+&=", b"(?!)")
    each = (b"(?:%b|(?i:%%%02x))" % (special.get(byte, re.escape(bytes([byte]))), byte) for byte in name.encode())
    return re.compile(b"&%b(?:=[^&]*|(?![^&]))" % b"".join(each))


def read_parts(chunks: Iterable[bytes], boundary: str) -> Iterator[Part]:
    """Raises ``ValueError`` for a malformed body, and ``RequestEntityTooLarge`` for too much outside its contents."""
    decoder = multipart.MultipartDecoder(boundary.encode("ascii"), 2**20)
    for chunk in chain(chunks, [None]):
        decoder.receive_data(chunk)
        while not isinstance(event := decoder.next_event(), (multipart.NeedData, multipart.Epilogue)):
            if isinstance(event, (multipart.Field, multipart.File)):
                head, content, start = event, sha256(), b""
            elif isinstance(event, multipart.Data):
                content.update(event.data)
                start += event.data[: MAX_KEY_BYTES + 1 - len(start)]
                if not event.more_data:
                    yield _part(head, content.digest(), start)
        if decoder.state is multipart.State.PART and len(decoder.buffer) > _MAX_HEADER_BYTES:
            raise RequestEntityTooLarge


def _part(head: multipart.Field | multipart.File, content: bytes, start: bytes) -> Part:
    name, filename = head.name or "", getattr(head, "filename", None)
    media, _ = parse_media(head.headers.get("Content-Type", "text/plain"))
    others = sorted(
        (header.lower(), value)
        for header, value in head.headers
        if header.lower() not in ("content-disposition", "content-type", "content-length")
    )
    charset = dict(media[1]).get("charset", "")
    text = start.decode(charset if charset in _CHARSETS else "utf-8", "replace") if filename is None else None
    return Part(name, Raw(frame((name, filename, media, others, content))), text)
