"""The name by which a later process knows a function or a class."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

# The second is the script's name in a child that multiprocessing has spawned.
_SCRIPTS = ("__main__", "__mp_main__")


def qualified_name(thing: Any) -> str:
    module = "__main__" if thing.__module__ in _SCRIPTS else thing.__module__
    return f"{module}.{_own_name(thing)}"


def other_names(thing: Any) -> list[str]:
    """A file is ``__main__`` where it runs as a script, and has a name of its own where it is imported."""
    if thing.__module__ not in _SCRIPTS:
        return [f"__main__.{_own_name(thing)}"]
    parts = (
        Path(getattr(sys.modules.get(thing.__module__), "__file__", None) or "main").absolute().with_suffix("").parts
    )
    return [".".join([*parts[start:], _own_name(thing)]) for start in range(1, len(parts))]


def _own_name(thing: Any) -> str:
    return getattr(thing, "__qualname__", None) or str(thing.__name__)
