"""@webhook, and the very receivers of docs/webhooks.md."""

import hmac
import json
import os
import signal
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
import requests
import standardwebhooks
import stripe
from flask import abort, redirect
from freezegun import freeze_time
from slack_sdk.signature import SignatureVerifier
from twilio.request_validator import RequestValidator

from flask_idem import current_claim, webhook
from flask_idem.testing import crash, race
from tests.manual.pages import run, source_of
from tests.support.gunicorn import Gunicorn
from tests.support.processes import wait_until

from .apps import make_app, post


def from_standard(config, id, body, age):
    at = datetime.now(timezone.utc) - timedelta(seconds=age)
    signature = standardwebhooks.Webhook(config["WEBHOOK_SECRET"]).sign(id, at, body)
    return "/webhooks", {
        "webhook-id": id,
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": signature,
    }


def from_stripe(config, id, body, age):
    signature = stripe.WebhookSignature.generate_signature_header(body, config["STRIPE_SECRET"], int(time.time()) - age)
    return "/webhooks/stripe", {"Stripe-Signature": signature}


def from_github(config, id, body, age):
    signature = hmac.new(config["GITHUB_SECRET"].encode(), body.encode(), "sha256").hexdigest()
    headers = {"X-GitHub-Delivery": id, "X-GitHub-Event": "push", "X-Hub-Signature-256": f"sha256={signature}"}
    return "/webhooks/github", headers


def from_shopify(config, id, body, age):
    signature = b64encode(hmac.digest(config["SHOPIFY_SECRET"].encode(), body.encode(), "sha256")).decode()
    headers = {"X-Shopify-Webhook-Id": id, "X-Shopify-Topic": "orders/paid", "X-Shopify-Hmac-Sha256": signature}
    return "/webhooks/shopify", headers


def from_slack(config, id, body, age):
    at = str(int(time.time()) - age)
    signature = SignatureVerifier(config["SLACK_SECRET"]).generate_signature(timestamp=at, body=body)
    return "/webhooks/slack", {"X-Slack-Request-Timestamp": at, "X-Slack-Signature": signature}


senders = pytest.mark.parametrize("sender", [from_standard, from_stripe, from_github, from_shopify, from_slack])


def delivery(sender, config, id="evt_1", attempt=1, object="event"):
    for_slack = {"event_id": id, "event": {"type": "message"}}
    body = json.dumps({"id": id, "object": object, "type": "paid", "attempt": attempt, **for_slack})
    path, headers = sender(config, id, body, 100 - attempt)
    return path, {"data": body, "headers": {**headers, "Content-Type": "application/json"}}


def receivers(url):
    return source_of("webhooks.md").replace("sqlite:///events.sqlite3", url)


@pytest.fixture
def page(tmp_path):
    page = run(receivers(f"sqlite:///{tmp_path / 'events.sqlite3'}"))

    def deliver(sender, *args, tamper=lambda details: None, **kwargs):
        path, details = delivery(sender, page.app.config, *args, **kwargs)
        tamper(details)
        return page.app.test_client().post(path, **details).status_code

    page.deliver = deliver
    yield page
    with page.app.app_context():
        page.db.engine.dispose()


def saved(page):
    with page.app.app_context():
        return page.db.session.query(page.Event).count()


@senders
def test_each_event_is_saved_once(page, sender):
    statuses = [page.deliver(sender, id, attempt) for id in ("evt_1", "evt_2") for attempt in (1, 2)]
    assert (statuses, saved(page)) == ([204, 200] * 2, 2)


@senders
@pytest.mark.parametrize("signature", [None, "", "v1,!", "\xe9", "another body", "not UTF-8"])
def test_a_forgery_uses_up_no_id_and_learns_of_none(page, sender, signature):
    def tamper(details):
        name = next(name for name in details["headers"] if "ignature" in name or "Hmac" in name)
        if signature in ("another body", "not UTF-8"):
            details["data"] = details["data"].encode() + (b" " if signature == "another body" else b"\xff")
        elif details["headers"].pop(name) and signature is not None:
            details["headers"][name] = signature

    assert [page.deliver(sender, tamper=tamper), page.deliver(sender), page.deliver(sender, tamper=tamper)] == [
        401,
        204,
        401,
    ]


def test_stripes_thin_event_is_saved_once(page):
    assert [page.deliver(from_stripe, object="v2.core.event") for _ in range(2)] == [204, 200]


def test_an_old_signature_from_stripe_is_refused(page):
    assert page.deliver(from_stripe, attempt=-300) == 401


def test_slacks_handshake_gets_its_challenge(page):
    body = json.dumps({"type": "url_verification", "challenge": "abc"})
    path, headers = from_slack(page.app.config, None, body, 0)
    response = page.app.test_client().post(path, data=body, headers=headers, content_type="application/json")
    assert (response.json, saved(page)) == ({"challenge": "abc"}, 0)


