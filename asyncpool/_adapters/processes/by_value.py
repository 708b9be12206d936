"""Sends what cannot be imported, such as lambdas and a notebook's functions, with cloudpickle.

Such a function takes along copies of the globals that it names. In a child, what a lifespan that
came this way has put in those globals stands in for the copies.
"""

import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, Final

from asyncpool._adapters.processes.made import Made

_PLAIN: Final = (str, bytes, int, float, tuple, type(None), FunctionType, ModuleType, type)

_lifespans_globals: dict[str, Any] = {}
_as_sent: dict[str, Any] = {}


def dumps(value: object, by_name: Callable[[object], Any], is_lifespan: bool) -> bytes:
    """`by_name` gives a reduction, or None to leave an object to cloudpickle."""
    import cloudpickle

    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    usual = pickler.reducer_override
    pickler.reducer_override = lambda obj: by_name(obj) or usual(obj)
    copies = pickler.globals_ref.setdefault(id(vars(sys.modules["__main__"])), {})
    try:
        pickler.dump(Made(_arrive, value, copies, is_lifespan))
    finally:
        del pickler.reducer_override  # a cycle, which would hold on to the value
    return file.getvalue()


def _arrive(value: object, copies: dict[str, Any], is_lifespan: bool) -> object:
    global _lifespans_globals, _as_sent
    if is_lifespan:
        _lifespans_globals, _as_sent = copies, dict(copies)
        return value
    for name, held in _lifespans_globals.items():
        # A constant or a function that it only read may have changed in the parent since.
        if held is not _as_sent.get(name) or not isinstance(held, _PLAIN):
            copies[name] = held
    return value
