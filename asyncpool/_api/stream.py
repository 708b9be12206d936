"""What `map` and `as_completed` return."""

import warnings
from collections.abc import Generator
from types import TracebackType
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

from asyncpool._api.feed import Feed
from asyncpool._api.feeder import Feeder
from asyncpool._api.scope import Scope
from asyncpool._api.waits import leave_block

T = TypeVar("T")

Method: TypeAlias = Literal["map", "as_completed", "for_each", "first"]


class Stream(Generic[T]):
    """Enter it with `async with` and read it with `async for`, or await it for a list.

    Cancelling one read loses nothing. Leaving the block cancels what is outstanding, waits for
    that, and closes the input if it is a generator. Cancelling the block, or the wait for the
    list, does the same after the pool's `grace`.
    """

    def __init__(self, method: Method, feeder: Feeder, feed: Feed, scope: Scope) -> None:
        self._method = method
        self._feeder = feeder
        self._feed = feed
        self._scope = scope
        self._was_entered = self._was_read = False

    def __del__(self) -> None:
        if not (self._was_entered or self._was_read):
            text = f"{self._method}(...) was never awaited or entered, so none of its jobs ran"
            warnings.warn(text, RuntimeWarning, stacklevel=2, source=self)

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._as_list().__await__()

    async def __aenter__(self) -> Self:
        self._was_entered = True
        self._feeder.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._feeder.stop()
        if error is None:
            self._scope.abandon()
        try:
            await leave_block(self._scope, self._feeder.is_over, error)
        finally:
            self._feed.close(is_moot=self._method == "first" and error is None)
        if error is None and not self._was_read:
            raise RuntimeError(
                f"{self._method}(...) works only while it is read, and this block read nothing: "
                "use `async for`, or `await pool.for_each(fn, items)` for side effects alone"
            )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._was_read = True
        feed = self._feed
        while (job := feed.next_finished()) is None:
            feed.waiting_readers += 1
            try:
                feed.before_waiting()
                await self._scope.changed.wait()
            finally:
                feed.waiting_readers -= 1
                self._scope.unpark()
        if self._method != "map":
            if self._method == "as_completed":
                self._scope.hand_over(job)
            return job  # type: ignore[return-value]
        try:
            return job.result()  # type: ignore[no-any-return]
        except BaseException as error:
            self._feeder.stop()
            self._scope.abandon()
            if isinstance(error, StopAsyncIteration):  # it would pass for the end of the results
                raise RuntimeError(f"job {job.name!r} raised StopAsyncIteration") from error
            raise

    async def _as_list(self) -> list[T]:
        async with self:
            return [result async for result in self]
