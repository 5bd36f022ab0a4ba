"""Which calls of a function are the same call."""

import enum
import random
from collections import OrderedDict
from dataclasses import dataclass, field, make_dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID, uuid4

import attrs
import msgspec
import pydantic
import pytest
from flask import Flask
from markupsafe import Markup
from werkzeug.datastructures import MultiDict

from flask_idem import ConfigurationError, Idempotency, IdempotencyError, current_claim
from flask_idem.core.digests import digest
from flask_idem.core.keyspace import Keyspace
from flask_idem.core.steps.arguments import Arguments, Identity
from flask_idem.stores import MemoryStore

NOON, ID = datetime(2030, 1, 2, 12, tzinfo=timezone.utc), UUID(int=7)
LOOP = []
LOOP.append(LOOP)


class Carrier(enum.Enum):
    AIR = "air"


@dataclass
class Created:
    id: int


@dataclass
class Deleted:
    id: int


class Paid(msgspec.Struct):
    id: int


@dataclass
class Page:
    number: int = 1
    after: str | None = None


@dataclass
class Cursor:
    after: str | None = None


class Patch(pydantic.BaseModel):
    name: str
    email: str | None = None


class Patches(pydantic.BaseModel):
    items: list[Patch]


class Event(pydantic.BaseModel):
    id: UUID = pydantic.Field(default_factory=lambda: ID)


@pytest.fixture
def idem():
    app = Flask(__name__)
    yield Idempotency(app, store="memory://")


def fresh(*args, **kwargs):
    return str(uuid4())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": None}, OrderedDict(b=None, a=1)),
        ({1: "a", ID: "b"}, {str(ID): "b", "1": "a"}),
        ((1, 2), [1, 2]),
        ({"b", 1, "a"}, frozenset(["a", "b", 1])),
        (100, 1e2),
        (10**30, Decimal("1E+30")),
        (0, -0.0),
        (0.1, Decimal("0.10")),
        (float("nan"), Decimal("NaN")),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
        (ID, str(ID)),
        (date(2030, 1, 2), "2030-01-02"),
        (Carrier.AIR, Markup("air")),
        (b"a", bytearray(b"a")),
        (Paid(1), Paid(1.0)),
    ],
)
def test_another_spelling_is_the_same_call(idem, one, other):
    for function in (idem.once("all")(fresh), idem.once("chosen", key=lambda value: "k")(fresh)):
        assert function(one) == function(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, True),
        (1, "1"),
        ([1, 2], [2, 1]),
        ([None], [float("nan")]),
        (float("inf"), float("-inf")),
        (Decimal(f"0.{'1' * 40}1"), Decimal(f"0.{'1' * 40}2")),
        (Decimal("1e999999"), Decimal("1e999998")),
        (NOON, NOON.replace(tzinfo=None)),
        (Created(1), Deleted(1)),
        (Patch(name="x"), Patch(name="x", email=None)),
        (Patches(items=[{"name": "x"}]), Patches(items=[{"name": "x", "email": None}])),
        (Event(), Event(id=ID)),
        (Page(), Page(2)),
        (Page(), Page(True)),
        (MultiDict([("a", 1), ("a", 2)]), MultiDict([("a", 1), ("a", 3)])),
    ],
)
def test_another_value_is_another_call(idem, one, other):
    whole, chosen = idem.once("all")(fresh), idem.once("chosen", key=lambda value: "k")(fresh)
    assert whole(one) != whole(other)
    chosen(one)
    with pytest.raises(IdempotencyError, match="other arguments"):
        chosen(other)


@pytest.mark.parametrize(
    "value", [object(), [{"a": print}], iter([1]), Created, LOOP, "\udcff", {1: 1, "1": 2}, Decimal("sNaN")], ids=type
)
def test_what_cannot_be_compared_is_named(idem, value):
    with pytest.raises(ConfigurationError, match="Its argument 'item' can't be compared"):
        idem.once("all")(lambda order, item: pytest.fail("It ran."))(1, value)
    with pytest.raises(ConfigurationError, match="What its key= returned can't be compared"):
        idem.once("chosen", key=lambda: value)(fresh)()


def test_a_float_is_the_decimal_that_it_prints_as(idem):
    function, numbers = idem.once("all")(fresh), random.Random(1)
    floats = [round(numbers.uniform(-1, 1), digits) * 10.0**power for digits in (1, 17) for power in range(-20, 25)]
    assert function(floats) == function([Decimal(repr(each)) for each in floats])


