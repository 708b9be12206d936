"""A function under `limit`: its options for each call, and how its own pool recognises it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import signature
from types import FunctionType, MethodType
from typing import Any, Final

from asyncpool._base import checks
from asyncpool._base.functions import name_of
from asyncpool._base.settings import COMPUTED

MARK: Final = "_asyncpool_limited"  # on the wrapper: a weak reference to it, and its `Limited`


def fixed_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not functions of the arguments, after a check of those that are."""
    fixed = options.copy()
    for name in COMPUTED:
        if callable(options.get(name)):
            checks.plain_function(name, fixed.pop(name))
    return fixed


class Limited:
    """What `limit` was given."""

    def __init__(self, owner: object, fn: Callable[..., object], options: dict[str, Any]) -> None:
        self.owner = owner  # the pool's core
        self.fn = fn
        self.fixed = fixed_options(options)
        self._computed = [(name, options[name]) for name in options if name not in self.fixed]

    def options(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        """The options of one job. Those that are `given` win."""
        options = self.fixed.copy()
        for name, compute in self._computed:
            if name not in given:
                try:
                    options[name] = compute(*args, **kwargs)
                except TypeError as error:
                    if not _takes(compute, args, kwargs):
                        error.add_note(
                            f"{name}= is called with the same arguments as {name_of(self.fn)}(), "
                            f"self included: write {name}=lambda arg, *_, **__: ..."
                        )
                    raise
        if given:
            options.update(given)
        return options


def _takes(fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature(fn).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


class LimitedCall:
    """A limited function, with the arguments that a `partial` or a method has bound to it."""

    def __init__(self, limited: Limited, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._limited = limited
        self._args = args
        self._kwargs = kwargs

    def function(self) -> Callable[..., object]:
        """The same, without the limit."""
        fn = self._limited.fn
        return partial(fn, *self._args, **self._kwargs) if self._args or self._kwargs else fn

    def lane(self) -> object:
        return self._limited.fixed.get("lane")

    def options(self, args: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any]:
        return self._limited.options(self._args + args, self._kwargs, given)


def limited_call(owner: object, fn: Any) -> LimitedCall | None:
    """What `fn` calls, if that is a function which this pool limits."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while type(fn) is not FunctionType:
        if type(fn) is MethodType:
            fn, args = fn.__func__, (fn.__self__, *args)
        elif type(fn) is partial:
            fn, args, kwargs = fn.func, fn.args + args, fn.keywords | kwargs
        else:
            return None
    mark = getattr(fn, MARK, None)
    # `functools.wraps` copies the mark to a further decorator, which must not be skipped.
    if mark is None or mark[0]() is not fn or mark[1].owner is not owner:
        return None
    return LimitedCall(mark[1], args, kwargs)
