"""What `map` and `as_completed` return, and `for_each` and `first`, which read one."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, suppress
from types import TracebackType
from typing import Any, Final, Generic, Literal, Self, TypeAlias, TypeVar

from asyncpool._api.buffer import StreamBuffer
from asyncpool._api.scope import Scope, errors_of, has_failed
from asyncpool._api.scope_waits import leave_block, until_accepted
from asyncpool._base import checks
from asyncpool._base.errors import JobCancelled
from asyncpool._base.iterables import Input, close_if_generator, each_of
from asyncpool._base.log import EXITS, log, note_item
from asyncpool._base.stacks import stack_of
from asyncpool._base.tasks import abandon, cancel_again
from asyncpool._core.cleanup import CleanupTimer
from asyncpool._core.job import Job, JobState
from asyncpool._core.pool import PoolCore

T = TypeVar("T")

Method: TypeAlias = Literal["map", "as_completed", "for_each", "first"]


class Stream(Generic[T]):
    """The results of `map` or `as_completed`.

    Enter it with `async with` and read it with `async for`, or await it for a list.

    Cancelling one read loses nothing. Leaving the block cancels what is outstanding, waits for
    that, and closes the input if it is a generator. Cancelling the block, or the wait for the list,
    does the same after the pool's `grace`.
    """

    def __init__(
        self,
        method: Method,
        reader: InputReader,
        buffer: StreamBuffer,
        scope: Scope,
        returns_exceptions: bool = False,
    ) -> None:
        self._returns_exceptions = returns_exceptions
        self._method = method
        self._reader = reader
        self._buffer = buffer
        self._scope = scope
        self._was_entered = self._was_read = False

    def __del__(self) -> None:
        if not (self._was_entered or self._was_read):
            text = f"{self._method}(...) was never awaited or entered, so none of its jobs ran"
            warnings.warn(text, RuntimeWarning, stacklevel=2, source=self)

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._as_list().__await__()

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("this block has been entered already: make a new one")
        self._was_entered = True
        if self._buffer.journal is None:
            self._reader.start()
        else:
            await self._buffer.journal.open(self._buffer.stop_for, self._reader.start)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._reader.stop()
        if error is None:
            self._scope.cancel_jobs()
        try:
            try:
                if self._buffer.journal is not None:
                    self._buffer.journal.hurry()
                await leave_block(self._scope, self._reader.is_over, error)
            finally:
                if self._buffer.journal is not None:
                    await self._buffer.journal.close()
            if error is None:
                self._buffer.raise_journal_error()
        finally:
            self._buffer.close(discards_errors=self._method == "first" and error is None)
        if error is None and not self._was_read:
            raise RuntimeError(
                f"{self._method}(...) works only while it is read, and this block read nothing: "
                "use `async for`, or `await pool.for_each(fn, items)` for side effects alone"
            )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._was_read = True
        buffer = self._buffer
        while (job := buffer.next_finished()) is None:
            buffer.waiting_readers += 1
            try:
                buffer.before_waiting()
                await self._scope.changed.wait()
            finally:
                buffer.waiting_readers -= 1
                self._scope.unpark()
        if self._method != "map":
            if self._method == "as_completed":
                self._scope.hand_over(job)
            return job  # type: ignore[return-value]
        if self._returns_exceptions and job.state is not JobState.SUCCEEDED:
            return job.exception()  # type: ignore[return-value]
        try:
            return job.result()  # type: ignore[no-any-return]
        except BaseException as error:
            note_item(error, job.args[0])
            self._reader.stop()
            self._scope.cancel_jobs()
            if isinstance(error, StopAsyncIteration):  # it would pass for the end of the results
                raise RuntimeError(f"job {job.name!r} raised StopAsyncIteration") from error
            raise
        finally:
            del job  # it holds the error, whose traceback holds this frame

    async def _as_list(self) -> list[T]:
        async with self:
            return [result async for result in self]


class InputReader:
    """The task that reads a stream's input. Once stopped, it gets as long to end as a job does."""

    def __init__(self, core: PoolCore, items: Input, buffer: StreamBuffer, scope: Scope) -> None:
        self._core = core
        self._items = items
        self._buffer = buffer
        self._scope = scope
        self._task: asyncio.Task[None] | None = None
        self._cleanup: CleanupTimer[asyncio.Task[None]] | None = None
        self._is_reading = self._is_stopped = False

    def start(self) -> None:
        self._buffer.open()
        self._task = asyncio.create_task(self._run(), name="asyncpool map")
        self._task.add_done_callback(self._ended)

    def stop(self) -> None:
        if self._task is None or self._is_stopped:
            return
        self._is_stopped = True
        if self._is_reading:  # otherwise it has yet to close the input, or is closing it
            self._task.cancel()
        core = self._core
        self._cleanup = CleanupTimer(
            core.clock, core.cleanup_seconds, self._cancel_again, self._abandon
        )
        self._cleanup.start(self._task, self._task.get_loop().time())

    def is_over(self) -> bool:
        if self._task is not None and self._task.done():
            self._ended(self._task)  # a signal may have cut that callback short
        return self._task is None and self._scope.is_over()

    async def _run(self) -> None:
        buffer, scope, items = self._buffer, self._scope, each_of(self._items)
        try:
            if self._is_stopped:
                return await close_if_generator(self._items)
            self._is_reading = True
            async for item in items:
                if scope.is_cancelled:
                    break  # the input swallowed our cancellation
                if (waiting := buffer.submit(item)) is not None:
                    buffer.take(await until_accepted(scope, waiting))
                elif buffer.journal is not None and buffer.journal.is_hogging():
                    await asyncio.sleep(0)
                while buffer.is_full():
                    await buffer.wants_more.wait()
        except StopAsyncIteration as error:
            raise RuntimeError("map's input raised StopAsyncIteration") from error
        finally:
            self._is_reading = False
            await items.aclose()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if self._task is None:
            return
        error = None if task.cancelled() else task.exception()
        # One of EXITS has stopped the loop, and the reader would do so again.
        if task.cancelled() or isinstance(error, EXITS):
            error = None if self._is_stopped else JobCancelled("reading the input was cancelled")
        self._finish(error)

    def _cancel_again(self, task: asyncio.Task[None]) -> None:
        if not task.done():
            cancel_again(task, self._core.dispatcher_task.is_loop_ending())
            log.error("map's input is stuck after its cancellation", stack=stack_of(task))

    def _abandon(self, task: asyncio.Task[None]) -> None:
        if not task.done():
            abandon(task, "map's input", self._core.dispatcher_task.is_loop_ending())
            self._finish(None)
            log.error("map's input was abandoned", stack=stack_of(task))

    def _finish(self, error: BaseException | None) -> None:
        if self._cleanup is not None:
            self._cleanup.close()
        self._task = self._cleanup = None
        self._buffer.end_input(error)


