"""A decorator before the gate refuses a retry because the first try worked."""

from functools import wraps

import pytest
from flask import abort, g, request, session

from flask_idem import Blueprint, step
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash

from .helpers import UUID_KEY, fate, make_app, send


class TakenError(Exception):
    pass


def raise_taken():
    raise TakenError


class Site:
    def __init__(self, refuse=lambda: abort(400), then=lambda: None, **options):
        self.names, self.store = [], options.pop("store", None) or MemoryStore()
        self.app = make_app(store=self.store, **options)
        self.app.register_error_handler(TakenError, lambda error: ("Use a different name", 422))
        self.app.after_request(lambda response: response.headers.set("Hook", "ran") or response)
        self.add = step(lambda name: self.names.append(name), name="add")

        def sign_up():
            self.add(request.json)
            then()
            return {"name": request.json}, 201

        @wraps(sign_up)
        def validated():
            return refuse() if request.json in self.names else sign_up()

        users = Blueprint("users", __name__)
        users.idempotent()
        users.post("/")(validated)
        self.app.register_blueprint(users)
        self.client = self.app.test_client()

    def send(self, name="ann", key=UUID_KEY, **details):
        return send(self.client, key=key, json=name, **details)


@pytest.mark.parametrize(
    "refuse", [raise_taken, lambda: ("Taken", 409), *(lambda n=n: abort(n) for n in (400, 404, 410, 412, 422))]
)
@pytest.mark.parametrize("then", [lambda: None, lambda: session.update(user_id="ann")], ids=["plain", "logs in"])
def test_the_retry_gets_its_replay(refuse, then):
    site = Site(refuse, then)
    first, again = site.send(), site.send()
    assert (fate(again), again.data, again.headers["Hook"], site.names) == ("replayed", first.data, "ran", ["ann"])


@pytest.mark.parametrize("status", [302, 401, 403, 429, 500])
def test_any_other_status_stands(status):
    site = Site(lambda: ("No", status))
    assert [fate(site.send()) for _ in range(2)] == [201, status]


def test_so_does_the_answer_of_a_hook():
    site = Site()
    site.app.before_request(lambda: abort(404) if site.names else None)
    assert [fate(site.send()) for _ in range(2)] == [201, 404]


@pytest.mark.parametrize(("key", "options"), [("short", {}), (UUID_KEY, {"fingerprint": False})])
def test_a_retry_that_does_not_vouch_for_itself_is_not_looked_up(key, options):
    site = Site(**options)
    assert [fate(site.send(key=key)) for _ in range(2)] == [201, 400]


@pytest.mark.parametrize(
    "other", [{"key": UUID_KEY[::-1]}, {"key": None}, {"key": '"'}, {"name": "bob"}, {"headers": {"X-API-Key": "b"}}]
)
def test_another_request_keeps_its_refusal_and_claims_nothing(other):
    site = Site()
    site.send()
    site.names.append("bob")
    stored = [name for name, _ in site.store.scan("")]
    assert (fate(site.send(**other)), [name for name, _ in site.store.scan("")]) == (400, stored)


def test_a_retry_that_does_not_match_gets_no_response():
    site = Site()
    assert [fate(site.send(headers={"X-Tenant": name})) for name in "ab"] == [201, "response_unavailable"]


def test_a_scope_function_that_cannot_tell_yet_leaves_the_refusal():
    site = Site(scope=lambda: g.user)
    site.app.before_request(lambda: None if site.names else setattr(g, "user", "ann"))
    assert [fate(site.send()) for _ in range(2)] == [201, 400]


def test_it_is_looked_up_under_its_previous_name():
    old = Site()
    old.send()
    new = Site(store=old.store, namespace="v2", previous={"namespace": None})
    new.names.append("ann")
    assert fate(new.send()) == "replayed"


def test_the_log_says_why_a_resumable_view_cannot_finish(caplog):
    site = Site(resumable=True)
    with crash(site.app, "after", site.add):
        site.send()
    assert (fate(site.send()), site.names) == ("outcome_unknown", ["ann"])
    assert "Put @idempotent above that decorator" in caplog.text


def test_observing_changes_no_answer():
    site = Site(mode="observe")
    assert [fate(site.send()) for _ in range(2)] == [201, 400]


@pytest.mark.parametrize("options", [{"scope": lambda: "ann"}, {"scope_by": ["endpoint"]}], ids=["scope", "no caller"])
@pytest.mark.parametrize("header", ["Authorization", "X-Api-Key"])
def test_a_refusal_may_be_of_the_credential_so_only_the_first_one_gets_the_replay(options, header):
    site = Site(lambda: abort(422), **options)
    site.send(headers={header: "Bearer good"})
    assert site.send(headers={header: "Bearer forged"}).status_code == 422
    assert site.send().status_code == 422
    assert fate(site.send(headers={header: "Bearer good"})) == "replayed"
