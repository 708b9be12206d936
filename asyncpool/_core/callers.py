"""The jobs that code works for besides its own: those around a slot, and a batch's callers."""

from __future__ import annotations

from asyncio import Future
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from asyncpool._core.record import CURRENT, JobRecord, core_of

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

Answer: TypeAlias = Future[Any]  # what one call of a coalesced function awaits


def enclosing_jobs(innermost: JobRecord | None = None) -> list[JobRecord]:
    """A job, by default the current one, and if it is a slot those around it, of any pool."""
    jobs, job = [], innermost or CURRENT.get()
    while job is not None:
        jobs.append(job)
        slot = core_of(job).attempts.slots.get(job)
        job = None if slot is None else slot.outer
    return jobs


class BatchCallers:
    """The jobs that await one coalesced batch.

    They are parked only once the batch waits on their pool. Until then no limit need bend for them.
    """

    def __init__(self) -> None:
        self._by_pool: dict[PoolCore, dict[JobRecord, dict[Answer, None]]] = {}
        self._jobs: dict[Answer, list[JobRecord]] = {}
        self._unpark: dict[Answer, list[Callable[[], None]]] = {}
        self._parked_in: set[PoolCore] = set()
        self._outer: dict[BatchCallers, None] = {}  # of the batches that are among the callers

    def add(self, answer: Answer) -> None:
        """Note that the current code awaits `answer`."""
        if (outer := BATCH_CALLERS.get()) is not None:
            self._outer[outer] = None
        jobs = [job for job in enclosing_jobs() if core_of(job).borrowers.runs_here(job)]
        self._jobs[answer] = jobs
        for job in jobs:
            self._by_pool.setdefault(core_of(job), {}).setdefault(job, {})[answer] = None

    def remove(self, answer: Answer) -> None:
        for job in self._jobs.pop(answer, []):
            of_pool = self._by_pool[core_of(job)]
            del of_pool[job][answer]
            if not of_pool[job]:
                del of_pool[job]
        for unpark in self._unpark.pop(answer, []):
            unpark()

    def clear(self) -> None:
        for answer in list(self._jobs):
            self.remove(answer)
        self._outer.clear()

    def jobs_of(self, core: PoolCore) -> Iterator[JobRecord]:
        yield from self._by_pool.get(core, {})
        for outer in self._outer:
            yield from outer.jobs_of(core)

    def answers_of(self, job: JobRecord) -> list[Answer]:
        own = list(self._by_pool.get(core_of(job), {}).get(job, {}))
        return own + [answer for outer in self._outer for answer in outer.answers_of(job)]

    def park_in(self, core: PoolCore) -> None:
        """Park those of one pool, until they have their answers."""
        if core in self._parked_in:
            return
        self._parked_in.add(core)
        for job, answers in self._by_pool.get(core, {}).items():
            for answer in answers:
                if (parking := core.nesting.park(None, job)) is not None:
                    self._unpark.setdefault(answer, []).append(parking.end)
        for outer in self._outer:
            outer.park_in(core)


# Set in a coalesced batch that has jobs among its callers.
BATCH_CALLERS: Final[ContextVar[BatchCallers | None]] = ContextVar(
    "asyncpool.batch_callers", default=None
)

_current: Final = CURRENT.get
_batch_callers: Final = BATCH_CALLERS.get


def is_in_a_job() -> bool:
    return _current() is not None or _batch_callers() is not None
