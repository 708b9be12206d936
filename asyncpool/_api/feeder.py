"""The task that reads a stream's input."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Iterator
from typing import Any

from asyncpool._api.feed import Feed
from asyncpool._api.scope import Scope
from asyncpool._api.waits import until_accepted
from asyncpool._base.errors import JobCancelled
from asyncpool._base.iterables import close_if_generator
from asyncpool._base.log import EXITS, log
from asyncpool._base.stacks import stack_of
from asyncpool._core import stuck
from asyncpool._core.cleanup import CleanupClock


class Feeder:
    """Once stopped, the input gets as long to end as a cancelled job does."""

    def __init__(self, items: Iterator[Any] | AsyncIterable[Any], feed: Feed, scope: Scope) -> None:
        self._items = items
        self._feed = feed
        self._scope = scope
        self._task: asyncio.Task[None] | None = None
        self._cleanup: CleanupClock[asyncio.Task[None]] | None = None
        self._is_reading = self._is_stopped = False

    def start(self) -> None:
        self._feed.open()
        self._task = asyncio.create_task(self._run(), name="asyncpool map")
        self._task.add_done_callback(self._ended)

    def stop(self) -> None:
        if self._task is None or self._is_stopped:
            return
        self._is_stopped = True
        if self._is_reading:  # otherwise it has yet to close the input, or is closing it
            self._task.cancel()
        self._cleanup = self._scope.new_cleanup_clock()
        self._cleanup.report_to(self._cancel_again, self._abandon)
        self._cleanup.start(self._task, self._task.get_loop().time())

    def is_over(self) -> bool:
        if self._task is not None and self._task.done():
            self._ended(self._task)  # a signal may have cut that callback short
        return self._task is None and self._scope.is_over()

    async def _run(self) -> None:
        items = aiter(self._items) if isinstance(self._items, AsyncIterable) else self._items
        try:
            self._is_reading = not self._is_stopped
            if self._is_reading:
                await self._read(items)
        except StopAsyncIteration as error:
            raise RuntimeError("map's input raised StopAsyncIteration") from error
        finally:
            self._is_reading = False
            await close_if_generator(items)

    async def _read(self, items: Any) -> None:
        feed, scope = self._feed, self._scope
        if isinstance(self._items, AsyncIterable):
            while True:
                try:
                    item = await anext(items)  # `async for` would need it to have `__aiter__` too
                except StopAsyncIteration:
                    break
                if scope.abandoned:
                    break  # the source swallowed our cancellation
                if (waiting := feed.submit(item)) is not None:
                    feed.take(await until_accepted(scope, waiting))
                while feed.is_full():
                    await feed.wants_more.wait()
        else:
            for item in items:
                if (waiting := feed.submit(item)) is not None:
                    feed.take(await until_accepted(scope, waiting))
                while feed.is_full():
                    await feed.wants_more.wait()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if self._task is None:
            return
        error = None if task.cancelled() else task.exception()
        # One of EXITS has stopped the loop, and the reader would do so again.
        if task.cancelled() or isinstance(error, EXITS):
            error = None if self._is_stopped else JobCancelled("reading the input was cancelled")
        self._finish(error)

    def _cancel_again(self, task: asyncio.Task[None]) -> None:
        if not task.done():
            stuck.cancel_again(task, self._scope.is_loop_ending())
            log.error("map's input is stuck after its cancellation", stack=stack_of(task))

    def _abandon(self, task: asyncio.Task[None]) -> None:
        if not task.done():
            stuck.abandon(task, "map's input", self._scope.is_loop_ending())
            self._finish(None)
            log.error("map's input was abandoned", stack=stack_of(task))

    def _finish(self, error: BaseException | None) -> None:
        if self._cleanup is not None:
            self._cleanup.close()
        self._task = self._cleanup = None
        self._feed.end_input(error)
