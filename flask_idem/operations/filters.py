"""Which records an operator is asking for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from werkzeug.http import unquote_header_value

from ..core.packing import SHOWN_LENGTH
from ..functions.stored import Stored
from .describing import state_of
from .records import STATES


@dataclass(frozen=True)
class Filter:
    """A record passes if it matches all that is given."""

    state: str | None = None
    stuck: bool | None = None
    path: str | None = None
    notes: Mapping[str, object] = field(default_factory=dict)
    key: str | None = None
    #: A part of its key, its path or a note as ``name=value``, in any letter case.
    text: str | None = None
    #: It is not done.
    unfinished: bool = False

    def __post_init__(self) -> None:
        if self.state not in (None, *STATES):
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {self.state!r}.")

    @property
    def is_for_unfinished(self) -> bool:
        """A store can pass over its finished records by itself."""
        return self.unfinished or bool(self.stuck) or self.state not in (None, "done", "unreadable")

    @cached_property
    def _keys(self) -> set[str]:
        """A header's key is stored without its quotes and escapes."""
        return set() if self.key is None else {self.key, unquote_header_value(self.key)}

    @cached_property
    def _key_starts(self) -> list[bytes]:
        return [key[:SHOWN_LENGTH].encode(errors="replace") for key in self._keys]

    def may_pass(self, value: bytes) -> bool:
        """Judge a stored value by its bytes, which spares a large store the opening of every record."""
        return self.key is None or any(start in value for start in self._key_starts)

    def _has_key(self, found: Stored) -> bool:
        """Of a record that no secret opens, only the start of its key may be known."""
        key = found.record.key
        return key in self._keys or (found.is_locked and key in {each[:SHOWN_LENGTH] for each in self._keys})

    def passes(self, found: Stored) -> bool:
        record = found.record
        notes = record.notes or {}
        return (
            self.path in (None, record.path)
            and (self.key is None or self._has_key(found))
            and all(name in notes and _is_same(notes[name], value) for name, value in self.notes.items())
            and (self.text is None or _mentions(self.text, record.key, record.path, *_spelt_out(notes)))
            and (self.stuck is None or self.stuck == (found.why_stuck is not None))
            and (self.state is None or self.state == state_of(found))
        )


def _is_same(noted: object, wanted: object) -> bool:
    """A number may be asked for as text, as on a command line, and a UUID was noted as text."""
    return noted == wanted or str(noted) == str(wanted)


def _spelt_out(notes: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in notes.items()]


def _mentions(text: str, *values: object) -> bool:
    return any(text.casefold() in str(value).casefold() for value in values)
