"""What pytest needs around the servers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest

from .programs import MissingProgram, in_ci
from .servers import S


@contextmanager
def needing_programs() -> Iterator[None]:
    """A missing program skips the test, or fails it in CI."""
    try:
        yield
    except MissingProgram as error:
        (pytest.fail if in_ci() else pytest.skip)(str(error))


@contextmanager
def running(server: S) -> Iterator[S]:
    with ExitStack() as stack:
        with needing_programs():
            stack.enter_context(server)
        yield server
