"""Accepts, blocks, refuses or drops the jobs that are submitted."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Final, Literal, TypeAlias

from asyncpool._base.errors import JobDropped, PoolClosed, QueueFull
from asyncpool._core.blocked import Ticket
from asyncpool._core.job import CURRENT, Job
from asyncpool._scheduling import express, overflow
from asyncpool._scheduling.entry import DROPPED, NEW

if TYPE_CHECKING:
    from asyncpool._api.scope import Scope
    from asyncpool._core.engine import Engine

# Follow the lane's `overflow`; follow it but refuse where it would wait; wait whatever it says.
WhenFull: TypeAlias = Literal["obey", "nowait", "wait"]

# A producer yields to the loop after this many submissions, or this many seconds of them.
# With the one that yields, that makes a dispatcher's batch: more would pile up in the queue.
BURST: Final = 255
BURST_SECONDS: Final = 0.02


class Intake:
    def __init__(self, engine: Engine) -> None:
        self.tickets: dict[Job[Any], dict[Ticket, None]] = {}  # several only if `unique` is shared
        self.uniques: dict[Hashable, Job[Any]] = {}
        self.burst = 0  # submissions since the dispatcher's last round
        self._burst_ends = 0.0
        self._engine = engine

    def accept_in_burst(self, job: Job[Any]) -> bool:
        """Accept an outsider's job in the middle of a burst, when the dispatcher is awake anyway.

        False means that it takes `submit`.
        """
        if (
            0 < self.burst < BURST
            and job.submitted_at <= self._burst_ends
            and job.extras is None
            and self._engine.dispatcher.awake
            and not self._engine.closing
            and CURRENT.get() is None
            and express.add(self._engine.scheduler, job)
        ):
            self.burst += 1
            return True
        return False

    def accept(self, job: Job[Any], now: float, when_full: WhenFull) -> Job[Any]:
        """Accept, block, refuse or drop a job. Returns it, or the unfinished job it duplicates."""
        engine = self._engine
        scheduler = engine.scheduler
        parent = None if CURRENT.get() is None else engine.caller()
        if engine.closing and (parent is None or not engine.draining):
            raise PoolClosed("the pool is closed, and takes no more jobs")
        if parent is not None:
            scheduler.pin(parent)
        if job.extras is not None and (twin := self.uniques.get(job.extras.unique)) is not None:
            return self._share(twin, job, parent, when_full)

        dropped = None
        if scheduler.has_room(job, parent, now):
            scheduler.add(job, now)
        else:
            dropped = self._overflow(job, parent, now, when_full)
        if job.extras is not None and job.extras.unique is not None:
            self.uniques[job.extras.unique] = job
        if not engine.dispatcher.awake:
            if parent is None and self._changes_nothing(job):
                self.burst = 0  # its submitter is about to wait
            else:
                engine.dispatcher.wake()
        if scheduler.admitted:
            self.wake_admitted()
        if dropped is not None:
            error = JobDropped(f"job {dropped.name!r} ranked lowest in a full queue")
            engine.fail(dropped, DROPPED, error, now)
        return job

    async def submit(
        self, job: Job[Any], when_full: WhenFull = "obey", scope: Scope | None = None
    ) -> Job[Any]:
        """`accept`, plus the wait for room, which a `scope` can call off."""
        now = job.submitted_at
        if self._hogs_the_loop(now):
            await asyncio.sleep(0)
            now = self._engine.now()
            if scope is not None:
                scope._check_not_stopping()
        job = self.accept(job, now, when_full)
        if job.extras is not None and job.is_blocked():
            await self._wait_for_room(job, set() if scope is None else scope._tickets)
        return job

    def _hogs_the_loop(self, now: float) -> bool:
        self.burst += 1
        if self.burst == 1:
            self._burst_ends = now + BURST_SECONDS
        elif self.burst > BURST or now > self._burst_ends:
            if not self._engine.closing:
                self._engine.dispatcher.wake()  # its next round ends the burst
            return True
        return False

    def admit_blocked(self) -> None:
        for lane in self._engine.scheduler.capacity.lanes:
            self._engine.scheduler.admit_blocked(lane)
        self.wake_admitted()

    def wake_admitted(self) -> None:
        admitted = self._engine.scheduler.admitted
        for job in admitted:
            for ticket in self.tickets.pop(job, ()):
                ticket.admit()
        admitted.clear()

    def refuse_blocked(self, outsiders_only: bool) -> None:
        for job in list(self.tickets):
            if not (outsiders_only and job in job.terms.lane.room.from_jobs):
                self.withdraw(job)

    def withdraw(self, job: Job[Any]) -> None:
        """Remove a submission that was never accepted, as if it had not been made."""
        engine = self._engine
        engine.scheduler.remove(job, engine.now())
        self.forget_unique(job)
        job.phase = NEW
        for ticket in self.tickets.pop(job, ()):
            ticket.refuse(PoolClosed("the pool closed while this job waited for room"))
        engine.dispatcher.wake()
        engine.changed.notify()

    def forget_unique(self, job: Job[Any]) -> None:
        unique = job.extend().unique
        if self.uniques.get(unique) is job:
            del self.uniques[unique]
            if not self.uniques:
                self.uniques.clear()  # a dict keeps its table otherwise

    def _changes_nothing(self, job: Job[Any]) -> bool:
        """Whether a new job gives the dispatcher nothing to do until some other job ends."""
        capacity = self._engine.scheduler.capacity
        return (
            job.is_blocked()
            and job.alarm is None
            and capacity.running >= capacity.workers
            and not (capacity.parked or self._engine.preempts)
        )

    def _policy(self, job: Job[Any], when_full: WhenFull) -> str:
        policy = "wait" if when_full == "wait" else job.terms.lane.settings.overflow
        if policy == "reject" or (policy == "wait" and when_full == "nowait"):
            job.plan.meter.rejected += 1
            self.wake_admitted()
            bound = "key_queue_size" if job.terms.lane.room.full_key(job) else "queue_size"
            raise QueueFull(f"lane {job.lane!r} has reached its {bound}")
        return str(policy)

    def _overflow(
        self, job: Job[Any], parent: Job[Any] | None, now: float, when_full: WhenFull
    ) -> Job[Any] | None:
        """Apply the policy for a full queue. Returns the job to drop, if there is one."""
        scheduler, room = self._engine.scheduler, job.terms.lane.room
        if self._policy(job, when_full) == "wait":
            scheduler.add(job, now, blocked=True, from_job=parent is not None)
            return None
        full_key = room.full_key(job)
        scheduler.add(job, now)
        return overflow.lowest_to_drop(scheduler.capacity, job.terms.lane, full_key, now)  # type: ignore[no-any-return]

    def _share(
        self, twin: Job[Any], job: Job[Any], parent: Job[Any] | None, when_full: WhenFull
    ) -> Job[Any]:
        if twin.is_blocked():
            if when_full == "nowait" and twin.terms.lane.settings.overflow == "drop_lowest":
                raise QueueFull(f"lane {twin.lane!r} has reached its queue_size")
            self._policy(twin, when_full)
            if parent is not None:
                twin.terms.lane.room.from_jobs[twin] = None
        twin.extend().callers += 1
        if job.priority > twin.priority:
            twin.priority = job.priority
        return twin

    async def _wait_for_room(self, job: Job[Any], listed: set[Ticket]) -> None:
        ticket = Ticket(job)
        listed.add(ticket)
        try:
            await ticket
        except BaseException:
            ticket.give_up()  # it may have been admitted in the step that cancelled us
            raise
        finally:
            listed.remove(ticket)
