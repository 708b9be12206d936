"""Sends what cannot be imported, such as lambdas and a notebook's functions, with cloudpickle.

Such a function takes along copies of the globals that it names. In a child, what a lifespan that
came this way has put in those globals stands in for the copies.
"""

import io
import multiprocessing
import os
import pickle
from collections.abc import Callable
from itertools import count
from types import FunctionType, ModuleType
from typing import Any, Final, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from asyncpool._adapters.processes.made import Made
from asyncpool._adapters.processes.main_module import MAIN_NAMES

_numbers: Final = count()

Token: TypeAlias = tuple[int, int]  # a class's process, and its number there

_classes: WeakValueDictionary[Token, type] = WeakValueDictionary()  # sent or received
_sent: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_received: WeakKeyDictionary[type, Token] = WeakKeyDictionary()
_lifespans_globals: dict[str, Any] = {}
_as_sent: dict[str, Any] = {}


def dumps(value: object, by_name: Callable[[object], Any], is_lifespan: bool) -> bytes:
    """`by_name` gives a reduction, or None to leave an object to cloudpickle."""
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
        pickler.dump(Made(_arrive, value, copies, classes, is_lifespan))
    finally:
        del pickler.reducer_override  # a cycle, which would hold on to the value
    _classes.update(classes)
    return file.getvalue()


def original_of(obj: object) -> Any:
    """A class goes home as a token. By value, its copies of globals would replace the real ones."""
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
    """What is immutable hashes by its value."""
    is_code = isinstance(value, FunctionType | ModuleType | type | None)
    return not is_code and type(value).__hash__ in (None, object.__hash__)
