"""``flask idem``."""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from unittest.mock import ANY

import click
import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from flask import Blueprint, Flask
from sqlalchemy.orm import scoped_session, sessionmaker

from example_app import create_app
from flask_idem import Idempotency, current_claim, exempt, from_json, idempotent, signals, step
from flask_idem.core.record import Record
from flask_idem.stores import SQLAlchemyStore
from flask_idem.testing import crash
from tests.integrations.apps import REPLAYED, make_app, post, refusal
from tests.support.gunicorn import ROOT
from tests.support.processes import free_port, wait_until
from tests.support.records import pack
from tests.support.servers import MemcachedServer, RedisServer
from tests.support.topologies import admin

LISTING = ["sqlite", "redis", "postgresql"]
EVERY = [*LISTING, "memcached"]
NO_SUCH_ID = f"idem:{'0' * 64}"


def shop(store=None, **options):
    """``app.ids`` has the id of each key that was claimed."""
    app = make_app(store=store, **options)
    app.ids = {}
    app.note_id = signals.key_claimed.connect(lambda _, event: app.ids.update({event.key: event.id}), app)

    @app.post("/orders")
    @app.post("/orders/<path:note>")
    @idempotent
    def create(note=None):
        app.runs.append(note)
        return "card 4242", 201

    return app


def run(app, *args, status=0, **details):
    with app.app_context():
        result = app.test_cli_runner().invoke(args=["idem", *args], catch_exceptions=False, **details)
    assert result.exit_code == status, result.output
    return result


def read(app, *args, **details):
    return json.loads(run(app, *args, "--json", **details).stdout)


def table(app, *args):
    head, *lines = (re.split(r" {2,}", line) for line in run(app, *args).stdout.splitlines())
    return [dict(zip(map(str.lower, head), line, strict=True)) for line in lines]


def store_of(app):
    app.extensions["idem"].resolve()
    return app.extensions["idem"].keyspace.store


@contextmanager
def running(app, key):
    """A request is in its view until the block ends, or calls what it is given."""
    go_on = threading.Event()

    def finish():
        go_on.set()
        return answer.result()

    with signals.key_claimed.connected_to(lambda _, event: go_on.wait(60), app), ThreadPoolExecutor(1) as pool:
        answer = pool.submit(post, app, key=key)
        try:
            wait_until(lambda: key in app.ids)
            yield finish
        finally:
            finish()


@pytest.fixture(params=EVERY)
def app(request, new_store_url):
    """With a key that is done, and one whose outcome is unknown."""
    app = shop(new_store_url(request.param))
    post(app, key="done")
    with crash(app):
        post(app, key="unknown")
    return app


def logged(view):
    return wraps(view)(lambda: view())


def test_routes_shows_what_is_covered_and_why():
    app, blueprint = make_app(wait=2), idempotent(ttl=60)(Blueprint("shop", __name__))
    app.config["IDEM_STORE_STATUSES"] = "200-299,402"
    for name, view in {
        "a": logged(lambda: ""),
        "b": logged(idempotent(key=from_json("ref"), key_pattern="k.", scope=os.getlogin)(lambda: "")),
        "c": exempt(lambda: ""),
    }.items():
        blueprint.add_url_rule(f"/{name}", name, view, methods=["GET", "POST"])
    blueprint.add_url_rule("/d", "d", lambda: "", methods=["DELETE"])
    app.register_blueprint(blueprint)

    rows = table(app, "routes")
    assert [(row["method"], row["rule"], row["status"], row["gate"]) for row in rows] == [
        ("POST", "/a", "covered", "at the view"),
        ("POST", "/b", "covered", "at the view"),
        ("POST", "/c", "exempt", "-"),
        ("DELETE", "/d", "uncovered", "-"),
    ]
    assert rows[0]["options"] == "ttl=60 (blueprint shop), wait=2 (constructor), store_statuses=200-299,402 (config)"
    options = read(app, "routes")[1]["options"]
    assert [options[name]["value"] for name in ("key", "key_pattern", "scope")] == [
        "from_json('ref')",
        "k.",
        "getlogin()",
    ]
    assert options["lease"] == {"value": 30, "from": "default"}
    assert run(app, "routes", "--strict", status=1).stderr == "Error: Neither covered nor exempt: DELETE /d\n"


