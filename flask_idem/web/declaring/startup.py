"""``app.extensions["idem"]``: a runtime with the app's routes, which are worked out and checked at start-up."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flask import Flask

from ...core.errors import ConfigurationError
from ...options import Policy
from ...runtime.runtime import Runtime
from ...stores.base import Store
from ..callers.guessing import guesser
from ..listeners import watch_login_refusals, watch_session_saving
from ..route import GatedRoute
from . import guards
from .cautions import warnings_of_guesses, warnings_of_modes, warnings_of_stores
from .coverage import Coverage, Route
from .marks import Cover


class WebRuntime(Runtime):
    coverage: Coverage
    #: A response may have to be replaced, if its transaction fails to commit.
    may_commit = True
    #: A registration that came after this app's own. Start-up fails unless a later app has taken it.
    unclaimed: str | None = None

    def __init__(self, app: Flask, keywords: dict[str, Any], functions: Mapping[str, object]) -> None:
        super().__init__(app, keywords, functions)
        self.covers: list[Cover] = []
        #: The routes that have a gate, by endpoint and method. It is filled at the first request.
        self.gated: dict[tuple[str | None, str], GatedRoute] = {}
        self._checked_stores: set[Store] = set()

    def resolve(self, *, warn: bool = True) -> Coverage:
        with self._lock:
            if self.serving:
                return self.coverage
            if self.unclaimed:
                raise ConfigurationError(
                    f"{self.unclaimed} was given twice for this app, or for an app that lacks idem.init_app(app)."
                    " Keep one, or name its app: `with app.app_context():`"
                )
            self._configure()
            layers = self.settings.layers
            if any(options.get("previous") for _, options in layers):  # The app may have it only for its functions.
                self._planner.plan("the app", [*layers, ("default", {"transaction": False})])
            self.coverage = Coverage(self.app, layers, self.covers, self._planner.plan)
            self._planner.check_previous()
            if warn:
                self._warn_of(list(self.coverage.routes.values()))
            return self.coverage

    def start_serving(self) -> Coverage:
        with self._lock:
            if not self.serving:
                # Also after an early resolve(): only now does Flask stop the app from adding routes.
                for place, route in self.resolve().routes.items():
                    if route.plan and route.placement:
                        recogniser = guesser.recogniser_for(self.app, route.plan)
                        self.gated[place] = GatedRoute(self.app, route.plan, route.placement, recogniser)
                        for installation in route.placement.installations:
                            installation.install()
                guards.stand_down(self.app)
                watch_login_refusals(self.app)
                watch_session_saving(self.app)
                self.may_commit = any(route.plan.policy.transaction for route in self.gated.values())
                self.serving = True
        return self.coverage

    @property
    def knows_a_login(self) -> bool:
        """The app has a login extension from which a caller can be guessed."""
        return guesser.knows_a_login(self.app)

    def policy_at_gate(self, endpoint: str | None, method: str) -> Policy | None:
        self.start_serving()
        route = self.gated.get((endpoint, method))
        return route.plan.policy if route else None

    def _warn_of(self, routes: list[Route]) -> None:
        for message in warnings_of_modes(routes):
            self.warn_once(message)
        stores = {keyspace.store for keyspace in self.keyspaces.values()}
        if any(route.placement for route in routes) and stores != self._checked_stores:
            self._checked_stores = stores
            for message in warnings_of_stores(self, stores):
                self.warn_once(message)
        if not self.knows_a_login:
            for message in warnings_of_guesses(routes):
                self.warn_once(message)


def runtime_of(app: Flask) -> WebRuntime:
    runtime: WebRuntime | None = app.extensions.get("idem")
    if runtime is None:
        raise ConfigurationError("This app lacks Idempotency(app).")
    return runtime
