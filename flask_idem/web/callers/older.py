"""What only the proofs of versions 0.1.0 and 0.2.0 need."""

from __future__ import annotations

import hmac
import json
from typing import Any

from msgspec.structs import replace
from werkzeug.http import parse_cookie

from ...core.digests import frame
from ..caller import Caller
from ..request.addresses import parse_address
from .evidence import counts_in_format_1
from .vendors import NEWER_COOKIES


def as_seen_before(caller: Caller, environ: dict[str, Any]) -> Caller:
    """Those versions counted a few more of a guest's cookies, and took the nearest public address."""
    if caller.shown is None or caller.user:
        return caller
    shown: dict[str, Any] = dict(caller.shown)
    if more := [cookie for cookie in parse_cookie(environ).items(multi=True) if cookie[0].lower() in NEWER_COOKIES]:
        shown["cookies"] = sorted(shown.get("cookies", []) + more)
    if "address" in shown:
        texts = [*environ.get("HTTP_X_FORWARDED_FOR", "").split(",")[-20:], environ.get("REMOTE_ADDR", "")]
        hops = [hop for text in texts if (hop := parse_address(text.strip()))]
        shown["address"] = hops and str(next((hop for hop in reversed(hops) if hop.is_global), hops[0]))
    return replace(caller, shown=shown)


def format_1_proof(caller: Caller, name: str, secret: bytes) -> bytes:
    """One hash of everything, or nothing where the request showed nothing."""
    if caller.shown is None:
        return b""
    facts: dict[str, Any] = {**caller.readable, **caller.shown}
    headers = sorted(
        each for each in caller.shown.items() if counts_in_format_1(each[0]) and each[0] not in caller.free
    )
    entries = ", ".join(f"{json.dumps(entry)}: {text}" for entry, text in facts.get("session", ()))
    last = facts.get("claims", "") if caller.user else facts.get("cookies", [])
    found = headers, entries and f"{{{entries}}}", last
    return hmac.digest(secret, frame((name, found)), "sha256")[:16] if caller.user or any(found) else b""
