"""The ways to submit and to pause, which a pool and each of its lanes share."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from typing import Any, TypeVar, TypeVarTuple, Unpack

from asyncpool._api.feed import Feed, Source
from asyncpool._api.group import Group
from asyncpool._api.scope import Scope, ScopeMaker
from asyncpool._api.stream import Stream
from asyncpool._base import checks
from asyncpool._base.names import name_of
from asyncpool._base.options import JobOptions, MapOptions
from asyncpool._core.admission import Admission
from asyncpool._core.control import control_of
from asyncpool._core.job import Job, record_of
from asyncpool._core.limits import Limits
from asyncpool._core.maker import JobMaker
from asyncpool._scheduling.lane import LaneState

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


class Submitter:
    def __init__(
        self,
        lane: LaneState | None,
        maker: JobMaker,
        admission: Admission,
        limits: Limits,
        new_scope: ScopeMaker,
    ) -> None:
        self._lane = lane
        self._maker = maker
        self._admission = admission
        self._limits = limits
        self._new_scope = new_scope

    async def submit(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Queue `fn(*args)`, waiting for room if need be. If cancelled, it leaves no job behind."""
        job = self._admission.submit(self._maker.make(fn, args, options), "obey", None)
        return job if isinstance(job, Job) else await job

    def submit_nowait(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Queue `fn(*args)`, or raise `QueueFull` where `submit` would wait."""
        return self._admission.submit_nowait(self._maker.make(fn, args, options))

    async def run(
        self, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, **options: Unpack[JobOptions]
    ) -> T:
        """Submit a job and return its result. Cancelling this cancels the job."""
        job = await self.submit(fn, *args, **options)
        record = record_of(job)
        control = control_of(record)
        control.hold(record)
        try:
            return await job
        finally:
            control.release(record)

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
        return Group(self._maker, self._scope(progress, "group", None), bool(fail_fast))

    def pause(self, seconds: float | None = None, *, key: Hashable = None) -> None:
        """Start no jobs, or none of one key, for `seconds` or until `resume`."""
        self._limits.pause(self._lane, key, seconds)

    def resume(self, *, key: Hashable = None) -> None:
        """End the pause that `pause` began on this same pool, lane or key."""
        self._limits.resume(self._lane, key)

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
        if buffer is not None:
            checks.count("buffer", buffer)
        scope = self._scope(progress, name_of(fn), items)
        source = Source(self._maker, fn, items, options)
        feed = Feed(source, scope, buffer, bool(ordered))
        return Stream(feed, scope, yields_jobs=jobs)

    def _scope(self, progress: bool, label: str, items: object) -> Scope:
        if not progress:
            return self._new_scope(None)
        from asyncpool._api.progress import ProgressBar  # it needs an extra

        return self._new_scope(ProgressBar(label, items))
