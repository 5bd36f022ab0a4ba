"""Tables for people, and JSON for programs."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import click
import msgspec

from ..operations.records import Item, KeyRecord

Row = dict[str, Any]


def as_row(key: KeyRecord) -> Row:
    fields = {name: value for name, value in vars(key).items() if not name.startswith("_")}
    fields["created"] = key.created and key.created.isoformat(timespec="seconds")
    row: Row = _with_text_keys(msgspec.to_builtins(fields, enc_hook=lambda model: model.model_dump(mode="json")))
    return row


def _with_text_keys(value: Any) -> Any:
    """A workflow's dict may be keyed by ``None``, a boolean or a tuple, which msgspec's ``str_keys`` refuses."""
    if isinstance(value, dict):
        return {key if isinstance(key, str) else json.dumps(key): _with_text_keys(each) for key, each in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, (list, tuple)) else value


def row_of_item(item: Item) -> Row:
    """The outermost key, with the state and the cause of the one that an action is about."""
    subject = item.subject
    related = [as_row(key) for key in item.keys[1:]]
    return as_row(item.keys[0]) | {"state": subject.state, "cause": subject.cause, "related": related}


def next_commands(item: Item) -> str:
    """What a person can do about it, a command on each line."""
    key = item.subject
    id = item.id
    step = next((step.name for step in reversed(key.steps) if step.state == "cut_off"), "")
    commands = {
        "resume": f"to try again:                flask idem resume {id}",
        "settle_step": f"if the step took effect:     flask idem settle {id} --step {shlex.quote(step)} --body FILE",
        "release": f"if it did nothing:           flask idem release {id}",
        "settle": f"to end it, with an answer:   flask idem settle {id} --body FILE",
    }
    lines = [printable(f"  {command}") for action, command in commands.items() if action in item.actions]
    advice = []
    if key.cause == "misfit":
        advice.append("  Roll back or fix the code, and check it with: flask idem resume --dry-run")
    if key.failure_was_seen:
        advice.append("  Its caller saw it fail, and may have ordered again. Check with them before you let it go on.")
    return "\n".join(["Next:", *advice, *lines]) if lines and item.cause else ""


def report(data: object, text: str, as_json: bool) -> None:
    click.echo(json.dumps(data, indent=2) if as_json else text)


def as_lines(row: Row) -> str:
    return "\n".join(f"{name:18}{_cell(value)}" for name, value in row.items())


def print_array(rows: Iterable[Row]) -> None:
    """One row at a time, since a store may have millions."""
    separator = "["
    for row in rows:
        click.echo(separator + json.dumps(row), nl=False)
        separator = ",\n"
    click.echo("[]" if separator == "[" else "]")


def print_table(rows: Iterable[Row], columns: Sequence[str]) -> None:
    """The first rows set the widths, so that a million need no more memory than a thousand."""
    lines = ([_cell(row[column]) for column in columns] for row in rows)
    first = [[column.upper() for column in columns], *islice(lines, 1000)]
    widths = [max(map(len, cells)) for cells in zip(*first, strict=True)]
    for line in chain(first, lines):
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: object) -> str:
    if value in (None, "", [], (), {}):
        return "-"
    text = json.dumps(value) if isinstance(value, (list, tuple, dict)) else str(value)
    return printable(text)


def printable(text: str) -> str:
    """Keys and paths come from callers, and must not steer the terminal."""
    return text if text.isprintable() else ascii(text)
