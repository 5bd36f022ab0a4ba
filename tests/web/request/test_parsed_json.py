"""The fingerprint shares its parse with the view, which must not be able to tell."""

from decimal import Decimal

import pytest
from flask import request
from flask.json.provider import DefaultJSONProvider
from hypothesis import given, settings
from hypothesis import strategies as st

from flask_idem import idempotent
from tests.web.helpers import make_app, send

JSON = "application/json"
numbers = st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)
texts = st.from_regex(r'"([a-cé€😀]|\\[nt"/]|\\u[0d][08c][0-9a-f]{2}){0,4}"', fullmatch=True)
documents = st.recursive(
    numbers | texts | st.sampled_from(["null", "true", "NaN"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{','.join(items)}]")
        | st.lists(st.tuples(texts, inner).map(":".join), max_size=3).map(lambda members: f"{{{','.join(members)}}}")
    ),
    max_leaves=6,
)


def with_and_without(data, read=lambda: request.get_json(), provider=DefaultJSONProvider):
    """The status and what the view read, when it is covered and when it is not."""
    app = make_app()
    app.json = provider(app)
    seen = {}

    def view():
        seen[request.path] = repr(read())
        return "", 201

    app.add_url_rule("/plain", "plain", lambda: view(), methods=["POST"])
    app.add_url_rule("/", "covered", idempotent(view), methods=["POST"])
    covered = send(app.test_client(), data=data, content_type=JSON)
    plain = app.test_client().post("/plain", data=data, content_type=JSON)
    return (covered.status_code, seen.get("/")), (plain.status_code, seen.get("/plain"))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(documents)
def test_the_view_gets_what_flask_would_give_it(document):
    covered, plain = with_and_without(document.encode())
    assert covered == plain


@pytest.mark.parametrize(
    "data",
    [
        b"[-0, -0.0, 18446744073709551616, -9223372036854775809, -9999999999999999999]",
        b"[1e999, 1e-999, 0.1]",
        b"0." + b"0" * 200_000 + b"1e200000",
        b"9" * 4300,
        b"9" * 4301,
        b"[0.5, " + b"9" * 4301 + b"]",
        b'\xef\xbb\xbf{"a": 1}',
        b'\xef\xbb\xbf{"a": 1.5}',
        b'{"a": 1, "b": 2, "a": 3}',
        b'"\\ud800"',
        b'"\xed\xa0\x80"',
        b'"\xff"',
        '{"a": 1}'.encode("utf-16"),
        b"[1,]",
        b"null",
        b"",
    ],
    ids=lambda data: repr(data[:20]),
)
def test_so_it_does_at_the_edges_of_json(data):
    covered, plain = with_and_without(data)
    assert covered == plain


def test_an_apps_own_parser_is_used():
    class Exact(DefaultJSONProvider):
        def loads(self, text, **options):
            return super().loads(text, parse_float=Decimal, parse_int=Decimal)

    covered, plain = with_and_without(b"[1, 2]", provider=Exact)
    assert covered == plain == (201, "[Decimal('1'), Decimal('2')]")


def test_each_uncached_read_is_a_new_value():
    def read_after_a_change():
        request.get_json(cache=False).append("changed")
        return request.json_module.loads(b"[1]")

    covered, plain = with_and_without(b"[1]", read_after_a_change)
    assert covered == plain == (201, "[1]")


def test_other_text_is_parsed_afresh():
    covered, plain = with_and_without(b"[1]", lambda: request.json_module.loads(b"[2]"))
    assert covered == plain == (201, "[2]")


def test_no_second_copy_is_kept_of_what_a_hook_has_parsed():
    app = make_app()

    @app.before_request
    def validate():
        request.get_json()

    @app.post("/")
    @idempotent
    def view():
        return {"is_shared": request.json_module is not app.json}

    assert send(app.test_client(), data=b"[1]", content_type=JSON).json == {"is_shared": False}
