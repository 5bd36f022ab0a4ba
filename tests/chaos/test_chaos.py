"""A short chaos run on every store, and proof that its checker can fail."""

from collections import Counter

import pytest

from tests import soak
from tests.chaos.checker import Findings, check, check_sales, mispatched
from tests.chaos.evidence import Answer, Effect, Moment, Order, Trouble, payments_due, sale_of
from tests.chaos.releases import BAD, FIRST, PATCHED, WITH_A_ROLLBACK
from tests.chaos.run import SERVERS, Plan, Result, run
from tests.support.fixtures import needing_programs

ADA, BOB = Order("ada", "k"), Order("bob", "k")
EFFECTS = [Effect(ADA, "a"), Effect(BOB, "b")]
CLAIMS = {"owner": Moment(pid=7, time=100)}
UNKNOWN = Answer(ADA, 110, 409, "outcome_unknown", owner="owner")


def short_run(mode, store, folder, kills=5, outages=3):
    with needing_programs():
        return run(Plan(mode, store, 1000, kills, outages), folder)


@pytest.mark.parametrize("store", ["sqlite", *SERVERS])
def test_nothing_runs_twice_under_faults(store, tmp_path):
    result = short_run("claim", store, tmp_path)
    assert result.problems == []
    assert 0 < result.effects < result.answers["201"]
    assert result.findings.unknown_by_failure


@pytest.mark.parametrize("store", ["sqlite", *SERVERS])
def test_a_prompt_retry_at_another_worker_gets_the_replay(store, tmp_path):
    result = short_run("claim", store, tmp_path, kills=0, outages=0)
    assert result.problems == []
    assert result.findings.prompt > 100
    assert result.answers["response_unavailable"] and result.answers["402"]


@pytest.mark.parametrize("store", ["sqlite", *SERVERS])
def test_steps_happen_once_and_are_finished_by_a_retry(store, tmp_path):
    result = short_run("steps", store, tmp_path, kills=10)
    assert result.problems == []
    assert result.killed_runs and result.effects > 4 * result.findings.keys


def test_a_loop_that_pays_under_one_key_is_found_out(tmp_path):
    with needing_programs():
        result = run(Plan("steps", "redis", requests=100, kills=0, outages=0, careless=True), tmp_path)
    # Nothing happened twice and every answer looks right, so the counts alone would pass it.
    assert list(result.findings.violations) == ["mispaid"]
    assert len(result.findings.mispaid) == result.findings.keys
    assert result.problems


@pytest.mark.parametrize("store", ["postgresql", "mariadb"])
def test_a_transaction_leaves_one_row_for_every_answer_and_no_key_unknown(store, tmp_path):
    result = short_run("transaction", store, tmp_path)
    assert result.problems == []
    assert 0 < result.effects <= result.findings.keys
    assert "outcome_unknown" not in result.answers


@pytest.mark.parametrize("store", ["sqlite", "redis", "postgresql", "mariadb"])
def test_every_sale_ends_paid_or_refunded_whether_or_not_its_client_retries(store, tmp_path):
    with needing_programs():
        result = run(Plan("workflows", store, requests=150, kills=5, outages=0), tmp_path)
    assert result.problems == []
    assert result.resumed and result.killed_resumers
    assert result.findings.paid and result.findings.refunded and result.findings.seen_to_fail


def test_a_careless_sale_is_found_out(tmp_path):
    """The first orders are fixed, and the run lasts until each open sale has had the one attempt that resumers give it.

    That attempt charges again, and gives up, where the charge fails. It pays the seller after a refund's lost reply.
    """
    result = run(Plan("workflows", "sqlite", requests=100, kills=0, outages=0, careless=True), tmp_path)
    expected = {"doubles", "unfinished", "paid_and_refunded", "charged_for_nothing", "charged_after_failure"}
    assert result.findings.violations.keys() >= expected


def run_with_deploys(folder, deploys, kills=0, **options):
    with needing_programs():
        return run(Plan("workflows", "redis", 150, kills, outages=0, deploys=deploys, **options), folder)


