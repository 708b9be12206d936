"""What threads, processes and resources can ask of a job's pool. Adapters use nothing else."""

from __future__ import annotations

import asyncio
from asyncio import Task, get_running_loop
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from asyncpool._base.durable import durable_call_of
from asyncpool._base.functions import is_a_call_of
from asyncpool._base.rates import RateLimiter
from asyncpool._base.tasks import detach
from asyncpool._core.callers import BATCH_CALLERS, enclosing_jobs
from asyncpool._core.cleanup import OrphanThread
from asyncpool._core.nesting import Parking
from asyncpool._core.record import CURRENT, JobRecord, core_of
from asyncpool._scheduling.entry import RUNNING, SUCCEEDED, SUSPENDED
from asyncpool._scheduling.heap import Handle, Heap

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class Usage:
    """Counts an attempt's calls that wait for something to run on, and those that have it.

    The timeout clock stops while some wait and none runs. Were one that waits enough, a call that
    hangs could keep the rest waiting for ever.
    """

    def __init__(self, on_change: Callable[[Usage], None]) -> None:
        self._on_change = on_change
        self._waiting = self._running = 0

    @property
    def only_waits(self) -> bool:
        return self._waiting > 0 and self._running == 0

    @property
    def is_over(self) -> bool:
        return self._waiting == self._running == 0

    def count(self, waiting: int, running: int) -> None:
        self._waiting += waiting
        self._running += running
        self._on_change(self)


class JobRates(NamedTuple):
    """The rates that a job passed at its start, to pass again when its work really begins."""

    limiters: list[RateLimiter]
    cost: float


class Borrowers:
    """Keeps track of running jobs that wait for something outside the pool, such as a process."""

    def __init__(self, core: PoolCore) -> None:
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._usage: dict[JobRecord, Usage] = {}
        self._rated: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # a handle's attempt
        self._queued: dict[JobRecord, dict[object, Callable[[], None]]] = {}

    def runs_here(self, job: JobRecord) -> bool:
        """Whether the job runs on this loop. Its thread may have another, and must keep out."""
        return SUSPENDED <= job.phase < SUCCEEDED and self._clock.loop is get_running_loop()

    def usage_of(self, job: JobRecord) -> Usage:
        """The job's `Usage`. Count on it at once: it is forgotten when its last call is over."""
        if job not in self._usage:
            self._usage[job] = Usage(partial(self._set_clock, job))
        return self._usage[job]

    def rates_for(self, job: JobRecord) -> JobRates | None:
        """The rates for an attempt's first call. Later ones have none: a rate counts attempts."""
        limiters = self._call_limiters(job)
        if not limiters or self._rated.get(job.handle) == job.attempts:
            return None
        self._rated[job.handle] = job.attempts
        return JobRates(limiters, job.spec.cost)

    def forget_attempt(self, job: JobRecord) -> None:
        """Note that its next attempt will have the same number."""
        self._rated.pop(job.handle, None)

    def cost_changed(self, job: JobRecord, extra: float, now: float) -> None:
        if RUNNING <= job.phase < SUCCEEDED and self._rated.get(job.handle) == job.attempts:
            for limiter in self._call_limiters(job):
                limiter.correct(extra, 0, now)

    def count_holding(self, job: JobRecord, change: int) -> None:
        self._scheduler.count_holding(job, change)

    def aging_of(self, job: JobRecord) -> float | None:
        return self._scheduler.lanes[job.spec.lane].aging

    def follow_priority(self, job: JobRecord, waiter: object, rerank: Callable[[], None]) -> None:
        self._queued.setdefault(job, {})[waiter] = rerank

    def stop_following(self, job: JobRecord, waiter: object) -> None:
        del self._queued[job][waiter]
        if not self._queued[job]:
            del self._queued[job]

    def priority_changed(self, job: JobRecord) -> None:
        for rerank in list(self._queued.get(job, {}).values()):
            rerank()

    def _call_limiters(self, job: JobRecord) -> list[RateLimiter]:
        capacity, lane = self._scheduler.capacity, self._scheduler.lanes[job.spec.lane]
        if not (capacity.restricts or lane.restricts or job.key is not None):
            return []
        throttles = capacity, lane, *(() if job.key is None else (lane.keys.named(job.key),))
        return [limiter for each in throttles if (limiter := each.call_limiter()) is not None]

    def _set_clock(self, job: JobRecord, usage: Usage) -> None:
        self._scheduler.hold_timeout(job, usage, usage.only_waits, self._clock.now())
        if usage.is_over and self._usage.get(job) is usage:
            del self._usage[job]


