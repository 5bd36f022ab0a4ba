"""What a class or a function is made of, for the code that stores results and the code that compares arguments."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # By default these evaluate every annotation, and a name that is imported under TYPE_CHECKING raises NameError.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    annotations_of = partial(get_annotations, format=Format.FORWARDREF)
else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations


@lru_cache(1024)
def fields_of(kind: Any) -> tuple[str, ...] | None:
    """The field names of a dataclass, a msgspec ``Struct``, a named tuple or an attrs class."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return getattr(kind, "_fields" if issubclass(kind, tuple) else "__struct_fields__", None)


def is_model(kind: type) -> bool:
    """Whether it is a Pydantic 2 model. An app that has not imported Pydantic has none."""
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and hasattr(kind, "model_validate_json") and issubclass(kind, pydantic.BaseModel)


PRIMITIVES = frozenset({str, int, float, bool, bytes, type(None)})


def is_plain(value: Any) -> bool:
    """Whether the value is made of lists, dicts and primitives alone. It then needs no tags, which are slow to make."""
    if type(value) is dict:
        value = [*value, *value.values()]
    elif type(value) is not list:
        return type(value) in PRIMITIVES
    for each in value:  # noqa: SIM110 (all() would recurse on the C stack, which a cycle can overflow)
        if type(each) not in PRIMITIVES and not is_plain(each):
            return False
    return True


class Default(NamedTuple):
    """What an optional field holds where it is not given: the factory's result if there is one, or else the value."""

    value: Any
    factory: Callable[..., Any] | None = None
    takes_self: bool = False

    def make(self, instance: object) -> Any:
        if self.factory is None:
            return self.value
        return self.factory(instance) if self.takes_self else self.factory()


@lru_cache(1024)
def defaults_of(kind: Any) -> dict[str, Default]:
    """The optional fields of a Pydantic model, or of a class that has ``fields_of``."""
    if is_model(kind):
        optional = {name: field for name, field in kind.model_fields.items() if not field.is_required()}
        return {name: Default(field.default, field.default_factory) for name, field in optional.items()}
    if dataclasses.is_dataclass(kind):
        return _defaults_of_dataclass(kind)
    if hasattr(kind, "__attrs_attrs__"):
        attrs = sys.modules["attr"]
        given = {field.name: field.default for field in kind.__attrs_attrs__}
        return {name: _default(each, attrs.Factory) for name, each in given.items() if each is not attrs.NOTHING}
    if issubclass(kind, tuple):
        return {name: Default(each) for name, each in getattr(kind, "_field_defaults", {}).items()}
    # msgspec.structs.fields() would evaluate the annotations, which may name what is not imported.
    given = dict(zip(reversed(kind.__struct_fields__), reversed(kind.__struct_defaults__), strict=False))
    return {name: _default(each, _STRUCT_FACTORY) for name, each in given.items() if each is not msgspec.NODEFAULT}


def _defaults_of_dataclass(kind: Any) -> dict[str, Default]:
    defaults = {}
    for field in dataclasses.fields(kind):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = Default(None, field.default_factory)
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = Default(field.default)
    return defaults


# msgspec does not export the class in which it wraps a field's factory.
_STRUCT_FACTORY = type(msgspec.defstruct("Probe", [("items", list, [])]).__struct_defaults__[0])


def _default(given: Any, factory_class: Any) -> Default:
    if isinstance(given, factory_class):
        return Default(None, given.factory, getattr(given, "takes_self", False))
    return Default(given)
