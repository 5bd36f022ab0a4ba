"""One app's settings, stores and plans. ``web/declaring/startup.py`` adds its routes."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flask import Flask

from ..core.keyspace import Keyspace
from ..options import SHARED_OPTIONS
from ..stores.base import Store
from .app_stores import AppStores
from .planning import Planner
from .plans import Plan
from .settings import Settings, read_settings

logger = logging.getLogger("flask_idem")


class Runtime:
    settings: Settings
    #: The app has had its first request, so its settings can no longer change.
    serving = False
    _planner: Planner
    _inputs: object = None

    def __init__(self, app: Flask, keywords: dict[str, Any], functions: Mapping[str, object]) -> None:
        self.app = app
        self.keywords = keywords
        #: Those that run once, and the workflows, by name. All apps of one ``Idempotency`` share them.
        self.functions = functions
        self._lock = threading.RLock()
        self._stores = AppStores(app)
        self._function_plans: dict[object, Plan] = {}
        self._warned: set[str] = set()
        self._configure()

    def _configure(self) -> None:
        """Read the settings again if they have changed. An app may change them until its first request."""
        app = self.app
        config = app.config.get_namespace("IDEM_")
        fallbacks = app.config.get("SECRET_KEY_FALLBACKS") or []
        fallbacks = [fallbacks] if isinstance(fallbacks, (str, bytes)) else list(fallbacks)
        inputs = config, dict(self.keywords), app.secret_key, fallbacks, app.testing
        if not self.serving and inputs != self._inputs:
            self.settings = read_settings(config, self.keywords, app.secret_key, fallbacks)
            self._planner = Planner(app, self.settings, self._stores, self.warn_once)
            self._inputs = inputs

    @property
    def keyspace(self) -> Keyspace:
        with self._lock:
            self._configure()
            return self._planner.keyspace

    @property
    def keyspaces(self) -> Mapping[tuple[Store, str], Keyspace]:
        """The present one, and those that ``previous=`` names, once their plans have been made."""
        return self._planner.keyspaces

    @property
    def docs_url(self) -> str | None:
        return self.settings.docs_url

    def plan_for(self, function: object, name: str, options: Mapping[str, Any]) -> Plan:
        """For a function that runs once."""
        if function not in self._function_plans:
            with self._lock:
                self._configure()
                # A function shares its caller's session, so it has to ask for a transaction itself.
                passed_on = SHARED_OPTIONS - {"transaction"}
                layers = [
                    (origin, {n: stated[n] for n in passed_on & {*stated}}) for origin, stated in self.settings.layers
                ]
                plan = self._planner.plan(f"The function {name!r}", [*layers, ("once", options)])
                if options.get("previous"):
                    self._planner.check_previous(options["previous"])
                if not plan.is_enforced:
                    self.warn_once(f"With mode={plan.policy.mode!r}, duplicates of the function {name!r} run again.")
                # A queue's worker may leave by os._exit as soon as its task returns.
                self._function_plans[function] = replace(plan, terms=replace(plan.terms, defers=False))
        return self._function_plans[function]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)
