"""What only the proofs of versions 0.1.0 and 0.2.0 need."""

from __future__ import annotations

import hmac
import json
from collections.abc import Container, Mapping
from typing import Any

from werkzeug.http import parse_cookie

from ....core.digests import frame
from ...request.addresses import parse_address
from ...request.headers import counts_in_format_1
from ...request.vendors import NEWER_COOKIES


def as_shown_before(shown_today: Mapping[str, object], environ: dict[str, Any]) -> dict[str, Any]:
    """Those versions counted a few more of a guest's cookies, and took the nearest public address."""
    shown: dict[str, Any] = dict(shown_today)
    if more := [cookie for cookie in parse_cookie(environ).items(multi=True) if cookie[0].lower() in NEWER_COOKIES]:
        shown["cookies"] = sorted(shown.get("cookies", []) + more)
    if "address" in shown:
        texts = [*environ.get("HTTP_X_FORWARDED_FOR", "").split(",")[-20:], environ.get("REMOTE_ADDR", "")]
        hops = [hop for text in texts if (hop := parse_address(text.strip()))]
        shown["address"] = hops and str(next((hop for hop in reversed(hops) if hop.is_global), hops[0]))
    return shown


def format_1_proof(
    shown: Mapping[str, object],
    readable: Mapping[str, object],
    free: Container[object],
    is_user: bool,
    name: str,
    secret: bytes,
) -> bytes:
    """One hash of everything, or nothing where the request showed nothing."""
    facts: dict[str, Any] = {**readable, **shown}
    headers = sorted(each for each in shown.items() if counts_in_format_1(each[0]) and each[0] not in free)
    entries = ", ".join(f"{json.dumps(entry)}: {text}" for entry, text in facts.get("session", ()))
    last = facts.get("claims", "") if is_user else facts.get("cookies", [])
    found = headers, entries and f"{{{entries}}}", last
    return hmac.digest(secret, frame((name, found)), "sha256")[:16] if is_user or any(found) else b""
