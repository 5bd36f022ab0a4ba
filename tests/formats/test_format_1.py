"""What format 1 stored must replay for ever. A failure here means that a deploy would break live keys."""

import json
import sqlite3
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from uuid import UUID

import flask_jwt_extended as jwt
import flask_login
import pytest
import sqlalchemy as sa
from flask import Flask, request
from msgspec import msgpack

from flask_idem import Idempotency, current_claim, idempotent
from flask_idem.stores import MemoryStore
from tests.web.helpers import UUID_KEY, fate, send

GOLDEN = Path(__file__).parents[1] / "golden"
RECORDS = json.loads((GOLDEN / "format-1.json").read_text())

JSON = '{"z": [1, 2.50, 1e3, 123456789012345678901234567890, null], "é": "\\u2028\\n/\\ud83d\\ude00", "A": {"b": true}}'
MULTIPART = (
    '--x\r\nContent-Disposition: form-data; name="z"\r\n\r\n1\r\n'
    '--x\r\nContent-Disposition: form-data; name="a"; filename="f"\r\nContent-Type: image/png\r\nX-A: 1\r\n\r\nPNG\r\n'
    "--x--\r\n"
)
ORDER = {"data": JSON, "content_type": "application/json"}
CASES = {
    "nobody": {},
    "json": ORDER,
    "form": {"data": "b=%C3%A9&a=2&a=1&csrf_token=x", "content_type": "application/x-www-form-urlencoded"},
    "multipart": {"data": MULTIPART, "content_type": "multipart/form-data; boundary=x"},
    "bytes": {"data": b"\x00\xff", "content_type": "text/plain; charset=latin-1"},
    "url": {"path": "/é?b=1&a=%20", "base_url": "https://Shop.test:8443/mounted"},
    "fingerprint bytes": {**ORDER, "options": {"fingerprint": "bytes"}, "path": "/x?b&a"},
    "fingerprint function": {**ORDER, "options": {"fingerprint": lambda: request.json["A"]}},
    "no fingerprint": {**ORDER, "options": {"fingerprint": False}},
    "scope": {"options": {"scope": lambda: ("acme", 7, UUID(UUID_KEY), b"\x01")}},
    "scope_by": {"options": {"scope_by": ["ip", "query", "host"], "namespace": 2, "prefix": "shop"}, "path": "/x?a=1"},
    "login": {"session": {"_user_id": "7", "_fresh": True, "tenant": "acme"}},
    "jwt": {"claims": {"iss": "issuer", "tenant": "acme"}},
    "session user": {"session": {"user_id": 7}},
    "remote user": {"environ_base": {"REMOTE_USER": "ann"}},
    "basic": {"auth": ("ann", "secret")},
    "api key": {"headers": {"X-API-Key": "secret", "X-Tenant": "acme", "X-Request-Id": "1"}},
    "token": {"headers": {"Authorization": "Bearer secret"}},
    "token and uuid": {"headers": {"Authorization": "Bearer secret"}, "key": UUID_KEY},
    "cookies": {"session": {"basket": [1]}, "cookies": {"sid": "secret", "_ga": "1"}},
    "encrypted": {"options": {"encryption_keys": "A" * 43 + "="}},
    "without replay": {"options": {"on_duplicate": 409}, "expected": "duplicate"},
    "too large": {"options": {"max_response_bytes": 1}, "expected": "response_unavailable"},
    "held": {"fails": True, "options": {"on_error": "hold"}, "expected": "outcome_unknown"},
}


def call(store, *, options=(), session=(), cookies=(), claims=None, fails=False, expected=None, path="/x", **request):
    app = Flask(__name__)
    app.secret_key = "golden" * 6
    Idempotency(app, store=store, **dict(options))
    user = type("User", (flask_login.UserMixin,), {"id": 7, "org_id": 3})()
    flask_login.LoginManager(app).user_loader(lambda user_id: user)
    jwt.JWTManager(app)

    @app.post("/<name>")
    @idempotent
    def view(name):
        headers = [("Link", "<b>"), ("Link", "<a>"), ("X-Derived", current_claim.derive_key("charge"))]
        return 1 / 0 if fails else (b"\x00golden\xff", "201 Made", headers)

    client = app.test_client()
    with client.session_transaction() as stored:
        stored.update(session)
    for cookie in dict(cookies).items():
        client.set_cookie(*cookie)
    if claims:
        with app.app_context():
            request["headers"] = {"Authorization": f"Bearer {jwt.create_access_token('7', additional_claims=claims)}"}
    return send(client, path, **request)


@pytest.mark.parametrize("case", CASES)
def test_a_golden_record_answers_its_retry(case):
    store, golden = MemoryStore(), RECORDS[case]
    store.insert(golden["name"], bytes.fromhex(golden["value"]), 60)
    response = call(store, **CASES[case])
    assert fate(response) == CASES[case].get("expected", "replayed")
    if "expected" not in CASES[case]:
        assert (response.status, response.data) == ("201 Made", b"\x00golden\xff")
        assert response.headers.getlist("Link") == ["<b>", "<a>"]
        assert response.headers["X-Derived"] == call(MemoryStore(), **CASES[case]).headers["X-Derived"]


def test_the_name_is_as_documented():
    packed = b"\x96" + b"\x90" + b"\xc0" + b"\x92\xa4POST\xa2/x" + b"\xc0\xc0" + b"\xa1k"
    assert RECORDS["nobody"]["name"] == f"idem:{sha256(packed).hexdigest()}"


def test_a_golden_sqlite_file_replays(tmp_path):
    golden, path = RECORDS["json"], tmp_path / "idem.sqlite3"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "CREATE TABLE idem_records (name TEXT NOT NULL UNIQUE, expires REAL NOT NULL, value BLOB NOT NULL)"
        )
        row = golden["name"], time.time() + 600, bytes.fromhex(golden["value"])
        database.execute("INSERT INTO idem_records VALUES (?, ?, ?)", row)
    assert [fate(call(f"sqlite:///{path}", key=key, **ORDER)) for key in "kjj"] == ["replayed", 201, "replayed"]


def test_a_golden_table_replays(database_url):
    engine = sa.create_engine(database_url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        for statement in (GOLDEN / f"format-1.{engine.name}.sql").read_text().split(";")[:-1]:
            connection.exec_driver_sql(statement)
    assert [fate(call(database_url, key=key, **ORDER)) for key in "kjj"] == ["replayed", 201, "replayed"]


def test_dense_json_that_format_1_parsed_still_replays():
    body = b"[" + b"[], " * 150_000 + b"[]]"
    content = ["json", sha256(body.replace(b" ", b"")).digest()]
    fingerprint = sha256(msgpack.encode(["POST", "localhost", "/x", [], ["application/json", []], content])).digest()
    store, golden = MemoryStore(), bytes.fromhex(RECORDS["json"]["value"])
    record = msgpack.decode(golden[17:])
    store.insert(RECORDS["json"]["name"], golden[:17] + msgpack.encode([*record[:3], fingerprint, *record[4:]]), 60)
    fates = [fate(call(store, data=data, content_type="application/json")) for data in (body, b"[1," + body[1:])]
    assert fates == ["replayed", "key_reused"]
