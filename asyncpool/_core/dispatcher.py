"""The one task that hands jobs to idle workers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from math import inf
from typing import Any, Final

from asyncpool._base.functions import noop
from asyncpool._base.log import EXITS, log
from asyncpool._base.numbers import EPSILON
from asyncpool._base.tasks import detach
from asyncpool._base.timers import Timer
from asyncpool._core.admission import Admission
from asyncpool._core.attempts import Attempts
from asyncpool._core.cancelling import Canceller
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.clock import Clock
from asyncpool._core.gc import GcPacer
from asyncpool._core.nesting import Nesting
from asyncpool._core.record import Cancellation, JobRecord
from asyncpool._core.status import PoolStatus
from asyncpool._core.worker import Inbox, run_rounds, spawn_worker, stop_workers
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.limits import Capacity
from asyncpool._scheduling.scheduler import Scheduler

BATCH: Final = 256  # pieces of work between two yields to the loop


class Dispatcher:
    def __init__(
        self,
        pool_name: str,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        idle: IdleWorkers,
        attempts: Attempts,
        admission: Admission,
        canceller: Canceller,
        checkpoints: Checkpoints,
        nesting: Nesting,
        free_workers: FreeWorkerWatch,
    ) -> None:
        self._pool_name = pool_name
        self._clock = clock
        self._scheduler = scheduler
        self._idle = idle
        self._attempts = attempts
        self._admission = admission
        self._canceller = canceller
        self._checkpoints = checkpoints
        self._nesting = nesting
        self._free_workers = free_workers
        self._pacer = GcPacer()
        self._task = DispatcherTask(clock, scheduler, status, self._run, self._ended)

    def has_task(self) -> bool:
        return self._task.task is not None

    def stop(self) -> None:
        self._task.stop()

    def _run(self) -> Coroutine[Any, Any, None]:
        return run_rounds(self._do_round, self._clock, self._task)

    def _do_round(self, now: float) -> bool:
        """This and its steps return True if there is more to do after the loop has had a turn."""
        scheduler = self._scheduler
        self._admission.end_burst()
        if (scheduler.timers.live and self._fire_timers(now)) or self._hand_out(now):
            return True
        if self._free_workers.wanted and not scheduler.capacity.is_full():
            self._free_workers.announce()
        if scheduler.preemption.candidates:
            self._canceller.preempt_for_urgent_jobs(now)
        if scheduler.capacity.parked and self._nesting.break_deadlocks(now):
            return True
        return self._idle.trim(scheduler.capacity.running)

    def _hand_out(self, now: float) -> bool:
        """A job is chosen only once a worker is free for it, so an urgent one can overtake."""
        scheduler, started = self._scheduler, 0
        while started < BATCH:
            one_by_one = self._attempts.prepare_batch(now)
            jobs = scheduler.start_batch(1 if one_by_one else BATCH, now)
            if not jobs:
                break
            started += len(jobs)
            if self._checkpoints.suspended:
                jobs = self._checkpoints.wake_among(jobs)
            self._idle.give(jobs)
            if not one_by_one:
                break
            now = self._clock.now()
        for lane in scheduler.lanes:
            if lane.bound.blocked:
                scheduler.admit_blocked(lane)
        self._pacer.report(scheduler.capacity.running)
        return started >= BATCH

    def _fire_timers(self, now: float) -> bool:
        for _ in range(BATCH):
            due = self._scheduler.timers.pop_due(now)
            if due is None:
                return False
            job = self._scheduler.fire(due[0], due[1], now)
            if isinstance(job, JobRecord):
                self._canceller.time_is_up(job, now)
        return True

    def _ended(self, stopped_by: BaseException | None) -> None:
        self._pacer.report(0)
        self._idle.stop_all()
        if stopped_by is not None:
            why = Cancellation("its pool's dispatcher stopped, as it does when the loop ends")
            self._canceller.cancel_all(why)
            if not isinstance(stopped_by, (asyncio.CancelledError, *EXITS)):
                log.error("dispatcher died", pool=self._pool_name, exc_info=stopped_by)


# An idle pool gives up its task after this long, so one that is never closed leaks nothing.
IDLE_TIMEOUT: Final = 1.0


class DispatcherTask:
    """`run` is the task's body. `on_end` is told when that has ended, and what stopped it."""

    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        run: Callable[[], Coroutine[Any, Any, None]],
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._run = run
        self._on_end = on_end
        self._wakeup: asyncio.Future[None] | None = None
        self._retire_at = inf
        self._ending_loop: asyncio.AbstractEventLoop | None = None  # the one that stopped the task
        self._timer = Timer(scheduler.wake)
        scheduler.on_wake = self._wake
        status.is_loop_ending = self._is_stopped
        clock.is_idle = self._is_idle
        clock.on_leaving_loop.insert(0, self._leave_loop)  # before any other can wake us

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
            self._timer.ring_by(self._clock.loop, wake_at)
        self._scheduler.expect_wake()
        self._wakeup = self._clock.loop.create_future()
        return self._wakeup

    def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def _wake(self) -> None:
        if self._wakeup is not None:
            if not self._wakeup.done():
                self._wakeup.set_result(None)
        elif self.task is None and self._is_needed():
            loop = self._clock.loop
            self.task = loop.create_task(self._run(), name="asyncpool", context=Context())
            self.task.add_done_callback(self._ended, context=Context())
        else:
            self._scheduler.expect_wake()

    def _is_needed(self) -> bool:
        return not self._is_idle() or (self._scheduler.timers.live > 0 and self._may_idle())

    def _may_idle(self) -> bool:
        is_ending = self._status.closing or self._clock.loop is self._ending_loop
        return self._clock.has_loop() and not is_ending

    def _is_stopped(self) -> bool:
        if self.task is None:
            return self._clock.loop is self._ending_loop
        return self.task.done() or self.task.cancelling() > 0

    def _is_idle(self) -> bool:
        return not self._scheduler.unfinished

    def _leave_loop(self) -> None:
        if self.task is not None:  # the loop was closed without cancelling it
            detach(self.task)
        self.task = self._wakeup = None
        self._retire_at, self._ending_loop = inf, None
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
            self._scheduler.on_wake = noop  # for good: nothing may start another
        self.task = self._wakeup = None
        self._retire_at = inf
        self._status.changed.notify()
        self._on_end(stopped_by)
        self._scheduler.expect_wake()
        self._scheduler.wake()  # work may have come in between its return and this callback


