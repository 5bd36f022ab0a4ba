"""What is covered, and how."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import click

from ..options import OPTIONS, KeySource, Policy
from ..web.declaring.coverage import Route
from ..web.runtime import Runtime
from .group import command
from .output import Row, print_array, print_table


@command
@click.option("--strict", is_flag=True, help="Fail on a route that is neither covered nor exempt.")
def routes_command(runtime: Runtime, strict: bool, as_json: bool) -> None:
    """Show every unsafe route, and how it is covered."""
    rows = [_describe_route(route, rule.rule) for route in runtime.coverage.routes.values() for rule in route.rules]
    rows.sort(key=itemgetter("rule", "method"))
    if as_json:
        print_array(rows)
    else:
        columns = ("method", "rule", "endpoint", "status", "gate", "options")
        print_table([{**row, "options": _unusual(row["options"])} for row in rows], columns)
    open_routes = [f"{row['method']} {row['rule']}" for row in rows if row["status"] not in ("covered", "exempt")]
    if strict and open_routes:
        raise click.ClickException(f"Neither covered nor exempt: {', '.join(open_routes)}")


def _describe_route(route: Route, rule: str) -> Row:
    status = "exempt" if route.exempt else "uncovered"
    gate = None
    options = {}
    if policy := route.policy:
        status = "covered" if policy.mode == "enforce" else policy.mode
        options = _options_of(policy)
    if route.placement:
        gate = "outside decorators" if route.placement.has_inner_decorators else "at the view"
    return {
        "method": route.method,
        "rule": rule,
        "endpoint": route.endpoint,
        "covered": status == "covered",
        "status": status,
        "gate": gate,
        "options": options,
    }


def _options_of(policy: Policy) -> Row:
    return {name: _plain(getattr(policy, name)) for name in OPTIONS}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], KeySource):
        return " or ".join(map(repr, value))
    if isinstance(value, Mapping):  # The old store's URL may hold a password.
        return {name: "another" if name == "store" else _plain(old) for name, old in value.items()}
    if isinstance(value, frozenset) and not all(isinstance(item, int) for item in value):
        return sorted(name.removeprefix("HTTP_").replace("_", "-").title() for name in value)
    if isinstance(value, frozenset):
        firsts, lasts = (sorted(n for n in value if n + step not in value) for step in (-1, 1))
        return ",".join(f"{a}-{b}" if a != b else str(a) for a, b in zip(firsts, lasts, strict=True))
    if callable(value):
        return f"{getattr(value, '__name__', type(value).__name__)}()"
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return getattr(value, "pattern", value)


def _unusual(options: Row) -> str:
    defaults = _options_of(Policy())
    return ", ".join(f"{name}={value}" for name, value in options.items() if value != defaults[name])
