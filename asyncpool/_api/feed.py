"""Behind a stream: one job an item, read no faster than the results are consumed."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable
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
        self.items = source.items
        self.consumed = Signal()
        self._source = source
        self._scope = scope
        self._buffer = buffer
        self._ordered = ordered
        self._out: deque[Job[Any]] = deque()  # in input order, or else in order of finishing
        self._unconsumed = 0
        self._feeder: asyncio.Task[None] | None = None
        self._fed = False
        self._error: BaseException | None = None  # of the feeder, until it is read

    def start(self, feeder: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._scope.enter(None if self._ordered else self._collect, None)
        self._feeder = asyncio.create_task(feeder(), name="asyncpool map")
        self._feeder.add_done_callback(self._on_fed)

    def submit(self, item: object) -> Awaitable[Job[Any]] | None:
        """If this returns a submission that has to wait, pass its job to `take` afterwards."""
        submitted = self._scope.submit(self._source.job_for(item), "wait")
        if not isinstance(submitted, Job):
            return submitted
        self.take(submitted)
        return None

    def take(self, job: Job[Any]) -> None:
        self._unconsumed += 1
        if self._ordered:
            self._out.append(job)
        if self._scope.owner is not None:
            self._scope.changed.notify()  # the reader may have something new to park on

    def is_full(self) -> bool:
        return self._unconsumed >= (self._buffer or 2 * self._scope.pool_workers())

    def is_over(self) -> bool:
        return self._fed and not self._scope.pending

    def abandon(self) -> None:
        if self._feeder is not None and not self._scope.abandoned:
            self._feeder.cancel()
        self._scope.abandon()

    def drop_results(self) -> None:
        self._out.clear()

    def report_unread_error(self) -> None:
        if self._error is not None and not isinstance(self._error, PoolClosed | JobCancelled):
            logger().error("map's input failed and nobody read it", exc_info=self._error)

    def next_finished(self) -> Job[Any] | None:
        out = self._out
        if not out or record_of(out[0]).phase < SUCCEEDED or self._scope.abandoned:
            return None
        self._unconsumed -= 1
        if self.consumed.waiters:
            self.consumed.notify()
        return out.popleft()

    def before_waiting(self) -> None:
        """Raise if no job will follow. Otherwise a reader that is a job is parked on the next."""
        scope = self._scope
        if not scope.is_open:
            raise RuntimeError("read the results inside `async with pool.map(...) as results`")
        if scope.abandoned:
            raise JobCancelled("this map stopped at a failure, and cancelled its other jobs")
        if self.is_over() and not self._out:
            error, self._error = self._error, None
            if error is None:
                raise StopAsyncIteration
            self.abandon()
            raise error
        if scope.owner is not None and scope.pending:
            oldest = record_of(self._out[0]) if self._ordered else next(iter(scope.pending))
            scope.park_on_next(oldest)

    def _collect(self, job: Job[Any], times: int) -> None:
        self._out.extend([job] * times)

    def _on_fed(self, feeder: asyncio.Task[None]) -> None:
        self._fed = True
        self._feeder = None
        if not feeder.cancelled():
            self._error = feeder.exception()
        elif not self._scope.abandoned:
            self._error = JobCancelled("reading the map's input was cancelled")
        self._scope.changed.notify()
