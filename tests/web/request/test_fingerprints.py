import json
import tracemalloc
from decimal import Decimal
from hashlib import sha256
from random import Random
from urllib.parse import parse_qsl, quote_from_bytes

import msgspec
import pytest
from flask import Flask, request
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from flask_idem import current_claim, from_form, from_json, idempotent
from flask_idem.web.request.body import Body
from flask_idem.web.request.fingerprint import take_fingerprint
from tests.web.helpers import Counter, fate, make_app, send

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def retry(first, second, **options):
    """What becomes of the second request, under the first one's key."""
    app = make_app(**options)
    app.add_url_rule("/", "view", idempotent(Counter()), methods=["POST"])
    assert fate(send(app.test_client(), **first)) == 201
    return fate(send(app.test_client(), **second))


def body(data, content_type=JSON):
    return {"data": data, "content_type": content_type}


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=4),
    max_leaves=10,
)
names = st.text("abc[]_", min_size=1, max_size=3)
fields = st.lists(st.tuples(names, st.binary(max_size=6)), min_size=1, max_size=5)


def spell_json(value, random):
    gap = random.choice(["", " ", "\n\t"])
    if isinstance(value, dict):
        members = random.sample(list(value.items()), len(value))
        return "{" + ",".join(f"{spell_json(k, random)}:{gap}{spell_json(v, random)}" for k, v in members) + "}"
    if isinstance(value, list):
        return "[" + gap + ",".join(spell_json(item, random) for item in value) + "]"
    return json.dumps(value, ensure_ascii=random.random() < 0.5).replace("/", random.choice(["/", "\\/"])) + gap


def reorder(pairs, random):
    rank = {name: random.random() for name, _ in pairs}
    return sorted(pairs, key=lambda pair: rank[pair[0]])


def spell_fields(pairs, random):
    def encode(data):
        return random.choice([quote_from_bytes(data).replace("%20", "+"), "".join(f"%{byte:02x}" for byte in data)])

    return "&".join(f"{encode(name.encode())}={encode(value)}" for name, value in reorder(pairs, random))


def spell_multipart(pairs, random):
    boundary = f"part-{random.randrange(10**9)}"
    head = '--{}\r\nContent-Disposition: form-data; name="{}"; filename="f"\r\n\r\n'
    parts = [head.format(boundary, name).encode() + value + b"\r\n" for name, value in reorder(pairs, random)]
    return body(b"".join(parts) + f"--{boundary}--\r\n".encode(), f"multipart/form-data; boundary={boundary}")


spellers = pytest.mark.parametrize(
    "spell",
    [
        pytest.param(lambda pairs, random: body(spell_fields(pairs, random), FORM), id="form"),
        pytest.param(lambda pairs, random: {"query_string": spell_fields(pairs, random)}, id="query"),
        pytest.param(spell_multipart, id="multipart"),
    ],
)


@quick
@given(values, st.randoms())
def test_respelled_json_matches(value, random):
    assert retry(body(spell_json(value, random)), body(spell_json(value, random))) == "replayed"


@quick
@given(values, values, values, st.randoms())
@pytest.mark.slow
def test_changed_json_never_matches(around, one, other, random):
    assume(json.dumps(one, sort_keys=True) != json.dumps(other, sort_keys=True))
    first, second = (body(spell_json({"a": around, "b": [value]}, random)) for value in (one, other))
    assert retry(first, second) == "key_reused"


@spellers
@quick
@given(fields, st.randoms())
@pytest.mark.slow
def test_respelled_fields_match(spell, pairs, random):
    assert retry(spell(pairs, random), spell(pairs, random)) == "replayed"


