"""What the rollout guide says that ``cover()`` leaves alone."""

import pytest
from flask import Flask

from flask_idem import Idempotency


@pytest.mark.parametrize(("options", "status", "exit_code"), [({}, 200, 1), ({"methods": ["POST", "PATCH"]}, 400, 0)])
def test_patch_is_covered_only_when_named(options, status, exit_code):
    app = Flask(__name__)
    Idempotency(app, store="memory://").cover(**options)
    app.route("/", methods=["POST", "PATCH"])(lambda: "Saved")
    assert app.test_cli_runner().invoke(args="idem routes --strict").exit_code == exit_code
    assert app.test_client().patch("/").status_code == status


def test_a_named_route_takes_queries_without_a_key():
    app = Flask(__name__)
    idem = Idempotency(app, store="memory://")
    idem.cover("graphql", required=False)
    idem.cover()
    for name in ("graphql", "orders"):
        app.post(f"/{name}", endpoint=name)(lambda: "Answer")
    assert [app.test_client().post(path).status_code for path in ("/graphql", "/orders")] == [200, 400]
