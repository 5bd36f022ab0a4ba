"""Other bodies, responses and options. On Redis, each against the same app without Flask-Idem."""

from __future__ import annotations

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

from flask import flash, request
from werkzeug.datastructures import FileStorage
from werkzeug.test import encode_multipart

from flask_idem import Idempotency, from_form, idempotent, webhook
from flask_idem.contrib import prometheus
from tests.support.servers import RedisServer

from . import apps
from .bodies import order_json
from .scale import sample_record
from .tables import Table
from .timing import BEARER, Call, added, seconds_of

ORDER = order_json(300)
FORM = "application/x-www-form-urlencoded"
BLANK_KEY = "0" * 36


class KeyInBody(Call):
    def body_for(self, key: str) -> bytes:
        return self.body.replace(BLANK_KEY.encode(), key.encode(), 1)


def features(seconds: float) -> Iterator[Table]:
    with RedisServer() as redis:

        def row(name: str, call: Call, view: Any = None, set_up: Any = None, **options: Any) -> list[object]:
            contenders = {"bare": apps.bare(view), "ours": apps.ours(redis.url, view, **options)}
            if set_up:
                set_up(contenders["ours"])
            bare, ours = added(contenders, call, seconds / 2).values()
            redis.flush()
            return [name, bare.first, *(f"{each:,.0f} ({each / bare.first:.2f})" for each in ours)]

        yield Table("features", ["case", "bare", "first", "replay"], list(_cases(row)))
        yield Table("costs", ["what", "cost"], list(_other_costs(redis.url)))


def _cases(row: Callable[..., list[object]]) -> Iterator[list[object]]:
    for count in (10, 2000):
        fields = {"idempotency_key": BLANK_KEY} | {f"lines[{n}][name]": f"Green tea {n}" for n in range(count - 1)}
        call = KeyInBody(urlencode(fields).encode(), content_type=FORM)
        yield row(f"a form of {count:,} fields", call, _read_form, key=from_form("idempotency_key"))
    browser = {"Cookie": "_ga=GA1.2.3; theme=dark; cart=12", "X-Forwarded-For": "8.8.8.8, 10.0.0.1"}
    call = KeyInBody(f"idempotency_key={BLANK_KEY}&item=tea".encode(), content_type=FORM, headers=browser)
    yield row("a form with cookies, whose view flashes", call, _flash, key=from_form())
    for size, length in ("10 KiB", 10 * 2**10), ("10 MiB", 10 * 2**20):
        file = FileStorage(io.BytesIO(os.urandom(length)), "f")
        boundary, body = encode_multipart({"idempotency_key": BLANK_KEY, "file": file})
        call = KeyInBody(body, content_type=f"multipart/form-data; boundary={boundary}")
        yield row(f"a {size} upload", call, _read_form, key=from_form("idempotency_key"))
    yield row("a stream of 100 chunks of 1 KiB", Call(ORDER), lambda: ((b"x" * 1024 for _ in range(100)), 201))
    yield row("40 request headers", Call(ORDER, headers=BEARER | {f"X-Extra-{n}": "value" * 6 for n in range(36)}))
    yield row("`@webhook`", Call(ORDER, headers={}, key_variable="HTTP_WEBHOOK_ID"), declare=webhook)
    yield row("`previous=`", Call(ORDER), previous={"prefix": "old"})
    yield row('`mode="observe"`', Call(ORDER), mode="observe")
    yield row("Prometheus on", Call(ORDER), None, prometheus.instrument)


def _read_form() -> Any:
    return apps.ANSWER if request.form else None


def _flash() -> Any:
    flash("Thank you")
    return _read_form()


def _other_costs(url: str) -> Iterator[list[object]]:
    yield ["a waiter answers after the first request, median", f"{_waking(url) * 1000:.0f} ms"]
    script = "import flask, time; t = time.perf_counter(); import flask_idem; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as bytecode:
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        seconds = min(float(subprocess.check_output([sys.executable, "-c", script], env=env)) for _ in range(5))
    yield ["`import flask_idem`, after Flask", f"{seconds * 1000:.0f} ms"]
    app = apps.bare(protect=idempotent)
    idem = Idempotency(app, store=url)
    for number in range(2000):
        app.add_url_rule(f"/{number}", f"e{number}", app.view_functions["covered"], methods=["POST"])
    yield ["resolving 2,000 covered routes", f"{seconds_of(lambda: idem.resolve(app)) * 1000:.0f} ms"]
    yield [
        "bytes in a key's record, besides its 69-byte name and the response body",
        len(sample_record()) - len(apps.SMALL),
    ]


def _waking(url: str) -> float:
    app, call, lags = apps.ours(url, lambda: time.sleep(pause) or apps.ANSWER, wait=5), Call(ORDER), []
    with ThreadPoolExecutor(2) as pool:
        for step in range(30):
            pause = 0.1 + step / 1000
            ends = list(pool.map(lambda key: call(app, key) and time.perf_counter(), [str(uuid4())] * 2))
            lags.append(max(ends) - min(ends))
    return statistics.median(lags)
