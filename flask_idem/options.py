"""Each option, declared once: its type, its default, how it is read from code or from text, and what it takes."""

# ruff: noqa: RUF009

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

import msgspec
from werkzeug.utils import import_string

from .errors import ConfigurationError
from .stores.base import Store

if TYPE_CHECKING:
    from regex import Pattern

#: Set for a whole app, and no part of a policy.
APP_WIDE = ("store", "prefix", "secret", "encryption_keys", "docs_url")
#: The settings from which a key's stored name comes.
RENAMING = ("store", "prefix", "namespace", "scope", "scope_by")
FORM_FIELD = "idempotency_key"
#: The ``on_crash`` of a ``@webhook`` that states none. A plan has "rerun" in its place, and marks commits.
RERUN_UNLESS_COMMITTED = object()

_MAX_SECONDS = 10 * 366 * 24 * 3600
_SCOPE_PARTS = ("caller", "endpoint", "host", "query", "ip")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class KeySource:
    """A place in a request where its key may be."""

    kind: Literal["header", "json", "route", "form", "function"]
    name: str
    function: Callable[[], object] | None = None
    aliases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ConfigurationError(f"from_{self.kind}() takes a name, not {self.name!r}.")
        self.variables  # noqa: B018

    def __repr__(self) -> str:
        return f"{self.name}()" if self.function else f"from_{self.kind}({self.name!r})"

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The WSGI names of the headers that it reads."""
        return tuple(map(variable_of, (self.name, *self.aliases))) if self.kind == "header" else ()


@lru_cache(64)
def variable_of(header: str) -> str:
    if not _HEADER_NAME.fullmatch(header):
        raise ConfigurationError(f"Expected a header's name, not {header!r}.")
    return f"HTTP_{header.upper().replace('-', '_')}"


def _convert(kind: Any, value: Any) -> Any:
    """Text is read too, since that is what the environment holds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, str):
        value = value.strip().lower()
    return msgspec.convert(value, kind, strict=False)


def _between(kind: type, low: float, high: float | None = None) -> Callable[[Any], Any]:
    return partial(_convert, Annotated[kind, msgspec.Meta(ge=low, le=high)])


_status = _between(int, 200, 599)


def _function(value: Any) -> Any:
    function = import_string(value) if isinstance(value, str) else value
    if not callable(function):
        raise TypeError
    return function


def _items(value: Any) -> list[Any]:
    return value.replace(",", " ").split() if isinstance(value, str) else list(value)


def _keys(value: Any) -> tuple[KeySource, ...]:
    sources = tuple(map(_key, value if isinstance(value, (list, tuple)) else [value]))
    if not sources:
        raise ValueError
    return sources


def _key(value: Any) -> KeySource:
    if isinstance(value, KeySource):
        return value
    if isinstance(value, str):
        return KeySource("header", value)
    if str(getattr(value, "__module__", "")).startswith(f"{__package__}."):
        raise TypeError  # from_form, where from_form() was meant
    return KeySource("function", getattr(value, "__name__", None) or repr(value), _function(value))


def _headers(value: Any) -> frozenset[str]:
    return frozenset(map(variable_of, _items(value)))


def _previous(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, Mapping) or not value or not set(value) <= set(RENAMING):
        raise ValueError
    return {**value, **parse_options(without_app_wide(value))}


def _pattern(value: Any) -> Pattern[str] | None:
    import regex

    source = getattr(value, "pattern", value)
    if not isinstance(source, str):
        raise TypeError
    flags = getattr(value, "flags", 0)
    if isinstance(value, re.Pattern) and flags & re.ASCII:
        flags = flags & ~re.ASCII.value | regex.ASCII  # The one flag that the two packages number differently.
    try:
        return regex.compile(source, flags)
    except regex.error as error:
        raise ValueError(str(error)) from error