def test_every_sale_finishes_through_a_patch_a_bad_deploy_and_its_rollback(tmp_path):
    result = run_with_deploys(tmp_path, WITH_A_ROLLBACK, kills=4)
    assert result.problems == []
    assert result.kept_old_way and result.misfits and result.killed_resumers


@pytest.mark.parametrize(
    ("deploys", "drains"),
    [
        pytest.param((PATCHED, BAD), True, id="no rollback"),
        pytest.param(WITH_A_ROLLBACK, False, id="no code for the sales that took the bad step"),
    ],
)
def test_sales_that_a_deploy_strands_are_found_out(deploys, drains, tmp_path):
    result = run_with_deploys(tmp_path, deploys, drains=drains)
    assert result.deploys == len(deploys) and result.misfits
    # They are left open, and nothing worse.
    assert result.findings.violations.keys() - {"unanswered"} == {"unfinished", "charged_for_nothing"}


@pytest.mark.parametrize(
    ("attempts", "charged_by", "is_checked", "is_right"),
    [
        ([FIRST, PATCHED], FIRST, False, True),
        ([FIRST, PATCHED], FIRST, True, False),
        ([PATCHED], PATCHED, True, True),
        ([PATCHED], PATCHED, False, False),
        # The old code may have been killed before the charge's checkpoint, or just after it.
        ([FIRST, PATCHED], PATCHED, True, True),
        ([FIRST, PATCHED], PATCHED, False, True),
    ],
)
def test_checker_judges_who_takes_the_patched_step(attempts, charged_by, is_checked, is_right):
    effects = [Effect(ADA, "a", "fraud check")] * is_checked
    found = mispatched(effects, [(ADA, release) for release in attempts], [(ADA, charged_by)])
    assert found == ([] if is_right else [ADA])


def order_with(trouble, *, client_retries=False):
    orders = (Order("ada", f"order-{number}") for number in range(1000))
    return next(order for order in orders if sale_of(order) == (trouble, client_retries))


def violations_of_sale(order, steps, *answers, attempts=(1,)):
    effects = [Effect(order, str(number), step) for number, step in enumerate(steps.split())]
    answers = [Answer(order, 1, *answer) for answer in answers]
    return list(check_sales(answers, effects, [(order, number) for number in attempts]).violations)


PENDING, PAYMENT_FAILED = (409, "in_progress"), (200, "payment_failed")


@pytest.mark.parametrize(
    ("trouble", "steps", "answer", "violations"),
    [
        (Trouble.NONE, "create charge payout mail record", PENDING, []),
        (Trouble.NONE, "create charge refund record", PENDING, []),
        (Trouble.NONE, "create charge payout refund record", PENDING, ["paid_and_refunded"]),
        (Trouble.NONE, "create charge record", PENDING, ["charged_for_nothing"]),
        (Trouble.NONE, "create charge payout mail mail record", PENDING, ["doubles"]),
        (Trouble.NONE, "create", PENDING, ["unfinished"]),
        (Trouble.NONE, "create", PAYMENT_FAILED, ["wrong", "unfinished"]),
        (Trouble.DECLINED, "create", PAYMENT_FAILED, []),
        (Trouble.DECLINED, "create charge payout record", PENDING, []),
        (Trouble.DECLINED, "create charge payout record", PAYMENT_FAILED, ["charged_after_failure"]),
    ],
)
def test_checker_judges_how_a_sale_ended(trouble, steps, answer, violations):
    assert violations_of_sale(order_with(trouble), steps, answer) == violations


def test_checker_finds_a_retrying_buyer_without_an_answer_and_an_attempt_that_was_won_twice():
    order = order_with(Trouble.DECLINED, client_retries=True)
    assert violations_of_sale(order, "create", PENDING, PAYMENT_FAILED) == []
    assert violations_of_sale(order, "create", PENDING, attempts=(2, 2)) == ["unanswered", "won_twice"]


