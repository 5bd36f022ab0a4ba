"""The example shop in headless Chromium, as a visitor uses it."""

from contextlib import contextmanager

import pytest
from flask import Response, request
from selenium.webdriver import ActionChains, Keys

from example_app import create_app, database, provider
from example_app.extension import idem
from tests.integrations.apps import serving
from tests.support.processes import wait_until
from tests.web.browser.chromium import Chromium, Network
from tests.web.browser.test_chromium import SETTLED, installed

from .shop import charged

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("patient_stores")]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    installed("htmx.org")
    with Chromium(tmp_path_factory.mktemp("profile"), caches_pages=False) as chromium:
        yield chromium


@pytest.fixture
def shop(browser, tmp_path, monkeypatch):
    """The browser is at its cart, which has one tea. The provider does the work of ``shop.failing``, and then fails."""
    monkeypatch.setattr(database, "OTHER_STORE", None)
    monkeypatch.setattr(provider, "CHARGE_SECONDS", 0)
    monkeypatch.setenv("FLASK_IDEM_WAIT", "30")  # On a busy machine, a second click may wait for over five seconds.
    shop = create_app(tmp_path)
    shop.network = Network(shop, "default-src 'self'")
    shop.failing = None
    bank = provider.create_app(tmp_path)
    bank.after_request(lambda response: Response(status=504) if request.path == shop.failing else response)
    with serving(bank) as bank_url, serving(shop) as shop.url:
        shop.config.update(PROVIDER_PORT=int(bank_url.rpartition(":")[2]), PROVIDER_TIMEOUT=60)
        browser.get(shop.url)
        add(browser, "tea")
        sees(browser, "Order and pay $3.00")
        yield shop
        browser.get("about:blank")


def add(browser, item):
    browser.one(f"#add-{item}").click()


def add_one_more(browser):
    browser.one("#more-tea").click()


def sees(browser, words):
    browser.wait_for(f"document.body.innerText.includes({words!r}) && document.readyState === 'complete' && {SETTLED}")


def follow(browser, words):
    with browser.leaving():
        browser.find_element("link text", words).click()


@contextmanager
def another_tab(browser, url):
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    try:
        browser.get(url)
        yield
    finally:
        browser.close()
        browser.switch_to.window(first)


def test_each_click_counts_and_a_double_click_on_order_charges_the_total_once(browser, shop):
    add_one_more(browser)
    sees(browser, "pay $6.00")
    add(browser, "cocoa")
    sees(browser, "pay $9.50")
    browser.double_click(shop.network, "#order")
    sees(browser, "Total\t$9.50")
    sees(browser, "We have emailed your receipt")
    assert not browser.find_elements("css selector", "[role=status]")
    follow(browser, "Back to the shop")
    add(browser, "coffee")
    sees(browser, "pay $4.00")
    browser.send("#order")
    assert (browser.one("h1").text, charged(shop)) == ("Order 2", [950, 400])


def test_back_to_a_cart_that_is_fetched_again_leads_to_the_first_receipt(browser, shop):
    browser.send("#order")
    browser.back()
    sees(browser, "You have ordered this cart")
    assert not browser.find_elements("css selector", "button")
    follow(browser, "See its receipt")
    assert (browser.one("h1").text, charged(shop)) == ("Order 1", [300])


@pytest.mark.parametrize("seconds", [65, 2 * 86400], ids=["after the cookies", "after the key"])
def test_a_late_retry_gets_the_receipt(browser, shop, seconds):
    with shop.network.losing_answers():
        browser.send("#order")
    # In place of a wait, all that has expired by then is taken out of the store.
    database.execute("DELETE FROM idem_keys WHERE expires_at < datetime('now', ?)", f"+{seconds} seconds", app=shop)
    browser.refresh()
    sees(browser, "We have emailed your receipt")
    assert ("already ordered" in browser.one("main").text) == (seconds > 86400)
    assert (browser.one("h1").text, charged(shop)) == ("Order 1", [300])


def test_a_cart_that_another_tab_has_ordered_gets_a_notice(browser, shop):
    with another_tab(browser, shop.url):
        browser.send("#order")
    browser.send("#order")
    sees(browser, "You had already ordered this cart")
    assert (browser.one("h1").text, charged(shop)) == ("Order 1", [300])


def test_a_cart_that_another_tab_has_ordered_takes_no_more(browser, shop):
    with another_tab(browser, shop.url):
        browser.send("#order")
    add(browser, "coffee")
    sees(browser, "nothing can be added")
    follow(browser, "See its receipt")
    assert "coffee" not in browser.one("main").text


def test_what_another_tab_adds_stays_and_is_not_charged_unseen(browser, shop):
    with another_tab(browser, shop.url):
        add(browser, "coffee")
        sees(browser, "pay $7.00")
    browser.send("#order")
    sees(browser, "Your cart has changed")
    assert ("coffee" in browser.one("#cart").text, charged(shop)) == (True, [])
    browser.send("#order")
    assert charged(shop) == [700]


