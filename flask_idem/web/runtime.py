"""``app.extensions["idem"]``: one app's settings, stores and plans, worked out and checked at start-up."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flask import Flask
from werkzeug.urls import iri_to_uri

from ..core.keyspace import Keyspace
from ..core.outages import summarise
from ..core.sealing import Cipher
from ..errors import ConfigurationError
from ..options import APP_WIDE, SHARED_OPTIONS, Layer, Policy, parse_options, without_app_wide
from ..plans import Naming, Plan, terms_of
from ..stores.base import Store
from ..stores.urls import store_from_url
from .callers.logins import Logins
from .declaring import guards
from .declaring.coverage import Coverage, Route
from .declaring.marks import Cover
from .declaring.placement import Placement

logger = logging.getLogger("flask_idem")

_APP_LEVEL = ("config", "constructor")
_NAMED_ROUTES = 20
_MODES = {"observe": "only observed", "off": "not checked"}
# An app that is only observed behaves as it would without us. No duplicate waits, and nothing is carried on.
_OBSERVED = {"wait": 0, "resumable": False, "recover": None, "transaction": False}


class Runtime:
    coverage: Coverage
    logins: Logins
    serving = False
    #: A response may have to be taken back, if its transaction fails to commit.
    may_commit = True
    #: A registration that came after this app's own. Start-up fails unless a later app has taken it.
    unclaimed: str | None = None
    #: Called once, when the app can no longer be set up.
    on_serving: Callable[[], None]
    _inputs: object = None
    _stores_checked: object = None

    def __init__(self, app: Flask, keywords: dict[str, Any], covers: list[Cover], functions: Mapping[str, Any]) -> None:
        self.app = app
        self.keywords = keywords
        self.covers = covers
        #: Those that run once, and the workflows, by name. All apps of one ``Idempotency`` share them.
        self.functions = functions
        #: The routes that have a gate, by endpoint and method. It is filled at the first request.
        self.gated: dict[tuple[Any, str], tuple[Plan, Placement]] = {}
        self._lock = threading.RLock()
        #: By URL, and then as each is bound to this app.
        self._stores: dict[object, Store] = {}
        self._function_plans: dict[object, Plan] = {}
        self._warned: set[str] = set()
        self._configure()

    # Settings

    def _configure(self) -> None:
        """Read the settings again if they have changed. An app may change them until its first request."""
        app = self.app
        config = app.config.get_namespace("IDEM_")
        inputs = config, dict(self.keywords), app.secret_key, app.testing
        if self.serving or inputs == self._inputs:
            return
        self._layers: list[Layer] = [
            ("config", parse_options(without_app_wide(config), from_config=True)),
            ("constructor", parse_options(without_app_wide(self.keywords))),
        ]
        store, prefix, secret, keys, docs_url = (_first(self.keywords.get(name), config.get(name)) for name in APP_WIDE)
        secret = _first(secret, app.secret_key, b"")
        self.store_is_unset = store is None
        self.docs_url = None if docs_url is None else _docs_url(docs_url)
        self._store = self._build_store(store, "IDEM_STORE")
        self._prefix = _prefix(prefix, "IDEM_PREFIX")
        self._secret = secret if isinstance(secret, bytes) else str(secret).encode()
        self._cipher = None if keys is None else _cipher(keys)
        #: The present one, and those that ``previous=`` names.
        self.keyspaces: dict[tuple[Store, str], Keyspace] = {}
        #: For each setting in each ``previous=``: a place where it changes nothing, or ``None`` once it has.
        self._idle_previous: dict[tuple[int, str], str | None] = {}
        self._inputs = inputs

    def _build_store(self, source: object, label: str) -> Store:
        if source is None:
            source = "memory://" if self.app.testing else "sqlite:///idem.sqlite3"
        if isinstance(source, Store):
            return source
        if not isinstance(source, str):
            raise ConfigurationError(
                f"{label} must be a URL or a Store, not a {type(source).__name__}."
                " Wrap a client in its store, as in RedisStore(client) or SQLAlchemyStore(db)."
            )
        if source not in self._stores:
            try:
                self._stores[source] = store_from_url(source, self.app.instance_path)
            except ValueError as error:
                raise ConfigurationError(f"{label} {error}.") from None
        return self._stores[source]

    @property
    def keyspace(self) -> Keyspace:
        with self._lock:
            self._configure()
            return self._keyspace(self._store, self._prefix)

    def _keyspace(self, store: Store, prefix: str) -> Keyspace:
        if store not in self._stores:
            try:
                self._stores[store] = store.for_app(self.app)  # Not sooner, since it may ask for the app's database.
            except ValueError as error:
                raise ConfigurationError(str(error)) from error
        new = Keyspace(self._stores[store], prefix, self._secret, self._cipher)
        return self.keyspaces.setdefault((store, prefix), new)

    # Plans

    def _plan(self, subject: str, layers: Sequence[Layer]) -> Plan:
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
        policy = Policy(**options)
        naming = self._naming(policy, {})
        old_values = self._old_values(subject, layers, policy)
        previous = self._naming(policy, old_values)
        return Plan(
            policy=replace(policy, previous=old_values or None),
            origins=origins,
            terms=terms_of(policy, origins),
            naming=naming,
            previous=None if previous == naming else previous,
            local_only=is_enforced and self.store_is_unset and not (self.app.debug or self.app.testing),
            on_obstacle=on_obstacle,
        )

    def _transaction_obstacle(self, options: Mapping[str, Any]) -> str | None:
        if options.get("resumable"):
            return "also resumable=True, where it is the steps that have transactions"
        with self.app.app_context():
            return self.keyspace.store.transaction_obstacle()

    def _meet_obstacle(self, subject: str, is_inherited: bool, problem: str) -> None:
        if not is_inherited:
            raise ConfigurationError(f"{subject} has transaction=True, but {problem}. Change that, or set it to False.")
        self.warn_once(f"{subject} falls back from transaction=True to an ordinary claim: {problem}.")

    def _naming(self, policy: Policy, old: Mapping[str, Any]) -> Naming:
        """With some old values in the place of the present ones."""
        store = self._build_store(old["store"], "The store in previous") if "store" in old else self._store
        prefix = _prefix(old["prefix"], "The prefix in previous") if "prefix" in old else self._prefix
        return Naming(
            self._keyspace(store, prefix), *(old.get(name, getattr(policy, name)) for name in Naming._fields[1:])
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

    def _check_previous(self, only: object = None) -> None:
        for (given, name), subject in self._idle_previous.items():
            if subject and (only is None or given == id(only)):
                raise ConfigurationError(
                    f"previous= changes nothing for {subject} with its {name!r}. It takes the value from before this"
                    " deploy, and belongs in the declaration that has the new value. Fix it, move it or remove it."
                )

    def plan_for(self, function: object, name: str, options: Mapping[str, Any]) -> Plan:
        """For a function that runs once."""
        if function not in self._function_plans:
            with self._lock:
                self._configure()
                # A function shares its caller's session, so it has to ask for a transaction itself.
                passed_on = SHARED_OPTIONS - {"transaction"}
                layers = [(origin, {n: stated[n] for n in passed_on & {*stated}}) for origin, stated in self._layers]
                plan = self._plan(f"The function {name!r}", [*layers, ("once", options)])
                if options.get("previous"):
                    self._check_previous(options["previous"])
                if not plan.is_enforced:
                    self.warn_once(f"With mode={plan.policy.mode!r}, duplicates of the function {name!r} run again.")
                # A queue's worker may leave by os._exit as soon as its task returns.
                self._function_plans[function] = replace(plan, terms=replace(plan.terms, defers=False))
        return self._function_plans[function]

    # Start-up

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
            if any(options.get("previous") for _, options in self._layers):  # Functions may be all that it is for.
                self._plan("the app", [*self._layers, ("default", {"transaction": False})])
            self.coverage = Coverage(self.app, self._layers, self.covers, self._plan)
            self._check_previous()
            self.logins = Logins(self.app)
            if warn:
                self._warn_of(list(self.coverage.routes.values()))
            return self.coverage

    def start_serving(self) -> Coverage:
        with self._lock:
            if not self.serving:
                # Also after an early resolve(): only now does Flask stop the app from adding routes.
                for place, route in self.resolve().routes.items():
                    if route.plan and route.placement:
                        self.gated[place] = route.plan, route.placement
                        for installation in route.placement.installations:
                            installation.install()
                guards.stand_down(self.app)
                self.logins.watch_refusals()
                self.may_commit = any(plan.policy.transaction for plan, _ in self.gated.values())
                self.on_serving()
                self.serving = True
        return self.coverage

    def policy_at_gate(self, endpoint: str | None, method: str) -> Policy | None:
        self.start_serving()
        route = self.gated.get((endpoint, method))
        return route and route[0].policy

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
        guessed = [route for route in gated if route.policy and _replays_to_a_guess(route.policy)]
        if guessed and not self.logins.has_extension:
            self.warn_once(
                "No scope function or known login extension says who is calling, so callers are told apart by their"
                f" credentials and cookies. Add an @idem.scope function for: {_listed(guessed)}"
            )

    def _warn_of_stores(self) -> None:
        present = self.keyspace.store
        stores = {keyspace.store for keyspace in self.keyspaces.values()}
        if self._stores_checked == stores or (self.store_is_unset and self.app.testing):
            return
        self._stores_checked = stores
        if self.store_is_unset:
            self.warn_once(
                "IDEM_STORE is not set. Keys are kept in the instance folder, and only requests to localhost are served"
                " unless the app is in debug mode. Set it to a shared store, or to sqlite:///idem.sqlite3 for one host."
            )
        for store in stores:
            try:
                for finding in store.check():
                    if finding.at_startup:
                        self.warn_once(finding.message)
            except Exception as error:
                name = "idempotency store" if store is present else "store in previous="
                self.warn_once(f"The {name} can't be reached, so keys can't be checked: {summarise(error)}")
            store.close()  # The server may be about to fork.


def runtime_of(app: Flask) -> Runtime:
    runtime: Runtime | None = app.extensions.get("idem")
    if runtime is None:
        raise ConfigurationError("This app lacks Idempotency(app).")
    return runtime


def _replays_to_a_guess(policy: Policy) -> bool:
    return policy.on_duplicate == "replay" and policy.scope is None and "caller" in policy.scope_by


def _listed(routes: list[Route]) -> str:
    more = f" and {len(routes) - _NAMED_ROUTES} more" if len(routes) > _NAMED_ROUTES else ""
    return ", ".join(map(str, routes[:_NAMED_ROUTES])) + more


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
    try:
        text = keys.decode() if isinstance(keys, bytes) else keys
        return Cipher(text.replace(",", " ").split() if isinstance(text, str) else text)
    except (ValueError, TypeError):
        message = "IDEM_ENCRYPTION_KEYS must be Fernet keys, newest first. Make one with Fernet.generate_key()."
        raise ConfigurationError(message) from None
