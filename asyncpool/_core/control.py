"""What can be done with an unfinished job: wait for it, reprioritise it and leave it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from functools import partial
from typing import Any

from asyncpool._base import checks
from asyncpool._base.waiting import wake
from asyncpool._core.cancelling import Canceller
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.clock import Clock
from asyncpool._core.nesting import Nesting, Parking, waits_for_itself
from asyncpool._core.record import CURRENT, JobRecord
from asyncpool._core.sharing import SharedJobs
from asyncpool._core.watchers import Watchers
from asyncpool._scheduling.phases import SUCCEEDED
from asyncpool._scheduling.scheduler import Scheduler


class _DoneCallback:
    __slots__ = ("fn", "parking", "_schedule")

    def __init__(self, fn: object, schedule: Callable[[], object]) -> None:
        self.fn = fn
        self.parking: Parking | None = None
        self._schedule = schedule

    def __call__(self, _: JobRecord) -> None:
        self._schedule()


class JobControl:
    """Each pool has one, which `control_of` finds from any of its jobs."""

    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        watchers: Watchers,
        shared: SharedJobs,
        nesting: Nesting,
        checkpoints: Checkpoints,
        canceller: Canceller,
    ) -> None:
        self._clock = clock
        self._scheduler = scheduler
        self._watchers = watchers
        self._shared = shared
        self._nesting = nesting
        self._checkpoints = checkpoints
        self._canceller = canceller

    def reprioritise(self, job: JobRecord, priority: object) -> None:
        self._clock.bind()
        self._scheduler.reprioritise(job, checks.number("priority", priority), self._clock.now())

    def leave(self, job: JobRecord) -> bool:
        self._clock.bind()
        return self._canceller.leave(job)

    def wait(self, job: JobRecord) -> Generator[Any, None, None]:
        finished: asyncio.Future[None] = self._clock.bind().create_future()
        if CURRENT.get() is job:
            yield from self._nesting.refuse_inside_job("itself").__await__()
        if job.phase >= SUCCEEDED:
            return
        watcher = partial(wake, finished)
        self._watchers.add(job, watcher)
        parking = self._nesting.park(job)
        try:
            yield from finished
        finally:
            self._watchers.discard(job, watcher)
            if parking is not None:
                parking.end()

    def hold(self, job: JobRecord) -> None:
        """Become a caller whose share only `release` gives up, and never `job.cancel()`."""
        self._shared.hold(job, 1)

    def release(self, job: JobRecord) -> bool:
        """Returns whether the job is over or ending. If not, other callers still want it."""
        self._shared.hold(job, -1)
        return job.phase >= SUCCEEDED or self._canceller.leave(job)

    def add_done_callback(
        self, job: JobRecord, fn: Callable[[Any], object], handle: object, context: Context
    ) -> None:
        loop = self._clock.bind()
        checks.plain_function("a done callback", fn)
        callback = _DoneCallback(fn, partial(loop.call_soon, fn, handle, context=context))
        if job.phase >= SUCCEEDED:
            callback(job)
            return
        # This is all that we see of a job that waits with asyncio.wait or as_completed.
        is_a_wait = getattr(fn, "__module__", None) == "asyncio.tasks"
        if is_a_wait and self._nesting.may_be_in_task_of(job):
            raise waits_for_itself("itself")
        self._watchers.add(job, callback)
        if is_a_wait:
            callback.parking = self._nesting.park(job)

    def remove_done_callback(self, job: JobRecord, fn: object) -> int:
        found = [w for w in self._watchers.of(job) if isinstance(w, _DoneCallback) and w.fn == fn]
        for callback in found:
            self._watchers.discard(job, callback)
            if callback.parking is not None:
                callback.parking.end()
        return len(found)

    def as_future(
        self, job: JobRecord, copy_outcome: Callable[[asyncio.Future[Any]], None]
    ) -> asyncio.Future[Any]:
        future = self._clock.bind().create_future()
        if job.phase >= SUCCEEDED:
            copy_outcome(future)
            return future
        self._watchers.add(job, lambda _: copy_outcome(future))
        parking = self._nesting.park(job)

        def on_future_done(_: object) -> None:
            if parking is not None:
                parking.end()
            if future.cancelled() and job.phase < SUCCEEDED:
                self._canceller.leave(job)

        future.add_done_callback(on_future_done)
        return future

    def is_in_task_of(self, job: JobRecord) -> bool:
        return self._nesting.is_in_task_of(job)

    async def checkpoint(self, job: JobRecord) -> None:
        if self._nesting.is_in_task_of(job):
            await self._checkpoints.give_way(job)


def control_of(job: JobRecord) -> JobControl:
    control = job.spec.owner
    assert isinstance(control, JobControl)
    return control
