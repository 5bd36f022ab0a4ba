"""Workers of 0.3.0 beside today's, as in a rolling deploy or a rollback, and runs that older releases left open."""

import http.client
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from uuid import uuid4

import pytest

from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until
from tests.support.releases import code_of

from .fleets import exchange, final_reply, new_key, post, race, runs_of, workers

SERVERS = {"redis": "redis", "memcached": "memcached", "postgresql": "postgres", "mariadb": "mariadb"}
UNREADABLE = (409, "response_unavailable")


@pytest.fixture(scope="module", params=["sqlite", *SERVERS])
def fleet(request, tmp_path_factory):
    old_code = code_of("0.3.0", tmp_path_factory)
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "runs").touch()
    with ExitStack() as stack:
        url, paths = f"sqlite:///{folder / 'keys.sqlite3'}", ["/orders"]
        if request.param in SERVERS:
            server = request.getfixturevalue(f"{SERVERS[request.param]}_server")
            url = server.url
            if hasattr(server, "database"):
                url, paths = stack.enter_context(server.database()), ["/orders", "/transaction"]
        old = stack.enter_context(workers("of_a_release", url, folder, cwd=old_code))
        assert final_reply(old, "/orders", new_key()).body["worker"] == "old"  # It has made the table.
        new = stack.enter_context(workers("of_a_release", url, folder))
        assert final_reply(new, "/orders", new_key()).body["worker"] == "new"
        yield SimpleNamespace(old=old, new=new, folder=folder, paths=paths)


def refusal(reply):
    return reply.status, reply.body.get("reason")


def logged_in(server, name):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=90)) as connection:
        connection.request("POST", f"/login/{name}")
        return {"Cookie": connection.getresponse().getheader("Set-Cookie").partition(";")[0]}


def callers(fleet, name):
    """A path, a key and headers for each way to be known by this name."""
    return [
        ("/orders", "short", {"X-API-Key": name}),
        ("/orders", "short", {"Authorization": f"Bearer {name}"}),
        ("/orders", "uuid", {"Authorization": f"Bearer {name}"}),
        ("/orders", "short", {"Authorization": f"Basic {b64encode(f'{name}:secret'.encode()).decode()}"}),
        ("/orders", "short", {"Authorization": "Bearer gateway", "X-Tenant": name}),
        ("/orders", "short", {"Cookie": f"basket={name}"}),
        ("/orders", "short", logged_in(fleet.old, name)),
        ("/scoped", "short", {"X-API-Key": name}),
        *([("/transaction", "short", {"X-API-Key": name})] if "/transaction" in fleet.paths else []),
    ]


def test_what_the_old_release_stored_is_replayed_to_its_caller_alone(fleet):
    for (path, kind, ann), (*_, bob) in zip(callers(fleet, "ann"), callers(fleet, "bob"), strict=True):
        key = str(uuid4()) if kind == "uuid" else new_key()
        first = final_reply(fleet.old, path, key, ann)
        assert final_reply(fleet.new, path, key, ann) == (201, first.body, True), ann
        assert runs_of(fleet.folder, key) == [first.body]
        assert final_reply(fleet.new, path, key, bob).body != first.body, bob


def test_what_the_old_release_stored_for_a_guest_is_replayed(fleet):
    key = new_key()
    first = final_reply(fleet.old, "/orders", key, {})
    assert final_reply(fleet.new, "/orders", key, {}) == (201, first.body, True)


def test_what_today_seals_is_refused_by_the_old_release(fleet):
    for path, kind, headers in [*callers(fleet, "ann"), ("/orders", "short", {}), ("/orders", "uuid", {})]:
        key = str(uuid4()) if kind == "uuid" else new_key()
        first = final_reply(fleet.new, path, key, headers)
        assert refusal(final_reply(fleet.old, path, key, headers)) == UNREADABLE, headers
        assert runs_of(fleet.folder, key) == [first.body]


def test_what_today_stores_is_not_replayed_to_another_caller(fleet):
    for (path, kind, ann), (*_, bob) in zip(callers(fleet, "ann"), callers(fleet, "bob"), strict=True):
        key = str(uuid4()) if kind == "uuid" else new_key()
        first = final_reply(fleet.new, path, key, ann)
        assert final_reply(fleet.old, path, key, bob).body != first.body, bob


DIRECTIONS = pytest.mark.parametrize(("first_by", "retry_by"), [("old", "new"), ("new", "old")])


@DIRECTIONS
@pytest.mark.parametrize("login", ["flask-login", "session"])
@pytest.mark.parametrize("kind", ["short", "uuid"])
@pytest.mark.parametrize("has_cookie", [False, True], ids=["response lost", "with the new cookie"])
def test_a_sign_up_that_logs_its_caller_in_runs_once(fleet, first_by, retry_by, login, kind, has_cookie):
    path = f"/sign-up/{login}"
    key = str(uuid4()) if kind == "uuid" else new_key()
    first, cookie = exchange(getattr(fleet, first_by), path, key, {})
    assert first.status == 201 and cookie
    retry = final_reply(getattr(fleet, retry_by), path, key, cookie if has_cookie else {})
    assert runs_of(fleet.folder, key) == [first.body]
    assert retry == (201, first.body, True) if retry_by == "new" else refusal(retry) == UNREADABLE


@DIRECTIONS
@pytest.mark.parametrize("kind", ["short", "uuid"])
def test_a_retry_under_a_rotated_api_key_is_refused(fleet, first_by, retry_by, kind):
    for path in fleet.paths:
        key = str(uuid4()) if kind == "uuid" else new_key()
        first = final_reply(getattr(fleet, first_by), path, key, {"X-API-Key": "expiring"})
        retry = final_reply(getattr(fleet, retry_by), path, key, {"X-API-Key": "fresh"})
        assert runs_of(fleet.folder, key) == [first.body]
        assert refusal(retry) == UNREADABLE


