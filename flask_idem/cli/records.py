"""Commands that find a key, show it, settle it and give it back."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import IO, Any

import click
from werkzeug.datastructures import Headers
from werkzeug.http import unquote_header_value

from ..core.errors import ResultError
from ..core.packing import SHOWN_LENGTH
from ..functions.calls import METHOD
from ..functions.stored import KeyRecord
from ..operations.operations import MISSING, STATES, Operations
from ..web.declaring.startup import WebRuntime
from .group import command
from .output import as_lines, as_row, print_array, print_table, report


def _header(text: str) -> tuple[str, str]:
    if not re.fullmatch(r"[\w-]+:[\t -~]*", text, re.ASCII):
        raise click.BadParameter("Write each as 'Name: value', in ASCII.")
    name, _, value = text.partition(":")
    return name, value.strip()


@command
@click.option("--state", type=click.Choice(STATES), help="Only keys in this state.")
@click.option("--key", help="Only this key, as the caller sent it.")
def list_command(runtime: WebRuntime, state: str | None, key: str | None, as_json: bool) -> None:
    """List the live keys."""
    # A header's key is stored without its quotes and escapes.
    spellings = {key or "", unquote_header_value(key or "")}
    # Looking for the key's bytes first spares a large store the opening of every record. A sealed one shows
    # only the first few.
    needles = [spelling[:SHOWN_LENGTH].encode(errors="replace") for spelling in spellings]
    found = Operations(runtime).keys(state, lambda value: any(needle in value for needle in needles))
    rows = (as_row(each) for each in found if key is None or each.key in spellings)
    if as_json:
        print_array(rows)
    else:
        print_table(rows, ("id", "state", "status", "created", "method", "path", "key"))


@command
@click.argument("id")
@click.option("--derive", "labels", multiple=True, metavar="NAME", help="Also show derive_key(NAME). May be repeated.")
def show_command(runtime: WebRuntime, id: str, labels: Sequence[str], as_json: bool) -> None:
    """Show one key, with its steps, their results and their derived keys. The response is never printed."""
    key = _find(runtime, id)
    row = as_row(key)
    row["derived_keys"] = {name: key.derive_key(name) for name in labels}
    report(row, as_lines(row), as_json)


@command
@click.argument("id")
@click.option("--status", type=click.IntRange(200, 599), default=200, show_default=True, help="The response's status.")
@click.option("--body", type=click.File("rb"), help="A file with the body, or - for standard input.")
@click.option("--header", multiple=True, type=_header, metavar="'NAME: VALUE'", help="A header. May be repeated.")
@click.option("--step", metavar="NAME", help="Settle only this step, with the body as its result.")
def settle_command(
    runtime: WebRuntime,
    id: str,
    step: str | None,
    status: int,
    body: IO[bytes] | None,
    header: Sequence[Any],
    as_json: bool,
) -> None:
    """Make an unknown key done. Its retries get this response, as JSON unless a Content-Type header says otherwise.

    For a function's key, or with --step, the body is the result, as JSON.
    """
    data = body.read() if body else b""
    key = _find(runtime, id)
    headers = Headers(header)
    if data and "Content-Type" not in headers:
        _parsed(data)
        headers["Content-Type"] = "application/json"
    try:
        Operations(runtime).settle(
            key, _parsed(data) if step or key.method == METHOD else (data, status, headers), step, by_name=True
        )
    except (ResultError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    report({"settled": key.id}, f"Settled {key.id}.", as_json)


@command
@click.argument("id")
@click.option("--yes", is_flag=True, help="Don't ask.")
@click.option("--force", is_flag=True, help="Release it even while it is running, or if no secret opens it.")
def release_command(runtime: WebRuntime, id: str, yes: bool, force: bool, as_json: bool) -> None:
    """Give a key back, so that its next retry runs. Finished steps stay finished."""
    key = _find(runtime, id)
    if key.state == "running" and not force:
        raise click.ClickException("It is still running. Wait for it to end, or pass --force.")
    if not yes:
        click.confirm(f"{as_lines(as_row(key))}\nThe next retry will run again. Release it?", abort=True, err=True)
    Operations(runtime).release(key, force=force, by_name=True)
    report({"released": key.id}, f"Released {key.id}.", as_json)


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data) if data else None
    except (ValueError, RecursionError) as error:
        message = f"The body is not JSON ({error}). Fix it or, for a view, give its Content-Type."
        raise click.ClickException(message) from None


def _find(runtime: WebRuntime, id: str) -> KeyRecord:
    if (key := Operations(runtime).key(id)) is None:
        raise click.ClickException(MISSING)
    return key
