"""A value as canonical JSON: values that count as the same give the same bytes. Stored names come from these bytes."""

from __future__ import annotations

import decimal
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from enum import Enum
from functools import partial
from typing import Any, NoReturn, get_origin
from uuid import UUID

import msgspec
from msgspec import Raw

from .results import UNFIT
from .shapes import Default, defaults_of, fields_of, is_model

#: Gives the stand-in for a value that has no form in JSON, or raises ``TypeError``.
Other = Callable[[Any], Any]

encode = msgspec.json.Encoder(order="deterministic").encode

_ALREADY_PLAIN = frozenset({str, int, bool, type(None)})
_CONSTANT_FACTORIES: tuple[Any, ...] = (
    *(list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict, Counter),
    *(str, bytes, bytearray, bool, int, float, decimal.Decimal, timedelta),
)
_UNROUNDED = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


class Canonicaliser:
    """Puts the values of one call into their canonical form."""

    #: Whether any value held an instance with fields. Only then can ``OlderCanonicaliser`` give other bytes.
    has_met_fields = False
    #: The names of the classes of instances that hold something, but whose fields are all left out as defaults.
    classes_at_defaults: frozenset[str] = frozenset()

    def plain(self, value: Any, other: Other) -> Any:
        """The value in JSON's terms. Values that are equal, or that a queue turns into one another, come out the same.

        ``other`` stands in for each part that has no such form.
        """
        if type(value) in _ALREADY_PLAIN:
            return value
        if type(value) is float and 1e-4 < abs(value) < 1e15:  # In this range a float is written with no exponent.
            return int(value) if value.is_integer() else value
        if isinstance(value, dict):
            members = {}
            for name, each in dict.items(value):
                text = name if type(name) is str else self._member(name, other)
                members[text] = each if type(each) in _ALREADY_PLAIN else self.plain(each, other)
            if len(members) < len(value):
                raise ValueError("two keys of a dict are the same as text")
            return members
        if isinstance(value, (list, tuple)):
            return [each if type(each) in _ALREADY_PLAIN else self.plain(each, other) for each in value]
        if isinstance(value, Enum):
            return self.plain(value.value, other)
        if isinstance(value, (int, float, decimal.Decimal)):
            return _number(value)
        if isinstance(value, (set, frozenset)):
            return sorted((self.plain(each, other) for each in value), key=encode)
        if isinstance(value, datetime) and value.utcoffset() is not None:
            return value.astimezone(timezone.utc).isoformat()
        if isinstance(value, (date, time)):
            return value.isoformat()
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, (UUID, timedelta)):
            return str(value)
        if isinstance(value, (bytes, bytearray)):
            return value
        if isinstance(value, Sequence):  # Such as a row of a query.
            return self.plain(list(value), other)
        if isinstance(value, Mapping):
            return self.plain(dict(value), other)
        if other is by_class and _primary_key(value):
            return other(value)
        kind: Any = type(value)
        if (fields := fields_of(kind)) is not None:
            self.has_met_fields = True
            return self._instance(value, {name: getattr(value, name) for name in fields}, other)
        if is_model(kind):
            self.has_met_fields = True
            return self._instance(value, dict(value), partial(self._in_a_model, other))
        return other(value)

    def _in_a_model(self, other: Other, value: Any) -> Any:
        """For Pydantic's own types, such as a URL. Its JSON would show every secret as the same stars."""
        from pydantic_core import to_jsonable_python

        if hasattr(value, "get_secret_value"):
            return self.plain(value.get_secret_value(), other)
        return other(value) if isinstance(value, Iterator) else to_jsonable_python(value, fallback=other)

    def _member(self, name: object, other: Other) -> str:
        plain = self.plain(name, other)
        return plain if isinstance(plain, str) else encode(plain).decode()

    def _instance(self, instance: Any, values: dict[str, Any], other: Other) -> dict[str, Any]:
        """An instance's fields under the name of its class, since Created(7) is not Deleted(7).

        A field at its constant default is left out, so that a deploy can add one, unless a model says that it was set.
        A model also lists which of its remaining optional fields were set and which were not. 0.3.0 wrote no such
        lists, so the JSON of a model that has one never equals what 0.3.0 stored for another model.
        """
        kind: Any = type(instance)
        defaults = defaults_of(kind)
        were_set = instance.model_fields_set if is_model(kind) else ()
        fields = {}
        for name, value in values.items():
            default = defaults.get(name) if name not in were_set else None
            # Check identity before encoding, since a default such as msgspec.UNSET has no JSON.
            if default is not None and default.factory is None and value is default.value:
                continue
            plain = self.plain(value, other)
            if default is None or encode(plain) != self._default_json(default, other):
                fields[name] = plain
        if not fields and any(value is not None for value in values.values()):
            self.classes_at_defaults |= {kind.__name__}
        canonical: dict[str, Any] = {kind.__name__: fields}
        if is_model(kind):
            for name in sorted(fields.keys() & defaults.keys()):
                canonical.setdefault(".set" if name in were_set else ".unset", []).append(name)
        return canonical

    def _default_json(self, default: Default, other: Other) -> bytes | None:
        """``None`` where the default is not known to be constant, or has no JSON."""
        factory = get_origin(default.factory) or default.factory
        if factory is None:
            with suppress(*UNFIT, ArithmeticError):
                return encode(self.plain(default.value, other))
        elif factory in _CONSTANT_FACTORIES:
            return encode(self.plain(factory(), other))
        elif isinstance(factory, type) and (fields_of(factory) is not None or is_model(factory)):
            return encode({factory.__name__: {}})  # An instance with each field at its own default.
        return None


class OlderCanonicaliser(Canonicaliser):
    """The canonical form of 0.3.0 and before, to find what they stored: every field counts, and only by its value."""

    def _instance(self, instance: Any, values: dict[str, Any], other: Other) -> dict[str, Any]:
        return {type(instance).__name__: self.plain(values, other)}


def refuse(value: object) -> NoReturn:
    raise TypeError(f"it is or holds an object of the class {type(value).__name__}")


def by_class(value: object) -> object:
    return {"class": type(value).__name__, "id": _primary_key(value)}


def _primary_key(value: object) -> str | None:
    """Of an SQLAlchemy model's row. Its other columns may have changed by the next attempt."""
    sqlalchemy = sys.modules.get("sqlalchemy")
    state = sqlalchemy and sqlalchemy.inspect(value, raiseerr=False)
    return repr(state.identity) if state is not None and getattr(state, "is_instance", False) else None


def _number(value: float | decimal.Decimal) -> object:
    number = _UNROUNDED.normalize(decimal.Decimal(float.__repr__(value) if isinstance(value, float) else value))
    if not number.is_finite():
        return str(number)
    return Raw(format(number or 0, "f" if number and abs(number.adjusted()) < 400 else ""))
