"""The apispec plugin, alone and under flask-smorest and APIFlask."""

import json
from functools import partial

import apiflask
import flask
import flask_smorest
import marshmallow
import pytest
import yaml
from apiflask.commands import spec_command
from apispec import APISpec
from flask_login import LoginManager
from openapi_spec_validator import validate

from flask_idem import (
    ConfigurationError,
    Idempotency,
    exempt,
    from_form,
    from_header,
    from_json,
    from_route,
    idempotent,
)
from flask_idem.contrib.openapi import IdempotencyPlugin
from flask_idem.errors import PROBLEM_JSON
from tests.integrations.apps import REPLAYED, make_app, post

from .documents import assert_described

PATH = "/shops/{shop_id}/orders"
RULE = "/shops/<int(min=1):shop_id>/orders"
USUAL = {
    "400": {"key_missing", "key_invalid"},
    "409": {"in_progress", "response_unavailable", "outcome_unknown"},
    "413": {"request_too_large"},
    "422": {"key_reused"},
    "503": {"store_unavailable"},
}


class Order(marshmallow.Schema):
    item = marshmallow.fields.String(required=True)


def on_apispec(version="3.1.0", operation=None, **options):
    app = make_app()
    app.add_url_rule(RULE, "orders", idempotent(**options)(lambda shop_id: ""), methods=["GET", "POST"])
    spec = APISpec("Shop", "1", version, [IdempotencyPlugin(app)])
    typed = {"type": "integer"} if version == "2.0" else {"schema": {"type": "integer"}}
    plain = {"responses": {201: {"description": "The order."}}}
    spec.path(
        PATH,
        operations={"get": plain, "post": operation or plain},
        parameters=[dict(typed, name="shop_id", **{"in": "path"})],
    )
    return app, spec.to_dict


def on_smorest(version="3.1.0", **options):
    app, blueprint = make_app(), flask_smorest.Blueprint("shop", __name__)
    app.config.update(API_TITLE="Shop", API_VERSION="1", OPENAPI_VERSION=version, OPENAPI_URL_PREFIX="/")
    api = flask_smorest.Api(app, spec_kwargs={"extra_plugins": [IdempotencyPlugin()]})
    idempotent(**options)(blueprint)

    @blueprint.route(RULE, methods=["GET", "POST"])
    @blueprint.arguments(Order)
    @blueprint.response(201, Order)
    def orders(order, shop_id):
        return order if order["item"] == "tea" else flask_smorest.abort(409, message="Sold out.")

    api.register_blueprint(blueprint)
    return app, lambda: app.test_client().get("/openapi.json").json


def on_apiflask(version="3.1.0", **options):
    app = make_app(partial(apiflask.APIFlask, spec_plugins=[IdempotencyPlugin()]))
    app.config["OPENAPI_VERSION"] = version

    @app.route(RULE, methods=["GET", "POST"])
    @app.input(Order)
    @app.output(Order, status_code=201)
    @idempotent(**options)
    def orders(shop_id, json_data):
        return json_data

    return app, lambda: app.test_client().get("/openapi.json").json


def operation_in(render, method="post"):
    document = json.loads(json.dumps(render()))
    validate(document)
    return document["paths"][PATH][method]


def described(**options):
    return operation_in(on_apispec(**options)[1])


def headers_of(operation):
    return [parameter for parameter in operation.get("parameters", []) if parameter["in"] == "header"]


def refusals_of(operation):
    return {
        status: set(response["content"][PROBLEM_JSON]["schema"]["properties"]["reason"]["enum"])
        for status, response in operation["responses"].items()
        if PROBLEM_JSON in response.get("content", ())
    }


@pytest.mark.parametrize("on_duplicate", ["replay", 204, 410])
@pytest.mark.parametrize(
    ("build", "version"),
    [
        *[(build, version) for build in (on_apispec, on_smorest, on_apiflask) for version in ("3.0.3", "3.1.0")],
        (on_apispec, "2.0"),
        (on_smorest, "2.0"),
    ],
)
def test_a_valid_document_describes_the_covered_operation_alone(build, version, on_duplicate):
    _, render = build(version, on_duplicate=on_duplicate)
    operation, uncovered = operation_in(render), operation_in(render, "get")
    assert [(header["name"], header["required"]) for header in headers_of(operation)] == [("Idempotency-Key", True)]
    added = {*USUAL, str(on_duplicate)} - {"replay"}
    assert set(operation["responses"]) == added | set(uncovered["responses"])
    assert (REPLAYED in operation["responses"]["201"].get("headers", ())) == (on_duplicate == "replay")
    assert (headers_of(uncovered), "key_reused" in json.dumps(uncovered)) == ([], False)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"required": False}, {"400": {"key_invalid"}}),
        ({"required": lambda: False}, {}),
        ({"key": from_route("shop_id")}, {"400": {"key_invalid"}}),
        ({"scope": lambda: "alice"}, {"400": {*USUAL["400"], "caller_unknown"}}),
        ({"scope": lambda: "alice", "scope_by": ["endpoint"]}, {}),
        ({"fingerprint": False}, {"422": None}),
        ({"fail_open": True}, {"503": None}),
        ({"on_duplicate": 200}, {}),
        ({"on_duplicate": 409}, {"409": {*USUAL["409"], "duplicate"}}),
        ({"on_duplicate": 410}, {"410": {"duplicate"}}),
    ],
)
def test_the_refusals_are_those_that_the_options_allow(options, changes):
    expected = {status: reasons for status, reasons in {**USUAL, **changes}.items() if reasons}
    assert refusals_of(described(**options)) == expected


