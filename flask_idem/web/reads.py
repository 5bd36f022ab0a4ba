"""Which headers, cookies and variables the app reads. As with ``Vary``, its answer may depend on any of them."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Set
from itertools import filterfalse
from typing import Any

from flask import Request
from werkzeug.datastructures import EnvironHeaders, ImmutableMultiDict

from ..options import variable_of
from .callers.evidence import id_in, may_name_caller, sounds_changing

# Whole names, since a pattern would take X-One-Time-Token for a time. docs/callers.md lists their kinds.
_CHANGING = """
Host Connection Keep-Alive Upgrade TE Transfer-Encoding Expect Content-Length Content-Type Cookie Cache-Control Pragma
Priority Referer DNT Sec-GPC Upgrade-Insecure-Requests Early-Data Sec-Fetch-Dest Sec-Fetch-Mode Sec-Fetch-Site
Sec-Fetch-User Sec-Fetch-Storage-Access Idempotency-Key X-Idempotency-Key X-CSRFToken X-CSRF-Token X-XSRF-Token
CSRF-Token

User-Agent Sec-CH-UA Sec-CH-UA-Mobile Sec-CH-UA-Platform X-User-Agent X-Amz-User-Agent X-Goog-Api-Client
X-Stripe-Client-User-Agent X-Stripe-Client-Telemetry

Forwarded Via X-Forwarded-For X-Forwarded-Port X-Forwarded-Server X-Original-Forwarded-For X-Real-IP X-Client-IP
X-Client-Port Client-IP True-Client-IP X-Cluster-Client-IP CF-Connecting-IP CF-Connecting-IPv6 Fastly-Client-IP
Fly-Client-IP Fly-Region X-Azure-ClientIP X-Azure-SocketIP X-Envoy-External-Address X-Appengine-User-IP DO-Connecting-IP
CloudFront-Viewer-Address X-Vercel-Forwarded-For X-Vercel-Proxied-For CDN-Loop X-Forwarded-TLS-Version

Traceparent Tracestate Baggage B3 X-B3-TraceId X-B3-SpanId X-B3-ParentSpanId X-B3-Sampled X-B3-Flags Uber-Trace-Id
Sentry-Trace X-Amzn-Trace-Id X-Cloud-Trace-Context Grpc-Trace-Bin X-Datadog-Trace-Id X-Datadog-Parent-Id X-Datadog-Tags
X-Datadog-Sampling-Priority X-Datadog-Origin Newrelic X-NewRelic-Id X-NewRelic-Transaction Elastic-Apm-Traceparent
X-Dynatrace X-Instana-T X-Instana-S X-Instana-L X-Honeycomb-Trace X-OT-Span-Context OT-Tracer-TraceId OT-Tracer-SpanId
OT-Tracer-Sampled SW8 Request-Context X-Trace-Id X-Span-Id Trace-Id

X-Request-Id Request-Id X-RequestId X-Correlation-Id Correlation-Id X-CorrelationId X-Client-Request-Id
Client-Request-Id X-Client-Trace-Id X-MS-Client-Request-Id X-MS-Request-Id X-Azure-Ref X-Azure-RequestChain X-ARR-Log-Id
X-Amz-Cf-Id X-Amzn-RequestId X-Apigateway-Request-Id CF-Ray Fly-Request-Id X-Vercel-Id X-NF-Request-Id Rndr-Id
X-Railway-Request-Id X-Kong-Request-Id Kong-Request-Id X-Varnish Fastly-FF X-Akamai-Request-Id
X-Appengine-Request-Log-Id X-Vcap-Request-Id Function-Execution-Id Postman-Token X-Unique-Id

Date X-Date X-Amz-Date X-Timestamp X-Request-Timestamp X-Request-Time X-Request-Start X-Queue-Start X-Timer X-Nonce
Connect-Time Total-Route-Time Webhook-Timestamp Svix-Timestamp X-Slack-Request-Timestamp Request-Timeout
X-Request-Timeout X-Envoy-Expected-Rq-Timeout-Ms X-Stainless-Timeout X-Stainless-Read-Timeout

