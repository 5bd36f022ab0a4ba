"""The app under fire. ``mode`` is "claim", "transaction", "steps" or "off". A request says how its view ends."""

import os
import time
from functools import partial
from pathlib import Path

from flask import Flask, abort, g, has_request_context, request

from flask_idem import Idempotency, current_claim, idempotent, step
from flask_idem.stores.urls import store_from_url

from .evidence import Journal, Order

LEASE = 6
#: How much of a stored value names its owner: see docs/format.md.
OWNER_BYTES = 12
#: How often a request asks for each ending.
WISHES = {
    "succeed": 86,
    "refuse": 2,
    "release": 2,
    "keep and refuse": 2,
    "raise early": 2,
    "raise late": 2,
    "raise in the loop": 2,
    "502": 2,
}


class PlannedFailure(Exception):
    pass


def has_database(mode, store):
    return mode in ("transaction", "steps", "workflows") and store.startswith(("postgresql", "mariadb", "mysql"))


def create_app(mode, url, folder, careless=False):
    app = Flask(__name__)
    app.secret_key = "chaos"
    journal = Journal(Path(folder))
    insert_row = None
    if has_database(mode, url):
        insert_row = use_database(app, url, journal, Idempotency())
    else:
        Idempotency(app, store=_witnessed(store_from_url(url, app.instance_path), journal))
    if mode == "steps":
        work = _in_steps(insert_row, journal, careless)
    else:
        work = partial(_at_once, insert_row or partial(_write_line, journal), keeps=mode == "claim")

    def place_order():
        journal.write("begin")
        g.released = False
        try:
            receipt = work(request.headers["Chaos-Wish"])
        except Exception as error:
            if mode == "claim" and not g.released and getattr(error, "code", None) != 422:
                journal.write("failure", *order_of_request())
            raise
        finally:
            journal.write("end")
        status = 402 if request.headers["Chaos-Wish"] == "keep and refuse" else 201
        return {"receipt": receipt, "by": request.headers["X-API-Key"]}, status, {"Location": f"/orders/{receipt}"}

    options = {"transaction": mode == "transaction", "resumable": mode == "steps"}
    for name, caller in {"orders": {}, "scoped": {"scope": lambda: request.headers["X-API-Key"]}}.items():
        protect = idempotent(lease=LEASE, ignore_headers=["Chaos-Pause", "Chaos-Wish"], **options, **caller)
        app.post(f"/{name}", endpoint=name)(place_order if mode == "off" else protect(place_order))
    app.register_error_handler(PlannedFailure, failed)
    app.register_error_handler(502, lambda error: ({"reason": "view_failed"}, 502))
    app.register_error_handler(422, lambda error: ({"reason": "view_refused"}, 422))

    @app.after_request
    def name_the_claim(response):
        response.headers["Chaos-Claim"] = g.get("owner", "")
        return response

    app.extensions["idem"].resolve()  # Once, before the fork, and not by each worker that replaces a killed one.
    return app


def _at_once(effect, wish, *, keeps):
    _pause()
    if wish == "refuse":
        abort(422)
    if wish == "release":
        current_claim.release()
        g.released = True
    _fail_if(wish in ("release", "raise early"))
    if wish == "keep and refuse" and keeps:
        current_claim.keep()
    receipt = effect("order")
    _pause()
    _fail_if(wish == "raise late")
    if wish == "502":
        abort(502)
    return receipt


def _in_steps(insert_row, journal, careless):
    def ask_provider(name):
        """It honours its own keys, so only a call with a new one is a new effect."""
        key = current_claim.derive_key(name)
        journal.write("provider", *order_of_request(), name, key)
        return key

    def slowly(effect, name) -> str:
        if name == "charge":  # Its checkpoint is in the store, and so is the end of the step before.
            journal.write("safe", *order_of_request())
        _pause()
        receipt = effect(name)
        _pause()
        _fail_if(g.fails_at == name)
        return receipt

    @step(repeatable=True)
    def pay(recipient, cents) -> str:
        _pause()
        key = g.shared_key or current_claim.derive_key()
        journal.write("payment", time.time(), key, *order_of_request(), recipient, cents)
        _pause()
        _fail_if(g.fails_at == [recipient, cents])
        return key

    def as_step(name, effect, **options):
        return partial(step(slowly, name=name, **options), effect, name)

    saving = (insert_row, "transaction") if insert_row else (ask_provider, "repeatable")
    create, record = (as_step(name, saving[0], **{saving[1]: True}) for name in ("create", "record"))
    mail = as_step("mail", partial(_write_line, journal))
    charge = as_step("charge", ask_provider, repeatable=True)

    def work(wish):
        payees = request.json["payees"]
        # The wish changes from one attempt to the next, which a step's arguments must not.
        g.fails_at = {"raise early": "create", "raise late": "charge", "raise in the loop": payees[1]}.get(wish)
        g.shared_key = current_claim.derive_key("pay") if careless else None
        receipts = [create()]
        if request.json["mail"]:
            journal.write("exposed", *order_of_request(), os.getpid(), time.time())
            receipts.append(mail())
        receipts.append(charge())
        receipts += [pay(recipient, cents) for recipient, cents in payees]
        if wish == "502":
            abort(502)
        return "+".join([*receipts, record()])

    return work


def _witnessed(store, journal):
    """Notes which process made each claim, so that an unknown key can be traced to its owner."""

    def witnessed(insert):
        def witness(self, record, pointer):
            journal.write("claim", record.value[:OWNER_BYTES].hex(), os.getpid(), time.time())
            found = insert(self, record, pointer)
            if found[0] and has_request_context():
                g.owner = found[0][:OWNER_BYTES].hex()
            return found

        return witness

    kind = type(store)  # On the class, since an app may get a copy of its store.
    kind.insert_pair = witnessed(kind.insert_pair)
    return store


def _write_line(journal, name):
    receipt = os.urandom(8).hex()
    journal.write("effect", *order_of_request(), name, receipt)
    return receipt


def use_database(app, url, journal, idem):
    import sqlalchemy as sa
    from flask_sqlalchemy import SQLAlchemy

    from flask_idem.stores import SQLAlchemyStore

    app.config["SQLALCHEMY_DATABASE_URI"] = url
    db = SQLAlchemy(app)
    idem.init_app(app, store=SQLAlchemyStore(db))
    app.register_error_handler(sa.exc.DBAPIError, failed)

    class Row(db.Model):
        __tablename__ = "orders"
        receipt = db.Column(db.String(32), primary_key=True)
        caller = db.Column(db.String(32))
        order_key = db.Column(db.String(32))
        step = db.Column(db.String(32))

    def insert_row(name):
        receipt, (caller, key) = os.urandom(8).hex(), g.get("order") or order_of_request()
        db.session.add(Row(receipt=receipt, caller=caller, order_key=key, step=name))
        db.session.commit()
        journal.write("commit")
        return receipt

    return insert_row


def order_of_request():
    return Order(request.json["for"], request.headers["Idempotency-Key"])


def _pause():
    seconds = g.setdefault("pause", float(request.headers["Chaos-Pause"]))
    g.pause = min(seconds, 0.01)  # One long pause is enough to outlast the lease.
    time.sleep(seconds)


def _fail_if(condition):
    if condition:
        raise PlannedFailure


def failed(error):
    return {"reason": "view_failed"}, 500
