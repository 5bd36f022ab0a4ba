"""Flask-Idem makes a POST safe to retry."""

from . import signals
from .core.errors import ResultError, StepError
from .current import RUN_AGAIN, current_claim, is_replay
from .errors import ConfigurationError, IdempotencyError, KeyStateError, WorkflowPending
from .extension import Idempotency
from .functions.steps import step
from .operations.census import AGES, Overview
from .operations.operations import Operations, Search
from .operations.records import CAUSES, HistoryEntry, Item, KeyRecord, StepRecord
from .web.callers.recogniser import GUEST
from .web.declaring.declare import Blueprint, IdempotentMixin, exempt, idempotent, webhook
from .web.request.key import from_form, from_header, from_json, from_route

__all__ = [
    "AGES",
    "CAUSES",
    "GUEST",
    "RUN_AGAIN",
    "Blueprint",
    "ConfigurationError",
    "HistoryEntry",
    "Idempotency",
    "IdempotencyError",
    "IdempotentMixin",
    "Item",
    "KeyRecord",
    "KeyStateError",
    "Operations",
    "Overview",
    "ResultError",
    "Search",
    "StepError",
    "StepRecord",
    "WorkflowPending",
    "current_claim",
    "exempt",
    "from_form",
    "from_header",
    "from_json",
    "from_route",
    "idempotent",
    "is_replay",
    "signals",
    "step",
    "webhook",
]
