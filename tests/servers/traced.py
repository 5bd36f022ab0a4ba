"""A program that sends requests to an app under a tracer, and prints their fates: ``traced.py TRACER URL``."""

import json
import secrets
import sys
from functools import wraps

from flask import Flask, abort, request
from flask.views import MethodView

from flask_idem import Blueprint, Idempotency, idempotent
from tests.web.helpers import UUID_KEY, fate, send

tracer, collector = sys.argv[1:]
app = Flask("shop")
idem = Idempotency(app, store="memory://")
runs = []


def start_sentry():
    import sentry_sdk

    sentry_sdk.init(dsn=collector.replace("//", "//key@") + "/1", traces_sample_rate=1.0)


def start_opentelemetry():
    from opentelemetry.instrumentation.flask import FlaskInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))
    FlaskInstrumentor().instrument_app(app, tracer_provider=provider)


if tracer == "sentry":
    start_sentry()
elif tracer == "opentelemetry":
    start_opentelemetry()


def guarded(view):
    return wraps(view)(lambda: abort(403) if app.config.get("REVOKED") else view())


def new_view():
    def pay(*self):
        runs.append(request.path)
        return "Paid", 201

    return pay


def add(name, view, to=app):
    to.add_url_rule(f"/{name}", name, view, methods=["POST"])
    return view


orders = Blueprint("orders", __name__)
orders.idempotent()
add("blueprint", guarded(new_view()), orders)
app.register_blueprint(orders)
add("cover", guarded(new_view()))
add("observed", guarded(new_view()))
add("class", idempotent(type("Pay", (MethodView,), {"post": new_view(), "decorators": [guarded]})).as_view("class"))
add("below", guarded(idempotent(new_view())))
idempotent(add("above", guarded(new_view())))
add("outer", idempotent(on_duplicate=409)(add("inner", idempotent(on_duplicate="replay")(new_view()))))
idem.cover("cover", "above")
idem.cover("observed", mode="observe")
app.get("/health")(lambda: "OK")


def post(path):
    trace = secrets.token_hex(16)
    span = secrets.token_hex(8)
    headers = {
        "Traceparent": f"00-{trace}-{span}-01",
        "Sentry-Trace": f"{trace}-{span}-1",
        "Baggage": f"sentry-trace_id={trace}",
        "X-Datadog-Trace-Id": str(int(trace[16:], 16)),
        "X-Datadog-Parent-Id": str(int(span, 16)),
    }
    return fate(send(app.test_client(), path, UUID_KEY, headers=headers, json={"amount": 7}))


fates = {"/health": [app.test_client().get("/health", buffered=True).status_code]}
for path in ("/blueprint", "/cover", "/observed", "/class", "/below", "/above", "/outer"):
    app.config["REVOKED"] = False
    fates[path] = [post(path), post(path)]
    app.config["REVOKED"] = True
    fates[path] += [post(path), runs.count(path)]
print(json.dumps(fates))
