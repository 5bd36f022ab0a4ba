"""What version 0.3.0 left half-done is finished, with the same derived keys."""

import shutil
import subprocess
import sys

import pytest

from tests.support.processes import wait_until
from tests.support.releases import code_of

from . import upgraded_app
from .upgraded_app import build

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    folder = code_of("0.3.0", tmp_path_factory)
    shutil.copy(upgraded_app.__file__, folder)
    return folder


@pytest.fixture
def old(old_code, tmp_path):
    """``old("post()", "kill")`` has version 0.3.0 do that, and returns what it printed."""

    def run(action, trouble=None):
        script = f"import upgraded_app; shop = upgraded_app.build({str(tmp_path)!r}, {trouble!r}); shop.{action}"
        result = subprocess.run([sys.executable, "-c", script], cwd=old_code, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run


def assert_charged_under_one_key(shop):
    reserve, charge, again = shop.calls()
    assert (reserve[0], charge[0], again) == ("reserve", "charge", charge)


@pytest.mark.parametrize("call", ["post()", "buy()"])
def test_a_killed_workflow_is_resumed(old, tmp_path, call):
    old(call, "kill")
    shop = build(tmp_path)
    [key] = wait_until(lambda: shop.idem.resume(now=True))
    assert key.result == "paid"
    assert (shop.post().text if call == "post()" else shop.buy()) == "paid"
    assert_charged_under_one_key(shop)


@pytest.mark.parametrize("call", ["post()", "buy()"])
def test_one_that_raised_counts_as_seen_and_is_kept_for_its_retry(old, tmp_path, call):
    old(call, "error")
    shop = build(tmp_path)
    assert shop.idem.resume(now=True) == []
    [key] = (key for key in shop.idem.keys(None) if key.path == "checkout")
    assert (key.failure_was_seen, key.expires_in) == (True, None)
    assert (shop.post().text if call == "post()" else shop.buy()) == "paid"
    assert_charged_under_one_key(shop)


def test_functions_are_found_under_their_older_names_and_fingerprints(old, tmp_path):
    old("refund(); shop.ship()")
    shop = build(tmp_path)
    assert (shop.refund(), shop.ship(), len(shop.calls())) == ("refund", "ship", 2)


def test_an_old_worker_does_not_run_what_a_new_one_has_run(old, tmp_path):
    shop = build(tmp_path)
    shop.refund()
    shop.ship()
    assert "IdempotencyError" in old("refund()")
    assert "IdempotencyError" in old("ship()")
    assert len(shop.calls()) == 2


def test_models_with_other_set_fields_are_other_calls(tmp_path):
    shop = build(tmp_path)
    for _ in range(2):
        shop.refund()
        shop.refund(email=None)
    assert len(set(shop.calls())) == len(shop.calls()) == 2
