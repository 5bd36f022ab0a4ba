"""A retry that comes while, or after, the first response changes its caller."""

from uuid import uuid4

import pytest
import sqlalchemy as sa
from cachelib import SimpleCache
from flask import Flask, make_response, request, request_finished, session
from flask_session import Session
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, from_form, idempotent
from flask_idem.stores import MemoryStore, SQLAlchemyStore
from tests.web.helpers import UUID_KEY, fate, make_app, send

from .test_retries_as_another_caller import ANN, BOB, EDGE, OTHER_EDGE, Shop, meanwhile, sign_up, user_of

REFUSED = "response_unavailable"


def test_a_refusal_repeats_only_the_cookies_that_delete():
    def view():
        response = make_response("ok")
        response.set_cookie("pass", f"secret-of-{request.headers['X-Tenant']}")
        response.delete_cookie("remember")
        return response

    shop = Shop(view)
    for tenant in "acme", "globex":
        answer = shop.send({"X-Tenant": tenant}, environ_base={"REMOTE_USER": "7"})
    assert (fate(answer), [cookie[:10] for cookie in answer.headers.getlist("Set-Cookie")]) == (REFUSED, ["remember=;"])


@pytest.mark.parametrize(("visitor", "edge", "is_logged_in"), [(BOB, EDGE, False), (ANN, OTHER_EDGE, True)])
def test_a_proxy_that_passes_on_only_the_cdns_edge(visitor, edge, is_logged_in):
    shop = Shop(sign_up, key=from_form())
    for address, through in (ANN, EDGE), (visitor, edge):
        headers = {"X-Forwarded-For": through, "CF-Connecting-IP": address}
        send(client := shop.client(), key=None, data={"idempotency_key": UUID_KEY}, headers=headers)
    assert (bool(user_of(client)), shop.runs) == (is_logged_in, 1)


@pytest.mark.parametrize("way", ["getlist", "get_all"])
def test_under_a_scope_function_a_header_counts_however_it_is_asked_for(way):
    shop = Shop(lambda: getattr(request.headers, way)("X-Mode"), scope=lambda: "ann")
    assert [fate(shop.send({"X-Mode": mode})) for mode in ("test", "live", "test")] == [200, REFUSED, "replayed"]


def test_a_scope_that_a_hook_has_just_made_up_does_not_run_twice():
    shop = Shop(lambda: fate(meanwhile(shop.send)) if shop.runs == 1 else "again", scope=lambda: session["visitor"])
    shop.app.before_request(lambda: session.setdefault("visitor", uuid4().hex) and None)
    assert (shop.send().text, shop.runs) == ("in_progress", 1)


def test_an_old_worker_does_not_run_a_newly_scoped_request_under_a_rotated_key(runs):
    store, fates = MemoryStore(), []
    for options in {"scope": lambda: "ann", "previous": {"scope": None}}, {}:
        app = make_app(store=store, **options)
        app.post("/", endpoint="pay")(idempotent(runs))
        fates.append(fate(send(app.test_client(), headers={"X-API-Key": uuid4().hex})))
    assert (fates, runs.count) == ([201, REFUSED], 1)


def test_a_guest_whose_session_was_emptied_is_not_every_guest():
    shop = Shop(lambda: session.pop("email"), key=from_form())
    with (ann := shop.client()).session_transaction() as entries:
        entries["email"] = "ann@example.com"
    answers = shop.submit(ann, ANN), shop.submit(shop.client(), BOB), shop.submit(ann, ANN)
    assert list(map(fate, answers)) == [200, REFUSED, "replayed"]


@pytest.mark.parametrize("scope", [None, lambda: session.get("user_id") or session["guest"]])
def test_a_login_that_is_saved_before_its_transaction_commits(database_url, runs, scope):
    app, second = Flask("shop"), []
    app.config.update(SQLALCHEMY_DATABASE_URI=database_url, SESSION_TYPE="cachelib", SESSION_CACHELIB=SimpleCache())
    Session(app)
    db = SQLAlchemy(app, engine_options={"poolclass": sa.NullPool})
    Idempotency(app, store=SQLAlchemyStore(db), scope=scope)
    app.post("/")(idempotent(transaction=True)(lambda: runs() and sign_up()))
    first, other = app.test_client(), app.test_client()
    with first.session_transaction() as entries:
        entries["guest"] = "g"
    other.set_cookie("session", first.get_cookie("session").value)

    def click_again(app, response):
        if not second and "sqlite" not in database_url:  # There it would wait for the one write lock.
            second.append(None)
            assert fate(meanwhile(send, other, key=UUID_KEY)) == "in_progress"

    with request_finished.connected_to(click_again, app):
        assert send(first, key=UUID_KEY).status_code < 400
    assert (fate(send(other, key=UUID_KEY)), runs.count) == (REFUSED if scope else "replayed", 1)
    app.extensions["idem"].keyspace.store.close()
