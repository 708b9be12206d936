"""What becomes of cancelled work that does not end in time."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Final

from asyncpool._base.log import log
from asyncpool._base.stacks import stack_of
from asyncpool._core import stuck
from asyncpool._core.attempts import Attempts
from asyncpool._core.cleanup import LAST_CHANCE, CleanupClock
from asyncpool._core.clock import Clock
from asyncpool._core.lingering import Lingering
from asyncpool._core.record import JobRecord
from asyncpool._core.status import PoolStatus
from asyncpool._scheduling.phases import PREEMPTED, RUNNING, SUCCEEDED

# At one time. Formatting one for each of 100,000 stuck jobs would itself hold up `close`.
MOST_STACKS: Final = 100


class Overdue:
    def __init__(
        self,
        pool_name: str,
        clock: Clock,
        status: PoolStatus,
        attempts: Attempts,
        lingering: Lingering,
        cleanup: CleanupClock[JobRecord],
    ) -> None:
        self._pool_name = pool_name
        self._clock = clock
        self._status = status
        self._attempts = attempts
        self._lingering = lingering
        self._cleanup = cleanup
        self._stacks = self._unreported = 0
        self._burst_ends = -inf

    def cancel_again(self, job: JobRecord) -> None:
        task = self._attempts.tasks.get(job)
        if task is not None and not task.done():
            stuck.cancel_again(task, self._status.is_loop_ending())
            self._report("job is stuck after its cancellation", job, partial(stack_of, task))
        elif job.phase == PREEMPTED and self._lingering.is_held(job):
            self._attempts.let_run_on(job)
        elif self._status.closing:
            self._give_up_threads(job)

    def give_up(self, job: JobRecord) -> None:
        task = self._attempts.tasks.get(job)
        if task is not None and task.done() and not self._lingering.is_held(job):
            self._clock.loop.call_soon(self._abandon, job)  # after its worker has seen that
        else:
            self._abandon(job)

    def _abandon(self, job: JobRecord) -> None:
        task = self._attempts.tasks.get(job)
        if task is not None and not task.done() and job.phase > RUNNING:
            self._attempts.abandon(job)
            stuck.abandon(task, job.spec.name, self._status.is_loop_ending())
            self._report("job was abandoned", job, partial(stack_of, task))
        elif self._lingering.is_held(job):
            self._attempts.abandon(job)
        self._give_up_threads(job)

    def _give_up_threads(self, job: JobRecord) -> None:
        """An open pool lets a thread keep its worker for as long as it runs."""
        threads = self._lingering.threads.get(job)
        if threads and job.phase >= SUCCEEDED:
            event = "thread has outlived its job, and keeps its worker"
            if self._status.closing:
                event = "pool closes while a thread is stuck"
                self._lingering.free_worker(job)
            self._report(event, job, threads[0].stack)

    def _report(self, event: str, job: JobRecord, stack: Callable[[], str]) -> None:
        if self._clock.latest >= self._burst_ends:
            self._stacks, self._burst_ends = 0, self._clock.latest + LAST_CHANCE / 2
        self._stacks += 1
        if self._stacks <= MOST_STACKS:
            names = {"job": job.spec.name, "pool": self._pool_name, "lane": job.spec.lane_name}
            log.error(event, **names, cleanup=self._cleanup.seconds, stack=stack())
            return
        if not self._unreported:
            self._clock.loop.call_soon(self._report_the_rest)
        self._unreported += 1

    def _report_the_rest(self) -> None:
        count, self._unreported = self._unreported, 0
        log.error("more jobs are stuck", jobs=count, pool=self._pool_name)
