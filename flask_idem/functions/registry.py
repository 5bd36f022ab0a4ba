"""The functions and workflows of one ``Idempotency``, by name."""

from __future__ import annotations

import os

from ..errors import ConfigurationError
from ..runtime.decorators import layers_of
from ..runtime.runtime import Runtime
from .once import Once


def register(functions: dict[str, Once], once: Once) -> None:
    """A factory declares the same function again for each app, and a resumer then calls the latest."""
    earlier = functions.get(once.name)
    if earlier is not None and _source_of(earlier) != _source_of(once):
        raise ConfigurationError(
            f"Two different functions are named {once.name!r}, so each would get the other's results and steps."
            " Give one of them another name."
        )
    functions[once.name] = once


def _source_of(once: Once) -> tuple[object, ...]:
    """A script that is also imported by name has each of its functions twice, with equal code."""
    function = layers_of(once.function)[-1]
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (type(once), code, os.path.realpath(code.co_filename)) if code else (type(once), function)


def functions_of(runtime: Runtime) -> dict[str, Once]:
    """The runtime then also knows their previous stores."""
    functions = {name: once for name, once in runtime.functions.items() if isinstance(once, Once)}
    for once in functions.values():
        if once.options.get("previous"):
            once.plan_in(runtime)
    return functions
