"""An ``abort()`` with a 4xx, which ends a workflow as a result does. Each later call gets it again.

An exception with which a queue's task says that it is done is stored in the same way.
"""

from __future__ import annotations

from typing import Any

from flask import Response
from werkzeug.exceptions import HTTPException

from ..core.errors import OwnError
from ..core.steps.failures import pack_failure, unpack_failure
from ..web.response.handlers import is_abort
from ..web.response.stored import revive, serialise

# No result begins so, and version 0.3.0 can't decode it as one.
_MARK = b"\xc1abort"


def status_of_abort(error: Any) -> int | None:
    """``None`` unless it is an abort with a 4xx."""
    if isinstance(error, OwnError) or not is_abort(error):
        return None
    source = getattr(error, "response", None) or error
    status = getattr(source, "status_code", None) or getattr(source, "code", None)
    return status if status in range(400, 500) else None


def pack_abort(error: BaseException) -> bytes:
    if (response := getattr(error, "response", None)) is None:
        return _MARK + pack_failure(error)[0]
    stored = serialise(response.status, list(response.headers), response.get_data())
    return _MARK + pack_failure(error, response=stored)[0]


def unpack_abort(data: bytes) -> BaseException | None:
    """``None`` if the data is a result. Raises one of ``UNFIT``."""
    if not data.startswith(_MARK):
        return None
    error = unpack_failure(data.removeprefix(_MARK))
    if isinstance(error, HTTPException) and (stored := vars(error).get("response", b"")) is not None:
        error.response = revive(stored, Response)
        if error.response is None:
            raise ValueError("its response was not kept")
    return error
