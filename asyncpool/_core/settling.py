"""The one way that a job ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncpool._base.log import EXITS, guarded, raise_
from asyncpool._base.numbers import EPSILON
from asyncpool._core.meter import Meter
from asyncpool._core.record import POOL_CLOSED, Cancellation, JobRecord
from asyncpool._scheduling.entry import CANCELLED, FAILED

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


# It runs while the job is settled, so it must neither raise nor call user code.
Watcher: TypeAlias = Callable[[JobRecord], object]


class Watchers:
    """Holds the pool's own callbacks for the end of each job."""

    def __init__(self) -> None:
        # Most jobs have one at most, which is not worth a dict of its own.
        self.by_job: dict[JobRecord, Watcher | dict[Watcher, None]] = {}

    def add(self, job: JobRecord, watcher: Watcher) -> None:
        known = self.by_job.setdefault(job, watcher)
        if known is watcher:
            return
        if isinstance(known, dict):
            known[watcher] = None
        else:
            self.by_job[job] = {known: None, watcher: None}

    def discard(self, job: JobRecord, watcher: Watcher) -> None:
        known = self.by_job.get(job)
        if known is watcher:
            del self.by_job[job]
        elif isinstance(known, dict):
            known.pop(watcher, None)

    def all(self) -> list[Watcher]:
        groups = [known if isinstance(known, dict) else [known] for known in self.by_job.values()]
        return [watcher for group in groups for watcher in group]

    def is_awaited(self, job: JobRecord) -> bool:
        """Whether somebody waits for it. A watcher that only listens has `waits` set to False."""
        known = self.by_job.get(job)
        if known is None:
            return False
        watchers = known if isinstance(known, dict) else [known]
        return any(getattr(watcher, "waits", True) for watcher in watchers)

    def notify(self, job: JobRecord) -> None:
        known = self.by_job.pop(job, None)
        if isinstance(known, dict):
            for watcher in known:
                watcher(job)
        elif known is not None:
            known(job)


class Settler:
    """Ends jobs. It updates all state and wakes every waiter before it logs or calls user code."""

    def __init__(self, core: PoolCore, on_done: Callable[[Any], object] | None) -> None:
        self._core = core
        # Of the jobs that wait for a retry.
        self.last_errors: dict[JobRecord, BaseException] = {}
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status
        self._on_done = on_done
        self._afterwards: deque[Callable[[], object]] = deque()
        self._exited_loop: object = None
        self._waking = 0  # above 1 when a watcher settles other jobs, as a group that fails does

    def afterwards(self, call: Callable[[], object]) -> None:
        """Put off logging or user code until the next `settle` or `requeue` has done its work."""
        self._afterwards.append(call)

    def settle(self, job: JobRecord, phase: int, outcome: object, now: float) -> None:
        self._scheduler.remove(job, phase, now)
        job.finished_at = now
        job.outcome = self._own_cancellation(job, outcome) if phase == CANCELLED else outcome
        if job.spec.unique is not None:
            self._core.shared.forget(job)
        meter = self._core.meters[job.spec.lane]
        meter.ended[phase] += 1
        if meter.target is not None and phase != CANCELLED:
            self._judge(job, meter, meter.target, now)

        if not self._scheduler.unfinished:
            self._status.changed.notify()
            self._core.unread.pool_fell_idle()
        if self._core.watchers.by_job:
            self._waking += 1
            try:
                self._core.watchers.notify(job)
            finally:
                self._waking -= 1

        if self._on_done is not None:
            self._afterwards.append(partial(guarded, "on_done", self._on_done, job.handle))
        job.fn = job.context = job.handle = None
        if self._afterwards:
            self._catch_up()

    def fail(self, job: JobRecord, phase: int, error: BaseException, now: float) -> None:
        self.settle(job, phase, self._core.unread.failure(job, error), now)

    def requeue(self, job: JobRecord, wait: float, error: BaseException | None, now: float) -> None:
        """Have the job run again in `wait` seconds, unless the pool is past running any."""
        if error is not None:
            self.last_errors[job] = error
        if self._status.draining:
            self._scheduler.requeue(job, wait, now)
            self._catch_up()
        else:
            self.settle(job, CANCELLED, POOL_CLOSED, now)

    def _own_cancellation(self, job: JobRecord, why: object) -> Cancellation:
        """The job's `Cancellation`: a shared one, unless something of it could go unread."""
        assert isinstance(why, Cancellation)
        if job in self.last_errors:
            why = Cancellation(
                why.reason, self._core.unread.failure(job, self.last_errors.pop(job))
            )
        if why.reason is None or self._core.watchers.is_awaited(job):
            return why
        own = Cancellation(why.reason, why.cause)
        self._core.unread.add_cancellation(own)
        return own

    def _judge(self, job: JobRecord, meter: Meter, target: float, now: float) -> None:
        took = now - job.submitted_at - job.spec.delay
        report = meter.judge(job.phase <= FAILED and took <= target + EPSILON, now)
        if report is not None:
            self._afterwards.append(report)

    def _catch_up(self) -> None:
        while self._afterwards and not self._waking:
            try:
                self._afterwards.popleft()()
            except EXITS as error:  # raised here, it would cut short whatever settles these jobs
                self._exit_soon(error)

    def _exit_soon(self, error: BaseException) -> None:
        """A hook may exit at every job, and a second exit would cut every clean-up short."""
        loop = self._clock.loop
        if loop is not self._exited_loop or isinstance(error, KeyboardInterrupt):
            self._exited_loop = loop
            loop.call_soon(raise_, error)
