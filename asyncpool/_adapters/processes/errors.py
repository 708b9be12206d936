"""Carries an error to the parent with its type, arguments, attributes and traceback text.

Pickle would call `__init__` with `args`, which most errors with an `__init__` of their own refuse.
"""

import pickle
import traceback
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, Final, TypeAlias

from asyncpool._adapters.processes.by_value import Made
from asyncpool._adapters.processes.pickling import dumps, or_text, survives

Packed: TypeAlias = tuple[bytes, str]


def pack(error: BaseException, name: str) -> Packed:
    text = "".join(traceback.format_exception(error)).rstrip()
    # A future cannot carry StopIteration, and an exit would stop the parent's loop.
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        error = RuntimeError(f"{name}() raised {error!r}")
    return dumps(_copy_of(error, {})), text


def unpack(packed: Packed, name: str) -> Exception:
    data, text = packed
    try:
        error: Exception = pickle.loads(data)
    except Exception as trouble:
        error = RuntimeError(f"{name}() raised an error that cannot be unpickled here: {trouble}")
    # Not `add_note`, which a frozen dataclass refuses.
    vars(error).setdefault("__notes__", []).append(f"In the worker process:\n{text}")
    return error


def _copy_of(value: Any, copies: dict[int, object]) -> object:
    """An object that unpickles as `value`, with text for the parts that cannot be pickled."""
    if id(value) in copies:
        return copies[id(value)]
    if not isinstance(value, BaseException) and not _must_be_taken_apart(value):
        return or_text(value)
    copies[id(value)] = object.__repr__(value)  # where it refers to itself
    copy: object
    if isinstance(value, BaseException):
        attributes = {name: _copy_of(each, copies) for name, each in vars(value).items()}
        copy = Made(
            _with_attributes, next(filter(survives, _ways_to_make(value, copies))), attributes
        )
    elif type(value) is dict:
        copy = {or_text(key): _copy_of(each, copies) for key, each in value.items()}
    else:
        copy = type(value)(_copy_of(each, copies) for each in value)
    copies[id(value)] = copy
    return copy


def _must_be_taken_apart(value: Any) -> bool:
    if type(value) not in (list, tuple, dict):
        return False
    parts = value.values() if type(value) is dict else value
    return any(isinstance(each, BaseException) for each in parts) or not survives(value)


def _ways_to_make(error: BaseException, copies: dict[int, object]) -> Iterator[object]:
    """The best first. A class that cannot be sent gives way to the nearest base that can."""
    kind = type(error)
    reducers = kind.__reduce__, kind.__reduce_ex__
    if not all(_is_built_in(getattr(each, "__objclass__", kind)) for each in reducers):
        yield error
    essence: tuple[object, ...] = ()
    if isinstance(error, BaseExceptionGroup):
        essence = error.message, [_copy_of(each, copies) for each in error.exceptions]
    args = tuple(_copy_of(each, copies) for each in error.args)
    for base in kind.__mro__:
        if issubclass(base, Exception):
            slots = {name: _copy_of(each, copies) for name, each in _slots(error, base)}
            yield Made(_without_init, base, essence, args, slots)
    yield RuntimeError(f"{kind.__qualname__}, which cannot be pickled")


_NOT_CARRIED: Final = {BaseException, BaseExceptionGroup, AttributeError}  # its `obj` may be huge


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
