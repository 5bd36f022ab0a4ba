"""Which headers could tell two callers apart, by their names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from werkzeug.http import parse_cookie

from ...errors import IdempotencyError
from .vendors import is_changing_cookie

_MAX_NAME_BYTES = 2**14
_PERSONAL_HEADER = re.compile(
    r"^SSL_CLIENT_(S_DN|CERT)$|^HTTP_.*("
    "AUTH|TOKEN|KEY|SECRET|SESSION|SIGNATURE|HMAC|CREDENTIAL|PASSW|JWT|BEARER|OIDC|CERT|ACCESS|LOGIN|"
    "USER|EMAIL|IDENTITY|PRINCIPAL|SUBJECT|CLIENT|CUSTOMER|CONSUMER|MEMBER|OWNER|ACTOR|CALLER|DEVICE|ROLE|GROUP|"
    "IMPERSONAT|BEHALF|ACT_AS|TENANT|ORG|ACCOUNT|MERCHANT|PARTNER|VENDOR|SELLER|WORKSPACE|TEAM|COMPANY|PROJECT|SHOP|"
    r"STORE|REALM|APP(LICATION)?_?ID|SITE_?ID|STRIPE_CONTEXT|(?<![A-Z])(UID|SID|SUB)(?![A-Z])"
    ")"
)
_CHANGING_HEADER = re.compile(
    r"^HTTP_(SEC_|ACCESS_CONTROL_)|[CX]SRF|CAPTCHA|IDEMPOTENCY|USER_AGENT|TELEMETRY|REQUEST_?ID|CORRELATION|"
    r"CLIENTIP|"
    r"_(TRACE|TRACEID|SPAN|IP|ADDR|PORT|TIME|TIMESTAMP|DATE|NONCE|RETRY|ATTEMPT|VERSION|GEO|COUNTRY)(_|$)"
)

# The patterns above are format 1's, which they must go on matching. What follows is format 2's.

_CREDENTIAL = re.compile("AUTH|TOKEN|KEY|SECRET|SESSION|SIGNATURE|HMAC|CREDENTIAL|PASSW|JWT|BEARER|OIDC|CERT")
# By whole words, since what it matches is left out: X-Author-Id and X-Card-Token say what is asked for.
_LOGIN = re.compile(
    r"_(AUTH|AUTHORIZATION|AUTHENTICATION|SECRET|SESSION|SIGNATURE|HMAC|CREDENTIALS?|PASSWORD|JWT|BEARER|OIDC|CERT|"
    r"(HTTP|X|API|APP|ACCESS|AUTH|CLIENT|ID|REFRESH|SECURITY|SUBSCRIPTION|USER)_?(KEY|TOKEN))(_|$)"
)
_ONLY_LOOKS_SECRET = re.compile(r"^HTTP_(SEC_|ACCESS_CONTROL_)|[CX]SRF|CAPTCHA|IDEMPOTENCY")


@lru_cache(256)
def personal_names(names: tuple[str, ...]) -> list[str]:
    """The names that suggest a credential, a person or a tenant. A client sends the same names each time."""
    if sum(map(len, names)) > _MAX_NAME_BYTES:  # Each of them may go into the record.
        raise IdempotencyError("request_too_large", "The names of the request's headers are too long.", 431)
    return [
        name
        for name in names
        if counts_in_format_1(name) or (is_credential(name) and not _ONLY_LOOKS_SECRET.search(name))
    ]


def steady_credentials_in(environ: dict[str, Any]) -> list[object]:
    return credentials_in({**environ, "HTTP_COOKIE": steady_cookies_in(environ)})


def steady_cookies_in(environ: dict[str, Any]) -> list[tuple[str, str]]:
    """Less those of load balancers and analytics, which change by themselves."""
    return sorted(cookie for cookie in parse_cookie(environ).items(multi=True) if not is_changing_cookie(cookie[0]))


def credentials_in(environ: Mapping[str, object]) -> list[object]:
    names = {"HTTP_AUTHORIZATION", "HTTP_COOKIE", *personal_names(tuple(environ))}
    return [(name, environ.get(name)) for name in sorted(names)]


def counts_in_format_1(name: str) -> bool:
    return bool(_PERSONAL_HEADER.search(name)) and not sounds_changing(name)


def sounds_changing(name: str) -> bool:
    return _CHANGING_HEADER.search(name) is not None


@lru_cache(256)
def is_credential(name: str) -> bool:
    return name.startswith("HTTP_") and _CREDENTIAL.search(name) is not None


@lru_cache(256)
def is_login(name: str) -> bool:
    return name.startswith("HTTP_") and _LOGIN.search(f"_{name}") is not None
