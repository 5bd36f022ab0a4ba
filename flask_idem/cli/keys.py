"""Commands that find a key, show it, settle it and give it back."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import IO

import click
from flask.cli import with_appcontext

from ..core.results import ResultError
from ..functions.once import METHOD
from ..functions.operations import MISSING, STATES, KeyRecord, Operations
from .access import resolved
from .output import Row, json_option, print_array, print_record, print_table

id_argument = click.argument("record_id", metavar="ID")


@click.command("list")
@click.option("--state", type=click.Choice(STATES), help="Only keys in this state.")
@click.option("--key", help="Only this key, as the caller sent it.")
@json_option
@with_appcontext
def list_command(state: str | None, key: str | None, as_json: bool) -> None:
    """List the live keys."""
    spellings = set() if key is None else {key, _unquoted(key)}
    needles = [spelling.encode(errors="replace") for spelling in spellings] or [b""]
    with resolved() as runtime:
        found = Operations(runtime).keys(state, lambda value: any(needle in value for needle in needles))
        rows = (_row(each) for each in found if key is None or each.key in spellings)
        if as_json:
            print_array(rows)
        else:
            print_table(rows, ("id", "state", "status", "created", "method", "path", "key"))


@click.command("show")
@id_argument
@click.option("--derive", "labels", multiple=True, metavar="NAME", help="Also show derive_key(NAME). May be repeated.")
@json_option
@with_appcontext
def show_command(record_id: str, labels: Sequence[str], as_json: bool) -> None:
    """Show one key, with its steps and their derived keys. The response is never printed."""
    with resolved() as runtime:
        key = _find(Operations(runtime), record_id)
    names = [*labels, *(step.name for step in key.steps)]
    print_record({**_row(key), "derived_keys": {name: key.derive_key(name) for name in names}}, as_json)


@click.command("settle")
@id_argument
@click.option("--status", type=click.IntRange(200, 599), default=200, show_default=True, help="The response's status.")
@click.option("--body", type=click.File("rb"), help="A file with the body, or - for standard input.")
@click.option("--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="A header. May be repeated.")
@json_option
@with_appcontext
def settle_command(record_id: str, status: int, body: IO[bytes] | None, headers: Sequence[str], as_json: bool) -> None:
    """Make an unknown key done. Its retries get this response, as JSON unless a Content-Type header says otherwise.

    For a function's key, the body is its result, as JSON.
    """
    if not all(re.fullmatch(r"[\w-]+:[\t -~]*", header, re.ASCII) for header in headers):
        raise click.BadParameter("Write each as 'Name: value', in ASCII.", param_hint="--header")
    data = body.read() if body else b""
    with resolved() as runtime:
        operations = Operations(runtime)
        key = _find(operations, record_id)
        try:
            operations.settle(key, _parsed(data) if key.method == METHOD else _response(data, status, headers))
        except (ResultError, ValueError) as error:
            raise click.ClickException(str(error)) from error
    click.echo(json.dumps({"settled": key.id}) if as_json else f"Settled {key.id}.")


@click.command("release")
@id_argument
@click.option("--yes", is_flag=True, help="Don't ask.")
@click.option("--force", is_flag=True, help="Release it even while it is running.")
@json_option
@with_appcontext
def release_command(record_id: str, yes: bool, force: bool, as_json: bool) -> None:
    """Give a key back, so that its next retry runs. Finished steps stay finished."""
    with resolved() as runtime:
        operations = Operations(runtime)
        key = _find(operations, record_id)
        if key.state == "running" and not force:
            raise click.ClickException("It is still running. Wait for it to end, or pass --force.")
        if not yes:
            print_record(_row(key), False, lambda line: click.echo(line, err=True))
            click.confirm("The next retry will run again. Release it?", abort=True, err=True)
        operations.release(key, force=force)
    click.echo(json.dumps({"released": key.id}) if as_json else f"Released {key.id}.")


def _response(data: bytes, status: int, headers: Sequence[str]) -> tuple[bytes, int, list[tuple[str, str]]]:
    pairs = [(name, value.strip()) for name, _, value in (header.partition(":") for header in headers)]
    if data and not any(name.lower() == "content-type" for name, _ in pairs):
        _parsed(data)
        pairs.append(("Content-Type", "application/json"))
    return data, status, pairs


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data) if data else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The body is not JSON ({error}). Fix it or, for a view, give its Content-Type.") from None


def _unquoted(key: str) -> str:
    """A header's key is stored without its quotes and escapes."""
    return re.sub(r"\\(.)", r"\1", key[1:-1]) if re.fullmatch(r'".+"', key) else key


def _find(operations: Operations, record_id: str) -> KeyRecord:
    if (key := operations.key(record_id)) is None:
        raise click.ClickException(MISSING)
    return key


def _row(key: KeyRecord) -> Row:
    row = {name: value for name, value in vars(key).items() if not name.startswith("_")}
    created = key.created and key.created.isoformat(timespec="seconds")
    return {**row, "created": created, "steps": list(map(asdict, key.steps))}
