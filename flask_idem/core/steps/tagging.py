"""Results that plain MessagePack would change, stored with the name of each value's class.

msgspec reads a value back as its annotation says. That makes text of a ``Decimal`` that has no annotation, cuts a
subclass down to its base and moves a ``datetime`` to UTC, and it can't tell two dataclasses in a union apart. Such a
result is stored as a tree of ``[class name, content]`` pairs instead. An instance's pair may be followed by the
attributes that its hook has set beside its fields.
"""

from __future__ import annotations

from datetime import datetime, time, timezone
from enum import Enum
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from msgspec.msgpack import decode, encode

from .classes import COLLECTIONS, SCALARS, Classes, class_named, classes_in, enum_named
from .instances import build, names_when_packed, other_attributes, set_field
from .models import dump_model, load_model
from .shapes import PRIMITIVES, fields_of, is_model


def tag(value: Any, classes: Classes) -> Any:
    """Raises ``TypeError`` for a value that would not come back equal."""
    kind: Any = type(value)
    if kind in PRIMITIVES:
        return value
    if value is msgspec.UNSET:
        return ["unset", None]
    if kind is dict:
        return ["dict", [[_tag_key(key, classes), tag(item, classes)] for key, item in value.items()]]
    if kind in COLLECTIONS:
        items = [tag(item, classes) for item in value]
        # Equal sets may differ in their order, and must still have one tree.
        return [kind.__name__, sorted(items, key=encode) if kind in (set, frozenset) else items]
    if kind is datetime and value.tzinfo not in (None, timezone.utc):
        return ["zoned", [value.isoformat(), getattr(value.tzinfo, "key", None)]]
    if kind is time and isinstance(value.tzinfo, ZoneInfo):
        return ["zoned time", [value.replace(tzinfo=None).isoformat(), value.tzinfo.key]]
    is_mentioned = not classes.isdisjoint(kind.__mro__[:-1])
    if not is_mentioned and kind not in SCALARS:
        return _tag_unmentioned(value, classes)
    if (fields := fields_of(kind)) is not None:
        inside = classes | classes_in(kind)
        content: list[Any] = [{name: tag(getattr(value, name), inside) for name in fields}]
        if others := other_attributes(value):
            content.append(tag(others, classes))
    elif is_model(kind):
        content = [dump_model(value, partial(tag, classes=classes), partial(untag, classes=classes))]
    elif kind in classes or isinstance(value, Enum) or (kind in SCALARS and (Any in classes or not is_mentioned)):
        content = [encode(value)]
    elif Any in classes:
        return _tag_unmentioned(value, classes)
    else:
        raise TypeError(f"it would not come back as a {kind.__name__}. Return a plain {kind.__mro__[1].__name__}")
    if class_named(kind.__qualname__, classes) is not kind:
        raise TypeError(f"two classes are named {kind.__qualname__}")
    return [kind.__qualname__, *content]


def _tag_key(key: Any, classes: Classes) -> Any:
    # SQLAlchemy's column names, for one, are of a subclass of str.
    return str.__str__(key) if isinstance(key, str) and not isinstance(key, Enum) else tag(key, classes)


def _tag_unmentioned(value: Any, classes: Classes) -> Any:
    """A value whose class can't be looked up is stored as an equal one of a built-in class, or its fields as a dict."""
    kind: Any = type(value)
    if isinstance(value, dict):
        # Unlike items(), this gives all the values of a MultiDict.
        return tag({key: dict.__getitem__(value, key) for key in value}, classes)
    for base in COLLECTIONS:
        if isinstance(value, base):
            return tag(base(value), classes)
    if fields_of(kind) is not None or is_model(kind):
        if classes.isdisjoint({Any, dict}):
            raise TypeError(f"its annotation allows no {kind.__name__}")
        return _tag_model_as_dict(value, classes) if is_model(kind) else tag(_without_class(value), classes)
    scalar = next((each for each in SCALARS if isinstance(value, each)), Any)
    plain = decode(encode(value), type=scalar)
    if plain == value:
        return tag(plain, classes)
    if not isinstance(value, Enum):
        raise TypeError(f"it would not come back as a {kind.__name__}")
    if enum_named(kind.__module__, kind.__qualname__) is not kind:
        raise TypeError(f"two classes are named {kind.__qualname__}")
    return ["enum", [kind.__module__, kind.__qualname__, tag(value.value, classes)]]


def _without_class(instance: Any) -> Any:
    """The instance laid out as msgspec writes it, but with the fields' own values."""
    names = names_when_packed(type(instance))
    layout = msgspec.to_builtins(instance, enc_hook=repr)
    if isinstance(layout, dict):
        return layout | {member: getattr(instance, name) for member, name in names.items() if member in layout}
    values = [getattr(instance, name) for name in names.values()]
    return values if instance.__struct_config__.tag is None else [layout[0], *values]


def _tag_model_as_dict(model: Any, classes: Classes) -> Any:
    kind: Any = type(model)
    classes_in(kind)  # Raises for a secret field.
    return _tag_either(model.model_dump(), model.model_dump(mode="json"), classes)


def _tag_either(value: Any, as_json: Any, classes: Classes) -> Any:
    """Pydantic's own types, such as a URL, can be stored only as they are in its JSON."""
    try:
        return tag(value, classes)
    except TypeError:
        if type(value) is dict and type(as_json) is dict and value.keys() == as_json.keys():
            return ["dict", [[name, _tag_either(item, as_json[name], classes)] for name, item in value.items()]]
        if type(value) is list and type(as_json) is list:
            return ["list", [_tag_either(*pair, classes) for pair in zip(value, as_json, strict=True)]]
        return tag(as_json, classes)


def untag(tree: Any, classes: Classes) -> Any:
    if type(tree) is not list:
        return tree
    name, content, *others = tree
    if name == "list":
        return [untag(item, classes) for item in content]
    if name == "dict":
        return {untag(key, classes): untag(item, classes) for key, item in content}
    if name == "unset":
        return msgspec.UNSET
    if name == "plain":  # Only 0.3.0 wrote this.
        return decode(content)
    if name == "zoned":
        return _zoned(*content)
    if name == "zoned time":
        return time.fromisoformat(content[0]).replace(tzinfo=ZoneInfo(content[1]))
    if name == "enum":
        return enum_named(content[0], content[1])(untag(content[2], classes))
    kind = class_named(name, classes)
    if fields_of(kind) is not None:
        instance = build(kind, content, partial(untag, classes=classes | classes_in(kind)))
        for attribute, value in untag(others[0], classes).items() if others else ():
            set_field(instance, attribute, value)
        return instance
    if is_model(kind):
        return load_model(kind, content, partial(untag, classes=classes))
    if kind in COLLECTIONS:
        return kind(untag(item, classes) for item in content)
    return decode(content, type=kind)


def _zoned(text: str, zone_name: str | None) -> datetime:
    moment = datetime.fromisoformat(text)
    offset = moment.utcoffset()
    if not zone_name:
        # On Python 3.10, marshmallow replaces fromisoformat with one that has its own class for an offset.
        return moment if offset is None else moment.replace(tzinfo=timezone(offset))
    zone = ZoneInfo(zone_name)
    # astimezone() alone would move a time in the hour that the clocks skip.
    for fold in (0, 1):
        if (on_the_clock := moment.replace(tzinfo=zone, fold=fold)).utcoffset() == offset:
            return on_the_clock
    return moment.astimezone(zone)
