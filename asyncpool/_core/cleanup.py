"""What becomes of cancelled work that does not end: stuck tasks, and threads that run on."""

from __future__ import annotations

from asyncio import Future
from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Final, Generic, NamedTuple, TypeVar

from asyncpool._base.log import EXITS, log
from asyncpool._base.numbers import EPSILON
from asyncpool._base.stacks import stack_of
from asyncpool._base.tasks import (
    LAST_CHANCE,
    abandon,
    cancel_again,
    log_late_error,
)
from asyncpool._base.timers import Timer
from asyncpool._core.clock import Clock
from asyncpool._core.record import BY_CALLER, JobRecord
from asyncpool._core.storing import Storing
from asyncpool._scheduling.entry import CANCELLING, PREEMPTED, RUNNING, SUCCEEDED

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


Subject = TypeVar("Subject")


class CleanupTimer(Generic[Subject]):
    """Times clean-ups. It calls `on_overdue` after `seconds`, and `on_given_up` a second later.

    It is apart from the scheduler's timers, since it must run on when the dispatcher has stopped.
    Every subject gets the same time, so each table is in the order of its ends.
    """

    def __init__(
        self,
        clock: Clock,
        seconds: float | None,
        on_overdue: Callable[[Subject], None],
        on_given_up: Callable[[Subject], None],
    ) -> None:
        self.seconds = seconds
        self._on_overdue = on_overdue
        self._on_given_up = on_given_up
        self._clock = clock
        self._in_time: dict[Subject, float] = {}
        self._overdue: dict[Subject, float] = {}
        self._timer = Timer()

    def start(self, subject: Subject, now: float) -> None:
        """Start a subject's clock, unless that is running."""
        if (
            self.seconds is not None
            and subject not in self._in_time
            and subject not in self._overdue
        ):
            if not self._in_time:
                self._timer.set_by(self._clock.loop, now + self.seconds, self._fire)
            self._in_time[subject] = now + self.seconds

    def stop(self, subject: Subject) -> None:
        self._in_time.pop(subject, None)
        if self._overdue:
            self._overdue.pop(subject, None)

    def close(self) -> None:
        self._timer.cancel()
        self._in_time.clear()
        self._overdue.clear()

    def _fire(self) -> None:
        now = self._clock.now()
        try:
            for subject in _due(self._overdue, now):
                if self._overdue.pop(subject, None) is not None:
                    self._on_given_up(subject)
            for subject in _due(self._in_time, now):
                if self._in_time.pop(subject, None) is not None:
                    self._overdue[subject] = now + LAST_CHANCE
                    self._on_overdue(subject)
        finally:
            for table in self._overdue, self._in_time:
                if (earliest := next(iter(table.values()), inf)) < inf:
                    self._timer.set_by(self._clock.loop, earliest, self._fire)


def _due(table: dict[Subject, float], now: float) -> list[Subject]:
    due = []
    for subject, deadline in table.items():
        if deadline > now + EPSILON:
            break
        due.append(subject)
    return due


class OrphanThread(NamedTuple):
    """A thread that runs on after its attempt was interrupted, since nothing can stop it."""

    outcome: Future[object]  # cancelled, if the thread noticed its cancellation and gave up
    is_whole_job: bool  # so that its outcome can stand for the attempt's
    stack: Callable[[], str]


class OrphanThreads:
    """Lets each such thread keep its worker. Its job ends at once, unless it is to run again."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self.threads: dict[JobRecord, list[OrphanThread]] = {}
        self._deferred: set[JobRecord] = set()
        self._late: dict[JobRecord, Future[object]] = {}
        self._has_begun_closing = False
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status

    def add(self, job: JobRecord, thread: OrphanThread) -> None:
        self.threads.setdefault(job, []).append(thread)
        thread.outcome.add_done_callback(partial(self._thread_ended, job, thread))

    def late_outcome(self, job: JobRecord) -> Future[object] | None:
        """What its thread came to before the job ended. That wins over the interruption."""
        return self._late.pop(job, None)

    def defer_end(self, job: JobRecord) -> bool:
        """Put off the attempt's end until its threads have ended. Returns whether it has any."""
        if job in self.threads:
            self._deferred.add(job)
        return job in self.threads

    def is_deferred(self, job: JobRecord) -> bool:
        return job in self._deferred

    def stop_deferring(self, job: JobRecord) -> bool:
        was_deferred = job in self._deferred
        self._deferred.discard(job)
        return was_deferred

    def keep_worker(self, job: JobRecord) -> bool:
        """Give an ending job's worker to its threads. Returns whether it has any."""
        if job in self.threads:
            self._scheduler.orphan_attempt(job)
        return job in self.threads

    def free_worker(self, job: JobRecord) -> None:
        """Stop waiting for the threads of a job that has ended."""
        del self.threads[job]
        self._core.stuck.cleanup.stop(job)
        self._scheduler.end_orphan(job, self._clock.latest)
        self._status.changed.notify()

    def begin_closing(self, now: float) -> None:
        """Give each thread the time of one clean-up, however long it has had."""
        if self._has_begun_closing:
            return
        self._has_begun_closing = True
        for job in self.threads:
            if job.phase >= SUCCEEDED:
                self._core.stuck.cleanup.stop(job)
                self._core.stuck.cleanup.start(job, now)

    def _thread_ended(self, job: JobRecord, thread: OrphanThread, outcome: Future[object]) -> None:
        has_ended = job.phase >= SUCCEEDED
        counts = not has_ended and thread.is_whole_job and _is_an_outcome(outcome)
        if counts:
            self._late[job] = outcome
        if (threads := self.threads.get(job)) is not None:
            threads.remove(thread)
            if not threads:
                self._last_thread_ended(job)
        if not counts and (outcome.cancelled() or not isinstance(outcome.exception(), EXITS)):
            log_late_error(job.spec.name, outcome)

    def _last_thread_ended(self, job: JobRecord) -> None:
        if job.phase >= SUCCEEDED:
            self._clock.now()
            self.free_worker(job)
            return
        del self.threads[job]
        if self.stop_deferring(job):
            self._core.attempts.finish(job)

    def forget_all(self) -> None:
        for job in list(self.threads):  # a closed loop would never hear of their end
            self.free_worker(job)


