"""What is set for a whole app, read from its config and from keywords, and the plans that are made from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from flask import Flask
from werkzeug.urls import iri_to_uri

from .core.keyspace import Cipher, Keyspace
from .errors import ConfigurationError
from .options import APP_WIDE, OPTIONS, Layer, Policy, parse_options, without_app_wide
from .plans import Naming, Plan, terms_of
from .stores.base import Store
from .stores.urls import store_from_url
from .stores.work import transaction_obstacle

_FOR_ONE_HOST = "sqlite:///idem.sqlite3"
_APP_LEVEL = ("config", "constructor")


@dataclass
class _Previous:
    """What one ``previous=`` has come to, on the routes and functions that it reaches."""

    given: Mapping[str, Any]
    subject: str
    #: The settings that it changes somewhere.
    changes: set[str] = field(default_factory=set)
    #: Those that are set further in, where it has no say, and a place where that is so.
    outranked: dict[str, str] = field(default_factory=dict)

    def check(self) -> None:
        for name in self.outranked.keys() - self.changes:
            raise ConfigurationError(
                f"previous= changes nothing with its {name!r}, since {self.outranked[name]} has its own {name}."
                " Put previous= in the declaration that has the new value."
            )
        if not self.changes:
            raise ConfigurationError(
                f"previous= changes nothing for {self.subject}. It takes the values that the settings had before this"
                " deploy, and the settings themselves take the new ones. Fix it, or remove it."
            )


class StoreCache:
    """Each of an app's stores is built once, however often its settings are read."""

    def __init__(self, app: Flask) -> None:
        self._app = app
        self._built: dict[str, Store] = {}
        self._bound: dict[Store, Store] = {}

    def build(self, source: object, label: str) -> Store:
        if isinstance(source, Store):
            return source
        if source is None:
            source = "memory://" if self._app.testing else _FOR_ONE_HOST
        if not isinstance(source, str):
            raise ConfigurationError(
                f"{label} must be a URL or a Store, not a {type(source).__name__}."
                " Wrap a client in its store, as in RedisStore(client) or SQLAlchemyStore(db)."
            )
        if source not in self._built:
            try:
                self._built[source] = store_from_url(source, self._app.instance_path)
            except ValueError as error:
                raise ConfigurationError(f"{label} {error}.") from None
        return self._built[source]

    def bind(self, store: Store) -> Store:
        """Not before the app is set up, since it may ask for the app's database."""
        if store not in self._bound:
            try:
                self._bound[store] = store.for_app(self._app)
            except ValueError as error:
                raise ConfigurationError(str(error)) from error
        return self._bound[store]