def test_strict_routes_passes_without_the_store():
    app = shop(f"redis://127.0.0.1:{free_port()}")
    assert [row["covered"] for row in read(app, "routes", "--strict")] == [True, True]


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_a_route_that_is_not_enforced_is_not_covered(mode):
    app = shop(mode=mode)
    assert {(row["status"], row["covered"]) for row in read(app, "routes")} == {(mode, False)}
    assert "Neither covered nor exempt: POST /orders" in run(app, "routes", "--strict", status=1).stderr


def test_routes_shows_previous_without_the_old_stores_password():
    app = shop(previous={"store": f"redis://:hunter2@127.0.0.1:{free_port()}", "namespace": "v1", "scope": os.getlogin})
    shown = {"store": "another", "namespace": "v1", "scope": "getlogin()"}
    assert read(app, "routes")[0]["options"]["previous"] == {"value": shown, "from": "constructor"}
    assert f"previous={shown} (constructor)" in run(app, "routes").stdout
    [problem] = [each for each in read(app, "check", status=1)["problems"] if each.startswith("The previous store: ")]
    assert ("can't be reached" in problem, "hunter2" in problem) == (True, False)


def test_a_bad_declaration_is_one_line():
    app = make_app()
    app.get("/orders")(idempotent(lambda: ""))
    assert "routes none of the declared methods" in run(app, "routes", status=1).stderr


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_check_passes_on_a_sound_store(new_store_url, kind):
    app = shop(new_store_url(kind))
    assert "no problem found" in run(app, "check").stdout
    assert read(app, "check").items() >= {"reachable": True, "problems": []}.items()


@pytest.mark.parametrize(
    ("server", "arguments", "advice"),
    [
        (RedisServer, "--appendonly yes", []),
        (RedisServer, "--maxmemory 64mb --maxmemory-policy volatile-lru", ["noeviction", "appendonly yes"]),
        (MemcachedServer, "-M -I 2m", ["restart"]),
        (MemcachedServer, "-C", ["restart", "with -M", "without -C", "with -I 2m", "can't claim a key"]),
    ],
)
def test_check_reports_what_would_break_a_promise(start_server, server, arguments, advice):
    app = shop(start_server(server(*arguments.split())).url)
    problems = read(app, "check", status=bool(advice))["problems"]
    assert [words in problem for words, problem in zip(advice, problems, strict=True)] == [True] * len(advice)
    assert all(problem in run(app, "check", status=1).stdout for problem in problems)


@pytest.mark.parametrize("debug", [False, True])
def test_check_reports_an_unset_store(tmp_path, debug):
    app = Flask(__name__, instance_path=str(tmp_path))
    app.debug = debug
    Idempotency(app)
    [problem] = read(app, "check", status=1)["problems"]
    assert "IDEM_STORE=sqlite:///idem.sqlite3" in problem
    assert "IDEM_STORE is not set" in run(app, "check", status=1).stdout


@pytest.mark.parametrize("kind", LISTING)
def test_check_leaves_no_probe_key_behind(new_store_url, kind):
    app = shop(new_store_url(kind))
    assert not any("a key" in problem for problem in read(app, "check", status=kind == "redis")["problems"])
    assert list(store_of(app).scan("")) == []


@pytest.mark.parametrize(("call", "verb"), [("insert", "claim"), ("replace", "renew"), ("delete", "delete")])
def test_check_sees_a_store_that_does_not_do_as_it_is_asked(new_store_url, monkeypatch, call, verb):
    app = shop(new_store_url("sqlite"))
    monkeypatch.setattr(store_of(app), call, lambda *args: False)
    assert read(app, "check", status=1)["problems"] == [f"The store did not {verb} a probe key as it was asked to."]


