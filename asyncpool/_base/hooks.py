"""The seam that integrations build on: observers, and wrappers that run inside an attempt."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Generic, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

from asyncpool._base.errors import JobCancelled, JobPreempted, JobTimeout, Snooze
from asyncpool._base.log import guarded
from asyncpool._base.stats import PoolStats

T = TypeVar("T")

Outcome: TypeAlias = Literal[
    "succeeded", "failed", "timed_out", "cancelled", "preempted", "snoozed"
]

# Set while hooks are told of an error that the job raised itself. Its type says nothing then: a
# `JobCancelled` may be that of a child which the job awaited.
_OWN_ERROR: Final[ContextVar[BaseException | None]] = ContextVar(
    "asyncpool.own_error", default=None
)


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
class AttemptEnd:
    """An `AttemptReport` without its job, which this layer cannot name."""

    attempt: Attempt
    duration: float
    error: BaseException | None
    outcome: Outcome
    retry_in: float | None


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

    def add_observer(self, observer: Callable[[AttemptEnd], object]) -> Callable[[], None]: ...

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]: ...


@runtime_checkable
class PropagatingApp(Protocol):
    """The part of an `App` that tracing uses."""

    name: str

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]: ...

    def add_submit_wrapper(
        self, wrapper: Callable[[Any], AbstractContextManager[object]]
    ) -> Callable[[], None]: ...

    def add_propagator(
        self,
        save: Callable[[], Mapping[str, str]],
        restore: Callable[[Mapping[str, str]], AbstractContextManager[object]],
    ) -> Callable[[], None]: ...


class Registry(Generic[T]):
    """Hooks of one kind, in the order of adding. Any thread may change it or go through it."""

    def __init__(self) -> None:
        self.by_token: dict[object, T] = {}  # as one hook may be added twice

    def __bool__(self) -> bool:
        return bool(self.by_token)

    def __iter__(self) -> Iterator[T]:
        return iter(tuple(self.by_token.values()))

    def add(self, hook: T) -> Callable[[], None]:
        """Add the hook, and return a function that removes it."""
        self.by_token[token := object()] = hook
        return partial(self._remove, token)

    def _remove(self, token: object) -> None:
        self.by_token.pop(token, None)


class Wrapped:
    """Runs a block inside `wrapper(subject)` for each wrapper, and logs what they raise.

    They see the block's error, but can neither hide that nor add their own.
    """

    __slots__ = ("_role", "_entered")

    def __init__(
        self,
        role: str,
        wrappers: Iterable[Callable[[T], AbstractContextManager[object]]],
        subject: T,
    ) -> None:
        self._role = role
        self._entered = [guarded(role, _enter, wrapper, subject) for wrapper in wrappers]

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.exit(error)

    def exit(self, error: BaseException | None) -> None:
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        while self._entered:
            if (manager := self._entered.pop()) is not None:
                guarded(self._role, manager.__exit__, *details)


def _enter(wrapper: Callable[[T], AbstractContextManager[object]], subject: T) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(wrapper(subject))
    return stack


def with_own_error(error: BaseException | None, call: Callable[[], T]) -> T:
    """Make a call in which `outcome_of` knows that the job raised this error itself."""
    token = _OWN_ERROR.set(error)
    try:
        return call()
    finally:
        _OWN_ERROR.reset(token)


def outcome_of(error: BaseException | None) -> Outcome:
    """Name the end of an attempt, from the error that a wrapper or an observer is given."""
    if error is None:
        return "succeeded"
    if isinstance(error, Snooze):
        return "snoozed"
    if error is _OWN_ERROR.get():
        return "failed"
    if isinstance(error, JobPreempted):
        return "preempted"
    if isinstance(error, JobCancelled):
        return "cancelled"
    return "timed_out" if isinstance(error, JobTimeout) else "failed"
