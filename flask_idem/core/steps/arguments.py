"""What a call is: its key and its fingerprint, from its arguments. Stored names come from these bytes."""

from __future__ import annotations

import decimal
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import msgspec
from msgspec import Raw

from ..digests import digest
from ..errors import ConfigurationError
from .results import UNFIT
from .shapes import fields_of, is_model, signature_of

_MAX_SHOWN_KEY = 255
_ALREADY_PLAIN = frozenset({str, int, bool, type(None)})
_NULL = Raw(b"null")
_UNROUNDED = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
_encode = msgspec.json.Encoder(order="deterministic").encode
_decode = msgspec.json.Decoder(float_hook=str).decode


class Identity(NamedTuple):
    key: bytes
    #: The key as logs and operators see it.
    shown: str
    fingerprint: bytes


class Arguments:
    """The parameters of one function, and how its calls are told apart."""

    def __init__(
        self, function: Callable[..., Any], name: str, key: Callable[..., object] | None = None, *, strict: bool = True
    ) -> None:
        """Unless ``strict``, a value that can't be compared counts by its class."""
        try:
            self.signature = signature_of(function)
        except ValueError:  # Some built-in functions have none.
            self.signature = signature_of(lambda *args, **kwargs: None)
        parameters = self.signature.parameters
        is_ordinary = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._names = tuple(parameters) if is_ordinary else ()
        self._strict = strict
        self._name = name
        self._key = key
        self._spelled_defaults: dict[str, Raw] = {}
        for parameter in parameters.values():
            if parameter.default is not parameter.empty:
                with suppress(ConfigurationError):
                    self._spelled_defaults[parameter.name] = self._spelled(parameter.default, parameter.name)

    def check_order(self, option: str, function: Any) -> None:
        """That function is given the arguments by position, so a name in another place would get another's value."""
        try:
            theirs = _by_position(signature_of(function))
        except (TypeError, ValueError):  # It is no function, or a built-in one.
            return
        own = _by_position(self.signature)
        for place, name in enumerate(theirs):
            if name in own and own.index(name) != place:
                raise ConfigurationError(
                    f"{option}= of {self._name!r} has its parameter {name!r} in another place than the function has."
                    f" It is given the arguments by position: {', '.join(own)}."
                )

    def _bind(self, call: partial[Any]) -> inspect.BoundArguments | None:
        """``None`` where a step's call lacks an argument, such as a connection that its decorator fills in."""
        try:
            return self.signature.bind(*call.args, **call.keywords)
        except TypeError:
            if self._strict:
                raise
            return None

    def _in_order(self, call: partial[Any]) -> tuple[Any, ...] | None:
        """The arguments of the usual call, which gives each of some ordinary parameters. ``Signature.bind`` is slow."""
        rest = self._names[len(call.args) :]
        if self._names and len(call.args) <= len(self._names) and call.keywords.keys() == set(rest):
            return *call.args, *map(call.keywords.get, rest)
        return None

    def passed_to(self, function: Callable[..., Any], call: partial[Any]) -> Any:
        """Call another function with this call's arguments, in one spelling: by position, and with the defaults."""
        if values := self._in_order(call):
            return function(*values)
        if (bound := self._bind(call)) is None:
            return function(*call.args, **call.keywords)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    def identify(self, call: partial[Any], fingerprint: object) -> Identity:
        """``fingerprint`` is the option. Raises ``ConfigurationError``."""
        key, shown = self._whole_call(call) if self._key is None else self._chosen(self._ask(self._key, call, "key="))
        if not (shown.isprintable() and 0 < len(shown) <= _MAX_SHOWN_KEY):
            shown = digest(key).hex()[:32]
        if fingerprint is False or (self._key is None and not callable(fingerprint)):
            return Identity(key, shown, b"")
        return Identity(key, shown, digest(self.spell(call, fingerprint)))

    def spell(self, call: partial[Any], fingerprint: object) -> bytes:
        """What two calls must have in common to be the same, as JSON."""
        if callable(fingerprint):
            return bytes(self._spelled(self._ask(fingerprint, call, "fingerprint="), "fingerprint="))
        return _encode(self._given(call))

    def _ask(self, function: Callable[..., object], call: partial[Any], option: str) -> object:
        asking = self.passed_to(partial(partial, function), call)
        try:
            return asking()
        except TypeError as error:
            raise self._refusal(f"Its {option} function is given all of its arguments, and failed: {error}") from error

    def _whole_call(self, call: partial[Any]) -> tuple[bytes, str]:
        given = self._given(call)
        if missing := [name for name, value in given.items() if value == _NULL]:
            raise self._refusal(f"Its argument {missing[0]!r} is None, and would be part of its key. Give it key=")
        if not given and all(default == _NULL for default in self._spelled_defaults.values()):
            raise self._refusal("It has no arguments to make its key of. Give it key=")
        return _encode(given), ""  # Never shown: any argument may be a secret.

    def _chosen(self, key: object) -> tuple[bytes, str]:
        plain = _decode(self._spelled(key, "key="))
        try:
            text = _as_text(plain)
        except LookupError:
            raise self._refusal("Its key is or holds None or an empty value, which makes many calls one") from None
        return _encode(text), text if isinstance(text, str) else _encode(text).decode()

    def _given(self, call: partial[Any]) -> dict[str, Raw]:
        """Without those at their defaults, so that a deploy can add an optional parameter and rename no key."""
        if values := self._in_order(call):
            arguments = dict(zip(self._names, values, strict=True))
        elif bound := self._bind(call):
            arguments = bound.arguments
        else:
            return {"*": self._spelled(list(call.args), "*"), "**": self._spelled(call.keywords, "**")}
        given = {}
        for name, value in arguments.items():
            parameter = self.signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                value = list(value)  # If it can't be compared, the name of its class is stored.
            if value is not parameter.default:
                spelled = self._spelled(value, name)
                if spelled != self._spelled_defaults.get(name):
                    given[name] = spelled
        return given

    def _spelled(self, value: object, source: str) -> Raw:
        is_strict = self._strict or source == "fingerprint="
        try:
            return Raw(_encode(_plain(value, _refuse if is_strict else _by_class)))
        except (*UNFIT, ArithmeticError) as error:
            if not is_strict:
                return Raw(_encode(_by_class(value)))
            what = f"What its {source} returned" if source.endswith("=") else f"Its argument {source!r}"
            fix = "Have key= and fingerprint= pick values that can, such as ids"
            raise self._refusal(f"{what} can't be compared: {error}. {fix}") from error

    def _refusal(self, why: str) -> ConfigurationError:
        return ConfigurationError(f"The function {self._name!r} was not called. {why}.")


