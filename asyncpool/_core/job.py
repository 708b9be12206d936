"""The handle that users hold."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Callable, Generator
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Generic, TypeAlias, TypeVar

from asyncpool._base import checks
from asyncpool._base.errors import JobCancelled
from asyncpool._base.native import Number, mypyc_attr
from asyncpool._base.waiting import wake
from asyncpool._scheduling.entry import CANCELLED, RUNNING, SUCCEEDED, SUSPENDED, Entry, Terms

if TYPE_CHECKING:
    from asyncpool._base.settings import Retry
    from asyncpool._core.engine import Engine
    from asyncpool._scheduling.lane import LaneState

T_co = TypeVar("T_co", covariant=True)
Watcher: TypeAlias = Callable[[Any], object]


class JobState(enum.Enum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DROPPED = "dropped"


_STATE_OF_PHASE: Final = (
    *[JobState.QUEUED] * RUNNING,
    *[JobState.RUNNING] * (SUCCEEDED - RUNNING),
    *list(JobState)[2:],
)

CURRENT: Final[ContextVar[Job[Any] | None]] = ContextVar("asyncpool.job", default=None)


def current_job() -> Job[Any] | None:
    """The job that this code runs in, tasks that it started included, or None."""
    job = CURRENT.get()
    return job if job is not None and SUSPENDED <= job.phase < SUCCEEDED else None


def waits_for_itself(awaited: str) -> RuntimeError:
    return RuntimeError(f"a job cannot await {awaited}: it would wait for its own end")


def name_of(fn: object) -> str:
    """Never the repr, which could show a partial's arguments."""
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__qualname__", None) or type(fn).__qualname__


class Plan(Terms):
    """A job's terms, with what the rest of the pool needs to know about it."""

    __slots__ = ("engine", "meter", "retry", "name")

    def __init__(self, lane: LaneState, engine: Engine) -> None:
        super().__init__(lane)
        self.engine = engine
        self.meter = engine.meters[lane.name]
        self.retry: Retry | None = None
        self.name: str | None = None


