"""What threads and processes share."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from asyncpool._base.names import name_of

T = TypeVar("T")


def check_blocking(adapter: str, fn: object) -> None:
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"{name_of(fn)} is async already: submit it without {adapter}()")
    if not callable(fn):
        raise TypeError(f"{adapter}() takes a function: write submit({adapter}(fn), arg)")


def without_stop_iteration(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("the function raised StopIteration") from error
