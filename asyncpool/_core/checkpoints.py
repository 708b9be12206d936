"""Jobs that step aside for urgent work without losing their progress."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from asyncpool._base.waiting import wake
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.entry import RUNNING, SUSPENDED, Entry

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class Checkpoints:
    """Suspends jobs at `checkpoint()`, and wakes them when they have a worker again."""

    def __init__(self, core: PoolCore) -> None:
        self.suspended: dict[Entry, asyncio.Future[None]] = {}
        self._clock = core.clock
        self._scheduler = core.scheduler

    async def give_way(self, job: JobRecord) -> None:
        """Give up the job's place while that is needed. Call this in its own task."""
        scheduler, now = self._scheduler, self._clock.now()
        lane = scheduler.lanes[job.spec.lane]
        if job.phase != RUNNING or not scheduler.preemption.should_give_way(lane, job, now):
            return
        scheduler.suspend(job, now)
        resumed = self.suspended[job] = self._clock.loop.create_future()
        try:
            await resumed
        finally:
            self.suspended.pop(job, None)
            if job.phase == SUSPENDED:
                scheduler.resume(job, self._clock.now())

    def wake_among(self, started: list[Entry]) -> list[Entry]:
        """Wake those that are at a checkpoint, whose workers never left them. Returns the rest."""
        rest = []
        for job in started:
            if job in self.suspended:
                wake(self.suspended.pop(job))
            else:
                rest.append(job)
        return rest
