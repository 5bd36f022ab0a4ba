"""Commands for the store as a whole."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..core.keyspace import Keyspace
from ..core.outages import summarise
from ..core.sweeper import BATCH
from ..runtime.plans import UNSET_STORE
from ..stores.base import Finding, can_list
from ..stores.summary import TOKEN_BYTES
from ..web.declaring.startup import WebRuntime
from .group import command
from .output import report
from .sealing import examine_sealing

_PROBE_SECONDS = 60


@command
def check_command(runtime: WebRuntime, as_json: bool) -> None:
    """Do with a probe key all that a request does, and fail on any unsafe setting."""
    present = runtime.keyspace
    keyspaces = {id(keyspace.store): keyspace for keyspace in [*runtime.keyspaces.values(), present]}
    findings = [Finding(UNSET_STORE)] if runtime.settings.store is None and not runtime.app.testing else []
    reachable = True
    for keyspace in keyspaces.values():
        reached, found = _examine(keyspace)
        reachable &= reached
        if reached:
            found += examine_sealing(keyspace)
        which = "" if keyspace.store is present.store else "The previous store: "
        if reached and which and can_list(keyspace.store) and not _has_keys(keyspace):
            found.append(Finding("It has no keys. If it should have, its URL is wrong.", is_problem=False))
        findings += [finding._replace(message=which + finding.message) for finding in found]
    if reachable and any(route.policy and route.policy.transaction for route in runtime.coverage.routes.values()):
        try:
            _try_joining(present.store)
        except Exception as error:
            findings.append(Finding(f"A request with a transaction would fail: {summarise(error)}"))
    problems = [finding.message for finding in findings if finding.is_problem]
    notes = [finding.message for finding in findings if not finding.is_problem]
    name = type(present.store).__name__
    verdicts = problems or ["a key was claimed, renewed, finished, read and deleted, and no problem found."]
    text = "\n".join(f"{name}: {line}" for line in verdicts + notes)
    report({"store": name, "reachable": reachable, "problems": problems, "notes": notes}, text, as_json)
    if problems:
        raise SystemExit(1)


def _try_joining(store: Any) -> None:
    from ..stores.sql.joining import connection_of

    with store.session.session_factory() as session:
        connection_of(session)


def _has_keys(keyspace: Keyspace) -> bool:
    try:
        return any(keyspace.store.scan(keyspace.prefix))
    except Exception:  # Its user may not list them.
        return True


def _examine(keyspace: Keyspace) -> tuple[bool, list[Finding]]:
    """Whether the store answered, and what is wrong with it."""
    failure = _probe(keyspace)
    try:
        findings = list(keyspace.store.check())
    except Exception as error:
        if failure:
            return False, [Finding(f"The store can't be reached: {summarise(error)}")]
        findings = [Finding(f"The store's settings could not be read: {summarise(error)}", is_problem=False)]
    if failure:
        findings.append(Finding(failure))
    return True, findings


def _probe(keyspace: Keyspace) -> str | None:
    store = keyspace.store
    name = keyspace.side_name("probe", os.urandom(16))
    claimed, renewed, finished = (os.urandom(TOKEN_BYTES) for _ in range(3))
    steps: dict[str, Callable[[], bool]] = {
        "claim": lambda: store.insert(name, claimed, _PROBE_SECONDS) is None,
        "renew": lambda: store.replace(name, claimed, renewed, _PROBE_SECONDS),
        "finish": lambda: store.replace(name, renewed, finished + bytes(4096), _PROBE_SECONDS),
        "read": lambda: getattr(store.read(name), "value", None) == finished + bytes(4096),
        "delete": lambda: store.delete(name, finished),
    }
    for verb, step in steps.items():
        try:
            if not step():
                return f"The store did not {verb} a probe key as it was asked to."
        except Exception as error:
            return f"The store can't {verb} a key: {summarise(error)}"
    return None


@command
def purge_command(runtime: WebRuntime, as_json: bool) -> None:
    """Remove expired records now. Live keys are never touched."""
    count = sum(iter(lambda: runtime.keyspace.store.purge(BATCH), 0))
    report({"purged": count}, f"Removed {count} expired records.", as_json)
