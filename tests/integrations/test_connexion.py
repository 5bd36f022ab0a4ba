"""Connexion 3 keeps ``wsgi_app`` from before we wrap it, checks requests outside Flask, and routes to objects."""

import connexion
import flask
import pytest
from connexion.exceptions import BadRequestProblem
from connexion.resolver import Resolver

from flask_idem import Idempotency, current_claim, idempotent, step

from .apps import REPLAYED

# Nothing in this header's name says that it is a credential.
SCHEME = {"type": "apiKey", "in": "header", "name": "X-Badge", "x-apikeyInfoFunc": f"{__name__}.check_badge"}
OPERATION = {
    "operationId": "create",
    "security": [{"badge": []}],
    "requestBody": {"content": {"application/json": {"schema": {"type": "object", "required": ["item"]}}}},
    "responses": {"201": {"description": "The order."}},
}
SPEC = {
    "openapi": "3.0.0",
    "info": {"title": "Shop", "version": "1"},
    "paths": {"/orders": {"post": OPERATION}},
    "components": {"securitySchemes": {"badge": SCHEME}},
}
BADGES = {}


def check_badge(badge):
    return BADGES.get(badge)


class Shop:
    def __init__(self, declared, is_api_first):
        self.declared, self.is_api_first, self.runs = declared, is_api_first, []
        self.server = connexion.FlaskApp(__name__)
        self.idem = Idempotency(store="memory://")

    def create(self, body, user):
        self.runs.append(user)
        return {"id": len(self.runs), "user": user}, 201

    def open(self, view=None, **options):
        view = view or self.create
        view = idempotent(**options)(view) if self.declared == "view" else view
        self.server.app.secret_key = "secret"
        if not self.is_api_first:
            self.idem.init_app(self.server.app)
        self.server.add_api(SPEC, resolver=Resolver(lambda name: view))
        if self.is_api_first:
            self.idem.init_app(self.server.app)
        if self.declared == "cover":
            self.idem.cover(**options)
        self.client = self.server.test_client()

    def post(self, badge="a", key="k1", **body):
        headers = {"X-Badge": badge, **({"Idempotency-Key": key} if key else {})}
        return self.client.post("/orders", headers=headers, json=body or {"item": "tea"})

    def fate(self, *args, **kwargs):
        response = self.post(*args, **kwargs)
        return "replayed" if REPLAYED in response.headers else response.json().get("reason", response.status_code)


@pytest.fixture(params=[("cover", False), ("cover", True), ("view", False), ("view", True)], ids=str)
def shop(request):
    BADGES.update(a={"sub": "alice"}, b={"sub": "bob"})
    return Shop(*request.param)


def test_a_retry_is_checked_and_replayed(shop):
    shop.open()
    assert [shop.fate(key=None), shop.fate(wrong=1)] == ["key_missing", 400]
    first, again = shop.post(), shop.post()
    assert (again.status_code, again.content, again.headers[REPLAYED]) == (201, first.content, "true")
    assert [shop.fate(item="cocoa"), shop.fate(wrong=1)] == ["key_reused", 400]
    del BADGES["a"]
    assert (shop.fate(), shop.runs) == (401, ["alice"])


def test_observing_runs_every_request(shop):
    shop.open(mode="observe")
    assert [shop.fate(key=None), shop.fate(), shop.fate(), shop.fate(item="cocoa")] == [201] * 4


@pytest.mark.parametrize("claim", ["sub", "name"])
def test_a_guessed_user_never_gets_anothers_response(shop, claim):
    BADGES.update(a={claim: "alice"}, b={claim: "bob"})
    shop.open()
    assert [shop.fate(), shop.fate()] == [201, "replayed"]
    assert shop.post("b").status_code >= 400


def test_a_scope_function_gives_each_user_their_own_keys(shop):
    shop.open(scope=lambda: connexion.context.context["user"])
    assert [shop.post(badge).json()["user"] for badge in "abab"] == ["alice", "bob"] * 2
    assert shop.runs == ["alice", "bob"]


def test_an_async_operation(shop):
    async def create(body):
        return shop.create(body, current_claim.key)

    shop.open(create)
    assert [shop.fate(), shop.fate(), shop.runs] == [201, "replayed", ["k1"]]


@pytest.mark.parametrize(
    ("error", "fates"),
    [
        (lambda: flask.abort(404), [404, 201]),
        (lambda: BadRequestProblem("No tea."), [400, 201]),
        (lambda: flask.abort(502), [502, "outcome_unknown"]),
        (RuntimeError, [500, "outcome_unknown"]),
    ],
)
def test_only_a_refusal_gives_the_key_back(shop, error, fates):
    errors = [error]

    def create(body):
        if errors:
            raise errors.pop()()
        return {}, 201

    shop.open(create)
    assert [shop.fate(), shop.fate()] == fates


def test_steps_and_workflows_carry_on(shop):
    charges, outages = [], [ConnectionError()]

    @step
    def charge(item):
        charges.append(item)

    @shop.idem.workflow("checkout")
    def checkout(item):
        charge(item)
        return item

    def create(body):
        item = checkout(body["item"])
        if outages:
            raise outages.pop()
        return {"item": item}, 201

    shop.open(create, resumable=True)
    assert [shop.fate(), shop.fate(), shop.fate(), charges] == [500, 201, "replayed", ["tea"]]


def test_a_guessed_user_never_gets_the_response_of_another_tenants_user_with_the_same_id(shop):
    BADGES.update(a={"sub": "1", "tenant_id": "north"}, b={"sub": "1", "tenant_id": "south"})
    shop.open()
    assert [shop.fate(), shop.fate("b"), shop.fate()] == [201, "response_unavailable", "replayed"]


def test_a_stream_that_the_view_reads_does_not_end_the_claim(shop):
    def create(body):
        text = "".join(flask.stream_with_context(iter(["tea"])))
        return shop.create(body, text)

    shop.open(create)
    assert [shop.fate(), shop.fate(), shop.runs] == [201, "replayed", ["tea"]]
