import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import fields
from datetime import timedelta
from http import HTTPStatus
from pathlib import Path

import pytest
from flask import Flask

from flask_idem import ConfigurationError, Idempotency, from_form, idempotent
from flask_idem.options import APP_WIDE, AppOptions, Policy, ViewOptions
from flask_idem.stores import MemoryStore
from tests.web.helpers import fate, make_app, send, twice


@pytest.fixture
def new_app(tmp_path, runs):
    def new(**config):
        app = Flask(__name__, instance_path=str(tmp_path / "instance"))
        app.config.update(config)
        app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
        app.add_url_rule("/open", "open", lambda: "ok", methods=["POST"])
        return app

    return new


BAD = [
    *[("ttl", value) for value in (0, -1, "soon", True, None, float("nan"), float("inf"))],
    *[("on_duplicate", value) for value in ("refuse", 99, 600, 200.5)],
    *[("store_statuses", value) for value in ([], "2xx", [99], None)],
    *[("key", value) for value in (5, "Not a header", from_form)],
    ("lease", timedelta(0)),
    ("wait", -1),
    ("required", "perhaps"),
    ("key_pattern", "("),
    ("max_key_length", 0),
    ("max_response_bytes", 17 * 2**20),
    ("on_crash", "retry"),
    *[("mode", value) for value in ("watch", False, None)],
    ("key", []),
    ("fingerprint", "md5"),
    ("scope", "no.such:function"),
    ("scope_by", ["user"]),
]


@pytest.mark.parametrize(("name", "value"), BAD)
def test_a_bad_option_is_named_where_it_is_given(new_app, name, value):
    for declare in (idempotent, Idempotency):
        with pytest.raises(ConfigurationError, match=f"^{name} must be"):
            declare(**{name: value})
    with pytest.raises(ConfigurationError, match=f"^IDEM_{name.upper()} must be"):
        Idempotency(new_app(**{f"IDEM_{name.upper()}": value}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"IDEM_TLL": 5}, "Did you mean IDEM_TTL?"),
        ({"IDEM_STORE": "couchdb://user:hunter2@host"}, "IDEM_STORE has the unknown scheme"),
        ({"IDEM_STORE": ""}, "IDEM_STORE must be a Store or a URL"),
        ({"IDEM_STORE": object()}, "Wrap a client in its store"),
        ({"IDEM_PREFIX": "a b"}, "IDEM_PREFIX must be"),
        ({"IDEM_ENCRYPTION_KEYS": "hunter2"}, "must be Fernet keys"),
        ({"IDEM_ENCRYPTION_KEYS": []}, "must be Fernet keys"),
    ],
)
def test_bad_config(new_app, config, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)) as caught:
        Idempotency(new_app(**config))
    assert "hunter2" not in str(caught.value)


def test_a_status_may_be_an_enum(app, client, cover):
    cover(on_duplicate=HTTPStatus.CONFLICT, store_statuses=[HTTPStatus.CREATED])
    assert twice(client) == [201, "duplicate"]


def test_the_typed_options_are_those_of_the_policy():
    names = {field.name for field in fields(Policy)}
    assert set(ViewOptions.__annotations__) == {*names, "methods"}
    assert set(AppOptions.__annotations__) == {*names, *APP_WIDE}


TYPED = """
import re
from datetime import timedelta
from flask import Flask
from flask_idem import Blueprint, Idempotency, from_json, idempotent, webhook

app = Flask(__name__)
idem = Idempotency(store="memory://", ttl=timedelta(days=1), scope="shop:caller")
idem.init_app(app, encryption_keys=["a"], key_pattern=re.compile("a"))
idem.cover("a.*", exempt="a.b", methods=["PUT"], mode="observe", required=lambda: True)
idem.once("ship", key=lambda id: id, resumable=True, fingerprint=lambda id: id)
Blueprint("a", __name__).idempotent(store_statuses=range(200, 500), scope_by=["caller"])
number: int = idempotent(key=[from_json("id"), "X-Key"], on_duplicate=409)(len)("a")
number = webhook(len, ttl=60)("a")
idempotent(tll=60)  # wrong
idempotent(store="memory://")  # wrong
webhook(on_error="retry")  # wrong
Blueprint("a", __name__).idempotent(fail_open="yes")  # wrong
idem.cover(mode="watch")  # wrong
idem.once("ship", required=False)  # wrong
idem.init_app(app, methods=["POST"])  # wrong
Idempotency(lease="long")  # wrong
"""


