"""Runs one attempt of a task in a local pool, which times it and decides whether to retry it."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Final, Unpack

from asyncpool import AttemptReport, Job, JobOptions, Lane, Pool
from asyncpool._base.carried import CarriedCall
from asyncpool._base.log import EXITS

NO_LIMIT: Final = 10**9  # a task has its place before it gets here


class TaskCall(CarriedCall):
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
    threads: list[tuple[asyncio.Future[Any], bool]]  # see `CarriedCall`
    retry: tuple[BaseException, float] | None = None  # after what, and when


class Runner:
    def __init__(self, name: str, lanes: Collection[str]) -> None:
        settings = dict.fromkeys(lanes, Lane())
        self.pool = Pool(NO_LIMIT, None, lanes=settings, name=name, on_done=self._on_done)
        self._observes = False  # until there is a retry, as that doubles the cost of a short job
        self._attempts: dict[Job[Any], Attempt] = {}
        self._latest: dict[object, tuple[JobOptions, Callable[[TaskCall], Job[Any]]]] = {}

    def start(self, call: TaskCall, earlier: int, **options: Unpack[JobOptions]) -> Attempt:
        """The task gets a copy of the caller's context."""
        if options["retry"] is not None and not self._observes:
            self._observes = True
            self.pool.add_observer(self._on_attempt_end)
        call.earlier_attempts, call.threads = earlier, []
        known, submit = self._latest.get(options["name"], (None, None))
        if submit is None or known != options:  # checking them takes longer than a short job
            submit = self.pool.options(**options).submit_nowait
            self._latest[options["name"]] = options, submit
        ended = asyncio.get_running_loop().create_future()
        attempt = Attempt(job := submit(call), ended, call.threads)
        self._attempts[job] = attempt
        return attempt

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
