"""What `options(...)` returns."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from asyncpool._base import checks
from asyncpool._base.durable import durable_call_of
from asyncpool._base.settings import JobOptions, ReadOnly
from asyncpool._core.admission import Submitted
from asyncpool._core.factory import JobFactory
from asyncpool._core.job import Job, record_of
from asyncpool._core.record import JobRecord, core_of

T = TypeVar("T")
P = ParamSpec("P")


class BoundOptions(ReadOnly):
    """Submits with these options, and passes every keyword to the function. It can be reused."""

    _instead = "pass it to options(...)"

    _factory: JobFactory
    _accept: Callable[[JobRecord], Submitted]
    _accept_nowait: Callable[[JobRecord], Job[Any]]
    _options: JobOptions

    def __init__(
        self,
        factory: JobFactory,
        options: JobOptions,
        accept: Callable[[JobRecord], Submitted],
        accept_nowait: Callable[[JobRecord], Job[Any]],
    ) -> None:
        factory.check(options.copy())
        # One is made for each call, and `ReadOnly` would be slow to check four assignments.
        vars(self).update(
            _factory=factory, _accept=accept, _accept_nowait=accept_nowait, _options=options
        )

    async def submit(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job[T]:
        """Queue `fn(*args, **kwargs)`, waiting for room. If cancelled, it leaves no job behind."""
        job = self._accept(self._make(fn, args, kwargs))
        return job if isinstance(job, Job) else await job

    def submit_nowait(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job[T]:
        """Queue `fn(*args, **kwargs)`, or raise `QueueFull` where `submit` would wait."""
        return self._accept_nowait(self._make(fn, args, kwargs))

    async def run(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Submit a job and return its result. Cancelling this cancels the job."""
        result: T = await result_or_leave(self._accept(self._make(fn, args, kwargs)))
        return result

    def _make(
        self, fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> JobRecord:
        checks.job_function(fn)
        bound = partial(fn, **kwargs) if kwargs else fn
        job = self._factory.make_with(bound, args, self._options.copy())
        if (durable := durable_call_of(fn)) is not None:
            job.attempts = durable.earlier_attempts
            job.submitted_at -= durable.wait
        return job


async def result_or_leave(job: Job[T] | Awaitable[Job[T]]) -> T:
    """Await a job as one of its callers, which leaves if it is cancelled."""
    if not isinstance(job, Job):
        job = await job
    record = record_of(job)
    control = core_of(record).control
    control.add_share(record)
    try:
        return await job
    finally:
        control.drop_share(record)
        del job, record  # they hold the error, whose traceback holds this frame