def test_a_login_extension_can_leave_the_caller_unknown():
    app, render = on_apispec()
    LoginManager(app).user_loader(lambda _: None)
    assert "caller_unknown" in refusals_of(operation_in(render))["400"]


def test_the_key_parameter_follows_the_options():
    (header,) = headers_of(described(key=from_header("Ref"), required=False, max_key_length=9, key_pattern="a+|b"))
    assert (header["name"], header["required"]) == ("Ref", False)
    assert header["schema"] == {"type": "string", "minLength": 1, "maxLength": 9, "pattern": "^(?:a+|b)$"}


@pytest.mark.parametrize("pattern", ["(?i)[a-f]+", r"\Aa+\Z", "(?P<name>a)", r"\p{L}+", "a++", "[[:alpha:]]+"])
def test_a_pattern_that_javascript_would_misread_is_left_out(pattern):
    assert "pattern" not in headers_of(described(key_pattern=pattern))[0]["schema"]


@pytest.mark.parametrize(
    ("key", "place"), [(from_json("order.ref"), "JSON member order.ref"), (from_form(), "form field idempotency_key")]
)
def test_a_key_in_the_body_is_named_but_adds_no_header(key, place):
    operation = described(key=key)
    assert (headers_of(operation), place in operation["responses"]["400"]["description"]) == ([], True)


def test_the_apps_own_parameter_and_responses_stay():
    header = {"name": "idempotency-key", "in": "header", "schema": {"type": "string", "format": "uuid"}}
    sold_out = {"description": "Sold out.", "content": {PROBLEM_JSON: {"schema": {"required": ["item"]}}}}
    operation = described(operation={"parameters": [header], "responses": {409: sold_out}})
    merged = operation["responses"]["409"]
    own, ours = merged["content"][PROBLEM_JSON]["schema"]["anyOf"]
    assert (headers_of(operation), own, "reason" in ours["required"]) == ([header], {"required": ["item"]}, True)
    assert merged["description"].startswith("Sold out.\n\n- `in_progress`")


@pytest.mark.parametrize("build", [on_smorest, on_apiflask])
def test_the_frameworks_answers_and_ours_are_both_described(build):
    app, render = build()
    sent = [("k1", "tea"), ("k1", "tea"), ("k1", "cocoa"), (None, "tea"), ("k2", 1), ("k2", "cocoa")]
    answers = [post(app, "/shops/1/orders", key, json={"item": item}) for key, item in sent]
    assert [answer.status_code for answer in answers] == [201, 201, 422, 400, 422, 409 if build is on_smorest else 201]
    for answer in answers:
        assert_described(render(), PATH, "post", answer.status_code, answer.headers, answer.json)


def test_outside_an_app_context_the_plugin_needs_its_app():
    app = make_app(apiflask.APIFlask)
    app.post("/orders")(idempotent()(lambda: ""))
    app.spec_plugins = [IdempotencyPlugin()]
    with pytest.raises(ConfigurationError, match=r"IdempotencyPlugin\(app\)"):
        app.spec  # noqa: B018
    app.spec_plugins = [IdempotencyPlugin(app)]
    assert headers_of(app.spec["paths"]["/orders"]["post"])


def test_rendering_changes_nothing_and_follows_later_routes():
    app, blueprint = make_app(), idempotent()(flask.Blueprint("shop", __name__))
    spec = APISpec("Shop", "1", "3.1.0", [IdempotencyPlugin(app)])
    for path in ("/v1/orders", "/v2/orders", "/v1/search"):
        spec.path(path, operations={"post": {}})
    assert "Idempotency-Key" not in spec.to_yaml()
    blueprint.add_url_rule("/orders", "orders", lambda: "", methods=["POST"])
    blueprint.add_url_rule("/search", "search", exempt(lambda: ""), methods=["POST"])
    for name in ("v1", "v2"):
        app.register_blueprint(blueprint, name=name, url_prefix=f"/{name}")
    paths = yaml.safe_load(spec.to_yaml())["paths"]
    assert paths == spec.to_dict()["paths"]
    assert {path for path in paths if headers_of(paths[path]["post"])} == {"/v1/orders", "/v2/orders"}


@pytest.mark.parametrize(("build", "command"), [(on_smorest, "openapi print"), (on_apiflask, "spec")])
def test_the_frameworks_commands_print_it_too(build, command):
    app, _ = build()
    app.cli.add_command(spec_command)  # The flask program finds it by its entry point.
    with app.app_context():
        printed = app.test_cli_runner().invoke(args=command, catch_exceptions=False).stdout
    assert refusals_of(operation_in(lambda: json.loads(printed))) == USUAL


@pytest.mark.parametrize(
    ("mode", "media_type", "required"),
    [
        ("enforce", "application/json", [True]),
        ("enforce", "multipart/form-data", [False]),
        ("observe", "application/json", []),
        ("off", "application/json", []),
    ],
)
def test_a_covers_header_is_required_unless_a_form_can_hold_the_key(mode, media_type, required):
    app = flask.Flask(__name__)
    app.post("/orders")(lambda: "ok")
    Idempotency(app, store="memory://").cover(mode=mode)
    spec = APISpec("Shop", "1", "3.1.0", plugins=[IdempotencyPlugin(app)])
    spec.path("/orders", operations={"post": {"requestBody": {"content": {media_type: {}}}}})
    operation = spec.to_dict()["paths"]["/orders"]["post"]
    assert [parameter["required"] for parameter in operation.get("parameters", [])] == required
    assert ("responses" in operation) == bool(required)
