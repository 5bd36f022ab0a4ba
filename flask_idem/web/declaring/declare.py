"""How an app says what is covered."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, TypeVar, overload

import flask
from flask.views import View

from ...errors import ConfigurationError
from ...options import KeySource, parse_options
from . import guards
from .entrances import entrance
from .marks import UNSAFE_METHODS, Declaration, Mark, attach, detach

T = TypeVar("T")

_WEBHOOK: dict[str, Any] = {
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
    "on_crash": "rerun",
    "ttl": timedelta(days=7),
}


class Decorator(Protocol):
    def __call__(self, target: T, /) -> T: ...


@overload
def idempotent(*, methods: Iterable[str] | None = None, **options: Any) -> Decorator: ...
@overload
def idempotent(target: T, /, *, methods: Iterable[str] | None = None, **options: Any) -> T: ...
def idempotent(target: Any = None, /, *, methods: Iterable[str] | None = None, **options: Any) -> Any:
    """Cover a view function, a class-based view, one of its methods, or any blueprint::

        @app.post("/orders")
        @idempotent(ttl=3600)
        def create_order(): ...

    :param methods: By default POST for a blueprint, and whichever of POST, PUT, PATCH and DELETE a view routes.
    :param options: Any of :doc:`options`.
    :raises ConfigurationError: An option is wrong, or the function is called outside a request.
    """
    declaration = declaration_of(methods, options)
    return partial(_apply, declaration) if target is None else _apply(declaration, target)


@overload
def webhook(*, methods: Iterable[str] | None = None, **options: Any) -> Decorator: ...
@overload
def webhook(target: T, /, *, methods: Iterable[str] | None = None, **options: Any) -> T: ...
def webhook(target: Any = None, /, *, methods: Iterable[str] | None = None, **options: Any) -> Any:
    """:func:`idempotent` for a receiver of webhooks, to whom losing an event is worse than finishing it twice::

        @app.post("/webhooks")
        @check_signature
        @webhook(key=from_json("id"))
        def receive(): ...

    The key is the ``Webhook-Id`` header, and is kept for seven days. A duplicate gets 200 once a delivery has been
    answered with success. After a failure or a kill, the next delivery runs.

    :param options: Any of :doc:`options`, in place of those.
    :raises ConfigurationError: An option is wrong.
    """
    return idempotent(target, methods=methods, **{**_WEBHOOK, **options})


def exempt(target: T) -> T:
    """Take a view, one of its methods or a nested blueprint out of the declarations around it::

        @orders.post("/quote")
        @exempt
        def quote(): ...

    :raises ConfigurationError: The target is none of those.
    """
    _check_target(target, "exempt")
    mark = Mark(Declaration(exempt=True), target)
    if not isinstance(target, (type, flask.Blueprint)):
        # A wrapper of its own, so that it is this route that is exempt, and not each that has the function.
        mark.holder, mark.wraps = entrance(target, mark), True  # type: ignore[arg-type]
    attach(mark)
    return mark.holder  # type: ignore[no-any-return]


class IdempotentMixin:
    """Gives any blueprint class the :meth:`idempotent` method: ``class Mine(IdempotentMixin, APIBlueprint)``."""

    @overload
    def idempotent(self, /, *, methods: Iterable[str] | None = None, **options: Any) -> Decorator: ...
    @overload
    def idempotent(self, view: T, /) -> T: ...
    def idempotent(self, view: Any = None, /, *, methods: Iterable[str] | None = None, **options: Any) -> Any:
        """Called alone, cover this blueprint and those nested in it. Used as a decorator, cover that view only::

            orders.idempotent(methods=["POST", "DELETE"])

        It takes what :func:`~flask_idem.idempotent` takes, and must be called before the blueprint is registered.
        """
        declaration = declaration_of(methods, options)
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


def declaration_of(methods: Any, options: dict[str, Any]) -> Declaration:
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
        hint = " Options are keywords, as in idempotent(methods=['POST'])." if name == "idempotent" else ""
        hint = " For a class that is no flask.views.View, use idem.cover(...)." if isinstance(target, type) else hint
        raise ConfigurationError(f"{name} applies to a view or a blueprint, not to {target!r}.{hint}")
    if isinstance(target, flask.Blueprint):
        try:
            target._check_setup_finished(name)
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
        mark.holder, mark.wraps = _wrap(target, mark), True
    attach(mark)
    guards.watch(mark)
    return mark.holder


def _mark_blueprint(declaration: Declaration, blueprint: Any) -> Mark:
    blueprint.before_request(guards.require_extension)
    mark = Mark(declaration, blueprint)
    attach(mark)
    return mark


def _guard_views_of(cls: Any, mark: Mark) -> None:
    """Such a wrapper is never the gate. It fails loudly if a decorator has hidden the class from the URL map."""
    own = vars(cls).get("as_view")

    def as_view(subclass: Any, *args: Any, **kwargs: Any) -> Any:
        make_view = own.__get__(None, subclass) if own else super(cls, subclass).as_view
        return _wrap(make_view(*args, **kwargs), mark)

    cls.as_view = classmethod(as_view)


def _wrap(view: Callable[..., Any], mark: Mark) -> Any:
    return entrance(view, mark, partial(guards.check_bypass, mark))
