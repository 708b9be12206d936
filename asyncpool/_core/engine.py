"""The state that a pool's parts share, and the paths by which every job ends."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asyncpool._base.errors import JobExpired
from asyncpool._base.log import guarded
from asyncpool._base.native import Number
from asyncpool._base.settings import Lane, Rate
from asyncpool._base.waiting import Signal, wake
from asyncpool._core.admission import Intake
from asyncpool._core.attempts import Attempts
from asyncpool._core.dispatcher import Dispatcher
from asyncpool._core.failure import Failure, Failures
from asyncpool._core.job import Job, current_job, name_of, waits_for_itself
from asyncpool._core.maker import Planning
from asyncpool._core.meter import Meter
from asyncpool._core.nesting import Parking
from asyncpool._core.shutdown import POOL_CLOSED, Shutdown
from asyncpool._scheduling.deadlines import EPSILON
from asyncpool._scheduling.entry import (
    CANCELLED,
    CANCELLING,
    EXPIRED,
    FAILED,
    NEW,
    RUNNING,
    SUSPENDED,
    TIMED_OUT,
)
from asyncpool._scheduling.scheduler import Scheduler


class Engine:
    def __init__(
        self,
        name: str,
        workers: int,
        lanes: Mapping[str, Lane],
        rates: tuple[Rate, ...],
        on_done: Callable[[Job[Any]], object] | None,
    ) -> None:
        self.name = name
        self.loop: Any = None  # until `bind`
        self.bound_at = 0.0
        self.scheduler: Scheduler[Job[Any]] = Scheduler(workers, lanes, rates)
        self.meters = {lane: Meter(name, lane, lanes[lane].target) for lane in lanes}
        self.planning = Planning(self)
        self.intake = Intake(self)
        self.attempts = Attempts(self)
        self.dispatcher = Dispatcher(self)
        self.changed = Signal()  # the pool may have fallen idle, or finished closing
        self.shutdown = Shutdown(self)
        self.closing = False
        self.draining = True  # False once waiting jobs are to be cancelled, not run
        self.preempts = False  # a preemptible job has been seen
        self.suspended: dict[Job[Any], asyncio.Future[None]] = {}
        self._on_done = on_done
        self.failures = Failures()
        self._last_time = self._clock_offset = 0.0

    # The loop and its clock

    def bind(self) -> asyncio.AbstractEventLoop:
        """Bind the pool to the running loop, or check that it is bound to it."""
        loop = asyncio._get_running_loop()
        if loop is not None and loop == self.loop:
            return loop
        if self.loop is not None:
            raise RuntimeError(
                "this pool belongs to another thread or event loop: make a pool for each loop, "
                "or call it through anyio.from_thread"
            )
        if loop is None:
            raise RuntimeError("this needs a running event loop: call it from async code")
        self.bound_at = loop.time()
        self._clock_offset = self.bound_at - time.monotonic()
        self.loop = loop
        return loop

    def now(self) -> float:
        now: float = self.loop.time()
        if now != self._last_time:  # jobs within one tick of uvloop's clock share one float
            self._last_time = now
        return self._last_time

    def time_from_any_thread(self) -> float:
        loop = asyncio._get_running_loop()
        if loop is not None and loop is self.loop:
            return loop.time()
        return max(time.monotonic() + self._clock_offset, self._last_time)

    @contextmanager
    def adjusting(self) -> Iterator[float]:
        """Around a change of limits, which is allowed before the pool has a loop too."""
        if self.loop is None:
            yield 0.0
            return
        self.bind()
        yield self.now()
        if self.scheduler.unfinished or (self.scheduler.deadlines.live and not self.closing):
            self.dispatcher.wake()

    # Jobs that use their own pool

    def caller(self) -> Job[Any] | None:
        """The running job of this pool that the current code belongs to."""
        job = current_job()
        return job if job is not None and job.plan.engine is self else None

    def park(self, awaited: Job[Any] | None, parent: Job[Any] | None = None) -> Parking | None:
        parent = parent or self.caller()
        return None if parent is None or parent is awaited else Parking(parent, awaited)

    async def is_own_task(self) -> bool:
        """Whether this is a job's own task, as opposed to one that a job started."""
        job = self.caller()
        if job is None:
            return False
        if job._task is None:
            await asyncio.sleep(0)  # started eagerly: its worker does not have the task yet
        return job._task is asyncio.current_task()

    async def refuse_inside_job(self, awaited: str) -> None:
        if await self.is_own_task():
            raise waits_for_itself(awaited)

    # Changing a job

    def reprioritise(self, job: Job[Any], priority: Number) -> None:
        self.bind()
        priority = self.planning.lanes[job.lane].priority(priority)
        self.scheduler.reprioritise(job, priority, self.now())
        if not job.done():
            self.dispatcher.wake()

    def resume(self, job: Job[Any]) -> None:
        wake(self.suspended.pop(job))

    def hold(self, job: Job[Any], change: int) -> None:
        """Count a share that `job.cancel()` must not use up, as taken (+1) or dropped (-1)."""
        if job.extras is not None and job.extras.unique is not None:
            job.extras.held += change

    def leave(self, job: Job[Any]) -> bool:
        """One caller no longer wants this job. It is cancelled if that was the last."""
        if job.extras is not None and job.extras.callers > 1:
            job.extras.callers = max(job.extras.callers - 1, job.extras.held)
            return False
        self.cancel(job, None)
        return True

    def cancel(self, job: Job[Any], reason: str | None, spare_cancelling: bool = False) -> None:
        if not NEW < job.phase < CANCELLING:
            return
        if job.phase >= SUSPENDED:
            job._outcome = reason
            if job.extras is not None:
                self.intake.forget_unique(job)  # a new caller must not be handed a doomed job
            self.interrupt(job, CANCELLING, spare_cancelling)
        elif job.is_blocked():
            self.intake.withdraw(job)
        else:
            self.settle(job, CANCELLED, reason, self.now())

    def interrupt(self, job: Job[Any], phase: int, spare_cancelling: bool = False) -> None:
        """Cancel a job's task, but only once: a second cancel would cut its clean-up short."""
        if job.phase == SUSPENDED:
            self.scheduler.occupy(job, self.now())
        first = job.phase == RUNNING
        self.scheduler.interrupt(job, phase)
        task = job._task
        if first and task is not None and not (spare_cancelling and _is_ending(task)):
            task.cancel()

    def time_is_up(self, job: Job[Any], now: float) -> None:
        if job.phase >= RUNNING:
            self.interrupt(job, TIMED_OUT)
            return
        if job.is_blocked():
            self.scheduler.admit(job)  # so that its submitter gets the expired job to look at
            self.intake.wake_admitted()
        error = JobExpired(f"job {job.name!r} did not start within {job.terms.expires:g} s")
        self.fail(job, EXPIRED, error, now)

    # Ending a job

    def requeue(self, job: Job[Any], wait: float, now: float) -> None:
        if self.draining and job.phase != CANCELLING:
            self.scheduler.requeue(job, now, wait)
            self.dispatcher.wake()
        else:
            self.settle(job, CANCELLED, POOL_CLOSED, now)

    def fail(self, job: Job[Any], phase: int, error: BaseException, now: float) -> None:
        failure = Failure(error, job=job.name, pool=self.name, lane=job.lane, attempts=job.attempts)
        self.failures.add(failure)
        self.settle(job, phase, failure, now)

    def settle(self, job: Job[Any], phase: int, outcome: object, now: float) -> None:
        """The one way a job ends: release all that it holds, and only then tell anyone."""
        scheduler, meter = self.scheduler, job.plan.meter
        scheduler.remove(job, now)
        job.phase = phase
        job.finished_at = now
        job._outcome = outcome
        job._context = None
        job._fn = getattr(job._fn, "__qualname__", None) or name_of(job._fn)
        if job.extras is not None:
            self.intake.forget_unique(job)
        meter.ended[phase] += 1
        if meter.target is not None and phase != CANCELLED:
            took = now - job.submitted_at - job.terms.delay
            meter.judge(phase <= FAILED and took <= meter.target + EPSILON, now)

        if not self.dispatcher.awake:
            self.dispatcher.wake()
        if not scheduler.unfinished:
            self.changed.notify()
        if (watchers := job._watchers) is not None:
            job._watchers = None
            if isinstance(watchers, dict):
                for watcher in watchers:
                    watcher(job)
            else:
                watchers(job)
        if self._on_done is not None:
            guarded("on_done", self._on_done, job)


def _is_ending(task: asyncio.Task[Any]) -> bool:
    return task.done() or task.cancelling() > 0
