"""What `map` and `as_completed` return."""

from types import TracebackType
from typing import Generic, Self, TypeVar

from asyncpool._api.feed import Feed
from asyncpool._api.scope import Scope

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
        self._feed.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._feed.stop()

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
