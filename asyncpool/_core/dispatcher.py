"""The one task that hands jobs to idle workers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any, Final

from asyncpool._base.cpython import force_cancelled
from asyncpool._base.log import EXITS, log
from asyncpool._base.numbers import EPSILON
from asyncpool._base.timers import Timer
from asyncpool._core.coroutines import dispatch
from asyncpool._core.gc import GcPacer
from asyncpool._core.record import LOOP_ENDED, JobRecord
from asyncpool._scheduling.breaker import Circuit
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.limits import Capacity

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

BATCH: Final = 256  # pieces of work between two yields to the loop


class Dispatcher:
    """Does one round at a time: timers, starts, preemption and deadlocks."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._scheduler = core.scheduler
        self.pacer = GcPacer()

    def do_round(self, now: float) -> bool:
        """Do what is due. Like its steps, it returns True if more is left for the next round."""
        scheduler = self._scheduler
        self._core.admission.end_burst()
        if (scheduler.timers.live and self._fire_timers(now)) or self._hand_out(now):
            return True
        if self._core.free_workers.wanted and not scheduler.capacity.is_full():
            self._core.free_workers.announce()
        if scheduler.preemption.candidates:
            self._core.canceller.preempt_for_urgent_jobs(now)
        if scheduler.capacity.parked and self._core.nesting.break_deadlocks(now):
            return True
        return self._core.workers.trim(scheduler.capacity.running)

    def _hand_out(self, now: float) -> bool:
        """Start jobs. Each is chosen only once a worker is free, so an urgent one can overtake."""
        scheduler, started = self._scheduler, 0
        while started < BATCH:
            one_by_one = self._core.attempts.prepare_batch(now)
            jobs = scheduler.start_batch(1 if one_by_one else BATCH, now)
            if not jobs:
                break
            started += len(jobs)
            if self._core.checkpoints.suspended:
                jobs = self._core.checkpoints.wake_among(jobs)
            self._core.workers.give(jobs)
            if not one_by_one:
                break
            now = self._clock.now()
        for lane in scheduler.lanes:
            if lane.bound.blocked:
                scheduler.admit_blocked(lane)
        self.pacer.report(scheduler.capacity.running)
        return started >= BATCH

    def _fire_timers(self, now: float) -> bool:
        for _ in range(BATCH):
            due = self._scheduler.timers.pop_due(now)
            if due is None:
                return False
            job = self._scheduler.fire(due[0], due[1], now)
            if not isinstance(job, JobRecord):
                continue
            if isinstance(due[1], Circuit):
                self._core.breakers.give_up(job, now)
            else:
                self._core.canceller.time_is_up(job, now)
        return True


# An idle pool gives up its task after this long, so one that is never closed leaks nothing.
IDLE_TIMEOUT: Final = 1.0


class DispatcherTask:
    """Starts the dispatcher's task on demand, wakes it for each round, and retires it when idle."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self.task: asyncio.Task[None] | None = None
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status
        self._wakeup: asyncio.Future[None] | None = None
        self._retire_at = inf
        self._ending_loop: asyncio.AbstractEventLoop | None = None  # the one that stopped the task
        self._timer = Timer()
        self._has_stopped = False  # with jobs unfinished, so nothing may start another task

    def fall_asleep(self, now: float) -> asyncio.Future[None] | None:
        """Set the timer, and return what to wait on. None means that it is time to retire."""
        wake_at = self._scheduler.timers.earliest()
        if self._scheduler.unfinished:
            self._retire_at = inf
        elif not self._may_idle():
            return None
        elif wake_at == inf:
            if now + EPSILON >= self._retire_at:
                return None
            wake_at = self._retire_at = min(self._retire_at, now + IDLE_TIMEOUT)
        if wake_at < inf:
            self._timer.set_by(self._clock.loop, wake_at, self._scheduler.wake)
        self._scheduler.expect_wake()
        self._wakeup = self._clock.loop.create_future()
        return self._wakeup

    def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def wake(self) -> None:
        if self._wakeup is not None:
            if not self._wakeup.done():
                self._wakeup.set_result(None)
        elif self.task is None and not self._has_stopped and self._is_needed():
            loop = self._clock.loop
            self.task = loop.create_task(dispatch(self._core), name="asyncpool", context=Context())
            self.task.add_done_callback(self._ended, context=Context())
        else:
            self._scheduler.expect_wake()

    def _is_needed(self) -> bool:
        return not self._is_idle() or (self._scheduler.timers.live > 0 and self._may_idle())

    def _may_idle(self) -> bool:
        is_ending = self._status.closing or self._clock.loop is self._ending_loop
        return self._clock.has_loop() and not is_ending

    def is_loop_ending(self) -> bool:
        """Whether the task has ended or been cancelled, as happens to all when a loop ends."""
        if self.task is None:
            return self._clock.loop is self._ending_loop
        return self.task.done() or self.task.cancelling() > 0

    def _is_idle(self) -> bool:
        return not self._scheduler.unfinished

    def forget(self) -> None:
        """Let go of the task of a loop that has closed. None starts until `allow_start`."""
        if self.task is not None and not self.task.done():  # nothing cancelled it
            self.task.remove_done_callback(self._ended)
            force_cancelled(self.task)
            coroutine: Any = self.task.get_coro()
            coroutine.close()
        self._timer.cancel()
        self._core.free_workers.wanted.clear()
        self._core.dispatcher.pacer.report(0)
        self.task = self._wakeup = self._ending_loop = None
        self._retire_at, self._has_stopped = inf, True

    def allow_start(self) -> None:
        self._has_stopped = False
        self._scheduler.expect_wake()

    def _ended(self, task: asyncio.Task[None]) -> None:
        # A callback, since a task that is cancelled before its first step runs no `finally`.
        stopped_by = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._timer.cancel()
        if stopped_by is not None:
            self._ending_loop = self._clock.loop
        if task.cancelled() and self._is_idle():
            stopped_by = None  # no job is harmed, so the pool may go on, under the next loop too
        if stopped_by is not None:
            self._has_stopped = True
            self._status.is_final |= not task.cancelled()
        self.task = self._wakeup = None
        self._retire_at = inf
        self._status.changed.notify()
        self._core.dispatcher.pacer.report(0)
        self._core.workers.stop_all()
        self._core.idle_threads.release_all()
        if stopped_by is not None:
            self._core.canceller.cancel_all(LOOP_ENDED)
            if not isinstance(stopped_by, (asyncio.CancelledError, *EXITS)):
                log.error("dispatcher died", pool=self._core.name, exc_info=stopped_by)
        self._scheduler.expect_wake()
        self._scheduler.wake()  # work may have come in between its return and this callback


class FreeWorkerWatch:
    """Tells streams when a lane has a worker with nothing to do."""

    def __init__(self, capacity: Capacity) -> None:
        self.wanted: dict[LaneState, dict[Callable[[], None], None]] = {}
        self.capacity = capacity

    def exists_in(self, lane: LaneState) -> bool:
        return self.capacity.free_for(lane) > lane.startable()

    def tell_of_next(self, lane: LaneState, call: Callable[[], None]) -> None:
        self.wanted.setdefault(lane, {})[call] = None

    def forget(self, lane: LaneState, call: Callable[[], None]) -> None:
        self.wanted.get(lane, {}).pop(call, None)

    def announce(self) -> None:
        for lane in list(self.wanted):
            if self.exists_in(lane):
                for call in self.wanted.pop(lane):
                    call()
