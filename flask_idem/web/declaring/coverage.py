"""Declarations and the URL map become a plan for each endpoint and verb."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from flask import Flask
from werkzeug.routing import Rule

from ...errors import ConfigurationError
from ...options import DEFAULT_KEY, FORM_FIELD, KeySource, Layer, Policy
from ...plans import Plan
from .marks import UNSAFE_METHODS, Census, Cover, Mark, class_of, is_above, layers_for, own_marks, view_marks
from .placement import Placement, place_gate

# Routes that the app does not own have forms as well as APIs.
_HEADER_OR_FORM: Layer = ("default", {"key": (DEFAULT_KEY, KeySource("form", FORM_FIELD))})
_STRICT = {"mode": "enforce", "required": True}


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
        self._census = Census(app)
        # A class may share its declaration with others that have other verbs.
        self._idle: dict[object, str] = {}
        self._used: set[object] = set()

        rules: dict[tuple[str, str], list[Rule]] = defaultdict(list)
        for rule in app.url_map.iter_rules():
            for method in (rule.methods or set(UNSAFE_METHODS)) - {"HEAD", "OPTIONS"}:
                rules[rule.endpoint, method].append(rule)
        for (endpoint, method), its_rules in rules.items():
            self._add(Route(endpoint, method, its_rules))
        for idle in self._idle.keys() - self._used:
            raise ConfigurationError(
                f"{self._idle[idle]} is declared idempotent, but routes none of the declared methods"
                f" (by default {', '.join(UNSAFE_METHODS)}). Fix methods=, or remove the declaration. To cover many"
                " views, whatever their methods, use idem.cover(...)."
            )
        for cover in covers:
            self._check_patterns(cover)
        modes = [(mark, route.policy.mode) for route in self.routes.values() if route.policy for mark in route.marks]
        self.unenforced = {mark for mark, _ in modes} - {mark for mark, mode in modes if mode == "enforce"}

    def _add(self, route: Route) -> None:
        if (view := self._app.view_functions.get(route.endpoint)) is None:
            return
        levels, layers = view_marks(view, route.method, self._census.has_route), layers_for(view, route.method)
        if shared := self._census.shared_layers(view):  # What was declared for another route gives way to its own.
            levels = [
                [m for m in level if (m.holder in shared) is inner] for level in levels for inner in (True, False)
            ]
        route.marks = frozenset(mark for level in levels for mark in level)
        self.marks |= route.marks
        for mark in route.marks:
            if mark.wraps and mark.holder in layers:
                mark.routed = True
            if not mark.declaration.exempt:
                unit = mark.declaration if class_of(view) else mark
                self._idle[unit] = route.endpoint
                if route.method in (mark.declaration.methods or UNSAFE_METHODS):
                    self._used.add(unit)
        if route.method in UNSAFE_METHODS:
            self.routes[route.endpoint, route.method] = route
            self._cover(route, view, levels, layers)

    def _cover(self, route: Route, view: object, levels: list[list[Mark]], layers: list[object]) -> None:
        stated: list[Layer] = []
        written: list[Mark] = []
        covers, declared = self._covers_of(route), False
        for origin, marks in [*self._blueprint_marks(route.endpoint), *(("view", level) for level in levels)]:
            if any(mark.declaration.exempt for mark in marks):
                covers, stated, declared, route.exempt, written = [], [], False, True, []
                continue
            for mark in marks:
                methods = mark.declaration.methods
                if methods is None or route.method in methods:
                    stated.append((origin, mark.declaration.options))
                    declared |= bool(methods) or origin == "view" or route.method == "POST"
                    if mark.wraps and (mark.holder in layers or is_above(mark, view)):
                        written.append(mark)
        taken_by = [cover for cover in covers if cover.declaration.methods or route.method == "POST"]
        if declared or taken_by:
            declared |= any(cover.patterns for cover in taken_by)
            stated = [*self._defaults, *(_layer_of(cover, declared) for cover in covers), *stated]
            route.exempt, route.plan = False, self._make_plan(str(route), [_HEADER_OR_FORM] * bool(taken_by) + stated)
            _check_options(route, route.plan.policy)
            if (mode := route.plan.policy.mode) != "off":
                innermost, enforced = _innermost(written, layers), mode == "enforce"
                route.placement = place_gate(self._app, route.endpoint, route.method, innermost, enforced=enforced)

    def _covers_of(self, route: Route) -> list[Cover]:
        found = []
        for cover in self._covers:
            methods = cover.declaration.methods
            if _matches(route.endpoint, cover.patterns or ("*",)) and (methods is None or route.method in methods):
                if _matches(route.endpoint, cover.exempt):
                    route.exempt = True
                else:
                    found.append(cover)
        return found

    def _blueprint_marks(self, endpoint: str) -> list[tuple[str, list[Mark]]]:
        parts = endpoint.split(".")
        names = [".".join(parts[:length]) for length in range(1, len(parts))]
        return [(f"blueprint {name}", list(own_marks(self._app.blueprints.get(name)))) for name in names]

    def _check_patterns(self, cover: Cover) -> None:
        methods = sorted(cover.declaration.methods or ["POST"])
        coverable = {route.endpoint for route in self.routes.values() if route.method in methods}
        for pattern in cover.patterns:
            _require_match(pattern, coverable, f"endpoint that takes {' or '.join(methods)}")
        for pattern in cover.exempt:
            _require_match(pattern, self._app.view_functions, "endpoint")


def _innermost(marks: list[Mark], layers: list[object]) -> Mark | None:
    """One that was written above ``@route`` is in none of the layers."""
    return max(marks[::-1], key=lambda mark: layers.index(mark.holder) if mark.holder in layers else -1, default=None)


def _layer_of(cover: Cover, is_declared: bool) -> Layer:
    """Rolling out to the whole app must not take protection from a route that has a declaration of its own."""
    options = cover.declaration.options
    if is_declared and not cover.patterns:
        options = {name: value for name, value in options.items() if _STRICT.get(name, value) == value}
    return "cover", options


def _require_match(pattern: str, endpoints: Collection[str], what: str) -> None:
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
