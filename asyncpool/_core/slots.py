"""A job whose one attempt is a block in its caller's own task."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Token
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final

from asyncpool._base import checks
from asyncpool._base.functions import noop
from asyncpool._base.hooks import Attempt, Wrapped, with_own_error
from asyncpool._base.settings import SlotOptions
from asyncpool._base.waiting import wake
from asyncpool._core.control import JobWait
from asyncpool._core.factory import JobFactory
from asyncpool._core.job import Job
from asyncpool._core.record import (
    CURRENT,
    OUTER,
    JobRecord,
    enclosing_jobs,
    failure_of,
    interruption_of,
)
from asyncpool._scheduling.entry import NEW, RUNNING, SUCCEEDED

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

_OPTIONS: Final = frozenset(SlotOptions.__annotations__)


def slot() -> None:
    """Stands in for the job's function, and so gives it its name."""


class Slot:
    """What `pool.slot()` returns. It interrupts its block the way that `asyncio.timeout` does."""

    # Defaults on the class, as one of these is made for each job.
    _job: JobRecord
    _task: asyncio.Task[Any]
    _wait: JobWait | None = None  # which keeps an outer job parked until the block ends
    _free_worker: Callable[[None], object] = staticmethod(noop)
    _attempt: Attempt | None = None
    _wrapped: Wrapped | None = None
    _tokens: tuple[Token[Any], ...] = ()
    _was_entered = _is_inside = False
    _cancels = 0  # of the task, by us
    _cancelling = 0  # by others, before the block

    def __init__(self, core: PoolCore, factory: JobFactory, options: SlotOptions) -> None:
        if options and not options.keys() <= _OPTIONS:
            advice = "a slot runs once, in your own task: for the other options, use limit or run"
            checks.unknown_option(min(options.keys() - _OPTIONS), _OPTIONS, advice)
        self._core = core
        self._factory = factory
        self._options = options

    async def __aenter__(self) -> Job[None]:
        core, task = self._core, asyncio.current_task()
        if self._was_entered or task is None:
            raise RuntimeError("a slot is entered once: write `async with pool.slot():` each time")
        self._was_entered, self._task = True, task
        job = self._job = self._factory.make_with(slot, (), self._options)
        core.attempts.slots[job] = self
        try:
            handle = core.admission.submit(job, "obey", None)
            if not isinstance(handle, Job):
                handle = await handle
            self._wait = core.control.begin_wait(job)
            if job.phase < RUNNING:
                await self._wait.finished
        except BaseException:
            self._end(asyncio.CancelledError(), is_interrupted=False)
            raise
        if job.phase != RUNNING:  # it ended in the queue, or in the step in which it started
            self._end(None, is_interrupted=True)
            handle.result()
        self._begin_block(job)
        self._handle: Job[None] = handle
        return handle

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        job, task, self._is_inside = self._job, self._task, False
        for _ in range(self._cancels):
            task.uncancel()
        if error is None:  # a block that swallowed our cancellation in time has succeeded
            is_interrupted = job.phase >= SUCCEEDED or (job.phase > RUNNING and not self._cancels)
        else:
            is_ours = self._cancels > 0 and task.cancelling() <= self._cancelling
            is_interrupted = is_ours and isinstance(error, asyncio.CancelledError)
        try:
            self._end_block(job, error, is_interrupted)
        finally:
            self._end(error, is_interrupted)
        handle = self._handle
        del self._handle
        if is_interrupted and (ending := handle.exception()) is not None:
            raise ending from error
        if error is not None and (failure := failure_of(job)) and failure.error is error:
            failure.read()  # the caller gets it

    def grant(
        self, free_worker: Callable[[Any], object], attempt: Attempt | None
    ) -> asyncio.Future[Any]:
        """Let the caller in, now that it has a worker. Returns its task."""
        self._free_worker, self._attempt = free_worker, attempt
        if self._wait is not None:
            wake(self._wait.finished)
        return self._task

    def cancel(self) -> None:
        """Interrupt the block. `__aenter__` sees for itself what happens before that."""
        if getattr(self._task.get_coro(), "cr_running", True):
            # It may leave the block before it next waits, and no cancellation must follow it out.
            self._task.get_loop().call_soon(self._cancel_task)
        else:
            self._cancel_task()

    def _cancel_task(self) -> None:
        if self._is_inside:
            self._cancels += self._task.cancel()

    def _begin_block(self, job: JobRecord) -> None:
        self._is_inside, self._cancelling = True, self._task.cancelling()
        if CURRENT.get() is not None:
            self._tokens = (OUTER.set([j for j in enclosing_jobs() if j.phase < SUCCEEDED]),)
        self._tokens += (CURRENT.set(job),)
        if self._attempt is not None:
            self._wrapped = Wrapped("wrapper", self._core.hooks.wrappers, self._attempt)

    def _end_block(self, job: JobRecord, error: BaseException | None, is_interrupted: bool) -> None:
        if (wrapped := self._wrapped) is not None:
            is_own = isinstance(error, Exception)
            is_cancelled = is_interrupted or (error is not None and not is_own)
            seen = interruption_of(job) if is_cancelled else error
            with_own_error(error if is_own else None, lambda: wrapped.exit(seen))
        for token in self._tokens:
            try:
                token.var.reset(token)
            except ValueError:
                pass  # another task is closing the generator that the block is in
        self._tokens = ()

    def _end(self, error: BaseException | None, is_interrupted: bool) -> None:
        """End the job, wherever it has got to."""
        job, attempts = self._job, self._core.attempts
        del self._job  # it may hold the error, whose traceback holds this object
        if self._task.get_loop().is_closed():
            return  # the collector is closing the task's coroutine
        try:
            if NEW < job.phase < RUNNING:
                self._core.canceller.drop_caller(job)
            elif RUNNING <= job.phase < SUCCEEDED and is_interrupted:
                attempts.abandon(job)
            elif RUNNING <= job.phase < SUCCEEDED:
                attempts.finish_slot(job, error)
        finally:
            del attempts.slots[job]
            if self._wait is not None:
                self._wait.end()
                self._wait = None
        self._free_worker(None)
