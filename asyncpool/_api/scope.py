"""What `group`, `map` and `as_completed` share: a set of jobs that must not outlive a block."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from asyncpool._base.log import EXITS
from asyncpool._base.numbers import Number
from asyncpool._base.timers import Timer
from asyncpool._base.waiting import Notifier
from asyncpool._core.admission import Submitted, WhenFull
from asyncpool._core.blocked import SubmitGate
from asyncpool._core.job import Job, handle_of, record_of
from asyncpool._core.nesting import Parking, Waiter, current_waiter, waits_for_itself
from asyncpool._core.record import Cancellation, JobRecord, failure_of
from asyncpool._core.settling import Watcher
from asyncpool._core.unread import ErrorReader
from asyncpool._scheduling.entry import CANCELLED, RUNNING, SUCCEEDED, SUSPENDED

if TYPE_CHECKING:
    from asyncpool._api.progress import ProgressBar
    from asyncpool._core.pool import PoolCore

# Told of each job that ends, and how many times it was submitted: above once through `unique`.
OnAnyEnd: TypeAlias = Callable[[Job[Any], int], None]
OnBadEnd: TypeAlias = Callable[[Job[Any]], None]  # told of those that `has_failed`


class Scope:
    """Owns the jobs of a group or a stream, and stops them when its block is left."""

    def __init__(self, core: PoolCore, progress: ProgressBar | None) -> None:
        self._core = core
        self.pending: dict[JobRecord, int] = {}  # and how many times each was submitted
        self.owner: JobRecord | None = None  # the job of this pool that runs the block, if any
        self.changed = Notifier()
        self._progress = progress
        self.is_open = False  # between entering and having left
        self.is_cancelled = False
        self.keeps_results = False  # so a running job is worth its grace, however the block ends
        self.submitting = 0  # submissions that still wait
        self._clock = core.clock
        self._status = core.status
        self._gate = SubmitGate()
        self._parkings: dict[JobRecord, Parking | None] = {}
        self._waiter: Waiter | None = None  # how the owner waits
        self._in_grace: dict[JobRecord, int] = {}  # pending, and not yet given up
        self._grace_timer = Timer()
        self._reader = ErrorReader()
        self._entered = self._leaving = self._is_exiting = False
        # Only while it is open: they are cycles, which would put off logging unread failures.
        self._watcher: Watcher | None = None
        self._on_any_end: OnAnyEnd | None = None
        self._on_bad_end: OnBadEnd | None = None

    def enter(self, on_any_end: OnAnyEnd | None, on_bad_end: OnBadEnd | None) -> None:
        if self._entered:
            raise RuntimeError("this block has been entered already: make a new one")
        self._clock.bind()
        self._entered = self.is_open = True
        self._watcher, self._on_any_end, self._on_bad_end = self._on_settled, on_any_end, on_bad_end
        self.owner = self._core.nesting.caller()
        if self.owner is not None:
            self.pending = OrderedDict()  # whose oldest is quick to find
        if self._progress is not None:
            self._progress.start()

    def begin_leaving(self) -> None:
        self._leaving = True
        self._status.leaving.add(self.changed)
        if self.owner is not None:
            self._waiter = current_waiter()
            self._park_on_all()

    def is_over(self) -> bool:
        # A signal may have cut a submission short, which then stays counted.
        is_busy = self.pending or (self.submitting and not self._is_exiting)
        return self._status.is_over or not is_busy

    def close(self) -> None:
        self.unpark()
        self._status.leaving.discard(self.changed)
        self._grace_timer.cancel()
        self.is_open = self._reader.is_reading = False
        self._in_grace.clear()
        self._waiter = None
        self._watcher = self._on_any_end = self._on_bad_end = None
        if self._progress is not None:
            self._progress.stop()

    def submit(self, job: JobRecord, when_full: WhenFull) -> Submitted:
        """Submit a job and make it ours. If it has to wait, go on with `until_accepted`."""
        self._check_taking_jobs()
        submitted = self._core.admission.submit(job, when_full, self._gate)
        return self.take_in(submitted) if isinstance(submitted, Job) else submitted

    def begin_waiting_submission(self) -> None:
        self.submitting += 1

    def take_in(self, handle: Job[Any]) -> Job[Any]:
        was_cancelled = self.is_cancelled
        self._adopt(handle)
        if was_cancelled:  # as the submitter was let in, or by the drop of a job to make room
            self._give_up(record_of(handle), 1)
            self._gate.check_open()
        return handle

    def take_reused(self, handle: Job[Any]) -> None:
        """Count a job that a journal has finished, and which the pool never sees."""
        if self._progress is not None:
            self._progress.count_reuse()
        self._finished(record_of(handle), handle, 1)

    def end_waiting_submission(self) -> None:
        self.submitting -= 1
        while self._gate.late_starters:
            late = self._gate.late_starters.pop()
            if late.phase < SUCCEEDED:
                self._adopt(handle_of(late))
        if self._leaving:
            self.changed.notify()

    def submit_nowait(self, job: JobRecord) -> Job[Any]:
        self._check_taking_jobs()
        return self.take_in(self._core.admission.submit_nowait(job))

    def hand_over(self, handle: Job[Any]) -> None:
        """Leave a finished job to the user, who may or may not read it."""
        _set_reader(record_of(handle), None)

    def cancel_jobs(self) -> None:
        """Cancel our jobs. One that others share lives on, and is no longer waited for."""
        if not self.is_cancelled:
            self._stop(self._grace_after(None))

    def cancel_at_once(self) -> None:
        if not self.is_cancelled:
            self._stop(0.0)
        self._end_grace()

    def interrupt(self, error: BaseException) -> None:
        """Cancel the jobs. A first cancellation lets the running ones have the pool's grace."""
        self._is_exiting = self._is_exiting or isinstance(error, EXITS)
        if not self.is_cancelled:
            self._stop(self._grace_after(error))
        elif is_cancellation(error) or not self.keeps_results:
            self._end_grace()

    def park_on_next(self, job: JobRecord, any_will_do: bool) -> None:
        """Await only this job, since awaiting all would put a long map ahead of urgent work."""
        self._waiter = current_waiter(self.pending if any_will_do else ())
        self._park_on(job)
        if self._core.nesting.is_held_up(job):
            self._park_on_all()  # something else holds that one back, and no other could start

    def unpark(self) -> None:
        while self._parkings:
            parking = self._parkings.popitem()[1]
            if parking is not None:
                parking.end()

    def _grace_after(self, error: BaseException | None) -> float | None:
        # A job that the pool interrupts has had its grace, or gets none. So it is for its block.
        if self.owner is not None and self.owner.phase > RUNNING:
            return 0.0
        if error is not None and is_cancellation(error):
            return self._core.grace.left_after(error)
        return self._core.grace.seconds if self.keeps_results else 0.0

    def _stop(self, grace: float | None) -> None:
        self.is_cancelled = True
        self._gate.close()
        for job, times in list(self.pending.items()):
            if job.phase >= SUCCEEDED:
                self.pending.pop(job, None)  # a signal may have kept us from being told
            elif grace != 0 and job.phase >= SUSPENDED:
                self._core.control.forbid_retry(job, times)
                self._in_grace[job] = times
            else:
                self._give_up(job, times)
        if grace and self._in_grace:
            self._grace_timer.set(grace, self._end_grace)

    def _end_grace(self) -> None:
        while self._in_grace:
            job, times = self._in_grace.popitem()
            self._give_up(job, times)

    def _check_taking_jobs(self) -> None:
        if not self.is_open:
            raise RuntimeError("a group takes jobs only inside `async with pool.group() as group`")
        if self.is_cancelled:
            self._gate.check_open()

    def _adopt(self, handle: Job[Any]) -> Job[Any]:
        job = record_of(handle)
        if self._progress is not None:
            self._progress.count_submission()
        if job.spec.unique is not None:
            if job is self.owner:
                self._core.control.drop_caller(job)
                raise waits_for_itself("a block that it is a job of")
            self._core.control.add_share(job)
            if job in self.pending:
                self.pending[job] += 1
                return handle
        if job.phase >= SUCCEEDED:
            self._finished(job, handle, 1)
            return handle
        assert self._watcher is not None
        self._core.watchers.add(job, self._watcher)  # first, in case a signal comes between the two
        self.pending[job] = 1
        if self._leaving:
            self._park_on(job)
        return handle

    def _give_up(self, job: JobRecord, times: int) -> None:
        for _ in range(times):
            if self._core.control.drop_share(job):
                return
        assert self._watcher is not None
        self._core.watchers.discard(job, self._watcher)
        del self.pending[job]
        parking = self._parkings.pop(job, None)
        if parking is not None:
            parking.end()
        self.changed.notify()

    def _on_settled(self, job: JobRecord) -> None:
        if self._parkings:
            self._parkings.pop(job, None)
        if self._in_grace:
            self._in_grace.pop(job, None)
        self._finished(job, cast("Job[Any]", job.handle), self.pending.pop(job, 0))

    def _finished(self, job: JobRecord, handle: Job[Any], times: int) -> None:
        if self._progress is not None and job.phase != CANCELLED:
            self._progress.advance(times, failed=job.phase != SUCCEEDED)
        if self._on_any_end is not None:
            self._on_any_end(handle, times)
        if job.phase != SUCCEEDED and has_failed(handle):
            _set_reader(job, self._reader)
            if self._on_bad_end is not None:
                self._on_bad_end(handle)
        if self.changed.waiters:
            self.changed.notify()

    def _park_on(self, job: JobRecord) -> None:
        if self.owner is not None and job not in self._parkings:
            self._parkings[job] = self._core.nesting.park(job, self.owner, self._waiter)

    def _park_on_all(self) -> None:
        if self.owner is not None:
            # The newest wait is served first, so the most urgent job is awaited last.
            for job in sorted(self.pending, key=_urgency, reverse=True):
                self._park_on(job)


def is_cancellation(error: BaseException | None) -> bool:
    return isinstance(error, (asyncio.CancelledError, *EXITS))


def has_failed(handle: Job[Any]) -> bool:
    """Whether its work was not done. A cancellation counts, unless a caller asked for it."""
    job = record_of(handle)
    if job.phase == CANCELLED and isinstance(job.outcome, Cancellation):
        return job.outcome.reason is not None
    return job.phase != SUCCEEDED


def errors_of(failed: list[Job[Any]]) -> dict[int, BaseException]:
    """Read these jobs' errors. They are keyed by identity, as several jobs may share one."""
    return {id(error): error for error in map(Job.exception, failed) if error is not None}


def _set_reader(job: JobRecord, reader: ErrorReader | None) -> None:
    failure = failure_of(job)
    if failure is not None:
        failure.reader = reader


def _urgency(job: JobRecord) -> tuple[Number, int]:
    return job.rank, job.sequence