SPARE_WORKERS: Final = 1024  # idle ones that are kept, beyond as many as are busy
STOP_AT_ONCE: Final = 1024


class IdleWorkers:
    def __init__(self, attempts: Attempts) -> None:
        self._queue: asyncio.Queue[Inbox] = asyncio.Queue()
        self._attempts = attempts
        self._spawned = 0

    def give(self, jobs: list[Entry]) -> None:
        """Send each job to a worker."""
        missing = len(jobs) - self._queue.qsize()
        while missing > 0:
            spawn_worker(self._queue, self._attempts)
            self._spawned += 1
            missing -= 1
        next_idle = self._queue.get_nowait
        for job in jobs:
            inbox = next_idle()
            inbox(job)

    def trim(self, busy: int) -> bool:
        """Dismiss some of the surplus. Returns whether there is more."""
        if self._spawned <= SPARE_WORKERS:
            return False
        surplus = self._queue.qsize() - busy - SPARE_WORKERS
        if surplus > 0:
            self._stop(min(surplus, STOP_AT_ONCE))
        return surplus > STOP_AT_ONCE

    def stop_all(self) -> None:
        self._stop(self._queue.qsize())

    def _stop(self, count: int) -> None:
        self._spawned -= count
        stop_workers(self._queue, count)


class FreeWorkerWatch:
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
