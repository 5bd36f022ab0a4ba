import io
import itertools
import os

import pytest
from cryptography.fernet import Fernet
from flask import Response, redirect, request, send_file, stream_with_context
from markupsafe import Markup

from flask_idem import IdempotencyError, current_claim, idempotent, is_replay, webhook
from flask_idem.stores import MemoryStore
from tests.web.helpers import fate, make_app, send, twice

BINARY = bytes(range(256)) * 400
VIEWS = {
    "binary": lambda: Response(BINARY, mimetype="image/png"),
    "empty": lambda: ("", 204),
    "text": lambda: ("naïve ✓", "200 Fine"),
    "markup": lambda: (Markup("<p>"), {"X-Title": Markup("a")}),
    "untyped": lambda: (response := Response("a")).headers.remove("Content-Type") or response,
    "list": lambda: Response(["a", b"b"]),
    "redirect": lambda: redirect("/next?a=é", 303),
    "repeats": lambda: ("", [("Link", "<b>, <c>"), ("X-Other", "1"), ("Link", "<a>")]),
    "file": lambda: send_file(io.BytesIO(BINARY), download_name="é.bin", as_attachment=True),
    "path": lambda: send_file(__file__),
    "generator": lambda: (part for part in ("é", b"", b"\xff")),
    "context": lambda: stream_with_context(f"{request.path}{current_claim.key}" for _ in range(3)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_replay_is_the_first_response(app, client, cover, name):
    cover(VIEWS[name])
    first, again = send(client), send(client)
    assert (again.status, again.data) == (first.status, first.data)
    headers = [[header for header in response.headers if header[0] != "Content-Length"] for response in (first, again)]
    assert headers[1] == [*headers[0], ("Idempotent-Replayed", "true")]
    assert again.content_length in (len(again.data), None)


def test_every_store_replays(store_url):
    app = make_app(store=store_url)
    app.add_url_rule("/", "view", idempotent(VIEWS["binary"]), methods=["POST"])
    assert twice(app.test_client()) == [200, "replayed"]
    assert send(app.test_client()).data == BINARY
    assert fate(send(app.test_client(), data="other")) == "key_reused"


def test_private_headers_are_not_replayed(client, cover):
    private = {"Set-Cookie": "a=1", "WWW-Authenticate": "Basic", "Connection": "X-Hop", "X-Hop": "1", "Upgrade": "h2"}
    private["Authorization"] = "Bearer fresh"
    cover(lambda: ("", {**private, "X-Kept": "1"}))
    assert set(private) <= set(send(client).headers.keys())
    replayed = set(send(client).headers.keys())
    assert "X-Kept" in replayed and replayed.isdisjoint(private)


def test_hooks_run_afresh_once_on_replays_and_refusals(app, client, cover):
    numbers = itertools.count()

    @app.after_request
    def stamp(response):
        response.headers.add("X-Stamp", f"{next(numbers)} {is_replay()}")
        return response

    cover()
    stamps = [send(client, key=key).headers.getlist("X-Stamp") for key in ("k", "k", None)]
    assert stamps == [["0 False"], ["1 True"], ["2 False"]]


@pytest.mark.parametrize(
    ("view", "limit"),
    [
        (lambda: "x" * 101, 100),
        (lambda: iter(["x" * 100, "x"]), 100),
        (lambda: ("x" * 101, {"X-Large": "x" * 20_000}), 101),
    ],
)
def test_a_response_over_the_limit_is_delivered_whole_and_not_run_again(client, cover, view, limit):
    cover(view, max_response_bytes=limit)
    assert send(client).text == "x" * 101
    assert fate(send(client)) == "response_unavailable"


def test_a_response_over_memcacheds_limit(new_store_url):
    app, body = make_app(store=new_store_url("memcached")), os.urandom(2**20)
    app.add_url_rule("/", "view", idempotent(lambda: body), methods=["POST"])
    assert send(app.test_client()).data == body
    assert fate(send(app.test_client())) == "response_unavailable"


def test_a_stream_goes_out_as_it_is_made_and_survives_a_hang_up(client, cover):
    steps = []

    def chunks():
        try:
            for letter in "abc":
                steps.append(letter)
                yield letter
        finally:
            steps.append("closed")

    cover(chunks)
    first = send(client, buffered=False)
    assert (next(first.response), steps) == (b"a", ["a"])
    assert fate(send(client)) == "in_progress"
    first.close()
    assert (send(client).text, steps) == ("abc", [*"abc", "closed"])


def test_an_endless_stream_ends_when_its_client_hangs_up(client, cover):
    cover(lambda: itertools.repeat(b"x" * 1000))
    send(client, buffered=False).close()
    assert fate(send(client)) == "response_unavailable"


def test_a_stream_that_breaks_off(client, cover):
    cover(lambda: (str(1 / number) for number in (1, 0)))
    with pytest.raises(ZeroDivisionError):
        send(client)
    assert fate(send(client)) == "outcome_unknown"


def test_a_webhook_whose_stream_breaks_off_is_not_acknowledged(app, client):
    divisors = iter([0, 1])
    app.post("/")(webhook(lambda: (str(1 / next(divisors)) for _ in "a")))
    with pytest.raises(ZeroDivisionError):
        send(client, headers={"Webhook-Id": "1"})
    assert send(client, headers={"Webhook-Id": "1"}).text == "1.0"


@pytest.mark.parametrize("replaces", [False, True])
def test_a_hook_that_reads_or_drops_a_stream(app, client, cover, replaces):
    app.after_request(lambda response: Response(b"new" if replaces else response.get_data(), headers=response.headers))
    cover(lambda: iter("abc"))
    assert twice(client) == [200, "replayed"]


@pytest.mark.parametrize(("status", "expected"), [(200, 200), (204, 204), (409, "duplicate"), (422, "duplicate")])
def test_a_status_for_duplicates_stores_no_body(app, client, cover, status, expected):
    cover(lambda: ("private", 201), on_duplicate=status)
    send(client)
    again = send(client)
    assert (again.status_code, fate(again)) == (status, expected)
    assert again.data == b"" or status > 300
    assert "private" not in repr(list(app.extensions["idem"].keyspace.store.scan("")))


def test_a_refusal_is_a_problem_or_a_page(app, client, cover, caplog):
    app.register_error_handler(400, lambda error: ("generic", 400))
    app.register_error_handler(Exception, lambda error: ("generic", 500))
    cover(key_pattern="<b>")
    problem = send(client).json
    assert (problem["status"], problem["title"], problem["reason"]) == (400, "Bad Request", "key_invalid")
    page = send(client, headers={"Accept": "text/html,*/*;q=0.8"})
    assert page.mimetype == "text/html" and "reload the page" in page.text
    assert "b&gt;" not in page.text and "<b>" not in page.text and "the pattern <b>" in caplog.text


def test_the_app_can_replace_refusals(app, client, cover):
    app.register_error_handler(IdempotencyError, lambda error: ({"code": error.reason}, error.code))
    cover()
    assert send(client, key=None).json == {"code": "key_missing"}


class TestEncryption:
    OLD, NEW = Fernet.generate_key(), Fernet.generate_key()

    @pytest.fixture
    def store(self):
        return MemoryStore()

    @pytest.fixture
    def post(self, store):
        def post(keys, key="k"):
            app = make_app(store=store, encryption_keys=keys)
            app.add_url_rule("/", "view", idempotent(lambda: ("card 4242", {"X-Card": "4242"})), methods=["POST"])
            return send(app.test_client(), key=key)

        return post

    def test_keys_rotate_and_a_lost_one_causes_no_second_run(self, store, post):
        post([self.OLD])
        assert b"4242" not in next(store.scan(""))[1].value
        assert post(f"{self.NEW.decode()},{self.OLD.decode()}").text == "card 4242"
        assert fate(post([self.NEW])) == fate(post(None)) == "response_unavailable"

    def test_responses_from_before_it_was_turned_on_replay(self, post):
        post(None)
        assert fate(post(self.NEW)) == "replayed"

    def test_a_record_moved_from_another_name(self, store, post):
        post(self.NEW, "a"), post(self.NEW, "b")
        (_, first), (name, second) = (each for each in store.scan("") if ":a:" not in each[0])
        assert store.replace(name, second.value[:16], first.value, 60)
        assert fate(post(self.NEW, "b")) == "response_unavailable"


def test_a_body_whose_length_is_an_empty_string_reaches_the_view(client, cover):
    cover(lambda: request.get_data())
    framing = {"CONTENT_LENGTH": "", "wsgi.input_terminated": True, "wsgi.input": io.BytesIO(b"tea")}
    assert send(client, environ_overrides=framing).text == "tea"
