"""Running jobs that wait for something outside the pool, such as a process."""

from asyncio import get_running_loop
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncpool._base.loans import Loans
from asyncpool._base.rates import RateLimiter
from asyncpool._core.clock import Clock
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.phases import RUNNING, SUCCEEDED, SUSPENDED
from asyncpool._scheduling.scheduler import Scheduler


class Gates(NamedTuple):
    """The rates that a job passed at its start, to pass again when its work really begins."""

    limiters: list[RateLimiter]
    cost: float


class Borrowers:
    def __init__(self, clock: Clock, scheduler: Scheduler, cleanup: float | None) -> None:
        self.cleanup = cleanup
        self._clock = clock
        self._scheduler = scheduler
        self._loans: dict[JobRecord, Loans] = {}
        self._gated: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # a handle's attempt
        self._in_line: dict[JobRecord, dict[object, Callable[[], None]]] = {}

    def runs_here(self, job: JobRecord) -> bool:
        """A thread of the job's may have a loop of its own, and must not touch the scheduler."""
        return SUSPENDED <= job.phase < SUCCEEDED and self._clock.loop is get_running_loop()

    def loans_of(self, job: JobRecord) -> Loans:
        """Count on it at once: it is forgotten when its last loan is over."""
        if job not in self._loans:
            self._loans[job] = Loans(partial(self._set_clock, job))
        return self._loans[job]

    def gates_for(self, job: JobRecord) -> Gates | None:
        """Only for an attempt's first loan, since a rate counts attempts."""
        limiters = self._second_gates(job)
        if not limiters or self._gated.get(job.handle) == job.attempts:
            return None
        self._gated[job.handle] = job.attempts
        return Gates(limiters, job.spec.cost)

    def cost_changed(self, job: JobRecord, extra: float, now: float) -> None:
        if RUNNING <= job.phase < SUCCEEDED and self._gated.get(job.handle) == job.attempts:
            for limiter in self._second_gates(job):
                limiter.correct(extra, 0, now)

    def count_holding(self, job: JobRecord, change: int) -> None:
        self._scheduler.count_holding(job, change)

    def aging_of(self, job: JobRecord) -> float | None:
        return self._scheduler.lanes[job.spec.lane].aging

    def follow_priority(self, job: JobRecord, waiter: object, rerank: Callable[[], None]) -> None:
        self._in_line.setdefault(job, {})[waiter] = rerank

    def stop_following(self, job: JobRecord, waiter: object) -> None:
        del self._in_line[job][waiter]
        if not self._in_line[job]:
            del self._in_line[job]

    def priority_changed(self, job: JobRecord) -> None:
        for rerank in list(self._in_line.get(job, {}).values()):
            rerank()

    def _second_gates(self, job: JobRecord) -> list[RateLimiter]:
        capacity, lane = self._scheduler.capacity, self._scheduler.lanes[job.spec.lane]
        if not (capacity.restricts or lane.restricts or job.key is not None):
            return []
        throttles = capacity, lane, *(() if job.key is None else (lane.keys.named(job.key),))
        return [limiter for each in throttles if (limiter := each.second_gate()) is not None]

    def _set_clock(self, job: JobRecord, loans: Loans) -> None:
        self._scheduler.hold_timeout(job, loans, loans.only_waits, self._clock.now())
        if loans.are_over and self._loans.get(job) is loans:
            del self._loans[job]
