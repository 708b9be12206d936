"""Pickles users' objects: by name if the other side can import them, and else by value."""

import io
import pickle
from functools import partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any, Final

from asyncpool._adapters.processes import by_value, main_module
from asyncpool._adapters.processes.main_module import MAIN_NAMES, ChildsMain

ADVICE: Final = (
    "define it at the top of a module, or install the 'cloudpickle' extra of asyncpool "
    "for lambdas, closures and functions from a notebook"
)

_NAMED: Final = (FunctionType, type)


class _Unimportable(pickle.PicklingError):
    pass


class _Pickler(pickle.Pickler):
    main: ChildsMain | None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _NAMED):
            if reduction := _known_there(self.main, obj):
                return reduction
            if "<" in obj.__qualname__ or (self.main and obj.__module__ in MAIN_NAMES):
                raise _Unimportable(f"another process cannot import {obj.__qualname__}")
        return NotImplemented


def by_name(value: object, main: ChildsMain | None) -> bytes:
    """`main` is None for what goes to the parent, whose main module is whole."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.main = main
    pickler.dump(value)
    return file.getvalue()


def dumps(value: object, main: ChildsMain | None = None, is_lifespan: bool = False) -> bytes:
    try:
        return by_name(value, main)
    except (pickle.PicklingError, AttributeError) as error:
        if find_spec("cloudpickle") is None:
            if isinstance(error, _Unimportable):
                raise pickle.PicklingError(f"{error}: {ADVICE}") from None
            raise
    return by_value.dumps(value, partial(_known_there, main), is_lifespan)


def cannot(action: str, what: str, error: BaseException) -> TypeError:
    refusal = TypeError(f"cannot {action} {what}: {type(error).__name__}: {error}")
    refusal.__cause__ = error
    return refusal


def survives(value: object) -> bool:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return False
    return True


def or_text(value: object) -> object:
    """The value if it can go to the parent, and else its repr."""
    if survives(value):
        return value
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _known_there(main: ChildsMain | None, obj: Any) -> Any:
    """How the other side finds `obj`, if that is in its main module or came from it."""
    if main is None and (original := by_value.original_of(obj)):
        return original
    if not isinstance(obj, _NAMED) or obj.__module__ not in MAIN_NAMES:
        return None
    try:
        is_named = main_module.find(obj.__qualname__, obj.__module__) is obj
    except AttributeError:
        return None
    if is_named and (main is None or obj.__qualname__.partition(".")[0] in main.names):
        return main_module.find, (obj.__qualname__,)
    return None
