"""An app whose view calls a workflow that sells: it charges the buyer, and then pays the seller or refunds.

What goes wrong in a sale follows from its order alone, and the providers keep all they know in the run's folder. So any
process can carry on with any sale, even one of another release.
"""

from __future__ import annotations

import os
import time
from datetime import timedelta
from pathlib import Path

from flask import Flask, g, request

from flask_idem import Idempotency, WorkflowPending, current_claim, idempotent, step
from flask_idem.core import workflows
from flask_idem.core.halts import Misfit

from .app import PlannedFailure, has_database, order_of_request, use_database
from .evidence import Journal, Order, Trouble, sale_of, waits_for_a_deploy
from .releases import BAD, FIRST, Deploy

LEASE = 3
PAYOUT_PATIENCE = timedelta(seconds=2)
#: After any attempt but the first. It is below the second that a client waits, since each retry starts the pause again.
PAUSE = 0.5


class PayoutRefused(Exception):
    pass


class Providers:
    """The other services. All but the mail server honour their keys, so only a call with a new key is a new effect."""

    def __init__(self, folder: Path, journal: Journal, deploy: Deploy, *, careless: bool) -> None:
        self._refunds = folder / "refunds"
        self._refunds.mkdir(exist_ok=True)
        self._bookings = folder / "bookings"
        self._bookings.mkdir(exist_ok=True)
        self._deploy = deploy
        self._journal = journal
        self._careless = careless

    def ask(self, name: str) -> str:
        key = os.urandom(8).hex() if self._careless else current_claim.derive_key()
        self._journal.write("provider", *g.order, name, key)
        time.sleep(0.005)  # So that some kills fall between an effect and its checkpoint.
        return key

    def pay_out(self) -> str:
        if g.trouble is Trouble.PAYOUT_FOR_A_WHILE and current_claim.attempt <= 2:
            raise PayoutRefused
        # It comes back once the buyer has a refund, so an attempt that wrongly asks again does pay the seller.
        if g.trouble is Trouble.PAYOUT_FOR_GOOD and not self._has_refunded_before():
            raise PayoutRefused
        return self.ask("payout")

    def refund(self) -> str:
        """The first reply is lost, so that another attempt has to find its way past the payout."""
        receipt = self.ask("refund")
        self._refund_in(current_claim.attempt).touch()
        if not self._has_refunded_before():
            raise PlannedFailure
        return receipt

    def book_carrier(self) -> None:
        """It keeps some sales open until a process of a later deploy asks, however fast or slow the machine is."""
        if self._deploy.is_last or not waits_for_a_deploy(g.order):
            return
        *earlier, this = (self._bookings / "-".join([*g.order, str(n)]) for n in range(self._deploy.number + 1))
        if any(booking.exists() for booking in earlier):
            return
        if not this.exists():
            this.touch()
            self._journal.write("held", *g.order, self._deploy.number)
        raise PlannedFailure

    def mail(self) -> None:
        self._journal.write("effect", *g.order, "mail", os.urandom(8).hex())
        time.sleep(0.005)

    def _has_refunded_before(self) -> bool:
        return any(self._refund_in(attempt).exists() for attempt in range(1, current_claim.attempt))

    def _refund_in(self, attempt: int) -> Path:
        return self._refunds / f"{g.order.caller}-{g.order.key}-{attempt}"


def _fail_for(trouble: Trouble, attempts: int) -> None:
    if g.trouble is trouble and current_claim.attempt <= attempts:
        raise PlannedFailure


