"""The command that finishes workflows."""

from __future__ import annotations

import json
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, islice

import click

from ..core.outages import summarise
from ..operations.acting import Operator
from ..operations.crew import Crew, Job
from ..operations.finding import Finder
from ..operations.operations import Operations
from ..operations.records import Item, KeyRecord
from ..operations.resumer import Resumer
from ..stores.base import can_list
from ..web.declaring.startup import WebRuntime
from .dry_run import dry_run
from .group import command
from .output import as_row, next_commands, printable

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_NAP_SECONDS = 0.1
_NAMED_KEYS = 10


@command
@click.argument("ids", nargs=-1)
@click.option("--now", is_flag=True, help="Leave no pause after a workflow's last attempt.")
@click.option("--watch", is_flag=True, help="Keep looking for work until SIGTERM or SIGINT.")
@click.option("--interval", type=click.FloatRange(0.01), default=0.5, show_default=True, help="Seconds between looks.")
@click.option("--concurrency", type=click.IntRange(1), default=4, show_default=True, help="Attempts at once.")
@click.option("--stuck", is_flag=True, help="Make one more attempt at each stuck workflow, where that is safe.")
@click.option("--dry-run", "is_dry_run", is_flag=True, help="List the open workflows that this code would not fit.")
@click.option("--workflow", metavar="NAME", help="With --stuck or --dry-run: only the workflows of this name.")
def resume_command(
    runtime: WebRuntime,
    ids: Sequence[str],
    now: bool,
    watch: bool,
    interval: float,
    concurrency: int,
    stuck: bool,
    is_dry_run: bool,
    workflow: str | None,
    as_json: bool,
) -> None:
    """Make one attempt at each workflow that is due, or at those with these ids.

    It fails while any workflow waits for a person.
    """
    if [bool(ids), watch, stuck, is_dry_run].count(True) > 1:
        raise click.UsageError("Give only one of ids, --watch, --stuck and --dry-run.")
    if workflow is not None and not (stuck or is_dry_run):
        raise click.UsageError("--workflow goes with --stuck or --dry-run.")
    if not ids and not can_list(runtime.keyspace.store):
        raise click.ClickException(
            "This store can't list its keys. Take the id from a log line or an event, and use: flask idem resume ID"
        )
    if is_dry_run:
        return dry_run(runtime, workflow, as_json)

    resumer = Resumer(runtime)
    with _stopping_on_a_signal(resumer), Crew(concurrency, partial(_print_attempt, as_json)) as crew:
        if watch:
            # With --now on every look, a short outage would use up all of a workflow's attempts.
            looks = (resumer.watched_jobs(now=now and number == 0) for number in count())
            return _keep_looking(lambda: crew.start(next(looks)), resumer, interval)
        jobs: Iterable[Job] = resumer.stuck_jobs(workflow) if stuck else resumer.due_jobs(now=now)
        crew.start(_named_jobs(runtime, resumer, ids) if ids else jobs)
    operations = Operations(runtime.app)
    items = filter(None, map(operations.item, ids or (key.id for key in resumer.stuck_keys())))
    _fail_for(list(islice((item for item in items if item.subject.is_stuck), _NAMED_KEYS + 1)))


def _named_jobs(runtime: WebRuntime, resumer: Resumer, ids: Sequence[str]) -> Iterator[Job]:
    """A workflow whose caller saw it fail starts again only if it is named alone."""
    operator = Operator(runtime, Finder(runtime), None)
    for found in [operator.read(id)[-1] for id in ids]:
        if len(ids) == 1 or not found.progress.is_seen:
            yield from resumer.named_jobs(found)


def _print_attempt(as_json: bool, key: KeyRecord) -> None:
    outcome = "finished" if key.state == "done" else f"failed ({key.failure or key.state})"
    if key.state != "done" and not key.is_stuck:
        outcome += ", and resumers will try again"
    click.echo(
        json.dumps(as_row(key)) if as_json else printable(f"{key.path} {key.id}: attempt {key.attempt} {outcome}")
    )


def _fail_for(stuck: list[Item]) -> None:
    lines = []
    for item in stuck[:_NAMED_KEYS]:
        key = item.subject
        lines += [printable(f"{key.path} {key.id}: {key.stuck_reason}"), *next_commands(item).splitlines()[1:]]
    if len(stuck) > _NAMED_KEYS:
        lines.append("There are more. See them all with: flask idem list --stuck")
    if lines:
        raise click.ClickException("\n".join(["Waiting for a person:", *lines, "To see its steps: flask idem show ID"]))


@contextmanager
def _stopping_on_a_signal(resumer: Resumer) -> Iterator[None]:
    """The first signal lets the running steps finish, and a second ends the process at once."""

    def stop(*_: object) -> None:
        resumer.stop()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _keep_looking(look: Callable[[], None], resumer: Resumer, interval: float) -> None:
    is_down = False
    while not resumer.is_stopping:
        try:
            look()
            is_down = False
        except BrokenPipeError:
            raise
        except Exception as error:
            if not is_down:
                click.echo(f"The store failed, and will be tried again: {summarise(error)}", err=True)
            is_down = True
        next_look = time.monotonic() + interval
        while not resumer.is_stopping and (time_left := next_look - time.monotonic()) > 0:
            time.sleep(min(time_left, _NAP_SECONDS))