X-Retry-Count X-Retry Retry-Count X-Retry-Attempt Retry-Attempt X-Attempt X-Attempt-Number X-Stainless-Retry-Count
Svix-Retry-Count Amz-Sdk-Request Amz-Sdk-Invocation-Id X-Envoy-Attempt-Count X-Slack-Retry-Num X-Slack-Retry-Reason
X-CloudTasks-TaskRetryCount X-CloudTasks-TaskExecutionCount X-CloudTasks-TaskETA Upstash-Retried
"""
CHANGING_HEADERS = frozenset(map(variable_of, _CHANGING.split()))

# With these, most requests have nothing to note.
_UNCOUNTED = CHANGING_HEADERS | {"CONTENT_TYPE", "CONTENT_LENGTH", "wsgi.input", "wsgi.input_terminated", "REMOTE_ADDR"}
_ALL = "HTTP_*"
#: What labels in a proof are, or begin with.
HEADER_NAMES, COOKIE, VARIABLE = "headers", "cookie:", "environ:"
_CORS = frozenset({_ALL, "HTTP_ORIGIN", "HTTP_ACCESS_CONTROL_REQUEST_PRIVATE_NETWORK"})
# The request keeps these once they are parsed, so a view that reads one after a hook has is not seen to.
_PARSED_ONCE = {"HTTP_ACCEPT", "HTTP_ACCEPT_CHARSET", "HTTP_ACCEPT_LANGUAGE", "HTTP_RANGE"} | {
    f"HTTP_IF_{name}" for name in ("MATCH", "NONE_MATCH", "RANGE", "UNMODIFIED_SINCE")
}
_HEADER_PREFIXES = ("HTTP_", "SSL_CLIENT_")
_get, _getitem, _contains = dict.get, dict.__getitem__, dict.__contains__


class _NotedEnviron(dict[str, Any]):
    """A copy that notes what is looked up. Writes go to the original too, for outer middleware and access logs."""

    __slots__ = ("ids", "original", "read")
    original: dict[str, Any]
    read: set[str]
    #: What variables held at the gate, or when the view first asked. Later on, a model's id may need its session.
    ids: dict[str, str | None]

    def note(self, name: Any) -> None:
        self.read.add(name)
        if type(name) is str and may_name_caller(name):
            self.id_at(name)

    def id_at(self, name: str) -> str | None:
        if name not in self.ids:
            self.ids[name] = id_in(_get(self, name))
        return self.ids[name]

    def __getitem__(self, name: str) -> Any:
        if name not in _UNCOUNTED:
            self.note(name)
        return _getitem(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in _UNCOUNTED:
            self.note(name)
        return _get(self, name, default)

    def __contains__(self, name: Any) -> bool:
        if name not in _UNCOUNTED:
            self.note(name)
        return _contains(self, name)

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        self.read.add(_ALL)
        return dict.items(self)

    def __iter__(self) -> Iterator[str]:
        # Overriding this also makes dict(environ) look up each name.
        self.read.add(HEADER_NAMES)
        return dict.__iter__(self)

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        self.read.add(HEADER_NAMES)
        return dict.keys(self)

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __setitem__(self, name: str, value: Any) -> None:
        self.ids.setdefault(name)  # What the view writes, a retry won't have at the gate.
        self.original[name] = value
        dict.__setitem__(self, name, value)

    def update(self, *others: Any, **more: Any) -> None:
        for name, value in dict(*others, **more).items():
            self[name] = value

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        self.original.pop(name, None)
        return dict.pop(self, name, *default)

    def __delitem__(self, name: str) -> None:
        self.pop(name)


class _NotedCookies(ImmutableMultiDict[str, str]):
    environ: _NotedEnviron

    def __getitem__(self, name: str) -> str:
        self.environ.read.add(COOKIE + name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self.environ.read.add(f"{COOKIE}{name}")
        return super().__contains__(name)


class Reads:
    _in_function: Set[str] = frozenset()

    def __init__(self, request: Request, *, cookies: bool) -> None:
        #: The request's own environ, in which we can look without being noted.
        self.environ = request.environ
        self._noted = request.environ = noted = _NotedEnviron(self.environ)
        if isinstance(request.headers, EnvironHeaders):
            request.headers.environ = noted
        #: What hooks and outer decorators have looked up, and what was looked up from the gate to the snapshot.
        self.outside: set[str] = set()
        self.inside: set[str] = set()
        noted.original, noted.read, noted.ids = self.environ, self.outside, {}
        #: The request's own cookies.
        self.cookies: Mapping[str, str] = {}
        if cookies and "HTTP_COOKIE" in self.environ:
            self.cookies = request.cookies
            vars(request)["cookies"] = jar = _NotedCookies(self.cookies)
            jar.environ = noted

    def enter_gate(self) -> None:
        """The hooks may have set a variable since it was first asked for, or filled it."""
        noted = self._noted
        names, noted.ids = noted.ids, {}
        for name in names:
            if name in self.outside and may_name_caller(name):
                noted.id_at(name)

    def resume(self) -> None:
        self._noted.read = self.inside

    def pause(self) -> None:
        """What runs now runs afresh for a replay."""
        self._noted.read = set()

    def leave_function(self) -> None:
        if self.inside:
            self._in_function = self.inside & _CORS

    def forget_cors(self) -> None:
        """Flask-CORS has looked at the response, and will look at a replay too. What the view itself read stays."""
        self.inside -= _CORS - self._in_function

    def during(self, action: Callable[[], object]) -> set[str]:
        before, self._noted.read = self._noted.read, set()
        try:
            action()
            return self._noted.read
        finally:
            self._noted.read = before

    def headers_in(self, read: set[str]) -> list[str]:
        names = [name for name in read if type(name) is str and name.startswith(_HEADER_PREFIXES)]
        if _ALL in read:
            names.remove(_ALL)
            present = self.header_names()
            # A hook that goes through all of them is a logger, so there a name that only sounds changing is enough.
            names += present if _ALL in self.inside else filterfalse(sounds_changing, present)
        if _ALL in self.inside or HEADER_NAMES in read:
            names.append(HEADER_NAMES)
        return names

    def headers_inside(self) -> list[str]:
        return self.headers_in(self.inside | (self.outside & _PARSED_ONCE))

    def header_names(self) -> list[str]:
        return sorted(name for name in self.environ.keys() - CHANGING_HEADERS if name.startswith("HTTP_"))

    def variables_in(self, read: set[str]) -> list[str]:
        """Those that could say who is calling."""
        return [VARIABLE + name for name, text in self._noted.ids.items() if text is not None and name in read]

    def variable(self, name: str) -> str | None:
        return self._noted.id_at(name)
