"""What a reader of the store learns, and what happens to a record when the app's secrets change."""

import json
from contextlib import suppress
from hashlib import sha256

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from flask import Flask, make_response, request
from pydantic import SecretStr

from flask_idem import (
    ConfigurationError,
    Idempotency,
    IdempotencyError,
    KeyStateError,
    WorkflowPending,
    current_claim,
    from_header,
    idempotent,
    step,
    webhook,
)
from flask_idem.stores import MemoryStore
from flask_idem.testing import crash
from tests.conftest import SHARED_STORES
from tests.support.processes import wait_until
from tests.web.helpers import UUID_KEY, fate, send

from .test_format_1 import CASES, call
from .test_format_3 import golden_store

PASSWORD, TOKEN, COOKIE, NOTE, RESULT, ERROR = (
    f"planted-{what}" for what in ["password", "token", "cookie", "note", "result", "error"]
)
FERNET_KEY = Fernet.generate_key()


class Bank:
    def __init__(self, store, secret_key="one", **config):
        app = self.app = Flask("bank")
        app.config.update(SECRET_KEY=secret_key, **config)
        idem = self.idem = Idempotency(app, store=store)
        self.store = app.extensions["idem"].keyspace.store
        self.runs = []
        self.is_down = False
        look_up = step(lambda size: RESULT * size, name="look_up")

        @step(repeatable=True)
        def check():
            raise LookupError(ERROR)

        @step(repeatable=True)
        def send_money():
            self.runs.append("send")
            if self.is_down:
                raise ConnectionError(ERROR)

        @idem.workflow("transfer", key=lambda password: "the-transfer")
        def transfer(password: str) -> str:
            current_claim.note(what=NOTE)
            look_up(500)  # Large enough for a page.
            look_up(1)
            with suppress(LookupError):
                check()
            send_money()
            return TOKEN

        @app.post("/login")
        @idempotent
        def login():
            self.runs.append("login")
            current_claim.note(what=NOTE)
            response = make_response({"token": TOKEN, "language": request.headers.get("Accept-Language")})
            response.headers["X-Token"] = TOKEN
            response.set_cookie("pass", COOKIE)
            return response

        app.post("/hook", endpoint="hook")(
            webhook(key=from_header("Idempotency-Key"))(lambda: self.runs.append("hook") or "")
        )
        self.transfer = transfer

    def login(self, password=PASSWORD, **headers):
        return send(self.app.test_client(), "/login", UUID_KEY, json={"password": password}, headers=headers)

    def hook(self):
        return send(self.app.test_client(), "/hook", UUID_KEY)

    def leave_a_transfer_open(self):
        self.is_down = True
        with pytest.raises(WorkflowPending) as pending:
            self.transfer(PASSWORD)
        self.is_down = False
        return pending.value.id

    def cli(self, *words):
        return self.app.test_cli_runner().invoke(args=["idem", *words])

    def values(self):
        return {name: entry.value for name, entry in self.store.scan("") if ":" not in name[5:] or ":a:" in name}


def written_bytes(url, store, monkeypatch):
    """A function that gives all that was ever sent to the store, and all that its table now holds."""
    written = []
    for name in "insert", "insert_pair", "replace", "replace_soon":
        method = getattr(store, name)
        monkeypatch.setattr(store, name, lambda *args, method=method: written.append(repr(args)) or method(*args))

    def everything():
        if "+" in url.partition(":")[0]:
            engine = sa.create_engine(url)
            with engine.connect() as connection:
                rows = connection.execute(sa.select(sa.Table("idem_keys", sa.MetaData(), autoload_with=connection)))
                written.extend(repr(tuple(row)) for row in rows)
            engine.dispose()
        return "\n".join(written)

    return everything


