"""What `map` and `as_completed` return."""

from collections.abc import AsyncIterable
from types import TracebackType
from typing import Generic, Self, TypeVar

from asyncpool._api.feed import Feed
from asyncpool._api.scope import Scope
from asyncpool._api.waits import leave_block, until_accepted

T = TypeVar("T")


class Stream(Generic[T]):
    """Enter it with `async with`, then read it with `async for`.

    Cancelling one read loses nothing. Leaving the block cancels what is outstanding and waits.
    """

    def __init__(self, feed: Feed, scope: Scope, yields_jobs: bool) -> None:
        self._feed = feed
        self._scope = scope
        self._yields_jobs = yields_jobs

    async def __aenter__(self) -> Self:
        self._feed.start(self._read_input)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._feed.abandon()
        try:
            await leave_block(self._scope, self._feed.is_over)
        finally:
            self._feed.drop_results()
        self._feed.report_unread_error()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while (job := self._feed.next_finished()) is None:
            self._feed.before_waiting()
            try:
                await self._scope.changed.wait()
            finally:
                self._scope.unpark()
        if self._yields_jobs:
            return job  # type: ignore[return-value]
        try:
            return job.result()  # type: ignore[no-any-return]
        except BaseException as error:
            self._feed.abandon()
            if isinstance(error, StopAsyncIteration):  # it would pass for the end of the results
                raise RuntimeError(f"job {job.name!r} raised StopAsyncIteration") from error
            raise

    async def _read_input(self) -> None:
        feed, scope = self._feed, self._scope
        try:
            if isinstance(feed.items, AsyncIterable):
                async for item in feed.items:
                    if scope.abandoned:
                        break  # the source swallowed our cancellation
                    if (waiting := feed.submit(item)) is not None:
                        feed.take(await until_accepted(scope, waiting))
                    while feed.is_full():
                        await feed.consumed.wait()
            else:
                for item in feed.items:
                    if (waiting := feed.submit(item)) is not None:
                        feed.take(await until_accepted(scope, waiting))
                    while feed.is_full():
                        await feed.consumed.wait()
        except StopAsyncIteration as error:
            raise RuntimeError("map's input raised StopAsyncIteration") from error
