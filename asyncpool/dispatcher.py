"""The one task that hands jobs to idle workers."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any, Final

from asyncpool import pacing
from asyncpool.job import Job
from asyncpool.log import logger
from asyncpool.scheduling import deadlock, express, preemption
from asyncpool.scheduling.entry import PREEMPTED
from asyncpool.timer import Timer
from asyncpool.worker import Inbox, dismiss, hire

if TYPE_CHECKING:
    from asyncpool.engine import Engine

BATCH: Final = 256  # pieces of work between two yields to the loop
SPARE_WORKERS: Final = 1024
# An idle pool gives up its task after this long, so one that is never closed leaks nothing.
LINGER: Final = 1.0


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.task: asyncio.Task[None] | None = None
        self.awake = False  # a round is coming, so `wake` has nothing to do
        self._engine = engine
        self._idle: asyncio.Queue[Inbox] = asyncio.Queue()
        self._bell: asyncio.Future[None] | None = None
        self._timer = Timer(self.wake)
        self._pacer = pacing.Pacer()

    def wake(self) -> None:
        if self.awake:
            return
        self.awake = True
        if self._bell is None:
            loop = self._engine.loop
            self.task = loop.create_task(self._run(), name="asyncpool", context=Context())
            self.task.add_done_callback(self._ended, context=Context())
        elif not self._bell.done():
            self._bell.set_result(None)

    async def _run(self) -> None:
        engine, scheduler = self._engine, self._engine.scheduler
        if self.task is None:
            await asyncio.sleep(0)  # an eager task factory started us inside `submit`
        last_busy = engine.loop.time()
        while True:
            now = engine.loop.time()
            if scheduler.unfinished or engine.intake.burst:
                last_busy = now
            engine.intake.burst = 0
            self._pacer.report(scheduler.unfinished)
            if self._ring_deadlines(now) or self._hand_out(now) or self._trim():
                await asyncio.sleep(0)
                continue
            wake_at = scheduler.deadlines.earliest()
            if not scheduler.unfinished:
                if engine.closing or (wake_at == inf and now >= last_busy + LINGER - 1e-6):
                    return
                wake_at = wake_at if wake_at < inf else last_busy + LINGER
            self._timer.ring_by(engine.loop, wake_at)
            self._bell = engine.loop.create_future()
            self.awake = False
            await self._bell

    # Each of these returns True if it has more to do after the loop has had a turn.

    def _ring_deadlines(self, now: float) -> bool:
        scheduler = self._engine.scheduler
        if not scheduler.deadlines.live:
            return False
        for _ in range(BATCH):
            if (due := scheduler.deadlines.pop_due(now)) is None:
                return False
            if (job := scheduler.ring(*due, now)) is not None:
                self._engine.time_is_up(job, now)
        return True

    def _hand_out(self, now: float) -> bool:
        engine, scheduler = self._engine, self._engine.scheduler
        engine.attempts.prepare(now)
        jobs = express.start(scheduler, BATCH, now) if engine.attempts.direct else []
        if jobs:
            self._send(jobs)
        for _ in range(BATCH - len(jobs)):
            if (job := scheduler.start_next(now)) is None:
                break
            if scheduler.admitted:
                engine.intake.wake_admitted()
            if job._task is None:
                self._send((job,))
            else:
                engine.resume(job)  # it is at a checkpoint, and its worker is still with it
            if not engine.attempts.direct:
                engine.attempts.prepare(now := engine.now())  # the job may have run already
        else:
            engine.intake.admit_blocked()
            return True
        if engine.intake.tickets:
            engine.intake.admit_blocked()
        if engine.preempts:
            for victim in preemption.victims(scheduler.capacity, now):
                engine.interrupt(victim, PREEMPTED)
        return scheduler.capacity.parked > 0 and self._break_deadlocks(now)

    def _break_deadlocks(self, now: float) -> bool:
        engine, scheduler = self._engine, self._engine.scheduler
        if engine.suspended:
            job = deadlock.job_to_resume(scheduler.capacity, engine.suspended, now)
            if job is not None:
                scheduler.occupy(job, now)
                engine.resume(job)
                return True
        for _ in range(BATCH):
            if (job := deadlock.submission_to_admit(scheduler.capacity, now)) is None:
                return False
            scheduler.admit(job)
            engine.intake.wake_admitted()
        return True

    def _send(self, jobs: Sequence[Job[Any]]) -> None:
        idle = self._idle
        for _ in range(len(jobs) - idle.qsize()):
            hire(idle, self._engine.attempts)
        for job in jobs:
            inbox = idle.get_nowait()
            inbox(job)

    def _trim(self) -> bool:
        surplus = self._idle.qsize() - self._engine.scheduler.capacity.running - SPARE_WORKERS
        if surplus > 0:
            for _ in range(min(surplus, 4 * BATCH)):
                dismiss(self._idle.get_nowait())
        return surplus > 4 * BATCH

    def dismiss_idle(self) -> None:
        while not self._idle.empty():
            dismiss(self._idle.get_nowait())

    def _ended(self, task: asyncio.Task[None]) -> None:
        # A callback, since a task that is cancelled before its first step runs no `finally`.
        engine = self._engine
        self.task = self._bell = None
        self._timer.cancel()
        self._pacer.report(0)
        self.dismiss_idle()
        if task.cancelled() or task.exception() is not None:
            self.awake = True  # for good: nothing may start another
            if not task.cancelled():
                logger().error("dispatcher died", pool=engine.name, exc_info=task.exception())
            engine.shutdown.abort("its pool's dispatcher stopped", spare_cancelling=True)
        else:
            self.awake = False
            if engine.scheduler.unfinished:
                self.wake()  # work came in between its return and this callback
        engine.changed.notify()
