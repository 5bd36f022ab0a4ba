"""What is covered, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from operator import itemgetter
from typing import Any

import click

from ..options import KeySource
from ..web.declaring.coverage import Route
from ..web.declaring.startup import WebRuntime
from .group import command
from .output import Row, print_array, print_table


@command
@click.option("--strict", is_flag=True, help="Fail on a route that is neither covered nor exempt.")
def routes_command(runtime: WebRuntime, strict: bool, as_json: bool) -> None:
    """Show every unsafe route, and how it is covered."""
    rows = [_describe_route(route, rule.rule) for route in runtime.coverage.routes.values() for rule in route.rules]
    rows.sort(key=itemgetter("rule", "method"))
    if as_json:
        print_array(rows)
    else:
        columns = ("method", "rule", "endpoint", "status", "gate", "options")
        print_table([{**row, "options": _stated_options(row["options"])} for row in rows], columns)
    open_routes = [f"{row['method']} {row['rule']}" for row in rows if row["status"] not in ("covered", "exempt")]
    if strict and open_routes:
        raise click.ClickException(f"Neither covered nor exempt: {', '.join(open_routes)}")


def _describe_route(route: Route, rule: str) -> Row:
    status = "exempt" if route.exempt else "uncovered"
    gate = None
    options = {}
    if plan := route.plan:
        status = "covered" if plan.policy.mode == "enforce" else plan.policy.mode
        for field in fields(plan.policy):
            value = _plain(getattr(plan.policy, field.name))
            options[field.name] = {"value": value, "from": plan.origins.get(field.name, "default")}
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
    if isinstance(value, tuple):
        return list(value)
    if callable(value):
        return f"{getattr(value, '__name__', type(value).__name__)}()"
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return getattr(value, "pattern", value)


def _stated_options(options: Row) -> str:
    stated = ((name, option) for name, option in options.items() if option["from"] != "default")
    return ", ".join(f"{name}={option['value']} ({option['from']})" for name, option in stated)