JUDGED_FROM: Final = 100  # finished jobs; a share of fewer would be chance


class FailureBudget:
    """Says when `for_each` has had more than `max_failures`."""

    def __init__(self, most: float | None) -> None:
        if most is not None and checks.not_negative("max_failures", most) >= 1 and most % 1:
            raise ValueError(f"max_failures is a whole number or a share below 1, not {most}")
        self._most = most

    def is_spent(self, failed: int, finished: int) -> bool:
        if self._most is None:
            return False
        if 0 < self._most < 1:
            return finished >= JUDGED_FROM and failed / finished > self._most
        return failed > self._most


async def failures_among(jobs: Stream[Job[Any]], budget: FailureBudget) -> list[Job[Any]]:
    """Read a stream, and return its failed jobs. They stay unread, so ignoring them loses none."""
    failed: list[Job[Any]] = []
    finished, is_spent = 0, False
    async with jobs:
        async for job in jobs:
            finished += 1
            if has_failed(job):
                failed.append(job)
            if is_spent := budget.is_spent(len(failed), finished):
                break
    if is_spent:
        message = f"{len(failed)} of {finished} jobs failed, which is more than max_failures"
        raise BaseExceptionGroup(message, _noted_errors(failed))
    return failed


def _noted_errors(failed: list[Job[Any]]) -> list[BaseException]:
    noted = (
        note_item(error, job.args[0]) for job in failed if (error := job.exception()) is not None
    )
    return list({id(error): error for error in noted}.values())  # several jobs may share one


class Race:
    """Starts the items of `first` in turn, and picks the first success."""

    def __init__(self, stagger: float | None) -> None:
        self._stagger = stagger
        self._early_starts = asyncio.Semaphore(0)  # one for each failure

    def paced(self, items: Input) -> Input:
        return self._staggered(items) if self._stagger else items

    async def winner_of(self, jobs: Stream[Job[T]]) -> T:
        failed: list[Job[Any]] = []
        async with jobs:
            async for job in jobs:
                if job.state is JobState.SUCCEEDED:
                    errors_of(failed)  # read, so that they are not logged
                    return job.result()
                failed.append(job)
                self._early_starts.release()
        if not failed:
            raise ValueError("first() needs at least one item")
        raise BaseExceptionGroup(f"all {len(failed)} jobs failed", _noted_errors(failed))

    async def _staggered(self, items: Input) -> AsyncGenerator[Any, None]:
        async with aclosing(each_of(items)) as each:
            async for item in each:
                yield item
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._stagger):
                        await self._early_starts.acquire()