@pytest.mark.slow
def test_mypy_catches_a_wrong_option(tmp_path):
    pytest.importorskip("mypy")
    (sample := tmp_path / "sample.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", sample]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False).stdout
    wrong = {number for number, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"sample\.py:(\d+): error", report))) == wrong, report


def test_options_as_text_from_the_environment(new_app, monkeypatch):
    text = {
        "STORE": "memory://",
        "SECRET": "12345",
        "TTL": "90",
        "FAIL_OPEN": "True",
        "ON_DUPLICATE": "409",
        "STORE_STATUSES": "200-202,402",
        "SCOPE_BY": "endpoint, host",
        "KEY": "X-Request-Key",
        "FINGERPRINT": "false",
    }
    for name, value in text.items():
        monkeypatch.setenv(f"FLASK_IDEM_{name}", value)
    app = new_app()
    app.config.from_prefixed_env()
    Idempotency(app)
    assert twice(app.test_client(), key=None, headers={"X-Request-Key": "k"}) == [201, "duplicate"]
    policy = app.extensions["idem"].coverage.routes["view", "POST"].policy
    assert (policy.ttl, policy.fail_open, policy.fingerprint) == (90, True, False)
    assert (policy.store_statuses, policy.scope_by) == ({200, 201, 202, 402}, ("endpoint", "host"))


def test_the_default_store_outlives_a_restart_and_warns_once(new_app, caplog, tmp_path):
    for expected in (201, "replayed"):
        app = new_app()
        Idempotency(app).resolve(app)
        assert twice(app.test_client()) == [expected, "replayed"]
    assert caplog.text.count("IDEM_STORE is not set") == 2
    with closing(sqlite3.connect(tmp_path / "instance" / "idem.sqlite3")) as database:
        assert database.execute("SELECT count(*) FROM idem_records").fetchone() == (2,)  # With its pointer.


def test_a_testing_app_keeps_its_keys_in_memory(new_app, caplog, tmp_path):
    app = new_app()
    Idempotency(app).resolve(app)
    app.testing = True
    assert twice(app.test_client()) == [201, "replayed"]
    assert isinstance(app.extensions["idem"].keyspace.store, MemoryStore)
    assert "one process" not in caplog.text


def test_config_set_after_init_app_counts(new_app, caplog):
    app = new_app()
    Idempotency(app)
    app.config.update(IDEM_STORE="memory://", IDEM_ON_DUPLICATE=409)
    assert twice(app.test_client()) == [201, "duplicate"]
    assert caplog.text.count("serves one process") == 1


def test_prefixes_and_namespaces_keep_keys_apart(new_app):
    store, fates = MemoryStore(), []
    for options in ({}, {"prefix": "other"}, {"namespace": 2}, {}):
        app = new_app()
        Idempotency().init_app(app, store=store, **options)
        fates.append(fate(send(app.test_client())))
    assert fates == [201, 201, 201, "replayed"]


def test_a_second_extension_on_one_app():
    with pytest.raises(ConfigurationError, match="already has"):
        Idempotency(make_app())


def test_a_scope_function_after_the_first_request(new_app):
    app = new_app(TESTING=True)
    idem = Idempotency(app)
    send(app.test_client())
    with pytest.raises(ConfigurationError, match="after the first request"):
        idem.scope(lambda: "late")


@pytest.mark.parametrize("before_init_app", [True, False])
def test_each_app_from_a_factory_keeps_its_own_scope_function(new_app, before_init_app):
    idem, asked = Idempotency(), []

    def create_app(name):
        def caller():
            asked.append(name)
            return name

        app = new_app(TESTING=True)
        steps = [lambda: idem.init_app(app), lambda: idem.scope(caller)]
        for step in reversed(steps) if before_init_app else steps:
            step()
        return app

    for app in [create_app(name) for name in "abc"]:
        send(app.test_client())
    send(create_app("d").test_client())
    assert asked == list("abcd")
