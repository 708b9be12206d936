"""Reads a function's type hints, one at a time, so that a bad one harms no other."""

import inspect
import sys
from collections.abc import Awaitable, Coroutine
from functools import reduce
from operator import or_
from types import SimpleNamespace, UnionType
from typing import Any, Final, Self, Union, get_args, get_origin, get_type_hints

from asyncpool._base.functions import layers_of

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LAZILY: Final[dict[str, Any]] = {"annotation_format": Format.FORWARDREF}
else:
    _LAZILY: Final[dict[str, Any]] = {}


def signature_of(fn: Any, follow_wrapped: bool = True) -> inspect.Signature:
    return inspect.signature(fn, follow_wrapped=follow_wrapped, **_LAZILY)


def resolve(annotation: Any, fn: Any) -> Any:
    """A hint that cannot be resolved, as under `TYPE_CHECKING`, counts as none, which is `Any`."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    names = getattr(inspect.unwrap(fn), "__globals__", {})
    try:
        return get_type_hints(holder, names, include_extras=True)["hint"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def result_hint(fn: object) -> Any:
    """The hint of what a call gives once it is awaited. `Any` if there is none to be found."""
    *wrappers, inner = layers_of(fn)
    try:
        annotation = signature_of(inner).return_annotation
    except (TypeError, ValueError):
        return Any
    hint = resolve(annotation, inner if hasattr(inner, "__globals__") else type(inner).__call__)
    if get_origin(hint) in (Awaitable, Coroutine):
        hint = get_args(hint)[-1]
    if hint is Self and (owners := [x.__self__ for x in (*wrappers, inner) if inspect.ismethod(x)]):
        hint = owners[0] if isinstance(owners[0], type) else type(owners[0])
    homes = [getattr(wrapper, "__globals__", {}).get("__name__") for wrapper in wrappers]
    if "asyncpool._api.coalesce" in homes:  # it is of a list, which has results and exceptions
        hint, *_ = *get_args(hint), Any
        members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        kept = [x for x in members if not (isinstance(x, type) and issubclass(x, BaseException))]
        hint = reduce(or_, kept or [Any])
    return hint