def test_on_a_slow_link_add_and_one_more_both_count(browser, shop):
    with shop.network.holding() as held:
        add(browser, "coffee")
        wait_until(held.is_set)
        add_one_more(browser)
    sees(browser, "pay $10.00")
    add_one_more(browser)
    sees(browser, "pay $13.00")
    browser.send("#order")
    assert charged(shop) == [1300]


def test_a_failed_email_still_gives_the_receipt(browser, shop):
    shop.failing = "/emails"
    browser.send("#order")
    sees(browser, "You have paid.\nWe can't confirm that your email was sent")
    follow(browser, "Back to the shop")
    sees(browser, "Your cart is empty")
    assert charged(shop) == [300]


def test_the_receipt_waits_for_a_payment_that_the_resumer_confirms(browser, shop):
    shop.failing = "/charges"
    browser.send("#order")
    sees(browser, "Your payment is not confirmed yet")
    shop.failing = None
    with shop.app_context():
        assert [key.state for key in idem.resume(now=True)] == ["done"]
    browser.refresh()
    sees(browser, "You have paid.\nWe have emailed your receipt")
    assert charged(shop) == [300]


def test_a_slow_card_is_pending_until_the_receipt_reloads_itself(browser, shop, monkeypatch):
    monkeypatch.setattr(provider, "SLOW_SECONDS", 3600)
    browser.one("[value=slow]").click()
    browser.send("#order")
    sees(browser, "Your payment is not confirmed yet")
    monkeypatch.setattr(provider, "SLOW_SECONDS", 0)
    with shop.app_context():
        idem.resume(now=True)
    sees(browser, "You have paid")
    assert charged(shop) == [300]


@pytest.mark.parametrize("way_back", ["link", "Back"])
def test_a_declined_card_keeps_the_cart_for_another_card(browser, shop, way_back):
    browser.one("[value=declined]").click()
    add_one_more(browser)  # The choice of card must outlast a change to the cart.
    sees(browser, "pay $6.00")
    browser.send("#order")
    sees(browser, "Your card was declined")
    assert charged(shop) == []
    if way_back == "link":
        follow(browser, "Back to your cart")
    else:
        browser.back()
    sees(browser, "Order 1, $6.00, declined")
    browser.one("[value=accepted]").click()
    browser.send("#order")
    sees(browser, "You have paid")
    assert charged(shop) == [600]


def test_a_line_can_be_lowered_and_removed_and_says_when_it_is_full(browser, shop):
    database.execute("UPDATE lines SET quantity = 98", app=shop)
    add_one_more(browser)
    sees(browser, "99 \N{MULTIPLICATION SIGN} tea is the most")
    add_one_more(browser)
    browser.one("#fewer-tea").click()
    sees(browser, "pay $294.00")
    assert "the most" not in browser.one("#cart").text
    browser.one("#remove-tea").click()
    sees(browser, "Your cart is empty")
    add(browser, "tea")
    sees(browser, "pay $3.00")
    browser.one("#fewer-tea").click()
    sees(browser, "Your cart is empty")


def test_enter_on_one_more_keeps_its_focus(browser, shop):
    browser.execute_script("document.getElementById('more-tea').focus()")
    for dollars in (6, 9, 12):
        browser.switch_to.active_element.send_keys(Keys.ENTER)
        sees(browser, f"pay ${dollars}.00")


def test_presses_that_wait_in_the_queue_all_count(browser, shop):
    with shop.network.holding() as held:
        add_one_more(browser)
        wait_until(held.is_set)
        browser.switch_to.active_element.send_keys(Keys.ENTER * 2)
        ActionChains(browser).double_click(browser.one("#more-tea")).perform()
    sees(browser, "pay $18.00")


def test_the_shop_works_without_javascript(browser, shop):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        browser.refresh()
        for button in ("#add-coffee", "#add-coffee", "#more-coffee", "#fewer-coffee", "#remove-tea", "#order"):
            browser.send(button)
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert charged(shop) == [800]


def test_after_a_lost_answer_the_cart_is_shown_as_it_is_and_the_next_press_counts(browser, shop):
    with shop.network.losing_answers():
        add(browser, "tea")
        wait_until(lambda: shop.network.losses < 98)  # Chromium's own second try is lost too.
    sees(browser, "pay $6.00")
    assert not browser.one("#problem").is_displayed()
    add(browser, "tea")
    sees(browser, "pay $9.00")


def test_when_no_answer_ever_comes_the_page_says_so_and_another_try_counts_once(browser, shop):
    with shop.network.losing_answers():
        add_one_more(browser)
        sees(browser, "We can't tell whether your last change was saved")
    add_one_more(browser)
    sees(browser, "pay $6.00")
    assert not browser.one("#problem").is_displayed()


@pytest.mark.parametrize("button", ["#order", "#more-tea"])
def test_without_cookies_the_visitor_is_told_that_the_session_has_ended(browser, shop, button):
    browser.delete_all_cookies()
    browser.send(button)
    sees(browser, "Your session has ended")
    follow(browser, "Start a new cart")
    sees(browser, "Your cart is empty")
    assert charged(shop) == []