def test_the_same_run_without_protection_has_doubles(tmp_path):
    with needing_programs():
        result = run(Plan("off", "redis", requests=300, kills=2, outages=0), tmp_path)
    assert result.findings.doubles
    assert result.problems == []


def test_checker_accepts_retries_and_refusals_on_the_way_to_the_right_answer():
    answers = [
        Answer(ADA, 1, 0),
        Answer(ADA, 2, 503, "store_unavailable"),
        Answer(ADA, 3, 409, "in_progress"),
        UNKNOWN,
        Answer(ADA, 111, 201, receipt="a"),
        Answer(BOB, 111, 422, "view_refused"),
        Answer(BOB, 111, 409, "response_unavailable", rotated=True),
        Answer(BOB, 112, 402, receipt="b"),
        Answer(BOB, 113, 422, "key_reused", altered=True),
    ]
    assert check(answers, EFFECTS, CLAIMS, []) == Findings(keys=2)


def test_checker_finds_a_double_that_no_client_saw():
    findings = check([Answer(ADA, 1, 201, receipt="a")], [*EFFECTS, Effect(ADA, "again")], {}, [])
    assert findings.violations == {"doubles": [ADA]}


def test_checker_counts_each_step_by_itself():
    effects = [Effect(ADA, "a", "create"), Effect(ADA, "b", "charge")]
    answers = [Answer(ADA, 1, 201, receipt="a+b")]
    assert check(answers, effects, {}, []) == Findings(keys=1)
    assert check(answers, [*effects, Effect(ADA, "c", "charge")], {}, []).violations == {"doubles": [ADA]}
    assert check(answers, effects[:1], {}, []).violations == {"wrong": answers}


FIRST, SECOND, *REST = payments_due(ADA)


@pytest.mark.parametrize(
    "payments",
    [
        pytest.param([], id="nobody paid"),
        pytest.param([FIRST, *REST], id="one left out"),
        pytest.param([FIRST, FIRST, *REST], id="one paid in the place of another"),
        pytest.param([FIRST, SECOND, SECOND, *REST], id="one paid twice"),
        pytest.param([FIRST, SECOND._replace(recipient="ivy"), *REST], id="another recipient"),
        pytest.param([FIRST._replace(cents=SECOND.cents), SECOND._replace(cents=FIRST.cents), *REST], id="swapped"),
    ],
)
def test_checker_finds_a_wrong_recipient_or_amount(payments):
    answers = [Answer(ADA, 1, 201, receipt="a")]
    assert check(answers, EFFECTS, {}, [], payments=payments_due(ADA)) == Findings(keys=1)
    assert check(answers, EFFECTS, {}, [], payments=payments).violations == {"mispaid": [ADA]}


def test_checker_lets_an_unfinished_order_pay_too_few_but_nobody_wrongly():
    assert check([UNKNOWN], EFFECTS, {}, [], {ADA}, [FIRST]).violations == {}
    assert check([UNKNOWN], EFFECTS, {}, [], {ADA}, [FIRST._replace(cents=0)]).violations == {"mispaid": [ADA]}


def test_checker_takes_a_withheld_response_for_a_finished_order_unless_that_is_unknown():
    withheld = Answer(ADA, 111, 409, "response_unavailable", rotated=True)
    assert check([withheld], EFFECTS, {}, [], payments=[FIRST]).violations == {"mispaid": [ADA]}
    assert check([UNKNOWN, withheld], EFFECTS, {}, [], payments=[FIRST]).violations == {}


