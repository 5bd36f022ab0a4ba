"""A marketplace whose provider can be made to fail."""

from collections import Counter
from datetime import timedelta

from flask import Flask

from flask_idem import Idempotency, current_claim, idempotent, step
from flask_idem.stores import MemoryStore

KEY = {"Idempotency-Key": "8e03978e-40d5-43e8-bc93-6894a57f9324", "Authorization": "Bearer ann"}


class ProviderError(Exception):
    pass


class DeclinedError(Exception):
    pass


class Market:
    def __init__(self, store=None, **options):
        self.store = store or MemoryStore()
        self.app = Flask("market")
        self.idem = Idempotency(self.app, store=self.store, **options)
        #: The steps that raise, before their effect.
        self.down = set()
        self.calls = Counter()
        self._by_key = {}

    @property
    def effects(self):
        return list(self._by_key.values())

    def step(self, name, **options):
        """A call to a provider that takes an idempotency key."""

        def call(*arguments):
            self.calls[name] += 1
            if name in self.down:
                raise ProviderError(f"{name} is down")
            return self._by_key.setdefault(current_claim.derive_key(), name)

        return step(call, name=name, **options)

    def sale(self, retry_for=timedelta(hours=1), **options):
        charge = self.step("charge", repeatable=True)
        pay_out = self.step("pay_out", repeatable=True, retry_for=retry_for)
        refund = self.step("refund", repeatable=True)
        mail = self.step("mail", if_cut_off="skip")

        @self.idem.workflow("sale", **options)
        def sell(order: int) -> str:
            charge(order)
            try:
                pay_out(order)
            except ProviderError:
                refund(order)
                return "refunded"
            mail(order)
            return "paid"

        self.sell = sell
        return sell

    def view(self, function, **options):
        self.app.post("/", endpoint="view")(idempotent(**{"resumable": True, **options})(function))

    def post(self, headers=KEY):
        return self.app.test_client().post("/", headers=headers)

    def resume(self):
        return [key.state for key in self.idem.resume(now=True)]

    def key(self, path):
        [key] = (key for key in self.idem.keys(None) if key.path == path)
        return key

    def cli(self, *words, **options):
        return self.app.test_cli_runner().invoke(args=["idem", *words], **options)
