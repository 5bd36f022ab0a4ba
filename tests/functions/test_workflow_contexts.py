"""What a workflow shares with its caller, and what it leaves alone."""

import asyncio
import decimal
from contextvars import ContextVar

import pytest
import sqlalchemy as sa
from flask import g, has_request_context
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import orm

trace = ContextVar("trace", default=None)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    state: orm.Mapped[str] = orm.mapped_column(default="new")


@pytest.mark.parametrize("is_async", [False, True])
def test_it_has_its_callers_context_variables_but_not_its_request_or_g(market, is_async):
    def look():
        g.own = True
        return [trace.get(), decimal.getcontext().prec, has_request_context(), "account" in g]

    async def look_async():
        return look()

    workflow = market.idem.workflow("look")(look_async if is_async else look)

    def view():
        g.account = "ann"
        token = trace.set("span")
        with decimal.localcontext(decimal.Context(prec=5)):
            seen = asyncio.run(workflow()) if is_async else workflow()
        trace.reset(token)
        return [*seen, "own" in g]

    market.view(view)
    assert market.post().json == ["span", 5, False, False, False]


@pytest.mark.parametrize("uses_g", [False, True])
@pytest.mark.parametrize("caller", ["a view", "a command"])
def test_its_callers_scoped_session_stays(market, tmp_path, uses_g, caller):
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'orders.db'}")
    Base.metadata.create_all(engine)
    session = orm.scoped_session(orm.sessionmaker(engine))
    market.app.teardown_appcontext(lambda error: session.remove())
    pay = market.idem.workflow("pay")(lambda order: uses_g and g.setdefault("order", order))

    def view():
        session.add(order := Order())
        session.commit()
        for number in range(20):
            pay(order.id + number)
        order.state = "paid"
        session.commit()
        return "", 201

    market.view(view)
    with market.app.app_context():
        market.post() if caller == "a view" else view()
    assert session.scalars(sa.select(Order.state)).all() == ["paid"]
    session.remove()


def test_what_it_puts_in_its_g_is_torn_down_and_does_not_pile_up(market):
    closed = []
    market.app.teardown_appcontext(lambda error: "link" in g and closed.append(g.link))
    connect = market.idem.workflow("connect")(lambda number: g.setdefault("link", number))
    with market.app.app_context():
        assert [connect(number) for number in range(50)] == list(range(50))
        assert len(closed) >= 40
    connect(50)
    assert closed == list(range(51))


def test_its_own_flask_sqlalchemy_session_ends_with_it(market, tmp_path):
    market.app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path / 'orders.db'}"
    db = SQLAlchemy(market.app)

    @market.idem.workflow("leave")
    def leave_a_write(number: int) -> None:
        db.session.add(Order(id=number))
        db.session.flush()

    with market.app.app_context():
        Base.metadata.create_all(db.engine)
        db.session.add(Order(id=1))
        leave_a_write(2)
        assert db.engine.pool.checkedout() == 0
        db.session.commit()
        assert db.session.scalars(sa.select(Order.id)).all() == [1]
