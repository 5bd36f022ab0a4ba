import io
import re
import resource
import tempfile
import tracemalloc
from contextlib import contextmanager
from hashlib import sha256
from random import Random

import pytest
from flask import request

from tests.web.helpers import fate, send, twice

READERS = {
    "form": lambda: request.form["a"],
    "data": lambda: request.get_data(as_text=True)[2:],
    "stream": lambda: request.stream.read().decode()[2:],
}


class Zeros(io.RawIOBase):
    """A body that is made as it is read."""

    def __init__(self, size, head=b"", tail=b""):
        self.length, self.taken = len(head) + size + len(tail), 0
        self._zeros, self._head, self._tail = size, io.BytesIO(head), io.BytesIO(tail)

    def readinto(self, buffer):
        data = self._head.read(len(buffer))
        if not data:
            data = bytes(min(len(buffer), self._zeros))
            self._zeros -= len(data)
        data = data or self._tail.read(len(buffer))
        buffer[: len(data)] = data
        self.taken += len(data)
        return len(data)


def streamed(stream, length=None, content_type="application/x-www-form-urlencoded"):
    """Without a length, as a server hands over a chunked body."""
    chunked = {"CONTENT_LENGTH": "", "HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input_terminated": True}
    framing = chunked if length is None else {"CONTENT_LENGTH": str(length)}
    return {"environ_overrides": {"wsgi.input": stream, "CONTENT_TYPE": content_type, **framing}}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [1, 2**20 + 5])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("in_hook", [False, True])
def test_the_app_reads_the_body_as_it_likes(app, client, cover, in_hook, reader, size, chunked):
    app.request_class = type("Unlimited", (app.request_class,), {"max_form_memory_size": None})
    seen = []
    if in_hook:
        app.before_request(lambda: seen.append(READERS[reader]()))
    cover(lambda: sha256((seen[-1] if in_hook else READERS[reader]()).encode()).hexdigest())

    def post(letter):
        data = b"a=" + letter * size
        return send(client, **streamed(io.BytesIO(data), None if chunked else len(data)))

    assert post(b"x").text == sha256(b"x" * size).hexdigest()
    assert [fate(post(b"x")), fate(post(b"y"))] == ["replayed", "key_reused"]


def test_a_hook_that_reads_half(app, client, cover):
    app.before_request(lambda: None if request.stream.read(2) else "empty")
    cover(lambda: request.stream.read())
    assert send(client, **streamed(io.BytesIO(b"a=12"))).text == "12"
    assert fate(send(client, data="b=12", content_type="application/x-www-form-urlencoded")) == "key_reused"


@pytest.mark.slow
def test_a_200_mib_upload_needs_under_20_mib(client, cover):
    cover(lambda: {"size": request.files["scan"].seek(0, io.SEEK_END)})

    def upload(boundary):
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="scan"; filename="f"\r\n\r\n'
        stream = Zeros(200 * 2**20, head.encode(), f"\r\n--{boundary}--\r\n".encode())
        return send(client, **streamed(stream, stream.length, f"multipart/form-data; boundary={boundary}"))

    tracemalloc.start()
    try:
        assert upload("one").json == {"size": 200 * 2**20}
        assert fate(upload("two")) == "replayed"
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("limit", ["ours", "flask"])
def test_a_body_over_the_limit_is_refused_unread(app, client, cover, runs, limit, chunked):
    app.config["MAX_CONTENT_LENGTH"] = 1000 if limit == "flask" else None
    cover(**{"max_request_bytes": 1000} if limit == "ours" else {})
    stream = Zeros(10**9)
    response = send(client, **streamed(stream, None if chunked else stream.length))
    assert (response.status_code, fate(response), runs.count) == (413, "request_too_large", 0)
    assert stream.taken <= (2**16 if chunked else 0)
    assert twice(client, data=b"x" * 1000) == [201, "replayed"]


def test_the_limit_spares_a_request_that_needs_no_key(client, cover):
    cover(lambda: str(len(request.get_data())), required=False, max_request_bytes=10)
    assert send(client, key=None, data=b"x" * 200_000).text == "200000"


@pytest.mark.parametrize("length", [10, 2 * 2**20])
def test_a_body_that_is_cut_short_claims_nothing(client, cover, length):
    cover()
    assert fate(send(client, **streamed(io.BytesIO(b"a=1"), length))) == 400
    assert fate(send(client, data="a=12345678")) == 201


@pytest.fixture(params=["missing", "full at once", "full half-way"])
def no_room(request, monkeypatch, tmp_path):
    """A context in which temporary files fail."""

    @contextmanager
    def shortage():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        with monkeypatch.context() as patch:
            if request.param == "missing":
                patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (10**6 if "once" in request.param else 2 * 10**6, before[1]))
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return shortage


LARGE = Random(0).randbytes(3 * 2**20)


@pytest.mark.parametrize("in_hook", [False, True])
def test_a_body_that_cannot_be_kept_is_refused_until_there_is_room(app, client, cover, runs, no_room, caplog, in_hook):
    if in_hook:
        app.before_request(lambda: None if request.get_data() == LARGE else "garbled")
    cover()
    with no_room():
        response = send(client, data=LARGE)
    assert (response.status_code, fate(response), runs.count) == (503, "store_unavailable", 0)
    assert response.headers["Retry-After"] == "1"
    assert re.search("temporary file: .*(No such file|File too large)", caplog.text)
    assert twice(client, data=LARGE) == [201, "replayed"]


@pytest.mark.parametrize(("options", "key"), [({"mode": "observe"}, "k"), ({"required": False}, None)])
def test_an_unprotected_request_gets_a_body_that_cannot_be_kept(client, cover, no_room, options, key):
    cover(lambda: sha256(request.get_data()).hexdigest(), **options)
    with no_room():
        assert send(client, key=key, data=LARGE).text == sha256(LARGE).hexdigest()
