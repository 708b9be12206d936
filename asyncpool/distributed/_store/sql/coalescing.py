"""Gives one request all the calls that came while the last was under way."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Any, Final, Generic, NamedTuple, TypeVar

from asyncpool.distributed._store.retries import PATIENCE, NoAnswer
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import settle

Item = TypeVar("Item")
Answer = TypeVar("Answer")

MOST_ITEMS: Final = 1000
MOST_BYTES: Final = 1024 * 1024


class _Call(NamedTuple):
    item: Any
    size: int
    made_at: float
    answer: asyncio.Future[Any]


class Coalescer(Generic[Item, Answer]):
    """`handle` returns an answer for each item, or None if there are none to give.

    An answer that is an exception is raised to that item's caller alone.
    """

    def __init__(
        self,
        handle: Callable[[list[Item]], Awaitable[Sequence[Answer | Exception] | None]],
        most: int = MOST_ITEMS,
    ) -> None:
        self._handle = handle
        self._most = most
        self._calls: deque[_Call] = deque()
        self._serving: asyncio.Task[None] | None = None

    def add(self, item: Item, size: int = 0) -> asyncio.Future[Answer]:
        """Cancelling the future withdraws the item, unless its batch has begun."""
        loop = asyncio.get_running_loop()
        self._calls.append(call := _Call(item, size, loop.time(), loop.create_future()))
        if self._serving is None:
            self._serving = loop.create_task(self._serve(), context=Context())
        return call.answer

    async def close(self) -> None:
        if (serving := self._serving) is not None:
            serving.cancel()
            await asyncio.wait([serving])
        _fail(self._calls, BrokerError("the connection to the store is closed"))

    async def _serve(self) -> None:
        batch: list[_Call] = []
        try:
            while batch := self._next_batch():
                try:
                    answers = await self._handle([call.item for call in batch])
                except Exception as error:
                    _fail(batch + self._out_of_patience(error), error)
                    continue
                for index, call in enumerate(batch):
                    settle((call.answer,), answers and answers[index])
                await asyncio.sleep(0)  # so that those who were answered can join the next
        finally:
            self._serving = None
            _fail(batch, BrokerError("the connection to the store is closed"))

    def _next_batch(self) -> list[_Call]:
        batch: list[_Call] = []
        size = 0
        while self._calls and len(batch) < self._most and size < MOST_BYTES:
            if not (call := self._calls.popleft()).answer.done():
                batch.append(call)
                size += call.size
        return batch

    def _out_of_patience(self, error: Exception) -> list[_Call]:
        """Those that have sat through the whole outage."""
        too_long, calls = asyncio.get_running_loop().time() - PATIENCE, []
        while isinstance(error, NoAnswer) and self._calls and self._calls[0].made_at < too_long + 1:
            calls.append(self._calls.popleft())
        return calls


def _fail(calls: Sequence[_Call], error: Exception) -> None:
    settle([call.answer for call in calls], error)
