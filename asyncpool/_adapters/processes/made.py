"""A stand-in for what the other side must make itself."""

from collections.abc import Callable
from typing import Any


class Made:
    """Unpickles as the result of a call."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self._reduction = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction
