"""A marketplace with the console mounted, and ways to leave its keys waiting for a person."""

import re

from flask import Flask, request

from flask_idem import Idempotency, Operations, current_claim, idempotent, step
from flask_idem.contrib import console
from flask_idem.testing import crash

OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}


class Desk:
    def __init__(self, store="memory://", **options):
        self.app = Flask(__name__)
        self.idem = Idempotency(self.app, store=store)
        self.operator, self.effects, self.error = "ann", [], None
        self.app.register_blueprint(console.blueprint(authorize=lambda: self.operator, **options), url_prefix="/idem")
        self.client = self.app.test_client()

        @step(repeatable=True)
        def reserve(order: str) -> dict[str, str]:
            return {"reservation": f"rs_{order}"}

        @step
        def charge(order: str) -> str:
            self.effects.append("charge")
            return "ch_1"

        @step(repeatable=True)
        def deliver(payment: str) -> None:
            self.effects.append(f"deliver {payment}")

        @self.idem.workflow("checkout")
        def checkout(order: str) -> str:
            current_claim.note(order=order)
            reserve(order)
            self._raise_error()
            deliver(charge(order))
            return "the-stored-result"

        @self.app.post("/orders")
        @idempotent(resumable=True)
        def order():
            return {"secret": checkout(request.json)}, 201

        @self.app.post("/refunds")
        @idempotent
        def refund():
            current_claim.note(order=request.json)
            self._raise_error()
            return {"secret": "the-stored-response"}, 201

    def _raise_error(self):
        if error := self.error:
            self.error = None
            raise error

    def call(self, key="k1", path="/orders", order="1041"):
        return self.app.test_client().post(path, json=order, headers={"Idempotency-Key": key})

    def item(self, key="k1"):
        [item] = Operations(self.app).items(key=key)
        return item

    def cut_off(self, key="k1", **details):
        with crash(self.app, "inside", "charge"):
            self.call(key, **details)
        return self.item(key)

    def unknown(self, key="k1", message="The bank did not answer in 30 s", **details):
        self.error = TimeoutError(message)
        self.call(key, "/refunds", **details)
        return self.item(key)

    def seen_to_fail(self, key="k1", **details):
        self.error = LookupError("No warehouse has this item")
        self.call(key, **details)
        return self.item(key)

    def get(self, path="/"):
        return self.client.get(f"/idem{path}")

    def first_page(self):
        Operations(self.app).overview(patience=30)
        return self.get().text

    def form(self, action, item):
        page = self.get(f"/{action}/{item.id}").text
        return dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page))

    def act(self, action, item, headers=OWN_PAGE, **fields):
        return self.client.post(f"/idem/{action}/{item.id}", data={"version": item.version, **fields}, headers=headers)
