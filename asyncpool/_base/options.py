"""The keyword options of `submit` and its kin."""

from collections.abc import Callable, Hashable
from contextvars import Context
from typing import Any, TypedDict

from asyncpool._base.settings import Retry


class _CommonOptions(TypedDict, total=False):
    timeout: float | None
    expires: float | None
    deadline: float | None
    delay: float
    retry: Retry | None
    context: Context | None
    lane: str | None
    preemptible: bool


class JobOptions(_CommonOptions, total=False):
    """The options of `submit`, `submit_nowait` and `run`."""

    name: str | None
    priority: float
    key: Hashable
    cost: float
    unique: Hashable


class MapOptions(_CommonOptions, total=False):
    """The options of `map`, `as_completed`, `for_each` and `first`. A function gets each item."""

    name: str | Callable[[Any], str] | None
    priority: float | Callable[[Any], float]
    key: Hashable | Callable[[Any], Hashable]
    cost: float | Callable[[Any], float]
    unique: Callable[[Any], Hashable] | None
