"""From Python 3.14, an annotation without quotes may name what is imported only under TYPE_CHECKING."""

import sys
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING

import pytest
from flask import Flask

from flask_idem import Idempotency, ResultError, idempotent, step
from tests.web.helpers import send, twice

if TYPE_CHECKING:
    import decimal
    from decimal import Decimal

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


@dataclass
class Receipt:
    amount: int


def passing(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.fixture
def app():
    app = Flask("shop")
    app.testing = True
    app.idem = Idempotency(app, store="memory://")
    return app


@pytest.mark.parametrize("declare", [idempotent, passing])
def test_a_views_annotations_do_not_matter(app, declare):
    @app.post("/<amount>")
    @declare
    @passing
    def pay(amount: Decimal) -> Decimal:
        return amount, 201

    app.idem.cover()
    assert twice(app.test_client(), "/7") == [201, "replayed"]


@pytest.mark.parametrize("kind", ["step", "once"])
def test_a_parameters_annotation_does_not_matter(app, kind):
    def key(amount: Decimal, tip: decimal.Decimal | None = None):
        return amount

    @(step(fingerprint=key) if kind == "step" else app.idem.once("charge", key=key))
    @passing
    def charge(amount: Decimal, tip: decimal.Decimal | None = None) -> Receipt:
        return Receipt(amount)

    app.post("/")(idempotent(resumable=True)(lambda: repr(charge(7))))
    assert send(app.test_client()).text == "Receipt(amount=7)"


@pytest.mark.parametrize("kind", ["step", "once"])
def test_a_return_annotation_that_cannot_be_resolved_stops_the_call(app, kind):
    calls = []

    @(step if kind == "step" else app.idem.once("charge"))
    def charge(amount) -> list[Decimal]:
        calls.append(amount)

    app.post("/")(idempotent(resumable=True)(lambda: charge(7)))
    with pytest.raises(ResultError, match=r"return annotation .* 'Decimal' is not defined"):
        send(app.test_client())
    assert not calls