@pytest.mark.parametrize(
    ("denied", "kind", "words"), [("eval", "problems", "run EVAL"), ("info", "notes", "refuses INFO")]
)
def test_check_fails_without_eval_and_only_notes_a_lack_of_info(start_server, denied, kind, words):
    server = start_server(RedisServer("--appendonly", "yes"))
    admin(server).execute_command("ACL", "SETUSER", "shop", "on", ">hunter2", "~*", "+@all", f"-{denied}")
    app, fails = shop(server.url.replace("//", "//shop:hunter2@")), kind == "problems"
    assert words in read(app, "check", status=fails)[kind][0]
    printed = run(app, "check", status=fails).stdout
    assert (words in printed, "no problem found" in printed, "hunter2" in printed) == (True, not fails, False)


@pytest.mark.parametrize(("level", "fails"), [("READ COMMITTED", False), ("AUTOCOMMIT", True)])
def test_check_fails_where_a_transaction_could_not_begin(new_store_url, level, fails):
    engine = sa.create_engine(new_store_url("postgresql"), isolation_level=level, poolclass=sa.NullPool)
    app = shop(SQLAlchemyStore(scoped_session(sessionmaker(engine))), transaction=True)
    assert ["autocommit" in problem for problem in read(app, "check", status=fails)["problems"]] == [True] * fails


def test_check_notes_a_previous_store_that_has_no_keys(tmp_path):
    old, new, mistyped = (f"sqlite:///{tmp_path / name}" for name in ("old", "new", "odl"))
    post(shop(old))
    notes = [read(shop(new, previous={"store": url}), "check")["notes"] for url in (old, mistyped)]
    assert notes == [[], ["The previous store: It has no keys. If it should have, its URL is wrong."]]


def test_check_fails_on_a_replica(start_server):
    app = shop(start_server(RedisServer("--appendonly", "yes", "--replicaof", "127.0.0.1", str(free_port()))).url)
    assert "replica" in read(app, "check", status=1)["problems"][0]


@pytest.mark.parametrize("start", ["redis://:hunter2@", "memcached://", "postgresql+psycopg://shop:hunter2@"])
def test_a_store_that_is_down_is_one_line_without_its_password(start):
    app = shop(f"{start}127.0.0.1:{free_port()}")
    assert read(app, "check", status=1)["reachable"] is False
    for command in (
        ["check"],
        ["list"],
        ["list", "--json"],
        ["show", NO_SUCH_ID],
        ["release", NO_SUCH_ID],
        ["settle", NO_SUCH_ID],
    ):
        (line,) = run(app, *command, status=1).output.splitlines()
        assert ("store" in line, "hunter2" in line) == (True, False)


@pytest.mark.parametrize("app", LISTING, indirect=True)
def test_list_finds_keys_by_state_and_by_name(app):
    with running(app, "running"):
        for rows in (read(app, "list"), table(app, "list")):
            assert {row["state"]: row["id"] for row in rows} == app.ids
            assert {(row["method"], row["path"]) for row in rows} == {("POST", "/orders")}
        for name in app.ids:
            for option in ("--state", "--key"):
                assert [row["key"] for row in read(app, "list", option, name)] == [name]
    assert read(app, "list", "--key", "don") == table(app, "list", "--key", "done", "--state", "unknown") == []


def test_list_takes_a_key_with_or_without_its_quotes():
    app = shop()
    post(app, key=r'"a \"b\""')
    assert [len(read(app, "list", "--key", key)) for key in (r'"a \"b\""', 'a "b"', "\udcff", "")] == [1, 1, 0, 0]


@pytest.mark.parametrize("kind", LISTING)
def test_list_keeps_to_its_own_prefix(new_store_url, kind):
    url = new_store_url(kind)
    apps = {prefix: shop(url, prefix=prefix) for prefix in ("a_b", "a_b:c", "a-b", "A_B")}
    for prefix, app in apps.items():
        post(app, key=prefix)
    assert [[row["key"] for row in read(app, "list")] for app in apps.values()] == [[prefix] for prefix in apps]


def test_a_long_list_is_whole():
    app, record = shop(), Record("k", "POST", "/", b"", (), 0, "done")
    for number in range(2001):
        store_of(app).insert(f"idem:{number:064x}", pack(bytes(16), record), 60)
    assert len(read(app, "list")) == len(table(app, "list")) == 2001


