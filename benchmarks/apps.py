"""One view, bare and behind Flask-Idem."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from flask import Flask, request

from flask_idem import Idempotency, idempotent

from .logins import SECRET_KEY, TOKEN, Login

JSON = {"Content-Type": "application/json"}
SMALL = json.dumps({"id": "ord_8f3kd92jf", "status": "placed", "total": 4200, "currency": "eur"})
LARGE = json.dumps({"receipt": ["line of a long receipt"] * 19_700})
ANSWER = SMALL, 201, JSON

View = Callable[[], Any]


class Shop(Flask):
    runs = 0
    protected = False


def worker_app() -> Flask:
    """An app with no views. It has a secret, so that its records are sealed."""
    app = Flask("worker")
    app.secret_key = SECRET_KEY
    return app


def bare(view: View | None = None, *, protect: Callable[[View], View] | None = None, login: Login = TOKEN) -> Shop:
    app = Shop("shop")
    app.secret_key, app.protected = SECRET_KEY, protect is not None
    login.set_up(app)

    def place_order() -> Any:
        app.runs += 1
        if view is not None:
            return view()
        request.get_json()
        return LARGE if request.path == "/receipts" else SMALL, 201, JSON

    def uncovered() -> Any:
        app.runs += 1
        return ANSWER

    covered = login.required(protect(place_order) if protect else place_order)
    for path in ("/orders", "/receipts"):
        app.add_url_rule(path, "covered", covered, methods=["POST"])
    app.add_url_rule("/open", view_func=uncovered, methods=["POST"])
    return app


def ours(
    store: Any, view: View | None = None, *, declare: Any = idempotent, login: Login = TOKEN, **options: Any
) -> Shop:
    app = bare(view, protect=declare, login=login)
    app.protected = options.get("mode") != "observe"
    Idempotency(app, store=store, **options)
    return app


def writing(url: str, **options: Any) -> Shop:
    """A view that inserts a row and commits. It is bare without options."""
    import sqlalchemy as sa
    from flask_sqlalchemy import SQLAlchemy

    from flask_idem.stores import SQLAlchemyStore

    db = SQLAlchemy()
    orders = db.Table("orders", sa.Column("id", sa.Integer, primary_key=True), sa.Column("customer", sa.String(40)))

    def view() -> Any:
        db.session.execute(orders.insert(), {"customer": request.get_json()["customer"]})
        db.session.commit()
        return ANSWER

    app = ours(SQLAlchemyStore(db), view, **options) if options else bare(view)
    app.config["SQLALCHEMY_DATABASE_URI"] = url
    db.init_app(app)
    with app.app_context():
        db.create_all()
    return app
