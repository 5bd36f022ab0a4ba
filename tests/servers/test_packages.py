"""idem.cover(...) on packages that register routes of their own."""

import json
import re
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from functools import wraps

import pytest
from flask import Flask, abort
from flask_sqlalchemy import SQLAlchemy
from freezegun import freeze_time

from flask_idem import ConfigurationError, Idempotency, idempotent
from tests.support.gunicorn import ROOT
from tests.support.programs import CONDA_FOLDER, in_ci
from tests.web.helpers import UUID_KEY, fate, send, twice


def package(name):
    return __import__(name) if in_ci() else pytest.importorskip(name)


def set_up(app):
    app.config.update(SECRET_KEY="s" * 32, SQLALCHEMY_DATABASE_URI="sqlite://", WTF_CSRF_ENABLED=False, TESTING=True)
    app.idem, app.allowed, app.runs = Idempotency(app), True, []
    return app


@pytest.fixture
def app():
    return set_up(Flask("shop"))


def guard_of(app):
    return lambda view: wraps(view)(lambda *args, **kwargs: view(*args, **kwargs) if app.allowed else abort(403))


def count(app, db, model):
    with app.app_context():
        return db.session.query(model).count()


def test_flask_admin(app):
    flask_admin, db = package("flask_admin"), SQLAlchemy(app)
    from flask_admin.contrib.sqla import ModelView

    class Tea(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.String(20), nullable=False)

    class Guarded(ModelView):
        def is_accessible(self):
            return app.allowed

    flask_admin.Admin(app).add_view(Guarded(Tea, db.session))
    with app.app_context():
        db.create_all()
    with pytest.raises(AssertionError, match=re.escape("idem.cover('tea.*'")):
        idempotent(app.blueprints["tea"])
    app.idem.cover("tea.*", exempt="tea.ajax_update")

    client, form = app.test_client(), {"name": "Assam", "idempotency_key": UUID_KEY}
    assert client.get("/admin/tea/new/").status_code == 200
    assert fate(client.post("/admin/tea/new/", data={"name": "Assam"})) == "key_missing"
    assert twice(client, "/admin/tea/new/", None, data=form) == [302, "replayed"]
    app.allowed = False
    assert (fate(client.post("/admin/tea/new/", data=form)), count(app, db, Tea)) == (403, 1)
    app.allowed = True
    assert twice(client, "/admin/tea/delete/", data={"id": 1}) == [302, "replayed"]
    assert count(app, db, Tea) == 0


@pytest.fixture
def secured(app):
    security, db = package("flask_security"), SQLAlchemy(app)
    from flask_security.models import fsqla_v3

    app.config.update(
        SECURITY_PASSWORD_HASH="plaintext",
        SECURITY_PASSWORD_SALT="salt",
        SECURITY_REGISTERABLE=True,
        SECURITY_SEND_REGISTER_EMAIL=False,
        SECURITY_EMAIL_VALIDATOR_ARGS={"check_deliverability": False},
    )
    fsqla_v3.FsModels.set_db_info(db)
    role = type("Role", (db.Model, fsqla_v3.FsRoleMixin), {})
    user = type("User", (db.Model, fsqla_v3.FsUserMixin), {})
    users = security.SQLAlchemyUserDatastore(db, user, role)
    security.Security(app, users)
    with app.app_context():
        db.create_all()
        users.create_role(name="buyer")
        for name in ("ann", "bob"):
            users.create_user(email=f"{name}@example.com", password="a long password", roles=["buyer"])
        db.session.commit()

    @app.post("/orders")
    @security.auth_required()
    @security.roles_required("buyer")
    def order():
        app.runs.append(security.current_user.email)
        return {"for": app.runs[-1]}, 201

    app.idem.cover("security.register", "order")
    app.users, app.count_users = users, lambda: count(app, db, user)
    return app