def test_twilio_gets_its_twiml_again_and_a_forgery_does_not(page):
    url = "http://localhost/webhooks/twilio"
    signature = RequestValidator(page.app.config["TWILIO_TOKEN"]).compute_signature(url, {"Body": "tea"})
    headers = {"X-Twilio-Signature": signature, "I-Twilio-Idempotency-Token": "one"}
    first, again, forged = (
        page.app.test_client().post(url, data={"Body": text}, headers=headers, environ_base={"REMOTE_ADDR": address})
        for text, address in [("tea", "127.0.0.1"), ("tea", "127.0.0.2"), ("cocoa", "127.0.0.1")]
    )
    assert "<Message>" in first.text
    assert (again.text, again.mimetype, forged.status_code, saved(page)) == (first.text, "text/xml", 401, 1)


def test_githubs_published_signature(page):
    page.app.config["GITHUB_SECRET"] = "It's a Secret to Everybody"
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    with page.app.test_request_context(headers={"X-Hub-Signature-256": signature}):
        assert page.by_github(b"Hello, World!")


@senders
def test_a_failure_after_the_commit_is_undone_and_the_next_delivery_runs(page, sender):
    save = page.save
    page.save = lambda kind: save(kind) and abort(502)
    assert (page.deliver(sender), saved(page)) == (502, 0)
    page.save = save
    assert ([page.deliver(sender, attempt=attempt) for attempt in (2, 3)], saved(page)) == ([204, 200], 1)


HANG_ONCE = """
import os, time
from pathlib import Path

def save(kind, save=save):
    answer = save(kind)
    if not Path("pid").exists():
        Path("pid").write_text(str(os.getpid()))
        time.sleep(60)
    return answer
"""


def test_a_killed_workers_event_is_saved_exactly_once(new_store_url, tmp_path):
    database_url = new_store_url("postgresql")
    (tmp_path / "receiver.py").write_text(receivers(database_url) + HANG_ONCE)
    page, pid = run(receivers(database_url)), tmp_path / "pid"

    def deliver():
        path, details = delivery(from_stripe, page.app.config)
        return requests.post(server.url + path, **details, timeout=60).status_code

    with Gunicorn("receiver:app", "--preload", cwd=tmp_path) as server, ThreadPoolExecutor(1) as pool:
        first = pool.submit(deliver)
        os.kill(int(wait_until(lambda: pid.exists() and pid.read_text())), signal.SIGKILL)
        assert isinstance(first.exception(), requests.ConnectionError)
        assert saved(page) == 0
        assert (wait_until(lambda: (status := deliver()) != 409 and status), deliver(), saved(page)) == (204, 200, 1)
    with page.app.app_context():
        page.db.engine.dispose()


def receiver(*endings, **options):
    """Its view ends in each of these ways in turn."""
    app = make_app(**options)
    app.post("/")(webhook(lambda: app.runs.append(1) or endings[len(app.runs) - 1]()))
    app.deliver = lambda: post(app, "/", None, {"Webhook-Id": "msg_1"}).status_code
    return app


def succeed():
    return "", 204


FAILURES = {500: lambda: 1 / 0, 502: lambda: ("Later", 502), 422: lambda: abort(422), 302: lambda: redirect("/login")}


@pytest.mark.parametrize("status", FAILURES)
def test_a_failed_delivery_lets_the_next_one_run(status):
    app = receiver(FAILURES[status], succeed)
    assert [app.deliver() for _ in range(3)] == [status, 204, 200]


@pytest.mark.parametrize("status", FAILURES)
def test_a_duplicate_gets_200_only_after_a_success(status):
    app = receiver(lambda: current_claim.keep() or FAILURES[status]())
    assert [app.deliver() for _ in range(2)] == [status, 409]


def test_a_duplicate_of_a_running_event_is_told_to_come_back():
    app = receiver(succeed)
    assert sorted(race(app, app.deliver, 2)) == [204, 409]


def test_a_killed_event_runs_again_without_a_transaction():
    app = receiver(succeed, succeed)
    with crash(app):
        app.deliver()
    assert [app.deliver() for _ in range(2)] == [204, 200]


def test_an_id_is_kept_for_35_days_whatever_the_app_asks_of_its_own_clients():
    app = receiver(succeed, succeed, ttl=60, key_pattern="[0-9]+", max_key_length=3, scope=lambda: None)
    with freeze_time() as clock:
        statuses = [clock.tick(timedelta(days=days)) and app.deliver() for days in (0, 34.9, 0.2)]
    assert statuses == [204, 200, 204]
