"""What stops an attempt. None is an ``Exception``, so no ``except Exception`` in the app carries on past one."""

from __future__ import annotations

#: The fixes that several kinds of misfit share.
PATCH_IT = "Keep the old way for open runs, and put the change under `if current_claim.patched('a-name'):`."
KEEP_TYPES = "Keep the old type, fields and parameters until the open runs are over, and give each new one a default."
RESTORE_KEY = "Put the earlier secret back in SECRET_KEY_FALLBACKS, or an earlier key in IDEM_ENCRYPTION_KEYS."


class Halt(BaseException):
    """The attempt can't go on. Its caller gets a refusal with this reason."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        self.reason = reason
        self.detail = detail


class Misfit(Halt):
    """The code does not fit the saved steps. Nothing is harmed, and other code may fit them again."""

    def __init__(self, detail: str, fix: str) -> None:
        super().__init__("outcome_unknown", detail)
        #: What the developer can do about it.
        self.fix = fix


class Postponed(Halt):
    """The run is left to a later attempt, which should come within ``time_left`` seconds, as for ``retry_for``."""

    def __init__(self, detail: str, time_left: float) -> None:
        super().__init__("in_progress", detail)
        self.time_left = time_left


class WorkerDied(BaseException):
    """The test kit's stand-in for a kill."""


#: The process is ending, so no caller is left to act on these.
KILLS = (SystemExit, WorkerDied)


def halt_in(error: BaseException | None) -> Halt | None:
    """The halt that this is or holds. A task group passes one on in a group of exceptions."""
    if isinstance(error, Halt):
        return error
    members = () if isinstance(error, Exception) else getattr(error, "exceptions", ())
    return next(filter(None, map(halt_in, members)), None)
