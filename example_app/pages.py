"""The pages for visitors: a cart and a receipt. The script in the layout gives each form its key."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from uuid import uuid4

from flask import Response, abort, flash, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from flask_idem import Blueprint, IdempotencyError, WorkflowPending, from_form

from . import carts, orders
from .checkout import checkout
from .database import HOLDS_KEYS, execute
from .provider import TEST_CARDS

HTMX = Path(__file__).parents[1] / "node_modules" / "htmx.org" / "dist"  # `make run` installs it.

blueprint = Blueprint("pages", __name__, static_folder=HTMX, static_url_path="/htmx")


@blueprint.before_request
def identify_visitor() -> ResponseReturnValue | None:
    if request.endpoint == "pages.home":
        session.setdefault("visitor", f"visitor-{uuid4()}")
    g.account = session.get("visitor")
    if g.account is None and request.endpoint != "pages.static":
        return render_template("session_ended.html"), 403
    return None


@blueprint.after_request
def forbid_caching(response: Response) -> Response:
    """Back must show the cart as it is now, and not as it was first loaded."""
    if response.mimetype == "text/html":
        response.cache_control.no_store = True
    return response


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for(".cart", cart_id=carts.current(g.account)))


@blueprint.get("/carts/<cart_id>")
def cart(cart_id: str) -> ResponseReturnValue:
    return render_template(
        "cart.html",
        cart=find_cart(cart_id),
        lines=carts.lines(cart_id),
        prices=carts.PRICES,
        most=carts.MOST,
        cards=TEST_CARDS,
        orders=orders.placed_by(g.account),
    )


@blueprint.post("/carts/<cart_id>/items")
@blueprint.idempotent(key=from_form(), transaction=HOLDS_KEYS)
def add(cart_id: str) -> ResponseReturnValue:
    find_cart(cart_id)
    quantity = request.form.get("quantity", 0, type=int)
    if request.form["item"] not in carts.PRICES or not 0 < abs(quantity) <= carts.MOST:
        abort(400)
    carts.add(cart_id, request.form["item"], quantity)
    # A replay of a redirect leads to the cart as it is now. A replay of a page would show an old one.
    return redirect(url_for(".cart", cart_id=cart_id), 303)


@blueprint.post("/carts/<cart_id>/order")
@blueprint.idempotent(key=from_form(), resumable=True)
def order(cart_id: str) -> ResponseReturnValue:
    find_cart(cart_id)
    # The form has the total that the visitor saw. The checkout charges it only if the cart still costs that.
    cents = request.form.get("cents", 0, type=int)
    if not 0 < cents <= carts.MOST * sum(carts.PRICES.values()) or request.form["card"] not in TEST_CARDS:
        abort(400)
    try:
        order_id = checkout(g.account, cart_id, cents, request.form["card"])
    except WorkflowPending:
        # A resumer carries on. Once the order is written, its receipt shows how far the checkout has come.
        if not (order_id := find_cart(cart_id)["order_id"]):
            raise
    if order_id:
        return redirect(url_for(".receipt", order_id=order_id), 303)
    if earlier_id := find_cart(cart_id)["order_id"]:
        flash("You had already ordered this cart. It was not ordered again.")
        return redirect(url_for(".receipt", order_id=earlier_id), 303)
    flash("Your cart has changed, so nothing was ordered yet. Please check the new total.")
    return redirect(url_for(".cart", cart_id=cart_id), 303)


@blueprint.get("/receipts/<int:order_id>")
def receipt(order_id: int) -> ResponseReturnValue:
    return render_template("receipt.html", order=orders.show(order_id))


@blueprint.app_errorhandler(400)
@blueprint.app_errorhandler(404)
@blueprint.app_errorhandler(405)
@blueprint.app_errorhandler(500)
def show_error(error: HTTPException) -> ResponseReturnValue:
    # Flask-Idem's refusals and the API's errors have their own words.
    if isinstance(error, IdempotencyError) or request.path.startswith(("/orders", "/admin")):
        return error
    return render_template("error.html", status=error.code), error.code


@blueprint.app_template_filter()
def dollars(cents: int) -> str:
    return f"${cents // 100}.{cents % 100:02}"


def find_cart(cart_id: str) -> dict[str, Any]:
    statement = """
        SELECT carts.id, orders.id AS order_id FROM carts LEFT JOIN orders ON cart_id = carts.id AND NOT declined
        WHERE carts.id = ? AND account = ?
    """
    found = execute(statement, cart_id, g.account)
    return found[0] if found else abort(404)
