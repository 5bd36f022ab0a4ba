"""Declarations and the URL map become a plan for each endpoint and verb."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from flask import Flask
from werkzeug.routing import Rule

from ...errors import ConfigurationError
from ...options import DEFAULT_KEY, FORM_FIELD, KeySource, Layer, Policy
from ...runtime.decorators import layers_of, untraced
from ...runtime.plans import Plan
from ..route import Placement
from .marks import (
    UNSAFE_METHODS,
    Cover,
    Declaration,
    Mark,
    class_of,
    inherited_marks,
    marks_above,
    marks_in,
    methods_of,
    note_routed,
    own_marks,
)
from .placement import place_gate

# Routes that the app does not own have forms as well as APIs.
_HEADER_OR_FORM: Layer = ("default", {"key": (DEFAULT_KEY, KeySource("form", FORM_FIELD))})
_STRICT = {"mode": "enforce", "required": True}
# With any value but its default, each of these can allow a second run, a replay to another caller, or no protection.
_LOOSENING = {
    "required",
    "mode",
    "fail_open",
    "on_crash",
    "on_error",
    "resumable",
    "recover",
    "store_statuses",
    "fingerprint",
    "scope",
    "scope_by",
    "ignore_headers",
}
_WOULD_LOOSEN = (
    "{} is covered, but a declaration that is above its @route, or was made for another app, would loosen that."
    " Write it below @route. If two apps share the function, give each a function of its own."
)

#: The marks that stand side by side on one blueprint, class or function, with a word for where that is.
Level = tuple[str, list[Mark]]


@dataclass(slots=True)
class Route:
    """One unsafe verb of one endpoint."""

    endpoint: str
    method: str
    rules: list[Rule]
    #: ``None`` where it is not covered.
    plan: Plan | None = None
    #: ``None`` there too, and where its mode is "off".
    placement: Placement | None = None
    exempt: bool = False
    #: The marks on the view, whichever verbs they cover.
    marks: frozenset[Mark] = frozenset()

    def __str__(self) -> str:
        return f"{self.method} {self.rules[0].rule}"

    @property
    def policy(self) -> Policy | None:
        return self.plan.policy if self.plan else None


class Coverage:
    def __init__(
        self,
        app: Flask,
        defaults: Sequence[Layer],
        covers: Sequence[Cover],
        make_plan: Callable[[str, Sequence[Layer]], Plan],
    ) -> None:
        self.routes: dict[tuple[str | None, str], Route] = {}
        #: Every mark that a route leads to.
        self.marks: set[Mark] = set()
        #: The marks whose routes are all only observed, or off.
        self.unenforced: set[Mark] = set()
        self._app = app
        self._defaults = defaults
        self._covers = sorted(covers, key=lambda cover: bool(cover.patterns))  # One that names a route wins.
        self._make_plan = make_plan
        self._views = {id(untraced(view)) for view in app.view_functions.values() if view}
        note_routed(app.view_functions)

        # A declaration must cover some verb. Classes may share one, though each has other verbs.
        declared: dict[object, str] = {}
        used: set[object] = set()
        for route in _routes_of(app):
            view = untraced(app.view_functions[route.endpoint])
            levels = self._view_levels(view, route.method)
            route.marks = frozenset(mark for _, level in levels for mark in level)
            self.marks |= route.marks
            for mark in route.marks:
                if not mark.declaration.exempt:
                    unit = mark.declaration if class_of(view) else mark
                    declared[unit] = route.endpoint
                    if _applies(mark.declaration, route):
                        used.add(unit)
            if route.method in UNSAFE_METHODS:
                self.routes[route.endpoint, route.method] = route
                self._cover(route, view, self._blueprint_levels(route.endpoint) + levels)
        for unused in declared.keys() - used:
            raise ConfigurationError(
                f"{declared[unused]} is declared idempotent, but routes none of the declared methods"
                f" (by default {', '.join(UNSAFE_METHODS)}). Fix methods=, or remove the declaration. To cover many"
                " views, whatever their methods, use idem.cover(...)."
            )
        for cover in covers:
            self._check_patterns(cover)
        modes = [(mark, route.policy.mode) for route in self.routes.values() if route.policy for mark in route.marks]
        for mark, mode in modes:
            mark.modes.add(mode)
        self.unenforced = {mark for mark, _ in modes} - {mark for mark, mode in modes if mode == "enforce"}

    def would_enforce(self, mark: Mark) -> bool:
        """For a mark that no route leads to: by its own mode, or else the app's."""
        layers = [*self._defaults, ("view", mark.declaration.options)]
        modes = [options["mode"] for _, options in layers if "mode" in options]
        return not modes or modes[-1] == "enforce"

    def _blueprint_levels(self, endpoint: str) -> list[Level]:
        parts = endpoint.split(".")
        names = [".".join(parts[:length]) for length in range(1, len(parts))]
        return [(f"blueprint {name}", list(own_marks(self._app.blueprints.get(name)))) for name in names]

    def _view_levels(self, view: Any, method: str) -> list[Level]:
        """From the outside in: the view's classes, the routed function, and the class's methods."""
        # Where this view is wrapped around another route's, the marks of that route give way to its own.
        shared = next((marks_in(layer) for layer in layers_of(view)[1:] if id(layer) in self._views), [])
        own = [mark for mark in marks_above(view) + marks_in(view) if mark not in shared]
        levels = [*inherited_marks(view, method), shared, own, *map(marks_in, methods_of(class_of(view), method))]
        return [("view", level) for level in levels]

    def _cover(self, route: Route, view: Any, levels: list[Level]) -> None:
        covers = self._covers_of(route)
        _refuse_loosening(route, view, covers, levels)
        stated: list[tuple[str, Mark]] = []
        for origin, marks in levels:
            if any(mark.declaration.exempt for mark in marks):
                route.exempt = True
                covers.clear()
                stated.clear()
            else:
                stated += [(origin, mark) for mark in marks if _applies(mark.declaration, route)]
        taken_by = [cover for cover in covers if _takes("cover", cover.declaration, route)]
        is_marked = any(_takes(origin, mark.declaration, route) for origin, mark in stated)
        if not is_marked and not taken_by:
            return

        is_named = is_marked or any(cover.patterns for cover in taken_by)
        layers = [*self._defaults, *(_layer_of(cover, is_named) for cover in covers)]
        layers += [(origin, mark.declaration.options) for origin, mark in stated]
        if taken_by:
            layers.insert(0, _HEADER_OR_FORM)
        route.exempt = False
        route.plan = self._make_plan(str(route), layers)
        policy = route.plan.policy
        _check_options(route, policy)
        if policy.mode != "off":
            marks = [mark for _, mark in stated]
            route.placement = place_gate(self._app, route.endpoint, route.method, marks, policy.mode == "enforce")

    def _covers_of(self, route: Route) -> list[Cover]:
        found = []
        for cover in self._covers:
            if _matches(route.endpoint, cover.patterns or ["*"]) and _applies(cover.declaration, route):
                if _matches(route.endpoint, cover.exempt):
                    route.exempt = True
                else:
                    found.append(cover)
        return found

    def _check_patterns(self, cover: Cover) -> None:
        methods = sorted(cover.declaration.methods or ["POST"])
        coverable = {route.endpoint for route in self.routes.values() if route.method in methods}
        _require_matches(cover.patterns, coverable, f"endpoint that takes {' or '.join(methods)}")
        _require_matches(cover.exempt, self._app.view_functions, "endpoint")


