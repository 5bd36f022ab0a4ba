"""A last call before SIGTERM ends a process that has no handler for it."""

from __future__ import annotations

import _thread
import os
import signal
from collections.abc import Callable
from contextlib import suppress


def before_sigterm(flush: Callable[[], None]) -> None:
    """Most servers turn SIGTERM into an exit. Where nothing does, as under waitress, its kill waits for ``flush``."""

    def flush_and_die() -> None:
        try:
            flush()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_sigterm(*_: object) -> None:
        if step_aside():  # Not when a later handler passes the signal on: that one decides how the process ends.
            # A handler must not wait: it may have interrupted the holder of a lock, or gevent's hub.
            _thread.start_new_thread(flush_and_die, ())

    def step_aside() -> bool:
        if is_ours := signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return is_ours

    if os.name == "posix" and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGTERM, on_sigterm)
            # A pool's child must die when it is told to, even in a long call into C.
            os.register_at_fork(after_in_child=step_aside)
