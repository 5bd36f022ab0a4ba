"""Whether a value that was read back is the one that was stored."""

from __future__ import annotations

from typing import Any

from .instances import other_attributes
from .shapes import PRIMITIVES, fields_of, is_plain


def is_kept(value: Any, back: Any, *, may_convert: bool) -> bool:
    """Whether ``back``, which an annotation made of the value's plain MessagePack, has lost nothing.

    With ``may_convert``, plain data may have become the annotated type, as an operator's JSON must. That does not hold
    inside an instance, which has to come back equal.
    """
    kind: Any = type(value)
    if kind in PRIMITIVES:
        is_nan = value != value and back != back
        return back == value or is_nan or (may_convert and type(back) not in PRIMITIVES)
    if (fields := fields_of(kind)) is not None:
        if type(back) is not kind or other_attributes(value):
            return False
        return all(is_kept(getattr(value, name), getattr(back, name), may_convert=False) for name in fields)
    if isinstance(value, dict):
        if type(back) is dict:
            return _are_kept(list(value.items()), list(back.items()), may_convert)
        rich = {str(name): item for name, item in value.items() if not is_plain(item)}
        return may_convert and _are_kept(rich.values(), [getattr(back, *each) for each in rich.items()], may_convert)
    if kind is list and may_convert and isinstance(back, (set, frozenset)):
        return is_plain(value)
    if kind in (list, tuple):
        has_its_type = isinstance(back, kind) or (may_convert and isinstance(back, tuple))
        return has_its_type and _are_kept(value, back, may_convert)
    # Equality overlooks a time zone, and an IntEnum that has become a number. repr() shows both.
    if kind in (set, frozenset):
        return bool(back == value) and sorted(map(repr, back)) == sorted(map(repr, value))
    return type(back) is kind and back == value and repr(back) == repr(value)


def _are_kept(values: Any, backs: Any, may_convert: bool) -> bool:
    pairs = zip(values, backs, strict=True)
    return len(values) == len(backs) and all(is_kept(value, back, may_convert=may_convert) for value, back in pairs)


def check_no_field_is_lost(stored: Any, loaded: Any) -> None:
    """Both are plain data: what was stored, and the loaded value written out again. Raises ``TypeError``."""
    if type(stored) is dict and type(loaded) is dict:
        for name, item in stored.items():
            if name not in loaded:
                raise TypeError(f"it was stored with the field {name!r}, which its class no longer has")
            check_no_field_is_lost(item, loaded[name])
    elif type(stored) is list and type(loaded) is list:
        if len(loaded) < len(stored):
            raise TypeError("it was stored with more items than its class now has")
        for item, loaded_item in zip(stored, loaded, strict=False):
            check_no_field_is_lost(item, loaded_item)
