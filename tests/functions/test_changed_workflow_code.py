"""Workflows that are open while their code changes."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, make_dataclass

import pytest

from flask_idem import ConfigurationError, StepError, WorkflowPending, current_claim, signals, step
from flask_idem.testing import crash
from tests.support.gunicorn import ROOT
from tests.support.processes import wait_until

from .market import Market


def deploy(before, body=None, name="sale"):
    """New code on the same store and provider. Its workflow is ``body(steps, order)``."""
    market = Market(before and before.store)
    if before:
        market.calls, market._by_key = before.calls, before._by_key
    steps = {name: market.step(name, repeatable=True) for name in ("charge", "check", "ship")}

    def sell(order: int) -> str:
        (body or usual)(steps, order)
        return "sold"

    market.sell = market.idem.workflow(name, max_attempts=2)(sell)
    return market


def usual(steps, order):
    steps["charge"](order)
    steps["ship"](order)


def with_a_check(steps, order):
    steps["charge"](order)
    steps["check"](order)
    steps["ship"](order)


def with_a_patch(steps, order):
    steps["charge"](order)
    if current_claim.patched("check"):
        steps["check"](order)
    steps["ship"](order)


def redeclared(function):
    def change(old):
        market = Market(old.store)
        market.idem.workflow("sale")(function)
        return market

    return change


def new_type(order: str): ...
def new_parameter(order: int, coupon: str): ...
def lost_parameter(): ...
def new_result(order: int):
    def charge(*arguments) -> int: ...

    step(charge, name="charge")(order)


MISFITS = {
    "took the step 'ship' where this one takes 'check'": lambda old: deploy(old, with_a_check),
    "'charge' with other arguments": lambda old: deploy(old, lambda steps, order: steps["charge"](order + 1)),
    "ended before the step 'ship'": lambda old: deploy(old, lambda steps, order: steps["charge"](order)),
    "It raised ZeroDivisionError": lambda old: deploy(old, lambda steps, order: 1 / 0),
    "No workflow is named 'sale'": lambda old: deploy(old, name="renamed"),
    "Its arguments no longer fit": redeclared(new_type),
    "new parameter 'coupon' has no default": redeclared(new_parameter),
    "no longer takes 'order'": redeclared(lost_parameter),
    "its result no longer loads": redeclared(new_result),
}


@pytest.fixture
def old():
    market = deploy(None)
    with crash(market.app, "inside", step="ship"):
        market.sell(1)
    return market


@pytest.mark.parametrize("reason", MISFITS)
def test_code_that_does_not_fit_harms_nothing_and_a_rollback_heals_it(clock, old, reason):
    new, reported = MISFITS[reason](old), []
    with signals.workflow_stuck.connected_to(lambda app, event: reported.append(event.reason)):
        for _ in range(5):
            clock.tick(3601)
            [key] = new.idem.resume()
            assert (key.is_stuck, reason in key.stuck_reason) == (True, True)
            result = new.cli("resume")
            assert (result.exit_code, reason in result.output, "attempt" in result.stdout) == (1, True, False)
    assert reported == ["misfit"]
    clock.tick(3601)
    assert [(key.state, key.is_stuck) for key in old.idem.resume()] == [("done", False)]
    assert (old.effects, old.cli("resume").exit_code) == (["charge", "ship"], 0)


def test_a_retry_that_does_not_fit_is_pending_and_heals_too(old):
    with pytest.raises(WorkflowPending) as pending:
        deploy(old, with_a_check).sell(1)
    assert pending.value.is_stuck
    assert (old.sell(1), old.effects) == ("sold", ["charge", "ship"])


@pytest.mark.parametrize(
    ("when", "at", "effects"),
    [
        ("inside", "charge", ["charge", "check", "ship"]),
        ("before", "ship", ["charge", "check", "ship"]),
        ("inside", "ship", ["charge", "ship"]),
        ("after", "ship", ["charge", "ship"]),
    ],
)
def test_a_patch_is_for_the_runs_that_have_not_gone_past_it(when, at, effects):
    old = deploy(None)
    with crash(old.app, when, step=at):
        old.sell(1)
    assert (deploy(old, with_a_patch).resume(), old.effects) == (["done"], effects)


@pytest.mark.parametrize("next_code", [with_a_patch, with_a_check])
def test_a_patched_run_keeps_its_answer_and_survives_the_ifs_deletion(next_code):
    patched = deploy(None, with_a_patch)
    with crash(patched.app, "inside", step="ship"):
        patched.sell(1)
    assert (deploy(patched, next_code).resume(), patched.effects) == (["done"], ["charge", "check", "ship"])


def test_the_first_answer_for_a_name_holds_throughout_the_run(old):
    answers = []

    def asking_twice(steps, order):
        answers.append(current_claim.patched("new"))
        usual(steps, order)
        answers.append(current_claim.patched("new"))
        steps["check"](order)

    new = deploy(old, asking_twice)
    new.down = {"check"}
    new.resume()
    new.resume()
    assert answers == [False] * 4


def test_a_patch_inside_a_step_is_refused_and_one_without_a_claim_is_new(market):
    with pytest.raises(StepError, match="before the step"):
        market.idem.once("job")(lambda order: step(lambda: current_claim.patched("new"), name="ask")())(1)
    assert current_claim.patched("new")


@pytest.mark.parametrize("reason", MISFITS)
def test_the_dry_run_names_the_workflow_the_cause_and_the_fix(old, reason):
    new = MISFITS[reason](old)
    result = new.cli("resume", "--dry-run")
    assert result.exit_code == 1
    assert all(part in result.output for part in ["sale: 1 would not fit", reason, "What to do", old.key("sale").id])
    [misfit] = json.loads(new.cli("resume", "--dry-run", "--json").stdout)["misfits"]
    assert misfit["ids"] == [old.key("sale").id]


@pytest.mark.parametrize("mode", ["enforce", "off"])
def test_the_dry_run_runs_nothing_and_writes_nothing(clock, mode):
    old = deploy(None)
    with crash(old.app, "after", step="ship"):
        old.sell(1)

    def with_more(steps, order):
        current_claim.note(seen=True)
        current_claim.keep()
        with_a_patch(steps, order)
        try:
            mail(order)
        finally:
            steps["check"](order)

    new = deploy(old, with_more)
    mail = new.idem.once("mail", mode=mode)(lambda order: old.calls.update(["mail"]))
    before, calls = dict(old.store.scan("")), dict(old.calls)
    result = new.cli("resume", "--dry-run")
    assert (result.exit_code, result.stdout) == (0, "This code fits 1 of the 1 open workflows.\n")
    assert (dict(old.store.scan("")), old.calls) == (before, calls)


def test_a_deploy_may_add_an_optional_field():
    def version(before, *more_fields):
        market = Market(before and before.store)
        market.Line = make_dataclass("Line", [("item", str), *more_fields])
        market.charge = market.step("charge", repeatable=True)

        def sell(line):
            return [market.charge(line), getattr(line, "gift", None)]

        sell.__annotations__ = {"line": market.Line}
        market.sell = market.idem.workflow("sale")(sell)
        market.refund = market.idem.once("refund")(lambda line: market.step("refund")())
        return market

    old = version(None)
    old.refund(old.Line("tea"))
    with crash(old.app, "after", step="charge"):
        old.sell(old.Line("tea"))
    new = version(old, ("gift", bool, False))
    assert [key.result for key in new.idem.resume(now=True)] == [["charge", False]]
    assert (new.refund(new.Line("tea")), new.effects) == ("refund", [])


@dataclass
class Coupon:
    code: str
    expired = ()

    def __post_init__(self):
        if self.code in self.expired:
            raise RuntimeError("This coupon has expired.")


def test_an_argument_that_no_longer_loads_stops_no_other_workflow_and_no_listing(market, monkeypatch):
    charge = market.step("charge", repeatable=True)

    @market.idem.workflow("sale")
    def sell(coupon: Coupon) -> str:
        return charge(coupon.code)

    for code in "old", "new":
        with crash(market.app, "before", step="charge"):
            sell(Coupon(code))
    monkeypatch.setattr(Coupon, "expired", ["old"])
    assert market.resume() == ["unknown", "done"]
    listed = json.loads(market.cli("list", "--state", "unknown", "--json").stdout)
    assert [(row["arguments"], "has expired" in row["stuck_reason"]) for row in listed] == [
        ({"coupon": {"code": "old"}}, True)
    ]


@pytest.mark.parametrize("kinds", [("once", "once"), ("workflow", "workflow"), ("once", "workflow")])
def test_two_functions_under_one_name_are_an_error_but_a_factory_may_repeat_one(market, kinds):
    def factory():
        return getattr(market.idem, kinds[0])("sale")(lambda order: "first")

    factory()
    assert factory()(1) == "first"
    with pytest.raises(ConfigurationError, match="Two different functions are named 'sale'"):
        getattr(market.idem, kinds[1])("sale")(lambda order: "second")


SCRIPT = """
import os
from flask import Flask
from flask_idem import Idempotency, step