def test_checker_counts_the_prompt_retries_that_were_answered():
    replay, late = Answer(ADA, 1, 201, receipt="a", replayed=True), Answer(BOB, 1, 409, "in_progress", prompt=True)
    answers = [Answer(ADA, 1, 0, prompt=True), replay._replace(prompt=True), late, Answer(BOB, 2, 201, receipt="b")]
    assert check(answers, EFFECTS, {}, []) == Findings(keys=2, prompt=2, not_replayed=[late])


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(Answer(ADA, 1, 201, receipt="b"), id="another caller's response"),
        pytest.param(Answer(Order("cy", "k"), 1, 201, receipt="c"), id="success without an effect"),
        pytest.param(Answer(ADA, 1, 201, receipt="a", altered=True), id="replay to another request"),
        pytest.param(Answer(ADA, 1, 422, "key_reused"), id="the same request taken for another"),
        pytest.param(Answer(ADA, 1, 409, "response_unavailable"), id="response withheld"),
        pytest.param(Answer(ADA, 1, 409, "response_unavailable", rotated=True, prompt=True), id="withheld at once"),
        pytest.param(Answer(ADA, 1, 500), id="crash"),
    ],
)
def test_checker_finds_a_wrong_answer(answer):
    assert check([answer], EFFECTS, {}, []).violations == {"wrong": [answer]}


def test_checker_finds_a_key_that_never_got_an_answer():
    assert check([Answer(ADA, 1, 409, "in_progress")], [], {}, []).violations == {"unanswered": [ADA]}


def test_checker_excuses_an_unknown_key_whose_owner_was_killed():
    assert check([UNKNOWN], EFFECTS, CLAIMS, [Moment(7, 101)]) == Findings(keys=1, unknown_by_kill=[ADA])


def test_checker_excuses_an_unknown_key_whose_own_view_failed():
    assert check([UNKNOWN], EFFECTS, {}, [], {ADA}) == Findings(keys=1, unknown_by_failure=[ADA])
    assert check([UNKNOWN], EFFECTS, {}, [], {BOB}).violations == {"unknown_otherwise": [ADA]}


@pytest.mark.parametrize(
    ("claims", "kills"),
    [
        pytest.param(CLAIMS, [], id="no kill"),
        pytest.param(CLAIMS, [Moment(8, 101)], id="another worker"),
        pytest.param(CLAIMS, [Moment(7, 115)], id="killed once the key was already unknown"),
        pytest.param(CLAIMS, [Moment(7, 50)], id="an earlier process with the same id"),
        pytest.param({}, [Moment(7, 101)], id="owner not known"),
    ],
)
def test_checker_excuses_no_other_unknown_key(claims, kills):
    findings = check([UNKNOWN, UNKNOWN._replace(time=120)], EFFECTS, claims, kills)
    assert findings.violations == {"unknown_otherwise": [ADA]}


@pytest.mark.parametrize(
    ("mode", "findings", "requests", "kills", "problem"),
    [
        ("claim", Findings(doubles=[ADA]), 10, 2, "doubles: 1"),
        ("claim", Findings(not_replayed=[UNKNOWN]), 10, 2, "not_replayed: 1"),
        ("claim", Findings(), 9, 2, "ended early"),
        ("claim", Findings(), 10, 1, "ended early"),
        ("off", Findings(), 10, 2, "no doubles"),
    ],
)
def test_a_run_fails_on_a_violation_or_when_it_proved_nothing(mode, findings, requests, kills, problem):
    plan = Plan(mode, "redis", requests=10, kills=2, outages=0)
    (found,) = Result(plan, findings, Counter({"201": requests}), Counter(killed=kills), 0, 0, 0, 0).problems
    assert problem in found


def test_a_run_fails_when_its_deploys_proved_nothing():
    plan = Plan("workflows", "redis", requests=0, kills=0, outages=0, deploys=WITH_A_ROLLBACK)
    result = Result(plan, Findings(), Counter(), Counter(), 0, 0, 0, 0, deploys=2)
    assert result.problems == ["the run ended early", "the deploys met no open sale"]


@pytest.mark.parametrize("leak", ["memory", "threads", "descriptors", "file", "wal", "leases"])
def test_the_soak_run_notices_each_kind_of_growth(leak):
    flat = soak.Sample(1000, 40 * 2**20, 6, 20, 2**20, 8 * 2**20, 1)
    assert soak.growth([flat] * 20, "sqlite") == []
    [problem] = soak.growth([flat] * 19 + [flat._replace(**{leak: getattr(flat, leak) * 20})], "sqlite")
    assert problem.startswith(f"{leak} grew")
