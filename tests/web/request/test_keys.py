import io
import re
from random import Random
from urllib.parse import parse_qsl, quote_plus
from uuid import UUID

import pytest
from flask import render_template_string, request

from flask_idem import current_claim, from_form, from_header, from_json, from_route
from flask_idem.web.request.formdata import sorted_fields
from tests.web.helpers import UUID_KEY, fate, send, twice


def echo(**view_args):
    return {"key": current_claim.key}


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ("abc", "abc"),
        ('"abc"', "abc"),
        (' "abc" ', "abc"),
        ('"abc";v=1', "abc"),
        ('"a, b \\"c\\" \\\\"', 'a, b "c" \\'),
        ("abc, abc", "abc"),
        ('"abc","abc"', "abc"),
        ("a/b+c=;d", "a/b+c=;d"),
        ("x" * 255, "x" * 255),
    ],
)
def test_good_header_keys(client, cover, value, key):
    cover(echo)
    assert send(client, key=value).json == {"key": key}


@pytest.mark.parametrize(
    "value", ["", " ", '""', '"  "', "a b", "a,b", "a,", '"a', 'a"b', "'a'", '"a\\x"', '"a" b', "é", "a\x7f", "x" * 256]
)
def test_bad_header_keys(client, cover, runs, value):
    cover()
    response = send(client, key=value)
    assert (response.status_code, fate(response), runs.count) == (400, "key_invalid", 0)


def test_both_header_names_and_both_spellings_are_one_key(client, cover):
    cover()
    send(client, key="abc")
    assert fate(send(client, key=None, headers={"X-Idempotency-Key": '"abc"'})) == "replayed"
    assert fate(send(client, key="abc", headers={"X-Idempotency-Key": "abc"})) == "replayed"
    assert fate(send(client, key="abc", headers={"X-Idempotency-Key": "abd"})) == "key_invalid"
    assert fate(send(client, key="ABC")) == 201


def test_a_missing_key_says_where_it_goes(client, cover):
    cover(key=from_header("Webhook-Id"))
    assert "the Webhook-Id header" in send(client).json["detail"]
    assert twice(client, key=None, headers={"webhook-id": "1"}) == [201, "replayed"]


@pytest.mark.parametrize("required", [False, lambda: "strict" in request.args])
def test_an_optional_key(client, cover, required):
    cover(required=required)
    assert twice(client, key=None) == [201, 201]
    assert twice(client) == [201, "replayed"]
    assert fate(send(client, key="a b")) == "key_invalid"
    assert fate(send(client, "/?strict", None)) == ("key_missing" if required else 201)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"orders": [{"ref": "é 1"}]}', 200),
        ('{"orders": [{"ref": 12}]}', 200),
        ('{"orders": [{"ref": null}]}', "key_missing"),
        ('{"orders": []}', "key_missing"),
        ("[]", "key_missing"),
        ("", "key_missing"),
        ('{"orders": [{"ref": true}]}', "key_invalid"),
        ('{"orders": [{"ref": 1.5}]}', "key_invalid"),
        ('{"orders": [{"ref": "a\\u001b[2J"}]}', "key_invalid"),
        ('{"orders": [{"ref": "\\ud800"}]}', "key_invalid"),
        ("{", "key_invalid"),
        pytest.param("[" * 100_000, "key_invalid", id="deep"),
    ],
)
def test_a_key_in_json(client, cover, body, expected):
    cover(lambda: request.get_json(), key=from_json("orders.0.ref"))
    fates = twice(client, key=None, data=body, content_type="application/json")
    assert fates == ([200, "replayed"] if expected == 200 else [expected] * 2)


def test_a_key_in_the_route(client, cover):
    cover(echo, "/<uuid:ref>", key=from_route("ref"))
    assert send(client, f"/{UUID_KEY}", None).json == {"key": UUID_KEY}
    assert fate(send(client, f"/{UUID_KEY}", None)) == "replayed"


def test_a_key_from_a_function(client, cover):
    cover(lambda: request.get_data(), key=lambda: request.get_json().get("id"))
    assert send(client, key=None, data='{"id": 1}', content_type="application/json").data == b'{"id": 1}'
    assert fate(send(client, key=None, json={"id": "1"})) == "key_reused"
    assert fate(send(client, key=None, json={})) == "key_missing"


def test_a_key_in_a_form_leaves_the_body_to_the_view(client, cover):
    cover(lambda: request.get_data(), key=from_form())
    cover(lambda: request.files["scan"].read(), "/upload", key=from_form("ref"))
    assert send(client, key=None, data={"idempotency_key": "k"}).text == "idempotency_key=k"
    assert fate(send(client, key=None, data={"idempotency_key": ["k", "j"]})) == "key_invalid"
    uploads = [send(client, "/upload", None, data={"ref": "k", "scan": (io.BytesIO(b"pdf"), "f")}) for _ in range(2)]
    assert [(fate(upload), upload.text) for upload in uploads] == [(200, "pdf"), ("replayed", "pdf")]


