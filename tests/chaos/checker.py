"""Compares what the clients saw with the side effects."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from .evidence import Answer, Effect, Moment, Order, Payment, Trouble, payments_due, sale_of
from .releases import FIRST

_PASSING = {
    (0, ""),
    (409, "in_progress"),
    (503, "store_unavailable"),
    (500, "view_failed"),
    (502, "view_failed"),
    (422, "view_refused"),
}
_UNKNOWN = (409, "outcome_unknown")
_PAYMENT_FAILED = (200, "payment_failed")


def is_passing(answer: Answer) -> bool:
    """Whether a client tries again after it."""
    return (answer.status, answer.reason) in _PASSING


@dataclass
class Findings:
    keys: int = 0
    unknown_by_kill: list[Order] = field(default_factory=list)
    #: Left unknown by a view that failed without calling ``release()``.
    unknown_by_failure: list[Order] = field(default_factory=list)
    #: The prompt retries that were answered, and those that did not get the replay, which only an outage excuses.
    prompt: int = 0
    not_replayed: list[Answer] = field(default_factory=list)
    #: How many sales ended in each way.
    paid: int = 0
    refunded: int = 0
    seen_to_fail: int = 0
    # The rest are violations.
    doubles: list[Order] = field(default_factory=list)
    #: Paid the wrong recipient or amount, or answered with success while a payment was missing.
    mispaid: list[Order] = field(default_factory=list)
    wrong: list[Answer] = field(default_factory=list)
    unknown_otherwise: list[Order] = field(default_factory=list)
    unanswered: list[Order] = field(default_factory=list)
    #: Workflows that lack an effect, by their order, or that the store doesn't have as done, by their id.
    unfinished: list[Order | str] = field(default_factory=list)
    #: Two processes both made the same attempt at a workflow.
    won_twice: list[Order] = field(default_factory=list)
    paid_and_refunded: list[Order] = field(default_factory=list)
    charged_for_nothing: list[Order] = field(default_factory=list)
    charged_after_failure: list[Order] = field(default_factory=list)
    #: Took the patched step though it had gone past that place, or left it out though it was new.
    mispatched: list[Order] = field(default_factory=list)

    @property
    def violations(self) -> dict[str, list]:
        names = ("doubles", "mispaid", "wrong", "unknown_otherwise", "unanswered", "unfinished", "won_twice")
        names += ("paid_and_refunded", "charged_for_nothing", "charged_after_failure", "mispatched")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


def check(
    answers: list[Answer],
    effects: list[Effect],
    exposures: Mapping[str | Order, Moment],
    kills: list[Moment],
    failures: Container[Order] = (),
    payments: Iterable[Payment] | None = None,
) -> Findings:
    """``answers`` are in the order of their arrival.

    ``exposures`` says whose death, from when on, would leave a key unknown: by the owner of a claim, or by the order.
    ``payments`` are those that the provider made, in a run whose view pays.
    """
    receipts: dict[Order, set[str]] = defaultdict(set)
    for effect in effects:
        receipts[effect.order].add(effect.receipt)
    counts = Counter((effect.order, effect.step) for effect in effects)
    findings = Findings(doubles=list(dict.fromkeys(order for (order, _), count in counts.items() if count > 1)))
    if payments is not None:
        findings.mispaid = _mispaid(answers, payments)

    last: dict[Order, Answer] = {}
    unknown_since: dict[tuple[Order, str], float] = {}
    for answer in answers:
        if not _is_right(answer, receipts[answer.order]):
            findings.wrong.append(answer)
        if not answer.altered:
            last[answer.order] = answer
        if (answer.status, answer.reason) == _UNKNOWN:
            unknown_since.setdefault((answer.order, answer.owner), answer.time)
        if answer.prompt and answer.status:
            findings.prompt += 1
            if not answer.replayed:
                findings.not_replayed.append(answer)

    findings.keys = len(last)
    for order, answer in last.items():
        if is_passing(answer):
            findings.unanswered.append(order)
        elif (answer.status, answer.reason) == _UNKNOWN:
            exposure = exposures.get(order) or exposures.get(answer.owner)
            if order in failures:
                findings.unknown_by_failure.append(order)
            elif _was_killed(exposure, unknown_since[order, answer.owner], kills):
                findings.unknown_by_kill.append(order)
            else:
                findings.unknown_otherwise.append(order)
    return findings


def check_sales(answers: list[Answer], effects: list[Effect], attempts: list[tuple[Order, int]]) -> Findings:
    """A sale that began is owed all of its effects, unless it was declined. Only a mail may be missing."""
    failures = [answer for answer in answers if (answer.status, answer.reason) == _PAYMENT_FAILED]
    findings = check([answer for answer in answers if answer not in failures], effects, {}, [])
    seen_to_fail = {answer.order for answer in failures}
    begun = {order for order, _ in attempts}
    made: dict[Order, set[str]] = defaultdict(set)
    for effect in effects:
        made[effect.order].add(effect.step)

    findings.keys, findings.seen_to_fail = len(begun), len(seen_to_fail)
    findings.wrong += [answer for answer in failures if sale_of(answer.order).trouble is not Trouble.DECLINED]
    findings.unanswered = [
        order for order in findings.unanswered if sale_of(order).client_retries and order not in seen_to_fail
    ]
    findings.won_twice = [order for (order, _), count in Counter(attempts).items() if count > 1]
    for order in sorted(begun):
        steps = made[order]
        is_paid, is_refunded = "payout" in steps, "refund" in steps
        findings.paid += is_paid
        findings.refunded += is_refunded
        if is_paid and is_refunded:
            findings.paid_and_refunded.append(order)
        if "charge" in steps and not (is_paid or is_refunded):
            findings.charged_for_nothing.append(order)
        if "charge" in steps and order in seen_to_fail:
            findings.charged_after_failure.append(order)
        was_declined = sale_of(order).trouble is Trouble.DECLINED and steps == {"create"}
        if not (was_declined or steps >= {"create", "charge", "record"}):
            findings.unfinished.append(order)
    return findings


def mispatched(
    effects: list[Effect], attempts: list[tuple[Order, str]], charges: list[tuple[Order, str]]
) -> list[Order]:
    """``attempts`` and ``charges`` name the release that made each. The fraud check comes before the charge."""
    checked = {effect.order for effect in effects if effect.step == "fraud check"}
    met_old_code = {order for order, release in attempts if release == FIRST}
    went_past = {order for order, release in charges if release == FIRST}
    new = {order for order, _ in charges} - met_old_code
    return sorted((went_past & checked) | (new - checked))


def _mispaid(answers: list[Answer], payments: Iterable[Payment]) -> list[Order]:
    paid: dict[Order, Counter[Payment]] = defaultdict(Counter)
    for payment in payments:
        paid[payment.order][payment] += 1
    # A rotated API key is refused in the same words whether the order is finished or was left unknown.
    withheld = {each.order for each in answers if each.reason == "response_unavailable"}
    unknown = {each.order for each in answers if each.reason == "outcome_unknown"}
    finished = {each.order for each in answers if each.status in (201, 402)} | (withheld - unknown)
    mispaid = []
    for order in sorted({*paid, *finished}):
        due = Counter(payments_due(order))
        if paid[order] - due or (order in finished and due - paid[order]):
            mispaid.append(order)
    return mispaid


def _is_right(answer: Answer, receipts: set[str]) -> bool:
    if answer.altered:
        return is_passing(answer) or (answer.status, answer.reason) == (422, "key_reused")
    if answer.status in (201, 402):
        return receipts.issuperset(answer.receipt.split("+"))
    if (answer.status, answer.reason) == (409, "response_unavailable"):
        return answer.rotated and not answer.prompt
    return is_passing(answer) or (answer.status, answer.reason) == _UNKNOWN


def _was_killed(claim: Moment | None, unknown_since: float, kills: list[Moment]) -> bool:
    # Nearly every worker is killed sooner or later, so only a kill before the key turned unknown explains it.
    # One from well before the claim hit an earlier process with the same id.
    return claim is not None and any(pid == claim.pid and claim.time - 1 < at < unknown_since for pid, at in kills)
