"""A stand-in for a payment and mail provider, on loopback. It knows nothing of Flask-Idem.

As with real ones, a charge takes an idempotency key, and an email does not.
"""

from __future__ import annotations

import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

#: These stand for the tokens that a real provider's card form gives. A card's number must never reach the shop.
TEST_CARDS = ("accepted", "declined", "slow")
CHARGE_SECONDS = 0.3
#: The slow card is charged at once, but for this long the provider answers with a timeout.
SLOW_SECONDS = 15


def create_app(home: str | Path) -> Flask:
    app = Flask(__name__)

    def execute(statement: str, *parameters: object) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(Path(home, "provider.sqlite3"), timeout=20)) as connection, connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(statement, parameters)]

    execute("CREATE TABLE IF NOT EXISTS charges (id INTEGER PRIMARY KEY, key TEXT UNIQUE, cents INTEGER)")
    execute("CREATE TABLE IF NOT EXISTS slow_charges (key TEXT PRIMARY KEY, began REAL)")
    execute("CREATE TABLE IF NOT EXISTS emails (id INTEGER PRIMARY KEY, recipient TEXT, text TEXT)")

    @app.post("/charges")
    def charge() -> dict[str, Any]:
        time.sleep(CHARGE_SECONDS)
        key, card = request.headers["Idempotency-Key"], request.json["card"]
        if card == "declined":
            abort(Response(status=402))
        execute("INSERT OR IGNORE INTO charges (key, cents) VALUES (?, ?)", key, request.json["cents"])
        if card == "slow":
            execute("INSERT OR IGNORE INTO slow_charges VALUES (?, ?)", key, time.time())
            if execute("SELECT 1 FROM slow_charges WHERE key = ? AND began > ?", key, time.time() - SLOW_SECONDS):
                abort(504)
        return execute("SELECT 'ch_' || id AS id FROM charges WHERE key = ?", key)[0]

    @app.post("/emails")
    def email() -> dict[str, Any]:
        statement = "INSERT INTO emails (recipient, text) VALUES (?, ?) RETURNING id"
        return execute(statement, request.json["to"], request.json["text"])[0]

    @app.get("/totals")
    def totals() -> dict[str, Any]:
        return execute("SELECT (SELECT count(*) FROM charges) AS charges, (SELECT count(*) FROM emails) AS emails")[0]

    return app


class _Quiet(WSGIRequestHandler):
    def log_request(self, *details: object, **more: object) -> None:
        pass


def serve(app: Flask) -> BaseWSGIServer:
    """In the background, on a free port, until it is shut down or the process ends."""
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Quiet)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
