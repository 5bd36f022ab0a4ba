"""The versions of the sale's code. A process learns its own as it starts, from a file in the run's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

#: "patched" adds a step to "first", behind ``patched()``. "bad" adds another to that, with no patch.
FIRST, PATCHED, BAD = "first", "patched", "bad"
WITH_A_ROLLBACK = (PATCHED, BAD, PATCHED)


class Deploy(NamedTuple):
    number: int = 0
    release: str = FIRST
    is_last: bool = True

    @classmethod
    def current(cls, folder: Path) -> Deploy:
        path = folder / "deploy.json"
        return cls(*json.loads(path.read_text())) if path.exists() else cls()

    def install(self, folder: Path) -> None:
        draft = folder / "deploy.draft"
        draft.write_text(json.dumps(self))
        draft.replace(folder / "deploy.json")
