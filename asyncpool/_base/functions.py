"""Names users' functions, and finds the keywords that they take."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Final


def noop(*_: object) -> None:
    pass


def name_of(fn: object) -> str:
    """A function's name in logs, errors and metrics. Never its repr, which could show arguments."""
    name = getattr(fn, "__qualname__", None)
    if name and isinstance(name, str):
        return name
    return name_of(fn.func) if isinstance(fn, partial) else type(fn).__qualname__


def short_name_of(fn: object) -> str:
    """Without the functions that it is nested in."""
    return name_of(fn).rpartition("<locals>.")[2]


def is_ours(fn: object) -> bool:
    """Whether this package made it, as `in_thread` makes a wrapper."""
    return str(getattr(fn, "__globals__", {}).get("__name__")).startswith("asyncpool.")


def layers_of(fn: Any) -> Iterator[Any]:
    """A callable, and then what is inside each of its partials and decorators."""
    for _ in range(MOST_WRAPPERS):
        yield fn
        if (fn := fn.func if isinstance(fn, partial) else getattr(fn, "__wrapped__", None)) is None:
            return


def is_a_call_of(fn: object, called: object) -> bool:
    """Whether `called` is that function, but for a partial's arguments or a method's `self`."""
    while isinstance(called, partial):
        called = called.func
    return getattr(called, "__func__", called) is fn


def check_async(decorator: str, fn: Any, if_generator: str) -> None:
    """Refuse to decorate what is not an async function, looking through other decorators."""
    if isinstance(fn, staticmethod | classmethod):
        raise TypeError(f"write @{type(fn).__name__} above @{decorator}, not under it")
    if not callable(fn):
        raise TypeError(f"{decorator} takes an async function, and its settings as keywords")
    for inner in layers_of(fn):
        calls = inner, type(inner).__call__
        if any(inspect.iscoroutinefunction(call) for call in calls):
            return
        if any(inspect.isasyncgenfunction(c) or inspect.isgeneratorfunction(c) for c in calls):
            raise TypeError(f"{decorator} cannot take the generator {name_of(fn)}: {if_generator}")
    raise TypeError(
        f"{decorator} takes an async function, and {name_of(fn)} is not one: "
        "write async def, or put @asyncpool.in_thread under it"
    )


# So many functions have their own that these are always the pool's.
ALWAYS_OPTIONS: Final = frozenset({"timeout", "retry", "context", "preemptible"})
MOST_WRAPPERS: Final = 100

_FUNCTION: Final = FunctionType


class Spellings:
    """The pool's keywords in one kind of call, and advice with {0} for one and {1} for `fn`."""

    def __init__(self, options: Iterable[str], both: str, own: str) -> None:
        self.options = frozenset(options)
        self.both = both  # for a keyword that could be either's
        self.own = own  # for one that can only be the function's


def check_not_declared(
    fn: object, positional: int, keywords: Iterable[str], spellings: Spellings
) -> None:
    """Refuse a keyword that `fn` could take too, since the pool does not guess whose it is."""
    unfilled = None
    for keyword in keywords:
        if keyword in ALWAYS_OPTIONS:
            continue
        if unfilled is None:
            unfilled = _unfilled(fn, positional)
        if not unfilled:
            return
        if keyword in unfilled:
            name = short_name_of(fn)
            if keyword in spellings.options:
                problem = (
                    "{0}= is both an option of the pool and a parameter of {1}(): " + spellings.both
                )
            else:
                problem = (
                    "{0}= is a parameter of {1}(), but keywords go to the pool: " + spellings.own
                )
            raise TypeError(problem.format(keyword, name))


def _unfilled(fn: Any, positional: int) -> Collection[str]:
    """The parameters that could still be passed by name.

    This runs for each job, and `inspect.signature` takes as long as several jobs do.
    """
    names: tuple[str, ...] = ()
    bound: tuple[str, ...] = ()
    for _ in range(MOST_WRAPPERS):
        if type(fn) is _FUNCTION:
            code = fn.__code__
            named, last = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
            if positional < named or named < last:
                names += code.co_varnames[
                    min(max(positional, code.co_posonlyargcount), named) : last
                ]
            if not hasattr(fn, "__wrapped__"):
                break
            fn = fn.__wrapped__
        elif type(fn) is MethodType:
            fn, positional = fn.__func__, positional + 1
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif isinstance(fn, partial):
            fn, positional, bound = fn.func, positional + len(fn.args), (*bound, *fn.keywords)
        elif type(type(fn).__call__) is _FUNCTION:
            fn, positional = type(fn).__call__, positional + 1
        else:
            names += _unfilled_in_signature(fn, positional)
            break
    return [name for name in names if name not in bound] if bound else names


def _unfilled_in_signature(fn: Any, positional: int) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(
        each.name
        for place, each in enumerate(parameters)
        if each.kind is each.KEYWORD_ONLY
        or (each.kind is each.POSITIONAL_OR_KEYWORD and place >= positional)
    )
