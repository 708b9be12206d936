"""Carries an error to the parent with its type, arguments, attributes and traceback text.

Pickle would call `__init__` with `args`, which most errors with an `__init__` of their own refuse.
"""

import pickle
import traceback
from collections.abc import Iterator, Mapping
from types import MemberDescriptorType
from typing import Any, Final, TypeAlias

from asyncpool._adapters.processes.pickling import Reduction, dumps, or_text, survives

Packed: TypeAlias = tuple[bytes, str]

DEEPEST: Final = 10  # errors and containers within each other
_NOT_CARRIED: Final = {BaseException, BaseExceptionGroup, AttributeError}  # its `obj` may be huge


def pack(error: BaseException, name: str) -> Packed:
    """Pickle an error with its traceback text. It never raises, or the call would get no answer."""
    try:
        return _pack(error, name)
    except Exception:
        stand_in = RuntimeError(f"{name}() raised {type(error).__qualname__}, which cannot be sent")
        return dumps(stand_in), "".join(traceback.format_tb(error.__traceback__))


def _pack(error: BaseException, name: str) -> Packed:
    text = "".join(traceback.format_exception(error)).rstrip()
    # A future cannot carry StopIteration, and an exit would stop the parent's loop.
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        error = RuntimeError(f"{name}() raised {error!r}")
    return dumps(_Copier().copy(error)), text


def unpack(packed: Packed, name: str) -> Exception:
    data, text = packed
    try:
        error: Exception = pickle.loads(data)
    except Exception as trouble:
        error = RuntimeError(f"{name}() raised an error that cannot be unpickled here: {trouble}")
    # Not `add_note`, which a frozen dataclass refuses.
    vars(error).setdefault("__notes__", []).append(f"In the worker process:\n{text}")
    return error


class _Copier:
    """Takes an error apart, as far as that is needed to pickle it."""

    def __init__(self) -> None:
        self._copies: dict[int, object] = {}
        self._depth = 0

    def copy(self, value: Any) -> object:
        """An object that unpickles as `value`, with text for the parts that cannot be pickled."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if self._depth == DEEPEST or not _must_be_taken_apart(value):
            return _whole_or_remnant(value)
        self._copies[id(value)] = object.__repr__(value)  # where it refers to itself
        self._depth += 1
        self._copies[id(value)] = self._from_parts(value)
        self._depth -= 1
        return self._copies[id(value)]

    def _from_parts(self, value: Any) -> object:
        if isinstance(value, BaseException):
            bare = next(filter(survives, self._ways_to_make(value)))
            return Reduction(_with_attributes, bare, self._from_parts(vars(value)))
        if type(value) is dict:
            return {or_text(key): self.copy(each) for key, each in value.items()}
        return getattr(value, "_make", type(value))(map(self.copy, value))

    def _ways_to_make(self, error: BaseException) -> Iterator[object]:
        """Ways to rebuild it, the best first. A class that cannot be sent gives way to a base."""
        kind = type(error)
        reducers = kind.__reduce__, kind.__reduce_ex__
        if not all(_is_built_in(getattr(each, "__objclass__", kind)) for each in reducers):
            yield error
        essence: tuple[object, ...] = ()
        if isinstance(error, BaseExceptionGroup):
            essence = error.message, self._from_parts(error.exceptions)
        args = self._from_parts(error.args)
        for base in kind.__mro__:
            if issubclass(base, BaseException):
                slots = self._from_parts(dict(_slots(error, base)))
                yield Reduction(_without_init, base, essence, args, slots)


class _Remnant(str):
    """An object's repr, with those of its attributes that could come. `__str__` may need them."""


def _whole_or_remnant(value: Any) -> object:
    if (text := or_text(value)) is value:
        return value
    if isinstance(value, Mapping) and hasattr(value, "copy") and survives(copy := value.copy()):
        return copy  # of a read-only view, such as a response's headers
    remnant = _Remnant(text)
    attributes = getattr(value, "__dict__", {}).items()
    vars(remnant).update((n, each) for n, each in attributes if n[0] != "_" and survives(each))
    return remnant


def _must_be_taken_apart(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    if type(value) not in (list, tuple, dict) and not is_named_tuple:
        return isinstance(value, BaseException)
    parts = value.values() if type(value) is dict else value
    return any(isinstance(each, BaseException) for each in parts) or not survives(value)


def _slots(error: BaseException, kind: type) -> Iterator[tuple[str, object]]:
    for base in set(kind.__mro__) - _NOT_CARRIED:
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType) and hasattr(error, name):
                value = getattr(error, name)
                if value is not None or not _is_built_in(base):  # to OSError, None is not unset
                    yield name, value


def _is_built_in(kind: type) -> bool:
    return kind.__module__ == "builtins"


def _without_init(
    kind: type[Exception], essence: tuple[Any, ...], args: tuple[Any, ...], slots: dict[str, Any]
) -> Exception:
    base: Any = kind
    while not _is_built_in(base) or base is ExceptionGroup:
        base = base.__base__  # the one that decides its layout
    error: Exception = base.__new__(kind, *essence)
    for name, value in {"args": args, **slots}.items():
        object.__setattr__(error, name, value)
    return error


def _with_attributes(error: Exception, attributes: dict[str, Any]) -> Exception:
    for name, value in attributes.items():
        vars(error).setdefault(name, value)
    return error