app = Flask(__name__)
idem = Idempotency(app, store="sqlite:///" + os.path.abspath("keys.sqlite3"), lease=0.1)

class Declined(Exception):
    pass

@step
def charge():
    raise Declined

@step(repeatable=True)
def apologise():
    if "DIE" in os.environ:
        os._exit(0)

@idem.workflow("sale")
def sell(order):
    try:
        charge()
    except Declined:
        apologise()

if __name__ == "__main__":
    sell(1) if "DIE" in os.environ else print(*(key.state for key in idem.resume(now=True)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("begins_as_script", [True, False])
def test_a_script_and_its_import_have_the_same_steps_and_exceptions(tmp_path, begins_as_script):
    (tmp_path / "shop.py").write_text(SCRIPT)

    def python(*words, **variables):
        environ = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        return subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environ, capture_output=True, text=True
        ).stdout

    if begins_as_script:
        python("shop.py", DIE="1")
        assert "finished" in wait_until(lambda: python("-m", "flask", "--app", "shop", "idem", "resume", "--now"))
    else:
        python("-c", "import shop; shop.sell(1)", DIE="1")
        assert wait_until(lambda: python("shop.py").strip()) == "done"


@pytest.mark.parametrize("change", [{"reason": "returned"}, {"name": "pay_back"}])
def test_a_changed_once_call_ahead_of_a_saved_step_does_not_run_again(change):
    refunds = []

    def with_a_refund(before, name="refund", reason="cancelled"):
        market = deploy(before, lambda steps, order: (refund(order, reason), steps["ship"](order)))
        refund = market.idem.once(name)(lambda order, reason: refunds.append(order))
        return market

    old = with_a_refund(None)
    old.down.add("ship")
    with pytest.raises(WorkflowPending):
        old.sell(7)
    new = with_a_refund(old, **change)
    assert "came to the step 'ship' without this call" in new.cli("resume", "--dry-run").output
    assert new.resume() == ["unknown"]
    assert with_a_refund(old).resume() == ["done"]
    assert refunds == [7]


def test_the_dry_run_refuses_a_misspelt_name(old):
    result = old.cli("resume", "--dry-run", "--workflow", "sael")
    assert (result.exit_code, "No workflow is named 'sael'" in result.output) == (1, True)


def test_one_patch_fits_the_runs_from_before_and_during_an_unpatched_deploy(old):
    def mended(steps, order):
        steps["charge"](order)
        if current_claim.patched("fraud", adds="check"):
            steps["check"](order)
        steps["ship"](order)

    bad = deploy(old, with_a_check)
    bad.down.add("ship")
    with pytest.raises(WorkflowPending):
        bad.sell(8)
    assert deploy(old, mended).resume() == ["done", "done"]
    assert sorted(old.effects) == ["charge", "charge", "check", "ship", "ship"]
