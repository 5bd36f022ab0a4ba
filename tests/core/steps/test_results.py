"""A result comes back as it was, or the call fails loudly."""

import subprocess
import sys
import threading
from collections import defaultdict, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field, make_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from flask import Flask
from markupsafe import Markup

from flask_idem import Idempotency, ResultError
from flask_idem.core.steps.results import UNFIT, Codec

LONDON = ZoneInfo("Europe/London")
JUNE = datetime(2027, 6, 1, 9, tzinfo=LONDON)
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


@dataclass
class Bill:
    cents: int
    lines: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.cents += 500
        self.lines.append("fee")


@dataclass
class LabelledBill(Bill):
    def __post_init__(self):
        super().__post_init__()
        self.label = f"{self.cents} cents"
        self.lock = threading.Lock()


@attrs.frozen
class AttrsBill:
    cents: int = attrs.field(converter=lambda cents: cents + 1)

    def __attrs_post_init__(self):
        object.__setattr__(self, "cents", self.cents + 500)


class StructBill(msgspec.Struct, frozen=True, rename="camel"):
    total_cents: int

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "total_cents", self.total_cents + 500)


@dataclass
class Discounted:
    bill: Bill

    def __post_init__(self):
        self.bill.cents -= 100


class Address(pydantic.BaseModel, frozen=True):
    city: str | None = None
    street: str | None = None


class Profile(pydantic.BaseModel, extra="allow"):
    name: str | None = None
    token: UUID = pydantic.Field(default_factory=uuid4)
    site: pydantic.HttpUrl | None = None
    home: Address = Address()
    others: dict[str, tuple[Address, ...]] = {}
    visited: frozenset[Address] = frozenset()
    times: list[datetime] = []
    notes: dict[str, Any] = {}


class Fee(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda cents: cents + 500)]
    bill: Bill | None = None


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl
    price: Decimal


def codec_for(annotation):
    def function(): ...

    function.__annotations__ = {"return": annotation}
    return Codec(function, "the function")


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
        (Any, Decimal("15.0")),
        (Any, [UUID(int=7), date(2027, 1, 1), time(9), MARCH.replace(tzinfo=None), timedelta(-1, 2, 3)]),
        (Any, [time(9, tzinfo=LONDON), time(9, tzinfo=timezone.utc), datetime(2027, 3, 28, 1, 30, tzinfo=LONDON)]),
        (Any, ((1, 2), {3}, frozenset({(4,)}), bytearray(b"a"))),
        (Any, {(1, 2): Reason.FUNDS, Decimal(1): None}),
        (dict, {"total": Decimal(15)}),
        (list, [(Decimal(15),)]),
        (dict[str, Any], {"on": date(2027, 1, 1)}),
        (Iterable[int], (1,)),
        (str, Decimal(15)),
        (str, Reason.FUNDS),
        (list[int], (1, 2)),
        (float, 2**60 + 1),
        (Totals, {"outcome": Outcome(1), "more": 2}),
        (TypedDict("Total", {"cents": int}), {"cents": 1, "more": 2}),
        (Declined, Declined(1, fee="0.50")),
        (Bill, Bill(1000)),
        (dict[str, list[Bill]], {"a": [Bill(1000)]}),
        (Discounted, Discounted(Bill(1000))),
        (AttrsBill, AttrsBill(1000)),
        (StructBill, StructBill(1000)),
        (frozenset[StructBill], frozenset({StructBill(1000)})),
        (Fee, Fee(cents=1000, bill=Bill(1000))),
        (Receipt, Receipt(at=JUNE)),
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
        (Any, {Column("total"): (Decimal(1), MARCH)}, {"total": (Decimal(1), MARCH)}),
        (Any, Declined(1), {"id": 1, "reason": Reason.FUNDS, "fee": Decimal("0.50")}),
        (Any, Receipt(), {"id": UUID(int=7), "at": MARCH, "total": Decimal("1.10")}),
        (Any, Link(url="https://a.example", price=1), {"url": "https://a.example/", "price": Decimal(1)}),
        (Any, StructBill(1000), {"totalCents": 1500}),
        (Any, Patch(MARCH), {"at": MARCH}),
        (Any, [Point(1, MARCH), Level.HIGH], [(1, MARCH), 2]),
        (dict, defaultdict(int, a=1), {"a": 1}),
    ],
)
def test_what_the_annotation_leaves_open_is_plain_data(once, annotation, value, expected):
    function = once(annotation, value)
    assert repr([function(1), function(1)]) == repr([expected] * 2)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Outcome, {"id": 1}, Outcome(1)),
        (Outcome, {"id": 1, "object": "charge"}, Outcome(1)),
        (Declined, {"id": 1, "fee": Decimal(2)}, Declined(1, fee=Decimal(2))),
        (Declined, Declined(1, fee=2), Declined(1, fee=Decimal(2))),
        (tuple[Decimal, set[int], Reason], ["1.5", [1], "funds"], (Decimal("1.5"), {1}, Reason.FUNDS)),
        (Bill, {"cents": 1000}, Bill(1000)),
        (Fee, {"cents": 1000}, Fee(cents=1000)),
    ],
)
def test_plain_data_is_converted_to_the_annotated_type(once, annotation, value, expected):
    function = once(annotation, value)
    assert repr([function(1), function(1)]) == repr([expected] * 2)


