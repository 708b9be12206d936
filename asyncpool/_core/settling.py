"""The one way that a job ends."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpool._base.log import guarded
from asyncpool._base.timing import EPSILON
from asyncpool._core.clock import Clock
from asyncpool._core.failure import Failure, Failures
from asyncpool._core.meter import Meter
from asyncpool._core.record import JobRecord
from asyncpool._core.sharing import SharedJobs
from asyncpool._core.status import POOL_CLOSED, PoolStatus
from asyncpool._core.watchers import Watchers
from asyncpool._scheduling.phases import CANCELLED, FAILED
from asyncpool._scheduling.scheduler import Scheduler


class Settler:
    """Updates all state and wakes every waiter. Only then does it log, or call user code."""

    def __init__(
        self,
        pool_name: str,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        meters: list[Meter],
        watchers: Watchers,
        shared: SharedJobs,
        on_done: Callable[[Any], object] | None,
    ) -> None:
        self._pool_name = pool_name
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._meters = meters
        self._watchers = watchers
        self._shared = shared
        self._on_done = on_done
        self._failures = Failures()
        self._afterwards: deque[Callable[[], object]] = deque()
        self._waking = 0  # above 1 when a watcher settles other jobs, as a group that fails does

    def afterwards(self, call: Callable[[], object]) -> None:
        """Put off logging or user code until the next `settle` or `requeue` has done its work."""
        self._afterwards.append(call)

    def settle(self, job: JobRecord, phase: int, outcome: object, now: float) -> None:
        self._scheduler.remove(job, phase, now)
        job.finished_at = now
        job.outcome = outcome
        if job.spec.unique is not None:
            self._shared.forget(job)
        meter = self._meters[job.spec.lane]
        meter.ended[phase] += 1
        if meter.target is not None and phase != CANCELLED:
            self._judge(job, meter, meter.target, now)

        if not self._scheduler.unfinished:
            self._status.changed.notify()
        if self._watchers.by_job:
            self._waking += 1
            try:
                self._watchers.notify(job)
            finally:
                self._waking -= 1

        if self._on_done is not None:
            self._afterwards.append(partial(guarded, "on_done", self._on_done, job.handle))
        job.fn = job.context = job.handle = None
        if self._afterwards:
            self._catch_up()

    def fail(self, job: JobRecord, phase: int, error: BaseException, now: float) -> None:
        spec = job.spec
        failure = Failure(
            error, job=spec.name, pool=self._pool_name, lane=spec.lane_name, attempts=job.attempts
        )
        self._failures.add(failure)
        self.settle(job, phase, failure, now)

    def requeue(self, job: JobRecord, wait: float, now: float) -> None:
        """Have the job run again in `wait` seconds, unless the pool is past running any."""
        if self._status.draining:
            self._scheduler.requeue(job, wait, now)
            self._catch_up()
        else:
            self.settle(job, CANCELLED, POOL_CLOSED, now)

    def report_unread_failures(self) -> None:
        self._failures.report_unread()

    def _judge(self, job: JobRecord, meter: Meter, target: float, now: float) -> None:
        took = now - job.submitted_at - job.spec.delay
        log = meter.judge(job.phase <= FAILED and took <= target + EPSILON, now)
        if log is not None:
            self._afterwards.append(log)

    def _catch_up(self) -> None:
        """Make every call that was put off, even if one raises, as a broken log handler does."""
        wants_to_exit = None
        while self._afterwards and not self._waking:
            try:
                self._afterwards.popleft()()
            except Exception as error:
                event = {"message": "asyncpool could not log an event", "exception": error}
                self._clock.loop.call_exception_handler(event)
            except BaseException as error:
                wants_to_exit = error
        if wants_to_exit is not None:
            raise wants_to_exit
