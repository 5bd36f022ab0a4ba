"""The refusals that a caller can get, and the errors that a developer can get."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from flask import current_app, has_app_context
from markupsafe import Markup
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Request

from .assets import RELOADER, STYLE
from .core.errors import ConfigurationError as ConfigurationError
from .core.errors import OwnError
from .core.halts import Halt, halt_in

PROBLEM_JSON = "application/problem+json"


class Reason(NamedTuple):
    status: int
    #: What a program's author should do.
    detail: str
    #: The same for a visitor with a browser: a heading, then a sentence.
    heading: str
    advice: str


_RELOAD = ("This form could not be sent", "Nothing was changed. Please go back, reload the page and try again.")
_SENT = "This form was already sent"

REASONS = {
    "key_missing": Reason(400, "This request needs an idempotency key.", *_RELOAD),
    "key_invalid": Reason(400, "The idempotency key is not valid.", *_RELOAD),
    "caller_unknown": Reason(
        400, "The server can't tell who is calling. Authenticate, then send the request again.", *_RELOAD
    ),
    "request_too_large": Reason(
        413, "The request body is too large.", "This is too large to send", "Please go back and send less."
    ),
    "key_reused": Reason(
        422,
        "This key was used for a different request. Send a new key with each new request.",
        _SENT,
        "The changes that you made since then were not saved. To send them, go back and reload the page first.",
    ),
    "in_progress": Reason(
        409,
        "The first request with this key is still running. Retry shortly, with the same key.",
        "This form is still being handled",
        "Please wait a moment, then reload this page. It will not be handled twice.",
    ),
    "duplicate": Reason(
        409, "This request has already been carried out. Don't send it again.", _SENT, "You need not send it again."
    ),
    "response_unavailable": Reason(
        409,
        "This request has already been carried out, but its response can't be repeated. Look the result up instead.",
        _SENT,
        "We can't show the result again here. Please check whether it went through before you fill in a new one.",
    ),
    "outcome_unknown": Reason(
        409,
        "The first request with this key did not finish, and may have taken effect. Check before you use a new key.",
        "We can't tell whether this went through",
        "Something went wrong while it was being handled. Please check, or ask us, before you fill in a new form.",
    ),
    "store_unavailable": Reason(
        503,
        "The server can't check the key right now. Retry shortly, with the same key.",
        "Please try again in a moment",
        "We can't handle this form right now. Reload this page to try again. It will not be handled twice.",
    ),
}
RETRYABLE = ("in_progress", "store_unavailable")

# htmx drops the head of a page that it swaps in. The colour scheme is there so that it works with the style blocked.
_PAGE = Markup("""\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>{heading}</title>
<link rel="stylesheet" href="{style}">{script}
</head>
<body>
<main id="idem-refusal">
<h1>{heading}</h1>
<p id="idem-advice">{advice}</p>{waiting}
<p><a href="{url}">{label}</a></p>
</main>
</body>
</html>
""")
_RELOADER = Markup('\n<script src="{}" data-retry-after="{}"></script>')
_WAITING = Markup('\n<p id="idem-waiting" hidden>Please wait. This page checks again by itself.</p>')
# A reload would not resend a form that htmx or Turbo sent, and would forget its key.
_SEND_AGAIN = "Please wait a moment, then send the same form again. If you reload, first check whether it went through."


class KeyStateError(ValueError):
    """A key can't be settled or released: its id is wrong, it is missing or running, or it changed meanwhile."""


