"""What is covered, and how."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import click
from flask.cli import with_appcontext

from ..options import KeySource
from ..web.declaring.coverage import Route
from .access import resolved
from .output import Row, json_option, print_table

_SETTLED = ("covered", "exempt")


@click.command("routes")
@click.option("--strict", is_flag=True, help="Fail on a route that is neither covered nor exempt.")
@json_option
@with_appcontext
def routes_command(strict: bool, as_json: bool) -> None:
    """Show every unsafe route, and how it is covered."""
    with resolved() as runtime:
        routes = runtime.coverage.routes.values()
    rows = sorted(
        (_describe_route(route, rule.rule) for route in routes for rule in route.rules),
        key=lambda row: (row["rule"], row["method"]),
    )
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        columns = ("method", "rule", "endpoint", "status", "gate", "options")
        print_table(iter([{**row, "options": _stated_options(row["options"])} for row in rows]), columns)
    if strict and (open_routes := [f"{row['method']} {row['rule']}" for row in rows if row["status"] not in _SETTLED]):
        raise click.ClickException(f"Neither covered nor exempt: {', '.join(open_routes)}")


def _describe_route(route: Route, rule: str) -> Row:
    plan, placement = route.plan, route.placement
    covered = plan is not None and plan.policy.mode == "enforce"
    row: Row = {"method": route.method, "rule": rule, "endpoint": route.endpoint, "covered": covered}
    if plan is None:
        return {**row, "status": "exempt" if route.exempt else "uncovered", "gate": None, "options": {}}
    options = {
        field.name: {"value": _plain(getattr(plan.policy, field.name)), "from": plan.origins.get(field.name, "default")}
        for field in fields(plan.policy)
    }
    gate = placement and ("outside decorators" if placement.has_inner_decorators else "at the view")
    return {**row, "status": "covered" if covered else plan.policy.mode, "gate": gate, "options": options}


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
    return int(value) if isinstance(value, float) and value.is_integer() else getattr(value, "pattern", value)


def _stated_options(options: Row) -> str:
    stated = ((name, option) for name, option in options.items() if option["from"] != "default")
    return ", ".join(f"{name}={option['value']} ({option['from']})" for name, option in stated)