def test_key_and_fingerprint_get_one_spelling_of_the_arguments(idem):
    seen = []

    @idem.once("ship", key=lambda *args, **kwargs: seen.append((args, kwargs)) or len(seen))
    def ship(order, carrier="post", *extras, note=None, **more): ...

    ship(order=1)
    ship(gift=True, carrier="air", order=1)
    ship(1, "air", "box", note="n")
    with pytest.raises(TypeError, match="order"):
        ship(carrier="air")
    assert seen == [
        ((1, "post"), {"note": None}),
        ((1, "air"), {"note": None, "gift": True}),
        ((1, "air", "box"), {"note": "n"}),
    ]


def test_position_name_and_default_do_not_count(idem):
    @idem.once("ship")
    def ship(order, /, carrier="post", *extras, note=None, client=print, **more):
        return fresh()

    assert ship(1) == ship(1, "post") == ship(1, carrier="post", note=None, client=print)
    assert ship(1, a=1, b=2) == ship(1, b=2, a=1)
    assert len({ship(1), ship(1, "air"), ship(1, "post", "gift"), ship(1, note="n"), ship(1, order=1)}) == 5


@pytest.mark.parametrize("key", [None, lambda order, *_: order])
def test_a_deploy_may_add_an_optional_parameter(idem, key):
    first = idem.once("ship", key=key)(lambda order: fresh())(1)
    idem._functions.clear()  # The deploy.
    assert idem.once("ship", key=key)(lambda order, express=False: fresh())(1) == first


@pytest.mark.parametrize(("one", "other"), [(7, "7"), (7, 7.0), (("a", 7), ["a", "7"]), (ID, str(ID)), (0, "0")])
def test_a_key_is_text(idem, one, other):
    function = idem.once("ship", key=lambda value: value, fingerprint=False)(fresh)
    assert function(one) == function(other)


@pytest.mark.parametrize("key", [None, "", (), ("order", None), {"id": [None]}, Created(None), Page(None), Cursor()])
def test_a_key_that_holds_nothing_is_refused(idem, key):
    with pytest.raises(ConfigurationError, match="is or holds None or an empty value"):
        idem.once("ship", key=lambda: key)(fresh)()


def test_without_a_key_function_a_missing_argument_is_refused(idem):
    with pytest.raises(ConfigurationError, match="'order' is None"):
        idem.once("ship")(lambda order, cents: None)(None, 100)
    for number, function in enumerate([fresh, lambda: None, lambda day=None: None]):
        with pytest.raises(ConfigurationError, match="no arguments to make its key of"):
            idem.once(f"ship {number}")(function)()
    page = idem.once("page")(lambda number=1: fresh())
    assert page() == page(1) != page(2)


@pytest.mark.parametrize(("key", "shown"), [(7, "7"), ("null", "null"), ('é"', 'é"'), (("a", 7), '["a","7"]')])
def test_a_key_is_shown_as_it_was_given(idem, key, shown):
    assert idem.once("ship", key=lambda: key)(lambda: current_claim.key)() == shown


def test_a_key_that_cannot_be_shown_is_hashed(idem):
    ship = idem.once("ship", key=str)(lambda key: current_claim.key)
    shown = {ship(key) for key in ("\x1b[2J", "k" * 300 + "1", "k" * 300 + "2")}
    assert [(len(key), key.isalnum()) for key in shown] == [(32, True)] * 3


def test_stored_names_never_change(idem):
    value = {"é": [1, 2.5, True, None, NOON, ID, {2, 1}, b"a", Created(1), timedelta(1), Decimal("1e500")]}
    idem.once("all")(lambda value: None)(value)
    idem.once("chosen", key=lambda value: ("a", 7))(lambda value: None)(value)
    keyspace = Keyspace(MemoryStore())
    spelled = (
        '{"value":{"é":[1,2.5,true,null,"2030-01-02T12:00:00+00:00","00000000-0000-0000-0000-000000000007",[1,2],'
        '"YQ==",{"Created":{"id":1}},"1 day, 0:00:00",1E+500]}}'
    )
    assert {key.path: key.id for key in idem.keys("done")} == {
        "all": keyspace.name("once", None, "all", spelled.encode()),
        "chosen": keyspace.name("once", None, "chosen", b'["a","7"]'),
    }


@pytest.mark.parametrize("option", ["key", "fingerprint", "recover"])
def test_a_function_whose_parameters_are_in_another_order_is_refused(idem, option):
    with pytest.raises(ConfigurationError, match=f"{option}= of 'ship' has its parameter 'order' in another place"):
        idem.once("ship", **{option: lambda order, *rest: order})(lambda carrier, order: None)


def spell(value, *, older=False):
    return Arguments(lambda value: None, "ship").canonical_json(partial(print, value), True, older=older)


