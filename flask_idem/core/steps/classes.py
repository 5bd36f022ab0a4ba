"""The classes that a stored value may come back as.

A stored name is looked up only among the classes in the annotation, their subclasses, a few from the standard library,
and the enums that are loaded. So stored data can't make us import or call anything else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin, get_type_hints
from uuid import UUID

import msgspec

from .shapes import fields_of, is_model

#: The classes that an annotation mentions. ``Any`` stands for a part of it that says nothing.
Classes = frozenset[Any]

#: These keep their types where no annotation mentions them. A subclass comes before its base.
SCALARS = (Decimal, UUID, datetime, date, time, timedelta, bytearray, msgspec.msgpack.Ext)
COLLECTIONS = (list, tuple, set, frozenset)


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
    if is_unknown and not issubclass(tuple, kind) and all(fields_of(each) is None for each in family_of(kind)):
        raise TypeError(f"a {kind.__name__} can't be stored. Return an id, a dataclass or plain data")
    if issubclass(kind, Iterable) and not issubclass(kind, (str, bytes, bytearray, Enum)):
        return parts or [Any]
    return parts


def _parts_of_model(model: Any) -> list[Any]:
    if "'writeOnly': True" in str(model.model_json_schema()):
        raise TypeError(f"{model.__name__} has a secret field, which Pydantic does not write out")
    # Under the annotation Page[int], a function usually returns Page(...).
    return [model.__pydantic_generic_metadata__["origin"] or model]


def family_of(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from family_of(subclass)


def class_named(name: str, classes: Classes) -> Any:
    mentioned = [kind for kind in classes if isinstance(kind, type) and kind is not object]
    # The subclasses come last, since a class such as str has hundreds.
    subclasses = (each for kind in mentioned for each in family_of(kind))
    for candidates in (mentioned, SCALARS, COLLECTIONS, subclasses):
        if found := [kind for kind in candidates if kind.__qualname__ == name]:
            return found[-1]
    raise TypeError(f"its annotation allows no class named {name}")


def enum_named(module: str, name: str) -> Any:
    """For an enum that no annotation mentions. A script is ``__main__`` in one process, and has its name in another."""
    namesakes = [kind for kind in family_of(Enum) if kind.__qualname__ == name]
    if found := [kind for kind in namesakes if kind.__module__ == module]:
        return found[-1]
    in_script = [kind for kind in namesakes if "__main__" in (module, kind.__module__)]
    if len(in_script) != 1:
        raise TypeError(f"the enum {module}.{name} is not loaded. Name it in the annotation")
    return in_script[0]
