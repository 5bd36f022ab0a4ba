"""For gunicorn. Each answer says which worker gave it."""

import os

from flask import Flask

from flask_idem import Idempotency, idempotent
from flask_idem.contrib import prometheus

app = Flask(__name__)
Idempotency(app, store=os.environ["STORE"])
prometheus.instrument(app, path="/metrics")
app.add_url_rule("/orders", "create", idempotent(lambda: str(os.getpid())), methods=["POST"])
