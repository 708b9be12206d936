"""`map` and `as_completed`: one job an item, read no faster than the results are consumed."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from asyncpool._api.scope import Scope
from asyncpool._base.errors import JobCancelled, PoolClosed
from asyncpool._base.log import logger
from asyncpool._base.waiting import Signal
from asyncpool._core.engine import Engine
from asyncpool._core.job import Job
from asyncpool._core.maker import Planner
from asyncpool._scheduling.entry import SUCCEEDED

if TYPE_CHECKING:
    from asyncpool._api.progress import ProgressBar

T = TypeVar("T")


class Stream(Scope, Generic[T]):
    """Enter it with `async with`, then read it with `async for`.

    Cancelling one read loses nothing. Leaving the block cancels what is outstanding and waits.
    """

    def __init__(
        self,
        engine: Engine,
        lane: Planner | None,
        progress: ProgressBar | None,
        fn: Callable[..., Any],
        items: Iterable[Any] | AsyncIterable[Any],
        options: Any,
        *,
        buffer: int | None,
        ordered: bool,
        yields_jobs: bool,
    ) -> None:
        super().__init__(engine, lane, progress)
        if not isinstance(items, AsyncIterable):
            try:
                items = iter(items)
            except TypeError:
                raise TypeError(f"items must be iterable, not {type(items).__name__}") from None
        if options.get("unique") is not None and not callable(options["unique"]):
            raise TypeError("unique must be a function of the item here, such as unique=str")
        self._fn = fn
        self._items = items
        self._per_item = [
            (name, options.pop(name))
            for name in ("priority", "key", "cost", "unique")
            if callable(options.get(name))
        ]
        self._options = options
        engine.planning.prepare(fn, (), options.copy(), lane)  # so that bad options raise here
        self._buffer = buffer
        self._ordered = ordered
        self._yields_jobs = yields_jobs
        self._out: deque[Job[Any]] = deque()  # in input order, or else in order of finishing
        self._unconsumed = 0
        self._consumed = Signal()
        self._feeder: asyncio.Task[None] | None = None
        self._fed = False
        self._feed_error: BaseException | None = None

    async def __aenter__(self) -> Self:
        self._enter()
        self._feeder = self._engine.loop.create_task(self._feed(), name="asyncpool map")
        self._feeder.add_done_callback(self._on_fed)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._abandon()
        try:
            await self._leave(lambda: self._fed and not self._pending)
        finally:
            self._out.clear()
        if not isinstance(self._feed_error, PoolClosed | JobCancelled | None):
            logger().error("map's input failed and nobody read it", exc_info=self._feed_error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        out = self._out
        while self._abandoned or not out or out[0].phase < SUCCEEDED:
            await self._wait_for_next()
        job = out.popleft()
        self._unconsumed -= 1
        if self._consumed.waiters:
            self._consumed.notify()
        if self._yields_jobs:
            return job  # type: ignore[return-value]
        if job.phase == SUCCEEDED:
            return job._outcome  # type: ignore[no-any-return]
        self._abandon()
        try:
            return job.result()  # type: ignore[no-any-return]
        except StopAsyncIteration as error:  # it would pass for the end of the results
            raise RuntimeError(f"job {job.name!r} raised StopAsyncIteration") from error

    async def _wait_for_next(self) -> None:
        if not self._entered or self._left:
            raise RuntimeError("read the results inside `async with pool.map(...) as results`")
        if self._abandoned:
            raise JobCancelled("this map stopped at a failure, and cancelled its other jobs")
        if self._fed and not self._out and not self._pending:
            if (error := self._feed_error) is None:
                raise StopAsyncIteration
            self._feed_error = None
            self._abandon()
            raise error
        if self._owner is not None and self._pending:
            self._park_reader()
        try:
            await self._changed.wait()
        finally:
            self._unpark()

    def _park_reader(self) -> None:
        """Await the oldest job. Awaiting all would put a long map ahead of urgent work."""
        oldest = self._out[0] if self._ordered else next(iter(self._pending))
        self._park_on(oldest)
        capacity = self._engine.scheduler.capacity
        if capacity.is_stuck(oldest.terms.lane) and capacity.next_job(self._engine.now()) is None:
            self._park_on_all()  # something else holds that one back, and no other could start

    async def _feed(self) -> None:
        try:
            if isinstance(self._items, AsyncIterable):
                async for item in self._items:
                    if self._abandoned:
                        break  # the source swallowed our cancellation
                    if (rest := self._submit(item)) is not None:
                        await rest
            else:
                for item in self._items:
                    if (rest := self._submit(item)) is not None:
                        await rest
        except StopAsyncIteration as error:
            raise RuntimeError("map's input raised StopAsyncIteration") from error

    def _submit(self, item: object) -> Awaitable[None] | None:
        """Submit an item. Returns what must be awaited before the next is read, if anything."""
        intake, options = self._engine.intake, self._options.copy()
        for name, of_item in self._per_item:
            options[name] = of_item(item)
        job = self._engine.planning.prepare(self._fn, (item,), options, self._lane)
        if not intake.accept_in_burst(job):
            return self._submit_slowly(job)
        self._take(job)
        return self._wait_for_buffer() if self._buffer_is_full() else None

    async def _submit_slowly(self, job: Job[Any]) -> None:
        self._take(await self._submit_to_pool(job, "wait"))
        await self._wait_for_buffer()

    def _take(self, job: Job[Any]) -> None:
        self._unconsumed += 1
        self._adopt(job)
        if self._ordered:
            self._out.append(job)
        if self._owner is not None or job.phase >= SUCCEEDED:
            self._changed.notify()  # the reader may have something new to park on, or to read

    def _buffer_is_full(self) -> bool:
        return self._unconsumed >= (self._buffer or 2 * self._engine.scheduler.capacity.workers)

    async def _wait_for_buffer(self) -> None:
        while self._buffer_is_full():
            await self._consumed.wait()

    def _on_fed(self, feeder: asyncio.Task[None]) -> None:
        self._fed = True
        self._feeder = None
        if not feeder.cancelled():
            self._feed_error = feeder.exception()
        elif not self._abandoned:
            self._feed_error = JobCancelled("reading the map's input was cancelled")
        self._changed.notify()

    def _finished(self, job: Job[Any], times: int) -> None:
        if not self._ordered:
            self._out.extend([job] * times)

    def _abandon(self) -> None:
        if self._feeder is not None and not self._abandoned:
            self._feeder.cancel()
        super()._abandon()
