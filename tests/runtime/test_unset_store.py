"""Without IDEM_STORE, an app serves its developer and nobody else."""

import pytest
from flask import Flask

from flask_idem import Idempotency, idempotent
from tests.web.helpers import twice


@pytest.fixture
def new_client(tmp_path, runs):
    def new(**config):
        app = Flask(__name__, instance_path=str(tmp_path))
        app.config.update(PROPAGATE_EXCEPTIONS=False, **config)
        Idempotency(app)
        app.add_url_rule("/", "view", idempotent(runs), methods=["POST"])
        app.add_url_rule("/open", "open", lambda: "ok", methods=["POST"])
        return app.test_client()

    return new


REMOTE = [
    {"environ_base": {"REMOTE_ADDR": "10.0.0.1"}},
    {"environ_base": {"REMOTE_ADDR": ""}},
    {"base_url": "http://shop.example"},
    {"base_url": "http://localhost.shop.example"},
    *({"headers": {name: "a"}} for name in ("X-Forwarded-For", "X-Forwarded-Proto", "Forwarded", "X-Real-IP", "Via")),
]


@pytest.mark.parametrize(
    ("host", "peer"),
    [("localhost:8000", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("[::1]:80", "::1"), ("a.localhost", "::1")],
)
def test_localhost_is_served(new_client, host, peer):
    assert twice(new_client(), base_url=f"http://{host}", environ_base={"REMOTE_ADDR": peer}) == [201, "replayed"]


@pytest.mark.parametrize("details", REMOTE)
def test_anything_else_fails_before_the_view_and_names_both_fixes(new_client, runs, caplog, details):
    client = new_client()
    assert (twice(client, **details), runs.count) == ([500, 500], 0)
    assert "ConfigurationError: IDEM_STORE is not set" in caplog.text
    assert "redis://" in caplog.text and "IDEM_STORE=sqlite:///idem.sqlite3" in caplog.text
    assert twice(client, "/open", **details) == [200, 200]


@pytest.mark.parametrize("config", [{"DEBUG": True}, {"TESTING": True}])
def test_a_developers_app_serves_anyone(new_client, config):
    assert twice(new_client(**config), base_url="http://shop.example") == [201, "replayed"]


def test_the_fix_for_one_host_opens_the_same_file(new_client):
    assert twice(new_client()) == [201, "replayed"]
    assert twice(new_client(IDEM_STORE="sqlite:///idem.sqlite3"), headers={"Via": "a"}) == ["replayed"] * 2
