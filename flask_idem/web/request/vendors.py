"""The headers and cookies that differ from one try to the next, whoever sends them.

Each is known by its whole name. A pattern would take X-One-Time-Token for a time, or a login's cookie for a tracker's.
"""

from __future__ import annotations

import fnmatch
import re
from functools import lru_cache

from ...options import variable_of

# Of the connection and the browser; user agents; addresses and proxies; tracing; request ids; times; retry counts.
_HEADERS = """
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
X-Vercel-Proxy-Signature X-Vercel-Proxy-Signature-Ts X-Vercel-OIDC-Token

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

# CSRF tokens; analytics; load balancers; firewalls. Letter case does not count. A ? is one character, and a * is any.
_COOKIES = """
*csrf* *xsrf*

_ga _ga_?????????? _gid _gat _ga[tc]_ua[-_]* _ga[tc]_g[-_]* _ga[tc]_gb[-_]* _ga[tc]_gtag_* _gcl_?? __utm? _fbp _fbc _hj*
_pk_id.* _pk_ses.* _pk_ref.* _dd_s _uetsid _uetvid _clck _clsk __hstc __hssc __hssrc hubspotutk ajs_*_id
amp_[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]* amp_mktg_* mp_*_mixpanel ph_*_posthog optanon* intercom-id-*
intercom-session-* intercom-device-id-* __stripe_mid __stripe_sid

aws[ae]lb aws[ae]lbcors aws[ae]lbtg aws[ae]lbtgcors awsalbapp-? gclb gcilb arraffinity* applicationgatewayaffinity*
bigipserver* serverid srv_id route ingresscookie heroku-session-affinity

__cf_bm __cflb __cfruid _cfuvid cf_clearance ak_bmsc bm_s bm_sv bm_sz
"""
#: More of them, in lower case. The records of 0.1.0 and 0.2.0 still count these.
NEWER_COOKIES = frozenset({"aslbsa", "aslbsacors", "gaesa", "__cfseq", "aws-waf-token", "datadome", "_abck"})

CHANGING_HEADERS = frozenset(map(variable_of, _HEADERS.split()))
_CHANGING_COOKIE = re.compile("|".join(map(fnmatch.translate, [*_COOKIES.split(), *NEWER_COOKIES])), re.IGNORECASE)
# The pattern is long, and a browser sends the same names with each request.
is_changing_cookie = lru_cache(256)(_CHANGING_COOKIE.match)
