"""Finds a function that pickle cannot, because decorators have taken its name.

Importing a module wraps the same functions in a child as it did in the parent. So each side notes
them as it goes, under the same keys.
"""

import sys
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from inspect import CO_COROUTINE
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from asyncpool._adapters.processes import main_module
from asyncpool._adapters.processes.main_module import MAIN_NAMES


class Key(NamedTuple):
    module: str  # that was being imported
    name: str
    line: int  # only where the name does not tell functions apart, since an edit moves lines
    namesakes: int  # before it


class _Import(NamedTuple):
    spec: object  # a reload has another
    counts: Counter[tuple[str, int]]


_imports: dict[str, _Import] = {}
_wrappers: WeakValueDictionary[Key, Any] = WeakValueDictionary()


def note(wrapper: Callable[..., object], name: str) -> Key | None:
    """Returns None unless a module's top level is running."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = None if frame.f_code.co_flags & CO_COROUTINE else frame.f_back
    if frame is None:
        return None
    module, spec = frame.f_globals.get("__name__", ""), frame.f_globals.get("__spec__")
    if getattr(sys.modules.get(module), "__dict__", None) is not frame.f_globals:
        return None
    module = "__main__" if module in MAIN_NAMES else module
    if module not in _imports or _imports[module].spec is not spec:
        _imports[module] = _Import(spec, Counter())
    counts, line = _imports[module].counts, frame.f_lineno if "<" in name else 0
    key = Key(module, name, line, counts[name, line])
    counts[name, line] += 1
    _wrappers[key] = wrapper
    return key


def keys_in_main() -> frozenset[object]:
    return frozenset(key for key in _wrappers if key.module == "__main__")


def find(key: Key) -> Any:
    if key.module == "__main__":
        main_module.load()
    else:
        import_module(key.module)
    if (wrapper := _wrappers.get(key)) is None:
        raise ImportError(f"importing {key.module} here did not wrap {key.name} with in_process")
    return wrapper.__wrapped__
