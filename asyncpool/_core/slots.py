"""A job whose one attempt is a block in its caller's own task."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Token
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from asyncpool._base import checks
from asyncpool._base.functions import noop
from asyncpool._base.hooks import Attempt, Wrapped, with_own_error
from asyncpool._base.settings import SlotOptions
from asyncpool._base.tasks import forget_sleep
from asyncpool._core.admission import Submitted
from asyncpool._core.callers import enclosing_jobs
from asyncpool._core.control import JobWait
from asyncpool._core.factory import JobFactory
from asyncpool._core.job import Job
from asyncpool._core.record import (
    CURRENT,
    JobRecord,
    core_of,
    failure_of,
    interruption_of,
)
from asyncpool._scheduling.entry import NEW, RUNNING, SUCCEEDED

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

_OPTIONS: Final = frozenset(SlotOptions.__annotations__)

_current_task: Final = asyncio.current_task
_current: Final = CURRENT.get
_set_current: Final = CURRENT.set


def slot() -> None:
    """Stands in for the job's function, and so gives it its name."""


class SlotHolder:
    """Takes one caller through a slot. It interrupts the block as `asyncio.timeout` does."""

    def __init__(self, core: PoolCore, factory: JobFactory, options: Any) -> None:
        if options and not options.keys() <= _OPTIONS:
            advice = "a slot runs once, in your own task: for the other options, use limit or run"
            checks.unknown_option(min(options.keys() - _OPTIONS), _OPTIONS, advice)
        self.outer: JobRecord | None = None  # the job or the slot that the block is in
        self._core = core
        self._factory = factory
        self._options = options
        self._task: Any = None
        self._job: JobRecord | None = None
        self._handle: Job[None] | None = None
        self._wait: JobWait | None = None  # which keeps an outer job parked until the block ends
        self._free_worker: Callable[[None], object] = noop
        self._attempt: Attempt | None = None
        self._wrapped: Wrapped | None = None
        self._token: Token[JobRecord | None] | None = None
        self._was_entered = self._is_inside = False
        self._cancels = 0  # of the task, by us
        self._cancelling = 0  # by others, before the block

    # For the caller, in this order

    def make_job(self) -> None:
        if self._was_entered:
            raise RuntimeError("a slot is entered once: write `async with pool.slot():` each time")
        self._was_entered, self._task = True, _current_task()
        job = self._job = self._factory.make_with(slot, (), self._options)
        self._core.attempts.slots[job] = self

    def submit(self) -> Submitted:
        return self._core.admission.submit(self._record(), "obey", None)

    def begin_wait(self, handle: Job[None]) -> asyncio.Future[None] | None:
        """Returns what to await, unless the job has started or ended already."""
        job, self._handle = self._record(), handle
        wait = self._wait = self._core.control.begin_wait(job)
        return wait.finished if job.phase < RUNNING else None

    def give_up(self) -> None:
        self._end(asyncio.CancelledError(), False)

    def enter(self) -> bool:
        """Begin the block, unless the job has ended in the queue, or as it started."""
        job = self._record()
        if job.phase != RUNNING:
            self._end(None, True)
            return False
        self._is_inside, self._cancelling = True, self._task.cancelling()
        self.outer, self._token = _current(), _set_current(job)
        if self._attempt is not None:
            self._wrapped = Wrapped("wrapper", self._core.hooks.wrappers, self._attempt)
        return True

    def leave(self, error: BaseException | None) -> BaseException | None:
        """End the block. Returns the error to raise in place of `error`, if we interrupted it."""
        job, handle, self._is_inside = self._record(), self._handle, False
        for _ in range(self._cancels):
            self._task.uncancel()
        if error is None:  # a block that swallowed our cancellation in time has succeeded
            is_interrupted = job.phase >= SUCCEEDED or (job.phase > RUNNING and not self._cancels)
        else:
            is_ours = self._cancels > 0 and self._task.cancelling() <= self._cancelling
            is_interrupted = is_ours and isinstance(error, asyncio.CancelledError)
        try:
            self._unwrap(job, error, is_interrupted)
        finally:
            self._end(error, is_interrupted)
        if is_interrupted and handle is not None:
            if error is not None:
                forget_sleep(error)
            return handle.exception()
        failure = None if error is None else failure_of(job)
        if failure is not None and failure.error is error:
            failure.read()  # the caller gets it
        return None

    # For the pool

    def grant(self, free_worker: Callable[[Any], object], attempt: Attempt | None) -> Any:
        """Let the caller in, now that it has a worker. Returns its task."""
        self._free_worker, self._attempt = free_worker, attempt
        if self._wait is not None and not self._wait.finished.done():
            self._wait.finished.set_result(None)
        return self._task

    def interrupt(self) -> None:
        """Cancel the block, unless it is cleaning up for a job around it, which that would cut."""
        is_cancelled = self._task.cancelling() > self._cancelling
        if not (is_cancelled and any(job.phase > RUNNING for job in self._jobs_around())):
            self.cancel()

    def cancel(self) -> None:
        """Cancel the block. `enter` sees for itself what happens before that."""
        if getattr(self._task.get_coro(), "cr_running", True):
            # It may leave the block before it next waits, and no cancellation must follow it out.
            self._task.get_loop().call_soon(self._cancel_task)
        else:
            self._cancel_task()

    def _cancel_task(self) -> None:
        if self._is_inside and self._task.cancel():
            self._cancels += 1

    def _jobs_around(self) -> list[JobRecord]:
        """Those that have the same task."""
        jobs = enclosing_jobs(self.outer) if self.outer is not None else []
        return [job for job in jobs if core_of(job).attempts.tasks.get(job) is self._task]

    def _record(self) -> JobRecord:
        assert self._job is not None
        return self._job

    def _unwrap(self, job: JobRecord, error: BaseException | None, is_interrupted: bool) -> None:
        if self._wrapped is not None:
            own = error if isinstance(error, Exception) else None
            seen = interruption_of(job) if is_interrupted or error is not own else own
            with_own_error(own, partial(self._wrapped.exit, seen))
        token, self._token = self._token, None
        if token is not None:
            try:
                CURRENT.reset(token)
            except ValueError:
                pass  # another task is closing the generator that the block is in

    def _end(self, error: BaseException | None, is_interrupted: bool) -> None:
        """End the job, wherever it has got to."""
        job, attempts, loop = self._record(), self._core.attempts, self._task.get_loop()
        # They may hold an error, whose traceback holds us.
        self._job = self._handle = self._task = self.outer = None
        if loop.is_closed():
            return  # the collector is closing the task's coroutine
        del attempts.slots[job]
        if NEW < job.phase < RUNNING:
            self._core.canceller.drop_caller(job)
        elif RUNNING <= job.phase < SUCCEEDED:
            if is_interrupted:
                attempts.abandon(job)
            else:
                attempts.finish_slot(job, error)
        if self._wait is not None:
            self._wait.end()
            self._wait = None
        self._free_worker(None)