def _routes_of(app: Flask) -> list[Route]:
    rules: dict[tuple[str, str], list[Rule]] = defaultdict(list)
    for rule in app.url_map.iter_rules():
        if app.view_functions.get(rule.endpoint) is not None:
            for method in (rule.methods or set(UNSAFE_METHODS)) - {"HEAD", "OPTIONS"}:
                rules[rule.endpoint, method].append(rule)
    return [Route(*key, its_rules) for key, its_rules in rules.items()]


def _applies(declaration: Declaration, route: Route) -> bool:
    """Whether its options count for this verb, whichever declaration covers it."""
    return route.method in (declaration.methods or UNSAFE_METHODS)


def _takes(origin: str, declaration: Declaration, route: Route) -> bool:
    """Whether it covers this verb. By default a view's declaration takes every verb, and any other takes POST."""
    default = UNSAFE_METHODS if origin == "view" else ["POST"]
    return not declaration.exempt and route.method in (declaration.methods or default)


def _refuse_loosening(route: Route, view: Any, covers: list[Cover], levels: list[Level]) -> None:
    """A wrapper without a route here may be meant for another app, so it must not undo what this app declares."""
    for mark in marks_above(view):
        declaration = mark.declaration
        if not _applies(declaration, route):
            continue
        others = [("cover", cover.declaration) for cover in covers]
        others += [(origin, other.declaration) for origin, level in levels for other in level if other is not mark]
        if not any(_takes(*other, route) for other in others):
            continue
        # A factory that routes exempt(pay) leaves one such mark on pay for each app that it has made.
        if any(other.routed and vars(other.declaration) == vars(declaration) for other in own_marks(view)):
            for _, level in levels:
                level[:] = [other for other in level if other is not mark]
        elif _loosens(declaration):
            raise ConfigurationError(_WOULD_LOOSEN.format(route))


def _loosens(declaration: Declaration) -> bool:
    options = declaration.options
    return declaration.exempt or any(options[name] != getattr(Policy(), name) for name in _LOOSENING & set(options))


def _layer_of(cover: Cover, is_declared: bool) -> Layer:
    """Rolling out to the whole app must not take protection from a route that has a declaration of its own."""
    options = cover.declaration.options
    if is_declared and not cover.patterns:
        options = {name: value for name, value in options.items() if _STRICT.get(name, value) == value}
    return "cover", options


def _require_matches(patterns: Sequence[str], endpoints: Collection[str], what: str) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(endpoint, pattern) for endpoint in endpoints):
            hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(pattern, endpoints, 1))
            raise ConfigurationError(
                f"In idem.cover(...), {pattern!r} matches no {what}.{hint} A pattern is for an endpoint's name, as"
                " 'product.*' is, not for its URL. See: flask routes"
            )


def _matches(endpoint: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(endpoint, pattern) for pattern in patterns)


def _check_options(route: Route, policy: Policy) -> None:
    if not policy.scope_by and policy.on_duplicate == "replay":
        raise ConfigurationError(
            f"{route}: with an empty scope_by, one caller could get another's response."
            " Add to scope_by, or set on_duplicate to a status."
        )
    for source in policy.key:
        if source.kind == "route" and not any(source.name in rule.arguments for rule in route.rules):
            raise ConfigurationError(f"{route}: key={source!r} names no variable of this route.")
