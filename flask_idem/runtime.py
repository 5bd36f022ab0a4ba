"""``app.extensions["idem"]``: one app's settings and declarations, resolved and checked at start-up."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flask import Flask

from .core.keyspace import Keyspace
from .core.outages import summarise
from .errors import ConfigurationError
from .plans import Plan
from .settings import Settings, StoreCache
from .stores.base import Store
from .web.callers.logins import Logins
from .web.declaring.coverage import Coverage, Route
from .web.declaring.marks import Cover
from .web.site import Site

logger = logging.getLogger("flask_idem")

_NAMED_ROUTES = 20
_MODES = {"observe": "only observed", "off": "not checked"}


class Runtime(Site):
    _settings: Settings
    _inputs: object = None
    _stores_checked: object = None

    def __init__(self, app: Flask, keywords: dict[str, Any], covers: list[Cover]) -> None:
        super().__init__(app)
        self.keywords = keywords
        self.covers = covers
        #: A registration that came after this app's own. Start-up fails unless a later app has taken it.
        self.unclaimed: str | None = None
        self._stores = StoreCache(app)
        self._function_plans: dict[object, Plan] = {}
        self._warned: set[str] = set()
        self.settings  # noqa: B018

    @property
    def settings(self) -> Settings:
        """They are read again only if the app has changed them, which it may do until its first request."""
        if not self.serving:
            app = self.app
            inputs = app.config.get_namespace("IDEM_"), dict(self.keywords), app.secret_key, app.testing
            with self._lock:
                if inputs != self._inputs:
                    self._settings = Settings(app, self.keywords, self._stores, self.warn_once)
                    self._inputs, self.docs_url = inputs, self._settings.docs_url
        return self._settings

    @property
    def keyspace(self) -> Keyspace:
        return self.settings.keyspace

    def resolve(self, *, warn: bool = True) -> Coverage:
        with self._lock:
            if not self.serving:
                if self.unclaimed:
                    raise ConfigurationError(
                        f"{self.unclaimed} was given twice for this app, or for an app that lacks idem.init_app(app)."
                        " Keep one, or name its app: `with app.app_context():`"
                    )
                settings = self.settings
                if any(options.get("previous") for _, options in settings.layers):
                    settings.plan("the app", [*settings.layers, ("default", {"transaction": False})])
                self.coverage = Coverage(self.app, settings.layers, self.covers, settings.plan)
                settings.check_previous()
                self.logins = Logins(self.app)
                if warn:
                    self._warn_of(list(self.coverage.routes.values()))
            return self.coverage

    def plan_for(self, function: object, name: str, options: Mapping[str, Any]) -> Plan:
        """For a function that runs once."""
        if function not in self._function_plans:
            with self._lock:
                settings = self.settings
                plan = settings.plan(f"The function {name!r}", [*settings.layers_for_functions(), ("once", options)])
                if options.get("previous"):
                    settings.check_previous(options["previous"])
                if plan.policy.mode != "enforce":
                    self.warn_once(f"With mode={plan.policy.mode!r}, duplicates of the function {name!r} run again.")
                # A queue's worker may leave by os._exit as soon as its task returns.
                self._function_plans[function] = replace(plan, terms=plan.terms._replace(defers=False))
        return self._function_plans[function]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _warn_of(self, routes: list[Route]) -> None:
        for mode, how in _MODES.items():
            if these := [route for route in routes if route.policy and route.policy.mode == mode]:
                self.warn_once(f"With mode={mode!r}, keys are {how}, and duplicates run again on: {_listed(these)}")
        if gated := [route for route in routes if route.placement]:
            self._warn_of_stores()
        guessed = [route for route in gated if route.plan and _replays_to_a_guess(route.plan)]
        if guessed and not self.logins.has_extension:
            self.warn_once(
                "No scope function or known login extension says who is calling, so callers are told apart by their"
                f" credentials and cookies. Add an @idem.scope function for: {_listed(guessed)}"
            )

    def _warn_of_stores(self) -> None:
        stores = list(dict.fromkeys(keyspace.store for keyspace in (self.keyspace, *self.settings.keyspaces.values())))
        is_unset = self.settings.store_is_unset
        if self._stores_checked == stores or (is_unset and self.app.testing):
            return
        self._stores_checked = stores
        if is_unset:
            self.warn_once(
                "IDEM_STORE is not set. Keys are kept in the instance folder, and only requests to localhost are served"
                " unless the app is in debug mode. Set it to a shared store, or to sqlite:///idem.sqlite3 for one host."
            )
        for store in stores:
            self._check_store(store, "idempotency store" if store is stores[0] else "store in previous=")

    def _check_store(self, store: Store, name: str) -> None:
        try:
            findings = store.check()
        except Exception as error:
            self.warn_once(f"The {name} can't be reached, so keys can't be checked: {summarise(error)}")
            return
        finally:
            store.close()  # The server may be about to fork.
        for finding in findings:
            if finding.at_startup:
                self.warn_once(finding.message)


def _replays_to_a_guess(plan: Plan) -> bool:
    return plan.policy.on_duplicate == "replay" and plan.namings[-1].infers_caller


def _listed(routes: list[Route]) -> str:
    more = f" and {len(routes) - _NAMED_ROUTES} more" if len(routes) > _NAMED_ROUTES else ""
    return ", ".join(map(str, routes[:_NAMED_ROUTES])) + more


def runtime_of(app: Flask) -> Runtime:
    runtime: Runtime | None = app.extensions.get("idem")
    if runtime is None:
        raise ConfigurationError("This app lacks Idempotency(app).")
    return runtime
