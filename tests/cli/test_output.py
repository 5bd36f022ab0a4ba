"""Whatever a workflow may hold can be printed as JSON."""

import json
from datetime import date

import pytest

from flask_idem import WorkflowPending
from tests.functions.market import Market


@pytest.mark.parametrize(
    ("key", "text"),
    [(None, "null"), (True, "true"), ((1, 2), "[1, 2]"), (7, "7"), (date(2027, 1, 5), "2027-01-05")],
)
def test_a_dicts_keys_become_text(key, text):
    market = Market()
    charge = market.step("charge", repeatable=True)
    tally = market.idem.workflow("tally")(lambda order: charge() and [{key: order}])
    market.down = {"charge"}
    for order in range(3):
        with pytest.raises(WorkflowPending):
            tally(order)
    market.down = set()
    expected = [[{text: order}] for order in range(3)]

    resumed = market.cli("resume", "--now", "--json", "--concurrency", "1")
    assert [json.loads(line)["result"] for line in resumed.stdout.splitlines()] == expected
    listed = json.loads(market.cli("list", "--state", "done", "--json").stdout)
    assert sorted((row["result"] for row in listed), key=str) == expected
