"""Finds a function that pickle cannot, because decorators have taken its name.

Importing a module wraps the same functions in a child as it did in the parent. So each side notes
them as it goes, under the same keys.
"""

import sys
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from inspect import CO_COROUTINE
from pickle import PicklingError
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from asyncpool._adapters.processes import pickling
from asyncpool._adapters.processes.main_module import MAIN_NAMES, ChildsMain


class Key(NamedTuple):
    module: str  # that was being imported
    name: str
    line: int | None  # only where the name is not enough, since an edit moves lines


class _Import(NamedTuple):
    spec: object  # a reload has another
    counts: Counter[Key]
    wrappers: WeakValueDictionary[Key, Any]


_imports: dict[str, _Import] = {}


def note(wrapper: Callable[..., object], name: str) -> tuple[Key, ...]:
    """Returns its keys, the best first. It has none unless a module's top level is running."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = None if frame.f_code.co_flags & CO_COROUTINE else frame.f_back
    if frame is None:
        return ()
    module, spec = frame.f_globals.get("__name__", ""), frame.f_globals.get("__spec__")
    if getattr(sys.modules.get(module), "__dict__", None) is not frame.f_globals:
        return ()
    module = "__main__" if module in MAIN_NAMES else module
    if module not in _imports or _imports[module].spec is not spec:
        _imports[module] = _Import(spec, Counter(), WeakValueDictionary())
    lines = (frame.f_lineno,) if "<" in name else (None, frame.f_lineno)
    keys = tuple(Key(module, name, line) for line in lines)
    _imports[module].counts.update(keys)
    _imports[module].wrappers.update(dict.fromkeys(keys, wrapper))
    return keys


def key_for(fn: object, keys: tuple[Key, ...], main: ChildsMain) -> Key | None:
    """Any other object has state that may have changed since the import."""
    if isinstance(fn, FunctionType) or _is_a_decorator(fn, main):
        for key in keys:
            if _is_unique(key) and (key.module != "__main__" or key in main.shadowed):
                return key
    return None


def keys_in_main() -> frozenset[object]:
    return frozenset(
        filter(_is_unique, _imports["__main__"].counts if "__main__" in _imports else ())
    )


def find(key: Key) -> Any:
    import_module(key.module)
    if not _is_unique(key) or (wrapper := _imports[key.module].wrappers.get(key)) is None:
        raise ImportError(f"importing {key.module} here did not wrap {key.name} with in_process")
    return wrapper.__wrapped__


def _is_unique(key: Key) -> bool:
    """Functions from a loop share a key, and another process may wrap them in another order."""
    return key.module in _imports and _imports[key.module].counts[key] == 1


def _is_a_decorator(fn: object, main: ChildsMain) -> bool:
    """Whether it is an object that holds a `def` whose name it has taken."""
    held = () if isinstance(fn, MethodType) else getattr(fn, "__dict__", {}).values()
    for each in held:
        if isinstance(each, FunctionType) and "<" not in each.__qualname__:
            try:
                pickling.by_name(each, main)
            except PicklingError:
                return True
    return False