@spellers
@quick
@given(fields, st.binary(max_size=6), st.randoms())
@pytest.mark.slow
def test_a_changed_field_never_matches(spell, pairs, value, random):
    index = random.randrange(len(pairs))
    assume(pairs[index][1] != value)
    changed = [*pairs[:index], (pairs[index][0], value), *pairs[index + 1 :]]
    assert retry(spell(pairs, random), spell(changed, random)) == "key_reused"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (body("{}"), body("{}", "Application/JSON; charset=UTF-8")),
        (body('{"a":1,"b":2}', "application/ld+json"), body('{"b":2,"a":1}', "application/ld+json")),
        (body("[1]"), body("\ufeff[1]")),
        (body("[10.50, 1e2, 425E-2, 1e-7, 0.00]"), body("[10.5, 100.0, 4.25, 0.0000001, 0.0]")),
        (body("1e" + "9" * 30), body("1e" + "9" * 30)),
        (body("a=1&csrf_token=x", FORM), body("csrf_token=y&a=1", FORM)),
        (body("{broken"), body("{broken")),
        (body("[" * 50_000), body("[" * 50_000)),
        (body(b"", JSON), body(b"", None)),
        ({"base_url": "http://shop.test"}, {"base_url": "https://SHOP.test:8443"}),
    ],
)
def test_the_same_request(first, second):
    assert retry(first, second) == "replayed"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (body("0.10000000000000000001"), body("0.10000000000000000002")),
        (body("[9007199254740993.0]"), body("[9007199254740992.0]")),
        (body("10.0"), body("1.0")),
        (body("1e40"), body("1e400")),
        (body("1.0"), body("1")),
        (body("1e-400"), body("2e-400")),
        (body("1e400"), body("2e400")),
        (body(str(10**30)), body(str(10**30 + 1))),
        (body("1.5"), body('"1.5"')),
        (body("[1]"), body("[true]")),
        (body('"\\ud800"'), body('"\\ud801"')),
        (body("{broken"), body("{broken ")),
        (body("a=1&a=2", FORM), body("a=2&a=1", FORM)),
        (body("a=%ff", FORM), body("a=%fe", FORM)),
        (body("a=", FORM), body("b=", FORM)),
        (body("{}"), body("{}", "text/plain")),
        (body("--x\r\nbroken", "multipart/form-data; boundary=x"), body("--x\r\n", "multipart/form-data; boundary=x")),
        ({"query_string": "a=1"}, body("a=1", FORM)),
        ({"base_url": "http://a.test"}, {"base_url": "http://b.test"}),
    ],
)
def test_a_different_request(first, second):
    assert retry(first, second) == "key_reused"


def test_json_over_the_parsing_limit_is_compared_as_bytes():
    large = json.dumps(["x" * 8 * 2**20])
    assert retry(body(large), body(large)) == "replayed"
    assert retry(body(large), body(large + " ")) == "key_reused"


def test_other_fingerprints():
    assert retry(body("[1]"), body("[ 1]"), fingerprint="bytes") == "key_reused"
    assert retry(body("[1]"), body("[2]"), fingerprint=False) == "replayed"
    first_item = {"fingerprint": lambda: request.get_json()[0]}
    assert retry(body("[1, 1]"), body("[1, 2]"), **first_item) == "replayed"
    assert retry(body("[1, 1]"), body("[2, 1]"), **first_item) == "key_reused"


def test_each_method_path_and_mount_has_its_own_keys(app, client, runs):
    app.add_url_rule("/<name>", "view", idempotent(runs), methods=["POST", "PUT"])
    requests = [{"path": "/a"}, {"path": "/é"}, {"path": "/a", "method": "PUT"}]
    requests.append({"path": "/a", "base_url": "http://localhost/mounted"})
    assert [fate(send(client, **request)) for request in requests * 2] == [201] * 4 + ["replayed"] * 4


MULTIPART = "multipart/form-data; boundary=x"
PLAIN_APP = Flask("plain")


def taken(data, content_type, query=b""):
    environ = {"QUERY_STRING": query.decode("latin-1")}
    with PLAIN_APP.test_request_context(method="POST", environ_overrides=environ, **body(data, content_type)):
        kept = Body(request, 2**30, None)
        try:
            return take_fingerprint("content", request, "/", kept, kept.load(request))
        finally:
            if kept.spool:
                kept.spool.close()


