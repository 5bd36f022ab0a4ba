"""The console in headless Chromium. Each test leaves its screenshots in its ``tmp_path``."""

import time
from datetime import datetime, timedelta, timezone

import pytest
from flask import Flask
from freezegun import freeze_time
from selenium.webdriver import ActionChains, Keys

from tests.integrations.apps import serving
from tests.web.browser.chromium import Chromium

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("profile"), caches_pages=False) as chromium:
        yield chromium


def minutes_ago(minutes):
    return freeze_time(datetime.fromtimestamp(time.time(), timezone.utc) - timedelta(minutes=minutes))


@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (1100, "dark"), (360, "light")])
def test_each_page_is_styled_and_fits(browser, desk, tmp_path, width, scheme):
    with minutes_ago(500):
        item = desk.cut_off("8e03978e-40d5-43e8-bc93-6894a57f9324")
    with minutes_ago(130):
        desk.cut_off("5d6f2c1e-8a34-4b7f-9c0d-1e2f3a4b5c6d", order="1077")
        desk.unknown("c41b7a09-63f2-4d1e-a5b8-07e9d2c6f314", order="0988")
    with minutes_ago(20):
        failed = desk.seen_to_fail("f2a90d57-1c8b-4e36-b7d4-93a05e6c28b1", order="1102")
    desk.first_page()
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    with serving(desk.app) as url:
        for path in "", f"keys/{item.id}", f"settle/{item.id}", f"resume/{failed.id}", "search?q=/":
            browser.get(f"{url}/idem/{path}")
            browser.save_screenshot(tmp_path / f"{path.split('/')[0].split('?')[0] or 'overview'}.png")
            assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
            assert browser.execute_script(
                "return [...document.querySelectorAll('.chart li')].every(bar => bar.scrollWidth <= bar.clientWidth)"
            )
            color = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
            assert color == {"light": "rgb(244, 245, 248)", "dark": "rgb(17, 20, 28)"}[scheme]
    assert not [entry for entry in browser.get_log("browser") if entry["source"] == "security"]


def test_settling_a_step_by_keyboard(browser, desk):
    desk.cut_off()
    desk.first_page()

    def press(text, *keys):
        for _ in range(20):
            ActionChains(browser).send_keys(Keys.TAB).perform()
            if text in browser.switch_to.active_element.text:
                with browser.leaving():
                    return ActionChains(browser).send_keys(*keys).perform()
        pytest.fail(f"Tab never reaches {text!r}.")

    with serving(desk.app) as url:
        browser.get(f"{url}/idem/")
        press("/orders", Keys.ENTER)
        press("Settle this step", Keys.ENTER)
        press("charge", Keys.TAB, '"ch_9"', Keys.TAB, Keys.ENTER)
        assert browser.one("[role=status]").text == "The step is settled."
    assert (desk.call().status_code, desk.effects) == (201, ["charge", "deliver ch_9"])


def test_another_site_can_neither_frame_it_nor_post(browser, desk):
    item, other = desk.cut_off(), Flask("other")
    with serving(desk.app) as url:
        page = f"""<iframe src="{url}/idem/"></iframe><form method="post" action="{url}/idem/release/{item.id}">
            <input name="version" value="{item.version}"><button>Go</button></form>"""
        other.get("/")(lambda: page)
        with serving(other) as other_url:
            browser.get(other_url)
            browser.switch_to.frame(0)
            assert "Flask-Idem" not in browser.page_source
            browser.switch_to.default_content()
            browser.send()
            assert "another site" in browser.one("h1").text
    browser.get_log("browser")  # The refusal to frame is no other test's business.
    assert desk.item().version == item.version
