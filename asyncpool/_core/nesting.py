"""Jobs that use their own pool. The rest of the core deals with them only through `Nesting`.

`asyncpool._scheduling.nesting` has the rule itself.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from asyncpool._core.attempts import Attempts
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.clock import Clock
from asyncpool._core.cycles import Cycles, Wait, Waiter, current_waiter, waits_for_itself
from asyncpool._core.record import CURRENT, JobRecord
from asyncpool._core.watchers import Watchers
from asyncpool._scheduling.scheduler import Scheduler

ADMIT_AT_ONCE: Final = 256


class Parking:
    """One wait of a job, for another job or for room. Ending it twice is harmless.

    It ends by itself when the awaited job settles. Were that left until the waiter wakes, a
    limit could bend in between for a job that is about to run.
    """

    __slots__ = ("_parent", "_awaited", "_nesting", "wait")
    waits = False  # as a watcher, it stands beside the one that does

    def __init__(self, parent: JobRecord, awaited: JobRecord | None, nesting: "Nesting") -> None:
        self._parent: JobRecord | None = parent
        self._awaited = awaited
        self._nesting = nesting
        self.wait: Wait | None = None

    def __call__(self, _: JobRecord) -> None:
        self.end()

    def end(self) -> None:
        parent, self._parent = self._parent, None
        if parent is not None:
            self._nesting.unpark(self, parent, self._awaited)


class Nesting:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        attempts: Attempts,
        watchers: Watchers,
        checkpoints: Checkpoints,
    ) -> None:
        self._clock = clock
        self._scheduler = scheduler
        self._attempts = attempts
        self._watchers = watchers
        self._checkpoints = checkpoints
        self._lingering = scheduler.nesting.lingering
        self._cycles = Cycles(clock, attempts)

    # Who is calling

    def caller(self) -> JobRecord | None:
        """The job that the current code belongs to, if that holds a worker of this pool."""
        job = CURRENT.get()
        if job is None or not (job in self._attempts.tasks or job in self._lingering):
            return None
        return job

    def submitter(self) -> JobRecord | None:
        """The caller, which is no longer preempted: it would only submit its preemptors again."""
        job = self.caller()
        if job is not None:
            self._scheduler.spare(job)
        return job

    def is_in_task_of(self, job: JobRecord) -> bool:
        """Whether this is the job's own task, as opposed to one that the job started."""
        task = self._attempts.tasks.get(job)
        return task is not None and task is asyncio.current_task()

    def may_be_in_task_of(self, job: JobRecord) -> bool:
        """The same, but true too while an eager task takes its first step, and is not known."""
        tasks = self._attempts.tasks
        return (
            CURRENT.get() is job and job in tasks and tasks[job] in (None, asyncio.current_task())
        )

    async def refuse_inside_job(self, awaited: str) -> None:
        if (job := self.caller()) is not None:
            if self._attempts.tasks.get(job) is None:
                await asyncio.sleep(0)  # by then an eager task is known
            if self.is_in_task_of(job):
                raise waits_for_itself(awaited)

    @asynccontextmanager
    async def waiting_for_all(self, awaited: str) -> AsyncIterator[None]:
        """Around a wait for every job of the pool, and so for the caller too."""
        await self.refuse_inside_job(awaited)
        job = self.caller()
        parking = None if job is None else self.park(job)
        try:
            yield
        finally:
            if parking is not None:
                parking.end()

    # Waits

    def park(
        self,
        awaited: JobRecord | None,
        parent: JobRecord | None = None,
        waiter: Waiter | None = None,
    ) -> Parking | None:
        """Note that `parent`, or else the caller, waits for a job or, with None, for room.

        With no `waiter`, it waits in the current task.
        """
        parent = parent or self.caller()
        if parent is None:
            return None
        parking = Parking(parent, awaited, self)
        if parent is not awaited:
            self._scheduler.spare(parent)
            self._scheduler.count_wait(parent, awaited, 1, self._clock.now())
        if awaited is not None:
            self._watchers.add(awaited, parking)
            if (waiter := waiter or current_waiter()) is not None:
                parking.wait = self._cycles.add(parent, awaited, waiter)
        return parking

    def unpark(self, parking: Parking, parent: JobRecord, awaited: JobRecord | None) -> None:
        if parent is not awaited:
            self._scheduler.count_wait(parent, awaited, -1, self._clock.now())
        if awaited is not None:
            self._watchers.discard(awaited, parking)
        if parking.wait is not None:
            self._cycles.discard(parking.wait)
            parking.wait = None

    def park_for_room(self, blocked: JobRecord, parent: JobRecord) -> Parking | None:
        self._scheduler.note_from_job(blocked)
        return self.park(None, parent)

    def is_blocking_a_job(self, blocked: JobRecord) -> bool:
        """Whether a running job is among those that submitted it."""
        return blocked in self._scheduler.lanes[blocked.spec.lane].room.from_jobs

    def is_held_up(self, awaited: JobRecord) -> bool:
        """Whether its lane is stuck, and awaiting this job lets none start."""
        scheduler = self._scheduler
        is_stuck = scheduler.nesting.is_stuck(scheduler.lanes[awaited.spec.lane])
        return is_stuck and scheduler.next_job(self._clock.now()) is None

    def break_deadlocks(self, now: float) -> bool:
        """Returns whether there may be more to do, once the loop has had a turn."""
        scheduler, checkpoints = self._scheduler, self._checkpoints
        if checkpoints.suspended:
            job = scheduler.nesting.job_to_resume(checkpoints.suspended, now)
            if job is not None:
                scheduler.resume(job, now)
                checkpoints.wake_among([job])
                return True
        for _ in range(ADMIT_AT_ONCE):
            if (blocked := scheduler.nesting.submission_to_admit(now)) is None:
                return False
            scheduler.admit(blocked)
        return True
