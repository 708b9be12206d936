"""What an application adds to its submits and its workers."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from asyncpool import AttemptReport
from asyncpool._base.hooks import Registry, Wrapper
from asyncpool._base.log import guarded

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
