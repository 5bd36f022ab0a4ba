"""The base of the objects that hold one request or call."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class NoRepr(Struct, eq=False):
    """Its ``repr`` shows no field. Error reporters log each local variable, and a field may hold a token."""

    __repr__ = object.__repr__


#: The default of a field that ``__post_init__`` fills.
SET_LATER: Any = None
