"""How an app says what is covered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, TypeVar, overload

import flask
from flask.views import View
from typing_extensions import Unpack

from ...errors import ConfigurationError
from ...options import RERUN_UNLESS_COMMITTED, KeySource, ViewOptions, parse_options
from . import guards
from .bypasses import check_bypass
from .entrances import entrance
from .marks import UNSAFE_METHODS, Declaration, Mark, attach, detach

T = TypeVar("T")

_WEBHOOK: ViewOptions = {
    "key": KeySource("header", "Webhook-Id"),
    # The app's rules for its own clients' keys are not a sender's.
    "required": True,
    "key_pattern": None,
    "max_key_length": 255,
    "scope_by": ["endpoint"],
    "fingerprint": False,
    "on_duplicate": 200,
    "store_statuses": range(200, 300),
    "on_error": "release",
    "ttl": timedelta(days=35),  # Stripe can resend an event for 30 days.
}


class Decorator(Protocol):
    def __call__(self, target: T, /) -> T: ...


@overload
def idempotent(**options: Unpack[ViewOptions]) -> Decorator: ...
@overload
def idempotent(target: T, /, **options: Unpack[ViewOptions]) -> T: ...
def idempotent(target: Any = None, /, **options: Unpack[ViewOptions]) -> Any:
    """Cover a view function, a class-based view, one of its methods, or any blueprint::

        @app.post("/orders")
        @idempotent(ttl=3600)
        def create_order(): ...

    :param methods: By default POST for a blueprint, and whichever of POST, PUT, PATCH and DELETE a view routes.
    :param options: Any of :doc:`options`.
    :raises ConfigurationError: An option is wrong, or the function is called outside a request.
    """
    declaration = declaration_of(options)
    return partial(_apply, declaration) if target is None else _apply(declaration, target)


@overload
def webhook(**options: Unpack[ViewOptions]) -> Decorator: ...
@overload
def webhook(target: T, /, **options: Unpack[ViewOptions]) -> T: ...
def webhook(target: Any = None, /, **options: Unpack[ViewOptions]) -> Any:
    """:func:`idempotent` for a receiver of webhooks, to whom losing an event is worse than finishing it twice::

        @app.post("/webhooks")
        @check_signature
        @webhook(key=from_json("id"))
        def receive(): ...

    The key is the ``Webhook-Id`` header, and is kept for 35 days. A duplicate gets 200 once a delivery has been
    answered with success. After a failure or a kill, the next delivery runs, unless the view had committed a write
    through SQLAlchemy.

    :param options: Any of :doc:`options`, in place of those.
    :raises ConfigurationError: An option is wrong.
    """
    declaration = declaration_of(_WEBHOOK | options)
    declaration.options = {"on_crash": RERUN_UNLESS_COMMITTED, **declaration.options}
    return partial(_apply, declaration) if target is None else _apply(declaration, target)


def exempt(target: T) -> T:
    """Take a view, one of its methods or a nested blueprint out of the declarations around it::

        @orders.post("/quote")
        @exempt
        def quote(): ...

    :raises ConfigurationError: The target is none of those.
    """
    _check_target(target, "exempt")
    mark = Mark(Declaration(None, {}, exempt=True), target)
    if not isinstance(target, (type, flask.Blueprint)):
        # With a wrapper of its own, only this route is exempt, and not every route of the function.
        mark.holder = entrance(mark.holder, mark)
    attach(mark)
    return mark.holder  # type: ignore[no-any-return]


class IdempotentMixin:
    """Gives any blueprint class the :meth:`idempotent` method: ``class Mine(IdempotentMixin, APIBlueprint)``."""

    @overload
    def idempotent(self, /, **options: Unpack[ViewOptions]) -> Decorator: ...
    @overload
    def idempotent(self, view: T, /) -> T: ...
    def idempotent(self, view: Any = None, /, **options: Unpack[ViewOptions]) -> Any:
        """Called alone, cover this blueprint and those nested in it. Used as a decorator, cover that view only::

            orders.idempotent(methods=["POST", "DELETE"])

        It takes what :func:`~flask_idem.idempotent` takes, and must be called before the blueprint is registered.
        """
        declaration = declaration_of(options)
        if view is not None:
            return _apply(declaration, view)
        _check_target(self, "idempotent")
        mark = _mark_blueprint(declaration, self)

        def only_this_view(view: Any) -> Any:
            detach(mark)
            return _apply(declaration, view)

        return only_this_view


class Blueprint(IdempotentMixin, flask.Blueprint):
    """A :class:`flask.Blueprint` with :meth:`~IdempotentMixin.idempotent`: ``Blueprint("orders", __name__)``."""


def declaration_of(keywords: Mapping[str, Any]) -> Declaration:
    options = dict(keywords)
    methods = options.pop("methods", None)
    if methods is None:
        return Declaration(None, parse_options(options))
    is_list = isinstance(methods, Iterable) and not isinstance(methods, str)
    verbs = frozenset(str(method).upper() for method in methods) if is_list else frozenset()
    if not verbs or not verbs.issubset(UNSAFE_METHODS):
        raise ConfigurationError(f"methods must be a list with some of {', '.join(UNSAFE_METHODS)}, not {methods!r}.")
    return Declaration(verbs, parse_options(options))


def _check_target(target: object, name: str) -> None:
    is_view = issubclass(target, View) if isinstance(target, type) else callable(target)
    if isinstance(target, flask.Flask) or not (is_view or isinstance(target, flask.Blueprint)):
        raise ConfigurationError(
            f"{name} applies to a view or a blueprint, not to {target!r}. Options are keywords, as in"
            " idempotent(methods=['POST']). For a class that is no flask.views.View, use idem.cover(...)."
        )
    if isinstance(target, flask.Blueprint):
        try:
            target.record(lambda state: None)  # Flask refuses this once the blueprint is registered.
        except AssertionError as error:
            advice = f"To cover a blueprint that is registered, use idem.cover('{target.name}.*', exempt=[...])."
            raise AssertionError(f"{error}\n{advice}") from None


def _apply(declaration: Declaration, target: Any) -> Any:
    _check_target(target, "idempotent")
    if isinstance(target, flask.Blueprint):
        _mark_blueprint(declaration, target)
        return target
    mark = Mark(declaration, target)
    if isinstance(target, type):
        _guard_views_of(target, mark)
    else:
        mark.holder = _wrap(target, mark)
    attach(mark)
    guards.watch(mark)
    return mark.holder


def _mark_blueprint(declaration: Declaration, blueprint: Any) -> Mark:
    blueprint.before_request(guards.require_extension)
    mark = Mark(declaration, blueprint)
    attach(mark)
    return mark


def _guard_views_of(cls: Any, mark: Mark) -> None:
    """Wrap each view that the class makes, so that it fails loudly if a decorator hides the class from the URL map."""
    own = vars(cls).get("as_view")

    def as_view(subclass: Any, *args: Any, **kwargs: Any) -> Any:
        make_view = own.__get__(None, subclass) if own else super(cls, subclass).as_view
        return _wrap(make_view(*args, **kwargs), mark)

    cls.as_view = classmethod(as_view)


def _wrap(view: Callable[..., Any], mark: Mark) -> Any:
    return entrance(view, mark, partial(check_bypass, mark))
