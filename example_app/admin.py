"""The shop's own API. Both POST and DELETE need a key."""

from __future__ import annotations

from flask import abort, g
from flask.typing import ResponseReturnValue

from flask_idem import Blueprint

from . import counters
from .accounts import authenticate
from .database import execute

blueprint = Blueprint("admin", __name__, url_prefix="/admin")
blueprint.idempotent(methods=["POST", "DELETE"])


@blueprint.before_request
def require_admin() -> None:
    authenticate()
    if g.account != "admin":
        abort(403)


@blueprint.post("/orders/<int:order_id>/refunds")
def refund(order_id: int) -> ResponseReturnValue:
    statement = "UPDATE orders SET refunds = refunds + 1 WHERE id = ? AND charge IS NOT NULL RETURNING id, refunds"
    refunded = execute(statement, str(order_id))
    return (refunded[0], 201) if refunded else abort(404, "No paid order has this id.")


@blueprint.delete("/orders/<int:order_id>")
def cancel(order_id: int) -> ResponseReturnValue:
    # The row stays, or its cart could be ordered again. An unpaid order is left alone: a resumer may charge it.
    statement = "UPDATE orders SET cancelled = 1 WHERE id = ? AND charge IS NOT NULL AND NOT cancelled RETURNING id"
    return ("", 204) if execute(statement, str(order_id)) else abort(404, "No paid order to cancel has this id.")


@blueprint.get("/stats")
def stats() -> ResponseReturnValue:
    return {**execute("SELECT count(*) AS orders FROM orders")[0], **counters.totals()}
