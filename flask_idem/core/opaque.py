"""The base of the objects that hold one request or call."""

from __future__ import annotations

from msgspec import Struct


class Opaque(Struct, eq=False):
    """Its ``repr`` shows no field. Error reporters log each local variable, and a field may hold a token."""

    __repr__ = object.__repr__