@pytest.mark.parametrize("keeps_cookies", [True, False])
@pytest.mark.parametrize(("body", "status"), [("data", 302), ("json", 200)])
def test_flask_security_registers_once(secured, body, status, keeps_cookies):
    details = {"email": "cat@example.com", "password": "a long password", "password_confirm": "a long password"}
    client = secured.test_client(use_cookies=keeps_cookies)
    first, again = twice(client, "/register", UUID_KEY, **{body: details})
    # With the cookie, Flask-Security's own check for a visitor who is logged in answers first. Its redirect stands,
    # and its 400 to JSON is looked up.
    is_replayed = body == "json" or not keeps_cookies
    assert (first, again == "replayed", secured.count_users()) == (status, is_replayed, 3)


@pytest.mark.parametrize("key", ["order-1", UUID_KEY])
def test_flask_security_replays_under_a_refreshed_token(secured, key):
    def order(name, age):
        with freeze_time(datetime.now(timezone.utc) - timedelta(seconds=age)), secured.app_context():
            token = secured.users.find_user(email=f"{name}@example.com").get_auth_token()
        tokens.add(token)
        headers = {"Authentication-Token": token}
        return fate(send(secured.test_client(), "/orders", key, headers=headers, json={}))

    tokens = set()
    assert [order("ann", 20), order("ann", 10), order("bob", 10)] == [201, "replayed", 201]
    assert len(tokens) == 3
    with secured.app_context():
        secured.users.remove_role_from_user(secured.users.find_user(email="ann@example.com"), "buyer")
        secured.users.commit()
    assert order("ann", 0) == 403
    assert secured.runs == ["ann@example.com", "bob@example.com"]


def test_flask_appbuilder():
    """It has a folder and a process of its own, since Flask-Admin changes its ways where it finds Flask-Babel."""
    folder = CONDA_FOLDER / f"appbuilder-{sys.implementation.cache_tag}"
    if not (folder / "flask_appbuilder").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", folder, "flask-appbuilder"], check=True)
    script = f"import sys; sys.path.append({str(folder)!r}); import tests.servers.appbuilder"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "logged out": "login",
        "api": [201, "replayed"],
        "form": [302, "replayed"],
        "revoked": [403, 403],
        "teas": 2,
    }


def restful(app, **options):
    flask_restful = package("flask_restful")
    from flask_restful import fields

    class Orders(flask_restful.Resource):
        method_decorators = (guard_of(app),)

        @flask_restful.marshal_with({"id": fields.Integer})
        def post(self):
            app.runs.append(1)
            return {"id": len(app.runs), "secret": object()}, 201

    class Health(flask_restful.Resource):
        def get(self):
            return "ok"

    api = flask_restful.Api(app, **options)
    api.add_resource(Orders, "/orders")
    api.add_resource(Health, "/health")
    return app


def classful(app):
    class OrdersView(package("flask_classful").FlaskView):
        trailing_slash, decorators = False, (guard_of(app),)

        def index(self):
            return "ok"

        def post(self):
            app.runs.append(1)
            return {"id": len(app.runs)}, 201

    OrdersView.register(app)
    return app


@pytest.mark.parametrize("build", [restful, classful])
def test_api_frameworks(app, build):
    app = build(app)
    app.idem.cover()
    client, tea = app.test_client(), {"json": {"item": "tea"}}
    assert fate(send(client, "/orders", None, **tea)) == "key_missing"
    first, again = (send(client, "/orders", **tea) for _ in range(2))
    assert (first.json, fate(first), fate(again), again.data) == ({"id": 1}, 201, "replayed", first.data)
    assert fate(send(client, "/orders", json={"item": "cocoa"})) == "key_reused"
    app.allowed = False
    assert (send(client, "/orders", **tea).status_code, len(app.runs)) == (403, 1)


def test_a_decorator_for_a_whole_api_points_to_cover(app):
    restful(app, decorators=[idempotent])
    with pytest.raises(ConfigurationError, match=r"^health .*idem\.cover"):
        app.idem.resolve(app)
