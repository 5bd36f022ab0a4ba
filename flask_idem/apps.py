"""The apps that one ``Idempotency`` serves, and which of them a scope function, a ``recover`` or a cover is meant for.

``@idem.scope`` names no app, and may come before or after ``init_app``. So it goes to the app that the calling code is
setting up. A module's top level runs only once, so what it registers also serves the later apps of the same name, which
come from the same factory. What is registered before there is any app serves each app that has nothing of its own.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from flask import Flask, current_app, has_app_context, request, request_started

from .errors import ConfigurationError
from .runtime import Runtime
from .web.declaring.marks import UNSAFE_METHODS, Cover

# From the method of Apps, past that of Idempotency, to the app's own code.
_CALLER = 2


@dataclass
class _Registered:
    functions: dict[str, Any] = field(default_factory=dict)
    #: By the call that made each, since a factory makes the same call again.
    covers: dict[object, Cover] = field(default_factory=dict)


class Apps:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._has_had_app = False
        #: Oldest first, each with the names of the functions that were given for it alone.
        self._runtimes: weakref.WeakKeyDictionary[Runtime, set[str]] = weakref.WeakKeyDictionary()
        self._for_all, self._for_next = _Registered(), _Registered()
        self._by_name: dict[str, _Registered] = defaultdict(_Registered)

    def add(self, app: Flask, options: dict[str, Any]) -> Runtime:
        everyone, namesakes, own = self._for_all, self._by_name[app.name], self._for_next
        keywords = {**self._options, **everyone.functions, **namesakes.functions, **own.functions, **options}
        runtime = Runtime(app, keywords, list({**everyone.covers, **namesakes.covers, **own.covers}.values()))
        for earlier in self._runtimes:
            earlier.unclaimed = None
        self._runtimes[runtime] = {*own.functions, *options}
        self._for_next, self._has_had_app = _Registered(), True
        request_started.disconnect(self._require_init_app)
        return runtime

    def current(self) -> Runtime:
        """That of the current app, or else of the only one."""
        if has_app_context() and (runtime := self._runtime_of(current_app)):
            return runtime
        if len(living := list(self._runtimes)) != 1:
            fix = "Call it inside `with app.app_context():`" if living else "Call idem.init_app(app) first"
            raise ConfigurationError(f"This Idempotency serves {len(living)} apps, and none is current. {fix}.")
        return living[0]

    def register(self, name: str, function: Any, at_import: bool) -> None:
        apps = self._being_set_up(sys._getframe(_CALLER))
        runtimes = [each for each in self._runtimes if each.app in apps and name not in self._runtimes[each]]
        for runtime in (takers := _still_open(runtimes, apps, f"@idem.{name}")):
            runtime.keywords[name] = function
            self._runtimes[runtime].add(name)
        for later in self._for_later_apps(apps, takers, at_import, f"@idem.{name}"):
            later.functions[name] = function

    def cover(self, cover: Cover, at_import: bool) -> None:
        caller = sys._getframe(_CALLER)
        call, apps = (caller.f_code, caller.f_lineno, cover.patterns), self._being_set_up(caller)
        for app in () if self._has_had_app else apps:
            request_started.connect(self._require_init_app, app, weak=False)
        if call in self._for_all.covers:  # A factory that covers before it makes its app.
            self._for_all.covers[call] = cover
            return
        runtimes = [each for each in self._runtimes if each.app in apps]
        # An earlier app that was given covers of its own is finished.
        runtimes = [each for each in runtimes if each.covers == runtimes[-1].covers]
        for runtime in (takers := _still_open(runtimes, apps, "idem.cover(...)")):
            runtime.covers.append(cover)
        for later in self._for_later_apps(apps, takers, at_import, "idem.cover(...)"):
            later.covers[call] = cover

    def _require_init_app(self, app: Flask) -> None:
        if request.method in UNSAFE_METHODS and _is_new(app):
            raise ConfigurationError("idem.cover(...) was called, but idem.init_app(app) never was.")

    def _being_set_up(self, caller: FrameType) -> list[Flask]:
        """The apps in the caller's variables, or a new one further up the stack, or the current one, or the latest."""
        latest = [runtime.app for runtime in self._runtimes][-1:]
        for frame, _ in traceback.walk_stack(caller):
            held = [value for value in list(frame.f_locals.values()) if issubclass(type(value), Flask)]
            apps = [app for app in held if _is_new(app) or self._runtime_of(app)]
            if any(frame is caller or app in latest or _is_new(app) for app in apps):
                return list(filter(_is_current, apps)) or apps
        return [each.app for each in self._runtimes if _is_current(each.app) and not each.serving] or latest

    def _for_later_apps(
        self, apps: list[Flask], takers: list[Runtime], at_import: bool, what: str
    ) -> list[_Registered]:
        """Where a registration is kept for the apps that ``init_app`` has yet to see."""
        if takers:
            return [self._by_name[runtime.app.name] for runtime in takers if at_import]
        if not self._has_had_app and (at_import or len(set(apps)) != 1):
            return [self._for_all] if at_import else [self._for_all, self._for_next]
        if self._runtimes:
            list(self._runtimes)[-1].unclaimed = what
        return [self._for_next, *(self._by_name[app.name] for app in apps if at_import and _is_new(app))]

    def _runtime_of(self, app: Flask) -> Runtime | None:
        runtime: Runtime | None = app.extensions.get("idem")
        return runtime if runtime is not None and runtime in self._runtimes else None


def _is_new(app: Flask) -> bool:
    return "idem" not in app.extensions


def _is_current(app: Flask) -> bool:
    return has_app_context() and app == current_app


def _still_open(runtimes: list[Runtime], apps: list[Flask], what: str) -> list[Runtime]:
    takers = [runtime for runtime in runtimes if not runtime.serving]
    if runtimes and not takers and not any(map(_is_new, apps)):
        raise ConfigurationError(f"{what} came after the first request. Move it to where the app is set up.")
    return takers
