"""The ways to submit and to pause, which a pool and each of its lanes share."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable, Sized
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, Unpack

from asyncpool._api.group import Group
from asyncpool._api.stream import Stream
from asyncpool._base import checks
from asyncpool._base.options import JobOptions, MapOptions
from asyncpool._core.engine import Engine
from asyncpool._core.job import Job, name_of
from asyncpool._core.maker import Planner
from asyncpool._scheduling import pauses

if TYPE_CHECKING:
    from asyncpool._api.progress import ProgressBar

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


class Submitter:
    def __init__(self, engine: Engine, lane: Planner | None) -> None:
        self._engine = engine
        self._intake = engine.intake
        self._prepare = engine.planning.prepare
        self._lane = lane

    async def submit(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Queue `fn(*args)`, waiting for room if need be. If cancelled, it leaves no job behind."""
        intake, job = self._intake, self._prepare(fn, args, options, self._lane)
        return job if intake.accept_in_burst(job) else await intake.submit(job)

    def submit_nowait(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Queue `fn(*args)`, or raise `QueueFull` where `submit` would wait."""
        job = self._prepare(fn, args, options, self._lane)
        return self._intake.accept(job, job.submitted_at, "nowait")

    async def run(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> T:
        """Submit a job and return its result. Cancelling this cancels the job."""
        job = await self.submit(fn, *args, **options)
        self._engine.hold(job, 1)
        try:
            return await job
        finally:
            if not job.done():
                self._engine.hold(job, -1)
                self._engine.leave(job)

    def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        /,
        *,
        ordered: bool = True,
        buffer: int | None = None,
        progress: bool = False,
        **options: Unpack[MapOptions],
    ) -> Stream[T]:
        """The results of `fn(item)`. Raises on reaching one that failed, and cancels the rest.

        At most `buffer` items (twice the workers by default) are read but not yet consumed.
        """
        return self._stream(fn, items, options, buffer, progress, ordered=ordered, jobs=False)

    def as_completed(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        /,
        *,
        buffer: int | None = None,
        progress: bool = False,
        **options: Unpack[MapOptions],
    ) -> Stream[Job[T]]:
        """Like `map`, but gives each `Job` as it finishes, failed ones too."""
        return self._stream(fn, items, options, buffer, progress, ordered=False, jobs=True)

    def group(self, *, fail_fast: bool = True, progress: bool = False) -> Group:
        """A block that waits for the jobs submitted through it, and raises an `ExceptionGroup`.

        The first failure cancels the others, unless `fail_fast` is False.
        """
        bar = _progress_bar("group", None) if progress else None
        return Group(self._engine, self._lane, bar, bool(fail_fast))

    def pause(self, seconds: float | None = None, *, key: Hashable = None) -> None:
        """Start no jobs, or none of one key, for `seconds` or until `resume`."""
        if seconds is None:
            if not self._engine.closing:  # or the pool would never finish draining
                self._pause_until(inf, key)
        else:
            seconds = checks.not_negative("seconds", seconds)
            # A job is passing on a server's Retry-After, which the end of a batch must not lift.
            firm = self._engine.caller() is not None
            self._pause_until(self._engine.bind().time() + seconds, key, firm)

    def resume(self, *, key: Hashable = None) -> None:
        """End the pause that `pause` began on this same pool, lane or key."""
        self._pause_until(None, key)

    def _stream(
        self,
        fn: Any,
        items: Any,
        options: MapOptions,
        buffer: int | None,
        progress: bool,
        *,
        ordered: bool,
        jobs: bool,
    ) -> Stream[Any]:
        bar = _progress_bar(name_of(fn), items) if progress else None
        return Stream(
            self._engine,
            self._lane,
            bar,
            fn,
            items,
            options,
            buffer=None if buffer is None else checks.count("buffer", buffer),
            ordered=bool(ordered),
            yields_jobs=jobs,
        )

    def _pause_until(self, until: float | None, key: Hashable, firm: bool = False) -> None:
        checks.hashable("key", key)
        lane = None if self._lane is None else self._lane.lane
        with self._engine.adjusting() as now:
            pauses.pause(self._engine.scheduler.capacity, lane, key, until, now, firm)


def _progress_bar(label: str, items: object) -> ProgressBar:
    from asyncpool._api.progress import ProgressBar

    return ProgressBar(label, len(items) if isinstance(items, Sized) else None)
