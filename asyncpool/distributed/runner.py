"""Runs one attempt of a task in a local pool, which times it and decides whether to retry it."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Unpack

from asyncpool import AttemptReport, Job, JobOptions, Lane, Pool
from asyncpool._base.log import EXITS
from asyncpool._base.stragglers import STRAGGLERS

NO_LIMIT: Final = 10**9  # a task has its place before it gets here


class TaskCall(partial[Any]):
    """Whatever a task raises is its failure, unless the pool cancelled it."""

    async def __call__(self, /, *_: Any, **__: Any) -> Any:
        try:
            return await self.func(*self.args, **self.keywords)
        except (asyncio.CancelledError, *EXITS) as error:
            if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                raise
            raise RuntimeError(f"the task raised {error!r}") from error


@dataclass(slots=True)
class Attempt:
    job: Job[Any]
    ended: asyncio.Future[None]
    threads: list[asyncio.Future[Any]]  # that it was interrupted in, and that go on
    retry: tuple[BaseException, float] | None = None  # after what, and when


class Runner:
    def __init__(self, name: str, lanes: Collection[str]) -> None:
        settings = dict.fromkeys(lanes, Lane())
        self.pool = Pool(NO_LIMIT, None, lanes=settings, name=name, on_done=self._on_done)
        self.pool.add_observer(self._on_attempt_end)
        self._attempts: dict[Job[Any], Attempt] = {}

    def start(self, call: TaskCall, earlier: int, **options: Unpack[JobOptions]) -> Attempt:
        """The task gets a copy of the caller's context."""
        threads: list[asyncio.Future[Any]] = []
        STRAGGLERS.set(threads)
        job = self.pool.options(**options).submit_nowait(call)
        job.attempts += earlier
        self._attempts[job] = Attempt(job, asyncio.get_running_loop().create_future(), threads)
        return self._attempts[job]

    def _on_attempt_end(self, report: AttemptReport) -> None:
        """The backoff is the store's to wait out, so that any worker can make the next attempt."""
        if report.retry_in is not None and report.error is not None:
            self._attempts[report.job].retry = report.error, report.retry_in
            report.job.cancel()

    def _on_done(self, job: Job[Any]) -> None:
        job.exception()  # a delivery records and logs the failure, so the pool need not
        if not (ended := self._attempts.pop(job).ended).done():
            ended.set_result(None)


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
