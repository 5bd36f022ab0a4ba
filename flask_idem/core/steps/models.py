"""A Pydantic model is stored as its own JSON, with corrections for what reading that back would change.

JSON does not say which fields were set or which zone a time is in, and a validator may change a value again. So the
model is read back once when it is stored, and each difference becomes a correction, which every load applies:

- ``["value", tagged tree]`` replaces a value.
- ``["members", {name or position: correction}, unset fields]`` corrects what is inside a value.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from typing import Any

from .comparing import check_no_field_is_lost
from .instances import set_field
from .shapes import fields_of, is_model


def dump_model(model: Any, tag: Callable[[Any], Any], untag: Callable[[Any], Any]) -> Any:
    text = _json_of(model)
    back = _validate(type(model), text)
    correction = _correction(model, back, tag)
    if _corrected(back, correction, untag) != model:
        raise ValueError(f"Pydantic does not read this {type(model).__name__} back from its JSON as it was")
    return text if correction is None else [text, correction]


def load_model(kind: Any, content: Any, untag: Callable[[Any], Any]) -> Any:
    text, correction = (content, None) if isinstance(content, str) else content
    model = _corrected(_validate(kind, text), correction, untag)
    if (rewritten := _json_of(model)) != text:
        check_no_field_is_lost(json.loads(text), json.loads(rewritten))
    return model


def _json_of(model: Any) -> Any:
    return model.model_dump_json(by_alias=False, round_trip=True)


def _validate(kind: Any, text: str) -> Any:
    return kind.model_validate_json(text, by_alias=False, by_name=True)


def _members(value: Any) -> dict[Any, Any] | None:
    """The value's members, by name where they have names, and otherwise by position."""
    kind: Any = type(value)
    if is_model(kind):
        return {name: getattr(value, name) for name in kind.model_fields} | (value.model_extra or {})
    if isinstance(value, dict):
        return dict(enumerate(value.values()))
    if isinstance(value, (set, frozenset)):
        return dict(enumerate(sorted(value, key=repr)))  # A set's own order differs between processes.
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if (fields := fields_of(kind)) is not None:
        return {name: getattr(value, name) for name in fields}
    return None


def _correction(value: Any, back: Any, tag: Callable[[Any], Any]) -> Any:
    """What turns ``back`` into the value, or ``None`` if it needs nothing."""
    members = _members(value)
    back_members = _members(back) if type(back) is type(value) else None
    if members is None or back_members is None or _outline(value, members) != _outline(back, back_members):
        is_same = back == value and _zone_of(back) == _zone_of(value)
        return None if is_same else ["value", tag(value)]
    inside = {place: _correction(member, back_members[place], tag) for place, member in members.items()}
    inside = {place: correction for place, correction in inside.items() if correction is not None}
    unset = sorted(members.keys() - value.model_fields_set) if is_model(type(value)) else []
    return ["members", inside, unset] if inside or unset else None


def _outline(value: Any, members: dict[Any, Any]) -> object:
    return list(value) if isinstance(value, dict) else members.keys()


def _zone_of(value: object) -> str | None:
    return getattr(getattr(value, "tzinfo", None), "key", None)


def _corrected(back: Any, correction: Any, untag: Callable[[Any], Any]) -> Any:
    if correction is None:
        return back
    if correction[0] == "value":
        return untag(correction[1])
    _, inside, unset = correction
    members = _members(back) or {}
    changed = {place: _corrected(members[place], each, untag) for place, each in inside.items()}
    kind: Any = type(back)
    if is_model(kind):
        back = back.model_copy(update=changed)  # This validates nothing, and marks the changed fields as set.
        back.model_fields_set.difference_update(unset)
    elif isinstance(back, dict):
        keys = list(back)
        back.update({keys[place]: member for place, member in changed.items()})
    elif isinstance(back, (list, deque)):
        for place, member in changed.items():
            back[place] = member
    elif isinstance(back, (tuple, set, frozenset)):
        back = getattr(kind, "_make", kind)((members | changed).values())
    else:
        for name, member in changed.items():
            set_field(back, name, member)
    return back
