"""One app's covered routes, from its first request on."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod

from flask import Flask

from .callers.logins import Logins
from .declaring import guards
from .declaring.coverage import Coverage, Route
from .declaring.entrances import current_gate


class Site(ABC):
    coverage: Coverage
    logins: Logins
    docs_url: str | None = None
    serving = False
    #: A response may have to be taken back, if its transaction fails to commit.
    may_commit = True

    def __init__(self, app: Flask) -> None:
        self.app = app
        #: Filled once the app is serving. Their requests take the short way.
        self.uncovered_endpoints: set[str] = set()
        self._lock = threading.RLock()

    @abstractmethod
    def resolve(self) -> Coverage: ...

    def gated_route(self, endpoint: str | None, method: str) -> Route | None:
        route = self.start_serving().routes.get((endpoint, method))
        return route if route and route.placement else None

    def start_serving(self) -> Coverage:
        if not self.serving:
            with self._lock:
                if not self.serving:
                    self._install()
        return self.coverage

    def _install(self) -> None:
        # Also after an early resolve(): only now does Flask stop the app from adding routes.
        gated = [route for route in self.resolve().routes.values() if route.placement]
        for route in gated:
            for installation in route.placement.installations if route.placement else ():
                installation.install()
        guards.stand_down(self.app)
        self.logins.when_turned_away(_note_turned_away)
        self.may_commit = any(route.policy and route.policy.transaction for route in gated)
        self.serving = True
        self.uncovered_endpoints.update(self.app.view_functions.keys() - {route.endpoint for route in gated})


def _note_turned_away(app: Flask) -> None:
    if (gate := current_gate()) and gate.attempt:
        gate.attempt.trace.turned_away = True
