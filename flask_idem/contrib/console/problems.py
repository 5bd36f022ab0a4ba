"""What keeps the console from showing a page, in words for the operator."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flask_idem import KeyStateError

logger = logging.getLogger("flask_idem")


class Problem(Exception):
    """Not an ``HTTPException``, or the app's handler for its status would replace the console's page."""

    def __init__(self, status: int, title: str, advice: str) -> None:
        super().__init__(title)
        self.status = status
        self.title = title
        self.advice = advice


@contextmanager
def reading_store() -> Iterator[None]:
    """Each store raises errors of its own. Their messages may name a host or a user, so only the log has those."""
    try:
        yield
    except KeyStateError as error:
        raise Problem(404, "No key has this id", str(error)) from error
    except NotImplementedError as error:
        advice = "Take a key's whole id from a log line or an event, and search for that."
        raise Problem(501, "This store can't list its keys", advice) from error
    except Exception as error:
        logger.exception("The console could not read the store.")
        advice = f"Reading it failed with {type(error).__name__}. Nothing was changed. The app's log has the details."
        raise Problem(503, "The store is not answering", advice) from error


def unconfirmed(error: Exception) -> Problem:
    """A write that failed may still have landed."""
    logger.error("An action in the console failed.", exc_info=error)
    advice = (
        f"It failed with {type(error).__name__}, and the store may be down. Look at the key's history before you act"
        " again. The app's log has the details."
    )
    return Problem(503, "The action may or may not have been done", advice)
