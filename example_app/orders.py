"""The customers' API. Every POST here needs a key."""

from __future__ import annotations

from typing import Any

from flask import abort, g, request, url_for
from flask.typing import ResponseReturnValue

from flask_idem import Blueprint, step

from . import carts
from .accounts import authenticate
from .checkout import checkout
from .database import HOLDS_KEYS, execute
from .provider import TEST_CARDS

_ORDERS = "SELECT orders.*, account FROM orders JOIN carts ON carts.id = cart_id WHERE account = ?"

blueprint = Blueprint("orders", __name__, url_prefix="/orders")
blueprint.before_request(authenticate)
blueprint.idempotent(resumable=True)


@blueprint.post("")
def create() -> ResponseReturnValue:
    wanted = request.get_json()
    if not isinstance(wanted, dict):
        abort(400, "Send a JSON object with item and quantity.")
    item = wanted.get("item")
    quantity = wanted.get("quantity", 1)
    if item not in list(carts.PRICES) or type(quantity) is not int or not 1 <= quantity <= carts.MOST:
        abort(400, f"Order 1 to {carts.MOST} of: {', '.join(carts.PRICES)}.")
    card = wanted.get("card", "accepted")
    if card not in TEST_CARDS:
        abort(400, f"Pay with one of the test cards: {', '.join(TEST_CARDS)}.")
    cart_id, cents = fill_cart(g.account, item, quantity)
    # If the provider fails, WorkflowPending becomes 409 in_progress, and the client's retry gets the order.
    order = show(checkout(g.account, cart_id, cents, card))
    return order, 402 if order["declined"] else 201, {"Location": url_for(".show", order_id=order["id"])}


@step(transaction=HOLDS_KEYS)
def fill_cart(account: str, item: str, quantity: int) -> tuple[str, int]:
    """The cart's id and its total. The price is read inside the step, since it may change before a retry."""
    cart_id = carts.create(account)
    carts.add(cart_id, item, quantity)
    return cart_id, quantity * carts.PRICES[item]


@blueprint.get("")
def index() -> ResponseReturnValue:
    return [_with_lines(order) for order in placed_by(g.account)]


@blueprint.get("/<int:order_id>")
def show(order_id: int) -> dict[str, Any]:
    # The id goes in as text, since a number from a URL may be too large for SQLite.
    found = execute(f"{_ORDERS} AND orders.id = ?", g.account, str(order_id))
    return _with_lines(found[0]) if found else abort(404)


def placed_by(account: str) -> list[dict[str, Any]]:
    return execute(f"{_ORDERS} ORDER BY orders.id", account)


def _with_lines(order: dict[str, Any]) -> dict[str, Any]:
    return {**order, "lines": carts.lines(order["cart_id"])}
