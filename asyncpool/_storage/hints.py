"""Reads a function's type hints, one at a time, so that a bad one harms no other."""

import inspect
import sys
from types import SimpleNamespace
from typing import Any, Final, get_type_hints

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
