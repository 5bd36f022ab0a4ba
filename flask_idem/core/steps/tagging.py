"""Results that plain MessagePack would change, stored with the name of each value's class.

msgspec reads a value back as its annotation says. That cuts a subclass down to its base and moves a ``datetime`` to
UTC, and it can't tell two dataclasses in a union apart. Such a result is stored as a tree of ``[class name, content]``
pairs instead. A name is looked up only among the classes in the annotation and their subclasses, so stored data can't
make us import or call anything else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from enum import Enum
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin, get_type_hints
from zoneinfo import ZoneInfo

import msgspec
from msgspec.msgpack import decode, encode

from .shapes import fields_of, is_model

#: The classes that an annotation mentions. ``Any`` stands for a part of it that says nothing.
Classes = frozenset[Any]

_PRIMITIVES = frozenset({str, int, float, bool, bytes, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset)


@lru_cache(1024)
def classes_in(annotation: Any) -> Classes:
    """Raises ``TypeError`` if it mentions a class that can't be stored, such as a database row's."""
    found: set[Any] = set()
    waiting = [annotation]
    while waiting:
        hint = waiting.pop()
        if hint not in found:
            found.add(hint)
            waiting += _parts_of(hint)
    return frozenset(map(_class_of, found))


def _class_of(hint: Any) -> Any:
    return get_origin(hint) or hint


def _parts_of(hint: Any) -> list[Any]:
    kind = _class_of(hint)
    parts = [each for each in get_args(hint) if each is not ...]
    if kind is Literal:
        return list(map(type, parts))
    if alias := getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None):
        return [alias, *parts]
    if kind in (Any, object) or not isinstance(kind, type):
        return parts or [Any]
    if kind.__name__ in ("Union", "UnionType", "UnsetType"):
        return parts
    if is_model(kind):
        return _parts_of_model(kind)
    if (fields := fields_of(kind)) is not None or hasattr(kind, "__required_keys__"):
        hints = get_type_hints(kind)
        return [*parts, *(hints.get(name, Any) for name in fields or hints)]
    is_unknown = isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType)
    if is_unknown and not issubclass(tuple, kind) and all(fields_of(each) is None for each in _family_of(kind)):
        raise TypeError(f"a {kind.__name__} can't be stored. Return an id, a dataclass or plain data")
    if issubclass(kind, Iterable) and not issubclass(kind, (str, bytes, bytearray, Enum)):
        return parts or [Any]
    return parts


def _parts_of_model(model: Any) -> list[Any]:
    if "'writeOnly': True" in str(model.model_json_schema()):
        raise TypeError(f"{model.__name__} has a secret field, which Pydantic does not write out")
    # Under the annotation Page[int], a function usually returns Page(...).
    return [model.__pydantic_generic_metadata__["origin"] or model]


def _family_of(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family_of(subclass)


def _class_named(name: str, classes: Classes) -> Any:
    mentioned = [kind for kind in classes if isinstance(kind, type) and kind is not object]
    # The subclasses come second, since a class such as str has hundreds.
    for candidates in (mentioned, (each for kind in mentioned for each in _family_of(kind))):
        if found := [kind for kind in candidates if kind.__qualname__ == name]:
            return found[-1]
    raise TypeError(f"its annotation allows no class named {name}")


def is_plain(value: Any) -> bool:
    """Whether the value is made of lists, dicts and primitives alone. It then needs no tags, which are slow to make."""
    if type(value) is dict:
        value = [*value, *value.values()]
    elif type(value) is not list:
        return type(value) in _PRIMITIVES
    for each in value:  # noqa: SIM110 (all() would recurse on the C stack, which a cycle can overflow)
        if type(each) not in _PRIMITIVES and not is_plain(each):
            return False
    return True


class Tagger:
    """Makes the tree of one value, and learns on the way whether plain MessagePack would have done."""

    is_needed = False
    #: A class that the annotation does not allow, whose value is in the tree as plain data.
    misfit: type | None = None

    def tag(self, value: Any, classes: Classes) -> Any:
        kind: Any = type(value)
        if kind in _PRIMITIVES:
            return value
        if value is msgspec.UNSET:
            return ["unset", None]
        if kind is list:
            return ["list", [self.tag(item, classes) for item in value]]
        if kind is dict:
            return ["dict", [[self._key(key, classes), self.tag(item, classes)] for key, item in value.items()]]
        if isinstance(value, datetime) and value.tzinfo not in (None, timezone.utc):
            self.is_needed = True
            encode(value)  # Raises for a subclass, which would come back as a plain datetime.
            return ["zoned", [value.isoformat(), getattr(value.tzinfo, "key", None)]]
        bases = classes.intersection(kind.__mro__[:-1])
        if not bases:
            return self._as_plain_data(value, classes)
        if (fields := fields_of(kind)) is not None:
            self.is_needed |= bases != {kind}
            inside = classes | classes_in(kind)
            content: Any = {name: self.tag(getattr(value, name), inside) for name in fields}
        elif is_model(kind):
            self.is_needed = True
            content = _dump_model(value)
        elif kind in _COLLECTIONS:
            content = [self.tag(item, classes) for item in value]
        elif kind in classes or isinstance(value, Enum):
            self.is_needed |= kind not in classes
            content = encode(value)
        elif Any in classes:
            return self._as_plain_data(value, classes)
        else:
            raise TypeError(f"it would not come back as a {kind.__name__}. Return a plain {kind.__mro__[1].__name__}")
        if _class_named(kind.__qualname__, classes) is not kind:
            raise TypeError(f"two classes are named {kind.__qualname__}")
        return [kind.__qualname__, content]

    def _key(self, key: Any, classes: Classes) -> Any:
        # SQLAlchemy's column names, for one, are of a subclass of str.
        return str.__str__(key) if isinstance(key, str) and not isinstance(key, Enum) else self.tag(key, classes)

    def _as_plain_data(self, value: Any, classes: Classes) -> Any:
        """For a value whose class the annotation does not mention."""
        kind: Any = type(value)
        if isinstance(value, dict):
            return self.tag(dict(value.items()), classes)
        if isinstance(value, _COLLECTIONS):
            return self.tag(list(value), classes)
        if Any not in classes:
            self.misfit = kind
        if (fields := fields_of(kind)) is not None:
            return self.tag({name: getattr(value, name) for name in fields}, classes)
        if is_model(kind):
            self.is_needed = True
            classes_in(kind)  # Raises for a secret field.
            value = value.model_dump(mode="json")
        return ["plain", encode(value)]


def _dump_model(model: Any) -> str:
    text: str = model.model_dump_json(by_alias=False, round_trip=True)
    if _load_model(type(model), text) != model:
        raise ValueError(f"Pydantic does not read this {type(model).__name__} back from its JSON as it was")
    return text


def _load_model(kind: Any, text: str) -> Any:
    return kind.model_validate_json(text, by_alias=False, by_name=True)


def untag(tree: Any, classes: Classes) -> Any:
    if type(tree) is not list:
        return tree
    name, content = tree
    if name == "list":
        return [untag(item, classes) for item in content]
    if name == "dict":
        return {untag(key, classes): untag(item, classes) for key, item in content}
    if name == "unset":
        return msgspec.UNSET
    if name == "plain":
        return decode(content)
    if name == "zoned":
        moment = datetime.fromisoformat(content[0])
        if content[1]:
            return moment.astimezone(ZoneInfo(content[1]))
        # On Python 3.10, marshmallow replaces fromisoformat with one that has its own class for an offset.
        offset = moment.utcoffset()
        return moment if offset is None else moment.replace(tzinfo=timezone(offset))
    kind = _class_named(name, classes)
    if fields_of(kind) is not None:
        inside = classes | classes_in(kind)
        return _build(kind, {field: untag(item, inside) for field, item in content.items()})
    if is_model(kind):
        return _load_model(kind, content)
    if kind in _COLLECTIONS:
        return kind(untag(item, classes) for item in content)
    return decode(content, type=kind)


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, (tuple, msgspec.Struct)):
        return kind(**fields)
    # As msgspec does it, since __init__ takes no field that has init=False.
    instance = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    if hook := getattr(instance, "__post_init__", None) or getattr(instance, "__attrs_post_init__", None):
        hook()
    return instance
