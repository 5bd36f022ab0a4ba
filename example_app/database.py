"""The shop's SQLite database. It holds the idempotency keys too, unless ``SHOP_STORE`` names another store."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

OTHER_STORE = os.environ.get("SHOP_STORE")
#: A step's writes can commit together with its result only if both go to one database.
HOLDS_KEYS = not OTHER_STORE

TABLES = (
    "carts (id TEXT PRIMARY KEY, account TEXT)",
    "lines (cart_id TEXT, item TEXT, quantity INT, price INT, PRIMARY KEY (cart_id, item))",
    """orders (
        id INTEGER PRIMARY KEY, cart_id TEXT, cents INT, declined INT DEFAULT 0,
        charge TEXT, emailed INT DEFAULT 0, refunds INT DEFAULT 0, cancelled INT DEFAULT 0
    )""",
    "counters (name TEXT PRIMARY KEY, count INTEGER)",
)

db = SQLAlchemy(engine_options={"connect_args": {"timeout": 20}})


def init_app(app: Flask) -> None:
    Path(app.instance_path).mkdir(parents=True, exist_ok=True)
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///hot-drinks.sqlite3"
    db.init_app(app)
    with app.app_context():
        for table in TABLES:
            execute(f"CREATE TABLE IF NOT EXISTS {table}")
        # A declined order does not count, so that its cart can be ordered again with another card.
        execute("CREATE UNIQUE INDEX IF NOT EXISTS one_order_per_cart ON orders (cart_id) WHERE NOT declined")
        db.engine.dispose()  # The server may be about to fork.


def execute(statement: str, *parameters: object, app: Flask | None = None) -> list[dict[str, Any]]:
    """Run one statement and commit it. With ``app``, on a session of its own."""
    with app.app_context() if app else nullcontext():
        result = db.session.connection().exec_driver_sql(statement, parameters)
        rows = [dict(row) for row in result.mappings()] if result.returns_rows else []
        db.session.commit()
    return rows