def _is_an_outcome(ended: Future[object]) -> bool:
    return not ended.cancelled() and isinstance(ended.exception(), Exception | None)


# At one time. Formatting one for each of 100,000 stuck jobs would itself hold up `close`.
MOST_STACKS: Final = 100


class StuckJobs:
    """Cancels a job again when its clean-up is overdue, then abandons it, and logs both."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._status = core.status
        self.cleanup = CleanupTimer(
            core.clock, core.cleanup_seconds, self._cancel_again, self._give_up
        )
        self._stacks = self._unreported = 0
        self._burst_ends = -inf

    def _cancel_again(self, job: JobRecord) -> None:
        task = self._core.attempts.tasks.get(job)
        if isinstance(task, Storing):
            return  # it has returned, and only waits for the disk
        if task is not None and not task.done():
            if (slot := self._core.attempts.slots.get(job)) is not None:
                slot.cancel()
            else:
                cancel_again(task, self._core.dispatcher_task.is_loop_ending())
            self._report("job is stuck after its cancellation", job, partial(stack_of, task))
        elif job.phase == PREEMPTED and self._core.orphans.is_deferred(job):
            self._core.attempts.let_run_on(job)
        elif self._status.closing:
            self._give_up_threads(job)

    def _give_up(self, job: JobRecord) -> None:
        task = self._core.attempts.tasks.get(job)
        if task is not None and task.done() and not self._core.orphans.is_deferred(job):
            self._clock.loop.call_soon(self._abandon, job)  # after its worker has seen that
        else:
            self._abandon(job)

    def _abandon(self, job: JobRecord) -> None:
        task = self._core.attempts.tasks.get(job)
        is_slot = job in self._core.attempts.slots  # whose task is not ours to get rid of
        if task is not None and (is_slot or not task.done()) and job.phase > RUNNING:
            self._end_slots_in(job)
            self._core.attempts.abandon(job)
            if not is_slot:
                abandon(task, job.spec.name, self._core.dispatcher_task.is_loop_ending())
            self._report("job was abandoned", job, partial(stack_of, task))
        elif self._core.orphans.is_deferred(job):
            self._core.attempts.abandon(job)
        self._give_up_threads(job)

    def _end_slots_in(self, job: JobRecord) -> None:
        """Free the workers that a stuck job's task holds through slots."""
        attempts = self._core.attempts
        for inner in self._core.nesting.awaited_by(job):
            if inner in attempts.slots and attempts.tasks.get(inner) is attempts.tasks[job]:
                self._end_slots_in(inner)
                inner.outcome = BY_CALLER
                self._core.scheduler.interrupt(inner, CANCELLING, self._clock.now())
                attempts.abandon(inner)

    def _give_up_threads(self, job: JobRecord) -> None:
        """Log an ended job's threads. Only a closing pool takes their worker back."""
        threads = self._core.orphans.threads.get(job)
        if threads and job.phase >= SUCCEEDED:
            event = "thread has outlived its job, and keeps its worker"
            if self._status.closing:
                event = "pool closes while a thread is stuck"
                self._core.orphans.free_worker(job)
            self._report(event, job, threads[0].stack)

    def _report(self, event: str, job: JobRecord, stack: Callable[[], str]) -> None:
        if self._clock.latest >= self._burst_ends:
            self._stacks, self._burst_ends = 0, self._clock.latest + LAST_CHANCE / 2
        self._stacks += 1
        if self._stacks <= MOST_STACKS:
            names = {"job": job.spec.name, "pool": self._core.name, "lane": job.spec.lane_name}
            log.error(event, **names, cleanup=self.cleanup.seconds, stack=stack())
            return
        if not self._unreported:
            self._clock.loop.call_soon(self._report_the_rest)
        self._unreported += 1

    def _report_the_rest(self) -> None:
        count, self._unreported = self._unreported, 0
        log.error("more jobs are stuck", jobs=count, pool=self._core.name)
