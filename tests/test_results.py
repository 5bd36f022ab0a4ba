"""A result comes back as it was, or the call fails loudly."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from flask import Flask
from markupsafe import Markup

from flask_idem import Idempotency, ResultError

MARCH = datetime(2027, 3, 1, 0, 30, tzinfo=timezone(timedelta(hours=9)))
T = TypeVar("T")
Cents = NewType("Cents", int)


class Reason(Enum):
    FUNDS = "funds"


class Level(IntEnum):
    HIGH = 2


@dataclass
class Outcome:
    id: int


@dataclass
class Declined(Outcome):
    reason: Reason = Reason.FUNDS
    fee: Decimal = Decimal("0.50")


@dataclass
class Disputed(Outcome):
    pass


@dataclass(frozen=True, slots=True)
class Refund:
    id: int
    at: datetime | None = None
    tags: frozenset[str] = field(default_factory=frozenset)


@dataclass
class Batch:
    first: Outcome
    last: Declined


class Charge(msgspec.Struct):
    id: int


class LateCharge(Charge):
    days: int = 1


class Point(NamedTuple):
    x: int
    at: datetime


class Totals(TypedDict):
    outcome: Outcome


class Receipt(pydantic.BaseModel):
    id: UUID = pydantic.Field(UUID(int=7), alias="ID")
    at: datetime = MARCH
    total: Decimal = Decimal("1.10")


class Invoice(Receipt):
    due: date = date(2027, 4, 1)


class Folder(pydantic.BaseModel):
    receipt: Receipt


class Page(pydantic.BaseModel, Generic[T]):
    item: T = pydantic.Field(validation_alias="in", serialization_alias="out")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Patch(msgspec.Struct):
    at: datetime
    count: int | msgspec.UnsetType = msgspec.UNSET


class Column(str):
    pass


class Row:
    pass


@pytest.fixture
def once():
    """``once(annotation, value)`` is a function that runs once, and returns that."""

    def build(annotation, value):
        def function(number):
            build.runs += 1
            return value

        function.__annotations__ = {"return": annotation}
        return idem.once("function")(function)

    app = Flask("shop")
    idem, build.runs = Idempotency(app, store="memory://"), 0
    with app.app_context():
        yield build


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Outcome, Outcome(1)),
        (Outcome, Declined(1)),
        (Outcome, Disputed(1)),
        (Optional[Outcome], Declined(1)),  # noqa: UP045
        (Outcome | Refund, Refund(1, MARCH, frozenset("a"))),
        (Outcome | Refund | None, None),
        (dict[str, list[Outcome]], {"a": [Outcome(1), Declined(2)]}),
        (tuple[Outcome, ...], (Declined(1), Outcome(2))),
        (Batch, Batch(Declined(1), Declined(2))),
        (Totals, {"outcome": Declined(1)}),
        (Charge, LateCharge(1)),
        (Point, Point(1, MARCH)),
        (int, Level.HIGH),
        (datetime, MARCH),
        (datetime, MARCH.replace(tzinfo=None)),
        (datetime, MARCH.astimezone(timezone.utc)),
        (datetime, datetime(2027, 10, 31, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/London"))),
        (Any, {"at": [MARCH]}),
        (Any, [1, {"lines": [{"sku": "a"}, {MARCH: 1}]}]),
        (Any, [None, True, 1.0, b"a", {1: [], "b": {}}]),
        (dict[date, datetime], {date(2027, 1, 1): MARCH}),
        (tuple[Cents, Literal["a"], Annotated[datetime, "when"]], (1, "a", MARCH)),
        (Receipt, Receipt(ID=UUID(int=8))),
        (Receipt, Invoice()),
        (Page[int], Page(**{"in": 1})),
        (Patch, Patch(MARCH)),
        (Patch, Patch(MARCH.replace(tzinfo=None))),
        (Iterable[int], [1]),
        (list[Receipt | Outcome], [Outcome(1), Folder(receipt=Receipt()).receipt]),
    ],
    ids=repr,
)
def test_a_result_comes_back_as_it_was(once, annotation, value):
    function = once(annotation, value)
    for result in function(1), function(1):
        assert result == value
        # Pydantic has its own class for an offset.
        assert repr(result).replace("TzInfo(32400)", repr(MARCH.tzinfo)) == repr(value)
    assert once.runs == 1


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (dict[str, int], {Column("total"): 1}, {"total": 1}),
        (Any, {Column("total"): (Decimal(1), MARCH)}, {"total": ["1", MARCH]}),
        (Any, Declined(1), {"id": 1, "reason": "funds", "fee": "0.50"}),
        (Any, Receipt(), {"id": str(UUID(int=7)), "at": MARCH.isoformat(), "total": "1.10"}),
        (dict, defaultdict(int, a=1), {"a": 1}),
        (Outcome, {"id": 1}, Outcome(1)),
    ],
)
def test_what_the_annotation_leaves_open_is_plain_data(once, annotation, value, expected):
    function = once(annotation, value)
    assert repr([function(1), function(1)]) == repr([expected] * 2)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, Markup("<b>")),
        (Any, Markup("<b>")),
        (Any, [{"sku": "a"}, {"notes": [Markup("<b>")]}]),
        (dict[str, int], defaultdict(int)),
        (date, MARCH.replace(tzinfo=None)),
        (Outcome | Refund, Charge(1)),
        (Any, Login(password="secret")),
        (Folder, Folder(receipt=Invoice())),
    ],
)
def test_a_result_that_would_change_fails_loudly(once, annotation, value):
    with pytest.raises(ResultError, match="can't be stored"):
        once(annotation, value)(1)


CYCLE = """
import sys
from flask_idem.core.steps.results import Codec
sys.setrecursionlimit(100_000)
cycle = []
cycle.append(cycle)
Codec(lambda: None, "the function").round_trip(cycle, 99)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Every call takes room on the C stack there.")
def test_a_cycle_is_an_error_and_no_crash_under_a_high_recursion_limit():
    result = subprocess.run([sys.executable, "-c", CYCLE], capture_output=True, text=True, timeout=120)
    assert "ResultError: The result of the function can't be stored" in result.stderr


@pytest.mark.parametrize("annotation", [Row, list[Row], Row | None, Login, "Missing"])
def test_an_annotation_that_cannot_work_is_an_error_before_anything_runs(once, annotation):
    with pytest.raises(ResultError, match="return annotation"):
        once(annotation, None)(1)
    assert once.runs == 0
