"""What can be done with an unfinished job: wait for it, reprioritise it and leave it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from asyncpool._base import checks
from asyncpool._base.cpython import is_asyncio_wait, running_loop
from asyncpool._base.durable import durable_call_of
from asyncpool._base.waiting import wake
from asyncpool._core.callers import is_in_a_job
from asyncpool._core.nesting import Parking, Waiter, waits_for_itself
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.entry import SUCCEEDED, SUSPENDED

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class JobWait:
    """One task's wait for a job. It is also the watcher that ends that."""

    def __init__(self, core: PoolCore, job: JobRecord, finished: asyncio.Future[None]) -> None:
        self.finished = finished
        self.parking: Parking | None = None
        self._core = core
        self._job = job

    def __call__(self, _: JobRecord) -> None:
        wake(self.finished)

    def end(self) -> None:
        self._core.attempts.call_graph.discard(self._job, self.finished)
        self._core.watchers.discard(self._job, self)
        if self.parking is not None:
            self.parking.end()


class JobControl:
    """Does what is asked of an unfinished job, through its handle or by a block."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._costs_on_the_way: dict[JobRecord, float] = {}  # from a thread to the loop
        self._clock = core.clock
        self._scheduler = core.scheduler

    def reprioritise(self, job: JobRecord, priority: object) -> None:
        self._clock.bind()
        self._scheduler.reprioritise(job, checks.number("priority", priority), self._clock.now())
        self._core.borrowers.priority_changed(job)

    def cost_of(self, job: JobRecord) -> float:
        return self._costs_on_the_way.get(job, job.spec.cost)

    def set_cost(self, job: JobRecord, cost: object) -> None:
        """Change a job's cost. Any thread may, as a blocking job learns its cost in one."""
        checked = checks.cost(cost, self._core.ignores_cost)
        if (durable := durable_call_of(job.fn)) is not None:
            durable.set_cost(float(checked))
        self._costs_on_the_way[job] = checked
        if running_loop() is self._clock.loop or not self._clock.loop.is_running():
            self._charge(job, checked)
        else:
            self._clock.loop.call_soon_threadsafe(self._charge, job, checked)

    def _charge(self, job: JobRecord, cost: float) -> None:
        now = self._clock.now_from_any_thread()
        is_under_way = SUSPENDED <= job.phase < SUCCEEDED
        ended = job.finished_at if job.phase >= SUCCEEDED else job.started_at  # at the earliest
        self._core.borrowers.cost_changed(job, cost - job.spec.cost, now)
        self._scheduler.set_cost(job, cost, 0 if is_under_way else now - ended, now)
        if self._costs_on_the_way.get(job) == cost:
            del self._costs_on_the_way[job]

    def drop_caller(self, job: JobRecord) -> bool:
        self._clock.bind()
        return self._core.canceller.drop_caller(job)

    def begin_wait(self, job: JobRecord) -> JobWait:
        """Begin the current task's wait for a job. Call `end` on it afterwards."""
        wait = JobWait(self._core, job, self._clock.bind().create_future())
        if job.phase >= SUCCEEDED:  # its loop had closed
            wait.finished.set_result(None)
            return wait
        self._core.watchers.add(job, wait)
        if is_in_a_job():
            wait.parking = self._core.nesting.park(job)
        self._core.attempts.call_graph.add(job, wait.finished)
        return wait

    def add_share(self, job: JobRecord) -> None:
        """Become a caller whose share only `drop_share` gives up, and never `job.cancel()`."""
        self._core.shared.count_share(job, 1)

    def drop_share(self, job: JobRecord) -> bool:
        """Give up a share from `add_share`. Returns False if other callers keep the job going."""
        self._core.shared.count_share(job, -1)
        return job.phase >= SUCCEEDED or self._core.canceller.drop_caller(job)

    def forbid_retry(self, job: JobRecord, callers: int) -> None:
        """Make its attempt the last, unless it has more callers than these."""
        if self._core.shared.callers_of(job) <= callers:
            job.spec = job.spec.named(job.spec.name)
            job.spec.may_retry = False

    def as_future(
        self, job: JobRecord, copy_outcome: Callable[[asyncio.Future[Any]], None]
    ) -> asyncio.Future[Any]:
        future = self._clock.bind().create_future()
        if job.phase >= SUCCEEDED:
            copy_outcome(future)
            return future
        self._core.watchers.add(job, lambda _: copy_outcome(future))
        parking = self._core.nesting.park(job, waiter=Waiter(future))
        self._core.attempts.call_graph.add(job, future)

        def on_future_done(_: object) -> None:
            self._core.attempts.call_graph.discard(job, future)
            if parking is not None:
                parking.end()
            if future.cancelled() and job.phase < SUCCEEDED:
                self._core.canceller.drop_caller(job)

        future.add_done_callback(on_future_done)
        return future

    def park_on(self, job: JobRecord) -> None:
        """Park the calling job until this one ends, for a wait that the pool cannot see."""
        if job.phase < SUCCEEDED and is_in_a_job():
            self._core.nesting.park(job, waiter=Waiter(self._clock.loop.create_future()))


class _Callback:
    __slots__ = ("fn", "waits", "parking", "_fire")

    def __init__(self, fn: object, waits: bool, fire: Callable[[JobRecord], object]) -> None:
        self.fn = fn
        self.waits = waits
        self.parking: Parking | None = None
        self._fire = fire

    def __call__(self, job: JobRecord) -> None:
        self._fire(job)


class DoneCallbacks:
    """Keeps users' done callbacks, which are also all that the pool sees of `asyncio.wait`."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        # By the hash of their function, so that removing one does not look at all the rest.
        self._by_job: dict[JobRecord, dict[int, list[_Callback]]] = {}

    def add(
        self, job: JobRecord, fn: Callable[[Any], object], handle: object, context: Context
    ) -> None:
        self._clock.bind()
        checks.plain_function("a done callback", fn)
        waits = is_asyncio_wait(fn)
        callback = _Callback(fn, waits, partial(self._fire, fn, handle, context))
        if job.phase >= SUCCEEDED:
            callback(job)
            return
        if waits and self._core.nesting.may_be_in_task_of(job):
            raise waits_for_itself("itself")
        self._by_job.setdefault(job, {}).setdefault(_hash(fn), []).append(callback)
        self._core.watchers.add(job, callback)
        if waits:
            callback.parking = self._core.nesting.park(job)

    def remove(self, job: JobRecord, fn: object) -> int:
        by_hash = self._by_job.get(job, {})
        alike = by_hash.pop(_hash(fn), [])
        kept = [callback for callback in alike if callback.fn != fn]
        if kept:
            by_hash[_hash(fn)] = kept
        for callback in alike:
            if callback.fn == fn:
                self._core.watchers.discard(job, callback)
                if callback.parking is not None:
                    callback.parking.end()
        if not by_hash:
            self._by_job.pop(job, None)
        return len(alike) - len(kept)

    def forget_all(self) -> None:
        self._by_job.clear()

    def _fire(
        self, fn: Callable[[Any], object], handle: object, context: Context, job: JobRecord
    ) -> None:
        self._by_job.pop(job, None)
        self._clock.loop.call_soon(fn, handle, context=context)


def _hash(fn: object) -> int:
    try:
        return hash(fn)
    except TypeError:
        return 0