@pytest.mark.parametrize(
    ("value", "spelled"),
    [
        (Patch(name="x"), b'{"value":{"Patch":{"email":null,"name":"x"}}}'),
        (Patch(name="x", email=None), b'{"value":{"Patch":{"email":null,"name":"x"}}}'),
        (Patches(items=[{"name": "x"}]), b'{"value":{"Patches":{"items":[{"Patch":{"email":null,"name":"x"}}]}}}'),
        (Event(), b'{"value":{"Event":{"id":"00000000-0000-0000-0000-000000000007"}}}'),
        ([Page(), Paid(1), 2.0], b'{"value":[{"Page":{"after":null,"number":1}},{"Paid":{"id":1}},2]}'),
    ],
)
def test_the_older_spelling_is_that_of_0_3_0(value, spelled):
    assert spell(value, older=True) == spelled


@pytest.mark.parametrize(
    ("one", "other"), [(Patch(name="x"), Patch(name="x", email=None)), (Event(), Event(id=ID))], ids=repr
)
def test_a_spelling_is_never_the_older_one_of_another_call(one, other):
    assert spell(one) != spell(other, older=True)
    assert spell(other) != spell(one, older=True)


def test_an_identity_has_an_older_one_only_where_that_differs():
    asked = []
    whole = Arguments(lambda value: None, "ship")
    chosen = Arguments(lambda value: None, "ship", lambda value: asked.append(value) or 7)
    call = partial(print, Patch(name="x"))
    stored = b'{"value":{"Patch":{"email":null,"name":"x"}}}'

    assert whole.identify(call, True).older == Identity(stored, digest(stored).hex()[:32], b"")
    assert chosen.identify(call, True).older == Identity(b'"7"', "7", digest(stored))
    assert len(asked) == 1
    assert chosen.identify(call, False).older is None
    assert whole.identify(partial(print, [1, Created(1)]), True).older is None


def dataclass_with(**option):
    return make_dataclass("Order", [("id", int), ("extra", Any, field(**option))])


def attrs_class_with(default=attrs.NOTHING, default_factory=None):
    return attrs.make_class(
        "Order", {"id": attrs.field(), "extra": attrs.field(default=default, factory=default_factory)}
    )


def struct_with(**option):
    return msgspec.defstruct("Order", ["id", ("extra", Any, msgspec.field(**option))])


def model_with(**option):
    return pydantic.create_model("Order", id=(int, ...), extra=(Any, pydantic.Field(**option)))


WITH_AN_OPTIONAL_FIELD = [dataclass_with, attrs_class_with, struct_with, model_with]


@pytest.mark.parametrize("class_with", WITH_AN_OPTIONAL_FIELD)
@pytest.mark.parametrize(
    "option",
    [
        *({"default": each} for each in (None, Decimal(0), Carrier.AIR, msgspec.UNSET)),
        *({"default_factory": each} for each in (list, dict, set, list[int], Page)),
    ],
    ids=repr,
)
def test_a_deploy_may_add_an_optional_field(idem, class_with, option):
    before, after = make_dataclass("Order", ["id"]), class_with(**option)
    for name, key in ("all", None), ("id", lambda order: order.id), ("order", lambda order: order):
        ship = idem.once(name, key=key)(fresh)
        assert ship(before(id=1)) == ship(after(id=1))
    assert spell(after(id=1)) != spell(after(id=1, extra=[1]))


@pytest.mark.parametrize("class_with", WITH_AN_OPTIONAL_FIELD)
def test_another_factory_is_never_called_and_its_value_counts(class_with):
    numbers = [1, 2]
    order = class_with(default_factory=lambda: numbers.pop())(id=1)
    assert b'"extra":2' in spell(order)
    assert numbers == [1]


def test_stored_spellings_of_optional_fields_never_change():
    assert spell([Page(1.0), Page(2), Patch(name="x"), Patch(name="x", email=None), Event()]) == (
        b'{"value":[{"Page":{}},{"Page":{"number":2}},{"Patch":{"name":"x"}},'
        b'{".set":["email"],"Patch":{"email":null,"name":"x"}},'
        b'{".unset":["id"],"Event":{"id":"00000000-0000-0000-0000-000000000007"}}]}'
    )


def test_an_instance_at_its_defaults_may_be_a_key(idem):
    ship = idem.once("ship", key=lambda page: ("page", page))(fresh)
    assert ship(Page()) == ship(Page(1)) != ship(Page(2))


def test_a_call_that_0_3_0_refused_has_no_older_spelling():
    order = struct_with(default=msgspec.UNSET)(id=1)
    assert spell(order, older=True) == spell(order)
    assert Arguments(lambda value: None, "ship").identify(partial(print, order), True).older is None
