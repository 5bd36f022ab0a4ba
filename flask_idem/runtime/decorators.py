"""Decorators, as layers around the app's own function, and how to put something in between.

The chain of decorators is rebuilt as a copy, with new closure cells. The originals stay as they are, since a function
may serve two routes or two apps.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import WRAPPER_ASSIGNMENTS, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from werkzeug.local import LocalProxy

from ..core.flows import Flow, around, is_flow

_MAX_LAYERS = 100
_EMPTY = CellType()
_COPYABLE = (FunctionType, MethodType, partial, staticmethod, classmethod)
_IS_HEAP_TYPE = 1 << 9  # Python's flag for a class that is not built in.
_HARD_TO_SUBCLASS = {"__slots__", "__new__", "__del__", "__init_subclass__", "__getattribute__"}
_ORIGINAL = "_idem_original"
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

#: What each of our copies and stand-ins took the place of.
originals: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _Redirect:
    """Looks like ``old``, and calls ``new``. A decorator may read its function's attributes, or use it as a key."""

    def __init__(self, old: Any, new: Any) -> None:
        _ends_of(self).update(old=old, new=new)

    def __getattribute__(self, name: str) -> Any:
        return getattr(_ends_of(self)["new" if name in ("__call__", "__get__") else "old"], name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _ends_of(self)["new"](*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _ends_of(self)["new"].__get__(instance, owner)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_ends_of(self)["old"], name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is _ends_of(self)["old"]

    def __hash__(self) -> int:
        return hash(_ends_of(self)["old"])

    def __repr__(self) -> str:
        return repr(_ends_of(self)["old"])

    def __copy__(self) -> _Redirect:
        return self


def _ends_of(redirect: _Redirect) -> Any:
    return object.__getattribute__(redirect, "__dict__")


def _is_wrapt(thing: Any) -> bool:
    """Whether it is wrapt's usual wrapper. A subclass may have state that a copy would lack."""
    return type(thing) is getattr(sys.modules.get("wrapt"), "FunctionWrapper", None)


def _is_wrapper_object(thing: Any) -> bool:
    """Whether it is a class's instance that called ``update_wrapper``, and has all of its state in its ``__dict__``."""
    is_plain = all(
        type(cls) is type and cls.__flags__ & _IS_HEAP_TYPE and _HARD_TO_SUBCLASS.isdisjoint(vars(cls))
        for cls in type(thing).__mro__[:-1]
    )
    return is_plain and callable(thing) and "__wrapped__" in vars(thing)


def _is_copyable(thing: Any) -> bool:
    return type(thing) in _COPYABLE or _is_wrapt(thing) or _is_wrapper_object(thing)


def original_of(thing: Any) -> Any:
    """What this copy took the place of, or ``None`` if it is no copy."""
    if _ORIGINAL in vars(type(thing)):
        return vars(type(thing))[_ORIGINAL]
    # A wrapt wrapper equals the function that it wraps, so it can't be a key itself.
    key = thing._self_wrapper if _is_wrapt(thing) else thing
    return originals.get(key) if type(key) in (FunctionType, partial) else None


def untraced(view: Any) -> Any:
    """The view as the app routed it, without the wrapper that Datadog adds in ``add_url_rule``."""
    view = layers_of(view)[0]
    if _is_wrapt(view) and str(getattr(view._self_wrapper, "__module__", "")).startswith("ddtrace."):
        return view.__wrapped__
    return view


def layers_of(view: Any, *, as_written: bool = True) -> list[Any]:
    """A view and all that it wraps, outermost first. With ``as_written``, our copies give way to their originals."""
    layers: list[Any] = []
    while view is not None and len(layers) < _MAX_LAYERS:
        if as_written:
            view = original_of(view) or view
        layers.append(view)
        if isinstance(view, partial):
            view = getattr(view, "__wrapped__", view.func)
        else:
            view = getattr(view, "__func__", None) or getattr(view, "__wrapped__", None)
    return layers


def has_way_in(layers: list[Any]) -> bool:
    """Whether every layer can be copied, and none holds the next in a place that a copy would share."""
    for depth, layer in enumerate(layers[:-1], 1):
        held = (value for part in _parts_of(layer) for value in _contents_of(part))
        inner = set(map(id, layers[depth:]))
        if not _is_copyable(layer) or any(id(value) in inner for value in held):
            return False
    return callable(layers[-1]) and _leads_to(layers[0], layers[-1], set())


def hides_a_function(function: Any) -> bool:
    """Whether this looks like a decorator without ``wraps``: it takes any arguments, and holds another function."""
    is_object = type(function) is not FunctionType
    code = getattr(type(function).__call__ if is_object else function, "__code__", None)
    held = _contents_of(function) if is_object else _parts_of(function)
    takes_anything = code is not None and code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS
    return takes_anything and any(_is_copyable(value) and value is not function for value in held)


def swapped(thing: Any, old: Any, new: Any) -> Any:
    """A copy of ``thing`` that calls ``new`` where it called ``old``."""
    copies = {id(old): new}

    def copy_of(thing: Any) -> Any:
        if id(thing) in copies or not _leads_to(thing, old, set()):
            return copies.get(id(thing), thing)
        if type(thing) is _Redirect:
            return _Redirect(_ends_of(thing)["old"], copy_of(_ends_of(thing)["new"]))
        if type(thing) is MethodType:
            return MethodType(copy_of(thing.__func__), thing.__self__)
        if type(thing) is partial:
            keywords = {name: copy_of(value) for name, value in thing.keywords.items()}
            copy: Any = partial(copy_of(thing.func), *map(copy_of, thing.args), **keywords)
            copy.__dict__ = thing.__dict__
            return copy
        if _is_wrapt(thing):
            wrapper = partial(copy_of(thing._self_wrapper))
            originals[wrapper] = thing
            return type(thing)(held(thing.__wrapped__), wrapper, thing._self_enabled)
        if _is_wrapper_object(thing):
            return copy_object(thing)
        return copy_function(thing) if type(thing) is FunctionType else type(thing)(copy_of(thing.__func__))

    def held(thing: Any) -> Any:
        return _Redirect(old, new) if thing is old else copy_of(thing)

    def copy_object(wrapper: Any) -> Any:
        # The copy shares the wrapper's __dict__, and so its state. Properties hide the attributes that lead to old.
        members = {_ORIGINAL: wrapper, "__eq__": lambda _, other: other is copy or wrapper == other}
        members["__hash__"] = lambda _: hash(wrapper)
        cls = type(type(wrapper).__name__, (type(wrapper),), members)
        copy: Any = object.__new__(cls)
        object.__setattr__(copy, "__dict__", vars(wrapper))
        copies[id(wrapper)] = copy
        for name, value in vars(wrapper).items():
            if _leads_to(value, old, set()):
                setattr(cls, name, _constant(held(value)))
        return copy

    def copy_function(function: Any) -> Any:
        # A cell that leads nowhere new stays shared, so the decorator's own state does too.
        cells = function.__closure__ or ()
        closure = tuple(CellType() if _leads_to(_value_in(cell), old, set()) else cell for cell in cells)
        # It is known before its cells are filled, since a wrapper may call itself.
        copy = copies[id(function)] = FunctionType(function.__code__, function.__globals__, None, None, closure)
        for cell, its_copy in zip(cells, closure, strict=True):
            if its_copy is not cell:
                its_copy.cell_contents = held(cell.cell_contents)
        copy.__defaults__ = function.__defaults__ and tuple(map(held, function.__defaults__))
        copy.__kwdefaults__ = {name: held(value) for name, value in (function.__kwdefaults__ or {}).items()}
        for name in (*WRAPPER_ASSIGNMENTS, "__dict__"):
            setattr(copy, name, getattr(function, name))
        originals[copy] = function
        return copy

    return copy_of(thing)


def _constant(value: Any) -> property:
    return property(lambda _: value)


def around_innermost(function: Any, plan: Callable[[partial[Any]], Flow]) -> Any:
    """A copy with a flow inside as many of its decorators as can be copied. Itself, if there is none."""
    layers = layers_of(function, as_written=False)
    del layers[next((depth for depth, layer in enumerate(layers, 1) if is_flow(layer)), len(layers)) :]
    while len(layers) > 1 and not has_way_in(layers):
        layers.pop()
    return function if len(layers) == 1 else swapped(function, layers[-1], around(layers[-1], plan))


def _leads_to(thing: Any, goal: Any, seen: set[int]) -> bool:
    if thing is goal or id(thing) in seen:
        return thing is goal
    seen.add(id(thing))
    return any(_leads_to(part, goal, seen) for part in _parts_of(thing))


def _parts_of(thing: Any) -> list[Any]:
    """What a copy can replace."""
    if type(thing) is FunctionType:
        cells = map(_value_in, thing.__closure__ or ())
        return [*cells, *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    if type(thing) is partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if type(thing) is _Redirect:
        return [_ends_of(thing)["new"]]
    if _is_wrapt(thing):
        return [thing.__wrapped__, thing._self_wrapper]
    if _is_wrapper_object(thing):
        return [getattr(thing, name) for name in vars(thing)]
    return [thing.__func__] if type(thing) in _COPYABLE else []


def _contents_of(thing: Any) -> Iterable[Any]:
    """What a copy can't replace: the items of a collection, or the attributes of an object."""
    kind = type(thing)  # Not isinstance(), which would ask a proxy for its object.
    if kind is MethodType:
        owner = thing.__self__
        return _parts_of(owner) if _is_wrapper_object(owner) else _contents_of(owner)
    if issubclass(kind, (list, tuple, set, dict)):
        return list(thing.values() if issubclass(kind, dict) else thing)
    if _is_copyable(thing) or issubclass(kind, (*_COPYABLE, type, ModuleType, LocalProxy, _Redirect)):
        return ()
    return list(getattr(thing, "__dict__", {}).values())


def _value_in(cell: CellType) -> Any:
    return None if cell == _EMPTY else cell.cell_contents
