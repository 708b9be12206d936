"""What an application adds to its submits and its workers."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, Generic, NamedTuple, TypeVar

from asyncpool import AttemptReport
from asyncpool._base.hooks import Wrapper
from asyncpool._base.log import guarded

T = TypeVar("T")

MOST_SAVED: Final = 64 * 1024


@dataclass(frozen=True, slots=True)
class Submission:
    """One call of `submit`. `options` are those that were given, and `name` is the task's."""

    id: str
    task: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    lane: str
    options: Mapping[str, Any]
    name: str = field(default="", compare=False)


SubmitWrapper = Callable[[Submission], AbstractContextManager[object]]


class Propagator(NamedTuple):
    save: Callable[[], Mapping[str, str]]
    restore: Callable[[Mapping[str, str]], AbstractContextManager[object]]


class Registry(Generic[T]):
    """Any thread may change it, or go through it, at any time."""

    def __init__(self) -> None:
        self._by_token: dict[object, T] = {}  # as one hook may be added twice

    def __bool__(self) -> bool:
        return bool(self._by_token)

    def __iter__(self) -> Iterator[T]:
        return iter(tuple(self._by_token.values()))

    def add(self, hook: T) -> Callable[[], None]:
        self._by_token[token := object()] = hook
        return partial(self._remove, token)

    def _remove(self, token: object) -> None:
        self._by_token.pop(token, None)


class Hooks:
    def __init__(self) -> None:
        self.observers: Registry[Callable[[AttemptReport], object]] = Registry()
        self.wrappers: Registry[Wrapper] = Registry()
        self.propagators: Registry[Propagator] = Registry()
        self.submit_wrappers: Registry[SubmitWrapper] = Registry()
        self.failure_handlers: Registry[Callable[[Any], Awaitable[object]]] = Registry()
        self.recordings: Registry[list[Submission]] = Registry()

    def headers(self) -> dict[str, str]:
        """For a job that the caller is submitting."""
        headers: dict[str, str] = {}
        for propagator in self.propagators:
            headers |= guarded("propagator", _saved_by, propagator) or {}
        return headers


def _saved_by(propagator: Propagator) -> dict[str, str]:
    saved = dict(propagator.save())
    for text in (*saved, *saved.values()):
        if not isinstance(text, str):  # no worker could read the job
            raise TypeError(f"a propagator saves only text, not {type(text).__name__}")
    if (size := len("".join((*saved, *saved.values())).encode())) > MOST_SAVED:
        raise ValueError(f"a propagator saved {size:,} bytes, and the limit is {MOST_SAVED:,}")
    return saved
