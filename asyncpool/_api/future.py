"""A job as synchronous code holds it."""

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

from asyncpool._base.errors import JobCancelled
from asyncpool._core.failure import Reader
from asyncpool._core.job import Job, JobState, record_of
from asyncpool._core.record import failure_of

T = TypeVar("T")


def refuse_to_block(loop: asyncio.AbstractEventLoop, call: str) -> None:
    if asyncio._get_running_loop() is loop:
        raise RuntimeError(
            f"{call} would block the pool's own event loop: "
            "in async code, await pool.run(...) or asyncio.wrap_future(future)"
        )


class JobFuture(Future[T]):
    """It stays pending until its job ends, so that `cancel` works on a running job too."""

    def __init__(self, loop: asyncio.AbstractEventLoop, job: Job[T], reader: Reader) -> None:
        super().__init__()
        self.job = job
        self._loop = loop
        self._reader = reader
        self._is_resolved = False

    def running(self) -> bool:
        return not self.done() and self.job.state is JobState.RUNNING

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return self.job.result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout != 0 and not self.done():
            refuse_to_block(self._loop, "waiting for this future")
        super().exception(timeout)
        return self.job.exception()  # which counts as reading it

    def resolve(self) -> None:
        """On the loop, once the job has ended or this caller has left it."""
        if self._is_resolved:
            return
        self._is_resolved = True
        if (failure := failure_of(record_of(self.job))) is not None:
            failure.reader = self._reader
        with suppress(InvalidStateError):  # another thread has cancelled it
            if self.job.state is JobState.SUCCEEDED:
                self.set_result(self.job.result())
            else:
                self.set_exception(JobCancelled() if failure is None else failure.error)
        if self.cancelled():
            self.set_running_or_notify_cancel()  # only this wakes `concurrent.futures.wait`