def test_the_form_field_is_fresh_on_every_render_and_escaped(app):
    with app.test_request_context():
        page = render_template_string("{{ idempotency_field() }}{{ idempotency_field('\"><b>') }}")
    assert 'name="idempotency_key"' in page and "<b>" not in page
    assert len({UUID(value) for value in re.findall('value="(.*?)"', page)}) == 2


def test_a_pattern_must_match_the_whole_key(client, cover):
    cover(key_pattern=re.compile("[a-f]+", re.IGNORECASE | re.ASCII), max_key_length=4)
    assert [fate(send(client, key=key)) for key in ("aBc", "abz", "abcde")] == [201, "key_invalid", "key_invalid"]


def test_a_pattern_that_takes_too_long(client, cover):
    cover(key_pattern="(a|aa)+(a|aa)+")
    assert "took too long" in send(client, key="a" * 200 + "!").json["detail"]


FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize("name", ["ref", "a b", "é[0]", "a+b", "5%", "%41", "a=b&c"])
def test_a_form_key_is_the_one_that_flask_parses(client, cover, name):
    def view():
        return {"key": current_claim.key, "flask": request.form.get(name)}

    cover(view, key=from_form(name), required=False)
    random, found = Random(name), 0
    for number in range(100):
        spelled = "".join(
            random.choice([letter, quote_plus(letter), "".join(f"%{byte:02x}" for byte in letter.encode())])
            for letter in name
        )
        near = random.choice(["", "", "x", "%20"])
        value = random.choice(["k", "%C3%A9+1", "%ff", "a%26b=c", "%"])
        data = random.choice(["", "x=1&", "&", "x="]) + f"{spelled}{near}={number}{value}" + random.choice(["", "&y"])
        response = send(client, key=None, data=data, content_type=FORM)
        if response.status_code == 400:  # Spelled with a bare ampersand or equals sign, the field may be blank.
            assert dict(parse_qsl(data, keep_blank_values=True))[name] == ""
        else:
            assert response.json["key"] == response.json["flask"], data
            found += response.json["key"] is not None
    assert found > 10


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("ref=1&ref=%31", 200),
        ("ref=1&ref=2", "key_invalid"),
        ("ref", "key_invalid"),
        ("refs=1", "key_missing"),
        pytest.param("ref=" + "%41" * 10**5, "key_invalid", id="long"),
        pytest.param("ref=1&" * 10**4 + "ref=2", "key_invalid", id="repeated"),
        pytest.param("a&" * 10**5 + "ref=1", "request_too_large", id="too many fields"),
    ],
)
def test_odd_form_keys(client, cover, data, expected):
    cover(echo, key=from_form("ref"))
    assert fate(send(client, key=None, data=data, content_type=FORM)) == expected


@pytest.mark.parametrize(
    ("head", "value", "key"),
    [
        ("", "é".encode(), "é"),
        ("\r\nContent-Type: text/plain; charset=ISO-8859-1", b"\xe9", "é"),
        ("\r\nContent-Type: text/plain; charset=utf-16", b"ab", "ab"),
        ('; filename=""', b"ab", None),
    ],
)
def test_a_multipart_key_is_the_one_that_flask_parses(client, cover, head, value, key):
    cover(lambda: [current_claim.key, request.form.get("ref")], key=from_form("ref"), required=False)
    data = f'--x\r\nContent-Disposition: form-data; name="ref"{head}\r\n\r\n'.encode() + value + b"\r\n--x--\r\n"
    assert send(client, key=None, data=data, content_type="multipart/form-data; boundary=x").json == [key, key]
    assert send(client, key=None, data=data[:-9], content_type="multipart/form-data; boundary=x").json == [None, None]


@pytest.mark.parametrize(
    "orders",
    [
        '[0, {"ref": "é"}]',
        '[0, {"ref": 7}, 0]',
        '{"1": {"ref": "a", "r\\u0065f": "b"}}',
        '[0, {"ref": [1]}]',
        "[0]",
        "7",
    ],
)
def test_a_key_in_json_that_is_too_dense_to_parse(client, cover, orders):
    cover(echo, "/plain", key=from_json("orders.1.ref"))
    cover(echo, "/dense", key=from_json("orders.1.ref"))
    plain, dense = (
        send(client, path, None, data=f' {{"rest": [{"[]," * count}0], "orders": {orders}}}').json
        for path, count in (("/plain", 1), ("/dense", 400_000))
    )
    assert dense == plain


def test_a_forms_fields_are_those_that_the_standard_library_finds():
    random = Random(23)
    pieces = ["&", "=", "+", "%", "%2B", "%26", "%3d", "%ff", "%2", "%25", "a", "6", "\n", "\xff"]
    for _ in range(2000):
        text = "".join(random.choices(pieces, k=random.randrange(12)))
        expected = sorted(parse_qsl(text, keep_blank_values=True, encoding="latin-1"), key=lambda field: field[0])
        assert sorted_fields(text.encode("latin-1")) == expected, text
