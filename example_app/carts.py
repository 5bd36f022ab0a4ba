"""Carts. They are in the database, so that every tab and every retry sees the same one."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from .database import execute

PRICES = {"tea": 300, "coffee": 400, "cocoa": 350}  # In cents.
MOST = 99

_ORDERED = "SELECT cart_id FROM orders WHERE NOT declined"
_OPEN = f"SELECT id FROM carts WHERE account = ? AND id NOT IN ({_ORDERED}) ORDER BY rowid DESC"


def create(account: str) -> str:
    return execute("INSERT INTO carts VALUES (?, ?) RETURNING id", uuid4().hex, account)[0]["id"]


def current(account: str) -> str:
    """The id of the newest cart that the account has not ordered yet. It gets a new one if there is none."""
    execute(f"INSERT INTO carts SELECT ?, ? WHERE NOT EXISTS ({_OPEN})", uuid4().hex, account, account)
    return execute(_OPEN, account)[0]["id"]


def add(cart_id: str, item: str, quantity: int) -> None:
    """A negative quantity takes some out. A cart that has been ordered stays as it is."""
    # One statement checks and writes, so no order gets between.
    statement = f"""
        INSERT INTO lines SELECT ?, ?, max(?, 0), ? WHERE ? NOT IN ({_ORDERED})
        ON CONFLICT (cart_id, item) DO UPDATE SET quantity = max(0, min(quantity + ?, ?))
    """
    execute(statement, cart_id, item, quantity, PRICES[item], cart_id, quantity, MOST)


def lines(cart_id: str) -> list[dict[str, Any]]:
    statement = """
        SELECT item, quantity, quantity * price AS cents FROM lines WHERE cart_id = ? AND quantity > 0 ORDER BY rowid
    """
    return execute(statement, cart_id)
