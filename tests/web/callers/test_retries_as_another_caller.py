"""A run has one record, whoever seems to send its retry. Version 0.2.0 got most of these cases wrong."""

from concurrent.futures import ThreadPoolExecutor

import flask_jwt_extended as jwt
import pytest
from flask import Flask, jsonify, make_response, redirect, render_template_string, request, session
from werkzeug.http import parse_cookie

from flask_idem import Idempotency, from_form, idempotent
from flask_idem.stores import MemoryStore
from tests.web.helpers import UUID_KEY, fate, send

# Public addresses, which appear only in headers. Those that are reserved for examples don't count as public.
ANN = "81.2.69.142"
BOB = "81.2.69.160"
EDGE = "104.16.0.1"
OTHER_EDGE = "104.16.0.2"
LOAD_BALANCER = "34.120.0.1"


class Shop:
    """An app with one covered view, which counts its runs."""

    def __init__(self, view=lambda: ("made", 201), *, secret="s" * 32, **options):
        self.runs = 0
        self.store = MemoryStore()
        self.app = Flask("shop")
        self.app.secret_key = secret
        Idempotency(self.app, store=self.store)

        @self.app.post("/")
        @idempotent(**options)
        def covered():
            self.runs += 1
            return view()

    def client(self, user=None):
        client = self.app.test_client()
        if user:
            with client.session_transaction() as entries:
                entries["user_id"] = user
        return client

    def send(self, headers=(), key=UUID_KEY, **arguments):
        """From a client that has no cookie, unless one is in ``headers``."""
        return send(self.app.test_client(use_cookies=False), key=key, headers=headers, **arguments)

    def submit(self, client, chain):
        return send(client, key=None, data={"idempotency_key": UUID_KEY}, headers={"X-Forwarded-For": chain})

    def values(self):
        return [entry.value for _, entry in self.store.scan("")]


