"""Commands that find a key, show it, settle it and give it back."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import IO, Any, TypeVar

import click
from werkzeug.datastructures import Headers

from ..functions.calls import METHOD
from ..operations.finding import MISSING
from ..operations.operations import Operations
from ..operations.records import Item, KeyRecord
from ..web.declaring.startup import WebRuntime
from .group import command
from .output import as_lines, as_row, next_commands, print_array, print_table, report, row_of_item
from .selecting import Selection, filter_options, selection_options

T = TypeVar("T")


def _header(text: str) -> tuple[str, str]:
    if not re.fullmatch(r"[\w-]+:[\t -~]*", text, re.ASCII):
        raise click.BadParameter("Write each as 'Name: value', in ASCII.")
    name, _, value = text.partition(":")
    return name, value.strip()


@command
@filter_options
def list_command(runtime: WebRuntime, as_json: bool, **filters: Any) -> None:
    """List the live keys. A request and its workflow are one line."""
    rows = map(row_of_item, Operations(runtime.app).items(**filters))
    if as_json:
        print_array(rows)
    else:
        print_table(rows, ("id", "state", "cause", "status", "created", "method", "path", "key"))


@command
@click.argument("id")
@click.option("--derive", "labels", multiple=True, metavar="NAME", help="Also show derive_key(NAME). May be repeated.")
def show_command(runtime: WebRuntime, id: str, labels: Sequence[str], as_json: bool) -> None:
    """Show one key and its workflow: steps, results, derived keys and history. The response is never printed."""
    operations = Operations(runtime.app)
    key = _require(operations.key(id))
    item = _require(operations.item(key.id))
    rows = {
        each.id: as_row(each) | {"derived_keys": {name: each.derive_key(name) for name in labels}} for each in item.keys
    }
    others = [row for each, row in rows.items() if each != key.id]
    blocks = [f"{_kind_of(each)}\n{as_lines(rows[each.id])}" for each in item.keys]
    text = "\n\n".join([*blocks, *filter(None, [next_commands(item)])])
    report(rows[key.id] | {"related": others}, text, as_json)


@command
@selection_options
@click.option("--status", type=click.IntRange(200, 599), default=200, show_default=True, help="The response's status.")
@click.option("--body", type=click.File("rb"), help="A file with the body, or - for standard input.")
@click.option("--header", multiple=True, type=_header, metavar="'NAME: VALUE'", help="A header. May be repeated.")
@click.option("--step", metavar="NAME", help="Settle only this step, with the body as its result.")
def settle_command(
    runtime: WebRuntime,
    step: str | None,
    status: int,
    body: IO[bytes] | None,
    header: Sequence[Any],
    as_json: bool,
    **choice: Any,
) -> None:
    """Make unknown keys done. Their retries get this response, as JSON unless a Content-Type header says otherwise.

    For a function's key, or with --step, the body is the result, as JSON.
    """
    data = body.read() if body else b""
    headers = Headers(header)
    if data and "Content-Type" not in headers:
        _parsed(data)
        headers["Content-Type"] = "application/json"
    selection = Selection(runtime, **choice)

    def settle(item: Item) -> None:
        first_open = next((key for key in item.keys if key.state != "done"), item.keys[0])
        response = _parsed(data) if step or first_open.method == METHOD else (data, status, headers)
        selection.operations.settle(item, response, step=step)

    if selection.is_many:
        selection.confirm("Their retries will all get this answer. Settle them?")
    selection.act("settled", settle, as_json, starts_again=step is not None)


@command
@selection_options
@click.option("--force", is_flag=True, help="Release it even if it is running or done, or no secret opens it.")
def release_command(runtime: WebRuntime, force: bool, as_json: bool, **choice: Any) -> None:
    """Give keys back, so that their next retries run. Finished steps stay finished."""
    selection = Selection(runtime, **choice)
    if not (force or selection.is_many):
        state = selection.items[0].subject.state
        if state == "running":
            raise click.ClickException("It is still running. Wait for it to end, or pass --force.")
        if state == "done":  # A retry or a resumer may have finished it since the operator looked.
            raise click.ClickException("It is done. To have it run a second time, pass --force.")
    selection.confirm("The next retry will run again. Release " + ("them?" if selection.is_many else "it?"))
    selection.act("released", partial(selection.operations.release, force=force), as_json, starts_again=True)


def _kind_of(key: KeyRecord) -> str:
    return "Workflow" if key.is_workflow else "Function" if key.method == METHOD else "Request"


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data) if data else None
    except (ValueError, RecursionError) as error:
        message = f"The body is not JSON ({error}). Put text in double quotes or, for a view, give its Content-Type."
        raise click.ClickException(message) from None


def _require(found: T | None) -> T:
    if found is None:
        raise click.ClickException(MISSING)
    return found