def _statuses(value: Any) -> frozenset[int]:
    statuses: set[int] = set()
    if isinstance(value, int):
        value = [value]
    if isinstance(value, (str, list, tuple, set, frozenset)):
        for item in _items(value):
            ends = item.split("-", 1) if isinstance(item, str) else [item]
            statuses.update(range(_status(ends[0]), _status(ends[-1]) + 1))
    else:
        statuses.update(status for status in range(200, 600) if status in value)
    if not statuses:
        raise ValueError
    return frozenset(statuses)


def _fingerprint(value: Any) -> Any:
    if callable(value):
        return value
    return {"content": "content", "bytes": "bytes", "false": False, "0": False}[str(value).lower()]


def _scope_by(value: Any) -> tuple[str, ...]:
    # The order is fixed, since stored names depend on it.
    return tuple(sorted({part.lower() for part in map(str, _items(value))}, key=_SCOPE_PARTS.index))


def _namespace(value: Any) -> str | None:
    if not isinstance(value, (str, int, float)):
        raise TypeError
    return str(value) or None


def _option(default: Any, parse: Callable[[Any], Any], takes: str) -> Any:
    """``takes`` ends the sentence "It must be ..."."""
    return field(default=default, metadata={"parse": parse, "takes": takes})


def _optional(parse: Callable[[Any], Any], takes: str) -> Any:
    return _option(None, lambda value: None if value is None else parse(value), takes)


def _choice(*words: str) -> Any:
    takes = f"{', '.join(map(repr, words[:-1]))} or {words[-1]!r}"
    return _option(words[0], partial(_convert, Literal[words]), takes)


def _switch() -> Any:
    return _option(False, partial(_convert, bool), "True or False")


def _duration(default: float | None, low: float = 0.001) -> Any:
    takes = f"a timedelta or a number of seconds, from {low} and up to ten years"
    return _option(default, _between(float, low, _MAX_SECONDS), takes)


DEFAULT_KEY = KeySource("header", "Idempotency-Key", aliases=("X-Idempotency-Key",))
_FUNCTION = "a function, or its import path"


@dataclass(frozen=True, slots=True)
class Policy:
    """The options of one route or function, merged. docs/options.md says what each means."""

    key: tuple[KeySource, ...] = _option(
        (DEFAULT_KEY,),
        _keys,
        "a header's name, a function, from_header(...), from_json(...), from_route(...), from_form(), or a list",
    )
    required: bool | Callable[[], object] = _option(
        True, lambda value: value if callable(value) else _convert(bool, value), "True, False or a function"
    )
    max_key_length: int = _option(255, _between(int, 1, 4096), "a whole number from 1 to 4096")
    key_pattern: Pattern[str] | None = _optional(_pattern, "a valid regular expression")
    on_duplicate: Literal["replay"] | int = _option(
        "replay",
        lambda value: "replay" if str(value).lower() == "replay" else _status(value),
        "'replay' or a status from 200 to 599",
    )
    ttl: float = _duration(24 * 3600.0)
    lease: float = _duration(30.0)
    on_crash: Literal["hold", "rerun"] = _choice("hold", "rerun")
    on_error: Literal["hold", "release"] = _choice("hold", "release")
    resumable: bool = _switch()
    recover: Callable[..., object] | None = _optional(_function, _FUNCTION)
    #: ``None`` leaves it to the key's source.
    wait: float | None = _duration(None, 0)
    store_statuses: frozenset[int] = _option(
        frozenset(range(200, 400)) - {307, 308},
        _statuses,
        "some statuses from 200 to 599, such as range(200, 500) or '200-299,402'",
    )
    fingerprint: Literal["content", "bytes", False] | Callable[..., object] = _option(
        "content", _fingerprint, "'content', 'bytes', False or a function"
    )
    scope: Callable[[], object] | None = _optional(_function, _FUNCTION)
    scope_by: tuple[str, ...] = _option(
        ("caller", "endpoint"), _scope_by, f"some of {', '.join(map(repr, _SCOPE_PARTS))}"
    )
    ignore_headers: frozenset[str] = _option(frozenset(), _headers, "a list of header names")
    namespace: str | None = _optional(_namespace, "text or a number")
    max_request_bytes: int = _option(256 * 2**20, _between(int, 0), "a whole number of bytes")
    max_response_bytes: int = _option(2**20, _between(int, 0, 16 * 2**20), "a whole number of bytes up to 16 MiB")
    fail_open: bool = _switch()
    transaction: bool = _switch()
    mode: Literal["enforce", "observe", "off"] = _choice("enforce", "observe", "off")
    previous: Mapping[str, Any] | None = _optional(
        _previous, f"a dict with the old values of some of {', '.join(RENAMING)}"
    )


