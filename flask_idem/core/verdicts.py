"""What a claim finds out as it begins, and what it reports as it ends."""

from __future__ import annotations

from typing import Literal, Protocol

Verdict = Literal[
    "run",
    "recover",  # The claim is won, and the app's recover function is to say what the first attempt did.
    "done",
    "in_progress",
    "unknown",
    "reused",  # The key was used for another request.
    "unproven",  # The request differs from the first in something that a retry must match.
    "elsewhere",  # The same request was made under another name.
    "unreadable",
    "locked",  # None of the app's secrets opens the record, and no attempt is under way.
    "absent",  # For a claim that takes nothing: there is no record.
]
WINS = ("run", "recover")

Outcome = Literal["stored", "kept", "released", "lost"]


class Listener(Protocol):
    """Hears of a claim, perhaps after its request and on another thread. Its ``str()`` names that request."""

    def ended(self, outcome: Outcome) -> None: ...

    def store_failed(self, operation: str, error: Exception) -> None: ...
