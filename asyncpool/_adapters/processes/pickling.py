"""Pickles users' objects: by name if the other side can import them, and else by value."""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from importlib.util import find_spec
from inspect import CO_COROUTINE, currentframe
from itertools import count
from pickle import PicklingError
from types import FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from asyncpool._base.cpython import importing_main


class Reduction:
    """Unpickles as the result of a call."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self._reduction = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


MAIN_NAMES: Final = ("__main__", "__mp_main__")


class ChildsMain(NamedTuple):
    """What a child has of the main module, which it imports anew.

    That is nothing from under the guard, and nothing of a notebook.
    """

    names: frozenset[str]
    shadowed: frozenset[object]  # the keys of `shadowed`


class LeftOut(NamedTuple):
    """A `__main__.py`, which `multiprocessing` does not import because many have no guard."""

    module: str
    path: str


def left_out() -> LeftOut | None:
    """The main module, if it is one of those and does have a guard."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is None or spec.name.rpartition(".")[2] != "__main__":
        return None
    if spec.loader is None:  # a script, under cProfile
        return LeftOut(spec.name, spec.origin)
    code = spec.loader.get_code(spec.name) if hasattr(spec.loader, "get_code") else None
    has_guard = code is not None and "__main__" in code.co_consts
    return LeftOut(spec.name, os.path.dirname(spec.origin)) if has_guard else None


def import_again(main: LeftOut) -> None:
    with importing_main():  # so that it cannot start processes without end
        if main.module == "__main__":  # a folder or a zip file
            content = runpy.run_path(main.path, run_name="__mp_main__")
        else:
            content = runpy.run_module(main.module, run_name="__mp_main__", alter_sys=True)
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    vars(module).update(content)


def find(qualname: str, module: str = "__main__") -> Any:
    return reduce(getattr, qualname.split("."), sys.modules[module])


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
    """Pickle by name alone. `main` is None for what goes to the parent, whose main is whole."""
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
    return dumps_by_value(value, partial(_known_there, main), is_lifespan)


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
    if main is None and (original := original_of(obj)):
        return original
    if not isinstance(obj, _NAMED) or obj.__module__ not in MAIN_NAMES:
        return None
    try:
        is_named = find(obj.__qualname__, obj.__module__) is obj
    except AttributeError:
        return None
    if is_named and (main is None or obj.__qualname__.partition(".")[0] in main.names):
        return find, (obj.__qualname__,)
    return None


_numbers: Final = count()

Token: TypeAlias = tuple[int, int]  # a class's process, and its number there

_classes: WeakValueDictionary[Token, type] = WeakValueDictionary()  # sent or received
_sent: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_received: WeakKeyDictionary[type, Token] = WeakKeyDictionary()
_lifespans_globals: dict[str, Any] = {}
_as_sent: dict[str, Any] = {}


def dumps_by_value(value: object, by_name: Callable[[object], Any], is_lifespan: bool) -> bytes:
    """Pickle with cloudpickle, for lambdas and a notebook's functions.

    `by_name` gives a reduction, or None to leave an object to cloudpickle. A function takes along
    copies of the globals that it names. In a child, what a lifespan that came this way has put in
    those globals stands in for the copies.
    """
    import cloudpickle

    def reduce(obj: Any) -> Any:
        if reduction := by_name(obj):
            return reduction
        if isinstance(obj, FunctionType) and obj.__globals__.get("__name__") in MAIN_NAMES:
            pickler.globals_ref[id(obj.__globals__)] = copies
        reduction = usual(obj)
        if isinstance(obj, type) and reduction is not NotImplemented:
            classes[os.getpid(), _sent.setdefault(obj, next(_numbers))] = obj
        return reduction

    file = io.BytesIO()
    copies: dict[str, Any] = {}
    classes: dict[Token, type] = {}  # it is complete by the time that it is pickled
    pickler = cloudpickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    usual, pickler.reducer_override = pickler.reducer_override, reduce
    try:
        pickler.dump(Reduction(_arrive, value, copies, classes, is_lifespan))
    finally:
        del pickler.reducer_override  # a cycle, which would hold on to the value
    _classes.update(classes)
    return file.getvalue()


def original_of(obj: object) -> Any:
    """Send a class home as a token. By value, its copies of globals would replace the real ones."""
    if isinstance(obj, type) and _received and obj in _received:
        return _class_for, (_received[obj],)
    return None


def _class_for(token: Token) -> type:
    return _classes[token]


def _arrive(
    value: object, copies: dict[str, Any], classes: dict[Token, type], is_lifespan: bool
) -> object:
    global _lifespans_globals, _as_sent
    _classes.update(classes)
    if (parent := multiprocessing.parent_process()) is not None:
        _received.update({kind: token for token, kind in classes.items() if token[0] == parent.pid})
    if is_lifespan:
        _lifespans_globals, _as_sent = copies, dict(copies)
        return value
    for name, held in _lifespans_globals.items():
        # A constant or a function that it only read may have changed in the parent since.
        if held is not _as_sent.get(name) or _may_hold_state(held):
            copies[name] = held
    return value


def _may_hold_state(value: object) -> bool:
    """Whether it may be mutable. What is not hashes by its value."""
    is_code = isinstance(value, FunctionType | ModuleType | type | None)
    return not is_code and type(value).__hash__ in (None, object.__hash__)


class Key(NamedTuple):
    """Finds a function that pickle cannot, because decorators have taken its name.

    Importing a module wraps the same functions in a child as it did in the parent. So each side
    notes them as it goes, under the same keys.
    """

    module: str  # that was being imported
    name: str
    line: int | None  # only where the name is not enough, since an edit moves lines


class _Import(NamedTuple):
    spec: object  # a reload has another
    counts: Counter[Key]
    wrappers: WeakValueDictionary[Key, Any]


_imports: dict[str, _Import] = {}


def note_wrapper(wrapper: Callable[..., object], name: str) -> tuple[Key, ...]:
    """Note a wrapper, and return its keys, the best first. It has none outside an import."""
    frame = currentframe()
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
    """The key under which a child finds `fn`. An object whose state may have changed has none."""
    if isinstance(fn, FunctionType) or _is_a_decorator(fn, main):
        for key in keys:
            if _is_unique(key) and (key.module != "__main__" or key in main.shadowed):
                return key
    return None


def keys_in_main() -> frozenset[object]:
    return frozenset(
        filter(_is_unique, _imports["__main__"].counts if "__main__" in _imports else ())
    )


def find_shadowed(key: Key) -> Any:
    import_module(key.module)
    if not _is_unique(key) or (wrapper := _imports[key.module].wrappers.get(key)) is None:
        raise ImportError(f"importing {key.module} here did not wrap {key.name} with in_process")
    return wrapper.__wrapped__


def _is_unique(key: Key) -> bool:
    """Whether one function has this key. Those from a loop share one, and may come in any order."""
    return key.module in _imports and _imports[key.module].counts[key] == 1


def _is_a_decorator(fn: object, main: ChildsMain) -> bool:
    """Whether it is an object that holds a `def` whose name it has taken."""
    held = () if isinstance(fn, MethodType) else getattr(fn, "__dict__", {}).values()
    for each in held:
        if isinstance(each, FunctionType) and "<" not in each.__qualname__:
            try:
                by_name(each, main)
            except PicklingError:
                return True
    return False