@contextmanager
def running(server, path, key, folder):
    (folder / key).touch()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(final_reply, server, path, key)
        try:
            wait_until(lambda: runs_of(folder, key), "the view to start")
            yield reply
        finally:
            (folder / key).unlink()


def test_each_release_keeps_out_while_the_other_runs(fleet):
    for path in fleet.paths:
        key = new_key()
        with running(fleet.old, path, key, fleet.folder) as first:
            assert refusal(post(fleet.new, path, key)) == (409, "in_progress")
        assert final_reply(fleet.new, path, key) == (201, first.result().body, True)
        assert len(runs_of(fleet.folder, key)) == 1

        key = new_key()
        with running(fleet.new, path, key, fleet.folder) as first:
            # Only a lock can speak for a claim that is not committed.
            assert refusal(post(fleet.old, path, key)) == (
                (409, "in_progress") if path == "/transaction" else UNREADABLE
            )
        assert runs_of(fleet.folder, key) == [first.result().body]


def test_a_rotated_api_key_is_told_to_wait_while_the_old_release_runs(fleet):
    for path in fleet.paths:
        key = new_key()
        with running(fleet.old, path, key, fleet.folder) as first:
            assert refusal(post(fleet.new, path, key, {"X-API-Key": "fresh"})) == (409, "in_progress")
        assert runs_of(fleet.folder, key) == [first.result().body]


def test_a_race_between_the_releases_runs_once(fleet):
    for path in fleet.paths:
        for key, replies in race([fleet.old, fleet.new], path, [new_key() for _ in range(15)]).items():
            [run] = runs_of(fleet.folder, key)
            assert all(reply.body == run for reply in replies[1::2])
            assert all(reply.body == run or refusal(reply) == UNREADABLE for reply in replies[::2])


def killed(server, path):
    key = new_key("die")
    with pytest.raises(ConnectionError):
        final_reply(server, path, key)
    return key


def test_a_key_whose_worker_was_killed_stays_unknown_or_is_taken_over_as_the_app_says(fleet):
    new_held, new_rerun = (killed(fleet.new, path) for path in ("/hold", "/rerun"))
    held, rerun, recovered = (killed(fleet.old, path) for path in ("/hold", "/rerun", "/recover"))
    assert refusal(final_reply(fleet.new, "/hold", held)) == (409, "outcome_unknown")
    for path, key in ("/rerun", rerun), ("/recover", recovered):
        assert final_reply(fleet.new, path, key).body["derived"] == runs_of(fleet.folder, key)[0]["derived"]
    assert [len(runs_of(fleet.folder, key)) for key in (held, rerun, recovered)] == [1, 2, 1]

    on_hold, on_rerun = final_reply(fleet.old, "/hold", new_held), final_reply(fleet.old, "/rerun", new_rerun)
    assert refusal(on_hold) == refusal(on_rerun) == UNREADABLE
    assert [len(runs_of(fleet.folder, key)) for key in (new_held, new_rerun)] == [1, 1]


@pytest.fixture(params=["sqlite", *SERVERS])
def deploy(request, new_store_url, tmp_path, tmp_path_factory):
    """``with deploy("plain", "0.1.0") as server`` serves the purchase on this test's store, by default as of today."""
    url = new_store_url(request.param)
    (tmp_path / "runs").touch()

    def serve(shape, release=None):
        return workers(
            "of_a_purchase", url, tmp_path, shape, cwd=code_of(release, tmp_path_factory) if release else ROOT
        )

    return serve


def effects_of(folder, key):
    return [(run["name"], "today" if run["code"] == str(ROOT) else "earlier") for run in runs_of(folder, key)]


def failed(server, path):
    key = new_key("fail")
    assert refusal(final_reply(server, path, key)) == (502, "failed")
    return key


def test_steps_that_the_second_release_left_half_done_are_finished_with_the_same_keys(deploy, tmp_path):
    with deploy("steps", "0.2.0") as old:
        half_done = [(path, cut_off(old, path)) for path in ("/view", "/function") for cut_off in (killed, failed)]
    with deploy("steps") as new:
        for path, key in half_done:
            reply = final_reply(new, path, key)
            assert effects_of(tmp_path, key) == [
                *((name, "earlier") for name in ("reserve", "ann", "bob")),
                *((name, "today") for name in ("bob", "cy")),
            ], (path, key, reply)
            reserve, ann, bob, bob_again, cy = (run["derived"] for run in runs_of(tmp_path, key))
            assert bob_again == bob
            assert len({reserve, ann, bob, cy}) == 4
            assert (reply.status, reply.body) == (201, {"derived": [reserve, ann, bob, cy]})
            assert final_reply(new, path, key).body == reply.body
            assert len(runs_of(tmp_path, key)) == 5


@pytest.mark.parametrize(("earlier", "paths"), [("0.1.0", ["/view"]), ("0.2.0", ["/view", "/function"])])
def test_a_plain_run_that_was_killed_is_not_run_again_once_it_has_steps(deploy, tmp_path, earlier, paths):
    with deploy("plain", earlier) as old:
        keys = {path: killed(old, path) for path in paths}
    with deploy("steps") as new:
        for path, key in keys.items():
            assert refusal(final_reply(new, path, key)) == (409, "outcome_unknown"), path
            assert effects_of(tmp_path, key) == [("everything", "earlier")]
