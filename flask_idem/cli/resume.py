"""The command that finishes workflows."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Callable

import click

from ..core.outages import summarise
from ..errors import KeyStateError
from ..functions.resuming import Resumer
from ..stores.base import can_list
from ..web.runtime import Runtime
from .group import command
from .output import as_row, printable


@command
@click.argument("id", required=False)
@click.option("--now", is_flag=True, help="Leave no pause after a workflow's last attempt.")
@click.option("--watch", is_flag=True, help="Keep looking for work until SIGTERM.")
@click.option("--interval", type=click.FloatRange(0.01), default=5.0, show_default=True, help="Seconds between looks.")
def resume_command(runtime: Runtime, id: str | None, now: bool, watch: bool, interval: float, as_json: bool) -> None:
    """Make one attempt at each workflow that failed or whose worker died, or at the one with this id.

    It fails while any workflow waits for a person.
    """
    stopping = threading.Event()

    def make_attempts() -> Resumer:
        resumer = Resumer(runtime)
        for key in resumer.resume(id, now=now):
            outcome = "finished" if key.state == "done" else f"failed ({key.failure or key.state})"
            line = printable(f"{key.path} {key.id}: attempt {key.attempt} {outcome}")
            click.echo(json.dumps(as_row(key)) if as_json else line)
            if stopping.is_set():
                break
        return resumer

    if id is None and not can_list(runtime.keyspace.store):
        raise click.ClickException(
            "This store can't list its keys. Take the id from a log line or an event, and use: flask idem resume ID"
        )
    if watch:
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())  # The attempt that is under way may finish.
        _keep_looking(make_attempts, stopping, interval)
    elif stuck := list(make_attempts().stuck()):
        raise click.ClickException(f"Waiting for a person: {', '.join(key.id for key in stuck)}")


def _keep_looking(make_attempts: Callable[[], object], stopping: threading.Event, interval: float) -> None:
    is_down = False
    while not stopping.is_set():
        try:
            make_attempts()
            is_down = False
        except (KeyStateError, BrokenPipeError):
            raise
        except Exception as error:
            if not is_down:
                click.echo(f"The store failed, and will be tried again: {summarise(error)}", err=True)
            is_down = True
        stopping.wait(interval)
