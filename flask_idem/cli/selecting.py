"""The keys that a command is about: those with the ids that it is given, or those that match its filters."""

from __future__ import annotations

import getpass
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any, TypeVar

import click

from ..core.errors import ResultError
from ..errors import KeyStateError
from ..operations.finding import MISSING
from ..operations.operations import Operations
from ..operations.records import STATES, Item
from ..web.declaring.startup import WebRuntime
from .output import as_lines, as_row, printable, report

F = TypeVar("F", bound=Callable[..., Any])


def _notes(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    if not all("=" in text for text in texts):
        raise click.BadParameter("Write each as NAME=VALUE.")
    return dict(text.split("=", 1) for text in texts)


def filter_options(function: F) -> F:
    for option in (
        click.option("--key", help="Only this key, as the caller sent it."),
        click.option(
            "--note", "notes", multiple=True, callback=_notes, metavar="NAME=VALUE", help="Only with this note."
        ),
        click.option("--path", help="Only this path, or this function's or workflow's name."),
        click.option("--stuck", is_flag=True, callback=lambda *given: given[-1] or None, help="Only what is stuck."),
        click.option("--state", type=click.Choice(STATES), help="Only keys in this state."),
    ):
        function = option(function)
    return function


def selection_options(function: F) -> F:
    function = click.option("--by", metavar="NAME", help="Who has decided. By default, your user name.")(function)
    function = click.option("--yes", is_flag=True, help="Don't ask.")(function)
    return click.argument("ids", nargs=-1)(filter_options(function))


class Selection:
    def __init__(self, runtime: WebRuntime, ids: Sequence[str], yes: bool, by: str | None, **filters: Any) -> None:
        if bool(ids) == any(filters.values()):
            raise click.UsageError("Give ids, or else filters such as --stuck and --path.")
        self.operations = Operations(runtime.app, by=by or _user_name())
        self.is_many = len(ids) != 1
        self._asks = not yes
        found = map(self._named, ids) if ids else self.operations.items(**filters)
        self.items = list({item.subject.id: item for item in found}.values())

    def _named(self, id: str) -> Item:
        """A workflow's id leaves out its request, whose own work nobody has vouched for."""
        key = self.operations.key(id)
        item = self.operations.item(key.id) if key else None
        if key is None or item is None:
            raise click.ClickException(f"{printable(id)}: {MISSING}" if self.is_many else MISSING)
        return Item(tuple(dropwhile(lambda each: each.id != key.id, item.keys)))

    def confirm(self, question: str) -> None:
        if self._asks and self.items:
            lines = map(_one_line, self.items) if self.is_many else map(as_lines, map(as_row, self.items[0].keys))
            click.confirm("\n".join([*lines, question]), abort=True, err=True)

    def act(self, verb: str, action: Callable[[Item], None], as_json: bool, *, starts_again: bool) -> None:
        """One key that can't be changed does not stop the others."""
        changed = []
        left = {}
        for item in self.items:
            try:
                if self.is_many:
                    _check_one_of_many(item, starts_again)
                action(item)
                changed.append(item.id)
            except (ResultError, ValueError) as error:
                if not self.is_many:
                    raise click.ClickException(str(error)) from error
                left[item.id] = str(error)
        lines = [f"{verb.title()} {id}." for id in changed] + [f"Left {id}: {why}" for id, why in left.items()]
        data = {verb: changed, "left": left} if self.is_many else {verb: changed[0]}
        report(data, "\n".join(map(printable, lines)) or "No key matches.", as_json)
        if left:
            raise SystemExit(1)


def _check_one_of_many(item: Item, starts_again: bool) -> None:
    if item.subject.state == "done":
        raise KeyStateError("It is done.")
    if starts_again and any(key.failure_was_seen for key in item.keys):
        raise KeyStateError("Its caller saw it fail, so it starts again only if you give its id alone.")


def _one_line(item: Item) -> str:
    key = item.keys[0]
    return printable(f"{item.id}  {item.cause or item.subject.state}  {key.method} {key.path}  {key.key}")


def _user_name() -> str | None:
    with suppress(OSError, KeyError):  # A container's user may have no name.
        return getpass.getuser()
    return None
