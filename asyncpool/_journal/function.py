"""What a function is known by in a journal, and whether it has changed since it was run."""

import inspect
import sys
from contextlib import suppress
from functools import partial
from textwrap import dedent
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final, TypeAlias

from asyncpool._base.functions import is_ours, layers_of, short_name_of
from asyncpool._journal.identity import Unidentifiable, digest_of, identity_of

Fingerprint: TypeAlias = dict[str, str]

# Bytecode can be compared only within one version of Python.
_CODE: Final = f"code {sys.implementation.name} {sys.hexversion:x} {sys.flags.optimize}"


def identify(fn: object) -> tuple[str, Fingerprint]:
    """Its name, with a digest of any bound arguments. It raises if `fn` may have other state."""
    *wrappers, inner = layers = list(layers_of(fn))
    if any(map(_is_bound, layers)):
        raise _needs_name(fn, "is a bound method")
    if not isinstance(inner, FunctionType | BuiltinFunctionType):
        raise _needs_name(fn, "is a callable object")
    if inner.__name__ == "<lambda>" or getattr(inner, "__closure__", None):
        raise _needs_name(fn, "is a lambda" if inner.__name__ == "<lambda>" else "is a closure")
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = {}
    functions = [inner]
    for wrapper in wrappers:
        if isinstance(wrapper, partial):
            args, kwargs = wrapper.args + args, wrapper.keywords | kwargs
        elif not is_ours(wrapper):
            if not _holds_nothing_else(wrapper, layers):
                raise _needs_name(fn, "has a decorator with arguments or state")
            functions.append(wrapper)
    try:
        bound = f"({identity_of((args, kwargs)).hex()})" if args or kwargs else ""
        prints = list(map(_fingerprint_of, functions))
        parts = {part: " ".join(each.get(part, "") for each in prints) for part in prints[0]}
        return inner.__qualname__ + bound, parts
    except Unidentifiable as what:
        raise _needs_name(fn, f"has a bound or default argument that holds {what}") from None


def has_changed(old: Fingerprint, new: Fingerprint) -> bool:
    """Whether a part that both have differs, or nothing shows that the code is the same."""
    shared = old.keys() & new.keys()
    return any(old[part] != new[part] for part in shared) or not shared & {"source", _CODE}


def _is_bound(fn: object) -> bool:
    if isinstance(fn, BuiltinFunctionType):
        return not isinstance(fn.__self__, ModuleType | None)
    return isinstance(fn, MethodType)


def _holds_nothing_else(wrapper: object, layers: list[Any]) -> bool:
    """Whether it is a plain decorator's function, which has no arguments that we cannot see."""
    if not isinstance(wrapper, FunctionType):
        return False
    held = [cell.cell_contents for cell in wrapper.__closure__ or ()]
    return all(any(value is layer for layer in layers) for value in held)


def _needs_name(fn: object, why: str) -> TypeError:
    return TypeError(
        f"{short_name_of(fn)} {why}, so a journal cannot see all that its "
        'results depend on. Name those yourself: journal=Journal(path, name="summaries-v1")'
    )


def _fingerprint_of(fn: Any) -> Fingerprint:
    """It has the code too, as the source may be missing, or edited since it was loaded."""
    parts = {} if fn.__module__ in ("__main__", "__mp_main__") else {"module": str(fn.__module__)}
    if isinstance(fn, BuiltinFunctionType):
        return parts | {"source": "built in"}
    with suppress(Exception):
        parts["source"] = digest_of(dedent(inspect.getsource(fn.__code__))).hex()
    defaults = identity_of((fn.__defaults__, fn.__kwdefaults__))
    return parts | {"defaults": defaults.hex(), _CODE: digest_of(_spelled(fn.__code__)).hex()}


def _spelled(constant: object) -> str:
    """Code, without its file and its line numbers."""
    if isinstance(code := constant, CodeType):
        return _spelled((code.co_code, code.co_names, code.co_varnames, code.co_consts))
    if isinstance(constant, tuple):
        return repr(list(map(_spelled, constant)))
    if isinstance(constant, frozenset):
        return f"set {sorted(map(_spelled, constant))}"
    return repr(constant)
