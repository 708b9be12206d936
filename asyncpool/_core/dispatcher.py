"""The one task that hands jobs to idle workers."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Final

from asyncpool._base.log import EXITS, log
from asyncpool._core.admission import Admission
from asyncpool._core.attempts import Attempts
from asyncpool._core.cancelling import Canceller
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.clock import Clock
from asyncpool._core.dispatcher_task import run_rounds
from asyncpool._core.idle import IdleWorkers
from asyncpool._core.nesting import Nesting
from asyncpool._core.pacing import Pacer
from asyncpool._core.record import Cancellation, JobRecord
from asyncpool._core.standby import Standby
from asyncpool._core.status import PoolStatus
from asyncpool._core.vacancies import Vacancies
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
        vacancies: Vacancies,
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
        self._vacancies = vacancies
        self._pacer = Pacer()
        self._standby = Standby(clock, scheduler, status, self._run, self._ended)

    def has_task(self) -> bool:
        return self._standby.task is not None

    def stop(self) -> None:
        self._standby.stop()

    def _run(self) -> Coroutine[Any, Any, None]:
        return run_rounds(self._do_round, self._clock, self._standby)

    def _do_round(self, now: float) -> bool:
        """This and its steps return True if there is more to do after the loop has had a turn."""
        scheduler = self._scheduler
        self._admission.end_burst()
        if (scheduler.deadlines.live and self._ring_deadlines(now)) or self._hand_out(now):
            return True
        if self._vacancies.wanted and not scheduler.capacity.is_full():
            self._vacancies.announce()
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
            if lane.room.blocked:
                scheduler.admit_blocked(lane)
        self._pacer.report(scheduler.capacity.running)
        return started >= BATCH

    def _ring_deadlines(self, now: float) -> bool:
        for _ in range(BATCH):
            due = self._scheduler.deadlines.pop_due(now)
            if due is None:
                return False
            job = self._scheduler.ring(due[0], due[1], now)
            if isinstance(job, JobRecord):
                self._canceller.time_is_up(job, now)
        return True

    def _ended(self, stopped_by: BaseException | None) -> None:
        self._pacer.report(0)
        self._idle.dismiss_all()
        if stopped_by is not None:
            why = Cancellation("its pool's dispatcher stopped, as it does when the loop ends")
            self._canceller.cancel_all(why)
            if not isinstance(stopped_by, (asyncio.CancelledError, *EXITS)):
                log.error("dispatcher died", pool=self._pool_name, exc_info=stopped_by)