@pytest.mark.parametrize(
    "profile",
    [
        Profile(),
        Profile(name=None, site="https://a.example", nickname="Al"),
        Profile(home=Address(city="Leeds"), others={"a": (Address(), Address(street=None))}),
        Profile(visited={Address(city="York"), Address(street="Strand")}),
        Profile(times=[JUNE], notes={"paid": (Decimal(15), JUNE)}),
    ],
)
def test_a_model_keeps_its_set_fields_and_zones(once, profile):
    def details(model):
        given = model.model_dump(exclude_unset=True, exclude={"visited"})
        visited = sorted(repr(each.model_fields_set) for each in model.visited)
        return repr(given), visited

    function = once(list[Profile], [profile])
    for [result] in function(1), function(1):
        assert result == profile
        assert details(result) == details(profile)


def test_what_a_hook_sets_beside_the_fields_is_there_too(once):
    function = once(Bill, LabelledBill(1000))
    for bill in function(1), function(1):
        assert (bill.cents, bill.label, bill.lock.locked()) == (1500, "1500 cents", False)


def test_plain_data_is_stored_as_plain_messagepack():
    value = {"a": [1, 2.5, None, b"b", float("nan")]}
    assert codec_for(Any).round_trip(value, 99)[0] == msgspec.msgpack.encode(value)


@pytest.mark.parametrize(
    ("annotation", "stored", "expected"),
    [
        (Bill, b"\x82\xa5cents\xcd\x05\xdc\xa5lines\x91\xa3fee", Bill(1000)),
        (
            dict[str, list[Discounted]],
            b"\x81\xa1a\x91\x81\xa4bill\x82\xa5cents\xcd\x05x\xa5lines\x91\xa3fee",
            {"a": [Discounted(Bill(1000))]},
        ),
        (StructBill, b"\x81\xaatotalCents\xcd\x05\xdc", StructBill(1000)),
        (AttrsBill, b"\x81\xa5cents\xcd\x05\xdd", AttrsBill(1000)),
        (Bill | Outcome, b"\xc1\x92\xa4Bill\x82\xa5cents\xcd\x05\xdc\xa5lines\x92\xa4list\x91\xa3fee", Bill(1000)),
        (Outcome, b"\x82\xa2id\x01\xa6object\xa6charge", Outcome(1)),
        (
            Any,
            b"\xc1\x92\xa4list\x92\x92\xa5plain\xc4\x02\xa11\x92\xa5zoned\x92\xb92027-06-01T09:00:00+01:00\xadEurope/London",
            ["1", JUNE],
        ),
        (Address, b'\xc1\x92\xa7Address\xbd{"city":"York","street":null}', Address(city="York")),
    ],
)
def test_what_0_3_0_stored_is_read(annotation, stored, expected):
    assert codec_for(annotation).decode(stored) == expected


def dataclass_of(required, optional):
    defaults = [(name, list, field(default_factory=list)) for name in optional]
    return make_dataclass("Order", [*((name, Any) for name in required), *defaults])


def attrs_class_of(required, optional):
    defaults = {name: attrs.field(factory=list) for name in optional}
    fields = {name: attrs.field() for name in required} | defaults
    # Before 0.23, msgspec takes no attrs field that lacks an annotation.
    return attrs.define(type("Order", (), {"__annotations__": dict.fromkeys(fields, Any), **fields}))


def struct_of(required, optional):
    return msgspec.defstruct("Order", [*required, *((name, list, []) for name in optional)])


def named_tuple_of(required, optional):
    return namedtuple("Order", [*required, *optional], defaults=[[] for _ in optional])


def model_of(required, optional):
    fields = dict.fromkeys(required, (Any, ...)) | {name: (list, []) for name in optional}
    return pydantic.create_model("Order", **fields)


@pytest.mark.parametrize("total", [15, Decimal(15)], ids=["plain", "tagged"])
@pytest.mark.parametrize("class_of", [dataclass_of, attrs_class_of, struct_of, named_tuple_of, model_of])
def test_a_deploy_may_add_only_an_optional_field(class_of, total):
    before = class_of(["id", "total"], [])
    data, _ = codec_for(list[before]).round_trip([before(id=1, total=total)], 999)

    after = class_of(["id", "total"], ["notes"])
    assert codec_for(list[after]).decode(data) == [after(id=1, total=total, notes=[])]
    for unfit in class_of(["id"], []), class_of(["id", "total", "buyer"], []):
        with pytest.raises(UNFIT):
            codec_for(list[unfit]).decode(data)


@pytest.mark.parametrize("total", [15, Decimal(15)], ids=["plain", "tagged"])
def test_whatever_a_hook_raises_means_that_the_value_does_not_fit(total):
    def refuse(order):
        raise RuntimeError("No more orders.")

    before = make_dataclass("Order", [("total", Any)])
    after = make_dataclass("Order", [("total", Any)], namespace={"__post_init__": refuse})
    data, _ = codec_for(before).round_trip(before(total), 999)
    with pytest.raises(UNFIT, match="No more orders"):
        codec_for(after).decode(data)
    with pytest.raises(ResultError, match="No more orders"):
        codec_for(after).round_trip({"total": 15}, 999)


def test_whatever_a_validator_raises_means_that_the_value_does_not_fit():
    before = pydantic.create_model("Order", total=(int, ...))
    after = pydantic.create_model("Order", total=(Annotated[int, pydantic.AfterValidator(lambda n: 1 / n)], ...))
    data, _ = codec_for(before).round_trip(before(total=0), 999)
    with pytest.raises(UNFIT, match="ZeroDivisionError"):
        codec_for(after).decode(data)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Outcome, Charge(1)),
        (int, "1"),
        (Any, msgspec.Raw(b"\x01")),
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