def documented(content_type, content, query=b""):
    """As docs/format.md has it, like the next two, and with none of the package's code."""
    parts = ["POST", "localhost", "/", documented_fields(query), [content_type.partition(";")[0], []], content]
    return sha256(msgspec.msgpack.encode(parts)).digest()


def documented_fields(data):
    return sorted(parse_qsl(data.decode("latin-1"), keep_blank_values=True, encoding="latin-1"), key=lambda f: f[0])


def documented_json(data):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{spell(name)}:{spell(value[name])}" for name in sorted(value)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spell, value)) + "]"
        if isinstance(value, Decimal):
            whole, _, fraction = f"{value:f}".partition(".")
            return f"{whole}.{fraction.rstrip('0')}"
        return json.dumps(value, ensure_ascii=False)

    return ["json", sha256(spell(json.loads(data, parse_float=Decimal)).encode()).digest()]


def part(name, content, more=""):
    return f'--x\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n'.encode() + content + b"\r\n"


def messy_form(random, length):
    tokens = [*b"a b 2 6 3 D % % + & = ; \\ \n \xff %41 %ff %C3%A9 %25 %2B %00".split(b" "), b" "]
    tokens += random.choice([[], [b"%26", b"%3d", b"%3D"]])
    if length > 1000 and random.random() < 0.5:  # One long value, which is unquoted in slices.
        tokens.remove(b"&")
    return b"".join(random.choices(tokens, k=length))


def messy_json(random, depth=3):
    kind = random.randrange(7 if depth else 5)
    if kind < 5:
        number = f"{random.choice(['', '-'])}{random.randrange(1, 10 ** random.randrange(1, 18))}"
        text = json.dumps("".join(random.choices('a"\\/é😀\n[{.1e', k=3)), ensure_ascii=random.random() < 0.5)
        exponent = f"{number}{random.choice('eE')}{random.randrange(-12, 12)}"
        return [number, f"{number}.{random.randrange(200):03}", exponent, text, "null"][kind]
    items = [messy_json(random, depth - 1) for _ in range(random.randrange(5))]
    if kind == 5:
        return f"[{', '.join(items)}]"
    return "{" + ",".join(f'"{random.choice("abcé")}" : {item}' for item in items) + "}"


def test_forms_and_queries_have_the_documented_fingerprint():
    random = Random(1)
    for length in [*range(1, 30)] * 15 + [20_000] * 12:
        data, query = messy_form(random, length), messy_form(random, 8)
        assert taken(data, FORM, query) == documented(FORM, ["form", documented_fields(data)], query), (data, query)


def test_json_has_the_documented_fingerprint():
    random = Random(2)
    for _ in range(400):
        data = messy_json(random).encode()
        assert taken(data, JSON) == documented(JSON, documented_json(data)), data


def test_uploads_have_the_documented_fingerprint():
    random = Random(3)
    for _ in range(60):
        data, parts = b"", []
        for name in random.choices(["a", "b", "é", "csrf_token"], k=random.randrange(6)):
            content = random.randbytes(random.choice([0, 5, 5, 70_000, 600_000]))
            is_file = random.random() < 0.5
            data += part(name, content, '; filename="f"\r\nX-Scan: 1\r\nContent-Type: image/PNG' * is_file)
            about = ["f", ["image/png", []], [["x-scan", "1"]]] if is_file else [None, ["text/plain", []], []]
            parts += [[name, *about, sha256(content).digest()]] * (name != "csrf_token")
        content = ["multipart", sorted(parts, key=lambda each: each[0])]
        assert taken(data + b"--x--\r\n", MULTIPART) == documented(MULTIPART, content)


@pytest.mark.parametrize("count", [10_000, 10_001])
def test_an_upload_is_compared_as_bytes_past_10_000_parts(count):
    data = part("a", b"") * count + b"--x--\r\n"
    assert (taken(data, MULTIPART) == documented(MULTIPART, ["bytes", sha256(data).digest()])) is (count > 10_000)


