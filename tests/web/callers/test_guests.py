"""A scope function that returns GUEST for those who are not logged in."""

from functools import wraps

import pytest
from flask import g, request, session

from flask_idem import GUEST, idempotent
from flask_idem.stores import MemoryStore
from tests.web.helpers import UUID_KEY, fate, make_app, send

SCOPES = {
    "from the session": lambda: session.get("uid", GUEST),
    "from a hook": lambda: g.uid or GUEST,
    "beside a tenant": lambda: (g.tenant, g.uid or GUEST),
}


class Site:
    def __init__(self, view, scope=SCOPES["from a hook"], store=None, **options):
        self.app = make_app(scope=scope, store=store or MemoryStore(), **options)
        self.runs = 0

        @self.app.before_request
        def load():
            g.uid = session.get("uid")
            g.tenant = request.headers.get("X-Shop", "main")
            g.colour = request.headers.get("X-Colour")

        @self.app.post("/")
        @idempotent
        def counted():
            self.runs += 1
            return view() or "done"

    def client(self, **entries):
        client = self.app.test_client()
        if entries:
            with client.session_transaction() as kept:
                kept.update(entries)
        return client


def post(client, key=UUID_KEY, **details):
    return fate(send(client, key=key, **{"json": {"password": "open"}, **details}))


@pytest.mark.parametrize("entries", [{"uid": "ann"}, {"uid": "ann", "user_id": "ann"}])
@pytest.mark.parametrize("scope", SCOPES.values(), ids=SCOPES)
def test_a_login_replays_with_or_without_the_session_that_it_earned(scope, entries):
    site = Site(lambda: session.update(entries), scope)
    client = site.client()
    assert [post(client), post(client), post(site.client())] == [200, "replayed", "replayed"]
    assert post(site.client(**dict.fromkeys(entries, "bob"))) == "response_unavailable"
    assert site.runs == 1


@pytest.mark.parametrize(("key", "options"), [("short", {}), (UUID_KEY, {"fingerprint": False})])
def test_a_login_that_another_could_send_is_not_replayed_under_a_scope(key, options):
    site = Site(lambda: session.update(uid="ann"), **options)
    client = site.client()
    assert [post(client, key), post(client, key), site.runs] == [200, "response_unavailable", 1]


@pytest.mark.parametrize("ends_here", [True, False], ids=["by the response", "on the server"])
@pytest.mark.parametrize("scope", SCOPES.values(), ids=SCOPES)
def test_a_reset_that_ends_the_users_sessions_runs_once(scope, ends_here):
    site = Site(lambda: session.clear() if ends_here else None, scope)
    assert [post(site.client(uid="ann")), post(site.client()), site.runs] == [200, "response_unavailable", 1]


def test_guests_are_told_apart_by_their_sessions_and_by_what_hooks_read():
    site = Site(lambda: g.colour)
    assert post(site.client(cart=1), headers={"X-Colour": "red"}) == 200
    assert post(site.client(cart=1), headers={"X-Colour": "red"}) == "replayed"
    assert post(site.client(cart=2), headers={"X-Colour": "red"}) == "response_unavailable"
    assert post(site.client(cart=1), headers={"X-Colour": "blue"}) == "response_unavailable"


def test_what_a_hook_reads_does_not_count_for_a_named_caller():
    site = Site(lambda: str(len(dict(request.headers))))
    fates = [post(site.client(uid="ann"), headers={"X-Colour": colour}) for colour in ("red", "blue")]
    assert fates == [200, "replayed"]


def test_each_tenants_guests_have_their_own_keys():
    site = Site(lambda: None, SCOPES["beside a tenant"])
    assert [post(site.client(), headers={"X-Shop": shop}, json=shop) for shop in "aba"] == [200, 200, "replayed"]


def test_a_guest_has_the_name_that_it_has_without_a_scope_function():
    store = MemoryStore()
    assert [post(Site(lambda: None, scope, store).client()) for scope in (None, lambda: GUEST)] == [200, "replayed"]


def test_none_is_refused_and_the_refusal_names_guest():
    answer = send(Site(lambda: None, lambda: None).client())
    assert (answer.json["reason"], "flask_idem.GUEST" in answer.json["detail"]) == ("caller_unknown", True)


@pytest.mark.parametrize(("cookie", "expected"), [("AWSALB", "replayed"), ("_ga", "replayed"), ("login", 400)])
@pytest.mark.parametrize("scope", [GUEST, "ann"])
def test_a_sign_up_behind_a_validator_replays_though_a_vendors_cookie_has_changed(scope, cookie, expected):
    app, names = make_app(scope=lambda: scope), []
    sign_up = idempotent(lambda: names.append("ann") or "welcome")
    app.post("/")(wraps(sign_up)(lambda: ("taken", 400) if names else sign_up()))
    client = app.test_client()
    fates = []
    for value in "12":
        client.set_cookie(cookie, value)
        fates.append(post(client))
    assert fates == [200, expected]


@pytest.mark.parametrize("scope", [None, lambda: session.get("user_id", GUEST), lambda: g.uid or GUEST])
def test_a_sign_up_behind_a_validator_replays_to_the_session_that_it_earned(scope):
    app, names = make_app(scope=scope), []
    app.before_request(lambda: setattr(g, "uid", session.get("user_id")))
    sign_up = idempotent(lambda: names.append("ann") or session.update(user_id="ann") or "welcome")
    app.post("/")(wraps(sign_up)(lambda: ("taken", 400) if names else sign_up()))
    ann, bob = app.test_client(), app.test_client()
    with bob.session_transaction() as kept:
        kept["user_id"] = "bob"
    assert [post(ann), post(ann)] == [200, "replayed"]
    assert post(bob) in (400, "response_unavailable")


@pytest.mark.parametrize("entry", ["uid", "user_id"])
def test_a_login_is_not_replayed_to_another_tenants_user_with_the_same_id(entry):
    site = Site(lambda: session.update({entry: 1}), lambda: (g.tenant, session.get(entry, GUEST)))
    client = site.client()
    assert [post(client, headers={"X-Shop": shop}) for shop in "aba"] == [200, "response_unavailable", "replayed"]