@pytest.mark.parametrize("app", ["memcached"], indirect=True)
def test_memcached_cannot_list_but_the_log_has_the_id(app, caplog):
    assert "flask idem show ID" in run(app, "list", status=1).stderr
    post(app, key="unknown")
    (record_id,) = re.findall(r"\(id (\S+)\) was refused: outcome_unknown", caplog.text)
    assert read(app, "show", record_id)["key"] == "unknown"


def test_show_describes_a_key_but_not_its_response(app):
    row = read(app, "show", app.ids["done"])
    assert row.items() >= {"key": "done", "state": "done", "status": 201, "attempt": 1, "encrypted": True}.items()
    text = run(app, "show", app.ids["done"].removeprefix("idem:").upper()).stdout
    assert [line.split()[0] for line in text.splitlines()] == ["Request", *list(row)[:-1]]
    assert "card 4242" not in text + json.dumps(row)


def test_show_says_that_a_response_is_encrypted():
    app = shop(encryption_keys=[Fernet.generate_key()])
    post(app)
    assert read(app, "show", app.ids["k1"])["encrypted"] is True


def test_show_says_what_to_look_up_and_what_failed():
    app, sent = make_app(), []

    @step
    def charge():
        sent.extend(map(current_claim.derive_key, ["charge", "fee"]))
        current_claim.note(customer="\x1b[2J")
        raise TimeoutError("card 4242")

    app.post("/orders")(idempotent(lambda: charge()))
    post(app)
    [key] = read(app, "list", "--state", "unknown")
    row = read(app, "show", key["id"], "--derive", "fee")
    assert (row["failure"], row["notes"]) == ("TimeoutError", {"customer": "\x1b[2J"})
    assert row["steps"] == [
        {"name": "charge", "state": "cut_off", "derived_key": ANY, "result": None, "workflow": None}
    ]
    assert row["derived_keys"] == {"fee": sent[1]}
    text = run(app, "show", key["id"], "--derive", "charge").stdout
    assert (sent[0] in text, "TimeoutError: card 4242" in text, "\x1b" in text) == (True, True, False)


def test_settle_gives_the_retry_its_answer(app, tmp_path):
    (body := tmp_path / "body.json").write_text('{"paid": 1.10}')
    options = ["--status", "201", "--body", str(body), "--header", "Location: /orders/1"]
    assert read(app, "settle", app.ids["unknown"], *options) == {"settled": app.ids["unknown"]}
    retry = post(app, key="unknown")
    assert (retry.status_code, retry.text, retry.location) == (201, '{"paid": 1.10}', "/orders/1")
    assert (retry.content_type, retry.headers[REPLAYED], len(app.runs)) == ("application/json", "true", 2)
    assert "is done" in run(app, "settle", app.ids["unknown"], status=1).stderr
    assert "No live key" in run(app, "settle", NO_SUCH_ID, status=1).stderr
    with running(app, "slow"):
        assert "still running" in run(app, "settle", app.ids["slow"], status=1).stderr


@pytest.mark.parametrize("app", ["sqlite"], indirect=True)
def test_settle_refuses_bad_input_and_changes_nothing(app):
    for options, status, words in [
        (["--body", "-"], 1, "not JSON"),
        (["--body", "missing.json"], 2, "missing.json"),
        (["--status", "99"], 2, "--status"),
        (["--header", "Location"], 2, "Name: value"),
        (["--header", "A: b\r\nSet-Cookie: c"], 2, "Name: value"),
        (["--header", f"A: {'b' * 20_000}"], 1, "Error: The response's headers are too large"),
    ]:
        assert words in run(app, "settle", app.ids["unknown"], *options, input=b"<p>\xff", status=status).stderr
    run(app, "settle", app.ids["unknown"], "--body", "-", "--header", "content-type:text/html", input=b"<p>\xff")
    assert (post(app, key="unknown").data, post(app, key="unknown").content_type) == (b"<p>\xff", "text/html")


def test_settle_takes_a_functions_result_as_json():
    app = Flask(__name__)

    @Idempotency(app, store="memory://").once("ship", key=lambda order: order)
    def ship(order) -> list[int]: ...

    with crash(app):
        ship(7)
    [key] = table(app, "list", "--key", "7")
    assert (key["method"], key["path"]) == ("CALL", "ship")
    assert "Error: The result of the function 'ship'" in run(app, "settle", key["id"], status=1).stderr
    run(app, "settle", key["id"], "--body", "-", input="[1]")
    assert ship(7) == [1]