def array_of(item, size=3 * 2**19):
    return b"[" + b",".join([item] * (size // (len(item) + 1))) + b"]"


@pytest.mark.parametrize(
    "item",
    [
        b'{"sku":"SKU-104729","name":"Green tea","quantity":3,"price":4.95,"gift":false}',
        b'"9e107d9d372bb6826bd81d3542a419d6"',
        b"[13.404954,52.520008]",
        b"104729",
    ],
)
@pytest.mark.slow
def test_large_ordinary_json_has_the_documented_fingerprint(item):
    data = array_of(item)
    assert taken(data, JSON) == documented(JSON, documented_json(data))


@pytest.mark.parametrize("item", [b"[]", b"{}", b"1e30", b"0.5"])
def test_dense_json_is_compared_as_bytes_only_when_large(item):
    small, large = array_of(item, 2**18 - 1), array_of(item)
    assert taken(small, JSON) == taken(small + b" "[: 2**18 - len(small)], JSON) != as_bytes(small)
    assert taken(large, JSON) == as_bytes(large)


def as_bytes(data):
    return documented(JSON, ["bytes", sha256(data).digest()])


def in_json(item):
    return lambda size: (b'{"a":%b,"ref":"k"}' % array_of(item, size), JSON, from_json("ref"))


def in_form(make):
    return lambda size: (b"a=" + make(size) + b"&ref=k", FORM, from_form("ref"))


def in_parts(make):
    return lambda size: (part("ref", b"k") + make(size) + b"--x--\r\n", MULTIPART, from_form("ref"))


COSTLY = {
    "exponents": in_json(b"1e30"),
    "fractions": in_json(b"0.5"),
    "arrays": in_json(b"[]"),
    "nested arrays": in_json(b"[" * 50 + b"]" * 50),
    "objects": in_json(b"{}"),
    "nested objects": in_json(b'{"":' * 50 + b"1" + b"}" * 50),
    "strings": in_json('"Ā"'.encode()),
    "escapes": in_form(lambda size: b"%41" * (size // 3)),
    "stray escapes": in_form(lambda size: (b"%" * (size // 6) + b"%26").ljust(size, b"x")),
    "too many fields": in_form(lambda size: b"&a" * (size // 2)),
    "the most fields": in_form(lambda size: b"&ab=cd" * 99_990 + b"x" * (size - 599_940)),
    "parts": in_parts(lambda size: part("a", bytes(50)) * (size // 100)),
    "one part's headers": in_parts(lambda size: part("a", b"", "\r\na" * 300_000) + part("b", bytes(size - 900_000))),
    "many parts' headers": in_parts(lambda size: part("a", bytes(21_000), "\r\nab:cd" * 2000) * (size // 35_000)),
}


@pytest.mark.slow
@pytest.mark.parametrize("keyed_by_body", [False, True])
@pytest.mark.parametrize("shape", COSTLY)
def test_a_costly_body_takes_under_20_times_its_size(shape, keyed_by_body):
    data, content_type, source = COSTLY[shape](2**20)
    app = make_app(**{"key": source} if keyed_by_body else {})
    app.add_url_rule("/", "view", idempotent(lambda: current_claim.key), methods=["POST"])
    tracemalloc.start()
    try:
        response = send(app.test_client(), **body(data, content_type))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    if keyed_by_body and shape in ("one part's headers", "too many fields", "parts"):
        assert response.status_code == 413
    else:
        assert response.text == "k"
    assert peak < 20 * len(data)


def test_a_query_with_too_many_fields_is_refused(client, cover, runs):
    cover()
    assert fate(send(client, query_string="a&" * 99_999 + "a")) == 201
    response = send(client, key="other", query_string="a&" * 100_000 + "a")
    assert (fate(response), runs.count) == ("request_too_large", 1)
    assert "100,000 fields" in response.json["detail"]
