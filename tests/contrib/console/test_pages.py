"""What the console shows, and what its actions do."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod

import pytest

from example_app import create_app, database
from flask_idem import CAUSES, Operations
from flask_idem.contrib.console import wording
from flask_idem.testing import crash, store_down

from .desk import OWN_PAGE, Desk


def listed(page):
    return re.findall(r"<small><code>(.*?)</code>", page)


def test_every_cause_is_explained():
    assert wording.EXPLANATIONS.keys() == CAUSES.keys()


def test_an_empty_store_says_so(desk):
    assert "Nothing needs a person" in desk.first_page()


def test_the_page_before_the_first_count(desk, monkeypatch):
    monkeypatch.setattr(Operations, "overview", lambda self, patience: None)
    assert "being counted" in desk.get().text
    assert desk.get("/causes/unknown").location == "/idem/"


def test_the_first_page_groups_items_oldest_first(desk):
    desk.unknown("a"), desk.cut_off("b"), desk.unknown("c"), desk.call("fine")
    page = desk.first_page()
    assert "3 need a person" in page and "The bank did not answer" in page
    assert listed(page) == ["a", "c", "b"]


def test_an_old_count_is_corrected_and_paged(desk, monkeypatch):
    items = [desk.unknown(f"k{number}") for number in range(40)]
    count = Operations(desk.app).overview(30)
    monkeypatch.setattr(Operations, "overview", lambda self, patience: count)
    desk.act("release", items[0])
    pages = [desk.get().text]
    assert "39 need a person" in pages[0]
    while link := re.search(r'href="/idem(/causes/unknown\?start=\d+)"', pages[-1]):
        pages.append(desk.get(link[1]).text)
    assert [key for page in pages for key in listed(page)] == [f"k{number}" for number in range(1, 40)]
    for item in items[1:]:
        desk.act("release", item)
    assert "Nothing on this page" in desk.get("/causes/unknown?start=x").text
    assert desk.get("/causes/other").status_code == 404


def test_search(desk, monkeypatch):
    item = desk.cut_off("first", order="A-77")
    desk.unknown("second")
    for text in "first", item.id, item.subject.id[5:15], "/orders", "a-77":
        assert listed(desk.get(f"/search?q={text}").text) == ["first"]
    assert "Nothing found" in desk.get("/search?q=%00").text
    monkeypatch.setattr(Operations, "search", partialmethod(Operations.search, limit=1))
    assert "The search stopped after" in desk.get("/search?q=/").text


def test_a_keys_page_has_its_steps_and_only_the_actions_that_fit(desk):
    item = desk.cut_off()
    page = desk.get(f"/keys/{item.subject.id}").text
    assert "rs_1041" in page and item.subject.steps[1].derived_key in page
    assert re.findall(r'class="button" href="/idem/(\w+)/', page) == ["settle_step", "settle", "release"]
    assert desk.get(f"/resume/{item.id}").status_code == desk.act("resume", item).status_code == 409
    assert desk.get("/keys/nonsense").status_code == desk.get(f"/keys/{'0' * 64}").status_code == 404


def test_no_stored_response_is_shown(desk):
    for path in "/orders", "/refunds":
        assert "the-stored" in desk.call(path, path).text
        assert "the-stored" not in desk.get(f"/keys/{desk.item(path).id}").text + desk.get(f"/search?q={path}").text


def test_callers_text_stays_text(desk):
    text = '"><i>{{7*7}}'
    desk.app.jinja_env.autoescape = False
    item = desk.unknown("<i>", text, order=text)
    first = desk.first_page()  # A search would start a count of its own, which this would not wait for.
    pages = [desk.get(path).text for path in (f"/keys/{item.id}", f"/settle/{item.id}", f"/search?q={text}")]
    for page in first, *pages, desk.act("settle", item, status=text, body=text, location=text).text:
        assert "<i>" not in page and "&lt;i&gt;" in page


def test_settling_a_step(desk):
    item = desk.cut_off()
    for step, body in ("charge", "ch_9"), ("charge", "9"), ("charge", "NaN"), ("reserve", "{}"):
        assert desk.act("settle_step", item, step=step, body=body).status_code == 422
    answer = desk.act("settle_step", item, step="charge", body='"ch_9"')
    assert "by <bdi>ann" in desk.client.get(answer.location).text
    assert (desk.call().status_code, desk.effects) == (201, ["charge", "deliver ch_9"])


def test_settling_the_whole(desk):
    item = desk.cut_off()
    for wrong in {"status": "99"}, {"body": "{"}, {"location": "/a\nb"}, {"content_type": "other"}:
        assert desk.act("settle", item, **{"status": "201", **wrong}).status_code == 422
    assert desk.act("settle", item, status="201", body='{"id": 7}', location="/orders/7").status_code == 303
    retry = desk.call()
    assert (retry.status_code, retry.json, retry.location, desk.effects) == (201, {"id": 7}, "/orders/7", ["charge"])


def test_a_stale_form_does_nothing(desk):
    item = desk.unknown()
    assert desk.act("release", item).status_code == 303
    desk.unknown()
    stale = desk.act("release", item)
    assert (stale.status_code, desk.item().cause) == (409, "unknown")
    assert "has changed" in stale.text


def test_trying_again_warns_and_clicks_at_once_run_once(desk):
    item = desk.seen_to_fail()
    assert item.subject.failure_was_seen
    assert "Its caller saw it fail." in desk.get(f"/resume/{item.id}").text

    def click(_):
        client = desk.app.test_client()
        return client.post(f"/idem/resume/{item.id}", data={"version": item.version}, headers=OWN_PAGE).location or ""

    with ThreadPoolExecutor(4) as pool:
        assert sum(location.endswith("did=finished") for location in pool.map(click, range(4))) == 1
    assert desk.effects == ["charge", "deliver ch_1"]


def test_a_store_that_is_down(desk):
    item = desk.unknown()
    with store_down(desk.app):
        for answer in desk.get(), desk.get("/search?q=a"), desk.get(f"/keys/{item.id}"), desk.act("release", item):
            assert (answer.status_code, "not answering" in answer.text) == (503, True)


def test_a_write_that_fails_is_not_called_undone(desk, monkeypatch):
    monkeypatch.setattr(Operations, "release", lambda self, item: 1 / 0)
    assert "may or may not" in desk.act("release", desk.unknown()).text


def test_a_store_that_cannot_list(new_store_url):
    desk = Desk(new_store_url("memcached"))
    for answer in desk.get(), desk.get("/search?q=a"):
        assert (answer.status_code, "list its keys" in answer.text) == (501, True)


@pytest.mark.parametrize(("password", "status"), [("admin-token", 200), ("alice-token", 401), ("é", 401)])
def test_the_shop_admits_only_its_admin(tmp_path, monkeypatch, password, status):
    monkeypatch.setattr(database, "OTHER_STORE", None)
    assert create_app(tmp_path).test_client().get("/admin/idem/", auth=("admin", password)).status_code == status


def test_an_errors_class_is_named_once(desk):
    desk.unknown()
    assert desk.first_page().count("TimeoutError") == 1


def test_the_log_says_who_acted(desk, caplog):
    item = desk.unknown()
    desk.act("release", item)
    assert f"'ann' chose 'Release' for {item.id} in the console." in caplog.messages


def test_a_workflow_that_a_resumer_will_finish_is_shown_as_pending(desk):
    with crash(desk.app, "inside", "deliver"):
        desk.call("pending")
    stuck = desk.cut_off("stuck")
    assert "badge pending" in desk.get(f"/keys/{desk.item('pending').id}").text
    page = desk.get(f"/keys/{stuck.id}").text
    assert "badge pending" not in page
    assert page.count(">cut off</span>") == 1


def test_a_search_takes_a_note_as_the_command_line_does(desk):
    desk.unknown("a8", order="7"), desk.unknown("b", order="8"), desk.unknown("c", order="81")
    assert sorted(listed(desk.get("/search?q=order=8").text)) == ["b", "c"]
