"""The extension: it wires an app up, and is the way to all that belongs to one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from flask import Flask
from typing_extensions import Unpack

from .cli import idem_command
from .core.flows import around
from .core.keeper import flush_at_exit
from .core.shutdown import before_sigterm
from .errors import ConfigurationError
from .functions.once import Once
from .functions.registry import register
from .functions.workflows import MAX_ATTEMPTS, Workflow
from .operations.crew import Crew
from .operations.operations import Operations
from .operations.records import KeyRecord
from .operations.resumer import Resumer
from .options import AppOptions, FunctionOptions, ViewOptions, parse_options, without_app_wide
from .web.browser.field import idempotency_field
from .web.browser.script import idempotency_script
from .web.declaring.apps import Apps
from .web.declaring.declare import declaration_of
from .web.declaring.marks import Cover
from .web.declaring.startup import runtime_of
from .web.middleware import wrap_app

F = TypeVar("F", bound=Callable[..., Any])


class Idempotency:
    """The extension::

        idem = Idempotency(app, store="redis://localhost:6379/0")

    :param app: The app to set up. In a factory, leave it out and call :meth:`init_app`.
    :param options: Any of :doc:`options`, those for the whole app included.
    :raises ConfigurationError: An option is wrong.
    """

    def __init__(self, app: Flask | None = None, **options: Unpack[AppOptions]) -> None:
        parse_options(without_app_wide(options))
        self._functions: dict[str, Once] = {}
        self._apps = Apps(options, self._functions)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, **options: Unpack[AppOptions]) -> None:
        """Set up an app, as in a factory: ``idem.init_app(app)``.

        :param options: These win over the constructor's, which win over the config.
        :raises ConfigurationError: An option is wrong, or the app has been set up before.
        """
        if "idem" in app.extensions:
            raise ConfigurationError("This app already has an Idempotency. Call init_app once for each app.")
        runtime = app.extensions["idem"] = self._apps.add(app, options)
        app.add_template_global(idempotency_field)
        app.add_template_global(idempotency_script)
        app.cli.add_command(idem_command)
        wrap_app(app, runtime)
        before_sigterm(flush_at_exit)

    def resolve(self, app: Flask) -> None:
        """Check the app's declarations and its store now, rather than at the first request: ``idem.resolve(app)``.

        :raises ConfigurationError: Something that is declared can't be protected.
        """
        runtime_of(app).resolve()

    def cover(self, *patterns: str, exempt: Iterable[str] = (), **options: Unpack[ViewOptions]) -> None:
        """Cover routes by their endpoints, such as those of another package::

            idem.cover("product.*", "security.register", exempt=["product.export"])

        :param patterns: Endpoints, with the wildcards of :mod:`fnmatch`. Without any, the whole app is covered.
        :param methods: By default POST.
        :param exempt: Patterns to leave out.
        :param options: Any of :doc:`options`. By default the key is the usual header, or else the usual form field.
        :raises ConfigurationError: An option is wrong. At start-up, a pattern matches nothing.
        """
        left_out = (exempt,) if isinstance(exempt, str) else tuple(exempt or ())
        if not all(isinstance(pattern, str) for pattern in (*patterns, *left_out)):
            raise ConfigurationError("idem.cover takes endpoint patterns, as in idem.cover('product.*', 'auth.login').")
        cover = Cover(() if patterns == ("*",) else patterns, left_out, declaration_of(options))
        self._apps.register(str(cover), cover)

    def scope(self, function: F) -> F:
        """Register the function that says who is calling. It returns text, a number or a UUID, or a tuple of them::

            @idem.scope
            def caller():
                return g.tenant.id, g.user.id

        For a caller who is not logged in, it returns :data:`GUEST`. A request for which it returns ``None`` or ``""``
        is refused with ``caller_unknown``.

        :raises ConfigurationError: The app has begun to serve.
        """
        self._apps.register("@idem.scope", parse_options({"scope": function})["scope"])
        return function

    def recover(self, function: F) -> F:
        """Register the function that a retry asks about an unknown outcome::

            @idem.recover
            def look_it_up():
                return find_response(current_claim.key) or RUN_AGAIN

        It returns a response, :data:`RUN_AGAIN`, or ``None`` if it can't tell.

        :raises ConfigurationError: The app has begun to serve.
        """
        self._apps.register("@idem.recover", parse_options({"recover": function})["recover"])
        return function

    def once(
        self, name: str, *, key: Callable[..., object] | None = None, **options: Unpack[FunctionOptions]
    ) -> Callable[[F], F]:
        """Make a function, ``async def`` or not, run once for each key. A duplicate call gets the first result::

            @idem.once("ship", key=lambda order_id, carrier: order_id)
            def ship(order_id, carrier) -> str: ...

        It uses the current app, or else the only one that this object serves.

        :param name: Part of each stored name, so that moving or renaming the function changes none.
        :param key: Is given the call's arguments, and returns its key. By default the key is all of the arguments.
        :param options: Those of :doc:`options` that apply to functions. ``fingerprint`` and ``recover`` functions are
            given the call's arguments.
        :raises IdempotencyError: From a call that can neither run nor have the first result.
        :raises ConfigurationError: From a call whose key holds ``None``, or whose arguments can't be compared. At
            once, if another function has this name.
        :raises ResultError: From a call whose result can't be encoded. It counts as run.
        """
        _check_name_and_key("once", name, key)

        def decorate(function: F) -> F:
            once = Once(function, name, key, dict(options), self._apps.current)
            register(self._functions, once)
            return around(once.function, once.flow)  # type: ignore[return-value]

        return decorate

    def workflow(
        self,
        name: str,
        *,
        key: Callable[..., object] | None = None,
        max_attempts: int = MAX_ATTEMPTS,
        **options: Unpack[FunctionOptions],
    ) -> Callable[[F], F]:
        """Make a function of steps that :meth:`resume` can finish, even if its caller never comes back::

            @idem.workflow("checkout")
            def checkout(account: str, item: str) -> Receipt: ...

        It is :meth:`once` with ``resumable=True`` and stored arguments. It runs in an app context, with no request.

        :param name: Part of each stored name, and how a resumer finds the function.
        :param key: As for :meth:`once`. Without it, a call under a claim belongs to that claim.
        :param max_attempts: After this many of the resumers' attempts have failed, it waits for a person.
        :raises WorkflowPending: From a call that is not done, and that a resumer may carry on.
        :raises ResultError: From a call whose arguments can't be stored. Nothing has run.
        """
        _check_name_and_key("workflow", name, key)

        def decorate(function: F) -> F:
            workflow = Workflow(function, name, key, dict(options), self._apps.current, max_attempts)
            register(self._functions, workflow)
            return around(workflow.function, workflow.flow)  # type: ignore[return-value]

        return decorate

    def resume(self, key: str | KeyRecord | None = None, *, now: bool = False, concurrency: int = 1) -> list[KeyRecord]:
        """Make one attempt at each workflow that failed or whose worker died: ``idem.resume()``.

        :param key: Only this one, and at once. It gets an attempt even if it is stuck, unless a step was cut off.
            One whose caller saw it fail starts again only by its id, and not by its record.
        :param now: Leave no pause after a workflow's last attempt.
        :param concurrency: How many attempts to make at once, each on a thread.
        :returns: The record of each one that was tried, as it then stands.
        :raises KeyStateError: That key is missing, or is no workflow.
        :raises NotImplementedError: There is no ``key``, and the store can't list its keys, as memcached can't.
        """
        if key is not None:
            return list(filter(None, [self._operations().resume(key)]))
        records: list[KeyRecord] = []
        with Crew(concurrency, records.append) as crew:
            crew.start(Resumer(self._apps.current()).due_jobs(now=now))
        return records

    def keys(
        self,
        state: str | None = None,
        *,
        stuck: bool | None = None,
        path: str | None = None,
        notes: Mapping[str, object] | None = None,
    ) -> Iterator[KeyRecord]:
        """The live keys, in no order: ``for key in idem.keys("unknown"): ...``. It goes through the whole store.

        :param state: Only those that are ``running``, ``unknown``, ``released``, ``done`` or ``unreadable``.
        :param stuck: Only those whose ``is_stuck`` is this.
        :param path: Only those with this path, or this function's name.
        :param notes: Only those that have all of these notes, as in ``notes={"order": 114}``.
        :raises ValueError: That is no state.
        :raises NotImplementedError: The store can't list its keys, as memcached can't.
        """
        return self._operations().keys(state, stuck=stuck, path=path, notes=notes)

    def key(self, id: str) -> KeyRecord | None:
        """One key, or ``None`` if it has expired or was given back: ``idem.key(event.id)``.

        :param id: Its first eight digits will do, where the store can list its keys.
        :raises KeyStateError: That is no id, or several begin like that.
        """
        return self._operations().key(id)

    def settle(self, id: str | KeyRecord, response: Any, *, step: str | None = None, by: str | None = None) -> None:
        """Make an unknown key done, so that its retries get this answer: ``idem.settle(id, ({"paid": True}, 201))``.

        :param id: The key's id, which stands for its open workflow too. Or its record alone: then nothing happens if
            the key has changed since, and no resumer carries on a workflow whose caller has seen it fail.
        :param by: Who has decided, for the key's history.
        :param response: Anything that a view may return. For a function's key or a step, its result.
        :param step: Settle only this step, which was cut off. A retry or a resumer then does the remaining ones.
        :raises KeyStateError: The key is missing, running or done, or changed meanwhile.
        """
        self._operations(by).settle(id, response, step=step)

    def release(self, id: str | KeyRecord, *, by: str | None = None) -> None:
        """Let the next retry run: ``idem.release(id)``. Finished steps stay finished, and one that was cut off runs.

        :param id: The key's id, which stands for its open workflow too. Or its record alone: then nothing happens if
            the key has changed since, and no resumer carries on a workflow whose caller has seen it fail.
        :param by: Who has decided, for the key's history.
        :raises KeyStateError: The key is missing, running or done, or changed meanwhile.
        """
        self._operations(by).release(id)

    def _operations(self, by: str | None = None) -> Operations:
        return Operations(self._apps.current().app, by=by)


def _check_name_and_key(what: str, name: object, key: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not name or not (key is None or callable(key)):
        raise ConfigurationError(f"{what} takes a name and a key function: @idem.{what}('ship', key=lambda id: id).")