@mypyc_attr(weakrefs=True)
class Job(Entry, Generic[T_co]):
    """A submitted job. Await it for the result, any number of times and from any task.

    Cancelling a task that awaits a job leaves the job alone.
    """

    # The handle is also the scheduler's entry: one object a job, not two.
    __slots__ = (
        "plan",
        "args",
        "finished_at",
        "_fn",
        "_context",
        "_task",
        "_outcome",
        "_watchers",
        "__weakref__",
    )

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        plan: Plan,
        rank: Number,
        context: Context,
        now: float,
    ) -> None:
        Entry.__init__(self, plan, rank, now)
        self.plan = plan  # its `terms`, as the subclass
        self.args = args
        self.finished_at: float | None = None
        self._fn: Any = fn  # only its name, once the job has finished
        self._context: Context | None = context or None  # an empty one is not worth its memory
        self._task: Any = None
        # The result, a Failure, or the reason for a cancellation that no caller asked for.
        self._outcome: Any = None
        self._watchers: Watcher | dict[Watcher, None] | None = None

    def __repr__(self) -> str:
        return f"<Job {self.name!r} {self.state.value}>"

    @property
    def name(self) -> str:
        if self.extras is not None and self.extras.name is not None:
            return self.extras.name
        if self.plan.name is not None:
            return self.plan.name
        return self._fn if self.done() else name_of(self._fn)

    @name.setter
    def name(self, name: str) -> None:
        self.extend().name = str(name)

    @property
    def lane(self) -> str:
        return self.terms.lane.name

    @property
    def state(self) -> JobState:
        return _STATE_OF_PHASE[self.phase]

    @property
    def priority(self) -> Number:
        return -self.rank

    @priority.setter
    def priority(self, priority: Number) -> None:
        self.plan.engine.reprioritise(self, priority)

    def done(self) -> bool:
        return self.phase >= SUCCEEDED

    def cancelled(self) -> bool:
        return self.phase == CANCELLED

    def result(self) -> T_co:
        """The job's value. Raises its exception instead if it has one."""
        if self.phase == SUCCEEDED:
            return self._outcome  # type: ignore[no-any-return]
        if self.phase < SUCCEEDED or self.phase == CANCELLED:
            raise self.exception()  # type: ignore[misc]
        raise self._outcome.read().with_traceback(self._outcome.traceback)

    def exception(self) -> BaseException | None:
        """What awaiting the job would raise, or None if it succeeded."""
        if self.phase < SUCCEEDED:
            raise asyncio.InvalidStateError(f"job {self.name!r} has not finished: await it first")
        if self.phase == CANCELLED:
            reason = f": {self._outcome}" if self._outcome else ""
            return JobCancelled(f"job {self.name!r} was cancelled{reason}")
        return None if self.phase == SUCCEEDED else self._outcome.read()

    def cancel(self) -> bool:
        """Cancel the job. A running one is finished only once its task has ended.

        Returns False if it had finished, or if other callers still share it through `unique`:
        then this call stands for one caller leaving.
        """
        if self.done():
            return False
        self.plan.engine.bind()
        return self.plan.engine.leave(self)

    def add_done_callback(
        self, callback: Callable[[Job[T_co]], object], *, context: Context | None = None
    ) -> None:
        """Have the loop call `callback(job)` soon after the job finishes."""
        engine = self.plan.engine
        engine.bind()
        checks.plain_function("a done callback", callback)
        watcher = _Callback(callback, copy_context() if context is None else context)
        if self.done():
            watcher(self)
            return
        # This is all that we see of a job that waits with asyncio.wait or as_completed.
        is_a_wait = getattr(callback, "__module__", None) == "asyncio.tasks"
        if is_a_wait and CURRENT.get() is self and self._task in (None, asyncio.current_task()):
            raise waits_for_itself("itself")
        self._watch(watcher)
        if is_a_wait:
            watcher.unpark = engine.park(self)

    def remove_done_callback(self, callback: Callable[[Job[T_co]], object]) -> int:
        """Remove every registration of `callback`, and return how many there were."""
        found = [w for w in self._all_watchers() if isinstance(w, _Callback) and w.fn == callback]
        for watcher in found:
            self._unwatch(watcher)
            if watcher.unpark is not None:
                watcher.unpark()
        return len(found)

    def as_future(self) -> asyncio.Future[T_co]:
        """A real future for the job's outcome. Cancelling it cancels the job."""
        engine = self.plan.engine
        future: asyncio.Future[T_co] = engine.bind().create_future()
        if self.done():
            _copy_outcome(future, self)
            return future
        self._watch(partial(_copy_outcome, future))
        unpark = engine.park(self)

        def on_future_done(_: object) -> None:
            if unpark is not None:
                unpark()
            if future.cancelled():
                self.cancel()

        future.add_done_callback(on_future_done)
        return future

    def __await__(self) -> Generator[Any, None, T_co]:
        if self.phase < SUCCEEDED:
            engine = self.plan.engine
            finished = engine.bind().create_future()
            if CURRENT.get() is self:
                yield from engine.refuse_inside_job("itself").__await__()
            if self.phase < SUCCEEDED:
                watcher = partial(wake, finished)
                self._watch(watcher)
                unpark = engine.park(self)
                try:
                    yield from finished
                finally:
                    self._unwatch(watcher)
                    if unpark is not None:
                        unpark()
        return self.result()

    # Watchers are the pool's own callbacks. They run inside the settle path and must not raise.

    def _watch(self, watcher: Watcher) -> None:
        if self._watchers is None:
            self._watchers = watcher
        elif isinstance(self._watchers, dict):
            self._watchers[watcher] = None
        else:
            self._watchers = {self._watchers: None, watcher: None}

    def _unwatch(self, watcher: Watcher) -> None:
        if isinstance(self._watchers, dict):
            self._watchers.pop(watcher, None)
        elif self._watchers == watcher:
            self._watchers = None

    def _all_watchers(self) -> list[Watcher]:
        if self._watchers is None:
            return []
        return list(self._watchers) if isinstance(self._watchers, dict) else [self._watchers]


class _Callback:
    __slots__ = ("fn", "context", "unpark")

    def __init__(self, fn: Watcher, context: Context) -> None:
        self.fn = fn
        self.context = context
        self.unpark: Callable[[], None] | None = None

    def __call__(self, job: Job[Any]) -> None:
        job.plan.engine.loop.call_soon(self.fn, job, context=self.context)


def _copy_outcome(future: asyncio.Future[Any], job: Job[Any]) -> None:
    if future.done():
        return
    if (error := job.exception()) is None:
        future.set_result(job.result())
    else:
        future.set_exception(error)