class IdleThreads:
    """The threads that are kept for a pool's next jobs, while its dispatcher runs.

    Each is known by a task, whose cancellation lets go of it.
    """

    def __init__(self, core: PoolCore) -> None:
        self.idle: dict[Task[None], Any] = {}
        self._core = core

    def keep(self, task: Task[None], thread: object) -> bool:
        """Keep it if the pool is at work, and return whether that is so."""
        dispatcher = self._core.dispatcher_task
        if dispatcher.task is None or dispatcher.is_loop_ending():
            return False
        self.idle[task] = thread
        return True

    def take(self) -> Any:
        """The one that was used last, or None."""
        while self.idle:
            task, thread = self.idle.popitem()
            if not (task.done() or task.cancelling()):
                return thread
        return None

    def release_all(self) -> None:
        """Let go of them all. `close` waits for their tasks."""
        for task in self.idle:
            task.cancel()

    def forget_all(self) -> None:
        """Drop those of a closed loop. Their tasks can no longer end, and must not be finalised."""
        for task in self.idle:
            if not task.done():
                detach(task)
        self.idle.clear()

    def forget(self, task: Task[None]) -> None:
        """Note that a thread's task has ended."""
        if self.idle.pop(task, None) is not None:
            self._core.status.changed.notify()


W = TypeVar("W")


class BorrowerQueue(Generic[W]):
    """Orders the waiters for something as their pools would start their jobs.

    It follows aging and changes of priority. A waiter that has no job has priority 0.
    """

    def __init__(self) -> None:
        self._heaps: dict[float | None, Heap] = {}  # for each pace of aging
        self.waiters: dict[W, tuple[JobRecord | None, float | None, Handle]] = {}

    def join(self, waiter: W, job: JobRecord | None, sequence: int) -> None:
        aging, order = None, 0.0
        if job is not None:
            borrowers = core_of(job).borrowers
            borrowers.follow_priority(job, waiter, partial(self._rerank, waiter))
            aging = borrowers.aging_of(job)
            order = job.order(aging)
        if aging not in self._heaps:
            self._heaps[aging] = Heap()
        self.waiters[waiter] = job, aging, self._heaps[aging].add(order, sequence, waiter)

    def leave(self, waiter: W) -> None:
        job, aging, place = self.waiters.pop(waiter)
        self._heaps[aging].discard(place)
        if job is not None:
            core_of(job).borrowers.stop_following(job, waiter)

    def first(self, now: float) -> tuple[float, int, W]:
        """The first waiter, after its place in an order that holds across queues."""
        heads = []
        for aging, heap in self._heaps.items():
            if heap.live:
                order, sequence, waiter = heap.handles[0]
                heads.append((order if aging is None else order - now / aging, sequence, waiter))
        return min(heads)

    def _rerank(self, waiter: W) -> None:
        job, _, (_, sequence, _) = self.waiters[waiter]
        self.leave(waiter)
        self.join(waiter, job, sequence)


Borrower: TypeAlias = JobRecord | None  # adapters only pass it back


def is_the_whole_job(fn: object) -> bool:
    """Whether this is the task of a job that consists of one call of `fn`."""
    job = CURRENT.get()
    if job is None or not core_of(job).nesting.is_in_task_of(job):
        return False
    called = job.fn if (durable := durable_call_of(job.fn)) is None else durable.function
    return is_a_call_of(fn, called)


def leave_thread_behind(outcome: asyncio.Future[Any], fn: object, stack: Callable[[], str]) -> bool:
    """Hand the pool the thread of a cancelled call of `fn`. If it declines, the caller must wait.

    It takes one only when it has interrupted the job itself.
    """
    job = next((each for each in enclosing_jobs() if RUNNING < each.phase < SUCCEEDED), None)
    if job is None:
        return False
    is_whole_job = is_the_whole_job(fn)
    if (durable := durable_call_of(job.fn)) is not None:
        durable.threads += ((outcome, is_whole_job),)
    core_of(job).orphans.add(job, OrphanThread(outcome, is_whole_job, stack))
    return True


def borrower() -> Borrower:
    """The job that asks for a process or a resource."""
    job = CURRENT.get()
    return job if job is not None and core_of(job).borrowers.runs_here(job) else None


def has_timeout(job: Borrower) -> bool:
    return job is not None and job.spec.timeout is not None


def usage_of(job: Borrower) -> Usage | None:
    """What stops its timeout clock, if it has one. Ask in the job's context."""
    if job is None or job.spec.timeout is None:
        return None
    return core_of(job).borrowers.usage_of(job)


def rates_of(job: Borrower) -> JobRates | None:
    return None if job is None else core_of(job).borrowers.rates_for(job)


def idle_threads_of(job: Borrower) -> IdleThreads | None:
    return None if job is None else core_of(job).idle_threads


def count_holding(job: Borrower, change: int) -> None:
    if job is not None:
        core_of(job).borrowers.count_holding(job, change)


def park(job: Borrower) -> Parking | None:
    """Note a wait for what another job may hold while that awaits a job which has no worker."""
    return None if job is None else core_of(job).nesting.park(None, job)


def cleanup_of(job: Borrower, otherwise: float | None) -> float | None:
    """The seconds that its pool allows cancelled work."""
    return otherwise if job is None else core_of(job).cleanup_seconds


def clear_current_job() -> None:
    """Make this context no part of the job that it was copied from."""
    CURRENT.set(None)
    BATCH_CALLERS.set(None)
