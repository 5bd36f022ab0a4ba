"""Apps for workers that differ, in their release or in their settings. Each uses only what its oldest release had."""

import json
import os
import signal
import time
from pathlib import Path
from uuid import uuid4

from flask import Flask, abort, request, session
from werkzeug.middleware.dispatcher import DispatcherMiddleware

import flask_idem
from flask_idem import Idempotency, current_claim, idempotent
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until

CHANGES = ("store", "prefix", "namespace", "scope", "scope_by")


def _view(folder, worker):
    """A first attempt waits while there is a file named as its key, and dies if the key says so."""

    def place_order():
        key = request.headers["Idempotency-Key"]
        run = {"id": uuid4().hex, "key": key, "worker": worker, "derived": current_claim.derive_key("charge")}
        with Path(folder, "runs").open("a") as runs:
            runs.write(json.dumps(run) + "\n")
        time.sleep(0.005)
        if current_claim.attempt == 1:
            wait_until(lambda: not Path(folder, key).exists())
            if key.startswith("die"):
                os.kill(os.getpid(), signal.SIGKILL)
        return run, 201

    return place_order


def _api_key():
    return request.headers["X-API-Key"]


def of_a_release(url, folder):
    import flask_login

    app = Flask(__name__)
    app.secret_key = "fleet"
    routes = {
        "orders": {},
        "scoped": {"scope": _api_key},
        "hold": {"lease": 1},
        "rerun": {"lease": 1, "on_crash": "rerun"},
        "recover": {"lease": 1, "recover": lambda: ({"derived": current_claim.derive_key("charge")}, 201)},
    }
    if url.startswith(("postgresql", "mariadb", "mysql")):
        from flask_sqlalchemy import SQLAlchemy

        from flask_idem.stores import SQLAlchemyStore

        app.config["SQLALCHEMY_DATABASE_URI"] = url
        url, routes["transaction"] = SQLAlchemyStore(SQLAlchemy(app)), {"transaction": True}
    Idempotency(app, store=url)
    release = "new" if Path(flask_idem.__file__).is_relative_to(ROOT) else "old"
    for name, options in routes.items():
        app.add_url_rule(f"/{name}", name, idempotent(**options)(_view(folder, release)), methods=["POST"])

    class User(flask_login.UserMixin):
        def __init__(self, name):
            self.id = name

    flask_login.LoginManager(app).user_loader(User)
    app.post("/login/<name>")(lambda name: {"in": flask_login.login_user(User(name))})

    @app.post("/sign-up/<login>")
    @idempotent
    def sign_up(login):
        run, status = _view(folder, release)()
        if login == "flask-login":
            flask_login.login_user(User(run["id"]))
        else:
            session["user_id"] = run["id"]
        return run, status

    return app


def _effect(folder, key, name, derived=None):
    with Path(folder, "runs").open("a") as runs:
        run = {"key": key, "name": name, "derived": derived, "code": str(Path(flask_idem.__file__).parents[1])}
        runs.write(json.dumps(run) + "\n")


def _cut_off(key):
    if current_claim.attempt == 1:
        if key.startswith("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if key.startswith("fail"):
            abort(502)


def _in_steps(folder):
    @flask_idem.step
    def reserve(key) -> str:
        _effect(folder, key, "reserve", derived := current_claim.derive_key("reserve"))
        return derived

    @flask_idem.step(repeatable=True)
    def pay(key, recipient) -> str:
        _effect(folder, key, recipient, derived := current_claim.derive_key(f"pay {recipient}"))
        if recipient == "bob":
            _cut_off(key)
        return derived

    return lambda key: [reserve(key), *(pay(key, recipient) for recipient in ("ann", "bob", "cy"))]


def _at_once(folder):
    def work(key):
        _effect(folder, key, "everything")
        _cut_off(key)
        return []

    return work


def of_a_purchase(url, folder, shape):
    """One purchase as a view and, where the release has them, as a function. ``shape`` is "plain" or "steps"."""
    app = Flask(__name__)
    app.secret_key = "fleet"
    app.register_error_handler(502, lambda error: ({"reason": "failed"}, 502))
    idem = Idempotency(app, store=url)
    work, options = (_in_steps(folder), {"resumable": True}) if shape == "steps" else (_at_once(folder), {})

    @app.post("/view")
    @idempotent(lease=1, **options)
    def view():
        return {"derived": work(request.headers["Idempotency-Key"])}, 201

    if hasattr(idem, "once"):

        @idem.once("purchase", key=lambda key: key, lease=1, **options)
        def purchase(key) -> list[str]:
            return work(key)

        @app.post("/function")
        def call():
            try:
                return {"derived": purchase(request.headers["Idempotency-Key"])}, 201
            except flask_idem.IdempotencyError as error:
                return {"reason": error.reason}, 409

    return app


def in_a_deploy(url, folder, stage):
    """An app for each change of settings. ``stage`` is "before", "during" or "after"."""
    values = {
        "store": (f"sqlite:///{Path(folder, 'keys.sqlite3')}", url),
        "prefix": ("old", "new"),
        "namespace": (None, "v2"),
        "scope": (None, _api_key),
        "scope_by": (["caller", "endpoint"], ["caller"]),
    }
    apps = {}
    for name in CHANGES:
        old, new = values[name]
        options = {"store": url, name: old if stage == "before" else new}
        app = apps[f"/{name}"] = Flask(__name__)
        app.secret_key = "fleet"
        Idempotency(app, **options, **({"previous": {name: old}} if stage == "during" else {}))
        app.post("/orders")(idempotent(_view(folder, stage)))
    return DispatcherMiddleware(Flask(__name__), apps)