class Settings:
    def __init__(
        self, app: Flask, keywords: Mapping[str, Any], stores: StoreCache, warn: Callable[[str], None]
    ) -> None:
        config = app.config.get_namespace("IDEM_")
        self.layers: list[Layer] = [
            ("config", parse_options(without_app_wide(config), from_config=True)),
            ("constructor", parse_options(without_app_wide(keywords))),
        ]
        store, prefix, secret, keys, docs_url = (_first(keywords.get(name), config.get(name)) for name in APP_WIDE)
        self.store_is_unset = store is None
        self.docs_url = None if docs_url is None else _docs_url(docs_url)
        self._app, self._stores, self._warn = app, stores, warn
        self._store, self._prefix = stores.build(store, "IDEM_STORE"), _prefix(prefix, "IDEM_PREFIX")
        secret = _first(secret, app.secret_key, b"")
        self._secret = secret if isinstance(secret, bytes) else str(secret).encode()
        self._cipher = None if keys is None else _cipher(keys)
        #: The present one first, then those that previous= names.
        self.keyspaces: dict[tuple[Store, str], Keyspace] = {}
        self._previous: dict[int, _Previous] = {}

    @cached_property
    def keyspace(self) -> Keyspace:
        return self._keyspace(self._store, self._prefix)

    def _keyspace(self, store: Store, prefix: str) -> Keyspace:
        if (store, prefix) not in self.keyspaces:
            self.keyspaces[store, prefix] = Keyspace(self._stores.bind(store), prefix, self._secret, self._cipher)
        return self.keyspaces[store, prefix]

    def layers_for_functions(self) -> list[Layer]:
        """Without ``transaction``: a function shares its caller's session, so it has to ask for one itself."""
        passed_on = {name for name, option in OPTIONS.items() if option.for_functions} - {"transaction"}
        return [(origin, {name: options[name] for name in passed_on & {*options}}) for origin, options in self.layers]

    def plan(self, subject: str, layers: Sequence[Layer]) -> Plan:
        """Merge the options of a route or a function, from the outside in."""
        options = {name: value for _, stated in layers for name, value in stated.items()}
        origins = {name: origin for origin, stated in layers for name in stated if origin != "default"}
        on_obstacle = partial(self._meet_obstacle, subject, origins.get("transaction") in _APP_LEVEL)
        if options.get("transaction") and not self._can_have_transaction(options, origins, on_obstacle):
            options["transaction"], origins["transaction"] = False, "fallback"
        policy = Policy(**options)
        policy = replace(policy, previous=self._old_values(subject, layers, policy) or None)
        naming = self._naming(policy, {})
        namings = tuple(dict.fromkeys([self._naming(policy, policy.previous or {}), naming]))
        return Plan(
            policy,
            origins,
            terms_of(policy, origins),
            namings,
            self.store_is_unset and not (self._app.debug or self._app.testing),
            on_obstacle,
            any(each.infers_caller for each in namings),
            tuple(variable for source in policy.key for variable in source.variables),
        )

    def _old_values(self, subject: str, layers: Sequence[Layer], policy: Policy) -> dict[str, Any]:
        """A ``previous=`` speaks for its own level and those around it. What is set further in has not changed."""
        old: dict[str, Any] = {}
        further_in: set[str] = set()
        for origin, stated in reversed(layers):
            if given := stated.get("previous"):
                seen = self._previous.setdefault(id(given), _Previous(given, subject))
                for name, value in given.items():
                    differs = self._renaming(policy, {name: value}) != self._renaming(policy, {})
                    if name not in further_in:
                        old.setdefault(name, value)
                        seen.changes.update([name] if differs else [])
                    elif differs:
                        seen.outranked.setdefault(name, subject)
            if origin not in _APP_LEVEL:  # The config and the constructor are one level.
                further_in.update(stated)
        return old

    def _renaming(self, policy: Policy, old: Mapping[str, Any]) -> tuple[Any, ...]:
        """The settings from which a name comes, with some old values in the place of the present ones."""
        store = self._stores.build(old["store"], "The store in previous") if "store" in old else self._store
        prefix = _prefix(old["prefix"], "The prefix in previous") if "prefix" in old else self._prefix
        return store, prefix, *(old.get(name, getattr(policy, name)) for name in ("namespace", "scope", "scope_by"))

    def _naming(self, policy: Policy, old: Mapping[str, Any]) -> Naming:
        store, prefix, *rest = self._renaming(policy, old)
        return Naming(self._keyspace(store, prefix), *rest)

    def check_previous(self, only: Mapping[str, Any] | None = None) -> None:
        """Once the plans are made."""
        for previous in self._previous.values():
            if only is None or previous.given is only:
                previous.check()

    def _can_have_transaction(
        self, options: Mapping[str, Any], origins: Mapping[str, str], on_obstacle: Callable[[str], None]
    ) -> bool:
        if options.get("mode", "enforce") != "enforce":
            return False
        if options.get("resumable") and origins["transaction"] in _APP_LEVEL:
            return False
        with self._app.app_context():
            problem = transaction_obstacle(self.keyspace.store)
        if options.get("resumable"):
            problem = "also resumable=True, where it is the steps that have transactions"
        if problem:
            on_obstacle(problem)
        return not problem

    def _meet_obstacle(self, subject: str, is_inherited: bool, problem: str) -> None:
        if not is_inherited:
            raise ConfigurationError(f"{subject} has transaction=True, but {problem}. Change that, or set it to False.")
        self._warn(f"{subject} falls back from transaction=True to an ordinary claim: {problem}.")


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _prefix(value: object, label: str) -> str:
    prefix = str(_first(value, "idem"))
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", prefix):
        raise ConfigurationError(f"{label} must be up to 64 letters, digits or any of _.:-, not {value!r}.")
    return prefix


def _docs_url(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r'(https?://|/)[^\s<>"#]*', value):
        raise ConfigurationError(f"IDEM_DOCS_URL must be an http(s) URL or a path, with no #fragment, not {value!r}.")
    return iri_to_uri(value)


def _cipher(keys: Any) -> Cipher:
    from .core.sealing import FernetCipher

    try:
        return FernetCipher(keys)
    except (ValueError, TypeError):
        message = "IDEM_ENCRYPTION_KEYS must be Fernet keys, newest first. Make one with Fernet.generate_key()."
        raise ConfigurationError(message) from None
