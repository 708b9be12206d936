"""The seam that integrations build on: observers, and wrappers that run inside an attempt."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from asyncpool._base.errors import JobCancelled, JobPreempted, JobTimeout
from asyncpool._base.stats import PoolStats

Outcome: TypeAlias = Literal["succeeded", "failed", "timed_out", "cancelled", "preempted"]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a job. `number` counts from 1; `wait` is the seconds it was ready but queued."""

    pool: str
    name: str
    lane: str
    priority: float
    number: int
    wait: float


@dataclass(frozen=True, slots=True)
class AttemptReport:
    """How an attempt ended."""

    attempt: Attempt
    duration: float
    error: BaseException | None

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.error)


Observer: TypeAlias = Callable[[AttemptReport], object]
Wrapper: TypeAlias = Callable[[Attempt], AbstractContextManager[object]]


class ObservablePool(Protocol):
    """The part of `Pool` that monitoring uses.

    The package offers `asyncpool.monitor` and its kin as attributes, so they cannot import it.
    """

    @property
    def name(self) -> str: ...

    @property
    def lanes(self) -> Mapping[str, object]: ...

    def stats(self) -> PoolStats: ...

    def add_observer(self, observer: Observer) -> Callable[[], None]: ...

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]: ...


def outcome_of(error: BaseException | None) -> Outcome:
    """Name the end of an attempt, from the error that a wrapper or an observer is given."""
    if error is None:
        return "succeeded"
    if isinstance(error, JobPreempted):
        return "preempted"
    if isinstance(error, JobCancelled):
        return "cancelled"
    return "timed_out" if isinstance(error, JobTimeout) else "failed"
