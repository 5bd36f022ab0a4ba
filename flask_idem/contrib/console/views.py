"""One function for each page. Only ``act`` changes a key."""

from __future__ import annotations

from flask import current_app, redirect, request, url_for
from flask.typing import ResponseReturnValue

from flask_idem import CAUSES, Item, KeyStateError, Operations

from . import actions, listing
from .guard import visitor
from .problems import Problem, logger, reading_store, unconfirmed
from .rendering import render
from .wording import ACTIONS, CHANGED

# The seconds to wait for a new count. On a large store it goes on in the background, and the last one is shown.
_PATIENCE = 0.08


def overview() -> ResponseReturnValue:
    with reading_store():
        operations = _operations()
        count = operations.overview(_PATIENCE)
        groups = listing.first_groups(operations, count) if count else []
    return render("overview.html", count=count, groups=groups)


def cause(cause: str) -> ResponseReturnValue:
    if cause not in CAUSES:
        raise Problem(404, "There is no such cause", "The first page lists them.")
    start = max(request.args.get("start", 0, type=int), 0)
    with reading_store():
        operations = _operations()
        if (count := operations.overview(_PATIENCE)) is None:
            return redirect(url_for(".overview"))
        group = listing.read_group(operations, count, cause, start)
    return render("cause.html", count=count, group=group, start=start)


def search() -> ResponseReturnValue:
    if not (query := request.args.get("q", "").strip()):
        return redirect(url_for(".overview"))
    with reading_store():
        found = _operations().search(query)
    return render("search.html", query=query, found=found)


def key(id: str) -> ResponseReturnValue:
    return render("key.html", item=_item(id), error=None)


def ask(action: str, id: str) -> ResponseReturnValue:
    item = _item(id)
    return _question(action, item) if action in item.actions else _refusal(item, "That action does not fit it now.")


def act(action: str, id: str) -> ResponseReturnValue:
    item = _item(id)
    if request.form.get("version") != item.version:
        return _refusal(item, CHANGED)
    if action not in item.actions:
        return _refusal(item, "That action does not fit it now.")
    try:
        outcome = actions.perform(_operations(), action, item, request.form)
    except actions.FormError as error:
        return _question(action, item, str(error))
    except KeyStateError as error:
        latest = _item(id)
        return _refusal(latest, str(error) if latest.version == item.version else CHANGED)
    except Exception as error:
        raise unconfirmed(error) from error
    # A history goes with its key, and does not say who tried again.
    logger.warning("%r chose %r for %s in the console.", _operator_name(), ACTIONS[action], item.id)
    # Releasing deletes a key that has nothing saved, and then it has no page.
    page = url_for(".overview", did=outcome) if action == "release" else url_for(".key", id=item.id, did=outcome)
    return redirect(page, 303)


def problem(error: Problem) -> ResponseReturnValue:
    return render("problem.html", error.status, problem=error, query=request.args.get("q", ""), notice=None)


def _operations() -> Operations:
    return Operations(current_app, by=_operator_name())


def _operator_name() -> str | None:
    operator = visitor()
    return operator.name if operator else None


def _item(id: str) -> Item:
    with reading_store():
        item = _operations().item(id)
    if item is None:
        advice = "It has expired, or was released with nothing saved. If you clicked twice, the first click did that."
        raise Problem(404, "No key has this id", advice)
    return item


def _question(action: str, item: Item, error: str | None = None) -> ResponseReturnValue:
    return render(
        "ask.html",
        422 if error else 200,
        action=action,
        item=item,
        error=error,
        form=request.form,
        answered=actions.answered_key(item),
        cut_off=actions.cut_off_steps(item),
        content_types=actions.CONTENT_TYPES,
    )


def _refusal(item: Item, reason: str) -> ResponseReturnValue:
    return render("key.html", 409, item=item, error=reason)