@pytest.mark.parametrize("secret_key", ["one", None], ids=["sealed", "the control, with no secret"])
@pytest.mark.parametrize("kind", SHARED_STORES)
def test_no_planted_secret_reaches_the_store(new_store_url, monkeypatch, kind, secret_key):
    bank = Bank(url := new_store_url(kind), secret_key)
    everything = written_bytes(url, bank.store, monkeypatch)
    assert bank.login(Authorization=PASSWORD).json["token"] == TOKEN
    wait_until(lambda: fate(bank.login(Authorization=PASSWORD)) == "replayed")
    id = bank.leave_a_transfer_open()
    while_open = everything()
    assert [key.result for key in bank.idem.resume(id)] == [TOKEN]
    stored = while_open + everything()
    bank.store.close()

    planted = {PASSWORD, TOKEN, NOTE, RESULT, ERROR, UUID_KEY[8:]}
    assert {secret for secret in {*planted, COOKIE} if secret in stored} == (set() if secret_key else planted)
    assert UUID_KEY[:8] in stored and "/login" in stored


@pytest.mark.parametrize("secret_key", ["one", None])
def test_a_reader_finds_no_fingerprint_to_test_guesses_against(secret_key):
    bank = Bank(store := MemoryStore(), secret_key)
    bank.login()
    keyspace = bank.app.extensions["idem"].keyspace
    [key] = bank.idem.keys()
    value = store.read(key.id).value
    assert (keyspace.unpack(key.id, value).fingerprint in value) == (secret_key is None)


def test_a_record_opens_only_under_its_own_name_and_only_unchanged():
    bank = Bank(store := MemoryStore())
    bank.login()
    keyspace = bank.app.extensions["idem"].keyspace
    [key] = bank.idem.keys()
    value = store.read(key.id).value
    assert keyspace.unpack(key.id, value).response
    assert keyspace.unpack("idem:" + sha256().hexdigest(), value).response is None
    for place in range(16, len(value)):
        changed = value[:place] + bytes([value[place] ^ 1]) + value[place + 1 :]
        assert getattr(keyspace.unpack(key.id, changed), "response", None) is None
        assert getattr(keyspace.unpack(key.id, value[:place]), "response", None) is None


@pytest.mark.parametrize(
    "stages",
    [
        [{"secret_key": None}, {}],
        [{}, {"IDEM_SECRET": "own"}],
        [{"IDEM_SECRET": "own"}, {"IDEM_SECRET": "own", "IDEM_ENCRYPTION_KEYS": [FERNET_KEY]}],
        [{}, {"secret_key": "two", "SECRET_KEY_FALLBACKS": ["one"]}],
        [{"secret_key": "two", "SECRET_KEY_FALLBACKS": ["one"]}, {"SECRET_KEY_FALLBACKS": ["two"]}],
    ],
    ids=["a first secret", "IDEM_SECRET", "encryption keys", "a rotation", "a worker that has not rotated yet"],
)
def test_adding_or_rotating_a_secret_orphans_nothing(stages):
    store = MemoryStore()
    before, after = (Bank(store, **stage) for stage in stages)
    headers = {"Authorization": "Bearer ann", "Accept-Language": "de"}
    before.login(**headers)
    before.leave_a_transfer_open()
    assert fate(after.login(**headers)) == "replayed"
    assert fate(after.login(**headers | {"Accept-Language": "fr"})) == "response_unavailable"
    assert [key.result for key in after.idem.resume(now=True)] == [TOKEN]


@pytest.mark.parametrize("case", CASES)
def test_an_older_proof_matches_after_a_setting_is_added(case):
    options = {**CASES[case].get("options", {}), "secret": "added later"}
    assert fate(call(golden_store(case), **CASES[case] | {"options": options})) == CASES[case].get(
        "expected", "replayed"
    )


def test_a_record_that_no_key_opens_is_refused_and_never_changed(caplog):
    first = Bank(store := MemoryStore())
    first.login()
    id = first.leave_a_transfer_open()
    before = first.values()

    bank = Bank(store, "two")
    answers = [bank.login(), bank.login("another password"), bank.login(Authorization="Bearer other")]
    assert [fate(answer) for answer in answers] == ["response_unavailable"] * 3
    assert "sealed with a secret that the server does not have" in caplog.text
    with pytest.raises(WorkflowPending) as pending:
        bank.transfer(PASSWORD)
    assert (pending.value.id, pending.value.is_stuck) == (id, True)
    assert bank.idem.resume(now=True) == bank.idem.resume(id) == []
    assert {(key.path, key.is_stuck) for key in bank.idem.keys("unreadable")} == {("/login", False), ("transfer", True)}
    for key in bank.idem.keys(None):
        for action in bank.idem.release, lambda key: bank.idem.settle(key, "done"):
            with pytest.raises(KeyStateError, match="earlier secret"):
                action(key)
    for words in ["resume"], ["resume", "--dry-run"], ["check"], ["release", id, "--yes"]:
        result = bank.cli(*words)
        assert (result.exit_code, "earlier secret" in result.output) == (1, True), words
    assert (bank.values().items() >= before.items(), bank.runs) == (True, [])

    restored = Bank(store, "two", SECRET_KEY_FALLBACKS=["one"])
    assert [key.result for key in restored.idem.resume(now=True)] == [TOKEN]
    assert restored.cli("resume").exit_code == 0


