"""A small shop. ``SHOP_HOME`` is the folder for its files. ``SHOP_STORE`` may be the URL of a store for its keys."""

from __future__ import annotations

import os
from pathlib import Path

from flask import Flask

from flask_idem.contrib import console, prometheus
from flask_idem.stores import SQLAlchemyStore

from . import accounts, admin, counters, database, openapi, orders, pages
from .extension import idem


def create_app(home: str | Path | None = None) -> Flask:
    folder = Path(home or os.environ.get("SHOP_HOME", "instance")).absolute()
    app = Flask(__name__, instance_path=str(folder))
    app.config["SECRET_KEY"] = os.environ.get("SHOP_SECRET_KEY", "for-the-example-only")
    app.config["SESSION_COOKIE_SAMESITE"] = "Lax"  # Another site's form can't order in a visitor's name.
    app.config["IDEM_STORE"] = database.OTHER_STORE or SQLAlchemyStore(database.db)
    app.config.from_prefixed_env()

    database.init_app(app)
    idem.init_app(app)
    counters.init_app(app)
    prometheus.instrument(app, path="/metrics")
    app.add_url_rule("/openapi.json", "openapi", openapi.document)
    for blueprint in (orders.blueprint, pages.blueprint, admin.blueprint):
        app.register_blueprint(blueprint)
    app.register_blueprint(console.blueprint(authorize=accounts.operator), url_prefix="/admin/idem")
    idem.resolve(app)
    return app
