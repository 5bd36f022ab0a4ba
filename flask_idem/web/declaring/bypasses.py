"""A declared view that is about to run without its gate: whether that is meant, or an error."""

from __future__ import annotations

from flask import current_app, has_request_context, request

from ...core.errors import ConfigurationError
from .guards import NOT_DISPATCHED, require_extension
from .marks import UNSAFE_METHODS, Mark
from .startup import runtime_of


def check_bypass(mark: Mark, has_gate: bool) -> None:
    """Called by a wrapper that is about to run its view without opening a gate."""
    name = getattr(mark.holder, "__qualname__", mark.holder)
    if not has_request_context():
        if mark.modes and "enforce" not in mark.modes:
            return
        raise ConfigurationError(
            f"{name} is idempotent, but was called outside a request, where it has no key. For a task or any other"
            " function, use @idem.once(...)."
        )
    require_extension()
    coverage = runtime_of(current_app).start_serving()
    route = coverage.routes.get((request.endpoint, request.method))
    if mark in coverage.unenforced or (route and (route.exempt or (route.plan and not route.placement))):
        return
    if mark not in coverage.marks:
        if not coverage.would_enforce(mark):
            return
        raise ConfigurationError(
            f"{name} is declared idempotent, but no route leads to that declaration."
            " Put it on the view itself, and have each decorator above it use functools.wraps."
        )
    is_observed = route and route.plan and not route.plan.is_enforced
    if has_gate or is_observed or request.method not in UNSAFE_METHODS:
        return
    if route is None or route.policy is not None:
        raise ConfigurationError(NOT_DISPATCHED)
    if mark not in route.marks:
        raise ConfigurationError(
            f"{name} is idempotent, but was called by {request.endpoint}, which is not. Cover that view, or exempt it."
        )
