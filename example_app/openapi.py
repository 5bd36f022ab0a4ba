"""The API's OpenAPI document. It lists the shop's own answers; the plugin adds the key and the refusals."""

from __future__ import annotations

from typing import Any

from apispec import APISpec

from flask_idem.contrib.openapi import IdempotencyPlugin

from .carts import MOST, PRICES
from .provider import TEST_CARDS

INTEGER = {"type": "integer"}
WANTED = {"item": {"enum": list(PRICES)}, "quantity": {**INTEGER, "minimum": 1, "maximum": MOST, "default": 1}}
ORDER = {
    "id": INTEGER,
    "account": {"type": "string"},
    "cart_id": {"type": "string"},
    "lines": {"type": "array", "items": {"type": "object", "properties": {**WANTED, "cents": INTEGER}}},
    "cents": INTEGER,
    "charge": {"type": ["string", "null"]},
    "declined": {"enum": [0, 1]},
    "emailed": {"enum": [0, 1]},
    "refunds": INTEGER,
    "cancelled": {"enum": [0, 1]},
}
REFUNDS = {"type": "object", "properties": {"id": INTEGER, "refunds": INTEGER}}
ORDER_ID = {"name": "order_id", "in": "path", "schema": INTEGER}


def document() -> dict[str, Any]:
    spec = APISpec("Shop", "1", "3.1.0", [IdempotencyPlugin()], security=[{"token": []}])
    spec.components.security_scheme("token", {"type": "http", "scheme": "bearer"})
    spec.components.schema("Order", {"type": "object", "required": list(ORDER), "properties": ORDER})

    card = {"enum": list(TEST_CARDS), "default": "accepted"}
    wanted = _json({"type": "object", "required": ["item"], "properties": {**WANTED, "card": card}})
    create = {"requestBody": wanted, **_answers(201, "The new order.", "Order")}
    create["responses"][402] = {"description": "The card is declined. Use a new key for another.", **_json("Order")}
    index = _answers(200, "Your orders.", {"type": "array", "items": "Order"})
    spec.path("/orders", operations={"post": create, "get": index})
    for method, path, operation in [
        ("get", "/orders/{order_id}", _answers(200, "The order.", "Order")),
        ("post", "/admin/orders/{order_id}/refunds", _answers(201, "The order's count of refunds.", REFUNDS)),
        ("delete", "/admin/orders/{order_id}", _answers(204, "The order is cancelled.")),
    ]:
        spec.path(path, operations={method: operation}, parameters=[ORDER_ID])
    spec.path("/admin/stats", operations={"get": _answers(200, "The shop's counters.", {"type": "object"})})
    return spec.to_dict()


def _answers(status: int, description: str, schema: object = None) -> dict[str, Any]:
    success = {"description": description, **(_json(schema) if schema else {})}
    return {"responses": {status: success, "4XX": {"description": "The shop refuses.", "content": {"text/html": {}}}}}


def _json(schema: object) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
