"""The one task that hands jobs to idle workers."""

from __future__ import annotations

import asyncio
from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any, Final

from asyncpool._base.log import logger
from asyncpool._core import pacing
from asyncpool._core.job import Job
from asyncpool._core.timer import Timer
from asyncpool._core.worker import Inbox, dismiss, hire
from asyncpool._scheduling import express, nesting, preemption
from asyncpool._scheduling.deadlines import EPSILON
from asyncpool._scheduling.entry import PREEMPTED

if TYPE_CHECKING:
    from asyncpool._core.engine import Engine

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
        self._retire_at = inf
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
        engine = self._engine
        if self.task is None:
            await asyncio.sleep(0)  # an eager task factory started us inside `submit`
        while True:
            now = engine.now()
            engine.intake.burst = 0
            self._pacer.report(engine.scheduler.unfinished)
            if (
                self._ring_deadlines(now)
                or self._hand_out(now)
                or self._make_way(now)
                or self._trim()
            ):
                await asyncio.sleep(0)
            elif (bell := self._fall_asleep(now)) is not None:
                await bell
            else:
                return

    def _fall_asleep(self, now: float) -> asyncio.Future[None] | None:
        """Set the timer, and return what to wait on. None means that it is time to retire."""
        engine = self._engine
        wake_at = engine.scheduler.deadlines.earliest()
        if engine.scheduler.unfinished:
            self._retire_at = inf
        elif engine.closing or (wake_at == inf and now + EPSILON >= self._retire_at):
            return None
        elif wake_at == inf:
            wake_at = self._retire_at = min(self._retire_at, now + LINGER)
        self._timer.ring_by(engine.loop, wake_at)
        self.awake = False
        bell: asyncio.Future[None] = engine.loop.create_future()
        self._bell = bell
        return bell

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
        engine, scheduler, attempts = self._engine, self._engine.scheduler, self._engine.attempts
        attempts.prepare(now)
        started = self._send(express.start(scheduler, BATCH, now)) if attempts.direct else 0
        while started < BATCH and (job := scheduler.start_next(now)) is not None:
            started += 1
            if scheduler.admitted:
                engine.intake.wake_admitted()
            if job._task is None:
                self._send([job])
            else:
                engine.resume(job)  # it is at a checkpoint, and its worker is still with it
            if not attempts.direct:
                attempts.prepare(now := engine.now())  # the job may have run already
        if engine.intake.tickets:
            engine.intake.admit_blocked()
        return started == BATCH

    def _make_way(self, now: float) -> bool:
        """Preempt for urgent jobs, and break the deadlocks of jobs that wait on their own pool."""
        engine, scheduler = self._engine, self._engine.scheduler
        if engine.preempts:
            for victim in preemption.victims(scheduler.capacity, now):
                engine.interrupt(victim, PREEMPTED)
        if not scheduler.capacity.parked:
            return False
        if engine.suspended:
            job = nesting.job_to_resume(scheduler.capacity, engine.suspended, now)
            if job is not None:
                scheduler.occupy(job, now)
                engine.resume(job)
                return True
        for _ in range(BATCH):
            if (job := nesting.submission_to_admit(scheduler.capacity, now)) is None:
                return False
            scheduler.admit(job)
            engine.intake.wake_admitted()
        return True

    def _trim(self) -> bool:
        surplus = self._idle.qsize() - self._engine.scheduler.capacity.running - SPARE_WORKERS
        if surplus > 0:
            dismiss(self._idle, min(surplus, 4 * BATCH))
        return surplus > 4 * BATCH

    def _send(self, jobs: list[Job[Any]]) -> int:
        idle = self._idle
        for _ in range(len(jobs) - idle.qsize()):
            hire(idle, self._engine.attempts)
        for job in jobs:
            inbox = idle.get_nowait()
            inbox(job)
        return len(jobs)

    def dismiss_idle(self) -> None:
        dismiss(self._idle, self._idle.qsize())

    def _ended(self, task: asyncio.Task[None]) -> None:
        # A callback, since a task that is cancelled before its first step runs no `finally`.
        engine = self._engine
        self.task = self._bell = None
        self._retire_at = inf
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
