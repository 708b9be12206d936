"""A block that waits for its own jobs, and raises their failures."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, TypeVarTuple, Unpack

from asyncpool._api.scope import Scope
from asyncpool._base.errors import JobCancelled
from asyncpool._base.options import JobOptions
from asyncpool._core.engine import Engine
from asyncpool._core.job import Job
from asyncpool._core.maker import Planner
from asyncpool._scheduling.entry import CANCELLED, SUCCEEDED

if TYPE_CHECKING:
    from asyncpool._api.progress import ProgressBar

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Group(Scope):
    """Made by `pool.group()`. Cancelling the block cancels its jobs and waits for them."""

    def __init__(
        self, engine: Engine, lane: Planner | None, progress: ProgressBar | None, fail_fast: bool
    ) -> None:
        super().__init__(engine, lane, progress)
        self._fail_fast = fail_fast
        self._failed: list[Job[Any]] = []
        self._submitting = 0

    async def __aenter__(self) -> Self:
        self._enter()
        return self

    async def submit(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Like `pool.submit`. If cancelled, it leaves no job behind.

        Once the group has failed this raises `JobCancelled`, which ends a producer's loop;
        the block then raises the real failure.
        """
        job = self._prepare(fn, args, options)
        self._submitting += 1
        try:
            return self._add(await self._submit_to_pool(job, "obey"))
        finally:
            self._submitting -= 1
            if self._changed.waiters:
                self._changed.notify()

    def submit_nowait(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Like `pool.submit_nowait`."""
        job = self._prepare(fn, args, options)
        return self._add(self._engine.intake.accept(job, job.submitted_at, "nowait"))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._abandon()
        try:
            await self._leave(lambda: not self._pending and not self._submitting)
        finally:
            failed, self._failed = self._failed, []
        # On cancellation or Ctrl-C the failures stay unread, and so are logged.
        if failed and (error is None or isinstance(error, Exception)):
            errors = {id(e): e for job in failed if (e := job.exception()) is not None}
            if error is not None and not isinstance(error, JobCancelled):
                errors[id(error)] = error
            raise BaseExceptionGroup("jobs in a group failed", list(errors.values())) from None

    def _prepare(self, fn: Callable[..., Any], args: tuple[Any, ...], options: Any) -> Job[Any]:
        job = self._engine.planning.prepare(fn, args, options, self._lane)
        if not self._entered or self._left:
            raise RuntimeError("a group takes jobs only inside `async with pool.group() as group`")
        self._check_not_stopping()
        return job

    def _add(self, job: Job[T]) -> Job[T]:
        if self._progress is not None:
            self._progress.expect_one_more()
        was_abandoned = self._abandoned
        self._adopt(job)
        if was_abandoned:  # just as the submitter was let in
            self._give_up(job, 1)
            self._check_not_stopping()
        return job

    def _finished(self, job: Job[Any], times: int) -> None:
        # A cancellation that a caller asked for is no failure. Any other is work not done.
        if job.phase == SUCCEEDED or (job.phase == CANCELLED and job._outcome is None):
            return
        if self._abandoned and job.phase != CANCELLED and self._is_echo(job):
            return
        self._failed.append(job)
        if self._fail_fast:
            self._abandon()

    def _is_echo(self, job: Job[Any]) -> bool:
        """Whether the job failed only because we cancelled a sibling that it awaited."""
        return isinstance(job._outcome.error, JobCancelled) and job.exception() is not None