class IdempotencyError(OwnError, HTTPException):
    """A refusal. It renders as an RFC 9457 problem, or as a page for a browser.

    A function under :meth:`Idempotency.once` raises it for a duplicate that can't have the first result::

        except IdempotencyError as refusal:
            if refusal.retry_after:
                retry_later(refusal.retry_after)

    :param reason: One of the reasons in the manual.
    :param detail: What happened, for the author of the client. A browser's page never shows it.
    :param status: In place of the reason's usual status.
    """

    #: Where the first answer redirected, for a form that was changed and sent again.
    location: str | None = None
    #: The request's own key guards its view, so a page may send it again unasked.
    is_safe_to_resend = False

    def __init__(self, reason: str, detail: str | None = None, status: int | None = None) -> None:
        super().__init__(detail or REASONS[reason].detail)
        self.code = status or REASONS[reason].status
        #: Why, as one of a fixed set of words.
        self.reason = reason
        #: The seconds to wait before a retry, where one can succeed. Otherwise ``None``.
        self.retry_after = 1 if reason in RETRYABLE else None
        self.args = (reason, detail, status)  # Task queues rebuild an exception from these.
        state = current_app.extensions.get("idem") if has_app_context() else None
        self.docs_url: str | None = getattr(state, "docs_url", None)

    def get_body(self, environ: Any = None, scope: Any = None) -> str:
        if is_browser(environ):
            return self._page(environ)
        kind = f"{self.docs_url}#{self.reason}" if self.docs_url else "about:blank"
        problem = {"type": kind, "title": self.name, "status": self.code, "detail": self.description}
        return msgspec.json.encode({**problem, "reason": self.reason}).decode() + "\n"

    def _page(self, environ: Any) -> str:
        reason = REASONS[self.reason]
        root = Request(environ, populate_request=False, shallow=True).script_root
        is_navigation = _is_navigation(environ)
        reloads = self.reason == "in_progress" and self.is_safe_to_resend and is_navigation
        return _PAGE.format(
            heading=reason.heading,
            advice=_SEND_AGAIN if self.reason in RETRYABLE and not is_navigation else reason.advice,
            style=STYLE.url(root),
            script=_RELOADER.format(RELOADER.url(root), self.retry_after or 1) if reloads else "",
            waiting=_WAITING if reloads else "",
            # A link to the form would give it a new key, and invite a visitor to pay twice.
            url=self.location or f"{quote(root)}/",
            label="See what happened to it" if self.location else "Go to the home page",
        )

    def get_headers(self, environ: Any = None, scope: Any = None) -> list[tuple[str, str]]:
        headers = super().get_headers(environ, scope) if is_browser(environ) else [("Content-Type", PROBLEM_JSON)]
        if self.retry_after:
            headers.append(("Retry-After", str(self.retry_after)))
        if self.docs_url:
            headers.append(("Link", f'<{self.docs_url}#{self.reason}>; rel="describedby"; type="text/html"'))
        return headers


class WorkflowHalt(Halt):
    """A workflow may be carried on by a resumer, so its caller must not take it for failed.

    Unlike another halt, this one passes through every function that runs once, and stops each run on its way.
    """

    def as_error(self) -> IdempotencyError:
        """The refusal that takes its place once it has left the last run."""
        return IdempotencyError(self.reason, self.detail)


class WorkflowPending(WorkflowHalt):
    """A workflow is not done, and goes on without its caller::

        try:
            return {"payment": checkout(item)}, 201
        except WorkflowPending as pending:
            return {"state": "pending"}, 202, {"Retry-After": pending.retry_after}

    In a request or a run, ``except Exception`` does not catch it. Elsewhere it is an :exc:`IdempotencyError` too. If a
    step's exception stopped the workflow, that is its ``__cause__``.
    """

    def __init__(self, id: str, retry_after: int = 1, is_stuck: bool = False) -> None:
        Halt.__init__(self, "in_progress", "The work has begun, and goes on. Retry shortly, with the same key.")
        #: What :meth:`Idempotency.key` takes.
        self.id = id
        #: The seconds to wait before calling the workflow again.
        self.retry_after = retry_after
        #: The resumers have run out of attempts, or the code does not fit the saved steps.
        self.is_stuck = is_stuck
        self.args = (id, retry_after, is_stuck)  # Task queues rebuild an exception from these.

    def as_error(self) -> IdempotencyError:
        return WorkflowPendingError(*self.args)


class WorkflowPendingError(WorkflowPending, IdempotencyError):  # type: ignore[misc]
    """:exc:`WorkflowPending` as an ordinary exception, which can't take down a task's worker."""

    def __init__(self, id: str, retry_after: int = 1, is_stuck: bool = False) -> None:
        IdempotencyError.__init__(self, "in_progress")
        WorkflowPending.__init__(self, id, retry_after, is_stuck)
        self.description = self.detail


def refusal_in(error: BaseException | None) -> IdempotencyError | None:
    """What the caller is told, if this is a halt."""
    if (halt := halt_in(error)) is None:
        return None
    refusal = halt.as_error() if isinstance(halt, WorkflowHalt) else IdempotencyError(halt.reason, halt.detail)
    refusal.__cause__ = halt.__cause__
    return refusal


def is_browser(environ: Any) -> bool:
    accepted = Request(environ or {}, populate_request=False, shallow=True).accept_mimetypes
    return accepted["text/html"] > max(accepted["application/json"], accepted[PROBLEM_JSON])


def _is_navigation(environ: Any) -> bool:
    """Whether the browser itself sent the request, and no script did. Plain HTTP has no ``Sec-Fetch-Mode``."""
    sent = dict(environ.items())  # A look-up in the environ itself would count as a header that a retry must match.
    by_script = sent.keys() & {"HTTP_HX_REQUEST", "HTTP_X_TURBO_REQUEST_ID", "HTTP_X_REQUESTED_WITH"}
    return bool(sent.get("HTTP_SEC_FETCH_MODE", "" if by_script else "navigate") == "navigate")
