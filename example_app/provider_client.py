"""Calls to the payment and mail provider. A real shop would use the provider's own SDK."""

from __future__ import annotations

import json
import os
from contextlib import closing
from functools import cache
from http.client import HTTPConnection, HTTPException
from typing import Any

from flask import current_app

from . import provider


class ProviderError(Exception):
    """The provider failed or did not answer. It may have done the work all the same."""


class CardDeclinedError(Exception):
    """The provider has charged nothing, and never will under this key."""


def post(path: str, body: object, headers: dict[str, str]) -> Any:
    config = current_app.config
    port = config.get("PROVIDER_PORT") or _own_provider(current_app.instance_path)
    # Shop-Worker tells the demo which process to kill.
    headers = {**headers, "Content-Type": "application/json", "Shop-Worker": str(os.getpid())}
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=config.get("PROVIDER_TIMEOUT", 10))) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            if response.status == 402:
                raise CardDeclinedError
            if response.status != 200:
                raise ProviderError(f"{path} answered with {response.status}.")
            return json.load(response)
    except (OSError, HTTPException) as error:
        raise ProviderError(f"{path} did not answer.") from error


@cache
def _own_provider(home: str) -> int:
    """So that the shop runs with nothing else started. Each process has one, and they share a file."""
    return provider.serve(provider.create_app(home)).port
