"""A function that runs once, and what is known of it before any call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..core.flows import Flow
from ..core.steps.arguments import Arguments
from ..core.steps.results import Codec
from ..current import current_run
from ..errors import ConfigurationError
from ..options import SHARED_OPTIONS, parse_options
from ..runtime.decorators import around_innermost

# Of Celery, Dramatiq and Huey, whose workers find a task in a registry of their own.
_TASK_METHODS = ("apply_async", "send_with_options", "call_local")


class Function:
    def __init__(
        self, function: Callable[..., Any], name: str, key: Callable[..., object] | None, options: Mapping[str, Any]
    ) -> None:
        if any(hasattr(function, method) for method in _TASK_METHODS):
            raise ConfigurationError(
                f"The queue would call {name!r} past @idem.once. Put it below the task's decorator."
            )
        self.name = name
        self.function = around_innermost(function, self._watch)
        self.codec = Codec(function, f"the function {name!r}")
        self.arguments = Arguments(function, name, key)
        self.is_async = inspect.iscoroutinefunction(function)
        self.options = parse_options(options)
        self.arguments.check_order("key", key)
        for option, given in options.items():
            if option in ("fingerprint", "recover"):
                self.arguments.check_order(option, given)
            elif option not in SHARED_OPTIONS:
                raise ConfigurationError(f"{option} is an option for views, and means nothing to @idem.once.")
        if not {"store", "prefix", "namespace"}.issuperset(self.options.get("previous") or ()):
            raise ConfigurationError("For @idem.once, previous= takes store, prefix and namespace.")

    def canonical_json(self, call: partial[Any], *, older: bool = False) -> bytes:
        """What a duplicate must have in common with this call."""
        fingerprint = self.options.get("fingerprint")
        return b"" if fingerprint is False else self.arguments.canonical_json(call, fingerprint, older=older)

    def _watch(self, call: partial[Any]) -> Flow:
        """Stands inside the function's own decorators, which may call it more than once."""
        if (run := current_run()) and run.claim.record.path == self.name:
            run.begin_call()
        return (yield call)
