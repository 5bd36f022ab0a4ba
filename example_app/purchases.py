"""A purchase, in four steps. If it is cut off, the client's retry skips those that finished, and carries on."""

from __future__ import annotations

import json
import os
from contextlib import closing
from functools import cache
from http.client import HTTPConnection, HTTPException
from typing import Any

from flask import abort, current_app

from flask_idem import current_claim, step

from . import provider
from .database import HOLDS_KEYS, execute


def purchase(account: str, item: str, quantity: int, cents: int) -> int:
    order_id = write_order(account, item, quantity)
    charge_id = charge(cents)
    record_charge(order_id, charge_id)
    send_receipt(account, order_id)
    return order_id


@step(transaction=HOLDS_KEYS)  # The row and the checkpoint commit together: exactly once.
def write_order(account: str, item: str, quantity: int) -> int:
    statement = "INSERT INTO orders (account, item, quantity) VALUES (?, ?, ?) RETURNING id"
    return execute(statement, account, item, quantity)[0]["id"]


@step(repeatable=True)  # Safe to run again: each charge has a key of its own, which is the same on every attempt.
def charge(cents: int) -> str:
    return _ask_provider("/charges", {"cents": cents}, {"Idempotency-Key": current_claim.derive_key()})["id"]


@step(transaction=HOLDS_KEYS)
def record_charge(order_id: int, charge_id: str) -> None:
    execute("INSERT INTO payments VALUES (?, ?)", order_id, charge_id)


@step  # At most once: if it is cut off, a person decides.
def send_receipt(account: str, order_id: int) -> None:
    _ask_provider("/emails", {"to": account, "text": f"Thank you for order {order_id}."}, {})


def _ask_provider(path: str, body: object, headers: dict[str, str]) -> Any:
    config = current_app.config
    port = config.get("PROVIDER_PORT") or _own_provider(current_app.instance_path)
    headers = {**headers, "Content-Type": "application/json", "Shop-Worker": str(os.getpid())}
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=config.get("PROVIDER_TIMEOUT", 30))) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            return json.load(connection.getresponse())
    except (OSError, HTTPException):
        abort(504, "The provider did not answer. Retry with the same key.")


@cache
def _own_provider(home: str) -> int:
    """So that the shop runs with nothing else started. Each worker has one, and they share a file."""
    return provider.serve(provider.create_app(home)).port
