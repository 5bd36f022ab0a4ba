"""From a submitted form to an operation."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from flask_idem import Item, KeyRecord, Operations, ResultError

JSON = "application/json"
CONTENT_TYPES = (JSON, "text/html; charset=utf-8", "text/plain; charset=utf-8")


class FormError(Exception):
    """The operator can mend what they typed. Nothing was done."""


def answered_key(item: Item) -> KeyRecord:
    """The key that gets the answer when the whole item is settled."""
    return next((key for key in item.keys if key.state != "done"), item.keys[0])


def cut_off_steps(item: Item) -> list[str]:
    return [step.name for step in item.subject.steps if step.state == "cut_off"]


def perform(operations: Operations, action: str, item: Item, form: Mapping[str, str]) -> str:
    """Returns the outcome, as one of ``NOTICES``. Each operation fails if the item has changed since it was read."""
    if action == "release":
        operations.release(item)
        return "released"
    if action == "resume":
        record = operations.resume(item)
        return "not_tried" if record is None else "finished" if record.state == "done" else "unfinished"
    try:
        if action == "settle_step":
            if form.get("step") not in cut_off_steps(item):
                raise FormError("Choose a step that was cut off.")
            operations.settle(item, _parsed(form.get("body", "")), step=form["step"])
            return "step_settled"
        is_call = answered_key(item).method == "CALL"
        operations.settle(item, _parsed(form.get("body", "")) if is_call else _response(form))
        return "settled"
    except ResultError as error:
        raise FormError(str(error)) from error


def _response(form: Mapping[str, str]) -> tuple[str, int, dict[str, str]]:
    status, body, location = form.get("status", ""), form.get("body", ""), form.get("location", "").strip()
    content_type = form.get("content_type", JSON)
    if not (len(status) == 3 and status.isdecimal() and 200 <= int(status) <= 599):
        raise FormError("The status must be a number from 200 to 599.")
    if content_type not in CONTENT_TYPES:
        raise FormError("Choose one of the listed content types.")
    if not location.isprintable() or len(location) > 2000:
        raise FormError("The location must be one line of at most 2,000 characters.")
    if content_type == JSON and body:
        _parsed(body)
    return body, int(status), {"Content-Type": content_type, **({"Location": location} if location else {})}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise FormError(f'That is not JSON ({error}). Put text in quotes, as in "ch_1". For nothing: null') from error


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}")
