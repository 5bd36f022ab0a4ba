"""Input that is malformed or past a limit gets an ordinary answer, and makes no large record."""

import pytest

from flask_idem import from_form, from_json
from flask_idem.web.request import formdata
from flask_idem.web.request import key as keys
from tests.web.helpers import fate, send, twice


@pytest.mark.parametrize(
    "header", ["Basic \xff", "Basic", "Basic !!!", "Basic /w==", "hmac" * 16_000, "\xff \xff"], ids=range(6)
)
def test_any_authorization_header_is_a_credential(client, cover, header):
    cover()
    assert twice(client, environ_overrides={"HTTP_AUTHORIZATION": header}) == [201, "replayed"]


def test_headers_with_long_names_are_refused(app, client, cover):
    cover()
    answer = send(client, headers={f"X-Token-{number}-{'a' * 8000}": "1" for number in range(90)})
    assert (answer.status_code, fate(answer)) == (431, "request_too_large")
    assert list(app.extensions["idem"].keyspace.store.scan("")) == []


def test_looking_for_a_key_stops_at_flasks_own_limit_of_parts(client, cover, monkeypatch):
    parsed, parse = [], formdata._part
    monkeypatch.setattr(formdata, "_part", lambda *args: parsed.append(1) or parse(*args))
    cover(key=from_form())
    body = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n' * 20_000 + b"--b--\r\n"
    answer = send(client, key=None, data=body, content_type="multipart/form-data; boundary=b")
    assert (answer.status_code, len(parsed)) == (413, 1000)


@pytest.mark.parametrize(("size", "expected"), [(9 * 2**20, 201), (keys.MAX_SEARCHED_BYTES, "request_too_large")])
@pytest.mark.parametrize(
    ("source", "start", "end", "kind"),
    [
        (from_json("id"), b'{"id": "k", "a": "', b'"}', "json"),
        (from_form("id"), b"id=k&a=", b"", "x-www-form-urlencoded"),
    ],
    ids=["json", "form"],
)
def test_a_key_in_a_large_body(client, cover, source, start, end, kind, size, expected):
    cover(key=source)
    assert fate(send(client, key=None, data=start + b"x" * size + end, content_type=f"application/{kind}")) == expected