Seconds = float | timedelta
#: A function that takes no arguments, or its import path.
Function = Callable[[], object] | str
Key = Function | KeySource


class _SharedOptions(TypedDict, total=False):
    """The options that a function under ``once`` inherits from its app."""

    ttl: Seconds
    lease: Seconds
    on_crash: Literal["hold", "rerun"]
    on_error: Literal["hold", "release"]
    resumable: bool
    wait: Seconds
    namespace: str | float | None
    max_response_bytes: int
    fail_open: bool
    transaction: bool
    mode: Literal["enforce", "observe", "off"]
    previous: Mapping[str, Any] | None


class FunctionOptions(_SharedOptions, total=False):
    """The keywords of ``once``."""

    recover: Callable[..., object] | str | None
    fingerprint: Literal["content", "bytes", False] | Callable[..., object]


class RouteOptions(FunctionOptions, total=False):
    """What an app may write for each field of :class:`Policy`."""

    key: Key | Sequence[Key]
    required: bool | Callable[[], object]
    max_key_length: int
    key_pattern: str | re.Pattern[str] | Pattern[str] | None
    on_duplicate: Literal["replay"] | int
    store_statuses: Container[int] | int | str
    scope: Function | None
    scope_by: Iterable[str]
    ignore_headers: Iterable[str]
    max_request_bytes: int


class ViewOptions(RouteOptions, total=False):
    """The keywords of ``idempotent``, ``webhook`` and ``cover``."""

    methods: Iterable[str] | None


class AppOptions(RouteOptions, total=False):
    """The keywords of ``Idempotency`` and ``init_app``."""

    store: Store | str | None
    prefix: str | None
    secret: str | bytes | None
    encryption_keys: Iterable[str | bytes] | bytes | None
    docs_url: str | None


SHARED_OPTIONS = _SharedOptions.__optional_keys__
_OPTIONS = {each.name: each.metadata for each in fields(Policy)}


def parse_options(options: Mapping[str, Any], *, from_config: bool = False) -> dict[str, Any]:
    """The options as :class:`Policy` holds them. A bad one is an error that names it."""

    def label(name: str) -> str:
        return f"IDEM_{name.upper()}" if from_config else name

    parsed = {}
    for name, value in options.items():
        if name not in _OPTIONS:
            close = difflib.get_close_matches(name, [*_OPTIONS, "methods", *APP_WIDE], 1)
            hint = f"Did you mean {label(close[0])}?" if close and close != [name] else "See the list of options."
            raise ConfigurationError(f"{label(name)} is not an option here. {hint}")
        try:
            parsed[name] = _OPTIONS[name]["parse"](value)
        except (ValueError, TypeError, KeyError, ImportError, msgspec.ValidationError) as error:
            given = repr(value) if name != "previous" else _outline(value, error)
            raise ConfigurationError(f"{label(name)} must be {_OPTIONS[name]['takes']}, not {given}.") from error
    return parsed


def _outline(previous: object, error: Exception) -> str:
    """Describe a bad ``previous=`` without its values, since an old store's URL may hold a password."""
    if isinstance(error, ConfigurationError):
        return f"this one, where {str(error).rstrip('.')}"
    return f"one with {list(previous)}" if isinstance(previous, Mapping) else f"a {type(previous).__name__}"


def without_app_wide(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in APP_WIDE}


#: Options, with a word for where they were stated.
Layer = tuple[str, Mapping[str, Any]]
