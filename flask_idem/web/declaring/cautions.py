"""What start-up warns of: routes that are not enforced, stores that may lose keys, and callers who are guessed."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.outages import summarise
from ...options import Policy
from ...runtime.runtime import Runtime
from ...stores.base import Store
from .coverage import Route

_NAMED_ROUTES = 20
_MODES = {"observe": "only observed", "off": "not checked"}


def warnings_of_modes(routes: list[Route]) -> Iterator[str]:
    for mode, how in _MODES.items():
        if these := [route for route in routes if route.policy and route.policy.mode == mode]:
            yield f"With mode={mode!r}, keys are {how}, and duplicates run again on: {_listed(these)}"


def warnings_of_guesses(routes: list[Route]) -> Iterator[str]:
    if these := [route for route in routes if route.placement and route.policy and _replays_to_a_guess(route.policy)]:
        yield (
            "No scope function or known login extension says who is calling, so callers are told apart by their"
            f" credentials and cookies. Add an @idem.scope function for: {_listed(these)}"
        )


def warnings_of_stores(runtime: Runtime, stores: set[Store]) -> Iterator[str]:
    if runtime.settings.store is None:
        if runtime.app.testing:
            return
        yield (
            "IDEM_STORE is not set. Keys are kept in the instance folder, and only requests to localhost are served"
            " unless the app is in debug mode. Set it to a shared store, or to sqlite:///idem.sqlite3 for one host."
        )
    for store in stores:
        try:
            yield from [finding.message for finding in store.check() if finding.at_startup]
        except Exception as error:
            name = "idempotency store" if store is runtime.keyspace.store else "store in previous="
            yield f"The {name} can't be reached, so keys can't be checked: {summarise(error)}"
        store.close()  # The server may be about to fork.


def _replays_to_a_guess(policy: Policy) -> bool:
    return policy.on_duplicate == "replay" and policy.scope is None and "caller" in policy.scope_by


def _listed(routes: list[Route]) -> str:
    more = f" and {len(routes) - _NAMED_ROUTES} more" if len(routes) > _NAMED_ROUTES else ""
    return ", ".join(map(str, routes[:_NAMED_ROUTES])) + more