def test_a_leased_record_that_no_key_opens_is_in_progress():
    first, other = Bank(store := MemoryStore()), Bank(store, "two")
    fates = []
    first.app.after_request(lambda response: fates.append(fate(other.login())) or response)
    first.login()
    assert fates == ["in_progress"]


def test_a_webhooks_duplicate_needs_no_key():
    first = Bank(store := MemoryStore())
    first.hook()
    bank = Bank(store, "two")
    assert (fate(bank.hook()), bank.runs) == (200, [])
    assert [key.key for key in bank.idem.keys(None)] == [UUID_KEY]


def test_a_webhook_that_was_killed_is_not_run_from_a_record_that_no_key_opens():
    first = Bank(store := MemoryStore())
    with crash(first.app):
        first.hook()
    bank = Bank(store, "two")
    assert (fate(bank.hook()), bank.runs) == ("response_unavailable", [])


def test_a_page_that_no_key_opens_holds_its_workflow_until_the_secret_is_back():
    Bank(store := MemoryStore()).leave_a_transfer_open()
    Bank(store, "two", SECRET_KEY_FALLBACKS=["one"]).leave_a_transfer_open()
    too_soon = Bank(store, "two")
    assert too_soon.idem.resume(now=True) == []
    assert [(key.state, key.cause) for key in too_soon.idem.keys(stuck=True)] == [("unreadable", "locked")]
    assert too_soon.runs == []
    assert [key.state for key in Bank(store, "two", SECRET_KEY_FALLBACKS=["one"]).idem.resume(now=True)] == ["done"]


def test_force_removes_a_record_whose_secret_is_lost():
    Bank(store := MemoryStore()).login()
    bank = Bank(store, "two")
    [key] = json.loads(bank.cli("list", "--json", "--key", UUID_KEY).output)
    assert bank.cli("release", key["id"], "--yes", "--force").exit_code == 0
    assert fate(bank.login()) == 200


def test_list_finds_a_key_that_is_sealed():
    bank = Bank(MemoryStore())
    bank.login()
    found = [json.loads(bank.cli("list", "--json", "--key", key).output) for key in (UUID_KEY, UUID_KEY[:-1] + "0")]
    assert [[row["key"] for row in rows] for rows in found] == [[UUID_KEY], []]


def test_check_says_that_nothing_is_sealed_without_a_secret():
    assert "stored in clear" in Bank(MemoryStore(), None).cli("check").output
    assert "stored in clear" not in Bank(MemoryStore()).cli("check").output


def test_check_notices_a_process_that_stores_in_clear():
    bank = Bank(store := MemoryStore())
    bank.login()
    assert "still stores" not in bank.cli("check").output
    Bank(store, None).hook()
    assert "still stores" in bank.cli("check").output


def test_a_secret_whose_text_is_a_mask_is_refused():
    with pytest.raises(ConfigurationError, match="not a SecretStr"):
        Bank(MemoryStore(), SecretStr("one"))


def test_an_unfinished_call_that_no_key_opens_does_not_pass_for_done():
    first, other = Bank(store := MemoryStore()), Bank(store, "two")
    ship, ship_again = (bank.idem.once("ship", on_crash="rerun")(lambda order: order) for bank in (first, other))
    with crash(first.app):
        ship(7)
    with pytest.raises(IdempotencyError) as refusal:
        ship_again(7)
    assert refusal.value.reason == "outcome_unknown"
