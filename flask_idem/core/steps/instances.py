"""Rebuilds an instance of a dataclass, an attrs class, a ``Struct`` or a named tuple, with its fields as stored.

A hook such as ``__post_init__`` runs on each load, since it may check the value, or set up what is not stored. It has
already had its effect on the stored fields, so whatever it does to them this time is undone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

import msgspec

from .classes import SCALARS
from .shapes import defaults_of, fields_of, is_plain

# Shows whether a hook has changed a value in place.
_snapshot = msgspec.msgpack.Encoder(enc_hook=repr).encode


def hook_of(kind: Any) -> Any:
    return getattr(kind, "__post_init__", None) or getattr(kind, "__attrs_post_init__", None)


def set_field(instance: object, name: str, value: object) -> None:
    """Set the field even if the class is frozen, and without running an attrs class's converters."""
    if isinstance(instance, msgspec.Struct):
        msgspec.structs.force_setattr(instance, name, value)
    else:
        object.__setattr__(instance, name, value)


def other_attributes(instance: object) -> dict[str, Any]:
    """The simple attributes that a hook has set beside the fields. Its next run might give them other values."""
    kind: Any = type(instance)
    if not hook_of(kind):
        return {}
    attributes = getattr(instance, "__dict__", {})
    others = {name: attributes[name] for name in sorted(attributes.keys() - set(fields_of(kind) or ()))}
    return {name: value for name, value in others.items() if type(value) in SCALARS or is_plain(value)}


def names_when_packed(kind: Any) -> dict[str, str]:
    """The name of the field behind each member that msgspec writes. A ``Struct`` may rename its fields."""
    fields = fields_of(kind) or ()
    return dict(zip(getattr(kind, "__struct_encode_fields__", fields), fields, strict=True))


def build(kind: Any, stored: dict[str, Any], load: Callable[[Any], Any]) -> Any:
    """``load`` makes a fresh value of a stored field. Raises ``TypeError`` where the class has changed too much."""
    names = fields_of(kind) or ()
    if lost := stored.keys() - set(names):
        raise TypeError(f"it was stored with the field {min(lost)!r}, which {kind.__name__} no longer has")
    fields = {name: load(item) for name, item in stored.items()}
    if not hook_of(kind):
        return _instantiate(kind, fields)
    snapshots = {name: _snapshot(value) for name, value in fields.items()}
    instance = _instantiate(kind, fields)
    for name, value in fields.items():
        is_intact = _snapshot(value) == snapshots[name]
        set_field(instance, name, value if is_intact else load(stored[name]))
    return instance


def _instantiate(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, msgspec.Struct):
        return kind(**fields)
    if issubclass(kind, tuple):
        # A subclass of a named tuple may have a __new__ that changes the fields, so this calls the named tuple's own.
        base: Any = next(each for each in kind.__mro__ if "_fields" in vars(each))
        return base.__new__(kind, **fields)
    # As msgspec does it, since __init__ takes no field that has init=False.
    instance = object.__new__(kind)
    for name, value in fields.items():
        set_field(instance, name, value)
    for name, default in defaults_of(kind).items():
        if name not in fields:
            set_field(instance, name, default.make(instance))
    if hook := hook_of(kind):
        hook(instance)
    if missing := [name for name in fields_of(kind) or () if not hasattr(instance, name)]:
        raise TypeError(f"it was stored without the field {missing[0]!r}, which {kind.__name__} now requires")
    return instance


def undo_hooks(value: Any, stored: Any) -> None:
    """For a value that msgspec has read, running each hook on the way. ``stored`` is the same bytes as plain data."""
    kind: Any = type(value)
    if type(stored) not in (dict, list):
        return
    if fields_of(kind) is not None:
        for name, item in _by_field(kind, stored).items():
            undo_hooks(getattr(value, name), item)
            if hook_of(kind) and _snapshot(getattr(value, name)) != _snapshot(item):
                _read_again(value, name, item)
    elif kind is dict and type(stored) is dict:
        undo_hooks(list(value.values()), list(stored.values()))
    elif kind in (list, tuple):
        for each, item in zip(value, stored, strict=False):
            undo_hooks(each, item)


def _by_field(kind: Any, stored: Any) -> dict[str, Any]:
    names = names_when_packed(kind)
    if type(stored) is dict:
        return {names[member]: item for member, item in stored.items() if member in names}
    has_tag = issubclass(kind, msgspec.Struct) and kind.__struct_config__.tag is not None
    return dict(zip(names.values(), stored[1:] if has_tag else stored, strict=False))


def _read_again(instance: object, name: str, stored: Any) -> None:
    hint = get_type_hints(type(instance)).get(name, Any)
    if isinstance(hint, TypeVar) or getattr(hint, "__parameters__", None):
        return  # Only the function's annotation knows this field's type.
    value = msgspec.msgpack.decode(_snapshot(stored), type=hint, dec_hook=validated)
    undo_hooks(value, stored)
    set_field(instance, name, value)


def validated(kind: Any, value: object) -> object:
    """msgspec's hook for a class that it does not know. An operator's JSON may stand for a Pydantic model."""
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value
