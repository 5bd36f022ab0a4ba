"""What all commands share: the app's runtime, ``--json``, and each failure as one line instead of a traceback."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from flask import current_app
from flask.cli import AppGroup

from ..core.outages import summarise
from ..errors import ConfigurationError, KeyStateError
from ..web.declaring.startup import runtime_of

idem_command = AppGroup("idem", help="Inspect idempotent routes and keys.")


def command(function: Callable[..., None]) -> click.Command:
    """Add ``list_command`` as ``flask idem list``. It is given the runtime, and then its options."""

    @idem_command.command(function.__name__.removesuffix("_command"))
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(function)
    def run(**options: Any) -> None:
        try:
            runtime = runtime_of(current_app)
            runtime.resolve(warn=False)
            function(runtime, **options)
        except (click.ClickException, click.Abort, BrokenPipeError):
            raise
        except (ConfigurationError, KeyStateError) as error:
            raise click.ClickException(str(error)) from error
        except NotImplementedError:
            raise click.ClickException(
                "This store can't list its keys. Take the id from a log line or an event, and use: flask idem show ID"
            ) from None
        except Exception as error:
            raise click.ClickException(f"The store failed: {summarise(error)}") from error

    return run
