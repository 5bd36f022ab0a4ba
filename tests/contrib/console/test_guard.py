"""Who may use the console, and from where."""

import pytest
from flask import redirect
from flask_wtf import CSRFProtect

from flask_idem import ConfigurationError
from flask_idem.contrib import console

from .desk import Desk


def pages(item):
    about_item = [f"/{page}/{item.id}" for page in ("keys", *item.actions)]
    return ["/", "/static/console.css", "/causes/cut_off", "/search?q=k1", *about_item]


@pytest.mark.parametrize(("operator", "status"), [("ann", 200), (None, 403), ("", 403), (redirect("/login"), 500)])
def test_every_page_is_guarded_uncached_unframed_and_changes_nothing(desk, operator, status):
    item = desk.cut_off()
    desk.first_page()
    desk.operator = operator
    for path in pages(item):
        with desk.get(path) as page:
            assert page.status_code == status
            assert (page.headers["Cache-Control"], page.headers["X-Frame-Options"]) == ("no-store", "DENY")
            assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert desk.item().version == item.version
    assert desk.act("release", item).status_code == (303 if status == 200 else status)


def test_authorize_must_be_a_function():
    with pytest.raises(ConfigurationError):
        console.blueprint(authorize=None)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Origin": "http://localhost"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Origin": "http://localhost:8000"}, 403),
        ({"Origin": "http://localhost"}, 303),
        ({"Origin": "https://localhost"}, 303),
    ],
)
def test_only_its_own_pages_may_post(desk, headers, status):
    assert desk.act("release", desk.cut_off(), headers).status_code == status
    assert (desk.item().cause is None) == (status == 303)


def test_another_site_may_link_to_a_page_but_not_read_it(desk):
    link = {"Sec-Fetch-Site": "cross-site"}
    assert desk.client.get("/idem/", headers=link).status_code == 200
    assert desk.client.get("/idem/", headers={**link, "Origin": "http://localhost:8000"}).status_code == 403


def test_read_only():
    desk = Desk(read_only=True)
    item = desk.cut_off()
    assert "/release/" not in desk.get(f"/keys/{item.id}").text
    assert desk.get(f"/release/{item.id}").status_code == desk.act("release", item).status_code == 404


def test_under_cover(desk):
    desk.idem.cover()
    assert desk.act("release", desk.cut_off()).status_code == 303


def test_beside_csrf_protect(desk):
    desk.app.secret_key = "a secret for this test alone"
    CSRFProtect(desk.app).exempt(desk.app.view_functions["order"])
    item = desk.cut_off()
    assert desk.act("release", item).status_code == 400
    assert desk.act("release", item, **desk.form("release", item)).status_code == 303
