"""Threads that go on after their attempt was interrupted, since nothing can stop them."""

from asyncio import Future
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from asyncpool._base.detached import log_late_error
from asyncpool._base.log import EXITS
from asyncpool._base.nobody import nobody
from asyncpool._core.cleanup import CleanupClock
from asyncpool._core.clock import Clock
from asyncpool._core.record import JobRecord
from asyncpool._core.status import PoolStatus
from asyncpool._scheduling.phases import SUCCEEDED
from asyncpool._scheduling.scheduler import Scheduler


class Straggler(NamedTuple):
    outcome: Future[object]  # cancelled, if the thread noticed its cancellation and gave up
    is_whole_job: bool  # so that its outcome can stand for the attempt's
    stack: Callable[[], str]


class Lingering:
    """A straggler keeps its attempt's worker. Its job ends at once, unless it is to run again."""

    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        cleanup: CleanupClock[JobRecord],
    ) -> None:
        self.threads: dict[JobRecord, list[Straggler]] = {}
        self.on_released: Callable[[JobRecord], object] = nobody  # a held job's threads have ended
        self._held: set[JobRecord] = set()
        self._late: dict[JobRecord, Future[object]] = {}
        self._has_begun_closing = False
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._cleanup = cleanup
        clock.on_leaving_loop.append(self._forget_all)

    def add(self, job: JobRecord, thread: Straggler) -> None:
        self.threads.setdefault(job, []).append(thread)
        thread.outcome.add_done_callback(partial(self._thread_ended, job, thread))

    def late_outcome(self, job: JobRecord) -> Future[object] | None:
        """What its thread came to before the job ended. That wins over the interruption."""
        return self._late.pop(job, None)

    def hold_for_threads(self, job: JobRecord) -> bool:
        """Returns whether there are any, and so whether `on_released` will be called."""
        if job in self.threads:
            self._held.add(job)
        return job in self.threads

    def is_held(self, job: JobRecord) -> bool:
        return job in self._held

    def stop_holding(self, job: JobRecord) -> bool:
        was_held = job in self._held
        self._held.discard(job)
        return was_held

    def keep_worker(self, job: JobRecord) -> bool:
        """Call this as a job ends. Returns whether a thread takes its worker over."""
        if job in self.threads:
            self._scheduler.linger(job)
        return job in self.threads

    def free_worker(self, job: JobRecord) -> None:
        """Stop waiting for the threads of a job that has ended."""
        del self.threads[job]
        self._cleanup.stop(job)
        self._scheduler.end_lingering(job, self._clock.latest)
        self._status.changed.notify()

    def begin_closing(self, now: float) -> None:
        """However long a thread has had, closing waits for it for the time of one clean-up."""
        if self._has_begun_closing:
            return
        self._has_begun_closing = True
        for job in self.threads:
            if job.phase >= SUCCEEDED:
                self._cleanup.stop(job)
                self._cleanup.start(job, now)

    def _thread_ended(self, job: JobRecord, thread: Straggler, outcome: Future[object]) -> None:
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
        if self.stop_holding(job):
            self.on_released(job)

    def _forget_all(self) -> None:
        for job in list(self.threads):  # a closed loop would never hear of their end
            self.free_worker(job)


def _is_an_outcome(ended: Future[object]) -> bool:
    return not ended.cancelled() and isinstance(ended.exception(), Exception | None)
