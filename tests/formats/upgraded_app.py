"""An app that version 0.3.0 and today's code both run. Its provider is a file, with a line for each call."""

import json
import os
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pydantic
from flask import Flask

from flask_idem import Idempotency, current_claim, idempotent, step


@dataclass
class Line:
    item: str
    count: int = 1


class Patch(pydantic.BaseModel):
    name: str
    email: str | None = None


def build(folder, trouble=None):
    """``trouble`` befalls the charge, after the provider has seen it."""
    app = Flask("shop")
    idem = Idempotency(app, store=f"sqlite:///{folder}/keys.sqlite3", lease=0.2)
    log = Path(folder, "calls")

    def call(what):
        with log.open("a") as lines:
            print(json.dumps([what, current_claim.derive_key()]), file=lines)
        return what

    @step(name="reserve")
    def reserve(line, patch) -> str:
        return call("reserve")

    @step(name="charge", repeatable=True)
    def charge(line, cents) -> str:
        call("charge")
        if trouble == "kill":
            os._exit(0)
        if trouble == "error":
            raise ConnectionError
        return "paid"

    @idem.workflow("checkout")
    def checkout(line: Line, patch: Patch, cents) -> str:
        reserve(line, patch)
        return charge(line, cents)

    @idem.once("refund")
    def refund(line, patch) -> str:
        return call("refund")

    @idem.once("ship", key=lambda line, patch: line.item)
    def ship(line, patch) -> str:
        return call("ship")

    def buy():
        return checkout(Line("tea"), Patch(name="ann"), Decimal(15))

    app.post("/")(idempotent(resumable=True)(buy))
    return SimpleNamespace(
        idem=idem,
        app=app,
        buy=buy,
        post=lambda: app.test_client().post("/", headers={"Idempotency-Key": "order-1"}),
        refund=lambda **fields: refund(Line("tea"), Patch(name="ann", **fields)),
        ship=lambda: ship(Line("tea"), Patch(name="ann")),
        calls=lambda: [tuple(json.loads(line)) for line in log.read_text().splitlines()],
    )
