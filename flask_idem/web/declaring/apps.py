"""The apps that one ``Idempotency`` serves, and which of them get a scope function, a ``recover`` function or a cover.

``@idem.scope`` names no app, and a factory may call it before or after ``init_app``, again for each app that it makes.
So a registration applies to each app that has none of its own, now or later. Inside an app context it is that app's.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from flask import Flask, current_app, has_app_context, request, request_started

from ...errors import ConfigurationError
from .guards import require_extension
from .marks import UNSAFE_METHODS, Cover
from .startup import WebRuntime

logger = logging.getLogger("flask_idem")

#: Each is under the words that name it, such as "@idem.scope". A cover's words include its patterns and methods.
Registrations = dict[str, Any]

# In app.extensions: what is the app's own. It is kept on the app, since a scope function may refer to its app.
_OWN = "idem.registered"
_NO_INIT_APP = "idem.cover(...) was called, but idem.init_app(app) never was."


class Apps:
    def __init__(self, options: Mapping[str, Any], functions: Mapping[str, object]) -> None:
        self._options = options
        self._functions = functions
        #: An ordered set, oldest first.
        self._runtimes: WeakKeyDictionary[WebRuntime, None] = WeakKeyDictionary()
        #: Keeps the newest app alive, since a worker may call its factory and drop the result.
        self._newest: WebRuntime | None = None
        #: What no app could take. It becomes the next app's own.
        self._waiting: Registrations = {}
        #: What later apps inherit.
        self._latest: Registrations = {}
        #: What later apps of one name inherit. A factory may import a module inside its app's context, and that
        #: module does not run again for the factory's next app.
        self._latest_by_name: dict[str, Registrations] = defaultdict(dict)

    def __del__(self) -> None:
        # The receiver of request_started goes with this object, as when a factory keeps it in a local variable.
        if self._has_waiting_cover():
            logger.error(_NO_INIT_APP)

    def add(self, app: Flask, options: Mapping[str, Any]) -> WebRuntime:
        newest = self._newest
        waiting = self._waiting.items()
        # The same code, registered again, is a factory at work on this app. Other code may be meant for either.
        if newest and all(_code_of(_own(newest.app).get(what)) is _code_of(new) for what, new in waiting):
            newest.unclaimed = None
        keywords = {f"@idem.{name}": options[name] for name in ("scope", "recover") if name in options}
        own = app.extensions[_OWN] = self._waiting | _own(app) | keywords
        self._waiting = {}
        request_started.disconnect(self._require_init_app)
        runtime = WebRuntime(app, {**self._options, **options}, self._functions)
        for what, value in (self._latest | self._latest_by_name[app.name] | own).items():
            _give(runtime, what, value)
        self._runtimes[runtime] = None
        self._newest = runtime
        return runtime

    def current(self) -> WebRuntime:
        """The runtime of the current app, or else of the only one."""
        runtime: WebRuntime | None = current_app.extensions.get("idem") if has_app_context() else None
        if runtime and runtime in self._runtimes:
            return runtime
        living = list(self._runtimes)
        if len(living) != 1:
            fix = "Call it inside `with app.app_context():`" if living else "Call idem.init_app(app) first"
            raise ConfigurationError(f"This Idempotency serves {len(living)} apps, and none is current. {fix}.")
        return living[0]

    def register(self, what: str, value: Any) -> None:
        if has_app_context() and self._register_for_current_app(what, value):
            return
        lacking = [runtime for runtime in self._runtimes if what not in _own(runtime.app)]
        newest = self._newest
        if newest in lacking:
            _require_not_serving(newest, what)
        else:
            _add_once(self._waiting, what, value)
            request_started.connect(self._require_init_app)
            if newest:
                newest.unclaimed = what
        for runtime in lacking:
            if not runtime.serving:
                _own(runtime.app)[what] = value
                _give(runtime, what, value)
        self._latest[what] = value

    def _register_for_current_app(self, what: str, value: Any) -> bool:
        runtime = current_app.extensions.get("idem")
        if runtime and runtime not in self._runtimes:
            return False  # The current app belongs to another Idempotency.
        own = _own(current_app)
        if runtime and what in own and _code_of(own[what]) is _code_of(value):
            return False  # Its factory is making another app, as in a test that has pushed this one's context.
        _add_once(own, what, value)
        if runtime:
            _require_not_serving(runtime, what)
            _give(runtime, what, value)
        elif isinstance(value, Cover):
            current_app.before_request(require_extension)
        self._latest_by_name[current_app.name][what] = value
        return True

    def _has_waiting_cover(self) -> bool:
        return any(isinstance(value, Cover) for value in self._waiting.values())

    def _require_init_app(self, app: Flask) -> None:
        if self._has_waiting_cover() and request.method in UNSAFE_METHODS and "idem" not in app.extensions:
            raise ConfigurationError(_NO_INIT_APP)


def _own(app: Flask) -> Registrations:
    own: Registrations = app.extensions.setdefault(_OWN, {})
    return own


def _give(runtime: WebRuntime, what: str, value: Any) -> None:
    if isinstance(value, Cover):
        runtime.covers = [cover for cover in runtime.covers if str(cover) != what] + [value]
    else:
        runtime.keywords[what.removeprefix("@idem.")] = value


def _add_once(registrations: Registrations, what: str, value: Any) -> None:
    if registrations.setdefault(what, value) is not value:
        raise ConfigurationError(f"{what} was given twice for one app. Keep one.")


def _require_not_serving(runtime: WebRuntime, what: str) -> None:
    if runtime.serving:
        raise ConfigurationError(
            f"{what} came after the first request. Move it to where the app is set up. For a new app, put it after"
            " init_app, or inside `with app.app_context():`"
        )


def _code_of(value: object) -> object:
    return getattr(value, "__code__", None)
