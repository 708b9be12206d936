"""Runs one attempt of a task in a local pool, which times it and decides whether to retry it."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple, Unpack

from asyncpool import Attempt, AttemptReport, Job, JobOptions, Lane, Pool, current_job
from asyncpool._base.carried import CarriedCall
from asyncpool._base.hooks import Wrapper
from asyncpool._base.log import EXITS, guarded
from asyncpool.distributed.hooks import Hooks, Propagator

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


class Origin(NamedTuple):
    """What hooks are told of a job, and the local pool cannot know."""

    priority: float
    wait: float
    headers: Mapping[str, str]

    def correct(self, attempt: Attempt) -> Attempt:
        return replace(attempt, priority=self.priority, wait=self.wait)


@dataclass(slots=True)
class Run:
    job: Job[Any]
    origin: Origin
    ended: asyncio.Future[None]
    threads: list[tuple[asyncio.Future[Any], bool]]  # see `CarriedCall`
    retry: tuple[BaseException, float] | None = None  # after what, and when
    report: AttemptReport | None = None


class Runner:
    def __init__(self, name: str, lanes: Collection[str], hooks: Hooks) -> None:
        settings = dict.fromkeys(lanes, Lane())
        self.pool = Pool(NO_LIMIT, None, lanes=settings, name=name, on_done=self._on_done)
        self._hooks = hooks
        self._observes = False  # until it must, as that doubles the cost of a short job
        self._wrapping: tuple[Propagator | Wrapper, ...] = ()
        self._unwrap: list[Callable[[], None]] = []
        self._runs: dict[Job[Any] | None, Run] = {}
        self._latest: dict[object, tuple[JobOptions, Callable[[TaskCall], Job[Any]]]] = {}

    def start(
        self, call: TaskCall, earlier: int, origin: Origin, **options: Unpack[JobOptions]
    ) -> Run:
        """The task gets a copy of the caller's context. The caller must await `end_of` it."""
        if not self._observes and (options["retry"] is not None or self._hooks.observers):
            self._observes = True
            self.pool.add_observer(self._on_attempt_end)
        if (wrapping := (*self._hooks.propagators, *self._hooks.wrappers)) != self._wrapping:
            self._wrap_in(wrapping)
        call.earlier_attempts, call.threads = earlier, []
        known, submit = self._latest.get(options["name"], (None, None))
        if submit is None or known != options:  # checking them takes longer than a short job
            submit = self.pool.options(**options).submit_nowait
            self._latest[options["name"]] = options, submit
        ended = asyncio.get_running_loop().create_future()
        run = Run(submit(call), origin, ended, call.threads)
        self._runs[run.job] = run
        return run

    async def end_of(self, run: Run) -> None:
        try:
            await run.ended
        finally:
            del self._runs[run.job]

    def tell_observers(self, run: Run, instead: Exception | None) -> None:
        """`instead` is why the job failed although its task returned."""
        report, run.report = run.report, None
        if report is not None and self._hooks.observers:
            report = replace(report, attempt=run.origin.correct(report.attempt))
            if instead is not None:
                report = replace(report, error=instead, outcome="failed")
            for observer in self._hooks.observers:
                guarded("observer", observer, report)

    def _wrap_in(self, wrapping: tuple[Propagator | Wrapper, ...]) -> None:
        for undo in self._unwrap:
            undo()
        self._wrapping = wrapping
        self._unwrap = [self.pool.add_wrapper(partial(self._enter, each)) for each in wrapping]

    def _enter(
        self, hook: Propagator | Wrapper, attempt: Attempt
    ) -> AbstractContextManager[object]:
        origin = self._runs[current_job()].origin
        if isinstance(hook, Propagator):
            return hook.restore(origin.headers)
        return hook(origin.correct(attempt))

    def _on_attempt_end(self, report: AttemptReport) -> None:
        """The backoff is the store's to wait out, so that any worker can make the next attempt."""
        if (run := self._runs.get(report.job)) is not None:
            run.report = report
            if report.retry_in is not None and report.error is not None:
                run.retry = report.error, report.retry_in
                report.job.cancel()

    def _on_done(self, job: Job[Any]) -> None:
        job.exception()  # a delivery records and logs the failure, so the pool need not
        if (run := self._runs.get(job)) is not None and not run.ended.done():
            run.ended.set_result(None)


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