def _by_position(signature: inspect.Signature) -> list[str]:
    return [each.name for each in signature.parameters.values() if each.kind < each.VAR_POSITIONAL]


def _plain(value: Any, other: Callable[[Any], Any]) -> Any:
    """The value in JSON's terms. Values that are equal, or that a queue turns into one another, come out the same.

    ``other`` stands in for each part that has no such form.
    """
    if type(value) in _ALREADY_PLAIN:
        return value
    if type(value) is float and 1e-4 < abs(value) < 1e15:  # Here repr() has no exponent, and is quicker than Decimal.
        return Raw(repr(value).removesuffix(".0"))
    if isinstance(value, dict):
        members = {}
        for name, each in dict.items(value):
            text = name if type(name) is str else _member(name, other)
            members[text] = each if type(each) in _ALREADY_PLAIN else _plain(each, other)
        if len(members) < len(value):
            raise ValueError("two keys of a dict are the same as text")
        return members
    if isinstance(value, (list, tuple)):
        return [each if type(each) in _ALREADY_PLAIN else _plain(each, other) for each in value]
    if isinstance(value, Enum):
        return _plain(value.value, other)
    if isinstance(value, (int, float, decimal.Decimal)):
        return _number(value)
    if isinstance(value, (set, frozenset)):
        return sorted((_plain(each, other) for each in value), key=_encode)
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
        return _plain(list(value), other)
    if isinstance(value, Mapping):
        return _plain(dict(value), other)
    if other is _by_class and _primary_key(value):
        return other(value)
    kind: Any = type(value)
    # With the class, since Created(7) is not Deleted(7).
    if (fields := fields_of(kind)) is not None:
        return {kind.__name__: {name: _plain(getattr(value, name), other) for name in fields}}
    if is_model(kind):
        return {kind.__name__: _plain(dict(value), partial(_in_a_model, other))}
    return other(value)


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"it is or holds an object of the class {type(value).__name__}")


def _by_class(value: object) -> object:
    return {"class": type(value).__name__, "id": _primary_key(value)}


def _primary_key(value: object) -> str | None:
    """Of an SQLAlchemy model's row. Its other columns may have changed by the next attempt."""
    sqlalchemy = sys.modules.get("sqlalchemy")
    state = sqlalchemy and sqlalchemy.inspect(value, raiseerr=False)
    return repr(state.identity) if state is not None and getattr(state, "is_instance", False) else None


def _in_a_model(other: Callable[[Any], Any], value: Any) -> Any:
    """For Pydantic's own types, such as a URL. Its JSON would show every secret as the same stars."""
    from pydantic_core import to_jsonable_python

    if hasattr(value, "get_secret_value"):
        return _plain(value.get_secret_value(), other)
    return other(value) if isinstance(value, Iterator) else to_jsonable_python(value, fallback=other)


def _member(name: object, other: Callable[[Any], Any]) -> str:
    plain = _plain(name, other)
    return plain if isinstance(plain, str) else _encode(plain).decode()


def _number(value: float | decimal.Decimal) -> object:
    number = _UNROUNDED.normalize(decimal.Decimal(float.__repr__(value) if isinstance(value, float) else value))
    if not number.is_finite():
        return str(number)
    return Raw(format(number or 0, "f" if number and abs(number.adjusted()) < 400 else ""))


def _as_text(key: Any) -> Any:
    """An id is the same key as 7 from a message and as "7" from a URL. Raises ``LookupError`` on a missing part."""
    if key in (None, "", [], {}):
        raise LookupError
    if isinstance(key, dict):
        return {name: _as_text(part) for name, part in key.items()}
    return [_as_text(part) for part in key] if isinstance(key, list) else str(key)