def declare_sale(idem, providers, insert_row, journal, deploy, *, careless):
    @step(transaction=bool(insert_row), repeatable=not insert_row)
    def save(name: str) -> str:
        receipt = (insert_row or providers.ask)(name)
        _fail_for(Trouble.CREATE if name == "create" else Trouble.RECORD, attempts=1)
        return receipt

    @step(repeatable=True)
    def check_for_fraud() -> str:
        return providers.ask("fraud check")

    @step(repeatable=True)
    def reserve() -> str:
        return providers.ask("reserve")

    @step(repeatable=True)
    def charge() -> str:
        journal.write("charging", *g.order, deploy.release)
        receipt = providers.ask("charge")
        _fail_for(Trouble.CHARGE, attempts=2)
        return receipt

    @step(repeatable=True, retry_for=timedelta(hours=1))
    def book_carrier() -> None:
        providers.book_carrier()

    @step(repeatable=True, retry_for=PAYOUT_PATIENCE)
    def pay_out() -> str:
        return providers.pay_out()

    @step(repeatable=True)
    def refund() -> str:
        return providers.refund()

    @step(if_cut_off="skip")
    def send_mail() -> None:
        providers.mail()
        if g.trouble is Trouble.MAIL:
            raise PlannedFailure

    def settle() -> str:
        try:
            return pay_out()
        except PayoutRefused:
            return refund()

    if careless:  # A step inside another has no checkpoint, so the payout's failure is not saved.
        settle = step(settle, repeatable=True)

    @idem.workflow("sale", lease=LEASE, max_attempts=1 if careless else 10)
    def sell(buyer: str, key: str) -> str:
        g.order = Order(buyer, key)
        g.trouble = sale_of(g.order).trouble
        journal.write("begin")
        journal.write("attempt", *g.order, current_claim.attempt, os.getpid(), deploy.release)
        try:
            receipts = [save("create")]
            _fail_for(Trouble.DECLINED, attempts=1)  # Only once, so a resumer that wrongly carries on does charge.
            if deploy.release != FIRST and current_claim.patched("fraud-check"):
                receipts.append(check_for_fraud())
            if deploy.release == BAD:
                receipts.append(reserve())
            receipts.append(charge())
            book_carrier()
            receipts.append(settle())
            send_mail()
            return "+".join([*receipts, save("record")])
        except Misfit:
            journal.write("misfit", *g.order, deploy.number)
            raise
        finally:
            journal.write("end")

    return sell


def create_app(mode, url, folder, careless=False, release=None):
    """It has the code of ``release``, or else of the latest deploy. A careless app makes four mistakes.

    It uses a new key for each call, settles inside one step, gives up too soon, and takes "pending" for a failure.
    """
    app = Flask(__name__)
    app.secret_key = "chaos"
    journal = Journal(Path(folder))
    idem = Idempotency()
    insert_row = None
    if has_database(mode, url):
        insert_row = use_database(app, url, journal, idem)
    else:
        idem.init_app(app, store=url)
    deploy = Deploy.current(Path(folder))
    deploy = deploy._replace(release=release or deploy.release)
    providers = Providers(Path(folder), journal, deploy, careless=careless)
    sell = declare_sale(idem, providers, insert_row, journal, deploy, careless=careless)
    failures = (Exception, WorkflowPending) if careless else Exception

    def place_order():
        try:
            receipt = sell(*order_of_request())
        except failures:
            return {"reason": "payment_failed"}
        return {"receipt": receipt, "by": request.headers["X-API-Key"]}, 201, {"Location": f"/orders/{receipt}"}

    for name, caller in {"orders": {}, "scoped": {"scope": lambda: request.headers["X-API-Key"]}}.items():
        protect = idempotent(resumable=True, lease=LEASE, ignore_headers=["Chaos-Pause", "Chaos-Wish"], **caller)
        app.post(f"/{name}", endpoint=name)(protect(place_order))
    app.extensions["idem"].resolve()
    app.extensions["chaos"] = idem
    return app


def create_hurried_app(*arguments):
    """For the workers and resumers. It shortens the pauses between attempts in the whole process.

    The real ones double from ten seconds, also when code that does not fit has made the attempt. A sale that only one
    resumer fits could so wait for an hour, and for as long as its client retries. ``--now`` skips only one of them.
    """
    # A first pause below the lease would also shorten the time that a call has to write its record.
    workflows.FIRST_PAUSE, workflows.LONGEST_PAUSE = LEASE, PAUSE
    assert workflows.pause_after(0) == workflows.pause_after(20) == PAUSE
    return create_app(*arguments)
