"""Layers of options become a plan, under one reading of the app's settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flask import Flask

from ..core.errors import ConfigurationError
from ..core.keyspace import Keyspace
from ..options import RERUN_UNLESS_COMMITTED, Layer, Policy
from ..stores.base import Store
from .app_stores import AppStores
from .plans import Naming, Plan, terms_of
from .settings import Settings, checked_prefix

_APP_LEVEL = ("config", "constructor")
# An app that is only observed behaves as it would without us. No duplicate waits, and nothing is carried on.
_OBSERVED = {"wait": 0, "resumable": False, "recover": None, "transaction": False}


class Planner:
    def __init__(self, app: Flask, settings: Settings, stores: AppStores, warn: Callable[[str], None]) -> None:
        self._app = app
        self._settings = settings
        self._stores = stores
        self._warn = warn
        self._store = stores.open(settings.store, "IDEM_STORE")
        #: The present one, and those that ``previous=`` names.
        self.keyspaces: dict[tuple[Store, str], Keyspace] = {}
        #: For each setting in each ``previous=``: a place where it changes nothing, or ``None`` once it has.
        self._idle_previous: dict[tuple[int, str], str | None] = {}

    @property
    def keyspace(self) -> Keyspace:
        return self._keyspace_of(self._store, self._settings.prefix)

    def _keyspace_of(self, store: Store, prefix: str) -> Keyspace:
        if (store, prefix) not in self.keyspaces:
            self.keyspaces[store, prefix] = Keyspace(self._stores.bind(store), prefix, self._settings.secrets)
        return self.keyspaces[store, prefix]

    def plan(self, subject: str, layers: Sequence[Layer]) -> Plan:
        """Merge the options of a route or a function, from the outside in."""
        options = {name: value for _, stated in layers for name, value in stated.items()}
        origins = {name: origin for origin, stated in layers for name in stated if origin != "default"}
        is_enforced = options.get("mode", "enforce") == "enforce"
        is_inherited = origins.get("transaction") in _APP_LEVEL
        on_obstacle = partial(self._meet_obstacle, subject, is_inherited)
        if not is_enforced:
            options.update(_OBSERVED)
        if options.get("transaction") and (problem := self._transaction_obstacle(options)):
            if not (is_inherited and options.get("resumable")):
                on_obstacle(problem)
            options["transaction"] = False
            origins["transaction"] = "fallback"
        if guards_rerun := options.get("on_crash") is RERUN_UNLESS_COMMITTED:
            options["on_crash"] = "rerun"
            outer = [stated["on_crash"] for _, stated in layers if isinstance(stated.get("on_crash"), str)]
            guards_rerun = outer[-1:] != ["rerun"]  # Further out, the app may have said that any rerun is safe.
        policy = Policy(**options)
        naming = self._naming(policy, {})
        old_values = self._old_values(subject, layers, policy)
        previous = self._naming(policy, old_values)
        return Plan(
            policy=replace(policy, previous=old_values or None),
            origins=origins,
            terms=terms_of(policy, origins, guards_rerun),
            naming=naming,
            previous=None if previous == naming else previous,
            local_only=is_enforced and self._settings.store is None and not (self._app.debug or self._app.testing),
            on_obstacle=on_obstacle,
        )

    def _transaction_obstacle(self, options: Mapping[str, Any]) -> str | None:
        if options.get("resumable"):
            return "also resumable=True, where it is the steps that have transactions"
        with self._app.app_context():
            return self.keyspace.store.transaction_obstacle()

    def _meet_obstacle(self, subject: str, is_inherited: bool, problem: str) -> None:
        if not is_inherited:
            raise ConfigurationError(f"{subject} has transaction=True, but {problem}. Change that, or set it to False.")
        self._warn(f"{subject} falls back from transaction=True to an ordinary claim: {problem}.")

    def _naming(self, policy: Policy, old: Mapping[str, Any]) -> Naming:
        """With some old values in the place of the present ones."""
        store = self._stores.open(old["store"], "The store in previous") if "store" in old else self._store
        prefix = checked_prefix(old["prefix"], "The prefix in previous") if "prefix" in old else self._settings.prefix
        return Naming(
            self._keyspace_of(store, prefix), *(old.get(name, getattr(policy, name)) for name in Naming._fields[1:])
        )

    def _old_values(self, subject: str, layers: Sequence[Layer], policy: Policy) -> dict[str, Any]:
        """A ``previous=`` speaks for its own level and those around it. What is set further in has not changed."""
        old: dict[str, Any] = {}
        further_in: set[str] = set()
        for origin, stated in reversed(layers):
            given = stated.get("previous") or {}
            for name, value in given.items():
                self._idle_previous.setdefault((id(given), name), subject)
                if name not in further_in:
                    old.setdefault(name, value)
                    if self._naming(policy, {name: value}) != self._naming(policy, {}):
                        self._idle_previous[id(given), name] = None
            if origin not in _APP_LEVEL:  # The config and the constructor are one level.
                further_in.update(stated)
        return old

    def check_previous(self, only: object = None) -> None:
        """Refuse a ``previous=`` that has changed no plan. ``only`` is the one to check."""
        for (given, name), subject in self._idle_previous.items():
            if subject and (only is None or given == id(only)):
                raise ConfigurationError(
                    f"previous= changes nothing for {subject} with its {name!r}. It takes the value from before this"
                    " deploy, and belongs in the declaration that has the new value. Fix it, move it or remove it."
                )
