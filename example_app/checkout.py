"""The checkout, as a workflow. If it is cut off, a retry or ``flask idem resume`` finishes it."""

from __future__ import annotations

from flask_idem import current_claim, step

from . import provider_client
from .database import HOLDS_KEYS, execute
from .extension import idem


@idem.workflow("checkout")
def checkout(account: str, cart_id: str, cents: int, card: str) -> int | None:
    """The new order's id, whether paid or declined. ``None`` if the cart is ordered, or does not cost ``cents``."""
    order_id = write_order(cart_id, cents)
    if order_id is None:
        return None
    charge_id = charge(cents, card)
    if charge_id is None:
        record_decline(order_id)
        return order_id
    record_charge(order_id, charge_id)
    if send_receipt(account, order_id):
        record_email(order_id)
    return order_id


@step(transaction=HOLDS_KEYS)  # The row and the step's result commit together: exactly once.
def write_order(cart_id: str, cents: int) -> int | None:
    # A key stops the duplicates of one request. Two tabs send two requests, and the unique index stops the second.
    statement = """
        INSERT INTO orders (cart_id, cents)
        SELECT cart_id, sum(quantity * price) AS total FROM lines WHERE cart_id = ? GROUP BY cart_id HAVING total = ?
        ON CONFLICT (cart_id) WHERE NOT declined DO NOTHING RETURNING id
    """
    written = execute(statement, cart_id, cents)
    if not written:
        return None
    current_claim.note(order=f"Order {written[0]['id']}")  # The console's search finds the checkout by this.
    return written[0]["id"]


@step(repeatable=True)  # Safe to run again: the provider gets the same key on every attempt.
def charge(cents: int, card: str) -> str | None:
    """The charge's id, or ``None`` if the card is declined."""
    headers = {"Idempotency-Key": current_claim.derive_key()}
    try:
        return provider_client.post("/charges", {"cents": cents, "card": card}, headers)["id"]
    except provider_client.CardDeclinedError:
        # A decline is final, so it is a result. Any other error may hide a charge, so a later attempt asks again.
        return None


@step(repeatable=True)
def record_decline(order_id: int) -> None:
    execute("UPDATE orders SET declined = 1 WHERE id = ?", order_id)


@step(repeatable=True)
def record_charge(order_id: int, charge_id: str) -> None:
    execute("UPDATE orders SET charge = ? WHERE id = ?", charge_id, order_id)


@step(if_cut_off="skip")  # At most once, since an email takes no key. If it is cut off, it gives None.
def send_receipt(account: str, order_id: int) -> int | None:
    return provider_client.post("/emails", {"to": account, "text": f"Thank you for order {order_id}."}, {})["id"]


@step(repeatable=True)
def record_email(order_id: int) -> None:
    execute("UPDATE orders SET emailed = 1 WHERE id = ?", order_id)
