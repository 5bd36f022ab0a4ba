"""What in a request could tell two callers apart, less what changes from one try to the next."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import date
from functools import lru_cache
from uuid import UUID, uuid4

from werkzeug.http import http_date, parse_date

from ...errors import IdempotencyError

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
_CHANGING_IN_SESSION = re.compile(
    r"[cx]srf|^_(flashes|fresh|permanent|remember|remember_seconds)$|^_?last_?(seen|activ|request|access|visit)"
)
_NAME_OF_A_TIME = re.compile(r"expir|timestamp|_(at|time|until)$")
_TIME = re.compile(r"\d{10}(\d{3})?(\.\d+)?|\d{4}-\d\d-\d\d[T ][\d:.+Z-]+")

# The patterns above are format 1's, which they must go on matching. What follows is format 2's.

_CREDENTIAL = re.compile("AUTH|TOKEN|KEY|SECRET|SESSION|SIGNATURE|HMAC|CREDENTIAL|PASSW|JWT|BEARER|OIDC|CERT")
# By whole words, since what it matches is left out: X-Author-Id and X-Card-Token say what is asked for.
_LOGIN = re.compile(
    r"_(AUTH|AUTHORIZATION|AUTHENTICATION|SECRET|SESSION|SIGNATURE|HMAC|CREDENTIALS?|PASSWORD|JWT|BEARER|OIDC|CERT|"
    r"(HTTP|X|API|APP|ACCESS|AUTH|CLIENT|ID|REFRESH|SECURITY|SUBSCRIPTION|USER)_?(KEY|TOKEN))(_|$)"
)
_CLOCK_OR_THREAD = re.compile(r"_(START(ED)?|BEG[AI]N|ELAPSED|DEADLINE|CLOCK|AT|T0|[MN]S|THREAD|PID)(_|$)")
_ONLY_LOOKS_SECRET = re.compile(r"^HTTP_(SEC_|ACCESS_CONTROL_)|[CX]SRF|CAPTCHA|IDEMPOTENCY")
_SERVERS_OWN = re.compile(
    r"(HTTP|SSL|CONTENT|REQUEST|SCRIPT|PATH|QUERY|SERVER|REMOTE|RAW|DOCUMENT|GATEWAY|UWSGI|UNIQUE)_|HTTPS$|"
    r"(wsgi|werkzeug|flask|flask_idem|gunicorn|uwsgi|mod_wsgi|waitress|opentelemetry[\w-]*)\."
)
#: Names in a session, and on a Flask-Login user, that may be all that tells two tenants' users apart.
TENANT_NAMES = ("tenant", "tenant_id", "org_id", "organization_id", "account_id", "workspace_id")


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


@lru_cache(256)
def may_name_caller(variable: str) -> bool:
    """Of an environ's names that are no headers: those that a middleware or a server's login module may have set."""
    words = "_" + re.sub(r"\W", "_", variable).upper()
    return not (_SERVERS_OWN.match(variable) or sounds_changing(words) or _CLOCK_OR_THREAD.search(words))


def id_in(value: object) -> str | None:
    """``None`` for what would differ on every try, as a time or a tracing span does."""
    try:
        if type(value) is dict or isinstance(value, tuple) or is_dataclass(value):
            return describe(value)
        value = getattr(value, "id", value)
    except Exception:
        return uuid4().hex  # It has an id that can't be had, so no retry can show the same.
    return describe(value) if isinstance(value, (str, bytes, int, UUID)) else None


def steady_entries(session: Mapping[str, str]) -> dict[str, str]:
    """Of a session whose values have been described."""
    return {name: text for name, text in session.items() if not _changes(name, text, session)}


def _changes(name: str, text: str, session: Mapping[str, str]) -> bool:
    if name == "_id":
        return "_user_id" in session  # Flask-Login's hash of the device. Without it, this may be the user's own id.
    return _always_changes(name) or bool(_NAME_OF_A_TIME.search(name) and _is_time(text))


@lru_cache(256)
def _always_changes(name: str) -> bool:
    return _CHANGING_IN_SESSION.search(name) is not None


def _is_time(text: str) -> bool:
    return _TIME.fullmatch(text.strip('"')) is not None or (text.endswith(' GMT"') and bool(parse_date(text[1:-1])))


def describe(value: object) -> str:
    """Text that is the same before and after a trip through the session cookie."""
    if type(value) is int:  # The JSON encoder would give the same text, but each call to it is slow.
        return str(value)
    try:
        return _encode(value)
    except TypeError:
        return ascii(value)


_encode = json.JSONEncoder(
    sort_keys=True, default=lambda value: http_date(value) if isinstance(value, date) else repr(value)
).encode
