"""What a call is: its key and its fingerprint, from its arguments. Stored names come from these bytes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from ..digests import digest
from ..errors import ConfigurationError
from .canonical_json import Canonicaliser, OlderCanonicaliser, by_class, encode, refuse
from .results import UNFIT
from .shapes import signature_of

_MAX_SHOWN_KEY = 255
_NULL = Raw(b"null")
_NOT_ASKED = object()
_decode = msgspec.json.Decoder(float_hook=str).decode


class Identity(NamedTuple):
    key: bytes
    #: The key as logs and operators see it.
    shown: str
    fingerprint: bytes
    #: The identity that 0.3.0 gave this call, where that differs.
    older: Identity | None = None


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
        self._defaults_json = {kind: self._encode_defaults(kind()) for kind in (Canonicaliser, OlderCanonicaliser)}

    def _encode_defaults(self, canonicaliser: Canonicaliser) -> dict[str, Raw]:
        encoded = {}
        for name, parameter in self.signature.parameters.items():
            if parameter.default is not parameter.empty:
                with suppress(ConfigurationError):
                    encoded[name] = self._value_json(parameter.default, name, canonicaliser)
        return encoded

    def check_order(self, option: str, function: Any) -> None:
        """Refuse an option's function whose parameters are in another order.

        It is given the arguments by position, so a misplaced parameter would get the wrong value.
        """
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
        """Call another function with this call's arguments, always in one way: by position, and with the defaults."""
        if values := self._in_order(call):
            return function(*values)
        if (bound := self._bind(call)) is None:
            return function(*call.args, **call.keywords)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    def identify(self, call: partial[Any], fingerprint: object) -> Identity:
        """``fingerprint`` is the option. Raises ``ConfigurationError``."""
        key = self._ask(self._key, call, "key=")
        compared = self._ask(fingerprint, call, "fingerprint=")
        has_fingerprint = callable(fingerprint) or (fingerprint is not False and self._key is not None)

        def identity_by(canonicaliser: Canonicaliser) -> Identity:
            key_json, shown = (
                self._whole_call(call, canonicaliser) if key is _NOT_ASKED else self._chosen(key, canonicaliser)
            )
            if not (shown.isprintable() and 0 < len(shown) <= _MAX_SHOWN_KEY):
                shown = digest(key_json).hex()[:32]
            return Identity(
                key_json, shown, digest(self._call_json(call, compared, canonicaliser)) if has_fingerprint else b""
            )

        canonicaliser = Canonicaliser()
        identity = identity_by(canonicaliser)
        if canonicaliser.has_met_fields:
            with suppress(ConfigurationError):  # 0.3.0 stored nothing for a call that it refused.
                if (older := identity_by(OlderCanonicaliser())) != identity:
                    return identity._replace(older=older)
        return identity

    def canonical_json(self, call: partial[Any], fingerprint: object, *, older: bool = False) -> bytes:
        """What two calls must have in common to be the same, as JSON.

        With ``older``, the JSON that 0.3.0 made. A call that 0.3.0 would have refused gets the present JSON.
        """
        compared = self._ask(fingerprint, call, "fingerprint=")
        if older:
            with suppress(ConfigurationError):
                return self._call_json(call, compared, OlderCanonicaliser())
        return self._call_json(call, compared, Canonicaliser())

    def _call_json(self, call: partial[Any], compared: object, canonicaliser: Canonicaliser) -> bytes:
        if compared is _NOT_ASKED:
            return encode(self._given(call, canonicaliser))
        return bytes(self._value_json(compared, "fingerprint=", canonicaliser))

    def _ask(self, function: object, call: partial[Any], option: str) -> object:
        """What the option's function returns for this call, or ``_NOT_ASKED`` if the option is no function."""
        if not callable(function):
            return _NOT_ASKED
        asking = self.passed_to(partial(partial, function), call)
        try:
            return asking()
        except TypeError as error:
            raise self._refusal(f"Its {option} function is given all of its arguments, and failed: {error}") from error

    def _whole_call(self, call: partial[Any], canonicaliser: Canonicaliser) -> tuple[bytes, str]:
        given = self._given(call, canonicaliser)
        if missing := [name for name, value in given.items() if value == _NULL]:
            raise self._refusal(f"Its argument {missing[0]!r} is None, and would be part of its key. Give it key=")
        if not given and all(default == _NULL for default in self._defaults_json[type(canonicaliser)].values()):
            raise self._refusal("It has no arguments to make its key of. Give it key=")
        return encode(given), ""  # Never shown: any argument may be a secret.

    def _chosen(self, key: object, canonicaliser: Canonicaliser) -> tuple[bytes, str]:
        plain = _decode(self._value_json(key, "key=", canonicaliser))
        try:
            text = _as_text(plain, canonicaliser.classes_at_defaults)
        except LookupError:
            raise self._refusal("Its key is or holds None or an empty value, which makes many calls one") from None
        return encode(text), text if isinstance(text, str) else encode(text).decode()

    def _given(self, call: partial[Any], canonicaliser: Canonicaliser) -> dict[str, Raw]:
        """The arguments that differ from their defaults, so that adding an optional parameter changes no key."""
        if values := self._in_order(call):
            arguments = dict(zip(self._names, values, strict=True))
        elif bound := self._bind(call):
            arguments = bound.arguments
        else:
            return {
                "*": self._value_json(list(call.args), "*", canonicaliser),
                "**": self._value_json(call.keywords, "**", canonicaliser),
            }
        given = {}
        for name, value in arguments.items():
            parameter = self.signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                value = list(value)  # If it can't be compared, the name of its class is stored.
            if value is not parameter.default:
                encoded = self._value_json(value, name, canonicaliser)
                if encoded != self._defaults_json[type(canonicaliser)].get(name):
                    given[name] = encoded
        return given

    def _value_json(self, value: object, source: str, canonicaliser: Canonicaliser) -> Raw:
        is_strict = self._strict or source == "fingerprint="
        try:
            return Raw(encode(canonicaliser.plain(value, refuse if is_strict else by_class)))
        except (*UNFIT, ArithmeticError) as error:
            if not is_strict:
                return Raw(encode(by_class(value)))
            what = f"What its {source} returned" if source.endswith("=") else f"Its argument {source!r}"
            fix = "Have key= and fingerprint= pick values that can, such as ids"
            raise self._refusal(f"{what} can't be compared: {error}. {fix}") from error

    def _refusal(self, why: str) -> ConfigurationError:
        return ConfigurationError(f"The function {self._name!r} was not called. {why}.")


def _by_position(signature: inspect.Signature) -> list[str]:
    return [each.name for each in signature.parameters.values() if each.kind < each.VAR_POSITIONAL]


def _as_text(key: Any, classes_at_defaults: frozenset[str]) -> Any:
    """An id is the same key as 7 from a message and as "7" from a URL. Raises ``LookupError`` on a missing part."""
    if key in (None, "", [], {}):
        raise LookupError
    if any(key == {name: {}} for name in classes_at_defaults):  # Page(number=1) lacks nothing if 1 is the default.
        return key
    if isinstance(key, dict):
        return {name: _as_text(part, classes_at_defaults) for name, part in key.items()}
    return [_as_text(part, classes_at_defaults) for part in key] if isinstance(key, list) else str(key)
