"""JSON bodies of several shapes, each of about a given size."""

from __future__ import annotations

import base64
import json
import random
from typing import Any


def order_json(size: int) -> bytes:
    """An order of about this many bytes."""
    generator = random.Random(size)
    order: dict[str, Any] = {"customer": "cus_9f83jd72hs", "currency": "eur", "note": "Leave at the door", "lines": []}
    length = len(json.dumps(order))
    while length < size - 60:
        line = {
            "sku": f"SKU-{generator.randrange(10**6):06}",
            "name": generator.choice(["Green tea", "Café crème", "Cocoa beans"]),
            "quantity": generator.randrange(1, 20),
            "price": generator.randrange(100, 9999) / 100,
            "gift": generator.random() < 0.1,
        }
        order["lines"].append(line)
        length += len(json.dumps(line)) + 2
    return json.dumps(order).encode()


def exponents_json(size: int) -> bytes:
    generator = random.Random(size)
    readings = [generator.gauss(0, 1) * 10 ** generator.randrange(-12, -4) for _ in range(size // 24)]
    return json.dumps({"readings": readings}).encode()


def string_json(size: int) -> bytes:
    return json.dumps({"file": base64.b64encode(random.Random(size).randbytes(size * 3 // 4)).decode()}).encode()


def escaped_json(size: int) -> bytes:
    generator = random.Random(size)
    messages = ["".join(generator.choices('привет 世界 "\n\\é', k=200)) for _ in range(size // 890)]
    return json.dumps({"messages": messages}).encode()
