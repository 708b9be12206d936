"""Behind a stream: one job an item, read no faster than the results are consumed."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from asyncpool._api.scope import Scope
from asyncpool._base.errors import JobCancelled, PoolClosed
from asyncpool._base.log import logger
from asyncpool._base.waiting import Signal
from asyncpool._core.job import Job, record_of
from asyncpool._core.maker import JobMaker
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.phases import SUCCEEDED


class Source:
    """A stream's input, and how to make the job for an item."""

    def __init__(
        self,
        maker: JobMaker,
        fn: Callable[..., object],
        items: Iterable[Any] | AsyncIterable[Any],
        options: Any,
    ) -> None:
        if not isinstance(items, AsyncIterable):
            try:
                items = iter(items)
            except TypeError:
                raise TypeError(f"items must be iterable, not {type(items).__name__}") from None
        if options.get("unique") is not None and not callable(options["unique"]):
            raise TypeError("unique must be a function of the item here, such as unique=str")
        self.items = items
        self._maker = maker
        self._fn = fn
        self._per_item = [
            (name, options.pop(name))
            for name in ("priority", "key", "cost", "unique")
            if callable(options.get(name))
        ]
        self._options: dict[str, Any] = options
        maker.make(fn, (), options.copy())  # so that bad options raise here

    def job_for(self, item: object) -> JobRecord:
        options = self._options
        if options or self._per_item:
            options = options.copy()
            for name, of_item in self._per_item:
                options[name] = of_item(item)
        return self._maker.make(self._fn, (item,), options)


class Feed:
    def __init__(self, source: Source, scope: Scope, buffer: int | None, ordered: bool) -> None:
        self._source = source
        self._scope = scope
        self._buffer = buffer
        self._ordered = ordered
        self._out: deque[Job[Any]] = deque()  # in input order, or else in order of finishing
        self._unconsumed = 0
        self._consumed = Signal()
        self._feeder: asyncio.Task[None] | None = None
        self._fed = False
        self._error: BaseException | None = None  # of the feeder, until it is read

    def start(self) -> None:
        self._scope.enter(None if self._ordered else self._collect, None)
        self._feeder = asyncio.create_task(self._feed(), name="asyncpool map")
        self._feeder.add_done_callback(self._on_fed)

    def abandon(self) -> None:
        if self._feeder is not None and not self._scope.abandoned:
            self._feeder.cancel()
        self._scope.abandon()

    async def stop(self) -> None:
        self.abandon()
        try:
            await self._scope.leave(self._is_over)
        finally:
            self._out.clear()
        if self._error is not None and not isinstance(self._error, PoolClosed | JobCancelled):
            logger().error("map's input failed and nobody read it", exc_info=self._error)

    def next_finished(self) -> Job[Any] | None:
        out = self._out
        if not out or record_of(out[0]).phase < SUCCEEDED or self._scope.abandoned:
            return None
        self._unconsumed -= 1
        if self._consumed.waiters:
            self._consumed.notify()
        return out.popleft()

    def before_waiting(self) -> None:
        """Raise if no job will follow. Otherwise a reader that is a job is parked on the next."""
        scope = self._scope
        if not scope.is_open:
            raise RuntimeError("read the results inside `async with pool.map(...) as results`")
        if scope.abandoned:
            raise JobCancelled("this map stopped at a failure, and cancelled its other jobs")
        if self._is_over() and not self._out:
            error, self._error = self._error, None
            if error is None:
                raise StopAsyncIteration
            self.abandon()
            raise error
        if scope.owner is not None and scope.pending:
            oldest = record_of(self._out[0]) if self._ordered else next(iter(scope.pending))
            scope.park_on_next(oldest)

    async def _feed(self) -> None:
        items = self._source.items
        try:
            if isinstance(items, AsyncIterable):
                async for item in items:
                    if self._scope.abandoned:
                        break  # the source swallowed our cancellation
                    job = self._scope.submit(self._source.job_for(item), "wait")
                    self._take(job if isinstance(job, Job) else await job)
                    while self._buffer_is_full():
                        await self._consumed.wait()
            else:
                for item in items:
                    job = self._scope.submit(self._source.job_for(item), "wait")
                    self._take(job if isinstance(job, Job) else await job)
                    while self._buffer_is_full():
                        await self._consumed.wait()
        except StopAsyncIteration as error:
            raise RuntimeError("map's input raised StopAsyncIteration") from error

    def _take(self, job: Job[Any]) -> None:
        self._unconsumed += 1
        if self._ordered:
            self._out.append(job)
        if self._scope.owner is not None:
            self._scope.changed.notify()  # the reader may have something new to park on

    def _collect(self, job: Job[Any], times: int) -> None:
        self._out.extend([job] * times)

    def _buffer_is_full(self) -> bool:
        return self._unconsumed >= (self._buffer or 2 * self._scope.pool_workers())

    def _is_over(self) -> bool:
        return self._fed and not self._scope.pending

    def _on_fed(self, feeder: asyncio.Task[None]) -> None:
        self._fed = True
        self._feeder = None
        if not feeder.cancelled():
            self._error = feeder.exception()
        elif not self._scope.abandoned:
            self._error = JobCancelled("reading the map's input was cancelled")
        self._scope.changed.notify()