def test_release_asks_and_then_lets_the_retry_run(app):
    record_id = app.ids["unknown"]
    assert "unknown" in run(app, "release", record_id, input="n\n", status=1).stderr
    assert refusal(post(app, key="unknown")) == (409, "outcome_unknown")
    assert read(app, "release", record_id, input="y\n") == {"released": record_id}
    assert (post(app, key="unknown").status_code, len(app.runs)) == (201, 3)
    assert post(app, key="done").headers[REPLAYED] == "true"


def test_release_refuses_a_running_claim_unless_forced(app):
    with running(app, "slow"):
        assert "--force" in run(app, "release", app.ids["slow"], "--yes", status=1).stderr
        assert read(app, "show", app.ids["slow"])["state"] == "running"
        assert "Released" in run(app, "release", app.ids["slow"], "--yes", "--force").stdout
        assert "No live key" in run(app, "show", app.ids["slow"], status=1).stderr


def test_release_spares_a_key_that_finished_while_it_asked(app, monkeypatch):
    with running(app, "slow") as finish:
        monkeypatch.setattr(click, "confirm", lambda *args, **details: finish())
        assert "changed meanwhile" in run(app, "release", app.ids["slow"], "--force", status=1).stderr
    assert post(app, key="slow").headers[REPLAYED] == "true"


def test_a_damaged_record_can_be_shown_and_released(app):
    store_of(app).insert(NO_SUCH_ID, bytes(16) + b"damaged", 60)
    assert read(app, "show", NO_SUCH_ID)["state"] == "unreadable"
    assert read(app, "release", NO_SUCH_ID, "--yes") == {"released": NO_SUCH_ID}


@pytest.mark.parametrize("command", ["show", "settle", "release"])
@pytest.mark.parametrize("text", ["", "k1", "idem:", f"other:{'0' * 64}", "z" * 64, f"{'0' * 31}\r\n{'0' * 31}"])
def test_a_bad_id_says_how_to_find_one(command, text):
    assert "flask idem list --key KEY" in run(shop(), command, text, status=1).stderr


@pytest.mark.parametrize("kind", EVERY)
def test_purge_removes_only_what_has_expired(new_store_url, kind):
    app = shop(new_store_url(kind))
    store, live = store_of(app), f"idem:{'1' * 64}"
    store.insert(live, bytes(16), 60)
    store.insert(NO_SUCH_ID, bytes(16), 0.001)
    wait_until(lambda: store.read(NO_SUCH_ID) is None)
    assert read(app, "purge") == {"purged": 0 if kind in ("redis", "memcached") else 1}
    assert run(app, "purge").stdout == "Removed 0 expired records.\n"
    assert store.read(live) is not None


def test_a_callers_text_stays_text():
    app = shop()
    post(app, "/orders/%1B[2J%0D%E2%80%AE", "{0}%s")
    forged = Record("\x1b[2J\n\u202e", "\x9b", "/\r", b"", (), 0)
    store_of(app).insert(NO_SUCH_ID, pack(bytes(16), forged), 60)
    assert {row["key"] for row in table(app, "list")} == {"{0}%s", r"'\x1b[2J\n\u202e'"}
    for record_id in (app.ids["{0}%s"], NO_SUCH_ID):
        for command in (["list"], ["list", "--json"], ["show", record_id], ["show", record_id, "--json"]):
            assert run(app, *command, color=True).output.replace("\n", "").isprintable()


def test_the_real_command_reads_the_running_apps_store(tmp_path, monkeypatch):
    monkeypatch.delenv("SHOP_STORE", raising=False)
    headers = {"Authorization": "Bearer alice-token"}
    post(create_app(tmp_path), headers=headers, json={"item": "tea"})
    command = [sys.executable, "-m", "flask", "--app", "example_app", "idem", "list", "--json"]
    printed = subprocess.check_output(command, cwd=ROOT, env={**os.environ, "SHOP_HOME": str(tmp_path)}, timeout=60)
    assert [(row["key"], row["state"]) for row in json.loads(printed) if row["method"] == "POST"] == [("k1", "done")]
