"""The refusal that a duplicate gets for each verdict, from a view and a function alike."""

from __future__ import annotations

from ..core.claim import Claim
from ..core.verdicts import Verdict
from ..errors import IdempotencyError
from .reporter import Reporter

_REFUSALS = {
    "in_progress": ("in_progress", None),
    "reused": ("key_reused", None),
    "unknown": ("outcome_unknown", None),
    "unreadable": ("response_unavailable", "This key has been used, and its record can't be read."),
    "locked": (
        "response_unavailable",
        "This key has been used, and its record is sealed with a secret that the server does not have. The app's owner"
        " can put the earlier secret in SECRET_KEY_FALLBACKS.",
    ),
    "unproven": ("response_unavailable", None),
    "elsewhere": (
        "response_unavailable",
        "This same request was made under this key with other credentials, so it is not carried out again. Retry with"
        " the first ones, or look the result up. The app's owner can say who is calling with @idem.scope.",
    ),
}


def refuse(reporter: Reporter, reason: str, detail: str | None = None, status: int | None = None) -> IdempotencyError:
    """The refusal of a duplicate, reported."""
    reporter.duplicate(reason, detail)
    return IdempotencyError(reason, detail, status)


def refuse_for(verdict: Verdict, claim: Claim, reporter: Reporter, detail: str | None = None) -> IdempotencyError:
    reason, usual = _REFUSALS[verdict]
    cut_off = [step.name for step in claim.found.steps if step.state == "started"] if claim.found else []
    if verdict == "unknown" and claim.found and claim.found.obstacle:
        usual = claim.found.obstacle
    elif verdict == "unknown" and cut_off:
        usual = f"The first request with this key was cut off in the step {cut_off[-1]!r}, which may have taken effect."
    return refuse(reporter, reason, detail or usual)
