from uuid import uuid4

import pytest

from flask_idem.testing import every_crash
from tests.functions.market import Market


@pytest.mark.parametrize("down", [set(), {"pay_out"}, {"mail"}], ids=str)
@pytest.mark.parametrize("caller", ["a view", "a script"])
def test_a_sound_workflow_passes(market, down, caller):
    sell = market.sale(retry_for=None)
    market.view(lambda: sell(1))
    market.down = down
    every_crash(market.app, market.post if caller == "a view" else lambda: sell(1))
    assert market.effects.count("charge") == 1 + 3 * (4 if caller == "a view" else 3)


def test_it_works_on_every_store(store_url):
    market = Market(store_url)
    sell = market.sale()
    every_crash(market.app, lambda: sell(1))
    assert market.effects.count("charge") == 10


def test_it_tries_each_call_of_a_step_and_finds_an_argument_that_changes(market):
    pay = market.step("pay", repeatable=True)
    market.view(lambda: [pay("ann"), pay(uuid4())])
    with pytest.raises(AssertionError) as failure:
        every_crash(market.app, market.post)
    points = [line.partition(":")[0] for line in str(failure.value).splitlines()[1:]]
    assert points == ["- inside step 2, 'pay'", "- after step 2, 'pay'"]
    assert "with other arguments" in str(failure.value)


@pytest.mark.parametrize(
    ("options", "resumable", "cause"),
    [({}, True, "'pay' was cut off"), ({"repeatable": True}, False, "resumable=True")],
)
def test_it_says_why_a_run_is_not_finished(market, options, resumable, cause):
    pay = market.step("pay", **options)
    market.view(lambda: pay(), resumable=resumable)
    with pytest.raises(AssertionError, match=cause):
        every_crash(market.app, market.post)


def test_it_fails_where_there_is_nothing_to_crash(market):
    market.view(lambda: "ok")
    with pytest.raises(AssertionError, match="took no step"):
        every_crash(market.app, market.post)