def meanwhile(function, *args, **arguments):
    """Make a second request from inside a view. On a thread of its own, it shares no context with the first."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **arguments).result()


def user_of(client):
    with client.session_transaction() as entries:
        return entries.get("user_id")


def sign_up():
    session["user_id"] = "ann"
    return redirect("/welcome", 303)


# Never twice


def test_a_guest_who_logs_in_between_tries_does_not_run_again():
    shop = Shop()
    assert fate(send(shop.client(), key=UUID_KEY)) == 201
    assert fate(send(shop.client("ann"), key=UUID_KEY)) == "response_unavailable"
    assert shop.runs == 1


def test_a_user_whose_login_by_cookie_has_ended_does_not_run_again():
    shop = Shop()
    client = shop.client("ann")
    assert fate(send(client, key=UUID_KEY)) == 201
    client.delete_cookie("session")
    assert fate(send(client, key=UUID_KEY)) == "response_unavailable"
    assert shop.runs == 1


@pytest.mark.parametrize(("first", "retry"), [({}, {"X-API-Key": "one"}), ({"X-API-Key": "one"}, {})])
def test_a_request_runs_once_though_only_one_try_has_a_credential(first, retry):
    shop = Shop()
    assert fate(shop.send(first)) == 201
    assert fate(shop.send(retry)) == "response_unavailable"
    assert shop.runs == 1


def test_a_corrected_form_does_not_run_again_under_a_rotated_api_key():
    def order():
        if request.form["item"]:
            return "made", 201
        return render_template_string('<input name="idempotency_key" value="{{ request.form.idempotency_key }}">')

    def submit(item, api_key):
        return fate(shop.send({"X-API-Key": api_key}, key=None, data={"item": item, "idempotency_key": UUID_KEY}))

    shop = Shop(order, key=from_form())
    assert submit("", "old") == 200
    assert submit("tea", "old") == 201
    assert submit("tea", "new") == "response_unavailable"
    assert shop.runs == 2


def test_a_second_user_does_not_run_again_under_an_api_key_once_the_first_users_key_is_given_back():
    def as_user(name):
        return fate(shop.send(environ_base={"REMOTE_USER": name}))

    def order():
        if request.remote_user != "ann":
            return "made", 201
        fates.append(meanwhile(as_user, "bob"))
        return "declined", 402

    fates = []
    shop = Shop(order)
    assert as_user("ann") == 402
    assert fates == [201]
    assert fate(shop.send({"X-API-Key": "bobs"})) == "response_unavailable"
    assert shop.runs == 2


# Leaks

READS_OF_A_COOKIE = {
    "getlist": lambda: request.cookies.getlist("site")[0],
    "to_dict": lambda: request.cookies.to_dict()["site"],
    "items": lambda: dict(request.cookies.items())["site"],
    "header": lambda: parse_cookie(request.headers["Cookie"])["site"],
}


@pytest.mark.parametrize("way", READS_OF_A_COOKIE)
def test_a_user_of_another_tenant_gets_no_replay_however_the_view_reads_the_tenants_cookie(way):
    def order(site):
        client = shop.client("7")
        client.set_cookie("site", site)
        return send(client)

    shop = Shop(READS_OF_A_COOKIE[way])
    assert order("acme").text == "acme"
    assert fate(order("globex")) == "response_unavailable"
    assert fate(order("acme")) == "replayed"


@pytest.mark.parametrize("chain", ["{address}:{port}", "{address}," + LOAD_BALANCER], ids=["azure", "google"])
def test_two_guests_behind_one_load_balancer_have_two_addresses(chain):
    def order(address, port):
        return fate(shop.send({"X-Forwarded-For": chain.format(address=address, port=port)}, key="1"))

    shop = Shop()
    assert order(ANN, 50001) == 201
    assert order(BOB, 50001) == "response_unavailable"
    assert order(ANN, 50002) == "replayed"


def test_a_cached_form_does_not_log_in_a_second_guest_behind_the_same_edge():
    shop = Shop(sign_up, key=from_form())
    ann = shop.client()
    bob = shop.client()
    shop.submit(ann, f"{ANN}, {EDGE}")
    shop.submit(bob, f"{BOB}, {EDGE}")
    assert user_of(ann) == "ann"
    assert user_of(bob) is None


# Wrong answers


def test_a_replayed_login_has_its_refresh_cookie():
    def log_in():
        response = jsonify("welcome")
        jwt.set_access_cookies(response, jwt.create_access_token("ann"))
        jwt.set_refresh_cookies(response, jwt.create_refresh_token("ann"))
        return response

    shop = Shop(log_in)
    shop.app.config.update(JWT_TOKEN_LOCATION=["cookies"], JWT_COOKIE_CSRF_PROTECT=False)
    jwt.JWTManager(shop.app)
    shop.app.add_url_rule("/refresh", "refresh", jwt.jwt_required(refresh=True)(jwt.get_jwt_identity), methods=["POST"])
    assert fate(send(shop.client(), key=UUID_KEY)) == 200
    client = shop.client()
    assert fate(send(client, key=UUID_KEY)) == "replayed"
    refreshed = client.post("/refresh")
    assert (refreshed.status_code, refreshed.text) == (200, "ann")


def test_a_double_click_through_two_edges_keeps_its_login():
    shop = Shop(sign_up, key=from_form())
    shop.submit(shop.client(), f"{ANN}, {EDGE}")
    client = shop.client()
    assert fate(shop.submit(client, f"{ANN}, {OTHER_EDGE}")) == "replayed"
    assert user_of(client) == "ann"


def test_a_retry_under_a_new_api_key_is_told_to_wait_while_the_first_try_may_yet_be_declined():
    def order():
        if request.headers["X-API-Key"] == "new":
            return "made", 201
        fates.append(fate(meanwhile(shop.send, {"X-API-Key": "new"})))
        return "declined", 402

    fates = []
    shop = Shop(order)
    assert fate(shop.send({"X-API-Key": "old"})) == 402
    assert fates == ["in_progress"]
    assert fate(shop.send({"X-API-Key": "new"})) == 201


def test_accept_encoding_counts_though_a_hook_has_parsed_it():
    shop = Shop(lambda: request.accept_encodings.best, scope=lambda: "ann")

    @shop.app.before_request
    def parse():
        assert request.accept_encodings

    assert shop.send({"Accept-Encoding": "gzip"}).text == "gzip"
    assert fate(shop.send({"Accept-Encoding": "identity"})) == "response_unavailable"
    assert fate(shop.send({"Accept-Encoding": "gzip"})) == "replayed"


# Needless refusals


def test_a_retry_on_vercel_is_replayed():
    def signed(number):
        return {"X-Vercel-Proxy-Signature": f"Bearer {number}", "X-Vercel-Proxy-Signature-Ts": str(number)}

    shop = Shop()
    assert fate(shop.send(signed(1))) == 201
    assert fate(shop.send(signed(2))) == "replayed"


@pytest.mark.parametrize("name", ["ASLBSA", "GAESA", "__cfseq", "aws-waf-token", "datadome", "_abck"])
def test_a_firewalls_cookie_may_change(name):
    shop = Shop()
    assert fate(shop.send({"Cookie": f"{name}=1"})) == 201
    assert fate(shop.send({"Cookie": f"{name}=2"})) == "replayed"


def test_under_a_scope_function_a_header_may_change_though_the_view_logs_them_all():
    def order():
        log.append(dict(request.headers))
        return request.headers["X-Mode"]

    log = []
    shop = Shop(order, scope=lambda: "ann")
    assert shop.send({"X-Mode": "live", "X-Hop": "1"}).text == "live"
    assert log[0]["X-Hop"] == "1"
    assert fate(shop.send({"X-Mode": "live", "X-Hop": "2"})) == "replayed"
    assert fate(shop.send({"X-Mode": "test", "X-Hop": "1"})) == "response_unavailable"


# What the store holds


@pytest.mark.parametrize("headers", [{}, {"X-API-Key": "one"}], ids=["guest", "api-key"])
def test_a_declined_request_leaves_nothing_in_the_store(headers):
    shop = Shop(lambda: ("declined", 402))
    assert fate(shop.send(headers)) == 402
    assert shop.values() == []


def test_a_scoped_request_writes_its_record_and_its_pointer():
    shop = Shop(lambda: session["user_id"], scope=lambda: session["user_id"])
    assert send(shop.client("ann"), key=UUID_KEY).text == "ann"
    assert len(shop.values()) == 2


def set_cookie():
    response = make_response("welcome")
    response.set_cookie("pass", "open-sesame")
    return response


def test_stored_cookies_are_encrypted():
    shop = Shop(set_cookie)
    shop.send()
    stored = b"".join(shop.values())
    assert b"open-sesame" not in stored
    assert "open-sesame" in shop.send().headers["Set-Cookie"]


def test_with_no_secret_no_cookie_is_stored():
    shop = Shop(set_cookie, secret=None)
    shop.send()
    replay = shop.send()
    assert fate(replay) == "replayed"
    assert "Set-Cookie" not in replay.headers

    without_cookie = Shop(lambda: "welcome", secret=None)
    without_cookie.send()
    assert len(shop.values()) == len(without_cookie.values())
    assert b"open-sesame" not in b"".join(shop.values())


# Each is all that version 0.2.0 stored for one request to Shop(), under the key "1". Never edit these bytes.
WITH_FIREWALL_COOKIE = {
    "idem:340f0deb4cded0bf9d89815984594576f5f466c9ff725c0b870b94e0bdbb0d91": (
        "8c2e8e1d435b5e1e1bac8ad80000000102dc0014a131a4504f5354a12fc42052685566927093528165b6b0e98100d9c9949b24f16605"
        "0e7dd2ba4e1cd6a5519182a7636f6f6b696573c4101be22108fdbea35555c249d3244e712ea761646472657373c410600e7d2331f8e0"
        "0fe1ab1fb487c0d8bfcb41dacee1cfad9e30a4646f6e6501cb7ff0000000000000ccc9c44d93ab32303120435245415445449292ac43"
        "6f6e74656e742d54797065b8746578742f68746d6c3b20636861727365743d7574662d3892ae436f6e74656e742d4c656e677468a134"
        "c4046d616465c2c090c0c0c0c2c0c0"
    ),
}
BEHIND_TWO_PROXIES = {
    "idem:340f0deb4cded0bf9d89815984594576f5f466c9ff725c0b870b94e0bdbb0d91": (
        "f8e4db11b02a8def49ad84270000000102dc0014a131a4504f5354a12fc42052685566927093528165b6b0e98100d9c9949b24f16605"
        "0e7dd2ba4e1cd6a5519181a761646472657373c4108593b8eedfb83472715e791e17c74fb2cb41dacee1cfadcf4da4646f6e6501cb7f"
        "f0000000000000ccc9c44d93ab32303120435245415445449292ac436f6e74656e742d54797065b8746578742f68746d6c3b20636861"
        "727365743d7574662d3892ae436f6e74656e742d4c656e677468a134c4046d616465c2c090c0c0c0c2c0c0"
    ),
}


@pytest.mark.parametrize(
    ("stored", "retry", "stranger"),
    [
        (WITH_FIREWALL_COOKIE, {"Cookie": "aws-waf-token=1; cart=ann"}, {"Cookie": "aws-waf-token=1; cart=bob"}),
        (BEHIND_TWO_PROXIES, {"X-Forwarded-For": f"{ANN}, {EDGE}, 10.0.0.1"}, {"X-Forwarded-For": BOB}),
    ],
    ids=["firewall-cookie", "two-proxies"],
)
def test_a_guests_record_from_version_0_2_0_is_replayed(stored, retry, stranger):
    shop = Shop()
    for name, value in stored.items():
        shop.store.insert(name, bytes.fromhex(value), 60)
    replay = shop.send(retry, key="1")
    assert (fate(replay), replay.status_code, replay.text) == ("replayed", 201, "made")
    assert fate(shop.send(stranger, key="1")) == "response_unavailable"
    assert shop.runs == 0
