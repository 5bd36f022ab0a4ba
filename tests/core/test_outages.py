"""What a failing store costs the log, and the store itself."""

import time
from unittest.mock import Mock

import pytest
from freezegun import freeze_time

from flask_idem.core import keeper
from flask_idem.core.outages import Outages


def test_an_outage_logs_its_start_a_summary_and_its_end(caplog):
    outages = Outages()
    with freeze_time() as clock:
        for _ in range(200):
            outages.failed("POST pay", "insert", ConnectionError("refused\nsecret"))
            clock.tick(0.25)
    outages.recovered()
    assert caplog.messages == [
        "POST pay met a failed insert in the store: ConnectionError('refused')",
        "POST pay met a failed insert in the store: ConnectionError('refused')"
        " 119 more calls failed since the last report.",
        "The store takes writes again. 79 more calls failed since the last report.",
    ]


def test_a_store_that_fails_and_recovers_by_turns_is_as_quiet(caplog):
    outages = Outages()
    with freeze_time():
        for _ in range(100):
            outages.failed("POST pay", "insert", ConnectionError())
            outages.recovered() if outages.open else None
    assert len(caplog.messages) == 2


def test_a_short_outage_soon_after_another_is_logged_in_the_end(caplog):
    outages = Outages()
    with freeze_time() as clock:
        for _ in range(2):
            outages.failed("POST pay", "insert", ConnectionError())
            outages.recovered()
        clock.tick(31)
        assert outages.open
        outages.recovered()
    assert (outages.open, caplog.messages[2:]) == (
        False,
        ["The store takes writes again. 1 more calls failed since the last report."],
    )


@pytest.mark.parametrize(("chores", "most_tries"), [(1, 35), (500, 100)])
def test_failing_chores_back_off_together_and_all_run_once_the_store_is_back(chores, most_tries):
    backlog, write = keeper.Backlog(), Mock(side_effect=ConnectionError, return_value=None)
    with freeze_time() as clock:
        for _ in range(chores):
            backlog.add(keeper.PendingWrite(write, time.monotonic() + 3600))
        for _ in range(100):
            backlog.work()
            clock.tick(0.2)
        assert 0 < write.call_count < most_tries
        write.side_effect = None
        clock.tick(1)
        backlog.work()
    assert backlog.count == 0
