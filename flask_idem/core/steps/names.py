"""The name by which a later process knows a function or a class."""

from __future__ import annotations

from typing import Any


def qualified_name(thing: Any) -> str:
    return f"{thing.__module__}.{getattr(thing, '__qualname__', None) or thing.__name__}"
