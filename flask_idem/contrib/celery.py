"""A base class for Celery tasks under ``@idem.once``."""

from functools import wraps
from typing import Any

from celery import Task  # type: ignore[import-untyped]
from celery.exceptions import Ignore, Retry  # type: ignore[import-untyped]

from ..errors import IdempotencyError, WorkflowPending
from ..functions.queues import DONE_EXCEPTIONS, max_kills

# Task.replace() raises Ignore too. After Reject or Retry the message may come again, so those two stay failures.
DONE_EXCEPTIONS.add(Ignore)

# Celery itself sets no limit to the redeliveries of reject_on_worker_lost.
_MAX_KILLS = 5


class OnceTask(Task):  # type: ignore[misc]
    """Sends its message again, ``default_retry_delay`` seconds later, while the key is busy or the store is down::

        @celery.task(base=OnceTask)
        @idem.once("ship")
        def ship(order_id): ...

    For a pending workflow it waits for that one's ``retry_after``, and fails once the workflow is stuck.
    Waiting uses none of the task's own retries. The message is also delivered again if its worker dies,
    until that has happened five times in a row. ``Ignore`` and ``replace()`` leave the key done.
    """

    acks_late = True
    reject_on_worker_lost = True
    default_retry_delay = 10

    def __init__(self) -> None:
        run = self.run  # type: ignore[has-type]

        # Celery later puts autoretry_for around this wrapper, so autoretry_for=[Exception] never sees a busy key.
        @wraps(run)
        def run_or_wait(*args: Any, **kwargs: Any) -> Any:
            token = max_kills.set(_MAX_KILLS)
            try:
                return run(*args, **kwargs)
            except IdempotencyError as refusal:
                delay = self._delay_after(refusal)
                if delay is None or self.request.called_directly or self.request.is_eager:
                    raise
                # Task.retry would count this as a retry, and keep a raised max_retries for the task's later calls.
                self.signature_from_request(countdown=delay).apply_async()
                raise Retry(exc=refusal, when=delay) from None
            finally:
                max_kills.reset(token)

        self.run = run_or_wait

    def _delay_after(self, refusal: IdempotencyError) -> float | None:
        if isinstance(refusal, WorkflowPending):
            return None if refusal.is_stuck else refusal.retry_after
        return self.default_retry_delay if refusal.retry_after else None
